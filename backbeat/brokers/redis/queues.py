"""Redis's queues. Each atomic step is one of the Lua scripts beside this file."""

import json
import math
import time
from collections.abc import Collection, Sequence
from typing import Any

from backbeat.brokers.leases import Claim, Holder, Item, Queues
from backbeat.exceptions import StorageError
from backbeat.protocol.deliveries import DeadLetter, Delivery, Fate
from backbeat.storage.redis import Command, Link, Script, redis

_EXCHANGE, _RENEW, _DELAY, _REVIVE = (
    Script.beside(__file__, "common.lua", f"{name}.lua") for name in ("exchange", "renew", "delay", "revive")
)
_FORMAT = 1
_MOST_A_CLAIM = 1000
_POLL_UNWATCHED = 0.05


class RedisQueues(Queues):
    """Priority 0 is served first, as by Celery on Redis. `channel` is kombu's, and names the lists."""

    poll_interval = 1.0

    def __init__(self, channel: Any) -> None:
        self._channel = channel
        self._prefix = channel.global_keyprefix + "backbeat:"
        self._lists: dict[tuple[str, int], bytes] = {}
        self._watcher: Link | None = None
        self.link = Link(channel.pool)
        self.link.check_format(self._prefix + "format:broker", "broker", _FORMAT)

    def _list(self, queue: str, priority: int) -> bytes:
        if (key := self._lists.get((queue, priority))) is None:
            name = self._channel.global_keyprefix + self._channel._q_for_pri(queue, priority)
            key = self._lists[queue, priority] = name.encode()
        return key

    def _all_lists(self, names: Sequence[str]) -> list[bytes]:
        return [self._list(name, priority) for priority in self._channel.priority_steps for name in names]

    def put(self, items: Sequence[Item]) -> None:
        pushes: dict[bytes, list[bytes]] = {}
        delays: list[Any] = []
        for queue, priority, wait, envelope in items:
            key = self._list(queue, priority)
            if wait > 0:
                delays += (queue, key, _milliseconds(wait), envelope)
            else:
                pushes.setdefault(key, [b"LPUSH", key]).append(envelope)
        if pushes:
            self.link.pipeline(list(pushes.values()))
        if delays:
            self.link.run(_DELAY, (), (self._prefix, *delays))

    def exchange(
        self, holder: Holder, settled: Sequence[Delivery], names: Sequence[str], want: int
    ) -> tuple[list[Claim], float]:
        done = [delivery.tag for delivery in settled if delivery.fate is Fate.DONE]
        # Each goes to the front of its list, so the last must go first.
        others = [word for each in reversed(settled) if each.fate is not Fate.DONE for word in _fate(each)]
        want, number = min(want, _MOST_A_CLAIM), holder.asked
        holder.asked += want
        lists = self._all_lists(names) if want else []
        head = (self._prefix, holder.name, _milliseconds(holder.seconds), want, number, len(done))
        wait, *taken = self.link.run(_EXCHANGE, lists, (*head, *done, *others))
        claims: list[Claim] = []
        for place, envelopes in zip(taken[::2], taken[1::2], strict=True):
            key, name = lists[place - 1], names[(place - 1) % len(names)]
            first = number + len(claims) + 1
            claims += [(b"%d:%b" % (n, key), name, envelope, None) for n, envelope in enumerate(envelopes, first)]
        return claims, math.inf if wait < 0 else wait / 1000

    def renew(self, holder: Holder, names: Sequence[str], reap: bool) -> int:
        count: int = self.link.run(
            _RENEW, (), (self._prefix, holder.name, _milliseconds(holder.seconds), int(reap), *names)
        )
        if count < 0:
            raise StorageError("its database has been wiped, so the queues must be declared again")
        return count

    def held_by(self, holder: Holder) -> Collection[Any]:
        return list(self.link.call("HKEYS", f"{self._prefix}held:{holder.name}"))

    def watch(self) -> int | None:
        """Celery's producers announce nothing, so ask Redis to report changes to the keys that `peek` reads."""
        self._watcher = Link(self._channel.pool)
        try:
            self.link.call("CLIENT", "TRACKING", "ON", "REDIRECT", self._watcher.call("CLIENT", "ID"))
            self._watcher.call("SUBSCRIBE", "__redis__:invalidate")
        except StorageError as error:
            if not isinstance(error.__cause__, redis.ResponseError):
                raise
            self.poll_interval = _POLL_UNWATCHED  # Some proxies and access lists forbid these commands.
            return None
        return int(self._watcher.connection._sock.fileno())

    def acknowledge_wake(self) -> None:
        assert self._watcher
        try:
            heard = self._watcher.connection._sock.recv(1 << 16)  # What it says does not matter.
        except OSError as error:
            raise StorageError(str(error)) from error
        if not heard:
            raise StorageError("the server closed the connection")

    def peek(self, names: Sequence[str]) -> float:
        lists = self._all_lists(names) or [self._prefix]
        ready, earliest, (seconds, microseconds) = self.link.pipeline(
            [("EXISTS", *lists), ("ZRANGE", self._prefix + "delayed", 0, 0, "WITHSCORES"), ("TIME",)]
        )
        if ready:
            return 0
        return float(earliest[1]) / 1000 - int(seconds) - int(microseconds) / 1e6 if earliest else math.inf

    def purge_delayed(self, name: str) -> int:
        lists = {key + b"\0" for key in self._all_lists([name])}
        cursor, removed = b"0", 0
        while True:
            cursor, found = self.link.call("ZSCAN", self._prefix + "delayed", cursor, "COUNT", 1000)
            if doomed := [member for member in found[::2] if member.startswith(tuple(lists))]:
                removed += self.link.call("ZREM", self._prefix + "delayed", *doomed)
            if cursor == b"0":
                return removed

    def delayed(self, names: Collection[str], limit: int) -> list[bytes]:
        lists = set(self._all_lists(list(names)))
        members = [each.partition(b"\0") for each in self.link.call("ZRANGE", self._prefix + "delayed", 0, limit - 1)]
        return [envelope for key, _, envelope in members if key in lists]

    def dead_letters(self, limit: int) -> list[DeadLetter]:
        ids = self.link.call("ZRANGE", self._prefix + "dead", 0, limit - 1) if limit else []
        commands: list[Command] = [("LRANGE", f"{self._prefix}dead:{each.decode()}", 0, -1) for each in ids]
        records = [record.split(b"\0", 2) for same_id in self.link.pipeline(commands) for record in same_id]
        return [DeadLetter(*json.loads(facts))._replace(message=envelope) for facts, _, envelope in records][:limit]

    def count_dead_letters(self) -> int:
        return int(self.link.call("ZCARD", self._prefix + "dead"))

    def has_dead_letter(self, letter_id: str) -> bool:
        return bool(self.link.call("EXISTS", f"{self._prefix}dead:{letter_id}"))

    def remove_dead_letter(self, letter_id: str, retry: bool) -> int:
        return int(self.link.run(_REVIVE, (), (self._prefix, letter_id, int(retry))))

    def close(self) -> None:
        self.link.close()
        if self._watcher:
            self._watcher.close()


def _fate(delivery: Delivery) -> tuple[Any, str, str | int]:
    assert delivery.fate
    if delivery.fate is Fate.PARK:
        letter = delivery.as_dead_letter(time.time())
        return delivery.tag, "park", f"{letter.id}\0{json.dumps(letter[:6])}"
    return delivery.tag, delivery.fate.value, _milliseconds(max(delivery.due - time.time(), 0))


def _milliseconds(seconds: float) -> int:
    """Rounded up, and one more for the server's clock, which is rounded down."""
    return math.ceil(seconds * 1000) + 1
