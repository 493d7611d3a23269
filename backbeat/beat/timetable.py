"""A job's calendar: its schedule, bound to its anchor and its zone, and cut to its policies."""

from collections.abc import Container, Iterator
from datetime import date, datetime, time, tzinfo
from functools import lru_cache

import orjson

from backbeat.beat.instants import SECOND, instant_of, moment_of, span
from backbeat.beat.records import Job
from backbeat.schedules import BaseSchedule, SlotSchedule, schedule
from backbeat.schedules.crons import PatternSchedule
from backbeat.schedules.intervals import IntervalSchedule
from backbeat.schedules.stored import from_data

_MOST_STEPS = 1000
_LONGEST_UNASKED, _SHORTEST_UNASKED = 300.0, 0.01
_LEAST_DEADLINE = SECOND // 2


@lru_cache(maxsize=4096)
def stored_schedule(text: str) -> BaseSchedule:
    return from_data(orjson.loads(text))


@lru_cache(maxsize=4096)
def _stored_slot_after(text: str, zone: tzinfo, anchor: int, instant: int) -> int | None:
    """Remembered, because jobs that are due together mostly share a schedule."""
    source = stored_schedule(text)
    assert isinstance(source, SlotSchedule)
    return _slot_after(source.bound(zone=zone, anchor=moment_of(anchor)), instant)


def _slot_after(slots: SlotSchedule, instant: int) -> int | None:
    moment = slots.next_after(moment_of(instant))
    if moment is not None and instant_of(moment) <= instant:
        raise ValueError(f"its schedule gave {moment} as the slot after {moment_of(instant)}")
    return None if moment is None else instant_of(moment)


class Timetable:
    """Times are microseconds. `cron_deadline` is the setting that cron jobs with no deadline of their own follow."""

    def __init__(
        self, job: Job, source: BaseSchedule, zone: tzinfo, exclude: Container[date], cron_deadline: float | None
    ) -> None:
        self._job = job
        self._source = source
        self._exclude = exclude
        self.zone = source.zone or zone
        #: False for a fixed delay, and for a user's schedule that can only be asked whether it is due.
        self.has_slots = isinstance(source, SlotSchedule) and source.follows_slots
        self._deadline = job.definition.deadline
        if not self._deadline and cron_deadline is not None and isinstance(source, PatternSchedule):
            self._deadline = max(span(cron_deadline), _LEAST_DEADLINE)
        #: The length of an interval; 0 for any other schedule.
        self.period = span(source.seconds) if isinstance(source, IntervalSchedule) else 0
        self._anchor = job.anchor

    @property
    def _slots(self) -> SlotSchedule:
        assert isinstance(self._source, SlotSchedule)
        return self._source.bound(zone=self.zone, anchor=moment_of(self._anchor))

    def begin(self, now: int) -> None:
        """Anchor a job that is first seen at `now`, and set its first slot."""
        job, start = self._job, self._job.definition.start_at
        job.anchor = now
        if not self.has_slots:
            job.move_to(max(now, start or now) + span(getattr(self._source, "initial_delay", 0)))
            return
        if start is not None:
            # Celery's interval has no slot at its anchor, but a job is expected to start at its `start_at`.
            job.anchor = start - self.period if isinstance(self._source, schedule) else start
        self._anchor = job.anchor
        job.move_to(self.after(now - 1 if self.period else now))

    def go_on(self, cursor: int) -> None:
        """Set the next slot of a job whose timing has changed, and whose slots up to `cursor` are accounted for."""
        job = self._job
        if self.has_slots:
            job.move_to(self.after(max(cursor, job.last or cursor)))
        elif job.definition.delay and job.active:
            job.move_to(None)
        else:
            rested = (job.ended_at or 0) + job.definition.delay
            job.move_to(max(cursor + 1, rested, job.definition.start_at or 0))

    def count_from_last_run(self) -> None:
        """Anchor an interval whose period has changed, so that the change itself causes no run."""
        job = self._job
        if job.last is not None and job.definition.start_at is None:
            job.anchor = job.last - span(getattr(self._source, "initial_delay", 0))
            self._anchor = job.anchor

    def after(self, instant: int) -> int | None:
        definition = self._job.definition
        if definition.start_at is not None:
            instant = max(instant, definition.start_at - 1)
        if definition.schedule is None:
            slot = _slot_after(self._slots, instant)
        else:
            slot = _stored_slot_after(definition.schedule, self.zone, self._anchor if self.period else 0, instant)
        return slot if slot is None or definition.end_at is None or slot <= definition.end_at else None

    def latest(self, instant: int) -> int | None:
        end = self._job.definition.end_at
        moment = self._slots.last_at_or_before(moment_of(instant if end is None else min(instant, end)))
        return None if moment is None else instant_of(moment)

    def count(self, first: int, last: int) -> int:
        """How many slots there are from the slot `first` to the instant `last`."""
        return 1 + self._slots.count_between(moment_of(first), moment_of(last)) if last > first else 1

    def latest_due(self, first: int, now: int) -> int:
        """The latest slot from `first` on whose jitter, too, has passed."""
        if (second := self.after(first)) is None or second > now:
            return first
        slot = self.latest(now)
        if slot is not None and self._job.due_time(slot) > now:
            slot = self.latest(slot - 1)
        if slot is not None and self._job.due_time(slot) > now:
            slot = self.latest(now - self._job.definition.jitter)
        return first if slot is None else max(first, slot)

    def latest_not_excluded(self, first: int, last: int) -> int:
        slot: int | None = last
        for _ in range(_MOST_STEPS):
            if slot is None or slot <= first or not self.excludes(slot):
                break
            slot = self.latest(self._on_day_of(slot, time.min) - 1)
        return first if slot is None else max(first, slot)

    def first_of_last(self, number: int, first: int, last: int) -> int:
        """An instant from which on there are only `number` slots up to `last`."""
        low, high = first, last
        if self.count(first, last) <= number:
            return first
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.count(middle - 1, last) - 1 > number else (low, middle)
        return high

    def between(self, start: int, end: int) -> Iterator[int]:
        """The slots from `start` to `end` on dates that are not excluded, even from before the job was first seen."""
        job = self._job
        if self.period and job.anchor + self.period > start:
            lead = span(getattr(self._source, "initial_delay", 0))
            self._anchor = job.anchor - ((job.anchor + lead - start) // self.period + 2) * self.period
        try:
            slot = self.after(start - 1)
            while slot is not None and slot <= end:
                if self.excludes(slot):
                    slot = max(slot, self._on_day_of(slot, time.max))
                else:
                    yield slot
                slot = self.after(slot)
        finally:
            self._anchor = job.anchor

    def upcoming(self) -> int | None:
        """The next slot that is not on an excluded date."""
        slot = self._job.next
        for _ in range(_MOST_STEPS):
            if slot is None or not self.has_slots or not self.excludes(slot):
                return slot
            slot = self.after(max(slot, self._on_day_of(slot, time.max)))
        return None

    def ask(self) -> tuple[bool, float]:
        """Ask a user's schedule whether it is due, and in how many seconds to ask again."""
        is_due, seconds = self._source.is_due(self.local(self._job.anchor))
        wait = _LONGEST_UNASKED if seconds is None else seconds
        return bool(is_due), min(max(wait, _SHORTEST_UNASKED), _LONGEST_UNASKED)

    def excludes(self, slot: int) -> bool:
        return self._exclude != () and self.local(slot).date() in self._exclude

    def is_too_late(self, due: int, now: int) -> bool:
        return 0 < self._deadline < now - due

    def local(self, instant: int) -> datetime:
        return moment_of(instant).astimezone(self.zone)

    def _on_day_of(self, slot: int, when: time) -> int:
        return instant_of(datetime.combine(self.local(slot).date(), when, self.zone))
