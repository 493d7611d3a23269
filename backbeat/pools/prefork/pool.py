"""The prefork pool's parent: it feeds idle children, and replaces those that end."""

import gc
import signal
import time
from itertools import count
from typing import Any

from backbeat import signals
from backbeat.pools.base import BasePool, logger
from backbeat.pools.prefork import READY, RETURNED
from backbeat.pools.prefork.child import Lifespan
from backbeat.pools.prefork.handle import Child
from backbeat.protocol import runs
from backbeat.protocol.deliveries import Delivery

_LARGEST_BATCH = 128
_STUCK_AFTER = 0.005
_GRACE_BEFORE_KILL = 0.2
_PAUSE_AFTER_FAILED_START = 1.0
_PATIENCE_AT_STOP = 5.0


class PreforkPool(BasePool):
    isolates_tasks = True
    cannot_interrupt = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._children: list[Child] = []
        self._numbers = count(1)
        self._slots = 0
        self._stopping = False
        self._retry: Any = None

    @property
    def slots(self) -> int:
        return self._slots

    def start(self) -> None:
        # A collection writes to every object that it visits, which would copy the pages that children share.
        gc.freeze()
        self._adjust()

    def resize(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self._adjust()

    def _adjust(self) -> None:
        """Bring the number of children toward `concurrency`. A busy one is dismissed when it comes to rest."""
        active = [child for child in self._children if not child.retiring]
        try:
            for _ in range(0 if self._stopping else self.concurrency - len(active)):
                self._add_child()
        except OSError as error:
            logger.error("A pool process could not be started (%s). Trying again in a second.", error)
            self._adjust_later()
        for child in [child for child in active if not child.deliveries][: max(len(active) - self.concurrency, 0)]:
            child.retiring = True
            child.send([])
        self._slots = min(sum(child.ready and not child.retiring for child in self._children), self.concurrency)

    def _adjust_later(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._retry = self.loop.timer.call_after(_PAUSE_AFTER_FAILED_START, self._adjust)

    def _add_child(self) -> None:
        signals.worker_before_create_process.send(None)
        lifespan = Lifespan(self.conf.worker_max_tasks_per_child, self.conf.worker_max_memory_per_child)
        name, method = f"PoolWorker-{next(self._numbers)}", self.conf.worker_pool_start_method
        self._children.append(child := Child(name, self.runner, lifespan, method, self.loop))
        child.watch(self._on_reports, self._on_exit)

    def feed(self) -> None:
        waiting = self.waiting
        for child in self._children:
            if waiting and not child.deliveries and child.ready and not child.retiring:
                # The line is longer than the pool only while tasks are short, so only then is there a batch.
                size = min(-(-len(waiting) // self.concurrency), _LARGEST_BATCH)
                child.deliveries.extend([waiting.popleft() for _ in range(size)])
                child.send([self.order_for(delivery) for delivery in child.deliveries])
                self.mark_started(child.deliveries[0], child.pid)

    def _on_reports(self, child: Child) -> None:
        if child in self._children:
            self._take_reports(child)
            if not child.deliveries:
                if child.retiring or self._slots != len(self._children) or self._slots != self.concurrency:
                    self._adjust()
                self.feed()

    def _take_reports(self, child: Child) -> bool:
        frames, deliveries = child.read(), child.deliveries
        for frame in frames:
            if frame == READY:
                child.ready = True
            elif deliveries and frame == RETURNED:
                self.lift_limits(deliveries[0])
            elif deliveries:
                report, retiring = frame
                self.mark_ended(deliveries.popleft(), report)
                if retiring:
                    child.retiring = True
                    self.waiting.extendleft(reversed(deliveries))
                    deliveries.clear()
                elif deliveries:
                    self.mark_started(deliveries[0], child.pid)
        return bool(frames)

    def _on_exit(self, child: Child) -> None:
        if child not in self._children:
            return
        while self._take_reports(child):
            pass
        self._children.remove(child)
        if child.deliveries:
            child.kill()  # What its task started must not work on beside the task's next run.
        ending = child.reap()
        if child.deliveries:
            delivery = child.deliveries.popleft()
            self.waiting.extendleft(reversed(child.deliveries))
            verdict, text = child.sentence or runs.DIED, f"its process {ending}"
            self.mark_ended(delivery, (verdict, time.monotonic() - delivery.started_at, text, ""))
        elif not child.retiring:
            logger.warning("The idle pool process %d %s, and is being replaced.", child.pid, ending)
        if child.ready:
            self._adjust()
        else:
            self._adjust_later()
        self.feed()

    def rebalance(self) -> None:
        stuck_since = time.monotonic() - _STUCK_AFTER
        for child in self._children:
            if len(child.deliveries) > 1 and child.deliveries[0].started_at < stuck_since:
                self.waiting.extendleft(reversed(child.take_back()))
        self.feed()

    def recall(self) -> list[Delivery]:
        return [delivery for child in self._children for delivery in child.take_back()] + super().recall()

    def _child_running(self, delivery: Delivery) -> Child | None:
        """The child that is still on `delivery`, with no other task behind it that a signal could hit."""
        for child in self._children:
            if child.deliveries and child.deliveries[0] is delivery:
                self.waiting.extendleft(reversed(child.take_back()))
                self._on_reports(child)
                return child if child.deliveries and child.deliveries[0] is delivery else None
        return None

    def throw(self, delivery: Delivery, error: BaseException) -> bool:
        """Across processes, only the soft limit is an exception."""
        if child := self._child_running(delivery):
            child.signal(signal.SIGUSR1)
        return True

    def time_out(self, delivery: Delivery) -> bool:
        if child := self._child_running(delivery):
            child.sentence, child.retiring = runs.TIMED_OUT, True
            child.kill()
        return True

    def terminate_task(self, delivery: Delivery, signum: int) -> bool:
        if child := self._child_running(delivery):
            child.signal(signum)
            if signum != signal.SIGUSR1:  # That one raises SoftTimeLimitExceeded, which the task may handle.
                child.sentence, child.retiring = runs.TERMINATED, True
                self.loop.timer.call_after(_GRACE_BEFORE_KILL, self._kill_if_alive, (child,))
        return True

    def _kill_if_alive(self, child: Child) -> None:
        if child in self._children:
            child.kill()

    def abandon(self) -> None:
        self._stopping = True
        for child in self._children:
            self.waiting.extend(child.take_back())
            self._take_reports(child)
            if child.deliveries:
                child.retiring = True
                child.kill()
                child.deliveries.clear()
        self.running.clear()

    def stop(self) -> None:
        self.abandon()
        children, self._children = self._children, []
        for child in children:
            if not child.retiring:
                child.send([])
        deadline = time.monotonic() + _PATIENCE_AT_STOP
        for child in children:
            child.process.join(max(deadline - time.monotonic(), 0.001))
            child.kill()
            child.reap()

    def info(self) -> dict[str, Any]:
        return super().info() | {
            "processes": [child.pid for child in self._children if not child.retiring],
            "max-tasks-per-child": self.conf.worker_max_tasks_per_child or "N/A",
            "timeouts": [self.conf.task_soft_time_limit or 0, self.conf.task_time_limit or 0],
        }
