"""What a store holds. Every time and every length here is in microseconds.

A record is stored as a JSON list of its fields, so their order is part of the store's format.
"""

from dataclasses import dataclass, field
from hashlib import sha1
from typing import Any, ClassVar, Literal, NamedTuple, Self

import orjson

from backbeat.beat.stores.base import ABSENT

Outcome = Literal["sent", "running", "succeeded", "failed", "skipped", "missed"]
#: outbox: claimed, and perhaps not published. queued: with the broker. running: under a worker's lease.
#: lost: given up on, but free to run if its message turns up. closed: never to run again.
Stage = Literal["outbox", "queued", "running", "lost", "closed"]

AT_ONCE = 1
#: As a definition's `code`: the job is written wrongly. No process has such code, so none sends it.
FAULTY = "faulty"


class Record:
    """One row. `revision` is the one that it was read at: a write succeeds only if that still stands."""

    __slots__ = ("revision",)
    kind: ClassVar[str]

    def __post_init__(self) -> None:
        self.revision: str | None = ABSENT

    @property
    def key(self) -> str:
        raise NotImplementedError

    def index(self) -> tuple[int | None, str | None, int | None]:
        """When a beat must next look at this; and for history, its job and its place in time."""
        return None, None, None

    def dump(self) -> str:
        return orjson.dumps([*vars(self).values()], default=list).decode()

    @classmethod
    def load(cls, fields: list[Any]) -> Self:
        return cls(*fields)


class Definition(NamedTuple):
    """What a job is, as data, so that any node can send it."""

    task: str
    words: str
    #: The `timezone` setting under which the job was defined.
    zone: str
    #: JSON; or None for a part that only the code can supply, which `code` then identifies.
    schedule: str | None
    call: str | None
    exclude: list[str] | None
    code: str = ""
    #: The rest of a `fixed_delay` job; 0 for any other.
    delay: int = 0
    overlap: str = "allow"
    missed: str = "once"
    deadline: int = 0
    jitter: int = 0
    start_at: int | None = None
    end_at: int | None = None
    pause_after_failures: int = 0

    @property
    def is_faulty(self) -> bool:
        return self.code == FAULTY

    @property
    def exclusive(self) -> bool:
        return self.overlap != "allow" or self.delay > 0


@dataclass
class Job(Record):
    kind = "job"

    name: str
    owner: Literal["code", "live"]
    definition: Definition
    #: Where an interval counts from.
    anchor: int
    #: The earliest slot that is not yet accounted for, and when it is due, which jitter makes later.
    next: int | None = None
    due: int | None = None
    #: Slots that are accounted for and wait to be sent, each with whether a person asked for it.
    backlog: list[tuple[int, bool]] = field(default_factory=list)
    #: The runs that hold back the next one.
    active: list[str] = field(default_factory=list)
    paused_at: int | None = None
    pause_reason: str | None = None
    #: The start and end of a pause that is over, and whose slots are not yet accounted for.
    past_pause: tuple[int, int] | None = None
    #: When the job left the code. Its state stays, in case it returns.
    retired_at: int | None = None
    #: Why its slots cannot be worked out.
    problem: str | None = None
    #: The latest slots that did not run, while more may join them: the first, a count, the outcome and the reason.
    stretch: tuple[int, int, Outcome, str] | None = None
    #: The first and last of a series of slots whose runs finished, and whose history has since been dropped.
    finished: tuple[int, int] | None = None
    rows_since_trim: int = 0
    last: int | None = None
    lateness: int | None = None
    ended_at: int | None = None
    succeeded_at: int | None = None
    runs: int = 0
    missed: int = 0
    failures: int = 0
    #: The earliest and latest slots whose runs succeeded, and whose history has since been dropped.
    forgotten: tuple[int, int] | None = None

    @property
    def key(self) -> str:
        return self.name

    def index(self) -> tuple[int | None, None, None]:
        if self.retired_at is not None:
            return None, None, None
        if self.backlog and not self.active and not self.problem:
            return AT_ONCE, None, None
        return (self.due if self.paused_at is None else None), None, None

    @classmethod
    def load(cls, fields: list[Any]) -> Self:
        name, owner, definition, *state = fields
        return cls(name, owner, Definition(*definition), *state)

    def due_time(self, slot: int) -> int:
        """The slot plus its jitter, which depends on nothing but the job and the slot."""
        jitter = self.definition.jitter
        return slot + int(_digest(self.name, slot)[:15], 16) % jitter if jitter else slot

    def move_to(self, slot: int | None) -> None:
        end = self.definition.end_at
        if slot is None or (end is not None and slot > end):
            self.next = self.due = None
        else:
            self.next, self.due = slot, None if self.definition.is_faulty else self.due_time(slot)


@dataclass
class Run(Record):
    """A row of history: one run, or a stretch of slots that did not run. In the stage "outbox" it is also that."""

    kind = "run"

    id: str
    job: str
    slot: int
    recorded_at: int
    stage: Stage
    outcome: Outcome
    #: The end of its lease, or the time of the next look at it.
    wake: int | None = None
    reason: str | None = None
    until: int | None = None
    count: int = 1
    queue: str | None = None
    failed_sends: int = 0
    #: Since when a worker could have taken it, and until when one is known to hold it.
    ready_at: int = 0
    held_until: int = 0
    #: Looks in a row that found no sign of it.
    absences: int = 0
    overdue: bool = False
    replaced: bool = False
    worker: str | None = None
    #: Tells one beginning from another.
    token: str | None = None
    started_at: int | None = None
    finished_at: int | None = None

    @property
    def key(self) -> str:
        return self.id

    def index(self) -> tuple[int | None, str, int]:
        return self.wake, self.job, self.recorded_at

    @property
    def was_sent(self) -> bool:
        return not self.id.startswith("-")


@dataclass
class Presence(Record):
    """One beat's sign of life."""

    kind = "beat"

    id: str
    node: str
    version: str
    alive_until: int = 0
    stopped: bool = False
    #: When it last was a sender, rather than standing by.
    sending_at: int = 0

    def is_alive(self, now: int) -> bool:
        return self.alive_until > now and not self.stopped

    @property
    def key(self) -> str:
        return self.id


@dataclass
class Release(Record):
    """Which version of the code's schedule is in force."""

    kind = "release"
    KEY: ClassVar[str] = "current"

    #: The versions that have been seen, oldest first.
    versions: list[str] = field(default_factory=list)
    current: str | None = None
    #: Whether every job has been brought into line with it.
    installed: bool = False
    #: Jobs in the code whose names are taken by live jobs.
    shadowed: list[str] = field(default_factory=list)
    #: Jobs that have left the code, and whose state is still kept.
    retired: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        return self.KEY


def task_id_of(app: str, job: str, slot: int) -> str:
    """The id of a slot's run: the same on every node, and at every send.

    It is shaped as a version 7 UUID, whose leading time keeps new rows together in a store's index.
    """
    time, digits = f"{slot // 1000 % 2**48:012x}", _digest(f"{app}\0{job}", slot)
    return f"{time[:8]}-{time[8:]}-7{digits[:3]}-a{digits[3:6]}-{digits[6:18]}"


def _digest(text: str, slot: int) -> str:
    return sha1(f"{text}\0{slot}".encode(), usedforsecurity=False).hexdigest()
