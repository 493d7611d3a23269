"""Asking a server on behalf of a page or a scrape, which must be answered even if that server is frozen."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

from backbeat import forks, native, urls

T = TypeVar("T")

_PATIENCE = 2.0
#: A slow reading is kept for this many times as long as it took, which bounds its share of the CPU.
_REST = 20
_SLOW = 0.1


class Reading(Generic[T]):
    """`read` runs on a thread of its own, one at a time. Under a green pool, `call_soon` has the loop start that."""

    def __init__(self, read: Callable[[], T], call_soon: Callable[[Any], object] = lambda start: start()) -> None:
        self._read = read
        self._call_soon = call_soon
        self._busy: Any = native.original("_thread", "allocate_lock")()
        self._value: T | None = None
        self._began = self._took = self._kept_until = 0.0
        self._error = ""

    def begin(self) -> None:
        if time.monotonic() >= self._kept_until and self._busy.acquire(blocking=False):
            self._began = time.monotonic()
            self._call_soon(lambda: threading.Thread(target=self._take, name="backbeat-reading", daemon=True).start())

    def result(self) -> T | None:
        """What the latest `begin` found; None if the server failed or is slower than it was."""
        if self._busy.acquire(timeout=max(0.0, self._began + _PATIENCE - time.monotonic())):
            self._busy.release()
        elif time.monotonic() - self._began > 3 * self._took:
            return None
        return self._value

    def expire(self) -> None:
        """What was read has changed."""
        self._kept_until = 0

    @property
    def has_failed(self) -> bool:
        return bool(self._error)

    @property
    def fault(self) -> str:
        """Why the result is None."""
        return self._error or "It has not answered yet."

    def _take(self) -> None:
        try:
            with nullcontext() if native.green_library() else forks.held_off():  # A green worker never forks.
                self._value, self._error = self._read(), ""
            self._took = time.monotonic() - self._began
            self._kept_until = time.monotonic() + _REST * min(self._took, 3) if self._took > _SLOW else 0
        except Exception as error:
            self._value, self._error = None, urls.mask(str(error) or type(error).__name__)
        finally:
            self._busy.release()
