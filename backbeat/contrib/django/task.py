"""The base class that Celery projects name to get `delay_on_commit`, which every Backbeat task has."""

from backbeat.app.task import Task as DjangoTask

__all__ = ["DjangoTask"]
