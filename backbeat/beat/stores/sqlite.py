"""Beat's store in an SQLite file. All who share a file share a machine, whose clock is the store's."""

import sqlite3
from collections.abc import Sequence
from typing import Any

import orjson

from backbeat.beat.instants import span
from backbeat.beat.stores.base import ABSENT, Due, Row, Write
from backbeat.beat.stores.sql import INDEXES, SELECT_ROWS, SqlStore
from backbeat.clock import SYSTEM_CLOCK, Clock
from backbeat.exceptions import StorageError
from backbeat.storage.sqlite import Database

_TABLE = """CREATE TABLE backbeat_beat (
    app TEXT NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL, revision TEXT NOT NULL,
    wake INTEGER, job TEXT, at INTEGER, data TEXT NOT NULL, PRIMARY KEY (app, kind, key))"""
_MIGRATIONS = ((_TABLE, *INDEXES),)
_ONE_ROW = "app = ? AND kind = ? AND key = ?"
_NEXT = """SELECT min(wake) FROM (
    SELECT min(wake) AS wake FROM backbeat_beat WHERE app = ?1 AND kind = 'job' AND wake > ?2 UNION ALL
    SELECT min(wake) FROM backbeat_beat WHERE app = ?1 AND kind = 'run' AND wake > ?2)"""
_DUE = f"{SELECT_ROWS} WHERE app = ? AND kind = ? AND wake <= ? ORDER BY wake LIMIT ?"
_GET = f"{SELECT_ROWS} WHERE app = ? AND kind = ? AND key IN (SELECT value FROM json_each(?))"
_BEFORE_ALL = -(2**62)


class SqliteStore(SqlStore):
    def __init__(self, app: str, database: Database, clock: Clock = SYSTEM_CLOCK) -> None:
        super().__init__(app)
        self._database = database
        self._clock = clock
        self._ready = False

    def apply(self, changes: Sequence[Sequence[Write]], revision: str, not_before: int) -> list[bool]:
        def work(connection: sqlite3.Connection) -> list[bool]:
            in_time = self._now() >= not_before
            return [in_time and self._make(connection, change, revision) for change in changes]

        try:
            return self._prepared().write(work)
        except StorageError:
            self._ready = False
            raise

    def _make(self, connection: sqlite3.Connection, change: Sequence[Write], revision: str) -> bool:
        app, execute = self.app, connection.execute
        for _, kind, key, expected, _, _, _, _ in change:
            if expected is not None:
                found = execute(f"SELECT revision FROM backbeat_beat WHERE {_ONE_ROW}", (app, kind, key)).fetchone()
                if (found[0] if found else ABSENT) != expected:
                    return False
        for action, kind, key, expected, wake, job, at, data in change:
            if action == "delete":
                execute(f"DELETE FROM backbeat_beat WHERE {_ONE_ROW}", (app, kind, key))
            elif action == "put" and expected:
                values = (revision, wake, data, app, kind, key)
                execute(f"UPDATE backbeat_beat SET revision = ?, wake = ?, data = ? WHERE {_ONE_ROW}", values)
            elif action == "put":
                row = (app, kind, key, revision, wake, job, at, data)
                execute("REPLACE INTO backbeat_beat VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        return True

    def due(self, limit: int) -> Due:
        now = self._now()
        ((first,),) = self._query(_NEXT, (self.app, _BEFORE_ALL))
        if first is None or first > now:
            return Due(now, [], first)
        rows = [row for kind in ("job", "run") for row in self._query(_DUE, (self.app, kind, now, limit))]
        return Due(now, rows, self._query(_NEXT, (self.app, now))[0][0])

    def get(self, keys: Sequence[tuple[str, str]]) -> tuple[int, list[Row]]:
        rows = []
        for kind in {kind for kind, _ in keys}:
            wanted = orjson.dumps([key for its_kind, key in keys if its_kind == kind]).decode()
            rows += self._query(_GET, (self.app, kind, wanted))
        return self._now(), rows

    def close(self) -> None:
        self._ready = False  # The connection is the whole process's, and may serve the broker too.

    def _now(self) -> int:
        return span(self._clock.time())

    def _query(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        try:
            return self._prepared().query(sql, parameters)
        except StorageError:
            self._ready = False
            raise

    def _prepared(self) -> Database:
        if not self._ready:
            self._database.ensure("beat", _MIGRATIONS)
            self._ready = True
        return self._database
