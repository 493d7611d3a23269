"""What each released format stored opens whole. The folders were made by `capture.py`, and never change."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
import redis

from backbeat.exceptions import NotRegistered, TaskRevokedError
from tests.support import wait_until

HERE = Path(__file__).parent
pytestmark = pytest.mark.parametrize("stored", sorted(HERE.glob("[0-9]*")), ids=lambda folder: folder.name)


def open_shop(project, broker, backend):
    project.env = {
        "BACKBEAT_BROKER_URL": broker,
        "BACKBEAT_RESULT_BACKEND": backend,
        "BACKBEAT_BEAT_STORE_URL": backend,
    }
    project.write("shop.py", (HERE / "shop.py").read_text())
    return project.load().app


def check_results_and_schedule(app):
    assert app.AsyncResult("finished").get(0) == 3
    assert isinstance(app.AsyncResult("parked").result, NotRegistered)
    job = app.schedule.get("invoice")
    assert (job.schedule, job.paused, job.runs) == ("at 06:00 on day 1 of the month, in January (Asia/Tokyo)", True, 1)
    assert "as it is under review" in app.schedule.why("invoice")
    (run,) = app.schedule.history("invoice")
    assert (run.outcome, app.AsyncResult(run.task_id).get(0)) == ("succeeded", 42)
    assert app.schedule.get("shop.leap_day").next.strftime("%m-%d %H:%M") == "02-29 04:00"


def check_queues(project, app):
    assert [(letter.id, letter.task) for letter in app.dead_letters.list()] == [("parked", "shop.gone")]
    project.worker("-B", "-P", "solo", "-Q", "celery,later")
    assert app.AsyncResult("waiting").get(30) == 11
    assert app.AsyncResult("chord-body").get(30) == 10
    with pytest.raises(TaskRevokedError):
        app.AsyncResult("revoked").get(30)
    inspect = app.control.inspect(limit=1, timeout=30)
    assert list(inspect.revoked().values()) == [["revoked"]]
    assert [each["request"]["id"] for found in inspect.scheduled().values() for each in found] == ["delayed"]
    assert app.AsyncResult(app.schedule.run("invoice")).get(30) == 42
    wait_until(lambda: [row.outcome for row in app.schedule.history("invoice")] == ["succeeded"] * 2)


def test_the_embedded_file(project, stored, tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as database:
        database.executescript((stored / "embedded.sql").read_text())
    app = open_shop(project, *[f"sqlite:///{tmp_path}/old.db"] * 2)
    check_results_and_schedule(app)
    check_queues(project, app)


def test_redis(project, stored, redis_url):
    with redis.Redis.from_url(redis_url) as client:
        writers = {
            "string": client.set,
            "list": lambda key, items: client.rpush(key, *items),
            "set": lambda key, members: client.sadd(key, *members),
            "hash": lambda key, fields: client.hset(key, mapping=fields),
            "zset": client.zadd,
        }
        for key, (kind, value) in json.loads((stored / "redis.json").read_text()).items():
            writers[kind](key, value)
    app = open_shop(project, redis_url, redis_url)
    check_results_and_schedule(app)
    check_queues(project, app)


def test_postgres(project, stored, postgres_url, embedded_url):
    with psycopg.connect(postgres_url) as database:
        database.execute((stored / "postgres.sql").read_text())
    check_results_and_schedule(open_shop(project, embedded_url, postgres_url))
