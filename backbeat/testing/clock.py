"""The real beat under a clock that jumps from one slot to the next."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from backbeat.beat import checks
from backbeat.beat.declare import jobs_in_code
from backbeat.beat.entry import ScheduleEntry, evaluated
from backbeat.beat.instants import SECOND, instant_of, moment_of, placed, read_time, span
from backbeat.beat.ledger import RunLedger
from backbeat.beat.live import LiveSchedule
from backbeat.beat.persistent import PersistentScheduler
from backbeat.beat.stores.location import locate
from backbeat.beat.views import shown
from backbeat.clock import SYSTEM_CLOCK, ManualClock
from backbeat.durations import Duration, to_seconds
from backbeat.exceptions import NotRegistered
from backbeat.protocol.messages import SLOT
from backbeat.testing.isolation import isolated

if TYPE_CHECKING:
    from backbeat.app.app import App

_MOST_STEPS = 20_000


class JobRun(NamedTuple):
    job: str
    #: In the job's zone.
    slot: datetime
    task: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: What the task returned, or what it raised.
    result: Any = None
    error: BaseException | None = None


class _Collector(PersistentScheduler):
    """Keeps what it would send."""

    def __init__(self, app: "App", clock: ManualClock) -> None:
        self.sent: list[ScheduleEntry] = []
        super().__init__(app, clock=clock)

    def apply_entry(self, entry: ScheduleEntry, producer: Any = None) -> None:
        self.sent.append(entry)


class ScheduleClock:
    """Made by `start_clock`. Each run happens in the call that reaches it, and takes no time."""

    def __init__(self, app: "App", clock: ManualClock, run_tasks: bool) -> None:
        self._app = app
        self._clock = clock
        self._run_tasks = run_tasks
        self._beat = _Collector(app, clock)
        self._store = locate(app).open(app, clock=clock)
        self._ledger = RunLedger(app, clock)
        #: Every run so far, oldest first.
        self.runs: list[JobRun] = []

    @property
    def now(self) -> datetime:
        return shown(self._instant, self._app.timezone)

    def advance(self, duration: Duration) -> list[JobRun]:
        """Let that much time pass, and return the runs that were due, up to and including the new time."""
        return self.advance_to(moment_of(self._instant + span(to_seconds(duration))))

    def advance_to(self, moment: date | str) -> list[JobRun]:
        """The same, up to a time. One with no offset is in the app's zone."""
        end, before = placed(read_time(moment), self._app.timezone), len(self.runs)
        if end < self._instant:
            raise ValueError(f"The clock stands at {self.now}, and cannot go back to {moment}.")
        for _ in range(_MOST_STEPS):
            self._do_what_is_due()
            if self._instant >= end:
                return self.runs[before:]
            following = self._store.due(1).next
            self._clock.advance((min(following or end, end) - self._instant) / SECOND)
        raise ValueError(f"Jobs are due more than {_MOST_STEPS:,} times in that span. Advance by less, or pause one.")

    def close(self) -> None:
        self._beat.close()
        self._ledger.close()

    @property
    def _instant(self) -> int:
        return span(self._clock.time())

    def _do_what_is_due(self) -> None:
        while not self._beat.tick() or self._beat.sent:
            sent, self._beat.sent = self._beat.sent, []
            for entry in sorted(sent, key=lambda each: (instant_of(_slot_of(each)), each.name)):
                self._run(entry)

    def _run(self, entry: ScheduleEntry) -> None:
        task_id, headers = entry.options["task_id"], entry.options["headers"]
        if self._ledger.begin(task_id, headers, "test") != "run":
            return
        args, kwargs = evaluated(entry.args, entry.kwargs)
        run = JobRun(entry.name, _slot_of(entry), entry.task, tuple(args), dict(kwargs))
        if self._run_tasks and run.task not in self._app.tasks:
            run = run._replace(error=NotRegistered(run.task))
        elif self._run_tasks:
            done = self._app.tasks[run.task].apply(args, kwargs, task_id, throw=False, headers=headers)
            run = run._replace(error=done.result) if done.failed() else run._replace(result=done.result)
        self._ledger.end(task_id, headers, "failed" if run.error else "succeeded", run.error)
        if run.job != checks.CLEAN_UP:
            self.runs.append(run)


def _slot_of(entry: ScheduleEntry) -> datetime:
    return datetime.fromisoformat(entry.options["headers"][SLOT])


@contextmanager
def start_clock(app: "App", at: date | str | None = None, *, run_tasks: bool = True) -> Iterator[ScheduleClock]:
    """Start beat at the time `at`, or now. Meanwhile `app.now()` and `app.schedule` follow the clock."""
    with isolated(app):
        app.import_modules()
        for name, written in jobs_in_code(app).items():  # Beat would only log a faulty job, which a test may miss.
            if (entry := checks.make_entry(app, name, written)) is not None:
                checks.check_sendable(app, entry)
        clock = ManualClock(SYSTEM_CLOCK.time() if at is None else placed(read_time(at), app.timezone) / SECOND)
        following_it = {"now": lambda: clock.now().astimezone(app.timezone), "schedule": LiveSchedule(app, clock)}
        vars(app).update(following_it)
        try:
            with closing(ScheduleClock(app, clock, run_tasks)) as started:
                yield started
        finally:
            for name in following_it:
                vars(app).pop(name, None)
