"""What every timer shares: kombu's heap of entries, made safe for threads and free of drift."""

import heapq
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import count
from typing import Any

from kombu.asynchronous import timer as kombu_timer

from backbeat import native
from backbeat.durations import to_seconds

logger = logging.getLogger("backbeat.timer")

_serial_numbers = count()
_FEWEST_WORTH_COMPACTING = 1024


class Entry(kombu_timer.Entry):
    """One call in waiting. Entries due at the same instant fire in the order they were made."""

    __slots__ = ("period", "serial")

    def __init__(
        self, fun: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(fun, args, kwargs)
        self.serial = next(_serial_numbers)
        self.period = 0.0

    def __lt__(self, other: "Entry") -> bool:
        return self.serial < other.serial

    def __repr__(self) -> str:
        return f"<Entry: {getattr(self.fun, '__qualname__', self.fun)}>"


_Entry = Entry


class BaseTimer(kombu_timer.Timer):
    """A heap of entries. Whoever owns it calls `fire_due`, and is told through `wake` when to look again.

    Any thread may add or cancel an entry. `call_at`, `call_after` and `cancel` are kombu's.
    """

    Entry = Entry
    #: Exceptions that pass through `fire_due` rather than being logged.
    propagate: tuple[type[BaseException], ...] = ()

    def __init__(
        self,
        max_interval: float | None = None,
        on_error: Callable[[BaseException], object] | None = None,
        on_tick: Callable[[float], object] | None = None,
    ) -> None:
        super().__init__(max_interval=max_interval, on_error=on_error)
        self.on_tick = on_tick
        self._lock = native.original("_thread", "RLock")()
        self._compact_at = _FEWEST_WORTH_COMPACTING

    def __bool__(self) -> bool:
        return True  # kombu's timer is falsy while it is empty.

    def wake(self) -> None:
        """An entry has become the earliest."""

    def call_repeatedly(
        self,
        secs: float | timedelta,
        fun: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> _Entry:
        """Call at every multiple of `secs` from now. Turns that pass during a slow call are dropped."""
        entry = Entry(fun, args, kwargs)
        entry.period = to_seconds(secs)
        if not entry.period:
            raise ValueError("A repeating call needs a period above zero.")
        return self.enter_after(entry.period, entry, priority)

    def enter_after(self, secs: float | timedelta, entry: _Entry, priority: int = 0) -> _Entry:
        seconds = secs.total_seconds() if isinstance(secs, timedelta) else float(secs)
        return self._enter(time.monotonic() + seconds, priority, entry)

    def enter_at(self, entry: _Entry, eta: float | datetime | None = None, priority: int = 0) -> _Entry:
        """`eta` is a datetime (naive means UTC), or a reading of `time.monotonic()` or of `time.time()`."""
        wall, now = time.time(), time.monotonic()
        if isinstance(eta, int | float) and abs(eta - wall) < abs(eta - now):
            eta += now - wall
        return self._enter(now if eta is None else kombu_timer.to_timestamp(eta), priority, entry)

    def _enter(self, eta: float, priority: int, entry: _Entry) -> _Entry:
        with self._lock:
            if len(self._queue) >= self._compact_at:
                self._queue[:] = sorted(each for each in self._queue if not each.entry.canceled)
                self._compact_at = max(2 * len(self._queue), _FEWEST_WORTH_COMPACTING)
            heapq.heappush(self._queue, kombu_timer.scheduled(eta, priority, entry))
            earliest = self._queue[0].entry is entry
        if earliest:
            self.wake()
        return entry

    def clear(self) -> None:
        with self._lock:
            for each in self._queue:
                each.entry.cancel()
            self._queue.clear()

    def fire_due(self) -> int:
        """Fire, in order, every entry that is due now, and count them."""
        now, fired, queue = time.monotonic(), 0, self._queue
        while True:
            with self._lock:
                if not queue or queue[0].eta > now:
                    return fired
                eta, priority, entry = heapq.heappop(queue)
            if not entry.canceled:
                fired += 1
                try:
                    self.apply_entry(entry)
                finally:
                    if (period := getattr(entry, "period", 0)) and not entry.canceled:
                        turns = (time.monotonic() - eta) // period + 1
                        self._enter(eta + turns * period, priority, entry)

    def apply_entry(self, entry: _Entry) -> None:
        try:
            entry()
        except self.propagate:
            raise
        except (Exception, SystemExit) as error:
            self._report(entry, error)

    def _report(self, entry: _Entry, error: BaseException) -> None:
        try:
            if self.handle_error(error):
                return
        except Exception:
            logger.exception("The timer's on_error raised")
        logger.error("The timer callback %r raised %r", entry, error, exc_info=error)

    def seconds_to_next(self) -> float:
        """How long the owner may sleep: until the next entry, and at most `max_interval`."""
        with self._lock:
            wait = self._queue[0].eta - time.monotonic() if self._queue else self.max_interval
        return float(min(max(wait, 0), self.max_interval))
