"""A worker's side of a broker: deliveries come in, and their fates go out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from backbeat.loop import Loop
from backbeat.protocol.deliveries import Delivery, Fate
from backbeat.storage.lending import Lender

if TYPE_CHECKING:
    from backbeat.brokers.broker import Broker


class Demand(NamedTuple):
    """How many more deliveries a worker wants."""

    room: int
    #: Slots of the pool that have nothing to run.
    idle: int
    #: How many the worker likes to hold beyond its slots. This is 0 unless tasks are short.
    slack: int

    @property
    def worth_a_trip(self) -> bool:
        return self.room > (0 if self.idle else self.slack // 2)


NOTHING = Demand(0, 0, 0)


class Inbox(ABC):
    """Lives as long as the worker, across connections. Only the loop's thread may use it.

    All its network calls are made in `open`, `exchange`, `flush` and `close`, so broker faults surface there.
    `receive` is given arrivals; `on_loss` is called when held deliveries may have gone to other workers.
    """

    def __init__(
        self, broker: "Broker", loop: Loop, receive: Callable[[list[Delivery]], None], on_loss: Callable[[], None]
    ) -> None:
        self.broker = broker
        self.loop = loop
        self.receive = receive
        self.on_loss = on_loss
        #: kombu queues, by name.
        self.queues: dict[str, Any] = {}
        #: Settled deliveries that the broker has not been told of.
        self.unreported: list[Delivery] = []
        self.driver: Any = None

    def settle(self, delivery: Delivery, fate: Fate) -> None:
        """The one place where a delivery is settled. A second fate is dropped."""
        if delivery.fate is None:
            delivery.fate = fate
            self.unreported.append(delivery)

    def open(self, driver: Any, queues: Sequence[Any]) -> None:
        """Begin on a new connection."""
        self.driver = driver
        self.queues = {}
        for queue in queues:
            self.add_queue(queue)

    def add_queue(self, queue: Any) -> None:
        self.driver.declare([queue])
        self.queues[queue.name] = queue

    def consuming_from(self, queue: Any) -> bool:
        return getattr(queue, "name", queue) in self.queues

    def remove_queue(self, name: str) -> None:
        self.queues.pop(name, None)

    @abstractmethod
    def exchange(self, demand: Demand, flush: bool) -> None:
        """Called on every turn. Fetch what is wanted; report fates on the way, or in any case with `flush`."""

    @abstractmethod
    def flush(self) -> None:
        """Report the fates now, and fetch nothing."""

    @property
    def owes_nothing(self) -> bool:
        """Whether the broker knows every fate."""
        return not self.unreported

    def close(self) -> None:
        """The connection is ending, or has ended. Fates that are unreported wait for the next."""
        self.driver = None

    def keep_alive(self, drivers: Lender[Any]) -> None:  # noqa: B027
        """Renew leases through a connection from `drivers`. Called from another thread while the loop is held up."""
