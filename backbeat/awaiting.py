"""Awaiting an `async def` task so that time limits reach it, from async code or from plain code."""

import asyncio
import atexit
import contextvars
import os
import selectors
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from billiard.exceptions import SoftTimeLimitExceeded

from backbeat.native import green_library

_PATIENCE_WITH_CANCELLED = 1.0

_local = threading.local()
_loop: asyncio.AbstractEventLoop | None = None


class Interruptible:
    """Awaits a task's coroutine, and can raise any exception where it waits. asyncio alone can only cancel."""

    def __init__(self) -> None:
        self.task: asyncio.Task[Any] | None = None
        self._coroutine: Coroutine[Any, Any, Any] | None = None
        self._error: BaseException | None = None

    def __call__(self, coroutine: Coroutine[Any, Any, Any]) -> "Interruptible":
        self._coroutine = coroutine
        return self

    def throw(self, error: BaseException) -> None:
        if self.task and self._coroutine:
            self._error = error
            self.task.cancel()

    def __await__(self) -> Generator[Any, Any, Any]:
        assert self._coroutine and self.task
        thrown: BaseException | None = None
        try:
            while True:
                awaited = self._coroutine.throw(thrown) if thrown else self._coroutine.send(None)
                try:
                    yield awaited
                    thrown = None
                except BaseException as error:
                    thrown = error
                    if self._error and isinstance(error, asyncio.CancelledError):
                        thrown, self._error = self._error, None
                        self.task.uncancel()
        except StopIteration as end:
            return end.value
        finally:
            self._coroutine = None


def run_to_end(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Return the coroutine's value, or raise its exception, in code that is not async."""
    awaited = Interruptible()(coroutine)
    if green_library():
        loop = _shared_loop()
        future = asyncio.run_coroutine_threadsafe(_outcome_of(awaited), loop)
        try:
            return _wait(future.result, lambda error: loop.call_soon_threadsafe(awaited.throw, error))
        finally:
            future.cancel()
    if asyncio._get_running_loop() is not None:  # An eager call from async code: this thread's loop is taken.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(contextvars.copy_context().run, asyncio.run, coroutine).result()
    loop = _own_loop()
    task = loop.create_task(_outcome_of(awaited))
    try:
        return _wait(lambda: loop.run_until_complete(task), awaited.throw)
    finally:
        if task.cancel():  # It was cut off, and must not wake up during the next task.
            loop.run_until_complete(asyncio.wait([task], timeout=_PATIENCE_WITH_CANCELLED))


def _wait(outcome: Callable[[], tuple[Any, BaseException | None]], pass_in: Callable[[Exception], object]) -> Any:
    """A pool raises the soft limit here, in the code that waits; the coroutine is what must hear it."""
    while True:
        try:
            value, error = outcome()
        except SoftTimeLimitExceeded as limit:
            pass_in(limit)
        else:
            if error is not None:
                raise error
            return value


async def _outcome_of(awaited: Interruptible) -> tuple[Any, BaseException | None]:
    """As a value, because asyncio lets a task's SystemExit end the whole loop."""
    awaited.task = asyncio.current_task()
    try:
        return await awaited, None
    except BaseException as error:
        return None, error


def _own_loop() -> asyncio.AbstractEventLoop:
    """One for each thread, for good, because async clients stay tied to the loop that they first ran on."""
    if getattr(_local, "pid", None) != os.getpid():
        _local.pid, _local.loop = os.getpid(), asyncio.new_event_loop()
        atexit.register(_local.loop.close)
    loop: asyncio.AbstractEventLoop = _local.loop
    return loop


def _shared_loop() -> asyncio.AbstractEventLoop:
    """asyncio allows one running loop on a thread, and all greenlets are on the same thread."""
    global _loop
    if _loop is None:
        _loop = asyncio.SelectorEventLoop(_DiscreetSelector())
        threading.Thread(target=_loop.run_forever, name="backbeat-asyncio", daemon=True).start()
    return _loop


class _DiscreetSelector(selectors.DefaultSelector):
    """While the shared loop sleeps, other greenlets must not see it as running: they may start loops of their own."""

    _theirs: asyncio.AbstractEventLoop | None = None

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        asyncio._set_running_loop(self._theirs)
        try:
            return super().select(timeout)
        finally:
            self._theirs = asyncio._get_running_loop()
            asyncio._set_running_loop(_loop)
