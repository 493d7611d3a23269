"""Results in PostgreSQL, in tables of Backbeat's own."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

from backbeat.backends.sql import Query, SqlBackend
from backbeat.conf import Settings
from backbeat.storage.postgres import Client, Connection

T = TypeVar("T")

_MIGRATIONS = [
    [
        "CREATE TABLE backbeat_results (key text PRIMARY KEY, value bytea NOT NULL, expires float8)",
        "CREATE INDEX ON backbeat_results (expires)",
        "CREATE TABLE backbeat_chords"
        " (id text PRIMARY KEY, missing integer, claimed_until float8, done integer, expires float8)",
        "CREATE INDEX ON backbeat_chords (expires)",
        "CREATE TABLE backbeat_chord_members"
        " (chord text, task_id text, place integer, entry bytea, PRIMARY KEY (chord, task_id))",
    ]
]
_WORDS = {
    "now": "date_part('epoch', now())",
    "results": "backbeat_results",
    "chords": "backbeat_chords",
    "members": "backbeat_chord_members",
    "skip_locked": " FOR UPDATE SKIP LOCKED",
}


@lru_cache
def _spelled(sql: str) -> str:
    return sql.format_map(_WORDS).replace("?", "%s")


def _query(connection: Connection, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
    return connection.rows(_spelled(sql), parameters)


class PostgresBackend(SqlBackend):
    def __init__(self, url: str, conf: Settings) -> None:
        super().__init__(url, conf)
        self._client = Client(url, conf.broker_timeout)

    @cached_property
    def client(self) -> Client:
        self._client.ensure("results", _MIGRATIONS)
        return self._client

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self.client.query(_spelled(sql), parameters)

    def transact(self, work: Callable[[Query], T]) -> T:
        return self.client.write(lambda connection: work(partial(_query, connection)))

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        # PostgreSQL's text cannot hold NUL, so no such key exists.
        return super().get_many(["" if "\0" in key else key for key in keys])

    def close(self) -> None:
        self._client.close()
