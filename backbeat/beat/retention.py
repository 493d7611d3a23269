"""Keeping history within its bounds, a little at a time."""

from collections import defaultdict
from collections.abc import Iterable

from backbeat.beat.book import BATCH, Book, Change
from backbeat.beat.instants import SECOND
from backbeat.beat.records import Job, Presence, Run

_SWEEP_INTERVAL = 60 * SECOND
_JOBS_AT_ONCE = 100
_BEATS_KEPT_FOR = 3600 * SECOND


class Retention:
    """A run that is still watched is never dropped. `age` is in microseconds."""

    def __init__(self, book: Book, per_job: int, total: int, age: int) -> None:
        self._book = book
        self._per_job = per_job
        self._total = total
        self._age = age
        self._grown: set[str] = set()
        self._sweep_at = 0

    def note(self, job: Job) -> None:
        """Look at a job that has just been written. It may overshoot its bound by a quarter."""
        if job.rows_since_trim > self._per_job // 4:
            self._grown.add(job.name)

    def tidy(self, now: int) -> None:
        if self._grown:
            names = [self._grown.pop() for _ in range(min(len(self._grown), _JOBS_AT_ONCE))]
            self._forget({name: self._book.history(name, self._per_job, 4 * BATCH)[::-1] for name in names}, True)
        if not 0 < self._sweep_at - now <= _SWEEP_INTERVAL:
            self._sweep_at = now + (0 if self._sweep(now) else _SWEEP_INTERVAL)

    def _sweep(self, now: int) -> bool:
        """Drop some of the oldest rows. Returns whether there may be more to drop."""
        excess = self._book.store.history_size() - self._total
        old = defaultdict(list)
        oldest = self._book.history(None, 0, 1, newest_first=False)
        if excess > 0 or any(now - row.recorded_at > self._age for row in oldest):
            oldest = self._book.history(None, 0, 2 * BATCH, newest_first=False)
        for number, row in enumerate(oldest):
            if number < excess or now - row.recorded_at > self._age:
                old[row.job].append(row)
        change = Change()
        for beat in sorted(self._book.scan(Presence), key=lambda beat: beat.alive_until)[:-2]:
            if now - beat.alive_until > _BEATS_KEPT_FOR:
                change.delete(beat)
        self._book.make([change] if change else [])
        return self._forget(old, False) > BATCH // 2

    def _forget(self, rows: dict[str, list[Run]], trimmed: bool) -> int:
        jobs = self._book.read(jobs=rows).jobs if rows else {}
        changes: dict[Change, int] = {}
        for name, its_rows in rows.items():
            change, over = Change(), [row for row in its_rows if row.wake is None]
            for row in over:
                change.delete(row)
            if (job := jobs.get(name)) is not None and (over or trimmed):
                job.rows_since_trim = 0 if trimmed else job.rows_since_trim
                _mark_finished(job, over)
                change.put(job)
            if change:
                changes[change] = len(over)
        return sum(changes[change] for change in self._book.make(list(changes)))


def _mark_finished(job: Job, rows: Iterable[Run]) -> None:
    """Keep, in a few numbers, enough of these rows to refuse a second run; and never to refuse a first."""
    for row in rows:
        if row.outcome == "succeeded":
            earliest, latest = job.forgotten or (row.slot, row.slot)
            job.forgotten = (min(earliest, row.slot), max(latest, row.slot))
        first, last = job.finished or (row.slot, row.slot - 1)
        if row.was_sent and row.slot >= first:
            last = max(last, row.slot)
            job.finished = (first if row.stage == "closed" else last + 1, last)
