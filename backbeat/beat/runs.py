"""The life of one run, from its publishing to its end. Each function adds to a plan, and does no I/O."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from backbeat.beat.instants import SECOND
from backbeat.beat.plan import OUTBOX_LEASE, Notice, Plan
from backbeat.beat.records import Run, Stage

Verdict = Literal["run", "done", "later"]
Ending = Literal["succeeded", "failed", "retry", "lost"]
#: Why a run failed: its own error; a worker ended it; or it became a dead letter, which a person may send again.
Cause = Literal["own", "stopped", "parked"]

_LEAST_TRIES = 3
_LONGEST_REASON = 500
_LONGEST_BETWEEN_LOOKS = 30 * SECOND
_REPLACED = "it was ended, to be replaced by a later slot"


class Patience(NamedTuple):
    """How long beat waits for news of a run."""

    overdue_after: int
    in_queue: int
    #: The least time between looks at its queue, and how many in a row must find that empty.
    between_looks: int
    empty_looks: int


def storable(text: str) -> str:
    """An error's text, cut short, and without what a store would refuse."""
    return text[:_LONGEST_REASON].encode(errors="replace").decode()


# What a beat does.


def published(plan: Plan, run: Run, countdown: int, patience: Patience) -> None:
    run.stage, run.reason, run.ready_at = "queued", None, plan.now + countdown
    first_look = patience.between_looks if _holds_back(plan, run) else patience.overdue_after
    run.wake = run.ready_at + min(first_look, patience.overdue_after)
    plan.put(run)


def not_published(plan: Plan, run: Run, error: str, keep_trying_for: int) -> None:
    """The broker was there, and still the run could not be sent. It gets a few tries however short the time."""
    run.failed_sends += 1
    run.reason = f"it could not be sent: {error}"
    if run.failed_sends < _LEAST_TRIES or plan.now - run.recorded_at < keep_trying_for:
        run.wake = plan.now + (SECOND << min(run.failed_sends - 1, 5))
        plan.put(run)
    else:
        plan.settle(run, "lost", "failed", run.reason)


def send_again(plan: Plan, run: Run) -> None:
    run.wake = plan.now + OUTBOX_LEASE
    plan.put(run)
    plan.sends.append(run)


def lease_lapsed(plan: Plan, run: Run, grace: int) -> None:
    """`grace` is the time to allow, once, if it may be the store that was away rather than the worker."""
    if grace and not run.absences:
        run.absences, run.wake = 1, plan.now + grace
        plan.put(run)
    else:
        plan.settle(run, "lost", "failed", f"its worker, {run.worker}, went silent")


def look_for(plan: Plan, run: Run, patience: Patience, may_hold: Callable[[str | None], bool]) -> None:
    """Look at a run that no worker has begun. `may_hold` says whether a queue could still hold it."""
    now, waited = plan.now, plan.now - run.ready_at
    plan.put(run)
    if waited >= patience.overdue_after and not run.overdue:
        run.overdue = True
        reason = f"no worker has begun it, {waited // SECOND}s after it was sent to the queue {run.queue!r}"
        plan.notices.append(Notice("overdue", run.job, run.slot, run.slot, 1, reason))
    overdue_at = None if run.overdue else run.ready_at + patience.overdue_after
    if not _holds_back(plan, run):
        run.wake = overdue_at
        return
    held = run.held_until > now
    run.absences = 0 if held or may_hold(run.queue) else run.absences + 1
    if run.absences >= patience.empty_looks:
        plan.settle(run, "lost", "sent", "it left its queue, and no worker reported on it")
    elif waited >= patience.in_queue and not held:
        plan.settle(run, "lost", "sent", f"no worker had begun it after {waited // SECOND}s")
    else:
        pause = 0 if run.absences else min(waited // 4, _LONGEST_BETWEEN_LOOKS)
        run.wake = now + max(pause, patience.between_looks)
        run.wake = min(run.wake, overdue_at or run.wake)


# What a worker does.


def begin(plan: Plan, run: Run, others: Iterable[Run], worker: str, token: str, lease: int) -> Verdict:
    """`others` are the runs that hold the job back. However they came to be sent, no two of them run at once."""
    if run.stage == "closed":
        return "done"
    if _is_running(run, plan.now):
        return "run" if run.token == token else "later"
    if run.replaced:
        plan.settle(run, "closed", "failed", _REPLACED)
        return "done"
    if (job := plan.job) and job.definition.exclusive:
        resting = job.ended_at is not None and run.recorded_at < job.ended_at > plan.now - job.definition.delay
        if resting or any(other.id != run.id and _is_running(other, plan.now) for other in others):
            _wait_in_line(plan, run, lease)
            return "later"
    run.worker, run.token, run.started_at = worker, token, run.started_at or plan.now
    _lease(plan, run, lease)
    return "run"


def renew(plan: Plan, run: Run, worker: str, lease: int) -> None:
    """The worker is running this, or holds its message. To spare the store, a fresh lease is left as it is."""
    stale = plan.now + lease * 2 // 3
    if run.worker == worker and run.stage == "running":
        if (run.wake or 0) < stale or run.absences:
            run.wake, run.absences = plan.now + lease, 0
            plan.put(run)
    elif run.worker == worker and run.stage == "lost" and run.token:
        _lease(plan, run, lease)
    elif run.stage == "queued" and _holds_back(plan, run) and run.held_until < stale:
        run.held_until = plan.now + lease
        plan.put(run)


def end(plan: Plan, run: Run, ending: Ending, error: str | None, back_in: int, cause: Cause) -> None:
    """`back_in` is how long a run that is not over will be out of its queue."""
    if run.stage == "closed":
        return
    run.token = None
    goes_on, succeeded = ending in ("retry", "lost"), ending == "succeeded"
    if goes_on and not run.replaced:
        run.stage, run.outcome = "queued", "running" if ending == "retry" else "sent"
        run.reason = f"waiting to retry ({error})" if ending == "retry" else error or "it was handed back"
        run.ready_at = plan.now + back_in
        run.wake, run.absences, run.overdue = run.ready_at + SECOND, 0, False
        plan.put(run)
        return
    replaced = run.replaced and (goes_on or cause == "stopped")
    run.finished_at = plan.now
    stage: Stage = "lost" if cause == "parked" and not replaced else "closed"
    plan.settle(run, stage, "succeeded" if succeeded else "failed", _REPLACED if replaced else error)
    if plan.job is None:
        return
    job = plan.edit()
    job.ended_at = plan.now
    if succeeded:
        job.succeeded_at, job.failures = plan.now, 0
    elif not replaced:
        job.failures += 1
        if 0 < job.definition.pause_after_failures <= job.failures:
            plan.pause(f"it failed {job.failures} time{'s in a row' * (job.failures > 1)}, last with {error}")


def _wait_in_line(plan: Plan, run: Run, lease: int) -> None:
    """The run is put off, outside its queue. It holds its job back meanwhile, or new slots could starve it."""
    run.stage, run.outcome, run.reason = "queued", "sent", "it waits for another run of the job"
    run.wake = run.held_until = plan.now + lease
    run.token, run.ready_at = None, run.ready_at or plan.now
    plan.put(run)
    if not _holds_back(plan, run):
        plan.edit().active.append(run.id)


def _lease(plan: Plan, run: Run, lease: int) -> None:
    run.stage, run.outcome, run.reason, run.wake = "running", "running", None, plan.now + lease
    run.absences = 0
    plan.put(run)
    if plan.job is not None and plan.job.definition.exclusive:
        job = plan.edit()  # Written even if unchanged, so that of two runs that begin at once, one must think again.
        if run.id not in job.active:
            job.active.append(run.id)


def _is_running(run: Run, now: int) -> bool:
    return run.stage == "running" and (run.wake or 0) > now


def _holds_back(plan: Plan, run: Run) -> bool:
    return plan.job is not None and run.id in plan.job.active
