"""Which workers there are: heard through their heartbeats, and asked by remote control."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from backbeat import urls
from backbeat.wording import cause_of

if TYPE_CHECKING:
    from backbeat.app.app import App

#: Listening goes on for this long after the last look, so a dashboard that nobody watches costs nothing.
_INTEREST = 120.0
_ASK_EVERY = 10.0
_FIRST_ANSWERS_WITHIN = 2.5
_FORGET_AFTER = 600.0
_MOST_WORKERS = 2000
_BEATS_KEPT = 30


@dataclass
class Member:
    name: str
    heard_at: float = 0.0
    has_left: bool = False
    #: Its latest heartbeat, and how many tasks it was running at each of the last few.
    beat: dict[str, Any] = field(default_factory=dict)
    load: deque[int] = field(default_factory=lambda: deque(maxlen=_BEATS_KEPT))
    stats: dict[str, Any] = field(default_factory=dict)
    queues: list[str] = field(default_factory=list)

    @property
    def state(self) -> str:
        interval = freq if isinstance(freq := self.beat.get("freq"), int | float) else _ASK_EVERY
        return "offline" if self.has_left else "silent" if time.time() - self.heard_at > 3 * interval + 1 else "online"


class Roster:
    def __init__(self, app: "App") -> None:
        self._app = app
        self._members: dict[str, Member] = {}
        self._lock = threading.Lock()
        self._threads: dict[str, threading.Thread] = {}
        self._wanted_until = 0.0
        self._receiver: Any = None
        self._surveyed = threading.Event()
        self._news = threading.Event()
        #: Why workers cannot be heard or asked, if they cannot.
        self.fault = ""

    def members(self) -> list[Member]:
        with self._lock:
            now = time.monotonic()
            if is_first_look := now > self._wanted_until:
                self._members.clear()
                self._surveyed.clear()
            self._wanted_until = now + _INTEREST
            for name, work in (("backbeat-heartbeats", self._listen), ("backbeat-survey", self._survey)):
                if name not in self._threads or not self._threads[name].is_alive():
                    self._threads[name] = threading.Thread(target=self._repeat, args=(work,), name=name, daemon=True)
                    self._threads[name].start()
        if is_first_look:
            self._surveyed.wait(_FIRST_ANSWERS_WITHIN)
        with self._lock:
            self._members = {
                k: each for k, each in self._members.items() if time.time() - each.heard_at < _FORGET_AFTER
            }
            return sorted(self._members.values(), key=lambda each: each.name)

    def close(self) -> None:
        self._wanted_until = 0
        self._news.set()
        if self._receiver:
            self._receiver.should_stop = True

    def _repeat(self, work: Callable[[], None]) -> None:
        while time.monotonic() < self._wanted_until:
            try:
                work()
            except Exception as error:
                self.fault = urls.mask_within(cause_of(error))
                self._surveyed.set()
                time.sleep(2)

    def _listen(self) -> None:
        # A silence ends the capture, so that a connection that has died without a word is replaced.
        with self._app.connection_for_read() as connection, suppress(TimeoutError):
            receiver = self._receiver = self._app.events.Receiver(connection, routing_key="worker.#")
            for event in receiver.itercapture(timeout=3 * _ASK_EVERY, wakeup=True):
                if event["type"].startswith("worker-"):
                    self._hear(event)
                if time.monotonic() > self._wanted_until:
                    return

    def _hear(self, event: dict[str, Any]) -> None:
        member = self._member(event.get("hostname"))
        member.beat, member.has_left = event, event["type"] == "worker-offline"
        member.load.append(active if isinstance(active := event.get("active"), int) else 0)
        if event["type"] == "worker-online":
            self._news.set()

    def _survey(self) -> None:
        self._news.clear()
        for node, stats in self._ask("stats", 0.5):
            if isinstance(stats, dict):
                self._member(node).stats = stats
        for node, queues in self._ask("active_queues", 0.5):
            if isinstance(queues, list):
                self._member(node).queues = [str(each.get("name")) for each in queues if isinstance(each, dict)]
        self.fault = ""
        self._surveyed.set()
        if self._news.wait(_ASK_EVERY):
            time.sleep(0.5)  # A worker says that it is online a moment before it takes commands.

    def _ask(self, command: str, timeout: float) -> list[tuple[str, Any]]:
        replies = self._app.control.broadcast(command, reply=True, timeout=timeout)
        return [answer for reply in replies or () for answer in reply.items()]

    def _member(self, name: object) -> Member:
        with self._lock:
            member = self._members.get(key := str(name)[:255]) or Member(key)
            if len(self._members) < _MOST_WORKERS:
                self._members[key] = member
            member.heard_at = time.time()
            return member
