"""The gevent and eventlet pools: a greenlet for each task."""

from collections.abc import Callable
from typing import Any

from backbeat.pools.base import BasePool, Guard
from backbeat.protocol.deliveries import Delivery
from backbeat.protocol.runs import Abandon


class _GreenPool(BasePool):
    cannot_interrupt = "a task that never yields"
    default_concurrency = 100

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._greenlets: dict[Delivery, tuple[Any, Guard]] = {}

    def spawn(self, function: Callable[..., None], *args: Any) -> Any:
        raise NotImplementedError

    def call_in_hub(self, function: Callable[..., None], *args: Any) -> None:
        raise NotImplementedError

    def launch(self, delivery: Delivery) -> None:
        guard = Guard()
        self._greenlets[delivery] = self.spawn(self._run, delivery, guard), guard

    def _run(self, delivery: Delivery, guard: Guard) -> None:
        try:
            self.execute(delivery, guard)
        finally:
            del self._greenlets[delivery]

    def throw(self, delivery: Delivery, error: BaseException) -> bool:
        # Only the hub may switch into a greenlet: any other would never be switched back to.
        self.call_in_hub(self._throw_now, delivery, error)
        return delivery in self._greenlets

    def _throw_now(self, delivery: Delivery, error: BaseException) -> None:
        greenlet, guard = self._greenlets.get(delivery, (None, None))
        if greenlet is not None and guard and (guard.open or isinstance(error, Abandon)):
            greenlet.throw(error)


class GeventPool(_GreenPool):
    Timer = "backbeat.timers.green:GeventTimer"
    green = "gevent"

    def spawn(self, function: Callable[..., None], *args: Any) -> Any:
        import gevent

        return gevent.spawn(function, *args)

    def call_in_hub(self, function: Callable[..., None], *args: Any) -> None:
        import gevent

        gevent.get_hub().loop.run_callback(function, *args)


class EventletPool(_GreenPool):
    Timer = "backbeat.timers.green:EventletTimer"
    green = "eventlet"

    def spawn(self, function: Callable[..., None], *args: Any) -> Any:
        import eventlet

        return eventlet.spawn(function, *args)

    def call_in_hub(self, function: Callable[..., None], *args: Any) -> None:
        from eventlet.hubs import get_hub

        get_hub().schedule_call_global(0, function, *args)
