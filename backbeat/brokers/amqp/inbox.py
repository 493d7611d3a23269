"""The inbox for RabbitMQ, where an open channel is the lease."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from kombu import Exchange, Queue
from kombu.exceptions import OperationalError

from backbeat.brokers.amqp.forwarding import Forwarder
from backbeat.brokers.amqp.frames import DeliveryAssembler, acknowledgement
from backbeat.brokers.amqp.subscriptions import Subscriptions
from backbeat.brokers.inbox import Demand, Inbox
from backbeat.brokers.republishing import revived, to_delivery
from backbeat.protocol.deliveries import Delivery, Fate
from backbeat.protocol.messages import DEATHS, SENT_AT, Message, Outgoing, Route, new_id

logger = logging.getLogger("backbeat.broker")

_RABBITMQ_CONSUMER_TIMEOUT = 1800
_TEND_EVERY = 0.4
_PAUSE_AFTER_FAILED_RETAKE = 60.0
_ORPHANS_KEPT = 60.0
_COPY = "backbeat-copy"


class AmqpInbox(Inbox):
    """RabbitMQ does not count deliveries, and ends one that lasts too long. Both are met by *retaking*:

    a copy with one more death goes into a queue of this worker's own and is fetched from there,
    and the original is acknowledged. If the worker dies, the copy expires into the task's queue.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        options = self.broker.conf.broker_transport_options
        self._retake_after = min(options.get("consumer_timeout", math.inf), _RABBITMQ_CONSUMER_TIMEOUT) / 3
        #: By tag, in the order of arrival, with the time of each.
        self._held: dict[int, tuple[Delivery, float]] = {}
        #: Held on a connection that was lost. If one is delivered here again, it takes the new tag.
        self._orphans: dict[tuple[object, ...], tuple[Delivery, float]] = {}
        self._arrivals: list[Delivery] = []
        self._to_retake: list[Delivery] = []
        self._forwarder = Forwarder(self.broker, self.loop, self._on_forwarded)
        self._forwarding: set[Delivery] = set()
        self._retake_from = 0.0

    def open(self, driver: Any, queues: Sequence[Any]) -> None:
        super().open(driver, queues)
        self._connection = driver.connection.connection
        self._channel = driver.connection.channel()
        self._channel.auto_decode = False
        self._connection.assemblers[self._channel.channel_id] = DeliveryAssembler(self._on_delivery)
        self._subscriptions = Subscriptions(self._channel, self.queues, self._hold)
        self._own_queue = _own_queue()
        self._tend_at = 0.0

    def _on_delivery(self, consumer: str, tag: int, redelivered: bool, message: Message) -> None:
        self._hold(self._subscriptions.note_delivery(consumer, tag), tag, redelivered, message)

    def _hold(self, queue: str, tag: int, redelivered: bool, message: Message) -> None:
        if (
            self._orphans
            and (redelivered or DEATHS in message.headers)
            and (orphan := self._orphans.pop(_identity(message), None))
        ):
            delivery = orphan[0]
            delivery.tag = tag
            if delivery.fate is not None and delivery not in self.unreported and delivery not in self._forwarding:
                self.unreported.append(delivery)
        else:
            delivery = to_delivery(tag, queue, message)
            delivery.deaths += redelivered
            (self._to_retake if redelivered and "id" in message.headers else self._arrivals).append(delivery)
        self._held[tag] = delivery, time.monotonic()

    def exchange(self, demand: Demand, flush: bool) -> None:
        if (now := time.monotonic()) >= self._tend_at:
            self._tend(now)
        if self._arrivals or self._to_retake:
            self._pass_on()
            self.loop.bell.ring()  # The demand has changed.
            return
        reporting = self.unreported if flush or demand.worth_a_trip else []
        self._subscriptions.trim(demand, reporting)
        if reporting:
            self.flush()
        self._subscriptions.extend(demand)
        if self._arrivals or self._to_retake or self._connection.frames.has_data:
            self.loop.call_soon(self._read_on, self._connection)

    def _read_on(self, connection: Any) -> None:
        if self.driver and connection is self._connection:
            connection.read_available()

    def _pass_on(self) -> None:
        redelivered = list(self._to_retake)
        self._retake(redelivered)
        del self._to_retake[: len(redelivered)]  # Only now, so that `close` finds them if the connection breaks.
        arrivals, self._arrivals = [each for each in redelivered if each.fate is None] + self._arrivals, []
        self.receive(arrivals)

    def _tend(self, now: float) -> None:
        self._tend_at = now + _TEND_EVERY
        self.loop.wake_at(self._tend_at)
        self._connection.read_available()
        self._connection.heartbeat_tick(rate=3)
        if self._orphans:
            self._orphans = {
                key: (delivery, now if delivery.fate is None else since)
                for key, (delivery, since) in self._orphans.items()
                if now - since < _ORPHANS_KEPT
            }
        self._retake(
            [each for each, since in self._held.values() if now - since > self._retake_after and not each.fate]
        )

    def flush(self) -> None:
        settled, self.unreported = [each for each in self.unreported if each.tag is not None], []
        done = [each.tag for each in settled if each.fate is Fate.DONE]
        if to_copy := [each for each in settled if each.fate is not Fate.DONE]:
            self._forwarding.update(to_copy)
            self._forwarder.send(to_copy, self.queues)
        if done:
            self._acknowledge(done)

    def _on_forwarded(self, deliveries: list[Delivery]) -> None:
        self._forwarding.difference_update(deliveries)
        for delivery in deliveries:
            delivery.fate = Fate.DONE
        self.unreported += deliveries

    @property
    def owes_nothing(self) -> bool:
        return not self.unreported and not self._forwarding

    def _acknowledge(self, tags: list[int]) -> None:
        """One frame covers every tag that is older than the oldest still held."""
        held, channel = self._held, self._channel.channel_id
        released = {tag: held.pop(tag) for tag in tags}
        self._subscriptions.note_acknowledged(tags)
        oldest_held = next(iter(held), float("inf"))
        covered = max((tag for tag in tags if tag < oldest_held), default=0)
        frames = [acknowledgement(channel, tag, tag == covered) for tag in tags if tag >= covered]
        try:
            self._connection.transport.write(b"".join(frames))
        except OSError:
            held |= released
            raise
        self._connection.bytes_sent += 1

    def _retake(self, deliveries: list[Delivery]) -> None:
        """If the copies cannot be sent, the originals stay held: a death may then go uncounted, but nothing is lost."""
        if not deliveries or self._forwarder.outage.failures or time.monotonic() < self._retake_from:
            return
        own, by_key = self._own_queue, {new_id(): each for each in deliveries}
        own(self._channel).declare()
        copies = [
            Outgoing(revived(each.message, **{DEATHS: each.deaths + 1, _COPY: key}), Route(own.name, each.queue))
            for key, each in by_key.items()
        ]
        try:
            self.broker.publish(copies)
        except OperationalError as error:
            logger.warning("Deliveries are not counted or renewed for a minute. %s", error)
            self._retake_from = time.monotonic() + _PAUSE_AFTER_FAILED_RETAKE
            return
        originals = [each.tag for each in deliveries]
        while by_key and (copy := self._channel.basic_get(own.name)) is not None:
            if (delivery := by_key.pop(copy.headers.get(_COPY), None)) is None:
                self._channel.basic_ack(copy.delivery_tag)  # A repeat, from a send that was tried twice.
            else:
                delivery.tag = copy.delivery_tag
                self._held[delivery.tag] = delivery, time.monotonic()
        self._acknowledge(originals)
        for delivery in by_key.values():  # Its copy has gone back to the task's queue already.
            delivery.tag, delivery.fate = None, Fate.LOST

    def close(self) -> None:
        now, unseen = time.monotonic(), {*self._arrivals, *self._to_retake}
        for delivery, _ in self._held.values():
            delivery.tag = None
            if delivery in unseen:
                delivery.fate = Fate.RETURN
            self._orphans[_identity(delivery.message)] = delivery, now
        self._held, self._arrivals, self._to_retake = {}, [], []
        super().close()
        self.on_loss()


def _identity(message: Message) -> tuple[object, ...]:
    return *(str(message.headers.get(name)) for name in ("id", "task", "retries", SENT_AT)), hash(message.body)


def _own_queue() -> Any:
    name = f"backbeat.held.{new_id()}"
    arguments = {"x-message-ttl": 3000, "x-dead-letter-exchange": "", "x-expires": 3_600_000}
    return Queue(name, Exchange(name, "fanout", auto_delete=True), queue_arguments=arguments)
