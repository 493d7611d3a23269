import sys
from datetime import UTC, datetime, timedelta

import pytest

from backbeat.schedules import solar

NOW = datetime(2025, 1, 1, 10, 20, tzinfo=UTC)
TWILIGHTS = [f"{end}_{kind}" for end in ("dawn", "dusk") for kind in ("civil", "nautical", "astronomical")]


@pytest.mark.parametrize("place", [(52.5, 13.4), (-36.8, 174.8), (21.3, -157.9)])
def test_every_event_agrees_with_celery(place):
    import celery.schedules

    for event in ["sunrise", "solar_noon", "sunset", *TWILIGHTS]:
        expected = NOW + celery.schedules.solar(event, *place, nowfun=lambda: NOW).remaining_estimate(NOW)
        assert abs(solar(event, *place).next_after(NOW) - expected) < timedelta(seconds=1), event


def test_a_slot_does_not_depend_on_when_it_is_asked_for():
    sunrise = solar("sunrise", 52.5, 13.4)
    slot = sunrise.next_after(NOW)
    assert sunrise.next_after(slot - timedelta(microseconds=1)) == slot
    assert timedelta(hours=23) < sunrise.next_after(slot) - slot < timedelta(hours=25)
    assert sunrise.last_at_or_before(slot + timedelta(hours=20)) == slot
    assert sunrise.count_between(NOW, NOW + timedelta(days=365)) == 365


def test_the_polar_night_is_waited_out():
    assert solar("sunrise", 78.2, 15.6).next_after(NOW).month == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("sunrice", 0, 0), "Did you mean 'sunrise'"),
        (("sunset", 91, 0), "latitude must be a number of degrees from -90 to 90"),
        (("sunset", 0, "east"), "longitude"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        solar(*arguments)


def test_without_ephem_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ephem", None)
    with pytest.raises(ValueError, match=r"backbeat\[solar\]"):
        solar("sunset", 0, 0)
