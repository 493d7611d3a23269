"""Deciding what happens to a delivery that has just arrived."""

import logging
import time
from collections.abc import Container
from typing import TYPE_CHECKING

from billiard.exceptions import WorkerLostError

from backbeat import signals
from backbeat.exceptions import InvalidTaskError, NotRegistered, TaskRevokedError
from backbeat.protocol.deliveries import Delivery
from backbeat.protocol.messages import JOB, check_headers, instant
from backbeat.wording import did_you_mean
from backbeat.worker.rates import RateLimit

if TYPE_CHECKING:
    from backbeat.app.task import Task
    from backbeat.worker.dispatcher import Dispatcher

logger = logging.getLogger("backbeat.worker")

_LONGEST_DEPLOY = 600.0
_SHORTEST_PASS = 0.25
_SUSPECT_AFTER = 2
_SUSPECTS_WAIT = (0.02, 5.0)


class Admission:
    """When a whole worker dies, a death is counted on every delivery that it held. So that only the
    guilty one reaches `task_max_deliveries`, a worker holds at most one *suspect* at a time: a
    delivery with two deaths. The innocent ones then never meet the guilty one again.
    """

    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher
        self._tasks = dispatcher.app.tasks
        self._conf = dispatcher.app.conf
        self._suspect: Delivery | None = None
        self.rate_limits: dict[str, RateLimit] = {}
        #: The ids of tasks that must not run.
        self.revoked: Container[str] = ()

    def admit(self, delivery: Delivery) -> "Task[..., object] | None":
        """The task to run now; or None, having arranged what becomes of the delivery instead."""
        dispatcher, headers = self._dispatcher, delivery.message.headers
        try:
            if delivery.reason:
                raise InvalidTaskError(delivery.reason)
            check_headers(headers)
        except InvalidTaskError as error:
            signals.task_rejected.send(dispatcher, message=delivery.message, exc=error)
            dispatcher.park(delivery, str(error))
            return None
        if headers["id"] in self.revoked:
            dispatcher.conclude(delivery, TaskRevokedError("revoked"))
        # Before the task is looked up: by the time it is due, this or another worker may know it.
        elif headers.get("eta") and (due := instant(headers["eta"]).timestamp()) > time.time():
            dispatcher.delay(delivery, due, announce=True)
        elif (task := self._tasks.get(headers["task"])) is None:
            self._on_unknown(delivery)
        elif (not delivery.deaths or self._clear_of_suspicion(delivery)) and (
            not task.rate_limit or self._within_rate(delivery, task)
        ):
            hard, soft = headers.get("timelimit") or (None, None)
            delivery.hard_limit = hard or task.time_limit or self._conf.task_time_limit
            delivery.soft_limit = soft or task.soft_time_limit or self._conf.task_soft_time_limit
            return task
        return None

    def _on_unknown(self, delivery: Delivery) -> None:
        """During a deploy, beat sends the newer code's jobs while older workers are still there to take them."""
        job, sent_at = delivery.message.headers.get(JOB), delivery.message.sent_at
        is_from_other_code = isinstance(job, str) and not self._dispatcher.app.declares_job(job)
        if is_from_other_code and sent_at and (age := time.time() - sent_at) < _LONGEST_DEPLOY:
            logger.info("%s: unknown here, and left for a worker with other code", delivery)
            self._dispatcher.delay(delivery, time.time() + max(age / 10, _SHORTEST_PASS))
        else:
            self._park_unknown(delivery)

    def _park_unknown(self, delivery: Delivery) -> None:
        name, error = delivery.name, NotRegistered(delivery.name)
        signals.task_unknown.send(self._dispatcher, name=name, id=delivery.id, message=delivery.message, exc=error)
        reason = f"unknown task: this worker has none registered as {name!r}.{did_you_mean(name, self._tasks, 0.8)}"
        self._dispatcher.park(delivery, reason.rstrip("."), error)

    def _clear_of_suspicion(self, delivery: Delivery) -> bool:
        most = self._conf.task_max_deliveries
        if delivery.deaths >= most:
            reason = f"its worker died on each of {delivery.deaths} deliveries"
            delivery.deaths -= 1  # This delivery only parks it, and is not counted.
            self._dispatcher.park(delivery, reason, WorkerLostError(reason))
            return False
        if delivery.deaths >= min(_SUSPECT_AFTER, most - 1):
            if self._suspect and self._suspect is not delivery and self._suspect.fate is None:
                shortest, longest = _SUSPECTS_WAIT
                so_far = time.monotonic() - (self._suspect.queued_at or time.monotonic())
                self._dispatcher.delay(delivery, time.time() + min(max(so_far, shortest), longest))
                return False
            self._suspect = delivery
        return True

    def _within_rate(self, delivery: Delivery, task: "Task[..., object]") -> bool:
        if self._conf.worker_disable_rate_limits or delivery.has_turn:
            return True
        limit = self.rate_limits.get(task.name)
        if limit is None or limit.rate != task.rate_limit:
            limit = self.rate_limits[task.name] = RateLimit(task.rate_limit)
        delivery.has_turn, wait = limit.take_turn()
        if not delivery.has_turn:
            self._dispatcher.delay(delivery, time.time() + wait)
        elif wait:
            self._dispatcher.readmit_after(wait, delivery)
        return delivery.has_turn and not wait
