"""Running a task in its caller, as `apply` and `task_always_eager` do."""

from typing import TYPE_CHECKING, Any

from backbeat import states
from backbeat.app.composing import encode_arguments
from backbeat.app.request import Request
from backbeat.app.run import Run
from backbeat.context import current_request
from backbeat.protocol import bodies
from backbeat.protocol.bodies import checked_arguments
from backbeat.protocol.messages import new_id
from backbeat.result import EagerResult

if TYPE_CHECKING:
    from backbeat.app.task import Task


def run_as_if_sent(task: "Task[..., Any]", args: Any, kwargs: Any, options: dict[str, Any]) -> EagerResult[Any]:
    """For `task_always_eager`. The arguments go through the serialiser, so that a test meets what a worker would."""
    call = checked_arguments(args, kwargs)
    content_type, encoding, data = encode_arguments(task.name, call, task.serializer_for(options))
    args, kwargs = bodies.decode(data, content_type, encoding, [content_type])
    return run_eagerly(task, args, kwargs, options, None)


def run_eagerly(
    task: "Task[..., Any]", args: Any, kwargs: Any, options: dict[str, Any], throw: bool | None
) -> EagerResult[Any]:
    task.app.refuse_unknown(options)
    task.app.finalize()
    task_id, retries = str(options.get("task_id") or new_id()), options.get("retries") or 0
    call: Any = checked_arguments(args, kwargs)
    parent = current_request.get()
    lineage = {"root_id": parent.root_id if parent else task_id, "parent_id": parent and parent.id}
    links = {"callbacks": options.get("link"), "errbacks": options.get("link_error")}
    while call:
        headers = {**(options.get("headers") or {}), **lineage, "id": task_id, "task": task.name, "retries": retries}
        request = Request(headers, {"priority": options.get("priority")}, call[0], call[1], links)
        request.is_eager = True
        run = Run(task, request)
        token = current_request.set(request)
        try:
            run.execute()
        finally:
            current_request.reset(token)
        call, retries = run.state == states.RETRY and run.value.call, retries + 1
    if run.state == states.FAILURE and (task.app.conf.task_eager_propagates if throw is None else throw):
        raise run.value
    return EagerResult(task_id, run.value, run.state, run.einfo.traceback if run.einfo else None, task.app)
