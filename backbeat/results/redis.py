"""Results in Celery's Redis keys. Each write is also published, so that callers wait without polling."""

import math
import time
from collections.abc import Generator, Sequence

from backbeat.conf import Settings
from backbeat.exceptions import ImproperlyConfigured, StorageError
from backbeat.outage import LONGEST_PAUSE
from backbeat.results.base import Backend
from backbeat.storage.lending import Lender
from backbeat.storage.redis import Client, Link, redis

_OPTIONS = {"global_keyprefix", "master_name", "sentinel_kwargs", "visibility_timeout", "retry_policy"}


class RedisBackend(Backend):
    supports_autoexpire = True

    def __init__(self, url: str, conf: Settings) -> None:
        super().__init__(url, conf)
        options = conf.result_backend_transport_options
        if unknown := options.keys() - _OPTIONS:
            raise ImproperlyConfigured(f"result_backend_transport_options: {min(unknown)!r} is not supported.")
        self.client = Client(url, conf.broker_timeout, {**options, **(conf.redis_backend_use_ssl or {})})
        prefix = options.get("global_keyprefix", "")
        self.prefix: str = prefix if not prefix or prefix[-1] in ":_-." else prefix + "_"
        self._expiry = ("PX", math.ceil(self.expires * 1000)) if self.expires else ()
        self._listeners = Lender(self.client.link, Link.close)

    def put(self, key: str, value: bytes) -> None:
        key = self.prefix + key
        self.client.pipeline([("SET", key, value, *self._expiry), ("PUBLISH", key, value)])

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(self.client.call("MGET", *[self.prefix + key for key in keys])) if keys else []

    def delete(self, key: str) -> None:
        self.client.call("DEL", self.prefix + key)

    def watch(self, key: str, deadline: float) -> Generator[bytes | None, None, None]:
        yield self.get_many([key])[0]
        while time.monotonic() < deadline:
            try:
                yield from self._listen(key, deadline)
            except (StorageError, redis.RedisError, OSError):
                # A dropped subscription is no reason to stop waiting. If Redis stays away, this read says so.
                time.sleep(0.05)
                yield self.get_many([key])[0]

    def _listen(self, key: str, deadline: float) -> Generator[bytes | None, None, None]:
        channel = (self.prefix + key).encode()
        link = self._listeners.borrow()
        connection = link.connection
        try:
            connection.send_command("SUBSCRIBE", channel, check_health=False)
            while connection.read_response()[:2] != [b"subscribe", channel]:
                pass  # Left over from this link's last subscription.
            yield self.get_many([key])[0]
            while (left := deadline - time.monotonic()) > 0:
                heard = connection.can_read(min(left, LONGEST_PAUSE))
                yield connection.read_response()[2] if heard else self.get_many([key])[0]
        except GeneratorExit:
            self._unsubscribe(link)
            raise
        except BaseException:
            self._listeners.discard(link)
            raise
        self._unsubscribe(link)

    def _unsubscribe(self, link: Link) -> None:
        try:
            link.connection.send_command("UNSUBSCRIBE", check_health=False)
        except (redis.RedisError, OSError):
            self._listeners.discard(link)
        else:
            self._listeners.give_back(link)

    def close(self) -> None:
        self.client.close()
        self._listeners.close()
