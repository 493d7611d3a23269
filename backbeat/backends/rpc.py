"""`rpc://`: a result is a message to the process that sent the task, and only that process can read it."""

import os
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kombu import Consumer, Producer, Queue

from backbeat.backends.base import KEY_PREFIX, Backend, Meta
from backbeat.conf import Settings
from backbeat.exceptions import BackendError, ImproperlyConfigured
from backbeat.protocol.messages import new_id
from backbeat.storage.lending import Lender

if TYPE_CHECKING:
    from backbeat.app.request import Request
    from backbeat.brokers.broker import Broker
    from backbeat.brokers.driver import Driver

_MOST_KEPT = 100_000
_LONGEST_TURN = 0.05
_GLANCE = 0.002


class _Replies:
    """One process's reply queue, and the latest state of each task that has arrived on it."""

    def __init__(self, broker: "Broker", life: float) -> None:
        self.queue = Queue(new_id(), auto_delete=True, expires=life)
        self.arrived: dict[str, bytes] = {}
        self._broker = broker
        self._lock = threading.Lock()
        self._listeners = Lender(self._listen, broker.driver_class.abandon)

    def _listen(self) -> "Driver":
        driver = self._broker.connect()
        Consumer(driver.channel, [self.queue], no_ack=True, on_message=self._keep).consume()
        return driver

    def _keep(self, message: Any) -> None:
        body, key = message.body, f"{KEY_PREFIX}{message.properties.get('correlation_id')}"
        self.arrived[key] = body.encode() if isinstance(body, str) else bytes(body)
        if len(self.arrived) > _MOST_KEPT:
            del self.arrived[next(iter(self.arrived))]

    def collect(self, patience: float) -> None:
        """Wait this long for one message. Only one thread reads at a time, and it does so for all."""
        if not self._lock.acquire(timeout=patience):
            return
        try:
            self._listeners.use(lambda driver: _drain(driver, patience))
        except self._broker.errors as error:
            raise BackendError(f"Results cannot be read from {self._broker}: {error}") from error
        finally:
            self._lock.release()

    def close(self) -> None:
        self._listeners.close()


def _drain(driver: "Driver", patience: float) -> None:
    deadline = time.monotonic() + _LONGEST_TURN
    with suppress(TimeoutError):
        driver.connection.drain_events(timeout=patience)
        while time.monotonic() < deadline:
            driver.connection.drain_events(timeout=_GLANCE)


class RpcBackend(Backend):
    supports_autoexpire = True
    is_shared = False

    def __init__(self, url: str, conf: Settings, broker: "Broker") -> None:
        super().__init__(url, conf)
        self._broker = broker
        self._replies_by_pid: dict[int, _Replies] = {}

    @property
    def _replies(self) -> _Replies:
        pid = os.getpid()
        return self._replies_by_pid.get(pid) or self._replies_by_pid.setdefault(
            pid, _Replies(self._broker, self.expires or 86400)
        )

    @property
    def reply_queue(self) -> Any:
        """Must exist before a task that names it is sent."""
        return self._replies.queue

    def store_meta(self, meta: Meta, request: "Request | None") -> None:
        body = self.encode(meta)
        if request is None or not request.reply_to:
            return
        labels = {"content_type": self._content_type, "content_encoding": self._encoding}

        def reply(driver: "Driver") -> None:
            Producer(driver.channel).publish(body, request.reply_to, correlation_id=meta["task_id"], **labels)

        self._broker.use(reply)

    def put(self, key: str, value: bytes, only_if_new: bool = False) -> None:
        raise ImproperlyConfigured("rpc:// stores nothing, so it cannot save a group. Use Redis, PostgreSQL or SQLite.")

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        self._replies.collect(_GLANCE)
        return [self._replies.arrived.get(key) for key in keys]

    def delete(self, key: str) -> None:
        self._replies.arrived.pop(key, None)

    def watch(self, keys: set[str], deadline: float) -> Generator[tuple[str, bytes], None, None]:
        replies = self._replies
        left = _GLANCE
        while left > 0:
            replies.collect(min(left, _LONGEST_TURN))
            yield from [(key, value) for key in keys if (value := replies.arrived.get(key))]
            left = deadline - time.monotonic()

    def close(self) -> None:
        self._replies.close()
