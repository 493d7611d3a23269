"""Where a run happens: on a thread of ours, on the user's executor, or on the caller's event loop."""

import inspect
import sys
import threading
from collections.abc import Awaitable
from concurrent.futures import Executor, Future
from functools import partial
from typing import TYPE_CHECKING, Any

from backbeat.clock import Clock
from backbeat.local.job import WARNING_INTERVAL, Alarms, Run, logger
from backbeat.local.threads import DaemonPool

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

#: A run that waits this many seconds for a thread is warned about.
LONG_WAIT = 0.2
_MOST_CULPRITS_NAMED = 5


def running_loop() -> "AbstractEventLoop | None":
    """This thread's event loop. A program that has not imported asyncio has none."""
    asyncio = sys.modules.get("asyncio")
    try:
        return None if asyncio is None else asyncio.get_running_loop()
    except (RuntimeError, AttributeError):  # The second while another thread is importing it.
        return None


class Runner:
    def __init__(self, executor: Executor | None, clock: Clock, timer: Alarms) -> None:
        self.pool = DaemonPool(self._call, 1, "scheduling-")
        self.loop: AbstractEventLoop | None = None
        self._executor = executor
        self._clock = clock
        self._timer = timer
        #: Every run that waits or is under way, oldest first. Each use of it is one atomic operation.
        self._runs: dict[Run, None] = {}
        self._watching = False
        self._quiet_until: dict[str, float] = {}

    def launch(self, run: Run) -> None:
        self._runs[run] = None
        try:
            if run.job.is_coroutine and self.loop is not None:
                run.on_loop = True
                self.loop.call_soon_threadsafe(self._begin_on_loop, run)
            elif self._executor is None:
                self.pool.put(run)
                if len(self._runs) > self.pool.size:
                    self._watch()
            else:
                self._submit(self._executor, run)
                self._watch()
        except Exception as error:  # The loop is closed, the executor shut down, or no thread can be had.
            self._never_ran(run, error)

    def unfinished(self) -> list[Run]:
        """The runs that are under way, but for the one that is asking."""
        me = threading.get_ident()
        return [run for run in list(self._runs) if run.began_at is not None and run.thread != me]

    def _submit(self, executor: Executor, run: Run) -> None:
        processes = sys.modules.get("concurrent.futures.process")
        if processes is None or not isinstance(executor, processes.ProcessPoolExecutor):
            executor.submit(self._call, run).add_done_callback(partial(self._on_thread_done, run))
        elif self._begin(run):
            # Only the function can go to another process, so the run counts from when it is sent.
            executor.submit(run.job.function).add_done_callback(partial(self._on_process_done, run))

    def _on_thread_done(self, run: Run, future: Future[None]) -> None:
        if run in self._runs and run.began_at is None:
            self._never_ran(run, None if future.cancelled() else future.exception())

    def _on_process_done(self, run: Run, future: Future[Any]) -> None:
        if future.cancelled() or future.exception() is not None:
            self._never_ran(run, None if future.cancelled() else future.exception())
        else:
            self._end(run, future.result(), None)

    def _never_ran(self, run: Run, error: BaseException | None) -> None:
        if run.began_at is not None or self._begin(run):
            self._end(run, None, error, cancelled=error is None)

    def _call(self, run: Run) -> None:
        run.thread = threading.get_ident()
        if not self._begin(run):
            return
        try:
            result = run.job.function()
            if result is not None and inspect.isawaitable(result):
                self._await(run, result)
                return
        except BaseException as error:  # Even SystemExit: here it would end a thread, not the program.
            self._end(run, None, error)
        else:
            self._end(run, result, None)

    def _await(self, run: Run, awaitable: Awaitable[Any]) -> None:
        from backbeat.local import coroutines

        def on_loop() -> None:
            task = coroutines.start_task(run, lambda: awaitable, self._end)
            task.add_done_callback(lambda _: coroutines.discard(awaitable))

        if self.loop is None:
            coroutines.run_on_own_loop(run, awaitable, self._end)
        else:
            run.on_loop, run.thread = True, None
            self.loop.call_soon_threadsafe(on_loop)

    def _begin_on_loop(self, run: Run) -> None:
        from backbeat.local import coroutines

        if self._begin(run):
            coroutines.start_task(run, run.job.function, self._end)

    def _begin(self, run: Run) -> bool:
        if not (begun := run.job.begin(run)):
            self._runs.pop(run, None)
        return begun

    def _end(self, run: Run, result: object, error: BaseException | None, cancelled: bool = False) -> None:
        try:
            run.job.end(run, result, error, cancelled)
        finally:
            self._runs.pop(run, None)

    def _watch(self) -> None:
        if not self._watching:
            self._watching = True
            self._timer.call_after(LONG_WAIT, self._warn_of_long_waits)

    def _warn_of_long_waits(self) -> None:
        # Looks while the wait lasts, not when it ends, since the culprit may never return.
        self._watching = False
        now = self._clock.monotonic()
        runs = [run for run in list(self._runs) if not run.on_loop]
        waiting = [run for run in runs if run.began_at is None and not run.job.ended]
        if not waiting:
            return
        self._watch()
        self._quiet_until = {name: time for name, time in self._quiet_until.items() if time > now}
        kept = [run for run in waiting if now - run.asked_at >= LONG_WAIT]
        unwarned = [run for run in kept if run.job.name not in self._quiet_until]
        busy = sorted((run.began_at, run.job.name) for run in runs if run.began_at is not None)
        if not unwarned or (self._executor is None and len(busy) < self.pool.size):
            return
        self._quiet_until.update((run.job.name, now + WARNING_INTERVAL) for run in unwarned)
        culprits = [f"{name} (for {now - began_at:.1f}s)" for began_at, name in busy[:_MOST_CULPRITS_NAMED]]
        logger.warning(
            "%s has waited %.1fs for a thread%s, since all are busy with %s. Give the %s more threads.",
            unwarned[0].job.name,
            now - unwarned[0].asked_at,
            f", with {len(kept) - 1} more beside it" if len(kept) > 1 else "",
            ", ".join(culprits) or "other work",
            "scheduler (pool_size)" if self._executor is None else "executor",
        )
