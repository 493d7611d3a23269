"""Sending a task again: on its own request, or because it raised something in `autoretry_for`."""

import random
import sys
import traceback
from typing import TYPE_CHECKING, Any

from backbeat import states
from backbeat.app.composing import compose
from backbeat.app.request import Request
from backbeat.durations import to_seconds
from backbeat.exceptions import MaxRetriesExceededError, Retry, TaskPredicate

if TYPE_CHECKING:
    from backbeat.app.task import Task

_KEPT_AS_THEY_ARE = (
    "chain", "chord", "shadow", "expires", "reply_to", "ignore_result", "replaced_task_nesting", "stamped_headers",
    "stamps",
)  # fmt: skip


def send_again(
    task: "Task[..., Any]", args: Any, kwargs: Any, exc: BaseException | None, most: int | None, options: dict[str, Any]
) -> Retry:
    """Make the retry safe in the broker, and return the Retry that ends this run. After the last, raise."""
    request = task.request
    if request.called_directly:
        raise exc or sys.exception() or Retry(f"{task.name} was called directly, so it cannot be retried")
    args, kwargs = request.args if args is None else args, request.kwargs if kwargs is None else kwargs
    most = task.max_retries if most is None else most
    if most is not None and request.retries >= most:
        message = f"{request.task}[{request.id}] has been retried {most} times, which is its max_retries"
        raise exc or MaxRetriesExceededError(message, task_args=args, task_kwargs=kwargs)
    options = {name: value for name, value in options.items() if value is not None}
    if "eta" not in options:
        options["countdown"] = to_seconds(options.get("countdown", task.default_retry_delay))
    retry = Retry(exc=exc, when=options.get("eta") or options["countdown"])
    if request.is_eager:
        retry.call = (args, kwargs)
        return retry
    app = task.app
    outgoing = compose(app, task.name, args, kwargs, same_options(request, options) | {"retries": request.retries + 1})
    # The state goes first: written after the send, it could overwrite the next run's result.
    if not request.ignore_result or task.store_errors_even_if_ignored:
        trace = None if exc is None else "".join(traceback.format_exception(exc))
        app.persistently(lambda: app.backend.store_result(request.id, exc or retry, states.RETRY, trace, request))
    app.persistently(lambda: app.publish([outgoing]))
    retry.was_sent = True
    return retry


def same_options(request: Request, changes: dict[str, Any]) -> dict[str, Any]:
    """The options that send a message just like this request's, but for `changes`."""
    hard, soft = request.all_headers.get("timelimit") or (None, None)
    options = {
        "task_id": request.id,
        "root_id": request.root_id,
        "group_id": request.group,
        "group_index": request.group_index,
        "link": request.callbacks,
        "link_error": request.errbacks,
        "time_limit": hard,
        "soft_time_limit": soft,
        "priority": request.properties.get("priority"),
        **{name: getattr(request, name) for name in _KEPT_AS_THEY_ARE},
    }
    if request.task_object:
        options |= {"serializer": request.task_object.serializer, "compression": request.task_object.compression}
    if not changes.keys() & {"queue", "exchange", "routing_key"}:
        options |= {"exchange": "", "routing_key": request.queue}
    options |= changes | {"headers": request.headers | changes.get("headers", {})}
    return {name: value for name, value in options.items() if value is not None}


def after_automatic_retry(task: "Task[..., Any]", error: BaseException) -> BaseException:
    """What a run ends with, given that it raised `error`: a Retry if `autoretry_for` covers it and tries remain."""
    excluded: tuple[type[BaseException], ...] = (TaskPredicate, *_as_tuple(task.dont_autoretry_for))
    if not isinstance(error, _as_tuple(task.autoretry_for)) or isinstance(error, excluded):
        return error
    options = dict(task.retry_kwargs)
    if task.retry_backoff:
        longest = min(task.retry_backoff * 2.0 ** min(task.request.retries, 64), task.retry_backoff_max)
        options["countdown"] = random.uniform(0, longest) if task.retry_jitter else longest
    try:
        return task.retry(exc=error, throw=False, **options)
    except Exception as final:
        return final


def _as_tuple(kinds: Any) -> tuple[type[BaseException], ...]:
    return (kinds,) if isinstance(kinds, type) else tuple(kinds)
