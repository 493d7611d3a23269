"""How a worker tells beat's store what has become of a run, and learns whether it may run it."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from backbeat import exceptions
from backbeat.beat import runs
from backbeat.beat.book import Book, Conflict
from backbeat.beat.instants import SECOND, instant_of, span
from backbeat.beat.plan import Plan
from backbeat.beat.records import Job, Run
from backbeat.beat.stores import files
from backbeat.beat.stores.location import Location, locate_shared, namespace_of
from backbeat.clock import SYSTEM_CLOCK, Clock
from backbeat.protocol.messages import JOB, SLOT
from backbeat.storage import sqlite

if TYPE_CHECKING:
    from backbeat.app.app import App

logger = logging.getLogger("backbeat.beat")

T = TypeVar("T")
Headers = Mapping[str, Any]

_MOST_BOOKS = 32
#: How long a broker is given to bring back the message of a run that was handed back, or that retries.
_REDELIVERY = 2 * SECOND


class RunLedger:
    """Safe across threads and forks. Each method may raise StorageError, and may then be called again.

    Where this worker cannot see the store that a message came from, every run may go ahead, unrecorded.
    """

    def __init__(self, app: "App", clock: Clock = SYSTEM_CLOCK) -> None:
        self._app = app
        self._clock = clock
        self._shared = locate_shared(app)
        self._shared_path = self._shared.path
        self._lease = span(app.conf.beat_run_lease)
        self._books: dict[tuple[str, str | None], tuple[Book, int | None]] = {}
        #: The beginnings that the store may have recorded without saying so.
        self._unanswered: dict[str, str] = {}
        self._worker: str | None = None
        self._has_warned = False

    def begin(self, task_id: str, headers: Headers, worker: str) -> runs.Verdict:
        """Whether to run a message; or to drop it, as its run is over; or to put it off, as another is under way."""
        self._worker = worker
        token = self._unanswered.pop(task_id, None) or os.urandom(6).hex()

        def attempt(book: Book) -> runs.Verdict:
            now, jobs, found = book.read(jobs=[headers[JOB]], runs=[task_id])
            job, run = jobs.get(headers[JOB]), found.get(task_id)
            if run is None and job is None:
                self._warn_of_stranger(headers)
            if run is None:
                return "done" if job is not None and _was_finished(job, headers) else "run"
            rivals = [key for key in job.active if key != task_id] if job is not None else []
            others = book.read(runs=rivals).runs.values() if rivals else ()
            plan = Plan(book.app_name, job, now)
            verdict = runs.begin(plan, run, others, worker, token, self._lease)
            book.commit(plan)
            return verdict

        try:
            return self._with_book(task_id, headers, attempt) or "run"
        except BaseException:
            self._unanswered[task_id] = token
            raise

    def end(
        self, task_id: str, headers: Headers, outcome: runs.Ending, error: object = None, retry_in: float | None = None
    ) -> None:
        """Record how a run ended. After "retry" or "lost" it goes on, under the same id."""
        back_in = _REDELIVERY + span(_seconds_until(getattr(error, "when", 0)) if retry_in is None else retry_in)

        def attempt(book: Book) -> None:
            now, jobs, found = book.read(jobs=[headers[JOB]], runs=[task_id])
            if (run := found.get(task_id)) is None:
                return
            if outcome == "lost" and run.stage == "running" and self._worker not in (None, run.worker):
                return  # A copy of the message was handed back, while the run goes on elsewhere.
            plan = Plan(book.app_name, jobs.get(run.job), now)
            reason = None if outcome == "succeeded" else _in_words(error)
            runs.end(plan, run, outcome, reason, back_in, _cause_of(error) if outcome == "failed" else "own")
            book.commit(plan)

        self._with_book(task_id, headers, attempt)

    def renew(self, messages: Iterable[tuple[str, Headers]], worker: str) -> set[str]:
        """Keep the leases of the messages that a worker runs or holds. Returns the runs that it should end."""
        self._worker = worker
        by_book: dict[Book, dict[str, str]] = {}
        for task_id, headers in messages:
            if (book := self._book_for(task_id, headers)) is not None:
                by_book.setdefault(book, {})[task_id] = headers[JOB]
        replaced: set[str] = set()
        for book, jobs_by_id in by_book.items():
            found = self._guarded(book, partial(self._renew, jobs_by_id=jobs_by_id, worker=worker))
            replaced.update(run.id for run in found or () if run.replaced and run.stage == "running")
        return replaced

    def close(self) -> None:
        for book, _ in list(self._books.values()):
            book.store.close()

    def _warn_of_stranger(self, headers: Headers) -> None:
        if self._shared.mode == "shared" and "backbeat_file" not in headers and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The job %r is not in this worker's store, %s, so its beat will not hear how its runs end. "
                "Give workers and beats the same beat_store_url.",
                headers[JOB],
                self._shared,
            )

    def _renew(self, book: Book, jobs_by_id: dict[str, str], worker: str) -> list[Run]:
        now, jobs, found = book.read(jobs=set(jobs_by_id.values()), runs=jobs_by_id)
        # A job's runs share a plan, as each may write the job.
        plans = {run.job: Plan(book.app_name, jobs.get(run.job), now) for run in found.values()}
        for run in found.values():
            runs.renew(plans[run.job], run, worker, self._lease)
        changes = [plan for plan in plans.values() if plan]
        if len(book.make(changes)) < len(changes):
            raise Conflict
        return list(found.values())

    def _with_book(self, task_id: str, headers: Headers, attempt: Callable[[Book], T]) -> T | None:
        book = self._book_for(task_id, headers)
        return None if book is None else self._guarded(book, attempt)

    def _guarded(self, book: Book, attempt: Callable[[Book], T]) -> T | None:
        try:
            return book.insist(lambda: attempt(book))
        except sqlite.DamagedFile:
            return None  # Waiting would not mend it, and beat reports it.

    def _book_for(self, task_id: str, headers: Headers) -> Book | None:
        name, path = headers.get("backbeat_app") or namespace_of(self._app), headers.get("backbeat_file")
        if not all(map(_is_key, (task_id, name, headers.get(JOB), path or "-"))):
            return None
        location = self._shared if path is None else Location(sqlite.url_of(path), "alone", own_file=True)
        # A file of beat's own may be on another machine, or be set aside and replaced.
        file = (path or self._shared_path) if location.own_file else None
        identity = sqlite.identity(file) if file and not files.is_cut_short(file) else None
        book, known = self._books.get((name, path), (None, None))
        if book is not None and known == identity:
            return book
        if file is not None:
            if identity is None or not files.holds_a_schedule(file):
                return None
            sqlite.Database.at(file).close()
        if len(self._books) >= _MOST_BOOKS:
            self.close()
            self._books.clear()
        book = Book(location.open(self._app, name, self._clock), name)
        self._books[name, path] = book, identity
        return book


def _is_key(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= 1000 and value.isprintable()


def _was_finished(job: Job, headers: Headers) -> bool:
    try:
        slot = instant_of(datetime.fromisoformat(headers[SLOT]))
    except (KeyError, TypeError, ValueError):
        return False
    return job.finished is not None and job.finished[0] <= slot <= job.finished[1]


def _cause_of(error: object) -> runs.Cause:
    parking = (exceptions.WorkerLostError, exceptions.NotRegistered, exceptions.InvalidTaskError, exceptions.Reject)
    if isinstance(error, exceptions.TaskRevokedError):
        return "stopped"
    return "parked" if isinstance(error, parking) else "own"


def _seconds_until(when: object) -> float:
    if isinstance(when, datetime):
        return max(0.0, when.timestamp() - time.time())
    return float(when) if isinstance(when, int | float) else 0.0


def _in_words(error: object) -> str | None:
    error = getattr(error, "exc", None) or error
    if isinstance(error, BaseException):
        try:
            error = f"{type(error).__name__}: {error}".removesuffix(": ")
        except Exception:
            error = type(error).__name__
    return None if error is None else runs.storable(str(error))
