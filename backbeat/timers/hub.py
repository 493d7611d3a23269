"""kombu's Hub and the timer that it fires, without their waits of a second."""

import threading
from collections.abc import Callable
from typing import Any

from kombu import asynchronous
from kombu.asynchronous import timer as kombu_timer

from backbeat.timers.base import BaseTimer


class Timer(BaseTimer, kombu_timer.Timer):
    """Fired by whichever loop has `adopt`ed it, on that loop's thread."""

    _wake_loop: Callable[[], object] | None = None
    _firing_thread = 0

    def adopt(self, wake_loop: Callable[[], object]) -> None:
        self._wake_loop = wake_loop

    def fire_due(self) -> int:
        self._firing_thread = threading.get_ident()
        return super().fire_due()

    def wake(self) -> None:
        # The loop's own thread is awake already, and looks at the heap before it sleeps.
        if self._wake_loop and threading.get_ident() != self._firing_thread:
            self._wake_loop()

    def turn(self) -> float:
        """Fire what is due, and say how long the loop may block: not at all, if anything fired."""
        pause = 0.0 if self.fire_due() else self.seconds_to_next()
        if self.on_tick:
            self.on_tick(pause)
        return pause


class Hub(asynchronous.Hub):
    """kombu's Hub fires ten timers a turn and then may block; this one fires all that are due."""

    timer: Timer

    def __init__(self, timer: Timer | None = None) -> None:
        super().__init__(timer or Timer())
        self.timer.adopt(lambda: self.call_soon(_nothing))
        # kombu consults `fire_timers` only while the heap holds an entry.
        self.timer.call_repeatedly(3600, _nothing)

    def fire_timers(self, **_: Any) -> float:
        pause = self.timer.turn()
        return 0.0 if self._ready else pause


def _nothing() -> None:
    pass
