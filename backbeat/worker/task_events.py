"""The events of `-E`: one for each step of a task's life in this worker."""

from typing import Any

from backbeat import states
from backbeat.app.events import EventDispatcher
from backbeat.app.sending import describe_task
from backbeat.loop import Loop
from backbeat.protocol.deliveries import Delivery
from backbeat.protocol.runs import Report


class TaskEvents:
    def __init__(self, events: EventDispatcher, loop: Loop) -> None:
        self._events = events
        self._loop = loop
        self.flush = events.flush

    def received(self, delivery: Delivery) -> None:
        if self._is_wanted(delivery):
            self._events.buffer("task-received", **describe_task(delivery.message.headers))

    def started(self, delivery: Delivery) -> None:
        """May be called on any thread."""
        self._buffer("task-started", delivery)
        self._loop.bell.ring()

    def ended(self, delivery: Delivery, report: Report) -> None:
        verdict, seconds, text, traceback = report
        if verdict == states.SUCCESS:
            self._buffer("task-succeeded", delivery, result=text, runtime=seconds)
        elif verdict == states.RETRY:
            self._buffer("task-retried", delivery, exception=text, traceback=traceback)
        elif verdict == states.FAILURE:
            self._buffer("task-failed", delivery, exception=text, traceback=traceback)
        elif verdict == states.REVOKED:
            facts = {"terminated": text == "terminated", "expired": text == "expired"}
            self._buffer("task-revoked", delivery, **facts, signum=delivery.terminated_by)

    def rejected(self, delivery: Delivery, requeue: bool) -> None:
        self._buffer("task-rejected", delivery, requeue=requeue)

    def _buffer(self, kind: str, delivery: Delivery, **fields: Any) -> None:
        if self._is_wanted(delivery):
            self._events.buffer(kind, uuid=delivery.id, **fields)

    def _is_wanted(self, delivery: Delivery) -> bool:
        task = self._events.app.tasks.get(delivery.name)
        return task is None or task.send_events
