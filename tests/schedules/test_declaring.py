"""From what users write to a schedule, and from a schedule to a store and back."""

import json
import pickle
import re
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from backbeat.schedules import (
    BaseSchedule,
    cron,
    crontab,
    fixed_delay,
    fixed_rate,
    maybe_schedule,
    schedstate,
    schedule,
    solar,
)
from backbeat.schedules.declaration import declared_schedule
from backbeat.schedules.stored import from_data, to_data

NOW = datetime(2025, 7, 1, 4, 10, tzinfo=UTC)
TOKYO = ZoneInfo("Asia/Tokyo")
BUILT_IN = [
    cron("0 0 12 L-3 * ?", "Europe/Berlin", on_fold="both"),
    cron("@daily", "-03:30"),
    crontab({30, 5}, "*/2", "mon", zone="UTC"),
    fixed_rate(0.1, "1h", zone=TOKYO),
    fixed_delay("90s", 2),
    schedule(timedelta(hours=1), relative=True),
    solar("dusk_civil", 52.5, 13.4),
]


class Threshold(BaseSchedule):
    def __init__(self, seconds):
        self.seconds = seconds

    def is_due(self, last_run_at):
        return schedstate(self.now() - last_run_at > timedelta(seconds=self.seconds), 7)


def app(zone=UTC, deadline=None):
    conf = SimpleNamespace(enable_utc=True, beat_cron_starting_deadline=deadline)
    return SimpleNamespace(timezone=zone, now=lambda: NOW, conf=conf)


def test_a_users_schedule_needs_only_is_due():
    custom = maybe_schedule(Threshold(60), app=app(TOKYO))
    assert custom.now().isoformat() == "2025-07-01T13:10:00+09:00"
    assert custom.remaining_estimate(NOW) == timedelta(seconds=7)
    assert custom.is_due(NOW - timedelta(hours=1)).is_due
    assert "Threshold" in custom.describe()
    assert pickle.loads(pickle.dumps(custom)) == Threshold(60) != Threshold(61)


def test_a_subclass_that_decides_for_itself_is_told_apart():
    class Plain(crontab):
        pass

    class Never(crontab):
        def is_due(self, last_run_at):
            return False, 1

    assert Plain().follows_slots and not Never().follows_slots


def test_the_zone_is_its_own_then_the_bound_one_then_the_apps():
    daily = cron("@daily", app=app(TOKYO))
    assert daily.bound(zone=UTC, anchor=NOW).first_slot().isoformat() == "2025-07-02T00:00:00+00:00"
    assert daily.next_after(NOW).isoformat() == "2025-07-02T00:00:00+09:00"
    assert cron("@daily", TOKYO).bound(zone=UTC, anchor=NOW).first_slot() == daily.next_after(NOW)


@pytest.mark.parametrize(("deadline", "due"), [(None, True), (900, True), (300, False)])
def test_is_due_honours_the_starting_deadline(deadline, due):
    assert crontab(0, app=app(deadline=deadline)).is_due(NOW - timedelta(days=1)) == (due, 3000)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (5, schedule(5)),
        (timedelta(minutes=1), schedule(60)),
        ("1 h 30 m 5 s", schedule(5405)),
        ("0 4 1 1 1", cron("0 4 1 1 1")),
        ("@daily", cron("0 0 * * *")),
        (None, None),
    ],
)
def test_maybe_schedule(value, expected):
    assert maybe_schedule(value) == expected


@pytest.mark.parametrize(("value", "message"), [("often", "duration"), ("* * *", "3 fields"), (crontab, "instance")])
def test_what_is_not_a_schedule(value, message):
    with pytest.raises(ValueError, match=message):
        maybe_schedule(value)


@pytest.mark.parametrize("original", BUILT_IN, ids=repr)
def test_a_schedule_survives_storing_and_pickling(original):
    for twin in (from_data(json.loads(json.dumps(to_data(original)))), pickle.loads(pickle.dumps(original))):
        assert twin == original and hash(twin) == hash(original)
        assert to_data(twin) == to_data(original)
    assert BUILT_IN.count(original) == 1


def test_the_stored_form_is_fixed():
    assert to_data(fixed_rate("1m").bound(zone=TOKYO, anchor=NOW)) == {
        "version": 1,
        "type": "fixed_rate",
        "period": 60.0,
        "initial_delay": 0.0,
    }


@pytest.mark.parametrize("custom", [Threshold(1), type("crontab", (crontab,), {})()])
def test_a_users_class_is_not_stored(custom):
    with pytest.raises(TypeError, match="built-in"):
        to_data(custom)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "not a stored schedule"),
        ({"version": 2, "type": "cron"}, "format 2"),
        ({"version": 1, "type": ["cron"]}, "unknown type"),
        ({"version": 1, "type": "cron"}, "damaged"),
        ({"version": 1, "type": "schedule", "run_every": 1, "nowfun": "x"}, "damaged"),
        ({"version": 1, "type": "cron", "expression": "0 0 31 2 *"}, "never exists"),
    ],
)
def test_junk_in_a_store(data, message):
    with pytest.raises(ValueError, match=message):
        from_data(data)


@pytest.mark.parametrize(
    ("written", "properties", "expected"),
    [
        ({"cron": "${reports.cron:@daily}"}, {"reports.cron": "@weekly"}, cron("@weekly")),
        ({"cron": "${reports.cron:@daily}"}, {"reports": {"cron": "@weekly"}}, cron("@weekly")),
        ({"cron": "${reports.cron:@daily}"}, {}, cron("@hourly")),
        ({"cron": "${m:5} ${h} * * *", "zone": "${tz:+05:30}"}, {"h": 0}, cron("5 0 * * *", "+05:30")),
        ({"cron": "${other:-}"}, {}, None),
        ({"cron": "${other:}", "fixed_rate": "${a:${b:2s}}"}, {}, fixed_rate(2)),
        ({"fixed_delay": "${a}", "initial_delay": "${b}m"}, {"a": timedelta(1), "b": 1}, fixed_delay("1d", 60)),
    ],
)
def test_placeholders(written, properties, expected):
    assert declared_schedule(**written, properties=properties, environ={"REPORTS_CRON": "@hourly"}) == expected


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({}, "exactly one of cron, fixed_rate and fixed_delay; none was given"),
        ({"cron": "-", "fixed_rate": 1}, "cron and fixed_rate were given"),
        ({"cron": "@daily", "initial_delay": 1}, "not with cron"),
        ({"fixed_rate": 1, "on_gap": "skip"}, "on_gap goes with cron only"),
        ({"fixed_rate": 0}, "must be positive"),
        ({"fixed_rate": 1, "zone": "Nowhere"}, "Unknown time zone"),
        ({"cron": "-", "zone": "Nowhere"}, "Unknown time zone"),
        ({"cron": "${my-job.cron}"}, "set the environment variable MY_JOB_CRON"),
        ({"cron": "${open"}, "no closing brace"),
        ({"cron": "${loop}"}, "without end"),
    ],
)
def test_a_wrong_declaration(written, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        declared_schedule(**written, properties={"loop": "${loop}${loop}"}, environ={})
