"""The embedded broker's queues. Each step is one SQLite transaction."""

import math
import time
from collections.abc import Collection, Sequence
from sqlite3 import Connection
from typing import Any

from backbeat.brokers.leases import Claim, Holder, Item, Queues
from backbeat.brokers.sqlite import bells
from backbeat.protocol.deliveries import WAITING, DeadLetter, Delivery, Fate
from backbeat.storage.sqlite import Database

TASKS = "tasks"

_READY = "queue = ? AND holder IS NULL AND due IS NULL"
_MINE = "id = ? AND holder = ?"
_NEXT_DUE = "SELECT min(due) FROM messages WHERE due IS NOT NULL"
_RELEASED_AT_ONCE = 1000


class SqliteQueues(Queues):
    """A higher priority is served first, as on RabbitMQ."""

    poll_interval = 0.2

    def __init__(self, database: Database) -> None:
        self.database = database
        self._listener: bells.Listener | None = None

    def put(self, items: Sequence[Item], wake: str = TASKS) -> None:
        now = time.time()
        rows = [
            (queue, priority, now + wait if wait > 0 else None, envelope) for queue, priority, wait, envelope in items
        ]
        sql = "INSERT INTO messages (queue, priority, due, envelope) VALUES (?, ?, ?, ?)"
        if len(rows) == 1:
            self.database.query(sql, rows[0])
        else:
            self.database.write(lambda db: db.executemany(sql, rows).rowcount)
        bells.ring(self.database.path, wake)

    def exchange(
        self, holder: Holder, settled: Sequence[Delivery], names: Sequence[str], want: int
    ) -> tuple[list[Claim], float]:
        def transact(db: Connection) -> tuple[list[Claim], float, bool]:
            now = time.time()
            gave_back = _settle(db, holder, settled, now)
            due = db.execute(_NEXT_DUE).fetchone()[0]
            if released := due is not None and due <= now:
                oldest = "SELECT id FROM messages WHERE due <= ? ORDER BY due LIMIT ?"
                db.execute(f"UPDATE messages SET due = NULL WHERE id IN ({oldest})", (now, _RELEASED_AT_ONCE))
                due = db.execute(_NEXT_DUE).fetchone()[0]
            return _claim(db, holder, names, want, now), math.inf if due is None else due - now, gave_back or released

        claims, wait, news = self.database.write(transact)
        if news:
            bells.ring(self.database.path)
        return claims, wait

    def renew(self, holder: Holder, names: Sequence[str], reap: bool) -> int:
        self.database.check_in_place()
        query, now = self.database.query, time.time()
        count: int = query("SELECT count(*) FROM messages WHERE holder = ?", (holder.name,))[0][0]
        if count:
            query("REPLACE INTO holders VALUES (?, ?)", (holder.name, now + holder.seconds))
        if reap:
            expired = "SELECT 1 FROM holders WHERE expires < ?1 UNION ALL SELECT 1 FROM bindings WHERE expires < ?1"
            if query(expired, (now,)):
                self.database.write(lambda db: _reap(db, now))
                bells.ring(self.database.path)
            if not count:
                self.database.shrink()
        return count

    def held_by(self, holder: Holder) -> Collection[Any]:
        return [tag for (tag,) in self.database.query("SELECT id FROM messages WHERE holder = ?", (holder.name,))]

    def watch(self) -> int | None:
        self._listener = self._listener or bells.Listener(self.database.path, TASKS)
        return self._listener.fd

    def acknowledge_wake(self) -> None:
        if self._listener:
            self._listener.silence()

    def peek(self, names: Sequence[str]) -> float:
        if any(self.database.query(f"SELECT 1 FROM messages WHERE {_READY} LIMIT 1", (name,)) for name in names):
            return 0
        due = self.database.query(_NEXT_DUE)[0][0]
        return math.inf if due is None else due - time.time()

    def size(self, name: str) -> int:
        return int(self.database.query(f"SELECT count(*) FROM messages WHERE {_READY}", (name,))[0][0])

    def purge(self, name: str) -> int:
        sql = "DELETE FROM messages WHERE queue = ? AND holder IS NULL"
        return self.database.write(lambda db: db.execute(sql, (name,)).rowcount)

    def delayed(self, names: Collection[str], limit: int) -> list[bytes]:
        sql = "SELECT queue, envelope FROM messages WHERE due IS NOT NULL ORDER BY due LIMIT ?"
        return [envelope for queue, envelope in self.database.query(sql, (limit,)) if queue in names]

    def dead_letters(self, limit: int) -> list[DeadLetter]:
        columns = "id, task, reason, deliveries, queue, parked_at, CAST(envelope AS BLOB)"
        rows = self.database.query(f"SELECT {columns} FROM dead_letters ORDER BY rowid LIMIT ?", (limit,))
        return [DeadLetter(*row) for row in rows]

    def count_dead_letters(self) -> int:
        return int(self.database.query("SELECT count(*) FROM dead_letters")[0][0])

    def has_dead_letter(self, letter_id: str) -> bool:
        return bool(self.database.query("SELECT 1 FROM dead_letters WHERE id = ? LIMIT 1", (letter_id,)))

    def remove_dead_letter(self, letter_id: str, retry: bool) -> int:
        def transact(db: Connection) -> int:
            if retry:
                columns = "queue, priority, envelope"
                db.execute(
                    f"INSERT INTO messages ({columns}) SELECT {columns} FROM dead_letters WHERE id = ?", (letter_id,)
                )
            return db.execute("DELETE FROM dead_letters WHERE id = ?", (letter_id,)).rowcount

        removed = self.database.write(transact)
        bells.ring(self.database.path)
        return removed

    def close(self) -> None:
        if self._listener:
            self._listener.close()


def _settle(db: Connection, holder: Holder, settled: Sequence[Delivery], now: float) -> bool:
    """Apply the fates, and say whether any message went back."""
    gone, back = [], []
    for delivery in settled:
        mine, fate = (delivery.tag, holder.name), delivery.fate
        if fate is Fate.PARK:
            copy = f"INSERT INTO dead_letters SELECT ?, ?, ?, ?, ?, ?, envelope, priority FROM messages WHERE {_MINE}"
            db.execute(copy, (*delivery.as_dead_letter(now)[:6], *mine))
        if fate is Fate.DONE or fate is Fate.PARK:
            gone.append(mine)
        else:
            back.append((delivery.due if fate in WAITING else None, delivery.deaths_to_write, *mine))
    db.executemany(f"DELETE FROM messages WHERE {_MINE}", gone)
    if back:
        db.executemany(f"UPDATE messages SET holder = NULL, due = ?, deaths = coalesce(?, deaths) WHERE {_MINE}", back)
    return bool(back)


def _claim(db: Connection, holder: Holder, names: Sequence[str], want: int, now: float) -> list[Claim]:
    claims: list[Claim] = []
    columns = "id, queue, CAST(envelope AS BLOB), deaths"
    sql = f"SELECT {columns} FROM messages WHERE {_READY} ORDER BY priority DESC, id LIMIT ?"
    for name in names:
        if len(claims) < want:
            claims += db.execute(sql, (name, want - len(claims)))
    if claims:
        db.executemany("UPDATE messages SET holder = ? WHERE id = ?", [(holder.name, claim[0]) for claim in claims])
        db.execute("REPLACE INTO holders VALUES (?, ?)", (holder.name, now + holder.seconds))
    return claims


def _reap(db: Connection, now: float) -> None:
    expired = "SELECT name FROM holders WHERE expires < ?"
    db.execute(
        f"UPDATE messages SET holder = NULL, deaths = coalesce(deaths, 0) + 1 WHERE holder IN ({expired})", (now,)
    )
    db.execute("DELETE FROM holders WHERE expires < ?", (now,))
    for (queue,) in db.execute("SELECT DISTINCT queue FROM bindings WHERE expires < ?", (now,)).fetchall():
        db.execute(f"DELETE FROM messages WHERE {_READY}", (queue,))
    db.execute("DELETE FROM bindings WHERE expires < ?", (now,))
