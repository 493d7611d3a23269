"""The life of a delivery in a worker: admitted, lined up for the pool, and settled by its report."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING

from billiard.exceptions import TimeLimitExceeded, WorkerLostError

from backbeat import signals, states
from backbeat.app.runner import Runner
from backbeat.brokers.inbox import NOTHING
from backbeat.exceptions import TaskRevokedError
from backbeat.loop import Loop
from backbeat.pools import BasePool
from backbeat.protocol import runs
from backbeat.protocol.deliveries import Delivery, Fate
from backbeat.protocol.failures import brief
from backbeat.protocol.messages import JOB
from backbeat.worker.admission import Admission
from backbeat.worker.clerk import Clerk
from backbeat.worker.prefetch import Prefetch
from backbeat.worker.request import WorkerRequest
from backbeat.worker.scheduled_runs import RunKeeper
from backbeat.worker.task_events import TaskEvents

if TYPE_CHECKING:
    from backbeat.app.app import App
    from backbeat.app.task import Task

logger = logging.getLogger("backbeat.worker")

_ENDED = frozenset({states.SUCCESS, states.FAILURE, states.RETRY, states.IGNORED, states.REVOKED})
_LOOK_EVERY = 0.01
#: A delivery that has waited this long for a slot goes back, where another worker can take it.
_STALLED_AFTER = 0.25
_LATER = 3.0
#: So that a task which keeps requeueing itself lets others past.
_REQUEUE_PAUSE = 0.1
_LONGEST_REASON = 1000


class Dispatcher:
    """Lives as long as the worker, and is used only on the loop's thread."""

    pool: BasePool

    def __init__(self, app: "App", runner: Runner, loop: Loop) -> None:
        self.app = app
        self.runner = runner
        self.loop = loop
        self.inbox = app.broker.driver_class.Inbox(app.broker, loop, self._receive, self.hand_back_waiting)
        self.prefetch = Prefetch(1 if app.conf.worker_disable_prefetch else app.conf.worker_prefetch_multiplier)
        self.admission = Admission(self)
        #: Every delivery that the worker is not yet done with, oldest first.
        self.held: dict[Delivery, None] = {}
        #: Runs that have ended, by the task's name.
        self.totals: Counter[str] = Counter()
        #: Each is given every run that ends, and its report.
        self.observers: list[Callable[[Delivery, runs.Report], None]] = []
        self.fetching = True
        self._events: TaskEvents | None = None
        #: Deliveries that wait behind one with `acks_late=False`, which is acknowledged only once a slot is free.
        self._line: deque[Delivery] = deque()
        self._in_pool = 0
        self._looking = self._must_flush = False
        self._clerk = Clerk(loop)
        self._run_keeper: RunKeeper | None = None

    def send_events_with(self, events: TaskEvents | None) -> None:
        self._events = events
        self.pool.on_start = events.started if events else None

    def pump(self) -> None:
        """After each turn of the loop, while connected: tell the broker the fates, and fetch what there is room for."""
        if self._line:
            self._advance_line()
        demand = self.prefetch.demand(self.pool.slots, len(self.held)) if self.fetching else NOTHING
        flush, self._must_flush = self._must_flush or self._in_pool <= len(self.pool.running), False
        self.inbox.exchange(demand, flush)
        if self._events:
            self._events.flush()
        if not self._looking and (self.inbox.unreported or self._line or self._in_pool > len(self.pool.running)):
            self._looking = True
            self.loop.timer.call_after(_LOOK_EVERY, self._look)

    def _look(self) -> None:
        self._looking, self._must_flush = False, True
        self.pool.rebalance()
        oldest = next((each.queued_at for each in self.held if each.is_in_line), None)
        if oldest and time.monotonic() - oldest > _STALLED_AFTER and self._in_pool >= self.pool.slots:
            self.prefetch.note_stall()
            self.hand_back_waiting()

    def _receive(self, deliveries: list[Delivery]) -> None:
        admitted: list[Delivery] = []
        now = time.monotonic()
        announcing = bool(self._events or signals.task_received.receivers or logger.isEnabledFor(logging.INFO))
        for delivery in deliveries:
            self.held[delivery] = None
            if not self.fetching:
                self._settle(delivery, Fate.RETURN)
            elif (task := self._admit(delivery, announcing)) is not None:
                delivery.queued_at = now
                (admitted if task.acks_late and not self._line else self._line).append(delivery)
        self._submit(admitted)
        if self.inbox.unreported or self._line:
            self._must_flush = True
            self.loop.bell.ring()

    def _admit(self, delivery: Delivery, announcing: bool) -> "Task[..., object] | None":
        """Whatever one delivery makes go wrong, the others of its batch must still get their turn."""
        try:
            if (task := self.admission.admit(delivery)) is not None:
                if announcing:
                    self._announce(delivery)
                if JOB in delivery.message.headers and self._run_keeper is None:
                    self._run_keeper = RunKeeper(self)
        except Exception as error:
            logger.exception("A message could not be admitted")
            self.park(delivery, f"it could not be admitted: {error!r}")
            return None
        return task

    def _announce(self, delivery: Delivery) -> None:
        logger.info("%s: received", delivery)
        if signals.task_received.receivers:
            signals.task_received.send(self, request=WorkerRequest(delivery, self.runner))
        if self._events:
            self._events.received(delivery)

    def _submit(self, deliveries: list[Delivery]) -> None:
        if deliveries:
            self._in_pool += len(deliveries)
            self.pool.submit(deliveries)

    def _advance_line(self) -> None:
        starting = [self._line.popleft() for _ in range(min(self.pool.slots - self._in_pool, len(self._line)))]
        for delivery in starting:
            if not self.app.tasks[delivery.name].acks_late:
                self.inbox.settle(delivery, Fate.DONE)
        try:
            self.inbox.flush()
        finally:
            self._submit(starting)

    def on_report(self, delivery: Delivery, report: runs.Report) -> None:
        self._in_pool -= 1
        verdict, seconds, text, _ = report
        self.prefetch.note(seconds)
        if verdict in _ENDED:
            self._count(delivery, report)
            self._settle(delivery, Fate.DONE)
        elif verdict == runs.DIED:
            self._on_death(delivery, text)
        elif verdict == runs.TIMED_OUT:
            self.conclude(delivery, TimeLimitExceeded(delivery.hard_limit))
        elif verdict == runs.TERMINATED:
            self.conclude(delivery, TaskRevokedError("terminated"))
        elif verdict == runs.LATER:
            self.delay(delivery, time.time() + _LATER)
        else:
            if self._events:
                self._events.rejected(delivery, requeue=verdict == runs.REQUEUE)
            if verdict == runs.REQUEUE:
                delivery.due = time.time() + _REQUEUE_PAUSE
                self._settle(delivery, Fate.REQUEUE)
            else:
                self.park(delivery, text)

    def _on_death(self, delivery: Delivery, cause: str) -> None:
        number, most = delivery.deaths + 1, self.app.conf.task_max_deliveries
        if delivery.fate is Fate.DONE or not self.app.tasks[delivery.name].reject_on_worker_lost:
            self.conclude(delivery, WorkerLostError(cause))
        elif number >= most:
            reason = f"{cause}, on delivery {number} of {most}"
            self.park(delivery, reason, WorkerLostError(reason))
        else:
            logger.error("%s: %s on delivery %d of %d. It will run again.", delivery, cause, number, most)
            errand = partial(self.runner.note_interrupted, self.pool.order_for(delivery))
            self._clerk.submit(errand, partial(self._settle, delivery, Fate.BLAME))

    def _count(self, delivery: Delivery, report: runs.Report) -> None:
        headers = delivery.message.headers
        self.totals[str(headers.get("shadow") or headers["task"])] += 1
        if self._events:
            self._events.ended(delivery, report)
        for observer in self.observers:
            observer(delivery, report)

    def _settle(self, delivery: Delivery, fate: Fate) -> None:
        self.held.pop(delivery, None)
        self.inbox.settle(delivery, fate)

    def conclude(self, delivery: Delivery, error: Exception, fate: Fate = Fate.DONE) -> None:
        """Record `error` as the task's outcome, and only then settle the delivery."""
        delivery.queued_at = 0.0
        seconds = delivery.started_at and time.monotonic() - delivery.started_at
        if isinstance(error, TaskRevokedError):
            self._count(delivery, (states.REVOKED, seconds, str(error), ""))
        else:
            self._count(delivery, (states.FAILURE, seconds, brief(error), ""))
        errand = partial(self.runner.record, self.pool.order_for(delivery), error, delivery.terminated_by)
        self._clerk.submit(errand, partial(self._settle, delivery, fate))

    def park(self, delivery: Delivery, reason: str, error: Exception | None = None) -> None:
        """Keep it as a dead letter. With `error`, the task is recorded as failed first."""
        reason = delivery.reason = reason[:_LONGEST_REASON].encode(errors="backslashreplace").decode()
        letter = delivery.as_dead_letter(time.time())
        what = f"{letter.task}[{letter.id}]" if letter.task and "id" in delivery.message.headers else "a message"
        logger.error("Parked %s from the queue %s: %s. See `backbeat dead list`.", what, delivery.queue, reason)
        if error:
            self.conclude(delivery, error, Fate.PARK)
        else:
            self._settle(delivery, Fate.PARK)

    def delay(self, delivery: Delivery, due: float, announce: bool = False) -> None:
        if announce and self._events:
            self._events.received(delivery)
        delivery.due = due
        self._settle(delivery, Fate.DELAY)

    def readmit_after(self, seconds: float, delivery: Delivery) -> None:
        self.loop.timer.call_after(seconds, self._readmit, (delivery,))

    def _readmit(self, delivery: Delivery) -> None:
        if delivery.fate is None:
            self._receive([delivery])
        else:
            self.held.pop(delivery, None)

    def revoke(self, task_ids: Collection[str], signum: int | None = None) -> list[str]:
        """Drop those of these tasks that wait here. With `signum`, end those that run, and return their ids."""
        for delivery in (waiting := self._recall()):
            if delivery.id in task_ids:
                self.conclude(delivery, TaskRevokedError("revoked"))
        self._line.extend(each for each in waiting if each.id not in task_ids)
        running = [each for each in list(self.pool.running) if each.id in task_ids]
        return [each.id for each in running if signum and self.terminate(each, signum)]

    def terminate(self, delivery: Delivery, signum: int) -> bool:
        """End a running task, which is then recorded as revoked. False if the pool cannot."""
        if ended := self.pool.terminate_task(delivery, signum):
            delivery.terminated_by = int(signum)
        return ended

    def _recall(self) -> list[Delivery]:
        recalled = self.pool.recall()
        self._in_pool -= len(recalled)
        # One that was acknowledged early exists nowhere else any more, so it must run here.
        self._submit([each for each in recalled if each.fate is Fate.DONE])
        waiting = [each for each in recalled if each.fate is not Fate.DONE] + list(self._line)
        self._line.clear()
        return waiting

    def hand_back_waiting(self) -> None:
        """Give back what has not started."""
        for delivery in self._recall():
            self._settle(delivery, Fate.RETURN)

    def stop_fetching(self) -> None:
        self.fetching = False
        self.hand_back_waiting()

    def abandon(self) -> None:
        """For a cold shutdown: end what runs, and give everything back."""
        self.stop_fetching()
        self.pool.abandon()
        for delivery in list(self.held):
            if delivery.started_at and JOB in delivery.message.headers:
                self._clerk.submit(partial(self.runner.note_interrupted, self.pool.order_for(delivery)))
            self._settle(delivery, Fate.RETURN)

    def stop(self) -> None:
        self._clerk.stop()
        if self._run_keeper:
            self._run_keeper.stop()
