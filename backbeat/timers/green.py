"""Timers fired by a green hub: callbacks run in a greenlet, beside the pool's tasks."""

from collections.abc import Callable
from typing import Any

from kombu.asynchronous import timer as kombu_timer

from backbeat.native import Bell
from backbeat.timers.base import BaseTimer


class _GreenTimer(BaseTimer, kombu_timer.Timer):
    """One greenlet sleeps on a pipe until the next entry, so that a native thread can wake it too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._bell = Bell()
        self._stopped = False
        self._spawn(self._run)

    def _spawn(self, function: Callable[[], None]) -> None:
        raise NotImplementedError

    def _sleep(self, seconds: float) -> None:
        """Yield to the hub until the bell rings or the time has passed."""
        raise NotImplementedError

    def wake(self) -> None:
        self._bell.ring()

    def stop(self) -> None:
        self._stopped = True
        self.clear()
        self.wake()

    def _run(self) -> None:
        while not self._stopped:
            self._bell.silence()
            self.fire_due()
            pause = self.seconds_to_next()
            if self.on_tick:
                self.on_tick(pause)
            self._sleep(pause)
        self._bell.close()


class GeventTimer(_GreenTimer):
    def _spawn(self, function: Callable[[], None]) -> None:
        import gevent

        gevent.spawn(function)

    def _sleep(self, seconds: float) -> None:
        from gevent.select import select

        select([self._bell], [], [], seconds)


class EventletTimer(_GreenTimer):
    def _spawn(self, function: Callable[[], None]) -> None:
        import eventlet

        eventlet.spawn(function)

    def _sleep(self, seconds: float) -> None:
        from eventlet.green.select import select

        select([self._bell], [], [], seconds)
