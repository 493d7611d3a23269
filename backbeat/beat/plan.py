"""A plan: what is to happen to one job and its runs. Making one touches nothing."""

from typing import Literal, NamedTuple

from backbeat.beat.book import Change
from backbeat.beat.instants import SECOND
from backbeat.beat.records import Job, Outcome, Run, Stage, task_id_of

#: How long a beat has to publish what it claimed, before another does.
OUTBOX_LEASE = 3 * SECOND
PAUSED = "the job was paused"


class Notice(NamedTuple):
    """Something that users may want an alarm for."""

    what: Literal["missed", "skipped", "overdue"]
    job: str
    slot: int
    until: int
    slots: int
    reason: str


class Plan(Change):
    """The writes; and what to publish and to announce once they are made. `job` is None if it has been removed."""

    def __init__(self, app_name: str, job: Job | None, now: int) -> None:
        super().__init__()
        self.app_name = app_name
        self.job = job
        self.now = now
        self.sends: list[Run] = []
        self.notices: list[Notice] = []
        self._rows = 0

    def edit(self) -> Job:
        """The job, which the plan now writes."""
        assert self.job is not None
        self.puts[id(self.job)] = self.job
        return self.job

    def send(self, slot: int, asked_for: bool = False) -> None:
        job = self.edit()
        run = self._row(task_id_of(self.app_name, job.name, slot), slot, "outbox", "sent")
        run.wake = self.now + OUTBOX_LEASE
        self.sends.append(run)
        job.runs += 1
        job.last = max(slot, job.last or slot)
        if not asked_for:
            job.stretch, job.lateness = None, self.now - job.due_time(slot)
        if job.definition.exclusive:
            job.active.append(run.id)
        if job.definition.delay:
            job.move_to(None)

    def pass_over(self, outcome: Literal["skipped", "missed"], reason: str, slot: int, until: int, count: int) -> None:
        """Record slots that do not run, in one row with those just before them if the reason is the same."""
        job = self.edit()
        self.notices.append(Notice(outcome, job.name, slot, until, count, reason))
        if outcome == "missed":
            job.missed += count
        if job.stretch and tuple(job.stretch[2:]) == (outcome, reason) and job.stretch[0] < slot:
            slot, count = job.stretch[0], job.stretch[1] + count
        job.stretch = (slot, count, outcome, reason)
        row = self._row("-" + task_id_of(self.app_name, job.name, slot), slot, "closed", outcome)
        row.reason, row.count, row.until = reason, count, until if count > 1 else None

    def skip(self, slot: int, reason: str) -> None:
        self.pass_over("skipped", reason, slot, slot, 1)

    def drop_backlog(self, reason: str, asked_for_too: bool = False) -> None:
        job = self.edit()
        if dropped := [slot for slot, asked_for in job.backlog if asked_for_too or not asked_for]:
            job.stretch = None
            self.pass_over("skipped", reason, min(dropped), max(dropped), len(dropped))
            job.backlog = [] if asked_for_too else [waiting for waiting in job.backlog if waiting[1]]
            job.stretch = None

    def pause(self, reason: str | None) -> None:
        job = self.edit()
        if job.paused_at is None:
            job.paused_at, job.pause_reason = self.now, reason
            self.drop_backlog(PAUSED)

    def settle(self, run: Run, stage: Stage, outcome: Outcome, reason: str | None) -> None:
        """Stop waiting for a run, and let its job go on."""
        run.stage, run.outcome, run.reason, run.wake = stage, outcome, reason, None
        self.put(run)
        if self.job is not None and run.id in self.job.active:
            job = self.edit()
            job.active.remove(run.id)
            if job.definition.delay and not job.active:
                job.move_to(max(self.now + job.definition.delay, job.definition.start_at or 0))

    def _row(self, key: str, slot: int, stage: Stage, outcome: Outcome) -> Run:
        job = self.edit()
        row = Run(key, job.name, slot, self.now + self._rows, stage, outcome)
        row.revision = None  # The job's revision is what guards it.
        self._rows += 1
        job.rows_since_trim += 1
        self.put(row)
        return row
