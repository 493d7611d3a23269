"""Brokers on which Backbeat keeps the books itself: a message is taken and leased in one atomic step.

A worker has one lease for all that it holds. While it lives it renews that; once the lease
has run out, any worker gives its messages back to their queues and counts a death on each.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from kombu.exceptions import DecodeError

from backbeat.brokers.driver import Driver
from backbeat.brokers.inbox import Demand, Inbox
from backbeat.brokers.refusals import Unroutable
from backbeat.outage import LONGEST_PAUSE
from backbeat.protocol import envelopes
from backbeat.protocol.deliveries import UNREADABLE, DeadLetter, Delivery, Fate
from backbeat.protocol.messages import DEATHS, Message, Outgoing, new_id
from backbeat.storage.lending import Lender

logger = logging.getLogger("backbeat.broker")

_NEVER = float("inf")
_LONGEST_BETWEEN_RENEWALS = 1.0


class Holder:
    """A worker, as the broker knows it. `seconds` is the length of its lease."""

    def __init__(self, seconds: float) -> None:
        self.name = new_id()
        self.seconds = seconds
        #: How many messages it has asked for, ever; a source of tags that never repeat.
        self.asked = 0


class Item(NamedTuple):
    """A message for one queue, with the seconds that it must wait first."""

    queue: str
    priority: int
    wait: float
    envelope: bytes


#: A tag, a queue, an envelope, and (if it has been back, and the envelope does not say) its deaths.
Claim = tuple[Any, str, bytes, int | None]


class Queues(ABC):
    """The atomic steps that a leasing broker provides. Each raises StorageError while it cannot."""

    #: How often to look for work without being woken.
    poll_interval: float

    @abstractmethod
    def put(self, items: Sequence[Item]) -> None: ...

    @abstractmethod
    def exchange(
        self, holder: Holder, settled: Sequence[Delivery], names: Sequence[str], want: int
    ) -> tuple[list[Claim], float]:
        """Apply the fates of what `holder` still holds, release due delays, and lease up to `want` messages.

        Also returns the seconds until the next delay is due, which may be infinite.
        """

    @abstractmethod
    def renew(self, holder: Holder, names: Sequence[str], reap: bool) -> int:
        """Extend the lease, and count what it covers. With `reap`, give back what expired leases held."""

    @abstractmethod
    def held_by(self, holder: Holder) -> Collection[Any]: ...

    @abstractmethod
    def watch(self) -> int | None:
        """A descriptor that becomes readable when work may have come since the last `peek`."""

    @abstractmethod
    def acknowledge_wake(self) -> None: ...

    @abstractmethod
    def peek(self, names: Sequence[str]) -> float:
        """The seconds until there is something to take or to release: 0 for now, and maybe infinite."""

    @abstractmethod
    def delayed(self, names: Collection[str], limit: int) -> list[bytes]:
        """Those of the first `limit` delayed envelopes that are for these queues."""

    @abstractmethod
    def dead_letters(self, limit: int) -> list[DeadLetter]: ...

    @abstractmethod
    def count_dead_letters(self) -> int: ...

    @abstractmethod
    def has_dead_letter(self, letter_id: str) -> bool: ...

    @abstractmethod
    def remove_dead_letter(self, letter_id: str, retry: bool) -> int: ...


class LeasedInbox(Inbox):
    """The lease belongs to the worker, not to a connection, so a reconnection repeats no task."""

    _queues: Queues

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._holder = Holder(self.broker.conf.worker_lease)
        self._renew_every = min(self._holder.seconds / 5, _LONGEST_BETWEEN_RENEWALS)
        self._held: dict[Any, Delivery] = {}
        self._names: list[str] = []
        #: Whether a trip might bring messages; and whether the broker has said so since the last turn.
        self._maybe_work = self._rang = False
        # Readings of the monotonic clock: the last renewal, and when each duty is next due.
        self._renewed_at = self._renew_at = self._reap_from = self._peek_at = 0.0
        self._release_at = self._alarm_at = _NEVER
        self._alarm: Any = None
        self._watched: int | None = None

    def open(self, driver: Any, queues: Sequence[Any]) -> None:
        super().open(driver, queues)
        self._queues = driver.channel.queues
        self._rotates = driver.connection.transport_options.get("queue_order_strategy") != "priority"
        self._names = list(self.queues)
        self._maybe_work, self._rang = True, False
        self._renew_at = self._peek_at = 0.0
        self._release_at = self._alarm_at = _NEVER
        self._watched = self._queues.watch()
        if self._watched is not None:
            self.loop.add_reader(self._watched, self._on_ring)
        self._hold_off_reaping(time.monotonic())
        self._renew(time.monotonic())

    def add_queue(self, queue: Any) -> None:
        super().add_queue(queue)
        self._names, self._maybe_work = list(self.queues), True

    def remove_queue(self, name: str) -> None:
        super().remove_queue(name)
        self._names = list(self.queues)

    def _on_ring(self) -> None:
        self._rang = self._maybe_work = True

    def exchange(self, demand: Demand, flush: bool) -> None:
        now = time.monotonic()
        if self._rang:
            self._rang = False
            self._queues.acknowledge_wake()
        if now >= self._renew_at:
            self._renew(now)
        if now >= self._peek_at:
            self._peek(now)
        releasing = now >= self._release_at
        want = demand.room if (self._maybe_work or releasing) and demand.worth_a_trip else 0
        if want or releasing or (flush and self.unreported):
            self._trade(want)
        wake_at = min(self._renew_at, self._peek_at, self._release_at)
        if wake_at < self._alarm_at or self._alarm_at <= now:
            self._set_alarm(wake_at)

    def flush(self) -> None:
        self._trade(0)

    def _trade(self, want: int) -> None:
        settled = self.unreported
        if self._rotates and len(self._names) > 1 and want:
            self._names.append(self._names.pop(0))
        claims, wait = self._queues.exchange(self._holder, settled, self._names, want)
        self.unreported = []
        self._release_at = time.monotonic() + wait
        for delivery in settled:
            self._held.pop(delivery.tag, None)
        if claims:
            self.receive([self._hold(*claim) for claim in claims])
        if len(claims) < want:
            self._peek(time.monotonic())
        if want and self._maybe_work:
            self.loop.bell.ring()  # What came may all have been delayed or parked, and left room for more.

    def _hold(self, tag: Any, queue: str, envelope: bytes, deaths: int | None) -> Delivery:
        try:
            message, written = envelopes.unwrap(envelope)
            if (deaths := written if deaths is None else deaths) is not None:
                message.headers[DEATHS] = deaths
            delivery = Delivery(tag, queue, message, deaths or 0)
        except DecodeError as error:
            delivery = Delivery(tag, queue, UNREADABLE, deaths or 0, str(error))
        self._held[tag] = delivery
        return delivery

    def _peek(self, now: float) -> None:
        wait = self._queues.peek(self._names)
        self._maybe_work = wait <= 0
        self._release_at = min(self._release_at, now + wait) if self._maybe_work else now + wait
        self._peek_at = now + self._queues.poll_interval

    def _set_alarm(self, when: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at, self._alarm = when, self.loop.wake_at(when)

    def _renew(self, now: float) -> None:
        count = self._queues.renew(self._holder, self._names, now >= self._reap_from and not self._lapsed(now))
        if self._lapsed(answered := time.monotonic()):
            self._hold_off_reaping(answered)
        self._renewed_at, self._renew_at = now, now + self._renew_every
        if count != len(self._held):
            self._reconcile()

    def _lapsed(self, now: float) -> bool:
        return bool(self._renewed_at) and now - self._renewed_at > self._holder.seconds / 2

    def _hold_off_reaping(self, now: float) -> None:
        """The broker may have been away, for the others too: give them time to reconnect and renew."""
        self._reap_from = now + min(self._holder.seconds / 3, 2 * LONGEST_PAUSE)

    def _reconcile(self) -> None:
        """Agree with the broker on what is held, after a lost reply or a lost lease."""
        theirs = set(self._queues.held_by(self._holder))
        lost = [self._held.pop(tag) for tag in self._held.keys() - theirs]
        for tag in theirs - self._held.keys():
            self._held[tag] = Delivery(tag, "", UNREADABLE)
            self.settle(self._held[tag], Fate.RETURN)
        if unsettled := [delivery for delivery in lost if delivery.fate is None]:
            logger.warning("The lease on %d tasks was lost, so they may run on another worker too.", len(unsettled))
            for delivery in unsettled:
                delivery.fate = Fate.LOST
            self.on_loss()

    def keep_alive(self, drivers: Lender[Any]) -> None:
        if self._held and time.monotonic() - self._renewed_at > 1.5 * self._renew_every:
            asked_at = time.monotonic()
            drivers.use(lambda driver: driver.channel.queues.renew(self._holder, list(self.queues), False))
            self._renewed_at = asked_at

    def close(self) -> None:
        if self._watched is not None:
            self.loop.remove(self._watched)
            self._watched = None
        if self._alarm:
            self._alarm.cancel()
        super().close()


class LeasedDriver(Driver):
    """For a kombu channel that has `queues`."""

    Inbox = LeasedInbox

    def publish(self, batch: Sequence[Outgoing]) -> None:
        items, declared = [], None
        for outgoing in batch:
            message, route = outgoing.message, outgoing.route
            if route.declare is not declared:
                self.declare(declared := route.declare)
            names = self.channel._lookup(route.exchange, route.routing_key) if route.exchange else (route.routing_key,)
            if not names:
                raise Unroutable.to(route.exchange, route.routing_key)
            envelope = envelopes.wrap(message, route)
            wait = outgoing.due and outgoing.due - time.time()
            for name in names:
                items.append(Item(name, message.properties.get("priority") or 0, wait, envelope))
        self.channel.queues.put(items)

    def delayed(self, names: Collection[str], limit: int) -> list[Message]:
        return [envelopes.unwrap(envelope)[0] for envelope in self._queues.delayed(names, limit)]

    def dead_letters(self, limit: int) -> list[DeadLetter]:
        return self._queues.dead_letters(limit)

    def count_dead_letters(self) -> int:
        return self._queues.count_dead_letters()

    def has_dead_letter(self, letter_id: str) -> bool:
        return self._queues.has_dead_letter(letter_id)

    def remove_dead_letter(self, letter_id: str, retry: bool) -> int:
        return self._queues.remove_dead_letter(letter_id, retry)

    @property
    def _queues(self) -> Queues:
        queues: Queues = self.channel.queues
        return queues
