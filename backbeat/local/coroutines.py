"""Runs that are coroutines. Only a program that has some loads this module, and asyncio with it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from backbeat.local.job import Run

#: Is told a run's result, its error, and whether it was cancelled.
OnEnd = Callable[[Run, object, BaseException | None, bool], None]

# A loop keeps only weak references to its tasks.
_tasks: set[asyncio.Task[Any]] = set()


def start_task(run: Run, make: Callable[[], Awaitable[Any]], on_end: OnEnd) -> asyncio.Task[Any]:
    """Await what `make` returns on the running loop, for a run that has begun."""
    loop = asyncio.get_running_loop()

    def interrupt() -> None:
        with suppress(RuntimeError):  # The loop is closed, and the task is gone with it.
            loop.call_soon_threadsafe(task.cancel)

    def on_done(_: object) -> None:
        _tasks.discard(task)
        if task.cancelled() or task.exception() is not None:  # The second is a KeyboardInterrupt.
            on_end(run, None, None, True)
        else:
            on_end(run, *task.result(), False)

    task = loop.create_task(_outcome(make), name=run.job.name)
    _tasks.add(task)
    task.add_done_callback(on_done)
    run.interrupt = interrupt
    if run.unwanted:  # The cancellation came too early to find `interrupt`.
        task.cancel()
    return task


def run_on_own_loop(run: Run, awaitable: Awaitable[Any], on_end: OnEnd) -> None:
    """For a program with no loop of its own: the run holds its thread, as a plain function does."""

    async def main() -> None:
        await asyncio.wait([start_task(run, lambda: awaitable, on_end)])

    try:
        asyncio.run(main())
    finally:
        discard(awaitable)


def discard(awaitable: Awaitable[Any]) -> None:
    """Spare a coroutine that was cancelled before its first step the "never awaited" warning."""
    if asyncio.iscoroutine(awaitable):
        awaitable.close()


async def _outcome(make: Callable[[], Awaitable[Any]]) -> tuple[object, BaseException | None]:
    try:
        return await make(), None
    except (Exception, SystemExit) as error:  # Left alone, SystemExit would stop the caller's loop.
        return None, error
