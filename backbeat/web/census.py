"""How an app's jobs are doing, read from beat's store."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from backbeat.beat.book import Book, batches
from backbeat.beat.instants import SECOND
from backbeat.beat.records import Job, Run
from backbeat.beat.stores.location import locate, namespace_of

if TYPE_CHECKING:
    from backbeat.app.app import App

#: Stands for all the jobs that have no series of their own.
OTHERS = "(other)"
UNUSUAL_STATES = ("late", "failing", "paused")

#: A slot that no beat has claimed, or a run that no worker has begun, is late after this long.
_GRACE = 5 * SECOND
_RECENT_RUNS = 1000


@dataclass
class Figures:
    """Of one job, or the worst and the sums of many. Times are in seconds."""

    overdue: float = 0.0
    lateness: float | None = None
    last_success: float | None = None
    runs: int = 0
    missed: int = 0
    failures: int = 0

    def add(self, job: Job, now: int) -> None:
        self.overdue = max(self.overdue, overdue_by(job, now) / SECOND)
        if job.lateness is not None:
            self.lateness = max(self.lateness or 0, job.lateness / SECOND)
        if job.succeeded_at is not None:
            self.last_success = min(self.last_success or float("inf"), job.succeeded_at / SECOND)
        self.runs += job.runs
        self.missed += job.missed
        self.failures = max(self.failures, job.failures)


@dataclass
class Census:
    total: int = 0
    #: The names of the jobs in each unusual state, in order.
    named: dict[str, list[str]] = field(default_factory=lambda: {state: [] for state in UNUSUAL_STATES})
    figures: dict[str, Figures] = field(default_factory=dict)


def overdue_by(job: Job, now: int) -> int:
    return 0 if job.due is None or job.paused_at is not None else max(0, now - job.due)


def state_of(job: Job, has_waiting_run: bool, now: int) -> str:
    if job.paused_at is not None:
        return "paused"
    if has_waiting_run or overdue_by(job, now) > _GRACE:
        return "late"
    return "failing" if job.failures or job.problem else "ok"


class JobReader:
    """Reads the store as it is, whatever this process's own code says."""

    def __init__(self, app: "App") -> None:
        self._location = locate(app)
        self.book = Book(self._location.open(app), namespace_of(app))

    def is_waiting(self, run: Run, now: int) -> bool:
        """Whether a run should have begun by now. Where workers cannot report to the store, nobody can tell."""
        unbegun = run.stage == "outbox" or (run.stage == "queued" and self._location.hears_workers)
        return unbegun and now - max(run.ready_at, run.recorded_at) > _GRACE

    def census(self, most_with_figures: int | None = None) -> Census:
        book = self.book
        now = book.now()
        census = Census()
        waiting = {run.job for run in book.history(None, 0, _RECENT_RUNS) if self.is_waiting(run, now)}
        for batch in batches(sorted(book.store.keys(Job.kind))):
            now, jobs, _ = book.read(jobs=batch)
            if active := [key for job in jobs.values() for key in job.active]:
                waiting.update(run.job for run in book.read(runs=active).runs.values() if self.is_waiting(run, now))
            for name, job in sorted(jobs.items()):
                if job.retired_at is None:
                    census.total += 1
                    census.named.get(state_of(job, name in waiting, now), []).append(name)
                    if most_with_figures is not None:
                        label = name if census.total <= most_with_figures else OTHERS
                        (census.figures.get(label) or census.figures.setdefault(label, Figures())).add(job, now)
            time.sleep(0)  # Lets a green pool's tasks run.
        return census
