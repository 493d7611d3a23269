"""What SQLite and PostgreSQL do alike: chords, and sweeping out what has expired."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from backbeat.backends.base import Backend
from backbeat.backends.chords import CLAIM_SECONDS, Count

T = TypeVar("T")
#: Runs one statement, and returns its rows.
Query = Callable[..., list[Any]]

ROWS_AT_ONCE = 500
_WRITES_BETWEEN_SWEEPS = 200


class SqlBackend(Backend):
    """Writers sweep out expired rows as they go, so the tables stay bounded even with no beat.

    Statements have `?` for a parameter, `{now}` for the server's time in seconds, and tables' names in braces.
    """

    counts_chords = True
    _writes = 0

    @abstractmethod
    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    @abstractmethod
    def transact(self, work: Callable[[Query], T]) -> T: ...

    def put(self, key: str, value: bytes, only_if_new: bool = False) -> None:
        sql = (
            "INSERT INTO {results} VALUES (?, ?, {now} + ?)"
            " ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires = excluded.expires"
        )
        self.query(sql + " WHERE {results}.expires <= {now}" * only_if_new, (key, value, self.expires))
        self._note_write()

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        found: dict[str, bytes] = {}
        for start in range(0, len(keys), ROWS_AT_ONCE):
            some = keys[start : start + ROWS_AT_ONCE]
            sql = "SELECT key, value FROM {results} WHERE (expires IS NULL OR expires > {now}) AND key IN "
            found.update(self.query(f"{sql}({_places(some)})", some))
        return [found.get(key) for key in keys]

    def delete(self, key: str) -> None:
        self.query("DELETE FROM {results} WHERE key = ?", (key,))

    def open_chord(self, group_id: str, size: int, afresh: bool) -> None:
        def insert(query: Query) -> None:
            if afresh:
                query("DELETE FROM {chords} WHERE id = ? AND done = 1", (group_id,))
            sql = "INSERT INTO {chords} VALUES (?, ?, 0, 0, {now} + ?) ON CONFLICT DO NOTHING"
            query(sql, (group_id, size, self.chord_life))

        self.transact(insert)
        self._note_write()

    def count_member(self, group_id: str, task_id: str, index: int | None, entry: bytes) -> Count | list[bytes]:
        def count(query: Query) -> Count | list[bytes]:
            # This first write locks the chord's row, so its members are counted one at a time.
            query("UPDATE {chords} SET expires = {now} + ? WHERE id = ?", (self.chord_life, group_id))
            sql = "SELECT missing, claimed_until > {now} FROM {chords} WHERE id = ? AND done = 0"
            if not (rows := query(sql, (group_id,))):
                return Count.NOTHING_TO_DO
            missing, is_claimed = rows[0]
            if not query("SELECT 1 FROM {members} WHERE chord = ? AND task_id = ?", (group_id, task_id)):
                missing -= 1
                query("INSERT INTO {members} VALUES (?, ?, ?, ?)", (group_id, task_id, index or 0, entry))
                query("UPDATE {chords} SET missing = ? WHERE id = ?", (missing, group_id))
            if missing > 0 or is_claimed:
                return Count.CLAIMED if is_claimed else Count.NOTHING_TO_DO
            query("UPDATE {chords} SET claimed_until = {now} + ? WHERE id = ?", (CLAIM_SECONDS, group_id))
            return [row[0] for row in query("SELECT entry FROM {members} WHERE chord = ? ORDER BY place", (group_id,))]

        return self.transact(count)

    def close_chord(self, group_id: str) -> None:
        def close(query: Query) -> None:
            query("UPDATE {chords} SET done = 1 WHERE id = ?", (group_id,))
            query("DELETE FROM {members} WHERE chord = ?", (group_id,))

        self.transact(close)

    def cleanup(self) -> None:
        while self.sweep():
            pass

    def sweep(self) -> int:
        """Delete some expired rows, and count them."""

        def delete(query: Query) -> int:
            expired = f"WHERE expires <= {{now}} LIMIT {ROWS_AT_ONCE}{{skip_locked}}"
            chords = [row[0] for row in query("SELECT id FROM {chords} " + expired)]
            results = [row[0] for row in query("SELECT key FROM {results} " + expired)]
            for rows, keys in (
                ("{members} WHERE chord", chords),
                ("{chords} WHERE id", chords),
                ("{results} WHERE key", results),
            ):
                if keys:
                    query(f"DELETE FROM {rows} IN ({_places(keys)})", keys)
            return len(chords) + len(results)

        return self.transact(delete)

    def _note_write(self) -> None:
        self._writes += 1
        if self._writes % _WRITES_BETWEEN_SWEEPS == 0:
            self.sweep()


def _places(values: Sequence[Any]) -> str:
    return ",".join("?" * len(values))
