"""Calling the signatures that were given to `link_error`."""

import inspect
import logging
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from backbeat.exceptions import ChordError
from backbeat.workflows.launching import Launch
from backbeat.workflows.steps import Step, arrange, as_list, first_calls

if TYPE_CHECKING:
    from backbeat.app.app import App

logger = logging.getLogger("backbeat.workflow")


def call_errbacks(app: "App", request: Any, error: BaseException, traceback: str | None) -> None:
    """One that takes `(request, exc, traceback)` is called here and now. Any other is sent, with the task's id."""
    for errback in as_list(request.errbacks):
        try:
            if _wants_the_error(app, errback):
                (call,) = arrange(errback, (request, error, traceback))
                app.tasks[call["task"]](*call["args"], **call["kwargs"])
            elif request.is_eager:
                app.signature(errback).apply((request.id,))
            else:
                launch = Launch(app, resumed=True)
                launch.add(arrange(errback, (request.id,)), as_child=False)
                app.persistently(launch.send)
        except Exception:
            logger.exception("An error callback of %s[%s] failed", request.task, request.id)


def call_errbacks_of(app: "App", step: Step, error: BaseException, eager: bool = False) -> None:
    """For a step that will never be sent, and so has no request of its own."""
    called: list[Any] = []
    for call in first_calls(step):
        options = call["options"]
        if outer := options.get("chord"):  # That body fails next, and Celery's client gives both the same callbacks.
            called += [e for each in first_calls(arrange(outer)[0]) for e in as_list(each["options"].get("link_error"))]
        errbacks = [each for each in as_list(options.get("link_error")) if each not in called]
        called += errbacks
        facts = {"id": options.get("task_id"), "errbacks": errbacks, "is_eager": eager, "retries": 0}
        request = SimpleNamespace(task=call["task"], args=call["args"], kwargs=call["kwargs"], **facts)
        call_errbacks(app, request, error, None)


def chord_error(member_id: str, cause: BaseException) -> ChordError:
    error = ChordError(f"The chord's member {member_id} raised {cause!r}")
    error.__cause__ = cause
    return error


def _wants_the_error(app: "App", errback: Mapping[str, Any]) -> bool:
    task = app.tasks.get(errback["task"])
    if task is None or errback.get("subtask_type") or errback.get("immutable"):
        return False

    def takes(count: int) -> bool:
        try:
            inspect.signature(task.run).bind(*range(count), *errback.get("args") or (), **errback.get("kwargs") or {})
        except TypeError:
            return False
        return True

    # Where both would do, Celery sends a bound task and calls an unbound one.
    return takes(3) and not (inspect.ismethod(task.run) and takes(1))
