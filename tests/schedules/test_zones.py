"""Naming a time zone."""

from zoneinfo import ZoneInfo

import pytest

from backbeat.schedules.zones import to_zone


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("america/new york", "America/New_York"),
        (" utc ", "UTC"),
        ("+05:30", "UTC+05:30"),
    ],
)
def test_zones_as_people_give_them(given, name):
    assert str(to_zone(given)) == name


@pytest.mark.parametrize("given", ["", "Europe", "Mars/Olympus", "../UTC", "a\0b", "x" * 5000, 2, None])
def test_what_is_not_a_zone(given):
    with pytest.raises(ValueError, match="time zone"):
        to_zone(given)


def test_a_pytz_zone_is_taken_by_its_name():
    assert to_zone(pytest.importorskip("pytz").timezone("Europe/Berlin")) is ZoneInfo("Europe/Berlin")


def test_a_city_is_pointed_to_its_zone():
    with pytest.raises(ValueError, match="Did you mean 'Asia/Tokyo'"):
        to_zone("tokyo")
