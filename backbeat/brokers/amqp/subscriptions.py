"""Making RabbitMQ's push follow a worker's demand.

A consumer's prefetch is fixed when it subscribes. So a worker that wants fewer messages cancels,
and one that wants more subscribes anew. While the demand is steady, neither happens.

Two things are kept true: the credit of all consumers together is no more than the worker can
bear (`trim`), and while it has room, no queue is without credit (`extend`).
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from backbeat.brokers.amqp.frames import to_message
from backbeat.brokers.inbox import Demand
from backbeat.protocol.deliveries import Delivery
from backbeat.protocol.messages import Message

_LARGEST_PREFETCH = 65535


@dataclass(slots=True, eq=False)
class _Subscription:
    consumer: str
    #: How many more messages the server may push before one is acknowledged.
    credit: int


class Subscriptions:
    """One consumer for each of `queues`. `hold` is given the messages that are fetched rather than pushed."""

    def __init__(
        self, channel: Any, queues: Mapping[str, Any], hold: Callable[[str, int, bool, Message], None]
    ) -> None:
        self._channel = channel
        self._queues = queues
        self._hold = hold
        self._live: dict[str, _Subscription] = {}
        self._by_tag: dict[int, _Subscription] = {}
        self._names: list[str] = []
        self._serial = self._turn = 0

    def note_delivery(self, consumer: str, tag: int) -> str:
        """Count a pushed message, and return the name of its queue."""
        name = self._names[int(consumer.rpartition(".")[2])]  # From the tag, since the consumer may be cancelled.
        if (live := self._live.get(name)) and live.consumer == consumer:
            live.credit -= 1
            self._by_tag[tag] = live
        return name

    def note_acknowledged(self, tags: Sequence[int]) -> None:
        for tag in tags:
            if subscription := self._by_tag.pop(tag, None):
                subscription.credit += 1

    def trim(self, demand: Demand, settled: Sequence[Delivery]) -> None:
        """Cancel what would bring too much. Call this before acknowledging `settled`, which returns credit."""
        returning = Counter(self._by_tag.get(each.tag) for each in settled)
        inflow = sum(each.credit + returning[each] for each in self._live.values())
        bearable = demand.room + demand.slack + (len(self._queues) - 1 if demand.room else 0)
        for name in list(self._live):
            if inflow > bearable or name not in self._queues:
                self._cancel(name)

    def extend(self, demand: Demand) -> None:
        """See that every queue can deliver, if the worker has room."""
        if not demand.worth_a_trip:
            return
        dry = [name for name in self._queues if name not in self._live or self._live[name].credit <= 0]
        spare = demand.room - sum(each.credit for each in self._live.values())
        if not dry or not (demand.idle or spare > demand.slack // 2 or any(name not in self._live for name in dry)):
            return
        # With less room than queues, subscribing to all of them could bring more than fits.
        if spare < len(dry) and self._fetch_one(dry):
            return
        for name in dry:
            self._subscribe(name, min(max(spare // len(dry), 1), _LARGEST_PREFETCH))

    def _fetch_one(self, names: list[str]) -> bool:
        for _ in names:
            self._turn += 1
            name = names[self._turn % len(names)]
            if (got := self._channel.basic_get(name)) is not None:
                self._hold(
                    name, got.delivery_tag, got.delivery_info["redelivered"], to_message(got.properties, got.body)
                )
                return True
        return False

    def _subscribe(self, name: str, prefetch: int) -> None:
        self._cancel(name)
        if name not in self._names:
            self._names.append(name)
        self._serial += 1
        self._live[name] = _Subscription(f"backbeat.{self._serial}.{self._names.index(name)}", prefetch)
        self._channel.basic_qos(0, prefetch, False)
        self._channel.basic_consume(name, self._live[name].consumer, arguments=self._queues[name].consumer_arguments)

    def _cancel(self, name: str) -> None:
        if subscription := self._live.pop(name, None):
            self._channel.basic_cancel(subscription.consumer)
