"""A task's result, as its caller sees it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from backbeat import states
from backbeat.context import current_request
from backbeat.durations import Duration, to_seconds
from backbeat.exceptions import StorageError
from backbeat.imports import resolve
from backbeat.protocol.messages import instant
from backbeat.results.base import Backend, Meta, not_ready

if TYPE_CHECKING:
    from backbeat.app.app import App

__all__ = ["AsyncResult", "EagerResult", "allow_join_result"]

logger = logging.getLogger("backbeat.result")
R = TypeVar("R")

_SLOWEST_POLL = 0.05
_joining_allowed: ContextVar[bool] = ContextVar("backbeat.joining_allowed", default=False)


@contextmanager
def allow_join_result() -> Iterator[None]:
    """Let a task wait for another's result inside this block."""
    token = _joining_allowed.set(True)
    try:
        yield
    finally:
        _joining_allowed.reset(token)


class AsyncResult(Generic[R]):
    """The state of the task with this id. An id that no task has is `PENDING`, like one that waits."""

    _final: Meta | None = None
    _promises: tuple[tuple[Any, Any], ...] = ()
    #: Whether the task was sent with `ignore_result`.
    ignored = False

    def __init__(
        self,
        id: str,
        backend: Backend | None = None,
        app: "App | None" = None,
        parent: "AsyncResult[Any] | None" = None,
    ) -> None:
        if id is None:
            raise ValueError("AsyncResult needs a task's id, not None.")
        self.id = str(id)
        self.app: App = app or resolve("backbeat.app.current:get_current_app", "the app")()
        self.parent = parent
        self._backend = backend

    @property
    def backend(self) -> Backend:
        return self._backend or self.app.backend

    def get(
        self,
        timeout: Duration | None = None,
        propagate: bool = True,
        interval: float | None = None,
        *,
        on_message: Callable[[Meta], object] | None = None,
        disable_sync_subtasks: bool = True,
    ) -> R:
        """Wait for the task, and return its value or raise its exception.

        Raises TimeoutError after `timeout`. `interval` is an upper bound that every backend beats.
        """
        if self._final is None and not self.ignored:
            if disable_sync_subtasks:
                _refuse_to_wait_in_a_task()
            self._note(self.backend.wait_for(self.id, None if timeout is None else to_seconds(timeout), on_message))
        return self._value(propagate)

    wait = get

    async def aget(self, timeout: Duration | None = None, propagate: bool = True) -> R:
        """`get` for async code. It holds no thread while it waits."""
        import asyncio

        seconds = float("inf") if timeout is None else to_seconds(timeout)
        deadline, pause = time.monotonic() + seconds, 0.001
        while not self.ignored and (state := await asyncio.to_thread(lambda: self.state)) not in states.READY_STATES:
            if (left := deadline - time.monotonic()) <= 0:
                raise not_ready(self.id, state, seconds)
            await asyncio.sleep(min(pause, left))
            pause = min(pause * 1.5, _SLOWEST_POLL)
        return self._value(propagate)

    def _value(self, propagate: bool) -> Any:
        if self._final is None:
            return None
        if propagate and self._final["status"] in states.PROPAGATE_STATES:
            raise self._final["result"]
        return self._final["result"]

    def then(self, callback: Callable[..., Any], on_error: Callable[..., Any] | None = None) -> Any:
        """Call `callback(result)` once the task is over; or, if it failed, `on_error(exception)` where given.

        Returns a vine promise. The call comes from whichever thread first sees the outcome.
        """
        from vine import ensure_promise

        promise = ensure_promise(callback)
        with _promises_lock:
            self._promises += ((promise, on_error),)
        if self.ready():
            self._keep_promises()
        else:
            _watch(self)
        return promise

    def _keep_promises(self) -> None:
        with _promises_lock:
            promises, self._promises = self._promises, ()
        for promise, on_error in promises:
            try:
                if on_error and self.state in states.PROPAGATE_STATES:
                    on_error(self.result)
                else:
                    promise(self)
            except Exception:
                logger.exception("A callback of the result %s raised", self.id)

    def _note(self, meta: Meta) -> Meta:
        if meta["status"] in states.READY_STATES:
            self._final = meta
            if self._promises:
                self._keep_promises()
        return meta

    @property
    def _meta(self) -> Meta:
        return self._final or self._note(self.backend.get_task_meta(self.id))

    @property
    def state(self) -> str:
        return str(self._meta["status"])

    @property
    def result(self) -> Any:
        """The return value, the exception, or the `meta` of a custom state."""
        return self._meta["result"]

    status = state
    info = result

    @property
    def task_id(self) -> str:
        return self.id

    @property
    def traceback(self) -> str | None:
        return self._meta.get("traceback")

    @property
    def date_done(self) -> datetime | None:
        done = self._meta.get("date_done")
        return instant(done) if isinstance(done, str) else done

    # These six are stored only with `result_extended`.
    name = property(lambda self: self._meta.get("name"))
    args = property(lambda self: self._meta.get("args"))
    kwargs = property(lambda self: self._meta.get("kwargs"))
    worker = property(lambda self: self._meta.get("worker"))
    retries = property(lambda self: self._meta.get("retries"))
    queue = property(lambda self: self._meta.get("queue"))

    def ready(self) -> bool:
        return self.state in states.READY_STATES

    def successful(self) -> bool:
        return self.state == states.SUCCESS

    def failed(self) -> bool:
        return self.state == states.FAILURE

    def forget(self) -> None:
        """Delete the stored result."""
        self._final = None
        self.backend.forget(self.id)

    def as_tuple(self) -> tuple[Any, Any]:
        return (self.id, self.parent and self.parent.as_tuple()), None

    def __eq__(self, other: object) -> bool:
        return self.id == (other.id if isinstance(other, AsyncResult) else other)

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncResult, (self.id, None, None, self.parent)

    def __str__(self) -> str:
        return self.id

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.id}>"


class EagerResult(AsyncResult[R]):
    """The result of a task that ran in its caller."""

    def __init__(
        self, id: str, ret_value: Any, state: str, traceback: str | None = None, app: "App | None" = None
    ) -> None:
        super().__init__(id, app=app)
        self._final = {"status": state, "result": ret_value, "traceback": traceback, "task_id": id}

    def ready(self) -> bool:
        return True

    def forget(self) -> None:
        pass


def _refuse_to_wait_in_a_task() -> None:
    request = current_request.get()
    if request is not None and not request.is_eager and not _joining_allowed.get():
        raise RuntimeError(
            "A task that waits for another can leave every slot of the pool waiting. "
            "Use a chain or a chord, or pass disable_sync_subtasks=False."
        )


_promises_lock = threading.Lock()
_watched: dict[int, AsyncResult[Any]] = {}
_watcher: threading.Thread | None = None


def _watch(result: AsyncResult[Any]) -> None:
    """One thread polls for all the results that have callbacks, and ends when none is left."""
    global _watcher
    with _promises_lock:
        _watched[id(result)] = result
        if _watcher is None or not _watcher.is_alive():
            _watcher = threading.Thread(target=_poll_watched, name="backbeat-results", daemon=True)
            _watcher.start()


def _poll_watched() -> None:
    global _watcher
    while True:
        time.sleep(_SLOWEST_POLL)
        with _promises_lock:
            if not _watched:
                _watcher = None
                return
            results = list(_watched.items())
        for key, result in results:
            try:
                if result.ready():
                    del _watched[key]
            except StorageError:
                break
            except Exception:
                logger.exception("The result %s cannot be read, so its callbacks will not run", result.id)
                del _watched[key]
