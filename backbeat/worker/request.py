"""A delivery as signals, steps and remote control see it."""

import time
from functools import cached_property
from typing import TYPE_CHECKING, Any

from backbeat.app.request import Request
from backbeat.protocol.deliveries import Delivery, Fate

if TYPE_CHECKING:
    from backbeat.app.runner import Runner


class WorkerRequest(Request):
    """Has the fields of `task.request`, and those that only the worker knows."""

    def __init__(self, delivery: Delivery, runner: "Runner") -> None:
        super().__init__(delivery.message.headers, delivery.message.properties)
        del self.args, self.kwargs  # Decoded only if they are asked for.
        self._delivery, self._runner = delivery, runner
        self.hostname, self.queue, self.deaths = runner.hostname, delivery.queue, delivery.deaths
        self.name = self.task_name = self.shadow or delivery.name
        self.type = delivery.name
        self.task_id = delivery.id
        self.worker_pid = delivery.pid
        self.acknowledged = delivery.fate is Fate.DONE
        #: Seconds since the epoch, or None while it waits.
        self.time_start = time.time() - (time.monotonic() - delivery.started_at) if delivery.started_at else None

    @cached_property
    def args(self) -> Any:
        return self._runner.arguments_of(self._delivery.message)[0]

    @cached_property
    def kwargs(self) -> dict[str, Any]:  # type: ignore[override]
        return self._runner.arguments_of(self._delivery.message)[1]

    def info(self) -> dict[str, Any]:
        names = ("id", "name", "args", "kwargs", "type", "hostname", "time_start", "acknowledged", "delivery_info")
        return {name: getattr(self, name) for name in (*names, "worker_pid")}
