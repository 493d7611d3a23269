"""`--autoscale`: growing the pool while it is full, and shrinking it after a quiet spell."""

from typing import TYPE_CHECKING, Any

from backbeat.bootsteps import Step
from backbeat.clock import SYSTEM_CLOCK, Clock
from backbeat.exceptions import ImproperlyConfigured
from backbeat.worker.components import Pool

if TYPE_CHECKING:
    from backbeat.worker.worker import Worker

_LOOK_EVERY = 0.2


class Scale:
    """Chooses sizes between `least` and `most`. A pool keeps one slot, to notice that work has come."""

    def __init__(self, most: int, least: int, keepalive: float, clock: Clock = SYSTEM_CLOCK) -> None:
        self.most, self.least = most, max(least, 1)
        self._keepalive = keepalive
        self._clock = clock
        self._quiet_since = clock.monotonic()
        self._peak = 0

    def size_for(self, size: int, busy: int) -> int:
        now, self._peak = self._clock.monotonic(), max(self._peak, busy)
        if busy >= size:
            size, self._quiet_since, self._peak = size + max(size // 2, 1), now, 0
        elif now - self._quiet_since >= self._keepalive:
            size, self._quiet_since, self._peak = self._peak + bool(self._peak), now, 0
        return min(max(size, self.least), self.most)


class Autoscaler(Step["Worker"]):
    belongs_to = "worker"
    requires = (Pool,)

    def __init__(self, worker: "Worker", autoscale: tuple[int, int] | None = None, **options: Any) -> None:
        self.enabled = self.enabled and autoscale is not None
        if self.enabled and autoscale:
            if not 0 <= autoscale[1] <= autoscale[0] or not autoscale[0] or worker.pool_name == "solo":
                raise ImproperlyConfigured("--autoscale takes MAX,MIN, such as 10,3, and a pool other than solo.")
            worker.autoscaler = Scale(*autoscale, worker.app.conf.worker_autoscale_keepalive)
            worker.concurrency = worker.autoscaler.least

    def reason(self, worker: "Worker") -> str:
        return "--autoscale is given" if self.enabled else "--autoscale is not given"

    def start(self, worker: "Worker") -> None:
        self._entry = worker.loop.timer.call_repeatedly(_LOOK_EVERY, self._look, (worker,))

    def _look(self, worker: "Worker") -> None:
        assert worker.autoscaler
        pool = worker.pool
        if (size := worker.autoscaler.size_for(pool.concurrency, len(pool.running))) != pool.concurrency:
            pool.resize(size)

    def close(self, worker: "Worker") -> None:
        self._entry.cancel()

    def info(self, worker: "Worker") -> dict[str, Any]:
        assert worker.autoscaler
        scale = worker.autoscaler
        return {"autoscaler": {"max": scale.most, "min": scale.least, "current": worker.pool.concurrency}}
