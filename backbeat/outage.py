"""Living through a fault: a few log lines, however long it lasts, and pauses that grow."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from backbeat.clock import SYSTEM_CLOCK, Clock
from backbeat.wording import cause_of

T = TypeVar("T")

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 2.0
REMINDER_INTERVAL = 30.0


class Outage:
    """Follows one thing that may fail again and again. `what` reads like "The broker redis://host"."""

    def __init__(self, logger: logging.Logger, what: str, clock: Clock = SYSTEM_CLOCK) -> None:
        self._logger = logger
        self._what = what
        self._clock = clock
        self._began = self._told = self._retry_at = 0.0
        self.failures = 0
        #: The latest error in words; empty while all is well.
        self.reason = ""

    def failed(self, error: BaseException) -> float:
        """Note a failure, and return how long to pause before the next try."""
        now = self._clock.monotonic()
        self.reason = cause_of(error)
        if not self.failures:
            self._began = self._told = now
            self._logger.error("%s is unavailable: %s. Trying again until it is back.", self._what, self.reason)
        elif now - self._told >= REMINDER_INTERVAL:
            self._told = now
            self._logger.error("%s is still unavailable after %.0fs: %s.", self._what, now - self._began, self.reason)
        pause = min(FIRST_PAUSE * 2.0 ** min(self.failures, 10), LONGEST_PAUSE)
        self.failures += 1
        self._retry_at = now + pause
        return pause

    def recovered(self) -> None:
        if self.failures:
            self._logger.warning("%s is back after %.1fs.", self._what, self._clock.monotonic() - self._began)
            self.failures, self._retry_at, self.reason = 0, 0.0, ""

    @property
    def pausing(self) -> bool:
        """Whether it is too soon to try again."""
        return self._clock.monotonic() < self._retry_at

    def persist(self, call: Callable[[], T], errors: type[Exception] | tuple[type[Exception], ...]) -> T:
        """Repeat `call` until it stops raising `errors`, unless one of them says that it is `permanent`."""
        while True:
            try:
                answer = call()
            except errors as error:
                if getattr(error, "permanent", False):
                    raise
                time.sleep(self.failed(error))
            else:
                self.recovered()
                return answer
