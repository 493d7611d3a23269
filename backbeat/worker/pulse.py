"""A duty done at intervals on a native thread, which goes on while a green task refuses to yield."""

from collections.abc import Callable
from typing import Any

from backbeat import forks, native
from backbeat.loop import Loop
from backbeat.outage import Outage


class Pulse:
    """`duty` must use no connection or green lock that another thread uses. Faults are logged from the loop."""

    def __init__(
        self, interval: float, duty: Callable[[], object], loop: Loop, outage: Outage, at_end: Callable[[], object]
    ) -> None:
        self._interval = interval
        self._duty = duty
        self._loop = loop
        self._outage = outage
        self._at_end = at_end
        self._running: Any = native.original("_thread", "allocate_lock")()
        self._running.acquire()
        native.start_thread(self._run)

    def stop(self) -> None:
        if self._running.locked():
            self._running.release()

    def _run(self) -> None:
        failing = False
        while not self._running.acquire(timeout=self._interval):
            try:
                with forks.held_off():
                    self._duty()
            except Exception as error:
                failing = True
                self._loop.call_soon(self._outage.failed, error)
            else:
                if failing:
                    failing = False
                    self._loop.call_soon(self._outage.recovered)
        self._at_end()
