"""Keeping forks apart from the work of background threads.

A child inherits every lock as it was, but none of the threads that would release them. A thread
that is importing a module or filling a cached property at the wrong moment would hang the child.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from backbeat import native

# After this long a thread is waiting for a server, not holding the interpreter's locks.
_PATIENCE = 0.5

_gate: Any = native.original("_thread", "allocate_lock")()
#: When each piece of work in progress began.
_at_work: list[float] = []


@contextmanager
def held_off() -> Iterator[None]:
    """For a background thread, around each piece of its work."""
    with _gate:
        _at_work.append(began := time.monotonic())
    try:
        yield
    finally:
        _at_work.remove(began)


@contextmanager
def quiet_moment() -> Iterator[None]:
    """For the thread that forks: wait for such work to end, and let no more begin."""
    with _gate:
        while time.monotonic() - max(_at_work, default=-_PATIENCE) < _PATIENCE:
            time.sleep(0.001)
        yield


def _reset_in_child() -> None:
    global _gate, _at_work
    _gate, _at_work = native.original("_thread", "allocate_lock")(), []


os.register_at_fork(after_in_child=_reset_in_child)
