"""Delays on a plain RabbitMQ: a ladder of queues, where rung n keeps every message for 2**n ticks.

A message's headers name the rungs of its delay, written in binary. Each rung's exchange puts it
in the rung's queue or passes it down, and each queue expires into the exchange below. Every
message takes rung 0, which expires into the nameless exchange, and so into its own queue.
"""

import math
from functools import cache
from typing import Any

from kombu import Exchange, Queue

TICK = 0.125
RUNGS = 28  # About a year. A task that is due later is delayed again when it comes out.


def plan(seconds: float) -> tuple[str, dict[str, str], list[Any]]:
    """The exchange to publish to, the headers to add, and the entities that must exist."""
    ticks = min(math.ceil(seconds / TICK), 2**RUNGS - 1) | 1
    rungs = range(ticks.bit_length())
    return _name(rungs[-1]), {_header(n): "1" for n in rungs if ticks >> n & 1}, [_rung(n) for n in rungs]


def _name(rung: int) -> str:
    return f"backbeat.delay.{rung}"


def _header(rung: int) -> str:
    return f"backbeat-delay-{rung}"


@cache
def _rung(n: int) -> Any:
    below = _name(n - 1) if n else ""
    return Queue(
        _name(n),
        Exchange(_name(n), "headers", arguments={"alternate-exchange": below} if n else None),
        binding_arguments={"x-match": "all", _header(n): "1"},
        queue_arguments={"x-message-ttl": round(1000 * TICK * 2**n), "x-dead-letter-exchange": below},
    )
