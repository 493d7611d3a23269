"""The inbox for any kombu transport: it asks each queue in turn."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from backbeat.brokers.inbox import Demand, Inbox
from backbeat.brokers.republishing import copy_for_fate, from_kombu, to_delivery
from backbeat.protocol.deliveries import Delivery, Fate

logger = logging.getLogger("backbeat.broker")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1


class PollingInbox(Inbox):
    """Such transports have no leases and no delays: what is held, or not yet due, lives in this process."""

    _channel: Any = None

    def open(self, driver: Any, queues: Sequence[Any]) -> None:
        super().open(driver, queues)
        self._channel = driver.connection.channel()
        self._longest_pause = driver.connection.transport_options.get("polling_interval") or _LONGEST_PAUSE
        self._pause = self._poll_at = 0.0
        self._turn = 0
        self._come_due: list[Delivery] = []

    def exchange(self, demand: Demand, flush: bool) -> None:
        self.flush()
        if self._come_due and demand.room:
            due, self._come_due = self._come_due[: demand.room], self._come_due[demand.room :]
            self.receive(due)
        elif demand.worth_a_trip and time.monotonic() >= self._poll_at:
            arrivals = self._fetch(demand.room)
            self._pause = 0 if arrivals else min(max(2 * self._pause, _FIRST_PAUSE), self._longest_pause)
            self._poll_at = time.monotonic() + self._pause
            self.loop.wake_at(self._poll_at)
            self.receive(arrivals)

    def _fetch(self, room: int) -> list[Delivery]:
        arrivals: list[Delivery] = []
        names, misses = list(self.queues), 0
        while len(arrivals) < room and misses < len(names):
            self._turn += 1
            name = names[self._turn % len(names)]
            try:
                raw = self._channel.basic_get(name)
            except (ValueError, KeyError, TypeError) as error:
                logger.error("The transport dropped an item of queue %s that was not a message: %r", name, error)
                raw = None
            misses = 0 if raw is not None else misses + 1
            if raw is not None:
                held = self._channel.message_to_python(raw)
                arrivals.append(to_delivery(held, name, from_kombu(held)))
        return arrivals

    def flush(self) -> None:
        settled, self.unreported = self.unreported, []
        for delivery in settled:
            if delivery.tag.channel is not self._channel:
                continue  # The connection that it came on gave it back.
            if delivery.fate is Fate.DELAY:
                self.loop.timer.call_after(delivery.due - time.time(), self._release, (delivery,))
                continue
            if delivery.fate is not Fate.DONE:
                self.driver.publish([copy_for_fate(delivery, self.queues)])
            delivery.tag.ack()

    def _release(self, delayed: Delivery) -> None:
        if self.driver and delayed.tag.channel is self._channel:
            self._come_due.append(Delivery(delayed.tag, delayed.queue, delayed.message, delayed.deaths))

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            self.driver.connection.maybe_close_channel(channel)
        super().close()
        self.on_loss()
