"""Asking a server on behalf of a page or a scrape, which must be answered even if that server is frozen."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

from backbeat import forks, native, urls
from backbeat.wording import cause_of

T = TypeVar("T")

_PATIENCE = 2.0
#: A reading that takes more CPU time than this is kept for `_REST` times as long, up to `_LONGEST_REST` seconds.
_COSTLY = 0.1
_REST = 20
_LONGEST_REST = 60.0


class Reading(Generic[T]):
    """`read` runs on a thread of its own, one at a time. Under a green pool, `call_soon` has the loop start that."""

    def __init__(self, read: Callable[[], T], call_soon: Callable[[Any], object] = lambda start: start()) -> None:
        self._read = read
        self._call_soon = call_soon
        self._busy: Any = native.original("_thread", "allocate_lock")()
        self._value: T | None = None
        self._began = self._kept_until = 0.0
        self._is_costly = False
        self._error = ""

    def begin(self) -> None:
        if time.monotonic() >= self._kept_until and self._busy.acquire(blocking=False):
            self._began = time.monotonic()
            self._call_soon(lambda: threading.Thread(target=self._take, name="backbeat-reading", daemon=True).start())

    def fresh(self) -> T | None:
        """What `begin` found; None if the server failed, or has not answered in time."""
        return self._value if self._wait() else None

    def latest(self) -> T | None:
        """The same, but the earlier value will do while a long reading is under way."""
        if not self._is_costly:
            self._wait()
        return self._value

    def expire(self) -> None:
        """What was read has changed."""
        self._kept_until = 0

    @property
    def fault(self) -> str:
        """Why there is no fresh value."""
        return f"{self._error}." if self._error else "It has not answered yet."

    def _wait(self) -> bool:
        if ended := self._busy.acquire(timeout=max(0.0, self._began + _PATIENCE - time.monotonic())):
            self._busy.release()
        return bool(ended)

    def _take(self) -> None:
        used = time.thread_time()
        try:
            with nullcontext() if native.green_library() else forks.held_off():  # A green worker never forks.
                self._value, self._error = self._read(), ""
            cost = time.thread_time() - used
            self._is_costly = cost > _COSTLY
            self._kept_until = time.monotonic() + min(_REST * cost, _LONGEST_REST) if self._is_costly else 0
        except Exception as error:
            self._value, self._error = None, urls.mask_within(cause_of(error))
        finally:
            self._busy.release()
