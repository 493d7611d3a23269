import random
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise, product
from zoneinfo import ZoneInfo, available_timezones

import pytest

from backbeat.schedules import cron, crontab

MINUTE = timedelta(minutes=1)


def slots(schedule, after, count):
    slot = datetime.fromisoformat(after)
    return [slot := schedule.next_after(slot) for _ in range(count)]


def shown(*args):
    return [slot.isoformat(timespec="minutes")[5:] for slot in slots(*args)]


def test_a_weekly_job_keeps_its_local_time_in_autumn():
    mondays = crontab(0, 12, "mon", zone="Europe/Berlin")
    assert shown(mondays, "2025-10-19T00:00Z", 3) == ["10-20T12:00+02:00", "10-27T12:00+01:00", "11-03T12:00+01:00"]


def test_a_daily_job_keeps_its_local_time_in_spring():
    daily = crontab(4, 16, zone="America/New_York")
    assert shown(daily, "2025-03-08T00:00Z", 3) == ["03-08T16:04-05:00", "03-09T16:04-04:00", "03-10T16:04-04:00"]


@pytest.mark.parametrize("start", ["2025-10-25T22:00Z", "2025-03-29T22:00Z"])
@pytest.mark.parametrize("schedule", [cron("*/15 * * * *"), cron("0 */15 * * * *"), crontab("*/15")], ids=repr)
def test_a_wildcard_job_follows_real_time(schedule, start):
    schedule = schedule.bound(zone=ZoneInfo("Europe/Berlin"), anchor=datetime.fromisoformat(start))
    assert {later - slot for slot, later in pairwise(slots(schedule, start, 30))} == {15 * MINUTE}


@pytest.mark.parametrize(
    ("policy", "start", "expected"),
    [
        ({}, "2025-03-30T00:00Z", ["03-30T03:00+02:00", "03-31T02:30+02:00"]),
        ({"on_gap": "skip"}, "2025-03-30T00:00Z", ["03-31T02:30+02:00", "04-01T02:30+02:00"]),
        ({}, "2025-10-26T00:00Z", ["10-26T02:30+02:00", "10-27T02:30+01:00"]),
        ({"on_fold": "second"}, "2025-10-26T00:00Z", ["10-26T02:30+01:00", "10-27T02:30+01:00"]),
        ({"on_fold": "both"}, "2025-10-26T00:00Z", ["10-26T02:30+02:00", "10-26T02:30+01:00"]),
    ],
)
def test_policies(policy, start, expected):
    assert shown(cron("30 2 * * *", "Europe/Berlin", **policy), start, 2) == expected


def test_a_day_that_a_zone_leaves_out_has_no_run():
    noon = cron("0 12 * * *", "Pacific/Apia")
    assert shown(noon, "2011-12-29T00:00-10:00", 2) == ["12-29T12:00-10:00", "12-31T12:00+14:00"]
    assert noon.count_between(datetime(2011, 12, 29, tzinfo=UTC), datetime(2011, 12, 31, tzinfo=UTC)) == 2


def test_a_time_that_is_always_skipped_has_no_slot():
    never = cron("0 30 2 ? 3 0L", "Europe/Berlin", on_gap="skip")
    assert never.next_after(datetime(2025, 1, 1, tzinfo=UTC)) is None


def test_a_year_in_every_zone_has_one_slot_a_day():
    year = [date(2025, 1, 1) + timedelta(days=number) for number in range(365)]
    for zone in map(ZoneInfo, sorted(available_timezones())):
        start = datetime(2024, 12, 31, 12, tzinfo=zone)
        # Aim the job at the half hour in which this zone's clocks change, where they do.
        changes = datetime(2025, 1, 15, tzinfo=zone).utcoffset() != datetime(2025, 7, 15, tzinfo=zone).utcoffset()
        for hour in (0, 1, 2) if changes else (0,):
            found = slots(cron(f"15 {hour} * * *", zone), start.isoformat(), 365)
            assert [slot.date() for slot in found] == year, (zone, hour)


def enumerated(zone, start, minutes, hours, on_gap, on_fold):
    """The rule, applied by watching the zone's clocks for ten hours, a minute at a time."""
    for instant in (start + number * MINUTE for number in range(1, 601)):
        local = instant.astimezone(zone)
        wall, before = local.replace(tzinfo=None), (instant - MINUTE).astimezone(zone).replace(tzinfo=None)
        skipped = [before + number * MINUTE for number in range(1, (wall - before) // MINUTE)]
        twice = local.replace(fold=0).utcoffset() != local.replace(fold=1).utcoffset()
        walls = skipped if on_gap == "after" else []
        if not twice or on_fold in ("both", ("first", "second")[local.fold]):
            walls.append(wall)
        if any(each.minute in minutes and each.hour in hours for each in walls):
            yield instant


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("Europe/Berlin", "2025-03-30T01:00Z"),
        ("Europe/Berlin", "2025-10-26T01:00Z"),
        ("Europe/Dublin", "2025-10-26T01:00Z"),
        ("Australia/Lord_Howe", "2025-04-05T15:00Z"),
        ("Australia/Lord_Howe", "2024-10-05T15:30Z"),
        ("America/Santiago", "2025-04-06T03:00Z"),
        ("America/Santiago", "2024-09-08T04:00Z"),
        ("America/Nuuk", "2025-03-30T01:00Z"),
        ("Antarctica/Troll", "2025-03-30T01:00Z"),
        ("Antarctica/Troll", "2025-10-26T01:00Z"),
    ],
)
def test_every_policy_agrees_with_watching_the_clocks(name, change):
    rng, zone, change = random.Random(name + change), ZoneInfo(name), datetime.fromisoformat(change)
    assert (change - MINUTE).astimezone(zone).utcoffset() != change.astimezone(zone).utcoffset()
    start = change - 300 * MINUTE
    for on_gap, on_fold, _ in product(("after", "skip"), ("first", "second", "both"), range(2)):
        minutes, hours = rng.sample([0, 15, 30, 45, 59], rng.randint(1, 3)), rng.sample(range(24), 20)
        schedule = crontab(minutes, hours, zone=zone, on_gap=on_gap, on_fold=on_fold)
        expected = list(enumerated(zone, start, minutes, hours, on_gap, on_fold))
        near_the_change = [change + timedelta(seconds=seconds) for seconds in (-1, -0.5, 0, 1)]
        probes = [start, *near_the_change, *expected, *(start + rng.random() * 600 * MINUTE for _ in range(20))]
        for probe in probes:
            earlier = [slot for slot in expected if slot <= probe]
            case = (schedule, on_gap, on_fold, probe)
            if later := expected[len(earlier) :]:
                assert schedule.next_after(probe.astimezone(zone)) == later[0], case
            if earlier:
                assert schedule.last_at_or_before(probe) == earlier[-1], case
            assert schedule.count_between(start, probe) == len(earlier), case
            assert schedule.count_between(probe, start + 600 * MINUTE) == len(later), case
