"""A store's rows as records: reading them, and changing them by compare-and-set."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import orjson

from backbeat.beat.records import Job, Presence, Record, Release, Run
from backbeat.beat.stores.base import Row, Store, Write
from backbeat.exceptions import StorageError

logger = logging.getLogger("backbeat.beat")
R = TypeVar("R", bound=Record)
T = TypeVar("T")

BATCH = 500
_MOST_TRIES = 200
_KINDS: dict[str, type[Record]] = {kind.kind: kind for kind in (Job, Run, Presence, Release)}


def batches(keys: Sequence[str]) -> Iterator[list[str]]:
    """As many at a time as are read in one call."""
    return (list(keys[start : start + BATCH]) for start in range(0, len(keys), BATCH))


class Change:
    """Writes that stand or fall together."""

    def __init__(self) -> None:
        self.puts: dict[int, Record] = {}
        self._others: list[Write] = []

    def put(self, record: Record) -> None:
        """Write the record as it is when the change is made."""
        self.puts[id(record)] = record

    def delete(self, record: Record) -> None:
        self.puts.pop(id(record), None)
        self._others.append(("delete", record.kind, record.key, record.revision, *record.index(), ""))

    def require(self, record: Record) -> None:
        """Make the change only if nobody has changed this record."""
        self._others.append(("check", record.kind, record.key, record.revision, None, None, None, ""))

    def writes(self) -> list[Write]:
        puts: list[Write] = [("put", r.kind, r.key, r.revision, *r.index(), r.dump()) for r in self.puts.values()]
        return puts + self._others

    def __bool__(self) -> bool:
        return bool(self.puts or self._others)


C = TypeVar("C", bound=Change)


class Snapshot(NamedTuple):
    """Records, with the store's time when they were read."""

    now: int
    jobs: dict[str, Job]
    runs: dict[str, Run]


class Conflict(Exception):
    """Somebody else changed a record first."""


class Book:
    """One app's records. A row that cannot be read is logged in full, and dropped."""

    def __init__(self, store: Store, app_name: str) -> None:
        self.store = store
        self.app_name = app_name

    def due(self, limit: int) -> tuple[Snapshot, int | None]:
        """What is due, and when the next thing will be."""
        now, rows, following = self.store.due(limit)
        return self._sorted(now, rows), following

    def read(self, jobs: Iterable[str] = (), runs: Iterable[str] = ()) -> Snapshot:
        return self._sorted(*self.store.get([*(("job", key) for key in jobs), *(("run", key) for key in runs)]))

    def scan(self, kind: type[R], keys: Sequence[str] | None = None) -> Iterator[R]:
        """Every record of a kind, or those with these keys, read a batch at a time."""
        keys = self.store.keys(kind.kind) if keys is None else keys
        for batch in batches(keys):
            yield from self._load(self.store.get([(kind.kind, key) for key in batch])[1])

    def now(self) -> int:
        """The store's time."""
        return self.store.get([])[0]

    def current_release(self) -> Release:
        return self.now_and_release()[1]

    def now_and_release(self) -> tuple[int, Release]:
        now, rows = self.store.get([(Release.kind, Release.KEY)])
        return now, next(iter(self._load(rows)), None) or Release()

    def live_beats(self) -> list[str]:
        """The beats that are alive, as "host:pid"."""
        now = self.now()
        return sorted(beat.node for beat in self.scan(Presence) if beat.is_alive(now))

    def history(self, job: str | None, offset: int, limit: int, newest_first: bool = True) -> list[Run]:
        return self._load(self.store.history(job, offset, limit, newest_first))

    def make(self, changes: Sequence[C], not_before: int = 0) -> list[C]:
        """Try each change, and return those that were made."""
        if not changes:
            return []
        # Revisions are random, not counted, so that a row deleted and added again never repeats one.
        revision = os.urandom(8).hex()
        verdicts = self.store.apply([change.writes() for change in changes], revision, not_before)
        made = [change for change, verdict in zip(changes, verdicts, strict=True) if verdict]
        for change in made:
            for record in change.puts.values():
                record.revision = revision
        return made

    def commit(self, change: Change) -> None:
        """Make one change, or raise Conflict."""
        if change and not self.make([change]):
            raise Conflict

    def insist(self, attempt: Callable[[], T]) -> T:
        """Repeat something that reads and then commits, until nobody gets in between."""
        for _ in range(_MOST_TRIES):
            try:
                return attempt()
            except Conflict:
                continue
        raise StorageError(f"Others changed the same job first, {_MOST_TRIES} times running.")

    def _sorted(self, now: int, rows: list[Row]) -> Snapshot:
        records = self._load(rows)
        jobs = {record.name: record for record in records if record.kind == "job"}
        return Snapshot(now, jobs, {record.id: record for record in records if record.kind == "run"})

    def _load(self, rows: list[Row]) -> list[Any]:
        records = []
        for kind, key, revision, data in rows:
            try:
                record = _KINDS[kind].load(orjson.loads(data))
            except (ValueError, TypeError, KeyError) as error:
                logger.error(
                    "The stored %s %r cannot be read (%s), and is dropped. It was: %.2000r", kind, key, error, data
                )
                self._drop((kind, key, revision, data))
            else:
                record.revision = revision
                records.append(record)
        return records

    def _drop(self, row: Row) -> None:
        kind, key, revision, _ = row
        writes: list[Write] = [("delete", kind, key, revision, None, "" if kind == "run" else None, None, "")]
        if kind == "job":  # If the job is the code's, installing the code's schedule again restores it.
            release = self.current_release()
            release.installed = False
            writes.append(("put", release.kind, release.key, release.revision, None, None, None, release.dump()))
        self.store.apply([writes], os.urandom(8).hex(), 0)
