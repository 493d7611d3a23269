"""Counting a worker's runs. Only the loop writes, so this takes no lock and a scrape never holds up a task."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container
from itertools import accumulate

from backbeat import states
from backbeat.protocol.deliveries import Delivery
from backbeat.protocol.messages import instant
from backbeat.protocol.runs import Report

OUTCOMES = {
    states.SUCCESS: "succeeded",
    states.FAILURE: "failed",
    states.RETRY: "retried",
    states.REVOKED: "revoked",
    states.IGNORED: "ignored",
}
#: Stands for every name that is no task here, since anyone who can send a message could invent names without end.
UNKNOWN = "(unknown)"

_BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0, 3600.0)


class Spread:
    """A histogram of seconds."""

    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(_BOUNDS, seconds)] += 1
        self.total += seconds

    def buckets(self) -> list[tuple[str, int]]:
        return list(zip((*map(str, _BOUNDS), "+Inf"), accumulate(list(self._counts)), strict=True))


class Tally:
    def __init__(self, tasks: Container[str]) -> None:
        self._tasks = tasks
        self.outcomes: defaultdict[tuple[str, str], int] = defaultdict(int)
        self.run_times: defaultdict[str, Spread] = defaultdict(Spread)
        #: By queue.
        self.waits: defaultdict[str, Spread] = defaultdict(Spread)

    def note(self, delivery: Delivery, report: Report) -> None:
        verdict, seconds, _, _ = report
        name = delivery.name if delivery.name in self._tasks else UNKNOWN
        self.outcomes[name, OUTCOMES[verdict]] += 1
        if not delivery.started_at or verdict == states.REVOKED:
            return
        self.run_times[name].add(seconds)
        if (ready_at := delivery.message.sent_at) is not None:
            if eta := delivery.message.headers.get("eta"):
                ready_at = max(ready_at, instant(eta).timestamp())
            began = time.time() - (time.monotonic() - delivery.started_at)
            self.waits[delivery.queue].add(max(0.0, began - ready_at))
