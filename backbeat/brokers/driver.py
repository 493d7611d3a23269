"""What Backbeat asks of one open connection, done with nothing but kombu's common interface."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from kombu.utils import fileno

from backbeat.brokers.inbox import Inbox
from backbeat.brokers.polling import PollingInbox
from backbeat.brokers.republishing import DEAD_QUEUE, as_dead_letter, revived
from backbeat.loop import Loop
from backbeat.protocol.deliveries import DeadLetter
from backbeat.protocol.messages import Message, Outgoing, Route

_POLL_INTERVAL = 0.1
_MESSAGES_A_POLL = 100
_MOST_REMEMBERED = 10_000


class Driver:
    """Works on any kombu transport. A transport that can do better names a subclass as its `Driver`."""

    Inbox: ClassVar[type[Inbox]] = PollingInbox

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.channel = connection.default_channel
        #: By identity, because kombu's entities are slow to hash. Holding each keeps its identity its own.
        self._declared: dict[int, Any] = {}

    def declare(self, entities: Sequence[Any]) -> None:
        """Declare queues and exchanges, once for each connection."""
        for entity in entities:
            if id(entity) not in self._declared:
                self._declare(entity)

    def _declare(self, entity: Any) -> None:
        entity(self.channel).declare()
        if len(self._declared) < _MOST_REMEMBERED:
            self._declared[id(entity)] = entity

    def publish(self, batch: Sequence[Outgoing]) -> None:
        """Return only when the broker has accepted every message."""
        channel = self.channel
        for outgoing in batch:
            self.declare(outgoing.route.declare)
            headers, body, content_type, encoding, properties = outgoing.message
            properties = {**properties, "delivery_info": {}}
            prepared = channel.prepare_message(
                body, properties.get("priority"), content_type, encoding, headers, properties
            )
            channel.basic_publish(prepared, exchange=outgoing.route.exchange, routing_key=outgoing.route.routing_key)

    def size(self, queue: Any) -> int:
        """How many messages are ready on a kombu queue."""
        self.declare([queue])
        return int(queue(self.channel).queue_declare().message_count)

    def purge(self, queue: Any) -> int:
        self.declare([queue])
        return int(self.channel.queue_purge(queue.name) or 0)

    def delayed(self, names: Collection[str], limit: int) -> list[Message]:
        """The first messages that wait to come due on these queues, where the broker lets them be seen."""
        return []

    def cautions(self) -> list[str]:
        """Ways in which this broker, as it is set up, may lose what it has accepted."""
        return []

    def serve_consumers(self, loop: Loop, hub: Any) -> Callable[[], None]:
        """Have the loop feed the connection's plain kombu consumers. Returns the function that ends this."""
        if hub is not None:
            return self._join(hub)
        entry = loop.timer.call_repeatedly(_POLL_INTERVAL, loop.call_soon, (self._poll_consumers,))
        return entry.cancel

    def _poll_consumers(self) -> None:
        with suppress(TimeoutError):
            for _ in range(_MESSAGES_A_POLL):
                if self.connection.connected:
                    self.connection.drain_events(timeout=0)

    def _join(self, hub: Any) -> Callable[[], None]:
        borrowed = _BorrowedHub(hub)
        self.connection.register_with_event_loop(borrowed)
        return borrowed.end

    def sever(self) -> None:
        """Make every later call on this broken connection fail at once, rather than wait for its time-out."""

    def close(self) -> None:
        with suppress(Exception):
            self.connection.close()

    def abandon(self) -> None:
        self.sever()
        self.close()

    def count_dead_letters(self) -> int:
        return self.size(DEAD_QUEUE)

    def dead_letters(self, limit: int) -> list[DeadLetter]:
        return [letter for _, (letter, _, _) in zip(range(limit), self._browse_dead(), strict=False)]

    def has_dead_letter(self, letter_id: str) -> bool:
        return any(letter.id == letter_id for letter, _, _ in self._browse_dead())

    def remove_dead_letter(self, letter_id: str, retry: bool) -> int:
        """Delete the letters with this id, after sending them again if `retry`, and count them."""
        removed = 0
        for letter, message, held in self._browse_dead():
            if letter.id == letter_id:
                if retry:
                    self.publish([Outgoing(revived(message), Route("", letter.queue))])
                held.ack()
                removed += 1
        return removed

    def _browse_dead(self) -> Iterator[tuple[DeadLetter, Message, Any]]:
        """Hold each dead letter in turn. Closing the channel gives back those that are not acknowledged."""
        self.declare([DEAD_QUEUE])
        with self.connection.channel() as channel:
            channel.auto_decode = False
            while (raw := channel.basic_get(DEAD_QUEUE.name)) is not None:
                held = channel.message_to_python(raw)
                yield *as_dead_letter(held), held


class _BorrowedHub:
    """The Hub as a transport sees it. It remembers what the transport adds, because kombu never takes that back."""

    def __init__(self, hub: Any) -> None:
        self._hub = hub
        self._descriptors: dict[int, Any] = {}
        self._entries: list[Any] = []
        self.on_tick: set[Callable[[], object]] = set()
        hub.on_tick.add(self._tick)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hub, name)

    def _tick(self) -> None:
        for callback in self.on_tick:
            callback()

    def add_reader(self, source: Any, callback: Callable[..., object], *args: Any) -> None:
        fd = fileno(source)
        if self._hub.readers.get(fd) != (callback, args):  # The Redis transport asks again on every turn.
            self._hub.add_reader(fd, callback, *args)
            self._descriptors[fd] = (callback, args)

    def call_repeatedly(self, *args: Any) -> Any:
        self._entries.append(self._hub.call_repeatedly(*args))
        return self._entries[-1]

    def end(self) -> None:
        self._hub.on_tick.discard(self._tick)
        for entry in self._entries:
            entry.cancel()
        for fd, reader in self._descriptors.items():
            if self._hub.readers.get(fd) == reader:
                self._hub.remove(fd)
