"""What every schedule has: Celery's `is_due`, and for the built-in ones, exact slots."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, ClassVar, NamedTuple, Self

from backbeat.schedules.zones import DAY, EARLIEST, EPOCH, MICROSECOND, to_microseconds, to_zone

NowFunction = Callable[[], datetime]


class schedstate(NamedTuple):
    """Whether a job is due, and in how many seconds to ask again."""

    is_due: bool
    next: float


class BaseSchedule:
    """A schedule that is asked, again and again, whether its job is due. A subclass defines `is_due`."""

    # The defaults are on the class, so that a subclass need not call `__init__`.
    nowfun: NowFunction | None = None
    app: Any = None
    relative = False
    #: The schedule's own zone, if it has one. `tz` is the zone in force.
    zone: tzinfo | None = None
    _default_zone: tzinfo | None = None
    #: Attributes that say where a schedule is used or how it was spelt, rather than what it means.
    _incidental: ClassVar[frozenset[str]] = frozenset({"app", "_default_zone", "_anchor"})

    def __init__(self, nowfun: NowFunction | None = None, app: Any = None, *, zone: str | tzinfo | None = None) -> None:
        self.nowfun = nowfun
        self.app = app
        if zone is not None:
            self.zone = to_zone(zone)

    def is_due(self, last_run_at: datetime) -> schedstate:
        raise NotImplementedError(f"{type(self).__name__} must define is_due(last_run_at)")

    def remaining_estimate(self, last_run_at: datetime) -> timedelta:
        """How long until the run after `last_run_at`; zero or less if that is due."""
        due, seconds = self.is_due(last_run_at)
        return timedelta(seconds=0 if due else seconds)

    def describe(self) -> str:
        """The schedule in words."""
        return f"whenever {type(self).__name__} says so"

    @property
    def tz(self) -> tzinfo:
        """The schedule's own zone, else the one that it was bound to, else its app's, else UTC."""
        return self.zone or self._default_zone or (UTC if self.app is None else to_zone(self.app.timezone))

    @tz.setter
    def tz(self, zone: str | tzinfo | None) -> None:
        self.zone = None if zone is None else to_zone(zone)

    @property
    def utc_enabled(self) -> bool:
        return self.app is None or bool(self.app.conf.enable_utc)

    def now(self) -> datetime:
        if self.nowfun is not None:
            return self.nowfun()
        now: datetime = datetime.now(UTC) if self.app is None else self.app.now()
        return now.astimezone(self.tz)

    def maybe_make_aware(self, dt: datetime, naive_as_utc: bool = True) -> datetime:
        """`dt` if it has a zone. A naive one is read as UTC, or else as the schedule's local time."""
        if dt.utcoffset() is not None:
            return dt
        return dt.replace(tzinfo=UTC).astimezone(self.tz) if naive_as_utc else dt.replace(tzinfo=self.tz)

    def to_local(self, dt: datetime) -> datetime:
        return self.maybe_make_aware(dt).astimezone(self.tz)

    def _with_zone(self, words: str) -> str:
        return words if self.zone is None else f"{words} ({self.zone})"

    def _meaning(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._incidental}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, BaseSchedule):
            return NotImplemented
        return self is other or (type(self) is type(other) and self._meaning() == other._meaning())

    def __hash__(self) -> int:
        return hash(type(self))

    def __getstate__(self) -> dict[str, Any]:
        # An app holds connections and locks. Whoever loads the schedule gives it one again.
        return {**vars(self), "app": None}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.describe()}>"


class SlotSchedule(BaseSchedule):
    """A schedule whose instants, its *slots*, are known beforehand. A subclass defines `next_after`."""

    _anchor: datetime | None = None

    def next_after(self, instant: datetime) -> datetime | None:
        """The first slot strictly later than an aware datetime; None if there is no other."""
        raise NotImplementedError(f"{type(self).__name__} must define next_after(instant)")

    @property
    def follows_slots(self) -> bool:
        """False for a subclass that decides in Celery's way when it is due, and so must be asked."""
        kind = type(self)
        return kind.is_due is SlotSchedule.is_due and (kind.remaining_estimate is SlotSchedule.remaining_estimate)

    def bound(self, *, zone: tzinfo, anchor: datetime) -> Self:
        """An equal copy for a job first seen at `anchor`, in `zone` unless it has a zone of its own.

        An interval counts from the anchor. A calendar has slots on both sides of it.
        """
        twin = self.__copy__()
        twin._default_zone = to_zone(zone)
        twin._anchor = EPOCH + to_microseconds(anchor) * MICROSECOND
        return twin

    def first_slot(self) -> datetime | None:
        """The slot of a job's first run."""
        return self.next_after(self._require_anchor())

    def last_at_or_before(self, instant: datetime) -> datetime | None:
        """The latest slot that is not later than `instant`."""
        # Look ever further back until some slot turns up, then halve the stretch that is left.
        high = EPOCH + to_microseconds(instant) * MICROSECOND
        furthest = high - (EPOCH + timedelta(seconds=EARLIEST))
        reach = timedelta(seconds=1)
        while (latest := self._first_within(high - min(reach, furthest), high)) is None:
            if reach >= furthest:
                return None
            reach *= 8
        while (later := self._first_within(latest, high)) is not None:
            middle = later + (high - later) / 2
            if (beyond := self._first_within(middle, high)) is None:
                latest, high = later, middle
            else:
                latest = beyond
        return latest

    def count_between(self, after: datetime, until: datetime) -> int:
        """How many slots are later than `after` and not later than `until`."""
        count = 0
        while (slot := self._first_within(after, until)) is not None:
            count, after = count + 1, slot
        return count

    def remaining_estimate(self, last_run_at: datetime) -> timedelta:
        slot = self.next_after(self.maybe_make_aware(last_run_at))
        # With no slot left, the answer need only be "not now".
        return timedelta(seconds=DAY) if slot is None else slot - self._utc_now()

    def is_due(self, last_run_at: datetime) -> schedstate:
        remaining = self.remaining_estimate(last_run_at).total_seconds()
        if remaining > 0:
            return schedstate(False, remaining)
        now = self._utc_now()
        following = self.next_after(now)
        wait = DAY if following is None else (following - now).total_seconds()
        return schedstate(not self._is_too_late(now), wait)

    def _is_too_late(self, now: datetime) -> bool:
        return False

    def _utc_now(self) -> datetime:
        return self.maybe_make_aware(self.now()).astimezone(UTC)

    def _first_within(self, after: datetime, until: datetime) -> datetime | None:
        slot = self.next_after(after)
        if slot is not None and to_microseconds(slot) <= to_microseconds(after):
            raise ValueError(f"{type(self).__name__}.next_after({after}) gave {slot}, which is not later")
        return slot if slot is not None and slot <= until else None

    def _require_anchor(self) -> datetime:
        if self._anchor is None:
            raise ValueError(f"{self!r} has no start yet: call bound(zone=..., anchor=...) first")
        return self._anchor
