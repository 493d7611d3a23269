"""Claim, publish, confirm: the steps that any number of beats take on one store, with no leader."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

from kombu.exceptions import OperationalError

from backbeat import signals
from backbeat.beat import runs, slots
from backbeat.beat.book import Book, Snapshot
from backbeat.beat.code import Code, OtherCode
from backbeat.beat.instants import SECOND
from backbeat.beat.plan import Notice, Plan
from backbeat.beat.records import Job, Run
from backbeat.beat.slots import Watch
from backbeat.beat.views import shown
from backbeat.wording import cause_of

logger = logging.getLogger("backbeat.beat")

#: Enough to make a round trip worth while; few enough that their objects die young.
_CLAIMS_AT_ONCE = 200
#: A longer pause between two steps is a break in this beat's watch.
_BREAK = 2 * SECOND
#: After a break, others are given this long to show that they are alive.
SETTLING_TIME = 3 * SECOND
_PAUSE_AFTER_A_PROBLEM = 60 * SECOND
_MOST_LINES_A_STEP = 10
_SIGNALS = {"missed": signals.slot_missed, "skipped": signals.slot_skipped, "overdue": signals.slot_overdue}


class Post(Protocol):
    """What the engine needs of a `Courier`."""

    def deliver(self, runs: Sequence[tuple[Job, Run]]) -> dict[str, int | Exception]: ...
    def may_hold(self, queue: str | None) -> bool: ...


class Engine:
    """Every time that it uses is the store's, so this node's own clock can cause no early send."""

    def __init__(self, book: Book, code: Code, post: Post, patience: runs.Patience) -> None:
        self._book = book
        self._code = code
        self._post = post
        self._patience = patience
        self._watch = Watch(since=0)
        self._last_seen: int | None = None
        self._excuse = self._watch.excuse
        self._left_alone = 0
        #: Called with the plans of each step that were made.
        self.on_made: Callable[[list[Plan]], object] = lambda plans: None

    def interrupted(self, excuse: str, covered_until: int | None = None) -> None:
        """Note that this beat is kept from its work, for the record of the slots that are missed."""
        self._last_seen, self._excuse = None, excuse
        if covered_until is not None:
            self._watch = self._watch._replace(covered_until=covered_until)

    def observe(self, now: int) -> bool:
        """Note the store's time. Returns whether it has answered for long enough that others could reach it too."""
        if self._last_seen is None or not 0 <= now - self._last_seen <= _BREAK:
            self._watch = self._watch._replace(since=now, excuse=self._excuse)
        self._last_seen, self._excuse = now, "beat was stalled or suspended"
        return now - self._watch.since >= SETTLING_TIME

    def step(self) -> float | None:
        """Deal with a batch of what is due. Returns the seconds until more is, if that is known."""
        due, following = self._book.due(_CLAIMS_AT_ONCE + self._left_alone)
        settled = self.observe(due.now)
        self._left_alone = 0
        plans = self._plan(due, settled) if due.jobs or due.runs else []
        if not plans:
            return None if following is None else (following - due.now) / SECOND
        self.carry_out(self._book.make(plans, not_before=due.now))
        return 0

    def carry_out(self, made: list[Plan]) -> dict[str, int | Exception]:
        """Announce and publish what these plans have claimed, then take it out of the outbox."""
        self.on_made(made)
        announce(made, self._code)
        claimed = [(plan.job, run) for plan in made if plan.job is not None for run in plan.sends]
        if not claimed:
            return {}
        receipts, now = self._post.deliver(claimed), max(plan.now for plan in made)
        confirmations, failures = [], 0
        for job, run in claimed:
            plan, receipt = Plan(self._book.app_name, job, now), receipts[run.id]
            if isinstance(receipt, Exception):
                is_the_brokers = any(isinstance(each, OperationalError) for each in (receipt, receipt.__cause__))
                runs.not_published(plan, run, _in_words(receipt), self._patience.in_queue if is_the_brokers else 0)
                failures += 1
                if failures <= _MOST_LINES_A_STEP and (run.failed_sends == 1 or run.stage == "lost"):
                    then = "It is given up on" if run.stage == "lost" else "It will be tried again"
                    logger.error("The job %r could not be sent (%s). %s.", job.name, _in_words(receipt), then)
            else:
                runs.published(plan, run, receipt, self._patience)
                logger.info("Sent the job %s (%s) as %s", job.name, job.definition.task, run.id)
            confirmations.append(plan)
        # One of these is refused if a worker has already begun the run, which says as much.
        self._book.make(confirmations)
        return receipts

    def _plan(self, due: Snapshot, settled: bool) -> list[Plan]:
        now, jobs, known = due.now, due.jobs, due.runs
        more_jobs = {run.job for run in known.values()} - jobs.keys()
        more_runs = {key for job in jobs.values() for key in job.active} - known.keys()
        more = self._book.read(more_jobs, more_runs) if more_jobs or more_runs else Snapshot(now, {}, {})
        may_hold = cache(self._post.may_hold)
        plans: list[Plan] = []
        shared: dict[str, Plan] = {}
        for run in known.values():
            job = jobs.get(run.job) or more.jobs.get(run.job)
            # A run that may change its job joins that job's one plan. Any other must not fail for the job's sake.
            plan = shared.get(run.job) if job is not None and run.id in job.active else None
            if plan is None:
                plans.append(plan := Plan(self._book.app_name, job, now))
                if job is not None and run.id in job.active:
                    shared[run.job] = plan
            self._review(plan, run, settled, may_hold)
        known = known | more.runs
        for name, job in jobs.items():
            if (plan := shared.get(name)) is None:
                plans.append(plan := Plan(self._book.app_name, job, now))
            self._advance(plan, job, {key: known[key] for key in job.active if key in known})
        return [plan for plan in plans if plan]

    def _advance(self, plan: Plan, job: Job, active: dict[str, Run]) -> None:
        known_problem = job.problem
        try:
            slots.advance(plan, self._code.timetable(job), active, self._watch)
        except OtherCode:
            self._left_alone += 1
        except Exception as error:
            job.problem, job.due = _in_words(error), plan.now + _PAUSE_AFTER_A_PROBLEM
            plan.put(job)
            if job.problem != known_problem:
                logger.error("The job %r cannot be scheduled: %s. The other jobs go on.", job.name, job.problem)

    def _review(self, plan: Plan, run: Run, settled: bool, may_hold: Callable[[str | None], bool]) -> None:
        job = plan.job
        if run.stage == "running":
            runs.lease_lapsed(plan, run, 0 if settled else SETTLING_TIME)
        elif run.stage != "outbox":
            runs.look_for(plan, run, self._patience, may_hold)
        elif job is None or (job.retired_at is not None and not self._code.can_send(job)):
            plan.settle(run, "lost", "skipped", "the job was removed before it could be sent")
        elif 0 < job.definition.deadline < plan.now - run.recorded_at:
            plan.settle(run, "lost", "missed", slots.TOO_LATE)
            plan.notices.append(Notice("missed", job.name, run.slot, run.slot, 1, slots.TOO_LATE))
        elif self._code.can_send(job):
            runs.send_again(plan, run)
        else:
            self._left_alone += 1


def announce(plans: Sequence[Plan], code: Code) -> None:
    """Log the plans' notices and send their signals, with times in each job's zone."""
    noticed = [(plan, notice) for plan in plans for notice in plan.notices]
    for number, (plan, notice) in enumerate(noticed):
        signal = _SIGNALS[notice.what]
        if number >= _MOST_LINES_A_STEP and not signal.receivers:
            continue
        what, job, first, last, count, reason = notice
        zone = code.zone if plan.job is None else code.zone_of(plan.job)
        slot, until = shown(first, zone), shown(last, zone)
        if number < _MOST_LINES_A_STEP:
            which = f"{count} slots from {slot}" if count > 1 else f"the slot {slot}"
            level = logging.INFO if what == "skipped" else logging.WARNING
            logger.log(level, "%s: %s of the job %r, as %s.", what.capitalize(), which, job, reason)
        signal.send(job, job=job, slot=slot, until=until, count=count, reason=reason)


def _in_words(error: BaseException) -> str:
    return runs.storable(cause_of(error))
