"""The handle that a user holds on a local job."""

from collections.abc import Iterator
from concurrent.futures import Future
from datetime import datetime
from typing import Any, Literal, NamedTuple

from backbeat.local.functions import Function, blaming, name_of
from backbeat.local.job import Job, Missed, Overlap
from backbeat.local.timing import When, timing_for, to_utc


class Outcome(NamedTuple):
    """How a run ended."""

    status: Literal["succeeded", "failed", "cancelled"]
    scheduled_for: datetime
    started_at: datetime
    finished_at: datetime
    result: Any
    error: BaseException | None


class ScheduledTask:
    """A job that has been scheduled. Every member may be used from any thread."""

    __slots__ = ("__weakref__", "_job")

    def __init__(self, job: Job) -> None:
        self._job = job

    def cancel(self) -> None:
        """Run no more. A coroutine that is under way is cancelled; a plain function finishes."""
        self._job.cancel()

    @property
    def name(self) -> str:
        return self._job.name

    @property
    def cancelled(self) -> bool:
        return self._job.cancelled

    @property
    def next_run(self) -> datetime | None:
        """None before the start, after the end, and while it depends on a run that is under way."""
        time = self._job.next_time()
        return None if time is None else to_utc(time)

    @property
    def last_outcome(self) -> Outcome | None:
        run = self._job.last_run
        if run is None:
            return None
        return Outcome(
            "cancelled" if run.cancelled else "succeeded" if run.error is None else "failed",
            to_utc(run.scheduled),
            to_utc(run.started),
            to_utc(run.completed),
            run.result,
            run.error,
        )

    @property
    def future(self) -> Future[Any]:
        """Done when the job will run no more. It has the last run's result, or a one-off run's error."""
        return self._job.future

    @property
    def runs(self) -> int:
        """How many runs have ended."""
        return self._job.runs

    @property
    def skipped(self) -> int:
        """How many slots `overlap` has dropped."""
        return self._job.skipped_slots

    @property
    def missed(self) -> int:
        """How many slots came too late to run."""
        return self._job.missed_slots

    def __repr__(self) -> str:
        return f"<ScheduledTask: {self.name}, next run {self.next_run}>"


def new_job(function: Function, when: When, name: str | None, overlap: Overlap, missed: Missed) -> Job:
    name = name or name_of(function)
    with blaming(name):
        job = Job(name, function, timing_for(when), overlap, missed)
    job.handle = ScheduledTask(job)
    return job


class LiveJobs:
    """Jobs in the order they came. Those that have ended are forgotten, so one-off runs do not add up."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._sweep_at = 0

    def add(self, job: Job) -> None:
        if len(self._jobs) >= self._sweep_at:
            self._jobs = list(self)
            self._sweep_at = 2 * len(self._jobs) + 16
        self._jobs.append(job)

    def __iter__(self) -> Iterator[Job]:
        return iter([job for job in self._jobs if not job.ended])
