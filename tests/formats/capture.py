"""Records what this version stores: `python -m tests.formats.capture FOLDER`. Run it once for each new format."""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from backbeat import chord
from tests.support import wait_until
from tests.support.project import Project
from tests.support.servers import PostgreSQL, Redis

SHOP = Path(__file__).with_name("shop.py").read_text()
ANONYMOUS = "import socket\nsocket.gethostname = lambda: 'example'\n"


def fill(folder, broker, backend):
    """Leave one of each kind of thing behind."""
    with closing(Project(folder)) as project:
        project.env = {"BACKBEAT_BROKER_URL": broker, "BACKBEAT_RESULT_BACKEND": backend}
        project.env["BACKBEAT_BEAT_STORE_URL"] = backend
        project.write("shop.py", ANONYMOUS + SHOP)
        shop = project.load()
        app, add = shop.app, shop.add
        worker = project.worker("-B", "-P", "solo")
        add.apply_async((1, 2), task_id="finished").get(30)
        add.apply_async((1, 1), task_id="delayed", eta=datetime(2200, 1, 1, tzinfo=UTC))
        app.send_task("shop.gone", task_id="parked")
        halves = [add.s(1, 2).set(task_id="early-half"), add.s(3, 4).set(queue="later")]
        chord(halves, shop.total.s().set(task_id="chord-body")).delay()
        app.AsyncResult("early-half").get(30)
        app.schedule.add("invoice", add, "0 6 1 1 *", args=[20, 22], zone="Asia/Tokyo", overlap="skip")
        app.schedule.pause("invoice", "it is under review")
        app.schedule.run("invoice")
        wait_until(lambda: app.schedule.get("invoice").last_success and app.dead_letters.count())
        worker.stop()
        add.apply_async((5, 6), task_id="waiting")
        add.apply_async((7, 8), task_id="revoked").revoke()


def dump_redis(client):
    readers = {
        "string": client.get,
        "list": lambda key: client.lrange(key, 0, -1),
        "set": lambda key: sorted(client.smembers(key)),
        "hash": client.hgetall,
        "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
    }
    lasting = [key for key in sorted(client.keys()) if client.ttl(key) < 0]
    return json.dumps({key: [kind := client.type(key), readers[kind](key)] for key in lasting}, indent=1) + "\n"


def dump_postgres(url):
    dump = subprocess.check_output([shutil.which("pg_dump"), "--inserts", "--no-owner", url], text=True)
    return "".join(line for line in dump.splitlines(True) if line.strip() and not line.startswith(("--", "\\", "SET ")))


def main(target):
    with tempfile.TemporaryDirectory() as folder, Redis() as redis, PostgreSQL() as postgres:
        file = f"{folder}/shop.db"
        fill(f"{folder}/embedded", f"sqlite:///{file}", f"sqlite:///{file}")
        with closing(sqlite3.connect(file)) as database:
            (target / "embedded.sql").write_text("\n".join(database.iterdump()) + "\n")
        fill(f"{folder}/redis", redis.url, redis.url)
        (target / "redis.json").write_text(dump_redis(redis.client(decode_responses=True)))
        with postgres.database() as url:
            fill(f"{folder}/postgres", f"sqlite:///{folder}/other.db", url)
            (target / "postgres.sql").write_text(dump_postgres(url))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
