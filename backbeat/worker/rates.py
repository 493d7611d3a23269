"""Rate limits, for one worker."""

from backbeat.clock import SYSTEM_CLOCK, Clock
from backbeat.conf.kinds import per_second

#: A task whose turn comes within this long waits in the worker; any other goes back to the broker.
LONGEST_LOCAL_WAIT = 0.25
_LONGEST_BROKER_WAIT = 60.0


class RateLimit:
    """Spaces the starts of one task evenly."""

    def __init__(self, rate: str | float, clock: Clock = SYSTEM_CLOCK) -> None:
        self.rate = rate
        self._clock = clock
        self._interval = 1 / each_second if (each_second := per_second(rate)) else 0.0
        self._next_turn = self._next_return = float("-inf")

    def take_turn(self) -> tuple[bool, float]:
        """(True, seconds to wait here) if a turn was given, or else (False, seconds to wait in the broker)."""
        now = self._clock.monotonic()
        wait = max(self._next_turn - now, 0)
        if wait <= LONGEST_LOCAL_WAIT:
            self._next_turn = now + wait + self._interval
            return True, wait
        # Those that are sent away come back one interval apart, so that each finds its turn free.
        returns = min(max(self._next_return, self._next_turn), self._next_turn + _LONGEST_BROKER_WAIT)
        self._next_return = returns + self._interval
        return False, returns - now - LONGEST_LOCAL_WAIT / 2
