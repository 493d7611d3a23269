"""When a local job is due.

A rate or a delay is a length of time, so it is kept on the monotonic clock, and setting the wall clock does
not move it. A cron slot or a datetime is a reading of the wall clock, and follows it.
"""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple, Protocol

from backbeat.clock import Clock
from backbeat.schedules import BaseSchedule, SlotSchedule, fixed_delay, fixed_rate
from backbeat.schedules.zones import MICROSECOND


class TriggerContext(NamedTuple):
    """What a trigger knows. The times are aware; the three of the last run are None before the first."""

    last_scheduled: datetime | None = None
    last_started: datetime | None = None
    last_completed: datetime | None = None


class Trigger(Protocol):
    """Decides each next time of a job. Any object with this method will do."""

    def next_execution(self, context: TriggerContext, /) -> datetime | None:
        """When to run next, or None to end the job. Asked at the start, and after each run."""
        raise NotImplementedError(f"{type(self).__name__} must define next_execution(context)")


class LastRun(NamedTuple):
    """How a run went. The times are readings of the wall clock."""

    scheduled: float
    started: float
    completed: float
    result: object
    error: BaseException | None
    cancelled: bool


class Timing:
    """Times here are seconds on whichever clock `now` reads."""

    __slots__ = ()
    on_wall_clock = True
    #: Whether the next time is known only when a run has ended. Such runs never overlap or fall behind.
    follows_runs = True
    runs_once = False

    def now(self, clock: Clock) -> float:
        return clock.time() if self.on_wall_clock else clock.monotonic()

    def first(self, now: float) -> float | None:
        raise NotImplementedError

    def take(self, due: float, now: float, most: int) -> tuple[Sequence[float], int, float | None]:
        """Of the slots from `due` until `now`: the latest `most`, how many there are, and the next one."""
        return (due,), 1, None

    def after_run(self, run: LastRun, now: float) -> float | None:
        return None


class Once(Timing):
    __slots__ = ("_time",)
    runs_once = True

    def __init__(self, moment: datetime) -> None:
        self._time = moment.timestamp()

    def first(self, now: float) -> float:
        return self._time


class Delay(Timing):
    __slots__ = ("_delay", "_initial_delay")
    on_wall_clock = False

    def __init__(self, schedule: fixed_delay) -> None:
        self._delay, self._initial_delay = schedule.seconds, schedule.initial_delay

    def first(self, now: float) -> float:
        return now + self._initial_delay

    def after_run(self, run: LastRun, now: float) -> float:
        return now + self._delay


class Rate(Timing):
    __slots__ = ("_initial_delay", "_origin", "_period", "_taken")
    on_wall_clock = follows_runs = False

    def __init__(self, schedule: fixed_rate) -> None:
        self._period, self._initial_delay = schedule.seconds, schedule.initial_delay
        self._origin, self._taken = 0.0, 0

    def first(self, now: float) -> float:
        self._origin = now + self._initial_delay
        return self._origin

    def take(self, due: float, now: float, most: int) -> tuple[Sequence[float], int, float]:
        origin, period, start = self._origin, self._period, self._taken
        end = self._taken = max(start, int((now - origin) / period)) + 1
        slots = [origin + number * period for number in range(max(start, end - most), end)]
        return slots, end - start, origin + end * period


class Calendar(Timing):
    __slots__ = ("_schedule", "_zone")
    follows_runs = False

    def __init__(self, schedule: SlotSchedule) -> None:
        self._schedule = schedule
        self._zone = schedule.zone or _machine_zone()

    def first(self, now: float) -> float | None:
        self._schedule = self._schedule.bound(zone=self._zone, anchor=to_utc(now))
        slot = self._schedule.first_slot()
        return None if slot is None else slot.timestamp()

    def take(self, due: float, now: float, most: int) -> tuple[Sequence[float], int, float | None]:
        schedule, start = self._schedule, to_utc(due)
        following = schedule.next_after(start)
        slots, count = [due], 1
        if following is not None and following.timestamp() <= now:
            end = to_utc(now)
            count += schedule.count_between(start, end)
            following, slots = schedule.next_after(end), []
            while len(slots) < min(count, most) and (slot := schedule.last_at_or_before(end)):
                slots.insert(0, slot.timestamp())
                end = slot - MICROSECOND
        return slots, count, None if following is None else following.timestamp()


class Triggered(Timing):
    __slots__ = ("_trigger",)

    def __init__(self, trigger: Trigger) -> None:
        self._trigger = trigger

    def first(self, now: float) -> float | None:
        return self._ask(TriggerContext())

    def after_run(self, run: LastRun, now: float) -> float | None:
        return self._ask(TriggerContext(to_utc(run.scheduled), to_utc(run.started), to_utc(run.completed)))

    def _ask(self, context: TriggerContext) -> float | None:
        answer = self._trigger.next_execution(context)
        if answer is not None and not isinstance(answer, datetime):
            kind = type(self._trigger).__name__
            raise TypeError(f"{kind}.next_execution must return a datetime or None, not {answer!r:.100}")
        return None if answer is None else answer.timestamp()


When = Trigger | BaseSchedule | datetime


def timing_for(when: When) -> Timing:
    if isinstance(when, datetime):
        return Once(when)
    if isinstance(when, fixed_rate):
        return Rate(when)
    if isinstance(when, fixed_delay):
        return Delay(when)
    if isinstance(when, SlotSchedule) and when.follows_slots:
        return Calendar(when)
    if not isinstance(when, BaseSchedule | type) and callable(getattr(when, "next_execution", None)):
        return Triggered(when)
    hint = " For a period, use a fixed rate." if isinstance(when, int | float | timedelta) else ""
    raise TypeError(
        f"{when!r:.100} does not say when to run: give a datetime, a built-in schedule such as cron(...), "
        f"or an object with next_execution(context).{hint}"
    )


def to_utc(time: float) -> datetime:
    return datetime.fromtimestamp(time, UTC)


def _machine_zone() -> tzinfo:
    from tzlocal import get_localzone

    try:
        return get_localzone()
    except (LookupError, ValueError, OSError) as error:
        raise ValueError(f"This machine's time zone is not known ({error}): give the job a zone") from None
