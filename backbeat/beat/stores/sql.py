"""The questions that SQLite and PostgreSQL answer in the same words."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from backbeat.beat.stores.base import Row, Store

SELECT_ROWS = "SELECT kind, key, revision, data FROM backbeat_beat"
INDEXES = (
    "CREATE INDEX backbeat_beat_due ON backbeat_beat (app, kind, wake) WHERE wake IS NOT NULL",
    "CREATE INDEX backbeat_beat_job ON backbeat_beat (app, job, at) WHERE job IS NOT NULL",
    "CREATE INDEX backbeat_beat_age ON backbeat_beat (app, at) WHERE at IS NOT NULL",
)


class SqlStore(Store):
    def __init__(self, app: str) -> None:
        self.app = app

    @abstractmethod
    def _query(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        """Run a statement whose parameters are written as question marks."""

    def keys(self, kind: str) -> list[str]:
        return [
            key for (key,) in self._query("SELECT key FROM backbeat_beat WHERE app = ? AND kind = ?", (self.app, kind))
        ]

    def history(self, job: str | None, offset: int, limit: int, newest_first: bool = True) -> list[Row]:
        which, named = ("at IS NOT NULL", ()) if job is None else ("job = ?", (job,))
        order = "DESC" if newest_first else "ASC"
        sql = f"{SELECT_ROWS} WHERE app = ? AND {which} ORDER BY at {order} LIMIT ? OFFSET ?"
        return self._query(sql, (self.app, *named, limit, offset))

    def history_size(self) -> int:
        return int(
            self._query("SELECT count(*) FROM backbeat_beat WHERE app = ? AND at IS NOT NULL", (self.app,))[0][0]
        )
