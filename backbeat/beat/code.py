"""The code's schedule as definitions that a store can hold, and the way back from a stored job to what it means."""

import re
from collections.abc import Container, Mapping
from datetime import date, tzinfo
from hashlib import sha1
from typing import Any, Literal

import orjson
from kombu.utils import json

from backbeat.beat.declare import is_a_name, refusal
from backbeat.beat.entry import BeatLazyFunc, ScheduleEntry
from backbeat.beat.instants import SECOND, instant_of, placed, span
from backbeat.beat.records import FAULTY, Definition, Job
from backbeat.beat.runs import storable
from backbeat.beat.timetable import Timetable, stored_schedule
from backbeat.schedules import BaseSchedule, fixed_delay
from backbeat.schedules.stored import to_data
from backbeat.schedules.zones import to_zone

#: A job that is back in the code this soon, as when a deploy wavers, goes on as if it had never left.
_BRIEF_ABSENCE = 60 * SECOND
_NO_ARGUMENTS = "[[],{},{}]"


class OtherCode(Exception):
    """The job needs something that only another version of the code has."""


def define(entry: ScheduleEntry, zone: tzinfo) -> Definition:
    """An entry as data. `zone` is the app's."""
    policies, schedule = entry.policies, entry.schedule
    call = [list(entry.args or ()), entry.kwargs or {}, entry.options or {}]
    exclude = policies.get("exclude", frozenset())
    stored = (_schedule_text(schedule), _call_text(call), _dates(exclude))
    unstored = [part for part, text in zip((schedule, call, exclude), stored, strict=True) if text is None]
    own_zone = schedule.zone or zone
    start = placed(policies["start_at"], own_zone) if "start_at" in policies else None
    end = placed(policies["end_at"], own_zone, end=True) if "end_at" in policies else None
    if start is not None and end is not None and end < start:
        raise refusal(entry.name, "its end_at is before its start_at")
    return Definition(
        entry.task,
        schedule.describe(),
        str(zone),
        *stored,
        code=_digest(_portrait(unstored)) if unstored else "",
        delay=span(schedule.seconds) if isinstance(schedule, fixed_delay) else 0,
        overlap=policies.get("overlap", "allow"),
        missed=policies.get("missed", "once"),
        deadline=span(policies.get("deadline", 0)),
        jitter=span(policies.get("jitter", 0)),
        start_at=start,
        end_at=end,
        pause_after_failures=policies.get("pause_after_failures", 0),
    )


class Code:
    """This process's version of the code's schedule."""

    def __init__(self, zone: tzinfo, cron_deadline: float | None = None) -> None:
        self.zone = zone
        self.zone_name = str(zone)
        self._cron_deadline = cron_deadline
        self.entries: dict[str, ScheduleEntry] = {}
        self.definitions: dict[str, Definition] = {}
        #: What is wrong with each job that is written wrongly.
        self.faults: dict[str, str] = {}
        self.version = _digest(self.zone_name)

    def take(self, entries: Mapping[str, ScheduleEntry], faults: Mapping[str, str]) -> dict[str, str]:
        """Make these the code's jobs. Returns the further faults that were found among `entries`."""
        self.entries, self.definitions, found = {}, {}, {}
        for name, entry in entries.items():
            try:
                self.definitions[name], self.entries[name] = define(entry, self.zone), entry
            except Exception as error:
                found[name] = str(error if isinstance(error, ValueError) else refusal(name, repr(error)))
        self.faults = {
            name: storable(fault.removeprefix(f"The job {name!r}: ").rstrip("."))
            for name, fault in {**faults, **found}.items()
            if is_a_name(name) and name not in self.definitions
        }
        defined = orjson.dumps(sorted(self.definitions.items()), default=list).decode()
        self.version = _digest(self.zone_name + defined + (_portrait(self.faults) if self.faults else ""))
        return found

    @property
    def names(self) -> set[str]:
        return {*self.definitions, *self.faults}

    def has(self, name: str) -> bool:
        return name in self.definitions or name in self.faults

    def as_written(self, name: str, job: Job | None, now: int) -> Job | None:
        """The job `name` of this code, made or changed from the stored `job`; None if that is right as it is."""
        if name in self.faults:
            return self._as_faulty(name, job, now)
        definition = self.definitions[name]
        if job is None:
            return self.new_job(name, "code", definition, now)
        if job.definition == definition and job.retired_at is None:
            return None
        self.redefine(job, definition, now)
        return job

    def _as_faulty(self, name: str, job: Job | None, now: int) -> Job:
        """It stays in sight, as a failing job, and keeps its next slot for when it has been mended."""
        job = job or Job(name, "code", Definition("", "not known", self.zone_name, None, None, None), now)
        job.next = None if job.retired_at is not None else job.next
        job.definition = job.definition._replace(code=FAULTY)
        job.problem, job.due, job.retired_at = self.faults[name], None, None
        return job

    def own_entry(self, job: Job) -> ScheduleEntry | None:
        """The entry behind a stored job, if this process has that very one."""
        if job.owner == "code" and self.definitions.get(job.name) == job.definition:
            return self.entries[job.name]
        if job.definition.code:
            raise OtherCode
        return None

    def can_send(self, job: Job) -> bool:
        return not job.definition.code or self.definitions.get(job.name) == job.definition

    def timetable(self, job: Job) -> Timetable:
        definition, entry = job.definition, self.own_entry(job)
        exclude: Container[date] = ()
        if entry is not None:
            schedule, exclude = entry.schedule, entry.policies.get("exclude", ())
        else:
            schedule = stored_schedule(definition.schedule or "")
            exclude = set(map(date.fromisoformat, definition.exclude)) if definition.exclude else ()
        return Timetable(job, schedule, self._default_zone(definition), exclude, self._cron_deadline)

    def zone_of(self, job: Job) -> tzinfo:
        """The zone to show a job's times in, even if nothing else about its schedule can be read here."""
        try:
            entry = self.own_entry(job) if job.definition.schedule is None else None
            schedule = stored_schedule(job.definition.schedule or "") if entry is None else entry.schedule
            return schedule.zone or self._default_zone(job.definition)
        except (OtherCode, ValueError):
            return self.zone

    def call_of(self, job: Job) -> tuple[Any, Any, Any]:
        """The args, kwargs and options of a send."""
        if (entry := self.own_entry(job)) is not None:
            return entry.args, entry.kwargs, entry.options or {}
        return read_call(job.definition)

    def new_job(self, name: str, owner: Literal["code", "live"], definition: Definition, now: int) -> Job:
        job = Job(name, owner, definition, now)
        if (entry := self.own_entry(job)) is not None and entry.given_last_run_at is not None:
            now = min(now, instant_of(entry.schedule.maybe_make_aware(entry.given_last_run_at)))
            job.runs = entry.total_run_count
        self.timetable(job).begin(now)
        return job

    def redefine(self, job: Job, definition: Definition, now: int) -> None:
        """Give a job a new definition, or bring it back. Its state stays, and the change itself causes no run."""
        old, job.definition = job.definition, definition
        long_gone = job.retired_at is not None and now - job.retired_at > _BRIEF_ABSENCE
        job.retired_at = job.problem = None
        if not definition.exclusive:
            job.active = []
        cursor = now if job.next is None or long_gone else min(now, job.next - 1)
        table = self.timetable(job)
        if (old.schedule, old.start_at) != (definition.schedule, definition.start_at):
            table.begin(now)
            if job.last is not None or (table.has_slots and not table.period):
                table.count_from_last_run()
                table.go_on(cursor)
        elif long_gone or job.next is None or (old.zone, old.code) != (definition.zone, definition.code):
            table.go_on(cursor)
        else:
            job.move_to(job.next)

    def in_own_zone(self, definition: Definition) -> Definition:
        return definition._replace(zone=self.zone_name)

    def _default_zone(self, definition: Definition) -> tzinfo:
        return self.zone if definition.zone == self.zone_name else to_zone(definition.zone)


def read_call(definition: Definition) -> tuple[Any, Any, Any]:
    args, kwargs, options = ([], {}, {}) if definition.call == _NO_ARGUMENTS else json.loads(definition.call)
    return args, kwargs, options


def _schedule_text(schedule: BaseSchedule) -> str | None:
    try:
        return orjson.dumps(to_data(schedule)).decode()
    except TypeError:
        return None


def _call_text(call: list[Any]) -> str | None:
    try:
        return str(json.dumps(call, separators=(",", ":"))) if any(call) else _NO_ARGUMENTS
    except (TypeError, ValueError):
        return None


def _dates(exclude: Container[date]) -> list[str] | None:
    return sorted(day.isoformat() for day in exclude) if isinstance(exclude, frozenset) else None


def _portrait(value: Any, depth: int = 0) -> str:
    """Text that tells a value from others, and is the same in each process that runs the same code."""
    if depth > 8:
        return "..."
    if isinstance(value, BaseSchedule | BeatLazyFunc):
        parts = {key: each for key, each in vars(value).items() if key != "app"}
        return type(value).__qualname__ + _portrait(parts, depth + 1)
    if type(value) in (list, tuple, dict, set, frozenset):
        items = [_portrait(each, depth + 1) for each in (value.items() if isinstance(value, dict) else value)]
        return repr(items if isinstance(value, list | tuple) else sorted(items))
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _digest(text: str) -> str:
    return sha1(text.encode(errors="replace"), usedforsecurity=False).hexdigest()[:16]
