"""A scheduler's entries, in the order in which each must next be asked whether it is due."""

import heapq
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from datetime import UTC, datetime, timedelta
from typing import Any

from backbeat.beat.entry import Entries, ScheduleEntry
from backbeat.beat.instants import instant_of, placed
from backbeat.schedules import SlotSchedule
from backbeat.schedules.intervals import IntervalSchedule

Schedule = Mapping[str, ScheduleEntry]


class Lookout:
    """Tells whether a schedule has changed since it was last shown one."""

    def __init__(self) -> None:
        self._stamp: object = None
        self._seen: dict[str, ScheduleEntry] | None = None

    def has_changed(self, schedule: Schedule, equal: Callable[[Any, Any], bool]) -> bool:
        if isinstance(schedule, Entries):
            changed, self._stamp, self._seen = self._stamp != schedule.stamp(), schedule.stamp(), None
            return changed
        # Asked even the first time: a subclass may clear a flag of its own there, which must not fire after a send.
        if equal(self._seen, schedule) and self._seen is not None:
            return False
        self._stamp, self._seen = None, {name: copy(entry) for name, entry in schedule.items()}
        return True

    def forget(self) -> None:
        self._stamp = self._seen = None

    def overlook(self, schedule: Schedule) -> None:
        """What has changed since the last look was the scheduler's own doing."""
        if isinstance(schedule, Entries):
            self._stamp = schedule.stamp()


class Agenda:
    """A min-heap. Times are seconds since 1970."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, ScheduleEntry]] = []
        self._added = 0

    def add(self, when: float, entry: ScheduleEntry) -> None:
        self._added += 1
        heapq.heappush(self._heap, (when, self._added, entry))

    def take(self, now: float, most: int) -> Iterator[ScheduleEntry]:
        """The first entry, whose schedule may keep a time of its own, and each other whose time has come."""
        for taken in range(most):
            if not self._heap or (taken and self._heap[0][0] > now):
                return
            yield heapq.heappop(self._heap)[2]

    def first_time(self) -> float | None:
        return self._heap[0][0] if self._heap else None


def due_slot(entry: ScheduleEntry) -> datetime | None:
    """The latest slot of an entry that is due, if its schedule has exact ones."""
    schedule = entry.schedule
    if not isinstance(schedule, SlotSchedule) or not schedule.follows_slots or entry.last_run_at is None:
        return None
    now = schedule.maybe_make_aware(schedule.now())
    if not isinstance(schedule, IntervalSchedule) or schedule.relative:
        return None if schedule.relative else schedule.last_at_or_before(now)
    first = entry.first_slot() or schedule.maybe_make_aware(entry.last_run_at).astimezone(UTC) + schedule.run_every
    late: timedelta = now.astimezone(UTC) - first
    if late < timedelta(0):
        return None
    return (first + late // schedule.run_every * schedule.run_every).astimezone(schedule.tz)


def is_in_season(entry: ScheduleEntry, slot: datetime) -> bool:
    """Whether `start_at`, `end_at` and `exclude` allow this slot."""
    policies, zone, instant = entry.policies, entry.schedule.tz, instant_of(slot)
    return not (
        ("start_at" in policies and instant < placed(policies["start_at"], zone))
        or ("end_at" in policies and instant > placed(policies["end_at"], zone, end=True))
        or slot.astimezone(zone).date() in policies.get("exclude", ())
    )
