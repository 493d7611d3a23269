"""A message while one worker holds it, and what becomes of it."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from backbeat.protocol.messages import Message, is_label, new_id


class Fate(Enum):
    """How a delivery is settled. Each has exactly one."""

    DONE = "done"  # Remove it from the broker.
    RETURN = "return"  # Give it back, through no fault of its own.
    BLAME = "blame"  # Give it back, and count that its process died.
    DELAY = "delay"  # Keep it in the broker until `Delivery.due`.
    REQUEUE = "requeue"  # The same, for a task that asked: it comes back marked as redelivered.
    PARK = "park"  # Keep it as a dead letter, with `Delivery.reason`.
    LOST = "lost"  # The broker has taken it back already.


#: The fates that keep a message in the broker until `Delivery.due`.
WAITING = (Fate.DELAY, Fate.REQUEUE)


@dataclass(slots=True, eq=False)
class Delivery:
    """Held from its arrival, in line once it has `queued_at`, running from `started_at`, and settled by a `fate`."""

    #: The broker's handle on it.
    tag: Any
    queue: str
    #: Where the broker's data was no message at all, this is `UNREADABLE` and `reason` says why.
    message: Message
    #: How many earlier deliveries ended in a dead process.
    deaths: int = 0
    reason: str = ""
    fate: Fate | None = None
    #: Seconds since the epoch.
    due: float = 0.0
    soft_limit: float | None = None
    hard_limit: float | None = None
    #: Readings of the monotonic clock.
    queued_at: float = 0.0
    started_at: float = 0.0
    #: Whether its rate limit has given it a turn.
    has_turn: bool = False
    #: The process that runs it.
    pid: int | None = None
    #: The signal with which its run was told to end, if it was.
    terminated_by: int | None = None

    @property
    def id(self) -> str:
        task_id: str = self.message.headers["id"]
        return task_id

    @property
    def name(self) -> str:
        name: str = self.message.headers["task"]
        return name

    @property
    def is_in_line(self) -> bool:
        """Whether it waits for a slot of the pool."""
        return bool(self.queued_at) and not self.started_at

    @property
    def deaths_to_write(self) -> int | None:
        """The count that it goes back with; None if its fate adds nothing."""
        return {Fate.BLAME: self.deaths + 1, Fate.REQUEUE: self.deaths}.get(self.fate or Fate.DONE)

    def as_dead_letter(self, now: float) -> "DeadLetter":
        headers = self.message.headers
        letter_id = _label(headers.get("id")) or new_id()
        return DeadLetter(letter_id, _label(headers.get("task")), self.reason, self.deaths + 1, self.queue, now)

    def __str__(self) -> str:
        return f"{self.message.headers.get('shadow') or self.name}[{self.id}]"


UNREADABLE = Message({}, b"", "", "", {})


class DeadLetter(NamedTuple):
    """A message that was parked rather than run. Its id is the task's, or a new one if it had none."""

    id: str
    task: str | None
    reason: str
    deliveries: int
    queue: str
    #: Seconds since the epoch.
    parked_at: float
    #: The whole message, in kombu's JSON envelope if it was readable.
    message: bytes = b""


def _label(value: Any) -> str | None:
    return value if is_label(value) else None
