"""How many deliveries a worker holds: many while tasks take microseconds, none spare when they take longer."""

import math

from backbeat.brokers.inbox import Demand

#: A worker holds about this much work for each slot, beyond what runs.
HORIZON = 0.02
_MOST_SPARE = 1000
_WEIGHT_OF_LATEST = 0.1


class Prefetch:
    """Steps see this as `consumer.qos`. `multiplier` is the most deliveries held for each slot; 0 for no bound."""

    def __init__(self, multiplier: int) -> None:
        self._spare_per_slot = multiplier - 1 if multiplier else _MOST_SPARE
        self._usual_seconds = 0.0
        self._adjustment = 0
        self._most = math.inf
        #: The most deliveries that the worker would hold just now.
        self.value = 0

    def note(self, seconds: float) -> None:
        """A task took this long."""
        usual = self._usual_seconds
        self._usual_seconds = usual + _WEIGHT_OF_LATEST * (min(seconds, 10 * HORIZON) - usual) if usual else seconds

    def note_stall(self) -> None:
        """Tasks are running long, though none has ended to say so."""
        self._usual_seconds = 2 * HORIZON

    def demand(self, slots: int, held: int) -> Demand:
        per_slot = min(int(HORIZON / self._usual_seconds), self._spare_per_slot) if self._usual_seconds else 0
        slack = int(max(min(slots * per_slot, _MOST_SPARE, self._most - slots) + self._adjustment, 0))
        self.value = slots + slack
        return Demand(max(self.value - held, 0), max(slots - held, 0), slack)

    def set(self, most: int) -> None:
        """Hold no more than this from now on, though always one for each slot."""
        self._most = most or math.inf

    def increment_eventually(self, n: int = 1) -> None:
        self._adjustment += n

    def decrement_eventually(self, n: int = 1) -> None:
        self._adjustment -= n
