"""One run of one task: the call, its stored state, and its hooks and signals, in that order."""

import logging
import os
import time
import traceback
from contextlib import AbstractContextManager, nullcontext
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from kombu.exceptions import EncodeError

from backbeat import signals, states
from backbeat.app.following import Sequel, pass_on_failure
from backbeat.app.request import Request
from backbeat.app.retrying import after_automatic_retry
from backbeat.exceptions import Ignore, Reject, Retry, TaskRevokedError
from backbeat.protocol.failures import brief
from backbeat.protocol.runs import Abandon, Abort

if TYPE_CHECKING:
    from backbeat.app.task import Task

logger = logging.getLogger("backbeat.run")

UNGUARDED = nullcontext()


class ExceptionInfo:
    """The `einfo` that hooks and signals are given."""

    def __init__(self, error: BaseException) -> None:
        self.exception = error
        self.type = type(error)
        self.tb = error.__traceback__
        self.exc_info = (self.type, error, self.tb)
        self.traceback = "".join(traceback.format_exception(error))

    def __str__(self) -> str:
        return self.traceback


class Run:
    """Its methods expect `current_request` to be the request. Storing waits for a backend that is away."""

    __slots__ = ("began", "einfo", "request", "seconds", "state", "task", "value")

    def __init__(self, task: "Task[..., Any]", request: Request) -> None:
        self.task = request.task_object = task
        self.request = request
        self.state = states.STARTED
        #: What the task returned or raised.
        self.value: Any = None
        self.einfo: ExceptionInfo | None = None
        self.seconds = 0.0
        self.began = time.monotonic()

    def execute(self, guard: AbstractContextManager[Any] = UNGUARDED) -> None:
        """`guard` is entered while the task's own code runs, which is the only time a pool may interrupt."""
        try:
            self.begin()
            with guard:
                value = self.task(*self.request.args, **self.request.kwargs)
                if type(value) is CoroutineType:
                    from backbeat.awaiting import run_to_end

                    value = run_to_end(value)
        except BaseException as error:
            if isinstance(error, Abandon) or (self.request.is_eager and not isinstance(error, Exception)):
                raise
            self.end_with_error(error)
        else:
            self.end_with_value(value)

    def begin(self) -> None:
        task, request = self.task, self.request
        if signals.task_prerun.receivers:
            signals.task_prerun.send(task, task_id=request.id, task=task, args=request.args, kwargs=request.kwargs)
        if task.track_started and self._keeps_results():
            self._store({"pid": os.getpid(), "hostname": request.hostname}, states.STARTED)
        task.before_start(request.all_headers["id"], request.args, request.kwargs)

    def end_with_value(self, value: Any) -> None:
        if type(value) is Retry:  # From `return self.retry(throw=False)`.
            return self.end_with_error(value)
        task, request = self.task, self.request
        self.seconds = time.monotonic() - self.began
        try:
            sequel = Sequel(task.app, request, value) if any(request.workflow.values()) else None
        except Exception as error:
            error.add_note(f"{task.name} returned, but what follows it in its workflow cannot be sent.")
            return self._fail(error)
        if self._keeps_results():
            try:
                self._store(value, states.SUCCESS)
            except EncodeError as error:
                return self._fail(EncodeError(f"The result of {task.name} cannot be serialised: {error}."))
        if sequel:
            sequel.send()
        self.state, self.value = states.SUCCESS, value
        task_id = request.all_headers["id"]
        self._call_hook(task.on_success, value, task_id, request.args, request.kwargs)
        if signals.task_success.receivers:
            signals.task_success.send(task, result=value)
        if logger.isEnabledFor(logging.INFO):
            logger.info("succeeded in %.3fs: %s", self.seconds, brief(value))
        self._call_hook(task.after_return, states.SUCCESS, value, task_id, request.args, request.kwargs, None)
        return self._finish()

    def end_with_error(self, error: BaseException) -> None:
        self.seconds = time.monotonic() - self.began
        if isinstance(error, Abort):
            error = error.args[0].with_traceback(error.__traceback__)
            if isinstance(error, TaskRevokedError):
                return self.revoke(error, terminated=True)
        elif self.task.autoretry_for:
            error = after_automatic_retry(self.task, error)
        self.value = error
        if isinstance(error, Retry):
            self._note_retry(error)
        elif isinstance(error, Ignore):
            self.state = states.IGNORED
            logger.info("ignored")
        elif isinstance(error, Reject):
            self.state = states.REJECTED
            logger.warning("rejected, and %s: %s", "requeued" if error.requeue else "parked", error.reason)
        else:
            return self._fail(error)
        return self._finish()

    def revoke(self, error: TaskRevokedError, terminated: bool = False, signum: int | None = None) -> None:
        self.state, self.value = states.REVOKED, error
        if self._keeps_errors():
            self._store(error, states.REVOKED)
        pass_on_failure(self.task.app, self.request, error)
        logger.info("revoked: %s", error)
        expired = error.args == ("expired",)
        signals.task_revoked.send(
            self.task, request=self.request, terminated=terminated, signum=signum, expired=expired
        )

    def _fail(self, error: BaseException) -> None:
        task, request = self.task, self.request
        self.state, self.value, self.einfo = states.FAILURE, error, (einfo := ExceptionInfo(error))
        if self._keeps_errors():
            self._store(error, states.FAILURE, einfo.traceback)
        pass_on_failure(task.app, request, error, einfo.traceback)
        self._call_hook(task.on_failure, error, request.id, request.args, request.kwargs, einfo)
        call = {"args": request.args, "kwargs": request.kwargs}
        signals.task_failure.send(task, task_id=request.id, exception=error, traceback=einfo.tb, einfo=einfo, **call)
        if isinstance(error, task.throws):
            logger.info("raised, as expected: %s", brief(error))
        else:
            logger.error("raised %s", brief(error), exc_info=error if einfo.tb else None)
        self._call_hook(task.after_return, states.FAILURE, error, request.id, request.args, request.kwargs, einfo)
        self._finish()

    def _note_retry(self, retry: Retry) -> None:
        task, request = self.task, self.request
        self.state, self.einfo = states.RETRY, (einfo := ExceptionInfo(retry.exc or retry))
        if not retry.was_sent and not request.is_eager:
            logger.warning("raised Retry by hand, which sends nothing. To run again, raise self.retry().")
            if self._keeps_errors():
                self._store(retry.exc or retry, states.RETRY, einfo.traceback)
        self._call_hook(task.on_retry, retry.exc or retry, request.id, request.args, request.kwargs, einfo)
        signals.task_retry.send(task, request=request, reason=retry, einfo=einfo)
        logger.info("%s", retry)

    def _finish(self) -> None:
        if signals.task_postrun.receivers:
            task, request = self.task, self.request
            call = {"args": request.args, "kwargs": request.kwargs}
            signals.task_postrun.send(task, task_id=request.id, task=task, retval=self.value, state=self.state, **call)

    def _keeps_results(self) -> bool:
        task, request = self.task, self.request
        if request.is_eager and not task.store_eager_result:
            return False
        return not request.ignore_result and task.app.backend.enabled

    def _keeps_errors(self) -> bool:
        return self._keeps_results() or (self.task.store_errors_even_if_ignored and not self.request.is_eager)

    def _store(self, value: Any, state: str, trace: str | None = None) -> None:
        app, request = self.task.app, self.request
        app.persistently(lambda: app.backend.store_result(request.all_headers["id"], value, state, trace, request))

    def _call_hook(self, hook: Any, *args: Any) -> None:
        try:
            hook(*args)
        except (Exception, SystemExit) as error:
            logger.exception("its %s raised; the task's outcome stands", hook.__name__)
            einfo = ExceptionInfo(error)
            call = {"task_id": self.request.id, "args": self.request.args, "kwargs": self.request.kwargs}
            signals.task_internal_error.send(
                self.task, request=self.request, exception=error, traceback=einfo.tb, einfo=einfo, **call
            )
