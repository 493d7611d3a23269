"""The parent's side of one child: its process, its pipes, and the deliveries that it has been sent."""

import marshal
import os
import pickle
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import billiard

from backbeat import native
from backbeat.loop import Loop
from backbeat.pools.base import Runner
from backbeat.pools.prefork import LENGTH, child
from backbeat.processes import start_process
from backbeat.protocol.deliveries import Delivery
from backbeat.protocol.runs import Order


class Child:
    """No method blocks on the child. The first of `deliveries` is the one that it is running."""

    def __init__(self, name: str, runner: Runner, lifespan: child.Lifespan, method: str | None, loop: Loop) -> None:
        self._loop = loop
        self.deliveries: deque[Delivery] = deque()
        self.ready = self.retiring = False
        #: Why the parent is killing it: the verdict on its task.
        self.sentence: str | None = None
        self._unsent = memoryview(b"")
        self._unread = b""
        its_orders, self._orders = billiard.Pipe(duplex=False)
        self._reports, its_reports = billiard.Pipe(duplex=False)
        self._unused_tickets, self._tickets = billiard.Pipe(duplex=False)
        for end in (self._orders, self._reports, self._unused_tickets):
            os.set_blocking(end.fileno(), False)
        arguments = (runner, lifespan, its_orders, its_reports, self._unused_tickets)
        self.process = start_process(child.serve, arguments, name=name, method=method, lead_group=True)
        self.pid: int = self.process.pid
        its_orders.close()
        its_reports.close()
        try:  # Unlike the sentinel, this is not held open by processes that the child has forked.
            self._exit_fd = os.pidfd_open(self.pid)
        except (AttributeError, OSError):
            self._exit_fd = os.dup(self.process.sentinel)

    def watch(self, on_reports: Callable[["Child"], None], on_exit: Callable[["Child"], None]) -> None:
        self._loop.add_reader(self._reports.fileno(), on_reports, self)
        self._loop.add_reader(self._exit_fd, on_exit, self)

    def send(self, orders: list[Order]) -> None:
        """Only to a child that has nothing to do. An empty batch tells it to exit."""
        if len(orders) > 1:
            os.write(self._tickets.fileno(), bytes(len(orders) - 1))
        data = pickle.dumps(orders, pickle.HIGHEST_PROTOCOL)
        self._unsent = memoryview(LENGTH.pack(len(data)) + data)
        if not self._write():
            self._loop.add_writer(self._orders.fileno(), self._write_on)

    def _write(self) -> bool:
        try:
            self._unsent = self._unsent[os.write(self._orders.fileno(), self._unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            return True
        return not self._unsent

    def _write_on(self) -> None:
        if self._write():
            self._loop.remove(self._orders.fileno())

    def read(self) -> list[Any]:
        """The frames that have arrived whole."""
        try:
            more = os.read(self._reports.fileno(), 1 << 16)
        except BlockingIOError:
            return []
        if not more:
            self._loop.remove(self._reports.fileno())
        data, at, frames = self._unread + more, 0, []
        while at + LENGTH.size <= len(data):
            end = at + LENGTH.size + LENGTH.unpack_from(data, at)[0]
            if end > len(data):
                break
            frames.append(marshal.loads(data[at + LENGTH.size : end]))
            at = end
        self._unread = data[at:]
        return frames

    def take_back(self) -> list[Delivery]:
        """The deliveries whose tickets the child has not read, in order. It will now never start them."""
        unread = native.drain(self._unused_tickets.fileno()) if len(self.deliveries) > 1 else 0
        return [self.deliveries.pop() for _ in range(unread)][::-1]

    def signal(self, number: int) -> None:
        if self.process.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """Kill it and every process that it started."""
        self.signal(signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def reap(self) -> str:
        """Let go of a child that has ended, and say how it ended."""
        self.process.join()
        for fd in (self._orders.fileno(), self._reports.fileno(), self._exit_fd):
            self._loop.remove(fd)
        for end in (self._orders, self._reports, self._tickets, self._unused_tickets):
            end.close()
        os.close(self._exit_fd)
        status = self.process.exitcode
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by {next((each.name for each in signal.Signals if each == -status), f'signal {-status}')}"
