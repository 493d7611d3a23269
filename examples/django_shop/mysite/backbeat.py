import os

from backbeat import App

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")

app = App("mysite")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
