"""The Tasks step."""

import logging
from typing import TYPE_CHECKING, Any

from backbeat.bootsteps import Health, Step
from backbeat.outage import Outage
from backbeat.storage.lending import Lender
from backbeat.worker.consumer.connection import Connection
from backbeat.worker.pulse import Pulse

if TYPE_CHECKING:
    from backbeat.worker.consumer.consumer import Consumer

logger = logging.getLogger("backbeat.worker")


class Tasks(Step["Consumer"]):
    """Opens `consumer.task_consumer` on the connection, from which moment tasks arrive."""

    belongs_to = "consumer"
    requires = (Connection,)
    _stand_in: Pulse | None = None

    def start(self, consumer: "Consumer") -> None:
        inbox = consumer.task_consumer
        try:
            inbox.open(consumer.driver, consumer.controller.queues)
        except BaseException:
            inbox.close()
            raise
        if consumer.controller.runtime.needs_stand_in and self._stand_in is None:
            broker = consumer.app.broker
            own = Lender(broker.connect, broker.driver_class.abandon)
            interval, outage = min(broker.conf.worker_lease / 10, 1), Outage(logger, "Renewing leases")
            self._stand_in = Pulse(interval, lambda: inbox.keep_alive(own), consumer.loop, outage, own.close)

    def stop(self, consumer: "Consumer") -> None:
        consumer.task_consumer.close()

    def shutdown(self, consumer: "Consumer") -> None:
        if self._stand_in:
            self._stand_in.stop()

    def health(self, consumer: "Consumer") -> Health:
        if not consumer.dispatcher.fetching:
            return Health(False, "shutting down")
        return Health(True) if consumer.controller.queues else Health(False, "it consumes no queue")

    def info(self, consumer: "Consumer") -> dict[str, Any]:
        return {"prefetch_count": consumer.qos.value}
