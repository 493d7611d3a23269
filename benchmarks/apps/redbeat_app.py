"""Celery, with RedBeat as its scheduler."""

from redbeat import RedBeatScheduler

from benchmarks.apps import BROKER_URL
from benchmarks.apps.celery_app import app

LOADS_ON_FIRST_TICK = False

app.conf.redbeat_redis_url = BROKER_URL
app.conf.redbeat_lock_key = None  # There is one scheduler, and no beat service to take the lock.


def make_scheduler(folder):
    return RedBeatScheduler(app=app)
