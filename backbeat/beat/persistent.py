"""The default scheduler: the same interface, with the state in a store that any number of beats may share."""

import logging
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from backbeat.beat import banner
from backbeat.beat.book import Change, Conflict
from backbeat.beat.courier import Call
from backbeat.beat.declare import POLICIES
from backbeat.beat.entry import ScheduleEntry
from backbeat.beat.instants import moment_of
from backbeat.beat.node import Node
from backbeat.beat.plan import Plan
from backbeat.beat.records import Job
from backbeat.beat.scheduler import Scheduler
from backbeat.beat.stores.location import Location, locate
from backbeat.beat.timetable import stored_schedule
from backbeat.exceptions import StorageError

if TYPE_CHECKING:
    from backbeat.app.app import App

logger = logging.getLogger("backbeat.beat")

_SENDING_HOOKS = ("apply_entry", "apply_async", "send_task")
_TIMING_HOOKS = ("is_due", "reserve", "populate_heap")


class PersistentScheduler(Scheduler):
    """`schedule` holds the code's entries. A slot is written to the store before it is sent, so `sync` has no work.

    Runs go out in batches, unless a subclass overrides `apply_entry`, `apply_async` or `send_task`: then each
    passes through those.
    """

    supported_policies = frozenset(POLICIES)

    def __init__(self, app: "App", *args: Any, schedule_filename: str | None = None, **kwargs: Any) -> None:
        self.schedule_filename = schedule_filename or app.conf.beat_schedule_filename
        self._failure: Exception | None = None
        super().__init__(app, *args, **kwargs)

    @cached_property
    def _location(self) -> Location:
        return locate(self.app, self.schedule_filename)

    @cached_property
    def _node(self) -> Node:
        if warning := banner.warning_about(self._location):
            logger.warning("%s", warning)
        unused = self._overridden(_TIMING_HOOKS)
        if self.Entry.is_due is not ScheduleEntry.is_due:
            unused.append("Entry.is_due")
        if unused:
            logger.warning(
                "%s overrides %s, but here the store says what is due. Extend Scheduler, or write a schedule.",
                type(self).__name__,
                " and ".join(unused),
            )
        send_one = self._send_through_hooks if self._uses_hooks else None
        return Node(self.app, self._location, self._clock, send_one, self._note_sent)

    def setup_schedule(self) -> None:
        super().setup_schedule()
        self._notice_changes()
        with suppress(StorageError, Conflict):  # The first tick reports it, and tries again.
            self._node.join()
            for job in self._node.book.scan(Job, list(self.schedule)):
                self._show_state(job)

    def tick(self) -> float:
        self._notice_changes()
        wait = self._node.turn()
        if self._tasks_since_sync:
            self._count_sends(0)
        return min(wait, self.max_interval)

    def reserve(self, entry: ScheduleEntry) -> ScheduleEntry:
        """Count a run that is sent by hand. The job's slots stay as they are."""
        self._notice_changes()
        self._node.join()
        book = self._node.book

        def count_a_run() -> None:
            snapshot, change = book.read(jobs=[entry.name]), Change()
            for job in snapshot.jobs.values():
                job.runs, job.last = job.runs + 1, snapshot.now
                change.put(job)
            book.commit(change)

        book.insist(count_a_run)
        self.schedule[entry.name] = following = next(entry)
        return following

    def close(self) -> None:
        try:
            super().close()
        finally:
            if (node := vars(self).pop("_node", None)) is not None:
                node.close()
                self._lookout.forget()

    @property
    def _trouble(self) -> str:
        return self._node.trouble

    @property
    def info(self) -> str:
        return "\n".join(banner.store_lines(self._location))

    def _notice_changes(self) -> None:
        if self._lookout.has_changed(self.schedule, self.schedules_equal):
            self._node.take(self.schedule, self._faults)

    def _overridden(self, names: tuple[str, ...]) -> list[str]:
        own = PersistentScheduler
        return [name for name in names if getattr(getattr(self, name), "__func__", None) is not getattr(own, name)]

    def _send_through_hooks(self, call: Call) -> None:
        job, own = call.job, self._node.code.own_entry(call.job)
        schedule = stored_schedule(job.definition.schedule or "") if own is None else own.schedule
        last = None if job.last is None else moment_of(job.last)
        entry = self.Entry(job.name, job.definition.task, last, job.runs, schedule, *call[1:], app=self.app)
        self._failure = None
        self.apply_entry(entry)
        if self._failure is not None:
            raise self._failure

    def _note_failure(self, entry: ScheduleEntry, error: Exception) -> None:
        self._failure = error  # The run is in the store's outbox, from which it is tried again.
        logger.debug("%s", error)

    def _note_sent(self, plan: Plan) -> None:
        if plan.job is not None:
            self._show_state(plan.job)
        if not self._uses_hooks:
            self._tasks_since_sync += len(plan.sends)

    @cached_property
    def _uses_hooks(self) -> bool:
        return bool(self._overridden(_SENDING_HOOKS))

    def _show_state(self, job: Job) -> None:
        if (entry := self._node.code.entries.get(job.name)) is not None and job.owner == "code":
            last = job.anchor if job.last is None else job.last
            vars(entry).update(last_run_at=moment_of(last), total_run_count=job.runs)
