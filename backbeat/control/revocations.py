"""Where revocations are kept, so that a worker that starts later, or was cut off, knows them."""

import json
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kombu import Producer, Queue

from backbeat import urls
from backbeat.brokers.driver import Driver
from backbeat.storage import refuse_newer

if TYPE_CHECKING:
    from backbeat.app.app import App

MOST_KEPT = 50_000

_FORMAT = 1
_MIGRATIONS = [
    [
        "CREATE TABLE backbeat_revoked (task_id text PRIMARY KEY, expires float8 NOT NULL)",
        "CREATE INDEX backbeat_revoked_by_expiry ON backbeat_revoked (expires)",
    ]
]
_ROWS_AT_ONCE = 400


class RevocationRecord:
    """Keeps the newest `MOST_KEPT` ids, each for `life` seconds. This one has nowhere to keep them."""

    def __init__(self, life: float) -> None:
        self.life = life

    def add(self, task_ids: Sequence[str]) -> None:
        pass

    def load(self) -> dict[str, float]:
        """Each id with the time at which it may be forgotten, oldest first."""
        return {}


class RedisRecord(RevocationRecord):
    def __init__(self, life: float, use: Callable[[Callable[[Any], Any]], Any], prefix: str) -> None:
        super().__init__(life)
        self._use, self._prefix = use, prefix + "backbeat:"
        self._key = self._prefix + "revoked"

    def _run(self, *commands: Any) -> list[Any]:
        def run(link: Any) -> Any:
            link.check_format(self._prefix + "format:revoked", "revocation", _FORMAT)
            return link.pipeline(commands)

        return list(self._use(run))

    def add(self, task_ids: Sequence[str]) -> None:
        now = time.time()
        if task_ids:
            self._run(
                ("ZADD", self._key, *(word for each in task_ids for word in (now + self.life, each))),
                ("ZREMRANGEBYSCORE", self._key, "-inf", now),
                ("ZREMRANGEBYRANK", self._key, 0, -MOST_KEPT - 1),
            )

    def load(self) -> dict[str, float]:
        (words,) = self._run(("ZRANGEBYSCORE", self._key, time.time(), "+inf", "WITHSCORES"))
        return {task_id.decode(): float(expires) for task_id, expires in zip(words[::2], words[1::2], strict=True)}


class SqlRecord(RevocationRecord):
    """`open_database` gives SQLite's or PostgreSQL's, and `mark` is how that one writes a parameter."""

    def __init__(self, life: float, open_database: Callable[[], Any], mark: str) -> None:
        super().__init__(life)
        self._open_database, self._mark = open_database, mark

    def _prepared(self) -> Callable[..., list[Any]]:
        database = self._open_database()
        database.ensure("revoked", _MIGRATIONS)
        return lambda sql, *parameters: database.query(sql.replace("?", self._mark), parameters)

    def add(self, task_ids: Sequence[str]) -> None:
        query, now, distinct = self._prepared(), time.time(), sorted(set(task_ids))
        for start in range(0, len(distinct), _ROWS_AT_ONCE):
            some = distinct[start : start + _ROWS_AT_ONCE]
            query(
                f"INSERT INTO backbeat_revoked VALUES {','.join(['(?, ?)'] * len(some))}"
                " ON CONFLICT (task_id) DO UPDATE SET expires = excluded.expires",
                *(word for each in some for word in (each, now + self.life)),
            )
        oldest_kept = f"SELECT expires FROM backbeat_revoked ORDER BY expires DESC LIMIT 1 OFFSET {MOST_KEPT - 1}"
        query(f"DELETE FROM backbeat_revoked WHERE expires < ? OR expires < ({oldest_kept})", now)

    def load(self) -> dict[str, float]:
        return dict(self._prepared()("SELECT * FROM backbeat_revoked WHERE expires > ? ORDER BY expires", time.time()))


class QueueRecord(RevocationRecord):
    """On RabbitMQ with no other store: a queue that is read, but never emptied."""

    _MOST_MESSAGES = 10_000

    def __init__(self, life: float, app: "App") -> None:
        super().__init__(life)
        self._broker = app.broker
        name = f"backbeat.revoked.{app.conf.control_exchange}"
        self._queue = Queue(name, max_length=self._MOST_MESSAGES)
        # What one reader holds, another cannot see. Only one connection can have this queue, so it is their lock.
        self._lock = Queue(f"{name}.reader", durable=False, exclusive=True)

    def add(self, task_ids: Sequence[str]) -> None:
        body = json.dumps({"format": _FORMAT, "ids": list(task_ids), "expires": time.time() + self.life})

        def publish(driver: Driver) -> None:
            driver.declare([self._queue])
            Producer(driver.channel).publish(body, self._queue.name, delivery_mode=2, expiration=self.life)

        self._broker.use(publish)

    def load(self) -> dict[str, float]:
        return self._broker.use(self._read, {"interval_start": 0.05, "interval_step": 0, "max_retries": 40})

    def _read(self, driver: Driver) -> dict[str, float]:
        found: dict[str, float] = {}
        driver.declare([self._queue])
        self._lock(driver.channel).declare()
        with driver.connection.channel() as channel:
            while (message := channel.basic_get(self._queue.name)) is not None:
                record = json.loads(message.body)
                refuse_newer("revocation", "RabbitMQ", record["format"], _FORMAT)
                found |= dict.fromkeys(record["ids"], record["expires"])
        driver.channel.queue_delete(self._lock.name)
        return found


def open_record(app: "App") -> RevocationRecord:
    """In the broker if it is Redis or SQLite; else in the result backend; else in a RabbitMQ queue."""
    life, broker = app.conf.control_revoke_expires, app.broker
    backend: Any = app.backend
    if broker.kind == "redis":
        prefix = app.conf.broker_transport_options.get("global_keyprefix", "")
        return RedisRecord(life, lambda work: broker.use(lambda driver: work(driver.channel.queues.link)), prefix)
    if broker.kind == "sqlite":
        return SqlRecord(life, lambda: broker.use(lambda driver: driver.channel.database), "?")
    if not backend.is_shared:
        return QueueRecord(life, app) if broker.kind == "amqp" else RevocationRecord(life)
    if urls.family(backend.url) == "sqlite":
        return SqlRecord(life, lambda: backend.database, "?")
    if urls.family(backend.url) == "postgres":
        return SqlRecord(life, lambda: backend.client, "%s")
    return RedisRecord(life, backend.client.use, backend.prefix)
