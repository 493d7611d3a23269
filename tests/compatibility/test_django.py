"""The example Django project, run as its page says."""

import shutil
from urllib.parse import urlsplit

import pytest

from tests.support import ROOT

EXAMPLE = ROOT / "examples" / "django_shop"


@pytest.fixture
def site(project):
    shutil.copytree(EXAMPLE, project.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.sqlite3", "*.db*"))
    return project


def manage(site, *args):
    done = site.python("manage.py", *args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def shell(site, source):
    return manage(site, "shell", "-v", "0", "-c", source).split()


def append(site, name, text):
    site.write(name, (site.path / name).read_text() + text)


def test_a_task_is_sent_on_commit_and_not_on_rollback(site):
    manage(site, "migrate", "--run-syncdb")
    worker = site.worker("-B", "-c", "1", "-l", "info", app="mysite")
    printed = shell(
        site,
        """
from django.db import transaction
from mysite import app
from orders.ordering import place
from orders.tasks import count_unconfirmed

with transaction.atomic():
    place("cake")
    transaction.set_rollback(True)
place("tea")
print(count_unconfirmed.delay().get(30), app.conf.task_time_limit, app.timezone)
""",
    )
    assert printed == ["0", "60.0", "Europe/Berlin"]
    assert (worker.log.count("confirmed tea"), worker.log.count("]: received")) == (1, 2)


def test_connections_are_never_shared_or_left_broken(site, postgres_url):
    url = urlsplit(postgres_url)
    database = {"NAME": url.path[1:], "USER": url.username, "HOST": url.hostname, "PORT": url.port}
    database |= {"ENGINE": "django.db.backends.postgresql", "PASSWORD": url.password or "", "CONN_MAX_AGE": None}
    append(site, "mysite/settings.py", f"DATABASES = {{'default': {database!r}}}\n")
    append(
        site,
        "orders/tasks.py",
        """
from django.db import connection
from backbeat import signals
from backbeat.worker.control import inspect_command

def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]

@shared_task
def session():
    return ask("SELECT pg_backend_pid()")

@shared_task
def sever():
    ask("SELECT pg_terminate_backend(pg_backend_pid())")

@inspect_command
def own_session(state):
    return ask("SELECT pg_backend_pid()")

signals.worker_before_create_process.connect(lambda **_: ask("SELECT 1"))
""",
    )
    site.worker("-c", "1", "--max-tasks-per-child", "4", app="mysite")
    parent, first, again, after_fault, next_child, parent_later = shell(
        site,
        """
from mysite import app
from orders.tasks import session, sever

def parent():
    return app.control.broadcast("own_session", reply=True, limit=1, timeout=30)[0].popitem()[1]

print(parent(), session.delay().get(30), session.delay().get(30))
sever.delay().get(30, propagate=False)
print(session.delay().get(30), session.delay().get(30), parent())
""",
    )
    assert (first, parent) == (again, parent_later)
    assert len({parent, first, after_fault, next_child}) == 4


@pytest.mark.parametrize(
    ("line", "complaint"),
    [("CELERY_TASK_TIME_LIMT = 5", "task_time_limit"), ("INSTALLED_APPS = ['odrers']", "No module named 'odrers'")],
)
def test_a_mistake_in_the_settings_is_named(site, line, complaint):
    append(site, "mysite/settings.py", line)
    done = site.run("-A", "mysite", "worker")
    assert (done.returncode, complaint in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


@pytest.mark.parametrize(
    ("call", "complaint"),
    [("delay_on_commit({1})", "cannot be serialised"), ("apply_async_on_commit([1], countdwn=3)", "'countdown'")],
)
def test_a_send_that_would_fail_at_the_commit_fails_in_the_transaction(site, call, complaint):
    source = f"""
from django.db import transaction
from orders.tasks import confirm

with transaction.atomic():
    try:
        confirm.{call}
    except Exception as error:
        print(error)
"""
    assert complaint in " ".join(shell(site, source))


def test_a_task_with_its_own_apply_async_is_left_to_check_its_own_arguments(site):
    source = """
from backbeat import Task
from mysite import app

class Converting(Task):
    def apply_async(self, args, kwargs, tenant):
        print(tenant, sorted(args[0]))

app.task(lambda numbers: None, name="convert", base=Converting).apply_async_on_commit([{1}], tenant="ada")
"""
    assert shell(site, source) == ["ada", "[1]"]
