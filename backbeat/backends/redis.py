"""Results in Celery's Redis keys. Each write is also published, so that callers wait without polling."""

import math
import time
from collections.abc import Generator, Sequence

from backbeat.backends.base import GROUP_PREFIX, Backend
from backbeat.backends.chords import CLAIM_SECONDS, SHORTEST_LIFE, Count
from backbeat.conf import Settings
from backbeat.exceptions import ImproperlyConfigured, StorageError
from backbeat.outage import LONGEST_PAUSE
from backbeat.protocol.messages import new_id
from backbeat.storage.lending import Lender
from backbeat.storage.redis import Client, Link, Script, redis

_OPTIONS = {"global_keyprefix", "master_name", "sentinel_kwargs", "visibility_timeout", "retry_policy"}
_COUNT = Script.beside(__file__, "chord.lua")


class RedisBackend(Backend):
    supports_autoexpire = counts_chords = True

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

    def put(self, key: str, value: bytes, only_if_new: bool = False) -> None:
        key = self.prefix + key
        if not only_if_new:
            self.client.pipeline([("SET", key, value, *self._expiry), ("PUBLISH", key, value)])
        elif self.client.call("SET", key, value, "NX", *self._expiry):
            self.client.call("PUBLISH", key, value)

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(self.client.call("MGET", *[self.prefix + key for key in keys])) if keys else []

    def delete(self, key: str) -> None:
        self.client.call("DEL", self.prefix + key)

    def open_chord(self, group_id: str, size: int, afresh: bool) -> None:
        claim, _, _, size_key, _ = self._chord_keys(group_id)
        expiry = ("EX", math.ceil(self.chord_life)) if self.chord_life else ()
        self.client.pipeline([*[("DEL", claim)] * afresh, ("SET", size_key, size, *expiry)])

    def count_member(self, group_id: str, task_id: str, index: int | None, entry: bytes) -> Count | list[bytes]:
        place = "+inf" if index is None else index
        arguments = (f"{task_id}:{place}", place, entry, math.ceil(self.chord_life or 0), CLAIM_SECONDS, new_id())
        answer = self.client.run(_COUNT, self._chord_keys(group_id), arguments)
        return answer if isinstance(answer, list) else Count(answer)

    def close_chord(self, group_id: str) -> None:
        claim, *others = self._chord_keys(group_id)
        self.client.pipeline([("SET", claim, "done", "EX", SHORTEST_LIFE), ("DEL", *others)])

    def _chord_keys(self, group_id: str) -> list[str]:
        """In the order that the script names them."""
        return [f"{self.prefix}{GROUP_PREFIX}{group_id}.{suffix}" for suffix in "cdjst"]

    def watch(self, keys: set[str], deadline: float) -> Generator[tuple[str, bytes], None, None]:
        yield from self.found(keys)
        while time.monotonic() < deadline:
            try:
                yield from self._listen(keys, deadline)
            except (StorageError, redis.RedisError, OSError):
                # A dropped subscription is no reason to stop waiting. If Redis stays away, this read says so.
                time.sleep(0.05)
                yield from self.found(keys)

    def _listen(self, keys: set[str], deadline: float) -> Generator[tuple[str, bytes], None, None]:
        # A channel of its own marks where this subscription begins, among what is left of the link's last one.
        channels = [*(self.prefix + key for key in keys), marker := self.prefix + new_id()]
        link = self._listeners.borrow()
        connection = link.connection
        try:
            connection.send_command("SUBSCRIBE", *channels, check_health=False)
            while connection.read_response()[:2] != [b"subscribe", marker.encode()]:
                pass
            yield from self.found(keys)
            while (left := deadline - time.monotonic()) > 0:
                if connection.can_read(min(left, LONGEST_PAUSE)):
                    _, channel, value = connection.read_response()
                    yield channel.decode().removeprefix(self.prefix), value
                else:
                    yield from self.found(keys)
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
