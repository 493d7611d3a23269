"""Results in an SQLite file."""

import time
from collections.abc import Sequence
from functools import cached_property

from backbeat.results.base import Backend
from backbeat.storage.sqlite import Database, path_of

_MIGRATIONS = [
    [
        "CREATE TABLE results (key TEXT NOT NULL UNIQUE, value BLOB NOT NULL, expires REAL)",
        "CREATE INDEX results_by_expiry ON results (expires) WHERE expires IS NOT NULL",
    ]
]
_ROWS_AT_ONCE = 500
_WRITES_BETWEEN_SWEEPS = 200


class SqliteBackend(Backend):
    """Writers sweep out expired rows as they go, so the file stays bounded even with no beat."""

    _writes = 0

    @cached_property
    def database(self) -> Database:
        database = Database.at(path_of(self.url), self.conf.broker_timeout, self.conf.embedded_synchronous)
        database.ensure("results", _MIGRATIONS)
        return database

    def put(self, key: str, value: bytes) -> None:
        expires = self.expires and time.time() + self.expires
        self.database.query("REPLACE INTO results VALUES (?, ?, ?)", (key, value, expires))
        self._writes += 1
        if self._writes % _WRITES_BETWEEN_SWEEPS == 0:
            self._sweep()

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        found: dict[str, bytes] = {}
        for start in range(0, len(keys), _ROWS_AT_ONCE):
            some = keys[start : start + _ROWS_AT_ONCE]
            places = ",".join("?" * len(some))
            sql = f"SELECT key, value FROM results WHERE key IN ({places}) AND (expires IS NULL OR expires > ?)"
            found.update(self.database.query(sql, (*some, time.time())))
        return [found.get(key) for key in keys]

    def delete(self, key: str) -> None:
        self.database.query("DELETE FROM results WHERE key = ?", (key,))

    def cleanup(self) -> None:
        while self._sweep():
            self.database.shrink()

    def _sweep(self) -> int:
        sql = "DELETE FROM results WHERE rowid IN (SELECT rowid FROM results WHERE expires <= ? LIMIT ?)"
        return self.database.write(lambda connection: connection.execute(sql, (time.time(), _ROWS_AT_ONCE)).rowcount)

    def close(self) -> None:
        if "database" in vars(self):
            vars(self).pop("database").close()
