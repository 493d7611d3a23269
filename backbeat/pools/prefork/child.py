"""What runs in a child of the prefork pool."""

import marshal
import os
import pickle
import resource
import signal
import sys
import time
from typing import Any, NamedTuple

from billiard.exceptions import SoftTimeLimitExceeded

from backbeat.pools.base import Guard, Runner, report_of_fault
from backbeat.pools.prefork import LENGTH, READY, RETURNED
from backbeat.protocol.runs import Order

_SIGNAL_TRAVEL = 0.05


class Lifespan(NamedTuple):
    tasks: int | None
    kibibytes: int | None


def serve(runner: Runner, lifespan: Lifespan, orders: Any, reports: Any, tickets: Any) -> None:
    _Child(runner, lifespan, orders.fileno(), reports.fileno(), tickets.fileno()).serve()


def _let_sigterm_end_forks() -> None:
    """A task's forks must not inherit our handler. The signal is held until they drop it, or it would be lost."""

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def reset() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
        after_in_parent=unblock,
        after_in_child=reset,
    )


class _Child(Guard):
    """Sends READY once, and then (report, whether it now retires) for each task.

    Where a task has a hard limit, RETURNED comes first: it must not be killed for waiting to store its result.
    """

    def __init__(self, runner: Runner, lifespan: Lifespan, orders: int, reports: int, tickets: int) -> None:
        self._runner = runner
        self._lifespan = lifespan
        self._orders = open(orders, "rb", closefd=False)  # noqa: SIM115
        self._reports = reports
        self._tickets = tickets
        self._hard_limit: float | None = None
        self._soft_limit: float | None = None
        self._deaf_until = 0.0
        self._tasks_run = 0
        self._busy = self._retiring = False
        os.set_blocking(tickets, False)

    def serve(self) -> None:
        signal.signal(signal.SIGUSR1, self._on_soft_limit)
        signal.signal(signal.SIGTERM, self._on_term)
        _let_sigterm_end_forks()
        self._runner.enter_process()
        try:
            self._send(READY)
            while not self._retiring and (batch := self._receive()):
                self._busy = True
                self._run(batch)
                self._busy = False
        finally:
            self._busy = True
            self._runner.leave_process()

    def _run(self, batch: list[Order]) -> None:
        for number, order in enumerate(batch, 1):
            *_, self._hard_limit, self._soft_limit, _ = order
            try:
                report = self._runner.run(order, self)
            except Exception as error:
                report = report_of_fault(error)
            if self._soft_limit and report[1] > self._soft_limit - _SIGNAL_TRAVEL:
                self._deaf_until = time.monotonic() + _SIGNAL_TRAVEL  # Its signal must not hit the next task.
            retiring = self._retiring = self._retiring or self._is_worn_out()
            # The ticket comes before the report: once the parent has all reports, it writes the next batch's tickets.
            go_on = number < len(batch) and not retiring and self._take_ticket()
            self._send((report, retiring))
            if not go_on:
                return

    def __exit__(self, *_: object) -> None:
        self.open = False
        if self._hard_limit:
            self._send(RETURNED)

    def _take_ticket(self) -> bool:
        try:
            return bool(os.read(self._tickets, 1))
        except BlockingIOError:
            return False

    def _is_worn_out(self) -> bool:
        self._tasks_run += 1
        tasks, kibibytes = self._lifespan
        if kibibytes:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            if (peak // 1024 if sys.platform == "darwin" else peak) > kibibytes:
                return True
        return tasks is not None and self._tasks_run >= tasks

    def _receive(self) -> list[Order]:
        head = self._orders.read(LENGTH.size)
        return pickle.loads(self._orders.read(LENGTH.unpack(head)[0])) if head else []

    def _send(self, value: Any) -> None:
        data = marshal.dumps(value)
        frame = LENGTH.pack(len(data)) + data
        while frame:
            frame = frame[os.write(self._reports, frame) :]

    def _on_soft_limit(self, *_: object) -> None:
        if self.open and time.monotonic() > self._deaf_until:
            raise SoftTimeLimitExceeded(*filter(None, [self._soft_limit]))

    def _on_term(self, *_: object) -> None:
        """A service manager may signal every process of the worker at once; a running task should still finish."""
        self._retiring = True
        if not self._busy:
            raise SystemExit(0)
