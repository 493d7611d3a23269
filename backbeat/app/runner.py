"""What a pool is handed: it turns an order into a run, and the run into a report."""

import inspect
import logging
import os
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any

from kombu.exceptions import ContentDisallowed, DecodeError

from backbeat import signals, states, tracing
from backbeat.app.following import pass_on_failure
from backbeat.app.request import Request
from backbeat.app.run import ExceptionInfo, Run
from backbeat.context import current_request
from backbeat.exceptions import InvalidTaskError, TaskRevokedError
from backbeat.protocol import bodies, runs
from backbeat.protocol.failures import brief
from backbeat.protocol.messages import JOB, Message, instant
from backbeat.protocol.runs import Order, Report

if TYPE_CHECKING:
    from backbeat.app.app import App
    from backbeat.beat.runs import Ending


logger = logging.getLogger("backbeat.run")

_BAD_MESSAGE = (ContentDisallowed, DecodeError, InvalidTaskError)
_ENDINGS: "dict[str, Ending]" = {
    states.SUCCESS: "succeeded",
    states.IGNORED: "succeeded",
    states.RETRY: "retry",
    runs.REQUEUE: "lost",
}


class Runner:
    """When a method returns, all that the task's acknowledgement depends on is safely stored or sent."""

    def __init__(self, app: "App", hostname: str) -> None:
        self.app = app
        self.hostname = hostname
        self._accepted = bodies.content_types(app.conf.accept_content)
        self._largest = app.conf.task_max_message_size

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.app, self.hostname)

    def enter_process(self) -> None:
        self.app.set_current()
        signals.worker_process_init.send(None)

    def leave_process(self) -> None:
        signals.worker_process_shutdown.send(None, pid=os.getpid(), exitcode=0)
        tracing.flush()

    def is_async(self, name: str) -> bool:
        return inspect.iscoroutinefunction(self.app.tasks[name].run)

    def run(self, order: Order, guard: AbstractContextManager[Any]) -> Report:
        request = self._request(order)
        token = current_request.set(request)
        try:
            run = self._admit(request, order)
            if type(run) is not Run:
                return run  # type: ignore[return-value]
            with tracing.around(run):
                run.execute(guard)
            return self._report(run, describe=order[-1])
        finally:
            current_request.reset(token)

    async def arun(self, order: Order, guarded: Callable[[Coroutine[Any, Any, Any]], Awaitable[Any]]) -> Report:
        """The same for an `async def` task. All but the task's own code runs on threads, because it may block."""
        from asyncio import to_thread

        request = self._request(order)
        current_request.set(request)
        run = await to_thread(self._admit, request, order)
        if not isinstance(run, Run):
            return run
        with tracing.around(run):
            try:
                await to_thread(run.begin)
                value = await guarded(run.task(*request.args, **request.kwargs))
            except runs.Abandon:
                raise
            except BaseException as error:
                await to_thread(run.end_with_error, error)
            else:
                await to_thread(run.end_with_value, value)
        return await to_thread(self._report, run, describe=order[-1])

    def record(self, order: Order, error: Exception, signum: int | None = None) -> None:
        """Record an outcome for a task that never ran, or whose process could record nothing."""
        request = self._request(order)
        with suppress(*_BAD_MESSAGE):
            self._decode(request, order)
        token = current_request.set(request)
        try:
            self._record(request, error, signum)
        finally:
            current_request.reset(token)

    def note_interrupted(self, order: Order) -> None:
        """This run has ended without an outcome, and its message will be delivered again."""
        self._tell_beat(self._request(order), "lost", None)

    def arguments_of(self, message: Message) -> tuple[Any, dict[str, Any]]:
        """Empty if the message cannot be decoded."""
        try:
            return bodies.decode_call(message, self._accepted, self._largest)[:2]
        except _BAD_MESSAGE:
            return (), {}

    def _request(self, order: Order) -> Request:
        (headers, _, _, _, properties), queue, deaths, hard, soft, _ = order
        request = Request(headers, properties)
        request.hostname, request.queue, request.deaths, request.timelimit = self.hostname, queue, deaths, (hard, soft)
        return request

    def _decode(self, request: Request, order: Order) -> None:
        call = bodies.decode_call(Message(*order[0]), self._accepted, self._largest)
        request.args, request.kwargs, request.workflow = call

    def _admit(self, request: Request, order: Order) -> Run | Report:
        """A run that is ready to begin, or the report of why there is none."""
        headers = request.all_headers
        try:
            self._decode(request, order)
        except _BAD_MESSAGE as error:
            self._record(request, error)
            return runs.PARK, 0.0, str(error), ""
        if headers.get("expires") and instant(headers["expires"]).timestamp() <= time.time():
            self._record(request, TaskRevokedError("expired"))
            return states.REVOKED, 0.0, "expired", ""
        if JOB in headers:
            verdict = self.app.persistently(lambda: self.app.run_ledger.begin(request.id, headers, self.hostname))
            if verdict != "run":
                logger.info("not run: its slot %s", "has run already" if verdict == "done" else "is running elsewhere")
                return states.IGNORED if verdict == "done" else runs.LATER, 0.0, "", ""
        return Run(self.app.tasks[headers["task"]], request)

    def _report(self, run: Run, describe: bool) -> Report:
        verdict, text = run.state, ""
        if verdict == states.REJECTED:
            verdict = runs.REQUEUE if run.value.requeue else runs.PARK
            text = f"the task rejected it: {run.value.reason}"
        elif verdict == states.REVOKED:
            text = str(run.value)
        elif describe:
            text = brief(run.einfo.exception if run.einfo else run.value)
        if JOB in run.request.all_headers:
            outcome = _ENDINGS.get(verdict, "failed")
            self._tell_beat(run.request, outcome, None if outcome == "succeeded" else run.value)
        return verdict, time.monotonic() - run.began, text, run.einfo.traceback if describe and run.einfo else ""

    def _record(self, request: Request, error: Exception, signum: int | None = None) -> None:
        app = self.app
        task = app.tasks.get(request.task) if isinstance(request.task, str) else None
        if task is None:
            if not request.ignore_result:
                trace = ExceptionInfo(error).traceback
                app.persistently(lambda: app.backend.store_result(request.id, error, states.FAILURE, trace, request))
            pass_on_failure(app, request, error)
        elif isinstance(error, TaskRevokedError):
            Run(task, request).revoke(error, signum is not None, signum)
        else:
            Run(task, request).end_with_error(runs.Abort(error))
        self._tell_beat(request, "failed", error)

    def _tell_beat(self, request: Request, outcome: "Ending", error: BaseException | None) -> None:
        if JOB in request.all_headers:
            self.app.persistently(lambda: self.app.run_ledger.end(request.id, request.all_headers, outcome, error))
