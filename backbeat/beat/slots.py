"""Which of a job's slots are due, and what its policies say about each. Nothing here does I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from backbeat.beat.instants import SECOND, span
from backbeat.beat.plan import PAUSED, Plan
from backbeat.beat.records import Job, Run
from backbeat.beat.timetable import Timetable

#: The most slots that `missed="all"` makes up for, and that one backfill sends.
MOST_OWED = 1000
#: A slot no later than this is on time, whoever was watching.
_ON_TIME = SECOND // 2
#: A slot later than this is not on time, even if beat was at work all along.
_FAR_BEHIND = 60 * SECOND
_STILL_GOING = "the last run was still going"
_REPLACED = "a later slot replaced it"
TOO_LATE = "it was later than its deadline"


class Watch(NamedTuple):
    """What a beat knows of the recent past."""

    #: Since when it has been at work without a break, and what kept it from work before that.
    since: int
    excuse: str = "no beat was alive"
    #: Until when the sender was a beat that does not share this store.
    covered_until: int = 0


def advance(plan: Plan, table: Timetable, active: Mapping[str, Run], watch: Watch) -> None:
    """Account for each of the job's slots that is due. `active` holds the runs that hold it back."""
    job = plan.edit()
    if job.problem:
        job.problem = None
        job.move_to(job.next)
    job.active = [key for key in job.active if key in active and active[key].wake is not None]
    send_backlog(plan, table)
    pass_pause(plan, table)
    if job.paused_at is not None or job.due is None or job.due > plan.now:
        return
    if job.next is not None and job.next <= watch.covered_until and table.has_slots:
        pass_until(plan, table, watch.covered_until, "skipped", "another machine's beat was the sender")
    if not table.has_slots:
        _advance_without_slots(plan, table, active, watch)
        return
    owed = _is_behind(job, plan.now, watch) and _apply_missed(plan, table, watch)
    for _ in range(MOST_OWED):
        if job.next is None or job.due is None or job.due > plan.now:
            break
        slot = job.next
        job.move_to(table.after(slot))
        _offer(plan, table, active, slot, owed)


def send_backlog(plan: Plan, table: Timetable) -> None:
    """Send the slots that wait: all of them, or one if the job's runs may not overlap."""
    job = plan.edit()
    while job.backlog and not job.active:
        slot, asked_for = job.backlog.pop(0)
        if not asked_for and table.is_too_late(job.due_time(slot), plan.now):
            plan.pass_over("missed", TOO_LATE, slot, slot, 1)
        else:
            plan.send(slot, asked_for)


def pass_until(plan: Plan, table: Timetable, instant: int, outcome: str, reason: str) -> None:
    """Record every slot up to `instant` that is not yet accounted for as one stretch that did not run."""
    job = plan.edit()
    if job.next is None or job.next > instant:
        return
    last = max(job.next, table.latest(instant) or job.next)
    plan.pass_over("missed" if outcome == "missed" else "skipped", reason, job.next, last, table.count(job.next, last))
    job.move_to(table.after(last))


def pass_pause(plan: Plan, table: Timetable) -> None:
    """Account for the slots that fell due during a pause that is over."""
    job = plan.edit()
    pause, job.past_pause = job.past_pause, None
    if pause is None or job.next is None or job.due_time(job.next) > pause[1]:
        return
    start, end = pause
    if not table.has_slots:
        job.move_to(end)
    elif job.due_time(last := table.latest_due(job.next, end)) >= start:
        if job.due_time(job.next) < start:
            before = table.latest_due(job.next, start - 1)
            pass_until(plan, table, before, "missed", "no beat had sent it when the job was paused")
        pass_until(plan, table, last, "skipped", PAUSED)


def pass_fault(plan: Plan, table: Timetable) -> None:
    """Record the slots that the `missed` policy gives up, of those that passed while the job was written wrongly."""
    job = plan.edit()
    watch = Watch(plan.now, "the job was faulty")
    pass_pause(plan, table)
    if table.has_slots and job.paused_at is None and _is_behind(job, plan.now, watch):
        _apply_missed(plan, table, watch)


def _is_behind(job: Job, now: int, watch: Watch) -> bool:
    return job.due is not None and now - job.due > (_ON_TIME if job.due < watch.since else _FAR_BEHIND)


def _apply_missed(plan: Plan, table: Timetable, watch: Watch) -> bool:
    """Pass over what the `missed` policy gives up. Returns whether the rest must run even if they have to wait."""
    job = plan.edit()
    assert job.next is not None
    policy, first = job.definition.missed, job.next
    excuse = watch.excuse if job.due_time(first) < watch.since else "beat could not keep up"
    latest = table.latest_due(first, plan.now)
    if policy == "all":
        keep_from = table.first_of_last(MOST_OWED, first, latest)
    elif policy == "once":
        keep_from = table.latest_not_excluded(first, latest)
    else:
        # With a deadline, the user has said how late is too late.
        due = job.due_time(latest)
        on_time = due >= watch.since and plan.now - due <= _FAR_BEHIND
        keep_from = latest if on_time or job.definition.deadline else latest + 1
    pass_until(plan, table, keep_from - 1, "missed", excuse)
    return policy == "all"


def _advance_without_slots(plan: Plan, table: Timetable, active: Mapping[str, Run], watch: Watch) -> None:
    """For a fixed delay, whose next slot is set by a run's end; and for a user's schedule, which must be asked."""
    job, now = plan.edit(), plan.now
    assert job.next is not None
    if job.definition.delay:
        slot, is_due, wait = job.next, not job.active, job.definition.delay
    else:
        is_due, seconds = table.ask()
        slot, wait = now, span(seconds)
    missed = job.definition.missed == "skip" and _is_behind(job, now, watch)
    job.move_to(None if job.definition.delay and job.active else now + wait)
    if not is_due:
        return
    if not job.definition.delay:
        job.anchor = now
    if missed:
        plan.pass_over("missed", watch.excuse, slot, slot, 1)
    elif job.definition.end_at is None or slot <= job.definition.end_at:
        _offer(plan, table, active, slot, owed=False)


def _offer(plan: Plan, table: Timetable, active: Mapping[str, Run], slot: int, owed: bool) -> None:
    job = plan.edit()
    overlap = job.definition.overlap
    if table.excludes(slot):
        plan.skip(slot, "its date is excluded")
    elif table.is_too_late(job.due_time(slot), plan.now):
        plan.pass_over("missed", TOO_LATE, slot, slot, 1)
    elif not job.active:
        plan.send(slot)
    elif owed and len(job.backlog) < MOST_OWED:
        _hold(job, slot)
    elif overlap == "replace":
        _replace(plan, active, slot)
    elif overlap == "queue" and all(asked_for for _, asked_for in job.backlog):
        _hold(job, slot)
    else:
        plan.skip(slot, _STILL_GOING + (", and another was waiting" if overlap == "queue" else ""))


def _hold(job: Job, slot: int) -> None:
    job.backlog.append((slot, False))
    job.stretch = None


def _replace(plan: Plan, active: Mapping[str, Run], slot: int) -> None:
    job = plan.edit()
    plan.drop_backlog(_REPLACED)
    for run in [*plan.sends, *active.values()]:
        if run.id not in job.active:
            continue
        if run.stage == "running":
            run.replaced = True
            plan.put(run)
        else:
            plan.settle(run, "closed", "failed" if run.started_at else "skipped", _REPLACED)
    plan.sends = [run for run in plan.sends if run.stage == "outbox"]
    if job.active:
        _hold(job, slot)
    else:
        plan.send(slot)
