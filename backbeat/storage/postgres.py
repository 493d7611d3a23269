"""PostgreSQL connections, lent to one thread at a time, on which nothing waits for ever."""

import math
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from backbeat import urls
from backbeat.exceptions import ImproperlyConfigured, StorageError
from backbeat.imports import require_extra
from backbeat.storage import refuse_newer
from backbeat.storage.lending import Lender

if TYPE_CHECKING:
    import psycopg
else:
    psycopg = require_extra("psycopg", "postgres", "PostgreSQL")

T = TypeVar("T")
Parameters = Sequence[Any] | Mapping[str, Any] | None

_MOST_CONNECTIONS = 8


class Connection(psycopg.Connection[Any]):
    """A connection in autocommit mode that gives up on a silent server, which `statement_timeout` cannot."""

    timeout = 5.0

    def rows(self, sql: str, parameters: Parameters = None) -> list[Any]:
        """Run one statement, and return its rows; none if it is not the kind that has any."""
        cursor = self.execute(sql, parameters)
        return [] if cursor.rownumber is None else cursor.fetchall()

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._until_deadline(gen), *args, **kwargs)

    def _until_deadline(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        # psycopg resumes these steps several times a second, whether or not the socket is ready.
        deadline = time.monotonic() + self.timeout
        try:
            wanted = next(steps)
            while (ready := (yield wanted)) or time.monotonic() < deadline:
                wanted = steps.send(ready)
        except StopIteration as end:
            answer: T = end.value
            return answer
        self.pgconn.finish()
        raise psycopg.errors.ConnectionTimeout(f"no answer in {self.timeout:g}s")


class Client:
    """Connections to the server at `url`, for any number of threads. Faults are raised as StorageError."""

    def __init__(self, url: str, timeout: float) -> None:
        self.place = urls.mask(url)
        self._url = "postgresql://" + url.partition("://")[2]
        self._timeout = timeout
        try:
            self._given = psycopg.conninfo.conninfo_to_dict(self._url)
        except psycopg.Error:
            # libpq's own message may quote the password.
            raise ImproperlyConfigured(
                f"{self.place} is not a PostgreSQL URL: write postgresql://user:password@host:5432/database."
            ) from None
        self._connections = Lender(self.connect, Connection.close, _MOST_CONNECTIONS)

    def connect(self) -> Connection:
        """A new connection for the caller alone, as LISTEN needs. It raises psycopg's own errors."""
        patience = self._given.get("connect_timeout") or math.ceil(self._timeout)
        connection = Connection.connect(self._url, autocommit=True, connect_timeout=patience)
        connection.timeout = self._timeout
        # The server, too, must give up: on a statement whose client has left, and on a frozen client's locks.
        connection.execute(
            "SELECT set_config('statement_timeout', %(ms)s, false),"
            " set_config('idle_in_transaction_session_timeout', %(ms)s, false),"
            " set_config('default_transaction_isolation', 'read committed', false)",
            {"ms": str(math.ceil(self._timeout * 1000))},
        )
        return connection

    def use(self, work: Callable[[Connection], T]) -> T:
        """Lend a connection. If the server had closed it meanwhile, `work` runs again, so it must be safe to repeat."""
        was_closed = False

        def attempt(connection: Connection) -> T:
            nonlocal was_closed
            try:
                return work(connection)
            except psycopg.OperationalError as error:
                was_closed = connection.closed and not isinstance(error, psycopg.errors.ConnectionTimeout)
                raise

        try:
            try:
                return self._connections.use(attempt)
            except psycopg.OperationalError:
                if not was_closed:
                    raise
            self._connections.close()
            return self._connections.use(work)
        except psycopg.Error as error:
            raise StorageError(str(error).strip().partition("\n")[0]) from error

    def query(self, sql: str, parameters: Parameters = None) -> list[Any]:
        """Run one statement, reading or writing, as its own transaction, and return its rows."""
        return self.use(lambda connection: connection.rows(sql, parameters))

    def write(self, work: Callable[[Connection], T]) -> T:
        """Run `work` in one transaction."""

        def transact(connection: Connection) -> T:
            # After an error the connection is discarded, which rolls back.
            connection.execute("BEGIN")
            answer = work(connection)
            connection.execute("COMMIT")
            return answer

        return self.use(transact)

    def ensure(self, part: str, migrations: Sequence[Sequence[str]]) -> None:
        """Bring one part's tables up to date. `migrations[n]` takes them from format n to n + 1."""

        def version(connection: Connection) -> int:
            if connection.execute("SELECT to_regclass('backbeat_formats')").fetchall()[0][0] is None:
                return 0
            rows = connection.execute("SELECT version FROM backbeat_formats WHERE part = %s", (part,)).fetchall()
            found: int = rows[0][0] if rows else 0
            refuse_newer(part, self.place, found, len(migrations))
            return found

        def migrate(connection: Connection) -> None:
            connection.execute("SELECT pg_advisory_xact_lock(hashtext('backbeat_formats'))")
            connection.execute("CREATE TABLE IF NOT EXISTS backbeat_formats (part text PRIMARY KEY, version integer)")
            for statements in migrations[version(connection) :]:
                for statement in statements:
                    connection.execute(statement)
            connection.execute(
                "INSERT INTO backbeat_formats VALUES (%s, %s)"
                " ON CONFLICT (part) DO UPDATE SET version = excluded.version",
                (part, len(migrations)),
            )

        if self.use(version) < len(migrations):
            self.write(migrate)

    def close(self) -> None:
        self._connections.close()
