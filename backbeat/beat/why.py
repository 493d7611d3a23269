"""The answer to "why didn't it run?", in a sentence."""

from collections.abc import Sequence
from datetime import tzinfo

from backbeat.beat.instants import instant_of
from backbeat.beat.records import Job, Presence, Run
from backbeat.beat.views import JobInfo, shown


class Explanation:
    """`recent` is the job's latest history, newest first; `active` the runs that hold it back."""

    def __init__(
        self,
        job: Job,
        info: JobInfo,
        recent: Sequence[Run],
        active: Sequence[Run],
        beats: Sequence[Presence],
        now: int,
        zone: tzinfo,
    ) -> None:
        self._job = job
        self._info = info
        self._recent = recent
        self._active = active
        self._beats = beats
        self._now = now
        self._zone = zone

    def __str__(self) -> str:
        job = self._job
        if self._info.problem:
            return f"{job.name} cannot be scheduled: {self._info.problem.rstrip('.')}."
        if job.paused_at is not None:
            cause = f", as {job.pause_reason}" if job.pause_reason else ""
            return f"{job.name} has been paused since {self._time(job.paused_at)}{cause}."
        return f"{job.name}: {'; '.join([*self._past(), *self._backlog(), self._future()])}."

    def _past(self) -> list[str]:
        if not self._recent:
            return [] if self._job.runs else ["it has not run yet"]
        latest, *earlier = self._recent
        clauses = [self._about(latest)]
        if not latest.was_sent:
            clauses += [self._about(run) for run in self._active[:1]]
        elif earlier and earlier[0].outcome in ("missed", "skipped"):
            clauses.append(f"before that, {self._about(earlier[0])}")
        return clauses

    def _about(self, run: Run) -> str:
        slot = self._time(run.slot)
        if run.outcome in ("missed", "skipped"):
            many = f"{run.count} slots from {slot} to {self._time(run.until or run.slot)} were"
            return f"{many if run.count > 1 else f'the slot of {slot} was'} {run.outcome}, as {run.reason}"
        subject = f"the run of {slot}"
        if run.outcome == "succeeded":
            return f"{subject} succeeded on {run.worker}"
        if run.outcome == "failed":
            return f"{subject} failed{f' on {run.worker}' if run.worker else ''}: {run.reason or 'no cause was given'}"
        if run.stage == "running":
            return f"{subject} has been running on {run.worker} since {self._time(run.started_at or run.slot)}"
        if run.outcome == "running":
            return f"{subject} is {run.reason}"
        if run.stage == "outbox":
            return f"{subject} is claimed, but {run.reason or 'the broker has not taken it yet'}"
        if run.stage == "lost":
            return f"{subject} was sent, but {run.reason}"
        if run.held_until > self._now:
            return f"{subject} was sent, and waits its turn in a worker"
        queue = f"the queue {run.queue!r}" if run.queue else "its queue"
        return f"{subject} was sent, but no worker has taken it from {queue}"

    def _backlog(self) -> list[str]:
        waiting = len(self._job.backlog)
        return [f"{waiting} more {'wait their' if waiting > 1 else 'waits its'} turn"] if waiting else []

    def _future(self) -> str:
        job, upcoming, nobody = self._job, self._info.next, self._absence_of_beats()
        if upcoming is None and not job.active:
            return "it has no slot left"
        due = None if upcoming is None else job.due_time(instant_of(upcoming))
        if due is None or due > self._now:
            wait = f"it is not due until {'that run has ended' if due is None else self._time(due)}"
            return f"{wait}, and will not be sent while {nobody}" if nobody else wait
        return (
            f"it has been due since {self._time(due)}, and is being missed as {nobody}" if nobody else "it is due now"
        )

    def _absence_of_beats(self) -> str | None:
        if any(beat.is_alive(self._now) for beat in self._beats):
            return None
        last = max((beat.alive_until for beat in self._beats), default=None)
        return f"no beat is alive ({'none has run yet' if last is None else f'since {self._time(last)}'})"

    def _time(self, instant: int) -> str:
        return shown(instant, self._zone).isoformat(" ", "seconds")
