from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from backbeat.schedules import fixed_delay, fixed_rate, schedule

START = datetime(2025, 3, 29, 10, 20, 30, 500_000, tzinfo=UTC)
SECOND = timedelta(seconds=1)


def bound(interval, zone=UTC):
    return interval.bound(zone=zone, anchor=START)


def test_the_first_slot():
    assert bound(fixed_rate(5)).first_slot() == START
    assert bound(fixed_rate(5, initial_delay="1m")).first_slot() == START + 60 * SECOND
    assert bound(schedule(5)).first_slot() == START + 5 * SECOND


@pytest.mark.parametrize("period", [timedelta(seconds=3), timedelta(seconds=0.1), timedelta(hours=1)])
def test_run_n_is_due_at_start_plus_n_periods_however_late_each_is(period):
    interval, slot = bound(schedule(period.total_seconds()), ZoneInfo("Europe/Berlin")), START
    for number in range(1, 1001):
        slot = interval.next_after(slot + period * 0.37)
        assert slot == START + number * period


def test_years_of_slots_are_counted_by_arithmetic():
    interval, end = bound(fixed_rate("100ms")), START + timedelta(days=3650, milliseconds=150)
    assert interval.count_between(START, end) == 3650 * 864_000 + 1
    assert interval.last_at_or_before(end) == end - timedelta(milliseconds=50)


def test_there_is_no_slot_before_the_first():
    interval = bound(fixed_rate(5, 60))
    assert interval.last_at_or_before(START + 59 * SECOND) is None
    assert interval.next_after(START - 1000 * SECOND) == START + 60 * SECOND
    assert interval.count_between(START - 1000 * SECOND, START + 65 * SECOND) == 2
    assert interval.count_between(START + 100 * SECOND, START) == 0


def test_an_unbound_interval_counts_from_the_instant_given():
    assert fixed_rate(5, initial_delay=2).next_after(START) == START + 5 * SECOND
    assert schedule("PT15M").next_after(START) == START + 900 * SECOND
    with pytest.raises(ValueError, match="no start yet"):
        fixed_rate(5).first_slot()


@pytest.mark.parametrize("period", [5, 90, 600, 3600, 5400, 86400, 129600])
def test_relative_rounds_as_celery_does(period):
    import celery.schedules

    ours, slot = bound(schedule(period, relative=True)), START
    for _ in range(3):
        theirs = celery.schedules.schedule(period, relative=True, nowfun=lambda: START)
        expected = START + theirs.remaining_estimate(slot)
        slot = ours.next_after(slot)
        assert slot == expected


def test_a_relative_day_stays_at_local_midnight():
    daily, slot = bound(schedule("1d", relative=True), ZoneInfo("Europe/Berlin")), START
    slots = [(slot := daily.next_after(slot)).isoformat() for _ in range(2)]
    assert slots == ["2025-03-30T00:00:00+01:00", "2025-03-31T00:00:00+02:00"]
    assert daily.count_between(START, slot) == 2
    assert daily.last_at_or_before(slot - SECOND).isoformat() == slots[0]


@pytest.mark.parametrize("kind", [schedule, fixed_rate, fixed_delay])
def test_is_due(kind):
    interval = kind(5, nowfun=lambda: START)
    assert interval.is_due(START - 3 * SECOND) == (False, 2)
    assert interval.is_due(START - 5 * SECOND) == (True, 5)
    assert interval.remaining_estimate((START - 8 * SECOND).replace(tzinfo=None)) == -3 * SECOND


@pytest.mark.parametrize("kind", [schedule, fixed_rate, fixed_delay])
@pytest.mark.parametrize("period", [0, -1, 1e-9, "0s", "soon", None, True, float("nan"), timedelta(-1)])
def test_a_period_must_be_a_positive_duration(kind, period):
    with pytest.raises(ValueError, match=r"The (period|delay) .*(must be positive|is not a duration)"):
        kind(period)


@pytest.mark.parametrize(
    ("interval", "words"),
    [
        (fixed_rate(1), "every second"),
        (fixed_rate("500ms", "1h30m"), "every 0.5 seconds, first after 1 hour 30 minutes"),
        (schedule(90), "every 1 minute 30 seconds"),
        (schedule("90m", relative=True), "every hour, on the hour"),
        (fixed_delay(10), "10 seconds after each run ends"),
    ],
)
def test_description(interval, words):
    assert interval.describe() == words
