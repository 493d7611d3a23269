"""The steps that report a worker's health: over HTTP, and to systemd."""

from functools import partial
from typing import TYPE_CHECKING

from backbeat.bootsteps import Health, StartStopStep
from backbeat.systemd import Notifier
from backbeat.web.endpoint import Endpoint
from backbeat.web.health import overall
from backbeat.worker.components import Pool

if TYPE_CHECKING:
    from backbeat.worker.worker import Worker


def checkup(worker: "Worker") -> dict[str, Health]:
    steps = worker.blueprint.health(worker)
    for label, health in worker.consumer.blueprint.health(worker.consumer).items():
        steps[f"Consumer.{label}" if label in steps else label] = health
    return steps


class Http(StartStopStep["Worker"]):
    """Serves health and metrics until the last task has finished."""

    belongs_to = "worker"
    requires = (Pool,)

    def reason(self, worker: "Worker") -> str:
        return f"at {worker.app.conf.worker_http}"

    def create(self, worker: "Worker") -> Endpoint:
        address = worker.app.conf.worker_http
        assert address
        return Endpoint(worker.app, address, worker.hostname, partial(checkup, worker), worker)


class Systemd(StartStopStep["Worker"]):
    """Sends the notices of a unit with `Type=notify`."""

    belongs_to = "worker"
    requires = (Pool,)

    def reason(self, worker: "Worker") -> str:
        return "NOTIFY_SOCKET is set"

    def create(self, worker: "Worker") -> Notifier:
        return Notifier(lambda: overall(checkup(worker)))

    def close(self, worker: "Worker") -> None:
        self.obj.stopping()
