"""Jobs and their history as people see them. Times are aware datetimes in the job's zone."""

from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any

from backbeat.beat.code import Code
from backbeat.beat.instants import SECOND, moment_of
from backbeat.beat.records import Job, Outcome, Run


class _Keyed:
    """Fields may be read as keys too, as in the commands' JSON."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass(frozen=True)
class JobInfo(_Keyed):
    name: str
    task: str
    #: In words.
    schedule: str
    #: None if it is paused, has no slot left, or waits for a run to end.
    next: datetime | None
    last: datetime | None
    runs: int
    paused: bool
    #: "code" or "live".
    owner: str
    last_success: datetime | None
    #: Slots that were ever missed, and runs that have failed in a row.
    missed: int
    failures: int
    #: Seconds between the last slot's being due and its being claimed.
    lateness: float | None
    #: Why its slots cannot be worked out, if they cannot.
    problem: str | None


@dataclass(frozen=True)
class HistoryRow(_Keyed):
    job: str
    slot: datetime
    outcome: Outcome
    reason: str | None
    task_id: str | None
    worker: str | None
    started_at: datetime | None
    finished_at: datetime | None
    #: For a stretch of slots that did not run: the last of them, and how many they are.
    until: datetime | None
    count: int


def job_info(job: Job, code: Code) -> JobInfo:
    zone, problem = code.zone_of(job), job.problem
    try:
        upcoming = code.timetable(job).upcoming() if code.can_send(job) else job.next
    except Exception as error:
        upcoming, problem = None, problem or str(error)
    return JobInfo(
        name=job.name,
        task=job.definition.task,
        schedule=job.definition.words,
        next=None if job.paused_at is not None or problem else _shown(upcoming, zone),
        last=_shown(job.last, zone),
        runs=job.runs,
        paused=job.paused_at is not None,
        owner=job.owner,
        last_success=_shown(job.succeeded_at, zone),
        missed=job.missed,
        failures=job.failures,
        lateness=None if job.lateness is None else job.lateness / SECOND,
        problem=problem,
    )


def history_row(run: Run, zone: tzinfo) -> HistoryRow:
    return HistoryRow(
        job=run.job,
        slot=shown(run.slot, zone),
        outcome=run.outcome,
        reason=run.reason,
        task_id=run.id if run.was_sent else None,
        worker=run.worker,
        started_at=_shown(run.started_at, zone),
        finished_at=_shown(run.finished_at, zone),
        until=_shown(run.until, zone),
        count=run.count,
    )


def shown(instant: int, zone: tzinfo) -> datetime:
    """With the zone's offset rather than the zone, so that such times compare rightly across a clock change."""
    local = moment_of(instant).astimezone(zone)
    return local.replace(tzinfo=timezone(local.utcoffset() or timedelta(0)), fold=0)


def _shown(instant: int | None, zone: tzinfo) -> datetime | None:
    return None if instant is None else shown(instant, zone)
