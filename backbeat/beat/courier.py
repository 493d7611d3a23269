"""Turning claimed runs into messages, and asking the broker about its queues."""

import time
from collections.abc import Callable, Sequence
from datetime import tzinfo
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from kombu.exceptions import OperationalError

from backbeat.beat.code import Code
from backbeat.beat.entry import evaluated
from backbeat.beat.instants import moment_of, span
from backbeat.beat.records import Job, Run
from backbeat.beat.stores.location import Location, namespace_of
from backbeat.brokers.broker import NO_RETRY
from backbeat.exceptions import QueueNotFound
from backbeat.protocol.messages import JOB, SLOT, Outgoing

if TYPE_CHECKING:
    from backbeat.app.app import App


#: For each run's id: how long the broker will hold it back, or why it was not sent.
Receipts = dict[str, int | Exception]


class Call(NamedTuple):
    job: Job
    args: Any
    kwargs: Any
    options: dict[str, Any]


class BrokerAway(Exception):
    """The broker cannot be reached, so nothing can be sent."""


class Courier:
    """Publishes runs in batches. With `send_one`, each is handed to that instead, as a subclass's hooks need."""

    def __init__(
        self, app: "App", code: Code, location: Location, send_one: Callable[[Call], object] | None = None
    ) -> None:
        self._app = app
        self._code = code
        self._send_one = send_one
        self._headers = {"celery_beat_task": True, "backbeat_app": namespace_of(app)}
        if location.mode == "alone":
            self._headers["backbeat_file"] = location.path
        self._hears_workers = location.hears_workers

    def deliver(self, runs: Sequence[tuple[Job, Run]]) -> Receipts:
        """Send the runs, and note each one's queue in it. Raises BrokerAway."""
        receipts: Receipts = {}
        batch: list[Outgoing] = []
        for job, run in runs:
            try:
                call = self._call(job, run)
                hooked = self._hook_for(call)
                arguments = evaluated(call.args, call.kwargs, (lambda _: None) if hooked else (lambda lazy: lazy()))
                outgoing = self._app.prepare(job.definition.task, *arguments, **call.options)
            except Exception as error:
                receipts[run.id] = error
                continue
            run.queue = _queue_of(outgoing)
            receipts[run.id] = span(max(0.0, outgoing.due - time.time())) if outgoing.due else 0
            if hooked is None:
                batch.append(outgoing)
            elif failure := self._try(hooked, call):
                receipts[run.id] = failure
        if batch and self._try(self._publish, batch):
            # The broker is there. Either a connection had gone stale, or one queue's fault must not hold up the rest.
            for queue in {_queue_of(each) for each in batch}:
                part = [each for each in batch if _queue_of(each) == queue]
                if failure := self._try(self._publish, part):
                    receipts.update({each.id: failure for each in part})
        return receipts

    def check_broker(self) -> None:
        """Raise BrokerAway unless the broker answers."""
        try:
            self._app.broker.ping(self._app.router.declared[0])
        except OperationalError as error:
            raise BrokerAway(str(error.__cause__ or error)) from error

    def may_hold(self, queue: str | None) -> bool:
        """Whether a message that nobody has reported on could still be in this queue."""

        def look(driver: Any) -> bool:
            if not driver.size(self._app.router.queue(queue or "")):
                return False
            if self._hears_workers or self._app.broker.kind != "amqp":
                return True
            # A consumer that cannot report may well have taken it, however long the queue is.
            with driver.connection.channel() as channel:
                return not channel.queue_declare(queue=queue, passive=True).consumer_count

        try:
            return queue is None or self._app.broker.use(look, NO_RETRY)
        except (OperationalError, QueueNotFound):
            return True

    def _call(self, job: Job, run: Run) -> Call:
        args, kwargs, options = self._code.call_of(job)
        slot = _in_iso(run.slot, self._code.zone_of(job))
        headers = {**(options.get("headers") or {}), **self._headers, JOB: job.name, SLOT: slot}
        return Call(job, args, kwargs, {**options, "task_id": run.id, "headers": headers})

    def _hook_for(self, call: Call) -> Callable[[Call], object] | None:
        if self._send_one is not None:
            return self._send_one
        task = self._app.tasks.get(call.job.definition.task)
        if task is None or (
            task.apply_async.__module__.startswith("backbeat.") and not self._app.conf.task_always_eager
        ):
            return None
        return lambda call: task.apply_async(*evaluated(call.args, call.kwargs), **call.options)

    def _publish(self, batch: list[Outgoing]) -> None:
        self._app.publish(batch, retry=False)

    def _try(self, send: Callable[[Any], object], what: Any) -> Exception | None:
        try:
            send(what)
        except Exception as error:
            self.check_broker()
            return error
        return None


@lru_cache(maxsize=256)
def _in_iso(slot: int, zone: tzinfo) -> str:
    return moment_of(slot).astimezone(zone).isoformat()


def _queue_of(outgoing: Outgoing) -> str | None:
    route = outgoing.route
    if not route.exchange:
        return route.routing_key
    return next((str(each.name) for each in route.declare if hasattr(each, "routing_key")), None)
