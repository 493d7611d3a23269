"""Reading the schedule from any process: the jobs, their history, and what is to come."""

import builtins
from bisect import bisect
from collections.abc import Iterator, Sequence
from datetime import date, datetime
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from backbeat.beat import checks
from backbeat.beat.book import Book, batches
from backbeat.beat.code import Code
from backbeat.beat.declare import LONGEST_NAME, is_a_name, jobs_in_code
from backbeat.beat.instants import placed, read_time
from backbeat.beat.records import Job, Presence
from backbeat.beat.stores.location import Location, locate, namespace_of
from backbeat.beat.views import HistoryRow, JobInfo, history_row, job_info, shown
from backbeat.beat.why import Explanation
from backbeat.clock import SYSTEM_CLOCK, Clock
from backbeat.exceptions import ImproperlyConfigured
from backbeat.wording import did_you_mean

if TYPE_CHECKING:
    from backbeat.app.app import App

MOST_SIMULATED = 250_000
_MOST_COMPARED = 2000


class UnknownJob(ImproperlyConfigured, LookupError):
    """No job has this name."""


class Overview:
    """While a beat is alive, the store says what the code's jobs are. While none is, this process's code does."""

    def __init__(self, app: "App", clock: Clock = SYSTEM_CLOCK) -> None:
        self._app = app
        self._clock = clock
        self._code = self._new_code()
        self._code_as_written: dict[str, Any] | None = None

    def list(self, search: str = "", offset: int = 0, limit: int | None = None) -> builtins.list[JobInfo]:
        """The jobs whose names contain `search`, in order of name."""
        names = self._names(search)[offset:][:limit]
        return [job_info(job, self._code_for(job)) for job in self._jobs(names)]

    def count(self, search: str = "") -> int:
        return len(self._names(search))

    def get(self, name: str) -> JobInfo:
        job = self._job(name)[1]
        return job_info(job, self._code_for(job))

    def history(self, name: str | None = None, limit: int | None = None) -> builtins.list[HistoryRow]:
        """One job's latest rows, or those of all jobs, newest first. A removed job's stay until they are old."""
        limit = self._app.conf.beat_history_per_job if limit is None else limit
        rows = self._book.history(name, 0, max(0, limit)) if name is None or is_a_name(name) else []
        if name is not None and not rows:
            self._job(name)
        zones = {
            job.name: self._code_for(job).zone_of(job) for job in self._book.scan(Job, [*{row.job for row in rows}])
        }
        rows.sort(key=lambda row: row.slot, reverse=True)
        return [history_row(row, zones.get(row.job) or self._app.timezone) for row in rows]

    def why(self, name: str) -> str:
        """What has become of the job, and when it runs next, in a sentence."""
        try:
            now, job = self._job(name)
        except UnknownJob:
            if not self._app.declares_job(name):
                raise
            return f"{name} is turned off, or is not in the version of the code that is in force."
        code = self._code_for(job)
        active = [*self._book.read(runs=job.active).runs.values()]
        recent, beats = self._book.history(name, 0, 2), [*self._book.scan(Presence)]
        return str(Explanation(job, job_info(job, code), recent, active, beats, now, code.zone_of(job)))

    def beats(self) -> builtins.list[str]:
        """The beats that are alive, as "host:pid"."""
        return self._book.live_beats()

    def simulate(self, start: date | str, end: date | str) -> builtins.list[tuple[str, datetime]]:
        """Each job and slot from `start` to `end`, both included, in order. Nothing is sent or stored.

        A fixed delay's runs last no time here. Paused jobs are left out, as are schedules with only `is_due`.
        """
        code = self._own_code()
        first, last = read_span(start, end, code.zone)
        found: builtins.list[tuple[int, str, Any]] = []
        for job in self._jobs(self._names(), first_seen=first):
            if job.paused_at is None and not job.problem and code.can_send(job):
                zone, room = code.zone_of(job), MOST_SIMULATED + 1 - len(found)
                found += [(slot, job.name, zone) for slot in islice(_slots(job, code, first, last), room)]
                if len(found) > MOST_SIMULATED:
                    raise ImproperlyConfigured(
                        f"That span holds more than {MOST_SIMULATED:,} slots: give a shorter one."
                    )
        return [(name, shown(slot, zone)) for slot, name, zone in sorted(found, key=lambda each: each[:2])]

    def close(self) -> None:
        if "_book" in vars(self):
            self._book.store.close()

    @cached_property
    def _location(self) -> Location:
        return locate(self._app)

    @cached_property
    def _book(self) -> Book:
        return Book(self._location.open(self._app, clock=self._clock), namespace_of(self._app))

    def _new_code(self) -> Code:
        return Code(self._app.timezone, self._app.conf.beat_cron_starting_deadline)

    def _code_for(self, job: Job) -> Code:
        """Most jobs are all data, and reading them takes no look at the code's own."""
        return self._own_code() if job.definition.code else self._new_code()

    def _own_code(self) -> Code:
        if self._code_as_written is None:
            self._app.import_modules()
            self._app.finalize()
        written = jobs_in_code(self._app)
        if written != self._code_as_written or self._code.zone_name != str(self._app.timezone):
            code = self._new_code()
            code.take(*checks.entries_in_code(self._app))
            self._code, self._code_as_written = code, written
        return self._code

    def _is_unattended(self) -> bool:
        return not self.beats()

    def _names(self, search: str = "") -> builtins.list[str]:
        release = self._book.current_release()
        names = set(self._book.store.keys(Job.kind)).difference(release.retired)
        if self._is_unattended():
            code = self._own_code()
            is_installed = release.installed and release.current == code.version
            if release.revision and not is_installed:  # Other code has stored jobs, which may not be in this.
                names = {job.name for job in self._book.scan(Job, [*names]) if job.owner == "live"}
            names.update(code.names)
        return sorted(name for name in names if search.casefold() in name.casefold())

    def _jobs(self, names: Sequence[str], first_seen: int | None = None) -> Iterator[Job]:
        unattended = self._is_unattended()
        for batch in batches(names):
            now, stored, _ = self._book.read(jobs=batch)
            for name in batch:
                job = stored.get(name)
                if unattended:
                    job = self._as_in_code(name, job, now if job or first_seen is None else first_seen)
                if job is not None and job.retired_at is None:
                    yield job

    def _as_in_code(self, name: str, job: Job | None, now: int) -> Job | None:
        """The job as it will be once a beat has started with this process's code."""
        if job is not None and job.owner == "live":
            return job
        code = self._own_code()
        return (code.as_written(name, job, now) or job) if code.has(name) else None

    def _job(self, name: str) -> tuple[int, Job]:
        if is_a_name(name):
            now, stored, _ = self._book.read(jobs=[name])
            job = stored.get(name)
            if (job is None or job.owner == "code") and self._is_unattended():
                job = self._as_in_code(name, job, now)
            if job is not None and job.retired_at is None:
                return now, job
        raise UnknownJob(f"There is no job {name!r:.{LONGEST_NAME}}.{self._nearest(str(name)[:LONGEST_NAME])}")

    def _nearest(self, name: str) -> str:
        names = self._names()
        if ending := [each for each in names if each.endswith(f".{name}")]:
            return f" Did you mean {ending[0]!r}?"
        # Comparing is slow, so among very many names only those that sort nearby are tried.
        start = max(0, bisect(names, name) - _MOST_COMPARED // 2)
        return did_you_mean(name, names[start : start + _MOST_COMPARED]) or " See `backbeat schedule list`."


def read_span(start: date | str, end: date | str, zone: Any) -> tuple[int, int]:
    try:
        first, last = placed(read_time(start), zone), placed(read_time(end), zone, end=True)
    except ValueError as error:
        raise ImproperlyConfigured(f"{error}.") from None
    if last < first:
        raise ImproperlyConfigured(f"The span ends ({end}) before it starts ({start}).")
    return first, last


def _slots(job: Job, code: Code, first: int, last: int) -> Iterator[int]:
    table, definition = code.timetable(job), job.definition
    if table.has_slots:
        # An interval that no beat has seen yet is taken to be first seen when the span starts.
        yield from table.between(job.next or first if table.period and not job.revision else first, last)
    elif definition.delay:
        steps = range(max(first, job.next or first), min(last, definition.end_at or last) + 1, definition.delay)
        yield from (slot for slot in steps[: 4 * MOST_SIMULATED] if not table.excludes(slot))
