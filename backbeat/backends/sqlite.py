"""Results in an SQLite file."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from backbeat.backends.sql import Query, SqlBackend
from backbeat.storage.sqlite import Database, path_of

T = TypeVar("T")

_MIGRATIONS = [
    [
        "CREATE TABLE results (key TEXT NOT NULL UNIQUE, value BLOB NOT NULL, expires REAL)",
        "CREATE INDEX results_by_expiry ON results (expires) WHERE expires IS NOT NULL",
        "CREATE TABLE chords (id TEXT PRIMARY KEY, missing INTEGER, claimed_until REAL, done INTEGER, expires REAL)",
        "CREATE INDEX chords_by_expiry ON chords (expires)",
        "CREATE TABLE chord_members (chord TEXT, task_id TEXT, place INTEGER, entry BLOB, UNIQUE (chord, task_id))",
    ]
]
_WORDS = {
    "now": "((julianday('now') - 2440587.5) * 86400)",
    "results": "results",
    "chords": "chords",
    "members": "chord_members",
    "skip_locked": "",
}


@lru_cache
def _spelled(sql: str) -> str:
    return sql.format_map(_WORDS)


class SqliteBackend(SqlBackend):
    @cached_property
    def database(self) -> Database:
        database = Database.at(path_of(self.url), self.conf.broker_timeout, self.conf.embedded_synchronous)
        database.ensure("results", _MIGRATIONS)
        return database

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self.database.query(_spelled(sql), parameters)

    def transact(self, work: Callable[[Query], T]) -> T:
        return self.database.write(
            lambda connection: work(lambda sql, parameters=(): connection.execute(_spelled(sql), parameters).fetchall())
        )

    def cleanup(self) -> None:
        while self.sweep():
            self.database.shrink()

    def close(self) -> None:
        if "database" in vars(self):
            vars(self).pop("database").close()
