"""Carrying a workflow on from a run that has ended. All of it happens before the run is acknowledged."""

import logging
import time
from typing import TYPE_CHECKING, Any, NoReturn

from backbeat import states
from backbeat.app.request import Request
from backbeat.backends.chords import Count
from backbeat.exceptions import Ignore, TaskRevokedError
from backbeat.result import GroupResult
from backbeat.workflows.errbacks import call_errbacks, call_errbacks_of, chord_error
from backbeat.workflows.launching import Launch
from backbeat.workflows.steps import COLLECT, Step, arrange, as_chain, as_list, end_of, parts_of, with_one_result

if TYPE_CHECKING:
    from backbeat.app.app import App

logger = logging.getLogger("backbeat.workflow")

_CLAIM_POLL = 0.05


class Sequel:
    """What follows a success. Making it does no I/O, so that its mistakes can still fail the task."""

    def __init__(self, app: "App", request: Request, value: Any) -> None:
        self._app, self._request, self._value = app, request, value
        self._launch = Launch(app, resumed=True)
        if request.is_eager:
            return
        for callback in as_list(request.callbacks):
            self._launch.add(arrange(callback, (value,)), request.reply_to)
        if request.chain:
            self._launch.add(_rest_of_chain(request, value), request.reply_to)
        if request.chord:
            app.backend.require_chords()
            self._entry = app.backend.chord_entry(request.id, states.SUCCESS, value)

    def send(self) -> None:
        app, request = self._app, self._request
        if request.is_eager:
            for callback in as_list(request.callbacks):
                app.signature(callback).apply((self._value,))
            return
        try:
            app.persistently(self._launch.send)
        except Exception as error:  # The broker refused for good. This task's success stands.
            logger.error("What follows %s[%s] cannot be sent: %s", request.task, request.id, error)
            if request.chain:
                _give_up(app, _rest_of_chain(request), error, request)
        if request.chord:
            _count(app, _membership(request), self._entry, request)


def pass_on_failure(app: "App", request: Request, error: BaseException, traceback: str | None = None) -> None:
    """Call the error callbacks, and fail whatever was waiting for this task, so that no caller waits for ever."""
    call_errbacks(app, request, error, traceback)
    try:
        if request.chain:
            _fail_steps(app, _rest_of_chain(request), error, traceback, request)
        if request.chord:
            _count_failure(app, _membership(request), error, request)
    except Exception:
        logger.exception("The failure of %s[%s] cannot be passed on to its workflow", request.task, request.id)


def replace(app: "App", request: Request, signature: Any) -> NoReturn:
    """Send `signature` in this task's place: under its id, with its callbacks, its chain and its chord."""
    steps = with_one_result(arrange(signature))
    _keep_on_known_queue(steps, request)
    inherited = {"link": request.callbacks, "link_error": request.errbacks, "chain": request.chain}
    options = _membership(request) | inherited | {"replaced_task_nesting": request.replaced_task_nesting + 1}
    end_of(steps)["options"]["reply_to"] = request.reply_to
    launch = Launch(app, resumed=True)
    launch.add(arrange(as_chain(steps), options=options), request.reply_to, as_child=False)
    app.persistently(launch.send)
    raise Ignore("replaced")


def _membership(request: Request) -> dict[str, Any]:
    place = {"group_id": request.group, "group_index": request.group_index}
    return {"task_id": request.id, "chord": request.chord, **place}


def _rest_of_chain(request: Request, *args: Any) -> list[Step]:
    return arrange(as_chain(request.chain[::-1]), args)


def _keep_on_known_queue(steps: list[Step], request: Request) -> None:
    """No worker may be consuming the default queue, and users do not think of routing a built-in task."""
    call = end_of(steps[:1])
    if call["task"] == COLLECT and not call["options"].keys() & {"queue", "exchange", "routing_key"}:
        call["options"] |= {"exchange": "", "routing_key": request.queue}


def _fail_steps(app: "App", steps: list[Step], error: BaseException, traceback: str | None, cause: Request) -> None:
    state = _state_of(error)
    for call in (part for part in parts_of(steps) if part["subtask_type"] is None):
        options = call["options"]
        if task_id := options.get("task_id"):
            headers = {"id": task_id, "task": call["task"], "group": options.get("group_id"), "parent_id": cause.id}
            unsent = Request(headers, {"reply_to": options.get("reply_to")}, call["args"], call["kwargs"])
            app.persistently(lambda: app.backend.store_result(unsent.id, error, state, traceback, unsent))  # noqa: B023
            if options.get("chord"):
                _count_failure(app, options, error, cause)


def _count_failure(app: "App", member: dict[str, Any], error: BaseException, cause: Request) -> None:
    _count(app, member, app.backend.chord_entry(member["task_id"], _state_of(error), error), cause)


def _count(app: "App", member: dict[str, Any], entry: bytes, cause: Request) -> None:
    """Count one member of a chord. Whoever finds the count complete, and gets the claim, sends the body.

    The chord is closed only after that. If the process dies in between, its task is delivered
    again, waits here for the claim to run out, and sends the same body under the same id.
    """
    backend, group_id = app.backend, member["group_id"]

    def count() -> Count | list[bytes]:
        return backend.count_member(group_id, member["task_id"], member.get("group_index"), entry)

    while (entries := app.persistently(count)) is Count.CLAIMED:
        time.sleep(_CLAIM_POLL)
    if isinstance(entries, list):
        _send_body(app, group_id, member["chord"], entries, cause)
        app.persistently(lambda: backend.close_chord(group_id))


def _send_body(app: "App", group_id: str, body: Any, entries: list[bytes], cause: Request) -> None:
    launch = Launch(app, resumed=True)
    try:
        steps = arrange(body, (_results(app, group_id, entries),))
        _keep_on_known_queue(steps, cause)
        launch.add(steps, cause.reply_to, as_child=False)
        app.persistently(launch.send)
    except Exception as error:
        logger.error("The body of the chord %s will not run: %s", group_id, error)
        _give_up(app, arrange(body), error, cause)


def _give_up(app: "App", steps: list[Step], error: Exception, cause: Request) -> None:
    _fail_steps(app, steps, error, None, cause)
    call_errbacks_of(app, steps[0], error)


def _results(app: "App", group_id: str, entries: list[bytes]) -> list[Any]:
    outcomes = [app.backend.read_chord_entry(entry) for entry in entries]
    for member_id, state, value in outcomes:
        if state in states.PROPAGATE_STATES:
            raise chord_error(member_id, value)
    # Celery's client saves the header when it has groups in it, and expects results in that shape.
    header = app.persistently(lambda: GroupResult.restore(group_id, app=app))
    if header is None:
        return [value for _, _, value in outcomes]
    return header.shaped({member_id: value for member_id, _, value in outcomes})


def _state_of(error: BaseException) -> str:
    return states.REVOKED if isinstance(error, TaskRevokedError) else states.FAILURE
