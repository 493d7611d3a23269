"""`app.schedule`: changing the schedule from any process, while beats run."""

import builtins
from collections.abc import Callable, Container
from contextlib import suppress
from datetime import date, timedelta
from typing import Any

from kombu.exceptions import OperationalError

from backbeat.beat import backfill, checks, slots
from backbeat.beat.code import Code, define, read_call
from backbeat.beat.courier import BrokerAway, Courier
from backbeat.beat.declare import MODES, refusal
from backbeat.beat.engine import Engine, announce
from backbeat.beat.instants import SECOND, moment_of
from backbeat.beat.lookup import scheduler_class
from backbeat.beat.node import patience_of
from backbeat.beat.overview import Overview, read_span
from backbeat.beat.plan import Plan
from backbeat.beat.records import Definition, Job, task_id_of
from backbeat.beat.runs import storable
from backbeat.beat.timetable import Timetable, stored_schedule
from backbeat.beat.views import JobInfo, job_info
from backbeat.exceptions import ImproperlyConfigured
from backbeat.schedules import BaseSchedule
from backbeat.schedules.crons import PatternSchedule
from backbeat.schedules.stored import from_data, to_data
from backbeat.wording import did_you_mean

_LARGEST_CALL = 64 * 1024
_YEARS_EXCLUDED = 10


class LiveSchedule(Overview):
    """Each change is whole or not at all, and beats follow it within a second.

    A refusal is an ImproperlyConfigured, which is a ValueError; a store that is away, a StorageError.
    """

    def add(self, name: str, task: Any, schedule: Any = None, **policies: Any) -> JobInfo:
        """Add a job, or redefine a live one, which keeps its history and its pause.

        `policies` are the other keys of a `beat_schedule` entry.
        """
        self._require_store()
        code = self._new_code()
        definition = self._define(name, {"task": task, "schedule": schedule, **policies}, code)

        def attempt() -> Job:
            now, stored, _ = self._book.read(jobs=[name])
            job = stored.get(name)
            is_live = job is not None and job.owner == "live"
            if not is_live and (self._app.declares_job(name) or (job is not None and job.retired_at is None)):
                raise _owned_by_code(name, "Change it there, or choose another name.")
            if job is None or not is_live:
                plan = Plan(self._book.app_name, code.new_job(name, "live", definition, now), now)
                if plan.edit().next is None:
                    raise refusal(name, "it would never run, as it has no slot left; check its end_at")
                if job is not None:
                    plan.edit().revision = job.revision
                    self._ask_for_install(plan)
            else:
                plan = Plan(self._book.app_name, job, now)
                code.redefine(job, definition, now)
            job = plan.edit()
            self._book.commit(plan)
            return job

        return job_info(self._book.insist(attempt), code)

    def change(self, name: str, **fields: Any) -> JobInfo:
        """Change some of a live job's fields, as `add` takes them. None puts one back to its default."""
        code = self._new_code()

        def edit(plan: Plan, job: Job) -> None:
            if job.owner == "code":
                raise _owned_by_code(name, "Change it there.")
            written = _as_written(job.definition)
            if fields.keys() & {"schedule", *MODES}:
                written |= _carried_over(written.pop("schedule"), fields)
            else:
                written["schedule"] = _without(written["schedule"], [key for key in fields if fields[key] is None])
            code.redefine(job, self._define(name, written | fields, code), plan.now)

        return job_info(self._edit(name, edit).edit(), code)

    def remove(self, name: str) -> None:
        """Remove a live job. Its history stays, and a run that has been sent goes ahead."""

        def edit(plan: Plan, job: Job) -> None:
            if job.owner == "code":
                raise _owned_by_code(name, "Pause it, or take it out of the code.")
            plan.drop_backlog("the job was removed", asked_for_too=True)
            plan.delete(job)
            if name in self._book.current_release().shadowed:
                self._ask_for_install(plan)

        self._edit(name, edit)

    def pause(self, name: str, reason: str | None = None) -> None:
        """Send no more of a job's slots until it is resumed. A run that has been sent goes ahead."""
        self._edit(name, lambda plan, job: plan.pause(storable(str(reason)) if reason else None))

    def resume(self, name: str) -> None:
        """Let a job go on from its next slot. Those that passed meanwhile are recorded as skipped."""

        def edit(plan: Plan, job: Job) -> None:
            if job.paused_at is None:
                return
            job.past_pause = (job.past_pause[0] if job.past_pause else job.paused_at, plan.now)
            if not job.problem and (table := self._timetable(job)) is not None:
                slots.pass_pause(plan, table)
            job.paused_at, job.pause_reason, job.failures = None, None, 0

        self._edit(name, edit)

    def set_last_run(self, name: str, when: date | str, runs: int = 0) -> bool:
        """Let a job go on from a run that another scheduler made. False if it has run since, and is left alone."""
        if type(runs) is not int or not 0 <= runs < 2**53:
            raise refusal(name, f"runs must be a whole number, not {runs!r:.40}")
        was_set = False

        def edit(plan: Plan, job: Job) -> None:
            nonlocal was_set
            if (table := self._timetable(job)) is None:
                raise refusal(name, "it needs code that this process does not have")
            last = min(read_span(when, when, table.zone)[0], plan.now)
            if was_set := last > (job.last or 0):
                job.last = job.ended_at = last
                job.runs = max(job.runs, runs)
                table.count_from_last_run()
                table.go_on(last)

        self._edit(name, edit)
        return was_set

    def run(self, name: str) -> str:
        """Run a job now, even if it is paused, and return the task's id. If runs may not overlap, it waits its turn."""
        chosen: builtins.list[int] = []

        def edit(plan: Plan, job: Job) -> None:
            if not chosen:  # The same at every try, so that a write whose answer was lost is not made twice.
                taken = [job.last or 0, *(slot for slot, _ in job.backlog)]
                chosen.append(max(plan.now, max(taken) + 1))
                chosen[0] += chosen[0] == job.next
            elif self._book.read(runs=[task_id_of(plan.app_name, name, chosen[0])]).runs:
                return
            self._ask_for(plan, job, chosen)

        self._edit(name, edit)
        return task_id_of(self._book.app_name, name, chosen[0])

    def backfill(self, name: str, start: date | str, end: date | str, force: bool = False) -> builtins.list[str]:
        """Run the past slots from `start` to `end`, both included, oldest first, and return the tasks' ids.

        A slot whose run has succeeded, or is not over, is left alone. One that is too old to tell needs `force`.
        """
        wanted: builtins.list[int] = []

        def edit(plan: Plan, job: Job) -> None:
            table = self._timetable(job)
            if table is None or not table.has_slots:
                raise refusal(name, "it has no slots that can be worked out here, so it cannot be backfilled")
            first, last = read_span(start, end, table.zone)
            if first > plan.now:
                raise refusal(name, f"a backfill is for the past, and {start} has not come")
            chosen = backfill.choose(self._book, plan, table, first, last, force)
            wanted[:] = chosen
            self._ask_for(plan, job, wanted)
            for slot in [slot for slot, was_sent in chosen.items() if was_sent]:
                with suppress(ImproperlyConfigured):  # With no result backend, there is no old result.
                    self._app.AsyncResult(task_id_of(plan.app_name, name, slot)).forget()

        self._edit(name, edit)
        return [task_id_of(self._book.app_name, name, slot) for slot in wanted]

    def _ask_for(self, plan: Plan, job: Job, wanted: builtins.list[int]) -> None:
        if job.definition.is_faulty:
            raise refusal(job.name, job.problem)
        waiting = {slot for slot, _ in job.backlog}
        job.backlog += [(slot, True) for slot in wanted if slot not in waiting]
        if sum(asked_for for _, asked_for in job.backlog) > slots.MOST_OWED:
            raise refusal(job.name, f"more than {slots.MOST_OWED} of its runs would be waiting; let some finish first")
        if (table := self._timetable(job)) is not None:
            slots.send_backlog(plan, table)

    def _edit(self, name: str, edit: Callable[[Plan, Job], object]) -> Plan:
        self._require_store()

        def attempt() -> Plan:
            now, job = self._job(name)
            plan = Plan(self._book.app_name, job, now)
            edit(plan, plan.edit())
            if job.owner == "code" and self._is_unattended():
                self._ask_for_install(plan)  # It was written as this process's code has it, which may not be beat's.
            self._book.commit(plan)
            return plan

        plan = self._book.insist(attempt)
        if plan.sends:
            self._send(plan)
        else:
            announce([plan], self._code_for(plan.edit()))
        return plan

    def _send(self, plan: Plan) -> None:
        code = self._own_code()  # Its arguments may be of types that JSON does not keep.
        location = self._location
        engine = Engine(self._book, code, Courier(self._app, code, location), patience_of(self._app, location))
        try:
            failures = [receipt for receipt in engine.carry_out([plan]).values() if isinstance(receipt, Exception)]
        except BrokerAway as error:
            failures = [error]
        if failures:
            raise OperationalError(
                f"The run could not be sent ({failures[0]}). It is recorded, and beat will try again."
            )

    def _ask_for_install(self, plan: Plan) -> None:
        release = self._book.current_release()
        release.installed = False
        release.retired = [name for name in release.retired if plan.job is None or name != plan.job.name]
        plan.put(release)

    def _timetable(self, job: Job) -> Timetable | None:
        """None if the job needs code that this process does not have."""
        code = self._code_for(job)
        try:
            return code.timetable(job) if code.can_send(job) else None
        except ValueError as error:
            raise refusal(job.name, error) from None

    def _require_store(self) -> None:
        from backbeat.beat.persistent import PersistentScheduler

        if not issubclass(kind := scheduler_class(self._app.conf.beat_scheduler), PersistentScheduler):
            raise ImproperlyConfigured(
                f"The scheduler {kind.__name__} does not read the live schedule; the default does."
            )

    def _define(self, name: str, written: dict[str, Any], code: Code) -> Definition:
        app, entry = self._app, checks.make_entry(self._app, name, written)
        if entry is None:
            raise refusal(name, "a live job cannot be turned off with '-'; pause it")
        if written.keys() & {"last_run_at", "total_run_count", "name"}:
            raise refusal(name, "a live job's run state is the store's, and cannot be given")
        if "task_id" in entry.options:
            raise refusal(name, "task_id cannot be given, as each slot has an id of its own")
        if entry.task not in app.tasks:
            app.import_modules()
            app.finalize()
            if entry.task not in app.tasks:
                raise refusal(name, f"there is no task {entry.task!r:.200}.{did_you_mean(entry.task[:200], app.tasks)}")
        if not isinstance(exclude := entry.policies.get("exclude", frozenset()), frozenset):
            entry.policies = {**entry.policies, "exclude": _listed(exclude, self._clock.now().date())}
        checks.check_sendable(app, entry)
        definition = define(entry, code.zone)
        if definition.schedule is None or definition.call is None:
            part = "a built-in schedule" if definition.schedule is None else "arguments and options that JSON can hold"
            raise refusal(name, f"a live job is stored as data, so it needs {part}")
        if len(definition.call) > _LARGEST_CALL:
            raise refusal(name, f"its arguments take more than {_LARGEST_CALL // 1024} KiB; pass a key to them instead")
        return definition


def _owned_by_code(name: str, advice: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(f"The job {name!r} belongs to the code. {advice}")


def _listed(calendar: Container[date], today: date) -> frozenset[date]:
    days = (today + timedelta(days=number) for number in range(-366, 366 * _YEARS_EXCLUDED))
    return frozenset(day for day in days if day in calendar)


def _without(schedule: BaseSchedule, keys: list[str]) -> BaseSchedule:
    """The schedule, with those of these keywords that it has back at their defaults."""
    optional = {"zone", "initial_delay", "on_gap", "on_fold"}.intersection(keys)
    return from_data({key: value for key, value in to_data(schedule).items() if key not in optional})


def _carried_over(old: BaseSchedule, fields: dict[str, Any]) -> dict[str, Any]:
    """What a new expression or period keeps of the old schedule."""
    kept: dict[str, Any] = {"zone": old.zone}
    if isinstance(old, PatternSchedule) and fields.get("cron"):
        # Only those that were chosen: the usual ones depend on the expression.
        usual = _without(old, ["on_gap", "on_fold"])
        kept |= {key: getattr(old, key) for key in ("on_gap", "on_fold") if getattr(old, key) != getattr(usual, key)}
    elif fields.get("fixed_rate") or fields.get("fixed_delay"):
        kept["initial_delay"] = getattr(old, "initial_delay", None)
    return kept


def _as_written(definition: Definition) -> dict[str, Any]:
    written = dict(zip(("args", "kwargs", "options"), read_call(definition), strict=True))
    return written | {
        "task": definition.task,
        "schedule": stored_schedule(definition.schedule or ""),
        "overlap": None if definition.overlap == "allow" else definition.overlap,
        "missed": definition.missed,
        "deadline": definition.deadline / SECOND or None,
        "jitter": definition.jitter / SECOND,
        "start_at": definition.start_at and moment_of(definition.start_at),
        "end_at": definition.end_at and moment_of(definition.end_at),
        "exclude": definition.exclude,
        "pause_after_failures": definition.pause_after_failures or None,
    }
