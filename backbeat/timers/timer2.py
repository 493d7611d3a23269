"""The threaded timer, for workers that have no Hub and for programs that have no worker."""

import threading
from typing import Any

from backbeat.timers.base import BaseTimer, Entry, logger

__all__ = ["Entry", "Timer"]

_STOP_PATIENCE = 5.0


class Timer(BaseTimer):
    """Fires its entries on a daemon thread, which starts with the first of them.

    `max_interval` (or `precision`) bounds each sleep. `on_tick` is given the length of the
    coming sleep, and `on_error` what a callback raised.
    """

    def __init__(self, *args: Any, precision: float | None = None, name: str = "backbeat-timer", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if precision is not None:
            self.max_interval = precision
        self.name = name
        self._alarm = threading.Event()
        self._turnstile = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopped = False

    def is_alive(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self) -> None:
        """Start the thread, unless it runs. Adding an entry does this too, except after `stop`."""
        self._stopped = False
        self.wake()

    def wake(self) -> None:
        self._alarm.set()
        if not self._stopped and not self.is_alive():
            with self._turnstile:
                if not self.is_alive():
                    self._thread = threading.Thread(target=self._run, name=self.name, daemon=True)
                    self._thread.start()

    def stop(self) -> None:
        """Drop every entry and end the thread, waiting a few seconds for a callback that is running."""
        self._stopped = True
        self.clear()
        self._alarm.set()
        with self._turnstile:
            thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join(_STOP_PATIENCE)

    def _run(self) -> None:
        while True:
            self._alarm.clear()
            self.fire_due()
            if self._stopped:
                return
            pause = self.seconds_to_next()
            if self.on_tick:
                try:
                    self.on_tick(pause)
                except Exception:
                    logger.exception("The timer's on_tick raised")
            self._alarm.wait(pause)
