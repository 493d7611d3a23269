"""From a workflow's steps to the messages that begin it, and the results that stand for it."""

import logging
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from backbeat.protocol.messages import Outgoing
from backbeat.result import AsyncResult, GroupResult
from backbeat.result.caller import note_child
from backbeat.workflows.steps import Step, body_of, end_of, feed, give_ids, header_of, members_of, parts_of

if TYPE_CHECKING:
    from backbeat.app.app import App

logger = logging.getLogger("backbeat.workflow")


class Launch:
    """Messages that go out together. Adding does no I/O, so a mistake in any part sends nothing.

    `resumed` is for a worker that carries a workflow on. It may be doing so for the second
    time, so it leaves a finished chord finished; and arguments that do not fit a task must
    fail that task, not the one before it.
    """

    def __init__(self, app: "App", resumed: bool = False) -> None:
        self._app = app
        self._tasks = app.tasks
        self._resumed = resumed
        self._batch: list[Outgoing] = []
        self._chord_sizes: dict[str, int] = {}
        self._own_sends: list[Callable[[], object]] = []

    def add(self, steps: list[Step], reply_to: str | None = None, as_child: bool = True) -> Any:
        """Return the result of the last step."""
        result = result_of(self._app, give_ids(steps, reply_to or self._app.reply_to))
        if not self._resumed:
            self._survey(steps)
        self._begin(steps)
        if as_child:
            note_child(result_of(self._app, steps[:1]) if steps[1:] else result)
        return result

    def send(self, **how: Any) -> None:
        """Safe to repeat, at the price of sending some messages twice."""
        for group_id, size in self._chord_sizes.items():
            self._app.backend.open_chord(group_id, size, afresh=not self._resumed)
        if self._batch:
            self._app.publish(self._batch, **how)
        self._batch = []
        while self._own_sends:
            self._own_sends[0]()
            del self._own_sends[0]

    def _survey(self, steps: list[Step]) -> None:
        """Find now what would otherwise go wrong in a worker, and open the chords that come later too."""
        for part in parts_of(steps):
            if part["subtask_type"] is None:
                if not part["options"].keys() <= self._app.OPTIONS:
                    self._app.refuse_unknown(sending_options(part["options"]))
            elif ids := [end_of(member)["options"]["task_id"] for member in members_of(header_of(part))]:
                if len(set(ids)) < len(ids):
                    raise ValueError("Two members of this chord have one task_id. Give each its own, or none.")
                self._app.backend.require_chords()
                self._chord_sizes[part["options"]["task_id"]] = len(ids)

    def _begin(self, steps: list[Step]) -> None:
        first, rest = steps[0], steps[:0:-1]
        if first["subtask_type"] == "group":
            for member in members_of(first):
                self._begin(member)
        elif first["subtask_type"] == "chord":
            self._begin_chord(header_of(first), body_of(first), rest)
        else:
            self._prepare(first, first["options"] | {"chain": rest} if rest else first["options"])

    def _begin_chord(self, header: Step, body: Step, rest: list[Step]) -> None:
        if not (members := members_of(header)):
            feed(body, ([],))
            return self._begin([body, *reversed(rest)])
        self._app.backend.require_chords()
        group_id = header["options"]["task_id"]
        self._chord_sizes[group_id] = len(members)
        if rest:
            body["options"]["chain"] = rest
        for index, member in enumerate(members):
            end_of(member)["options"] |= {"chord": body, "group_id": group_id, "group_index": index}
            self._begin(member)
        return None

    def _prepare(self, call: Step, options: dict[str, Any]) -> None:
        name, args, kwargs = call["task"], call["args"], call["kwargs"]
        options = sending_options(options)
        if unknown := options.keys() - self._app.OPTIONS:  # Celery's producers accept any option.
            _warn_of_dropping(name, ", ".join(sorted(unknown)))
            options = {option: options[option] for option in options.keys() - unknown}
        task = self._tasks.get(name)
        if task is not None and task.sends_itself:
            options = options | {"add_to_parent": False}
            self._own_sends.append(partial(task.apply_async, args, kwargs, **options))
            return
        if task is not None and task.typing and not self._resumed:
            task.check_arguments(args, kwargs)
        self._batch.append(self._app.prepare(name, args, kwargs, **options))


@lru_cache(maxsize=1000)
def _warn_of_dropping(task: str, options: str) -> None:
    logger.warning("A workflow sends %.255s with options that Backbeat lacks, and drops: %.255s.", task, options)


def sending_options(options: dict[str, Any]) -> dict[str, Any]:
    """A signature's options as `apply_async` takes them. Celery keeps its stamps among them."""
    if "stamped_headers" not in options and "chord_size" not in options:
        return options
    stamps = {name: options[name] for name in options.get("stamped_headers") or () if name in options}
    return {name: options[name] for name in options.keys() - {*stamps, "chord_size"}} | {"stamps": stamps}


def result_of(app: "App", steps: list[Step], parent: Any = None) -> Any:
    """The result of the last step, whose `parent` is that of the step before. The steps must have ids."""
    for step in steps:
        if step["subtask_type"] is None:
            parent = AsyncResult(step["options"]["task_id"], None, app, parent)
        elif step["subtask_type"] == "chord":
            parent = result_of(app, [header_of(step), body_of(step)], parent)
        else:
            members = [result_of(app, member) for member in members_of(step)]
            parent = GroupResult(step["options"]["task_id"], members, parent, app=app)
    return parent
