"""One local job's life: wait for a slot, apply the policies, hand a run over, hear how it ended."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, get_args

from backbeat.clock import Clock
from backbeat.local.functions import Function, check_runnable, is_coroutine_function
from backbeat.local.timing import LastRun, Timing
from backbeat.wording import require_choice

if TYPE_CHECKING:
    from backbeat.local.task import ScheduledTask

logger = logging.getLogger("backbeat.local")

Overlap = Literal["allow", "skip", "queue", "replace"]
Missed = Literal["once", "skip", "all"]

#: With missed="all", how many of the latest slots are made up for.
MOST_CATCH_UP = 1000
#: With overlap="allow", how many runs of one job may be under way.
MOST_AT_ONCE = 100
#: With missed="skip", how many seconds late a slot may be and still run.
GRACE = 0.5
#: The least time between two warnings of one kind about one job.
WARNING_INTERVAL = 60.0


class Run:
    """One call of a job's function, from when it asks for a thread or the loop until it ends."""

    def __init__(self, job: "Job", asked_at: float) -> None:
        self.job = job
        # `asked_at` and `began_at` are monotonic; `scheduled` and `started` are on the wall clock.
        self.asked_at = asked_at
        self.began_at: float | None = None
        self.scheduled = self.started = 0.0
        self.thread: int | None = None
        self.on_loop = self.unwanted = False
        #: Cancels the run from any thread. Only a coroutine has one.
        self.interrupt: Callable[[], object] | None = None


class Alarms(Protocol):
    def call_after(self, secs: float, fun: Callable[[], object], /) -> Any: ...


class Host(NamedTuple):
    """What a scheduler gives its jobs."""

    clock: Clock
    timer: Alarms
    launch: Callable[[Run], None]
    report: Callable[["Job", BaseException], None]


def check_policies(overlap: object, missed: object, follows_runs: bool = False) -> None:
    for name, value, choices, default in (("overlap", overlap, Overlap, "skip"), ("missed", missed, Missed, "once")):
        require_choice(name, value, get_args(choices))
        if follows_runs and value != default:
            raise ValueError(f"{name} goes with cron or a fixed rate: this job is timed from its last run")


class Job:
    """The timer's thread, the job's runs and the user all call in here, so one lock guards the state.

    No user's code is called under that lock, except a schedule's own arithmetic.
    """

    # A process may hold tens of thousands of jobs.
    __slots__ = (
        *("name", "function", "is_coroutine", "timing", "overlap", "missed", "handle"),
        *("cancelled", "ended", "runs", "skipped_slots", "missed_slots", "_last_run"),
        *("_host", "_lock", "_due", "_alarm", "_backlog", "_asking", "_running"),
        *("_future", "_failure", "_quiet_until"),
    )

    def __init__(self, name: str, function: Function, timing: Timing, overlap: Overlap, missed: Missed) -> None:
        check_runnable(function)
        check_policies(overlap, missed, timing.follows_runs)
        self.name, self.function, self.timing = name, function, timing
        self.overlap, self.missed = overlap, missed
        self.is_coroutine = is_coroutine_function(function)
        self.cancelled = self.ended = False
        self.runs = self.skipped_slots = self.missed_slots = 0
        # A blank for the first run to replace. If each job's first run added an object, the first period of
        # many jobs would set off the garbage collector, whose pauses make runs late.
        self._last_run = LastRun(0, 0, 0, None, None, False)
        self.handle: ScheduledTask
        self._host: Host
        self._lock = threading.RLock()
        self._due: float | None = None
        self._alarm: Any = None
        #: Slots that will run, oldest first. One run at a time asks for a thread on their behalf.
        self._backlog: list[float] = []
        self._asking = False
        self._running: list[Run] = []
        self._future: Future[Any] | None = None
        self._failure: BaseException | None = None
        self._quiet_until = -WARNING_INTERVAL
        if overlap == "replace" and not self.is_coroutine:
            logger.warning("A thread cannot be interrupted, so a run of %s will wait for the last to end.", name)

    def start(self, host: Host) -> None:
        self._host = host
        self._plan(None)

    @property
    def last_run(self) -> LastRun | None:
        return self._last_run if self.runs else None

    def next_time(self) -> float | None:
        """When the next slot is, on the wall clock."""
        due = self._due
        return None if due is None else self._on_wall(due)

    def follow_wall_clock(self) -> None:
        """Set the alarm afresh, since the wall clock has jumped."""
        with self._lock:
            self._set_alarm(self._due)

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = self.cancelled or not self.ended
            self._interrupt()
        self._finish()

    def withdraw(self) -> None:
        """Like `cancel`, but a one-off run that has begun still gives the future its outcome."""
        with self._lock:
            if self.timing.runs_once and (self._running or self.runs):
                self._interrupt()
                return
        self.cancel()

    @property
    def future(self) -> Future[Any]:
        # Made on demand: a future takes more memory than all the rest of a job.
        with self._lock:
            if self._future is None:
                self._future = Future()
                self._future.add_done_callback(self._on_future_done)
                if self.ended:
                    self._settle(self._future)
            return self._future

    def begin(self, run: Run) -> bool:
        """`run` has its thread or loop. False if there is no longer anything for it to do."""
        clock = self._host.clock
        with self._lock:
            self._asking = False
            began_at = clock.monotonic()
            if self.missed == "skip" and began_at - run.asked_at > GRACE:
                self._drop_stale(self.timing.now(clock))
            if not self._backlog:
                return False
            run.began_at, run.started = began_at, clock.time()
            run.scheduled = self._on_wall(self._backlog.pop(0))
            self._running.append(run)
            another = self._ask_for_run()
        if another:
            self._host.launch(another)
        return True

    def end(self, run: Run, result: object, error: BaseException | None, cancelled: bool = False) -> None:
        """The function has returned or raised, or its coroutine was cancelled."""
        last = LastRun(run.scheduled, run.started, self._host.clock.time(), result, error, cancelled)
        with self._lock:
            self._last_run = last
            self.runs += 1
        if error is not None:
            self._host.report(self, error)
        with self._lock:
            self._running.remove(run)
            another = self._ask_for_run()
            is_last = self._due is None and not (self._asking or self._running)
        if another:
            self._host.launch(another)
        elif is_last:
            self._plan(last)

    def _plan(self, last: LastRun | None) -> None:
        """Find the first time, or the one after `last`. The job ends if there is none."""
        if self.ended:
            return
        now = self.timing.now(self._host.clock)
        try:
            due = self.timing.first(now) if last is None else self.timing.after_run(last, now)
        except Exception as error:
            self._give_up(error)
            return
        if due is not None:
            with self._lock:
                self._set_alarm(due)
            return
        if last is not None and self.timing.runs_once:
            self._failure, self.cancelled = last.error, last.cancelled
        self._finish()

    def _give_up(self, error: Exception) -> None:
        error.add_note(f"The next time of {self.name} cannot be found, so it will not run again.")
        self._host.report(self, error)
        self._failure = error
        self._finish()

    def _set_alarm(self, due: float | None) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        if due is None or self.ended:
            self._due = self._alarm = None
        else:
            self._due = due
            self._alarm = self._host.timer.call_after(due - self.timing.now(self._host.clock), self._on_alarm)

    def _on_alarm(self) -> None:
        try:
            with self._lock:
                run = self._take_due_slots()
        except Exception as error:  # From a schedule of the user's own.
            self._give_up(error)
        else:
            if run:
                self._host.launch(run)

    def _take_due_slots(self) -> Run | None:
        due, now = self._due, self.timing.now(self._host.clock)
        if due is None or now < due:
            self._set_alarm(due)
            return None
        most = MOST_CATCH_UP if self.missed == "all" else 1
        slots, count, following = self.timing.take(due, now, most)
        self._set_alarm(following)
        if self._running and self.overlap != "allow":
            self._overlap(slots[-1], count)
        else:
            self._admit(slots, count, most, now)
        return self._ask_for_run()

    def _admit(self, slots: Sequence[float], count: int, most: int, now: float) -> None:
        backlog = self._backlog
        offered = len(backlog) + count
        backlog.extend(slots)
        del backlog[:-most]
        self.missed_slots += offered - len(backlog)
        if self.missed == "skip":
            self._drop_stale(now)

    def _drop_stale(self, now: float) -> None:
        if self._backlog and now - self._backlog[-1] > GRACE:
            self.missed_slots += len(self._backlog)
            self._backlog.clear()

    def _overlap(self, latest: float, count: int) -> None:
        """`count` slots have come while a run is under way."""
        if self.overlap == "replace":
            count += len(self._backlog) - 1
            self._backlog[:] = [latest]
            self._interrupt()
        elif self.overlap == "queue" and not self._backlog:
            count -= 1
            self._backlog.append(latest)
        self.skipped_slots += count
        if count and (now := self._host.clock.monotonic()) >= self._quiet_until:
            self._quiet_until = now + WARNING_INTERVAL
            logger.warning("%s is still running, so a slot was skipped (%d so far).", self.name, self.skipped_slots)

    def _ask_for_run(self) -> Run | None:
        room = MOST_AT_ONCE if self.overlap == "allow" else 1
        if not self._backlog or self._asking or len(self._running) >= room:
            return None
        self._asking = True
        return Run(self, self._host.clock.monotonic())

    def _interrupt(self) -> None:
        for run in self._running:
            # Once only: a second cancellation would cut the coroutine's own clean-up short.
            was_wanted, run.unwanted = not run.unwanted, True
            if was_wanted and run.interrupt is not None:
                run.interrupt()

    def _on_wall(self, time: float) -> float:
        clock = self._host.clock
        return time if self.timing.on_wall_clock else time - clock.monotonic() + clock.time()

    def _finish(self) -> None:
        with self._lock:
            if self.ended:
                return
            self.ended = True
            self._backlog.clear()
            self._set_alarm(None)
            future = self._future
        if future is not None:
            self._settle(future)

    def _settle(self, future: Future[Any]) -> None:
        if self.cancelled:
            future.cancel()
        if not future.set_running_or_notify_cancel():
            return
        if self._failure is not None:
            future.set_exception(self._failure)
        else:
            future.set_result(self._last_run.result)

    def _on_future_done(self, future: Future[Any]) -> None:
        if future.cancelled():
            self.cancel()
