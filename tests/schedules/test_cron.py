import random
import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim, CronSimError

from backbeat.schedules import cron, crontab

NEW_YEAR = datetime(2025, 1, 1, tzinfo=UTC)  # A Wednesday.


def days(schedule, count, after=NEW_YEAR):
    return [f"{(after := schedule.next_after(after)):%m-%d}" for _ in range(count)]


def test_celery_needs_both_day_fields_and_debian_either():
    both = crontab(0, 0, day_of_month="1-7", day_of_week="sat")
    either = cron("0 0 1-7 * 6")
    assert days(both, 3) == ["01-04", "02-01", "03-01"]
    assert days(either, 8) == ["01-02", "01-03", "01-04", "01-05", "01-06", "01-07", "01-11", "01-18"]
    assert both.describe() == "at 00:00 on days 1 to 7 of the month, but only if that day is Saturday"
    assert either.describe() == "at 00:00 on days 1 to 7 of the month, and also on every Saturday"
    assert days(cron("0 0 0 1-7 * 6"), 3) == days(both, 3)
    assert crontab.from_string("0 0 1-7 * 6") == both


@pytest.mark.parametrize("schedule", [cron("0 0 * * 4"), cron("0 0 0 * * 4"), crontab(0, 0, 4)], ids=repr)
def test_weekday_4_is_thursday(schedule):
    assert schedule.next_after(NEW_YEAR).strftime("%A") == "Thursday"


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("0 9 * * Monday", "0 9 * * 1"),
        ("0 9 * * tues,THURS", "0 9 * * 2,4"),
        ("0 9 * * SAT-SUN", "0 9 * * 0,6"),
        ("0 9 * * FRI-MON", "0 9 * * 0,1,5,6"),
        ("0 22-2 * * *", "0 0,1,2,22,23 * * *"),
        ("0 9 ? * mon", "0 9 * * 1"),
        (" 0\t9  *  september * \n", "0 9 * 9 *"),
        ("0 0 0 ? * fril", "0 0 0 * * 5L"),
        ("0 0 0 * * SUN/2", "0 0 0 * * 0"),
        ("0 0 0 * * 0/2", "0 0 0 * * 0,2,4,6"),
        ("5/20 * * * *", "5,25,45 * * * *"),
        ("@Hourly", "0 * * * *"),
    ],
)
def test_what_people_type(typed, plain):
    assert cron(typed) == cron(plain)
    assert hash(cron(typed)) == hash(cron(plain))


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("* * * * *", "every minute"),
        ("*/10 * * * * *", "every 10 seconds"),
        ("*/25 * * * *", "at minutes 0, 25 and 50 of every hour"),
        ("*/90 * * * *", "at minute 0 of every hour"),
        ("*/15 9-17 * * mon-fri", "every 15 minutes, from 09:00 to 17:59, on Monday to Friday"),
        ("* 5 10 * * *", "every second during minute 5 of hour 10"),
        ("30 0 4,16 * * *", "at 04:00:30 and 16:00:30 every day"),
        ("0 0 0 LW 2 *", "at 00:00 on the last weekday of the month, in February"),
        ("0 0 * * 5#2", "at 00:00 on the second Friday of the month"),
        ("0 0 1-31 * 1", "at 00:00 every day"),
    ],
)
def test_description(expression, words):
    assert cron(expression).describe() == words


def test_description_names_the_zone_and_an_unusual_policy():
    assert cron("30 2 * * *", "europe/berlin", on_gap="skip").describe() == (
        "at 02:30 every day (Europe/Berlin); a time that the clocks skip does not run"
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cron("0 0 31 2 *"), "day of month 31 never comes in month 2"),
        (lambda: crontab(day_of_month=31, month_of_year="feb"), "the date never exists"),
        (lambda: cron("0 0 0 20 * 1#1"), "never comes in month * on day of week 1#1"),
        (lambda: cron("60 * * * *"), "in the minute field, 60 is out of range: it must be from 0 to 59"),
        (lambda: cron("0 0 * * 1#6"), "in the day of week field, the occurrence after # must be from 1 to 5"),
        (lambda: cron("\N{ARABIC-INDIC DIGIT FIVE} * * * *"), "in the minute field"),
        (lambda: cron("* * * *"), "it has 4 fields"),
        (lambda: cron("@dayly"), "Did you mean '@daily'?"),
        (lambda: cron("1," * 10_000), "at most 1000 characters"),
        (lambda: cron(None), "is text"),
        (lambda: cron("* * * * *", "Europe/Berlinn"), "Did you mean 'Europe/Berlin'?"),
        (lambda: cron("* * * * *", on_gap="before"), "on_gap must be one of 'after', 'skip'"),
        (lambda: crontab(hour=24), "in the hour field, 24 is out of range"),
        (lambda: crontab(minute=[]), "in the minute field, an item of the list is empty"),
        (lambda: crontab(minute=1.5), "the minute field must be a whole number, text or a list"),
        (lambda: crontab(minute=range(10**12)), "at most 1000 characters"),
        (lambda: crontab.from_string("* * * * * *"), "takes five fields"),
        (lambda: cron("* * * * *").next_after(datetime(2025, 1, 1)), "give a datetime that has a tzinfo"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make()


def test_any_text_is_a_schedule_or_a_value_error():
    rng = random.Random(1)
    pieces = [*"*****,-/#?LW0123456789", "MON", "feb", "31", "\0", "é"]
    accepted = 0
    for _ in range(4000):
        fields = ["*"] * rng.choice([5, 6])
        fields[rng.randrange(len(fields))] = "".join(rng.choices(pieces, k=rng.randint(1, 4)))
        try:
            schedule = cron(" ".join(fields))
        except ValueError as error:
            assert "Invalid cron expression" in str(error)
        else:
            accepted += 1
            assert schedule.next_after(NEW_YEAR) > NEW_YEAR and schedule.describe()
    assert accepted > 300


def test_crontab_shows_its_fields_as_celery_does():
    import celery.schedules

    fields = {"minute": "50-10/7", "hour": {17, 3}, "day_of_week": "fri-mon/2", "month_of_year": range(2, 5)}
    ours, theirs = crontab(**fields), celery.schedules.crontab(**fields)
    for name in ("minute", "hour", "day_of_week", "day_of_month", "month_of_year"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert repr(crontab(0, "*/2", "mon")) == repr(celery.schedules.crontab(0, "*/2", "mon"))


def test_the_ends_of_the_calendar():
    yearly = cron("@yearly", "Pacific/Kiritimati")
    assert yearly.next_after(datetime.max.replace(tzinfo=UTC)) is None
    assert yearly.next_after(datetime.min.replace(tzinfo=UTC)).year == 2
    assert yearly.last_at_or_before(datetime(1, 6, 1, tzinfo=UTC)) is None
    assert cron("0 0 29 2 *").next_after(datetime(2096, 3, 1, tzinfo=UTC)).year == 2104


def test_ten_years_of_seconds_are_counted_without_visiting_them():
    schedule = cron("* * * * * *", "Europe/Berlin")
    end = NEW_YEAR + timedelta(days=3650, microseconds=5)
    assert schedule.count_between(NEW_YEAR, end) == 3650 * 86400
    assert schedule.last_at_or_before(end) == end.replace(microsecond=0)


def random_field(rng, low, high, specials=()):
    first, last = sorted(rng.sample(range(low, high + 1), 2))
    step = rng.randint(2, 9)
    forms = ["*", "*", f"*/{step}", f"{first}", f"{first},{last}", f"{first}-{last}", f"{first}-{last}/{step}"]
    return rng.choice([*forms, *specials])


def test_agrees_with_cronsim():
    rng = random.Random(2025)
    zones = [ZoneInfo(name) for name in ("UTC", "Europe/Berlin", "America/New_York", "Asia/Kathmandu")]
    days_before_changes = [datetime(2025, *day, tzinfo=UTC) for day in ((3, 8), (3, 29), (10, 25), (11, 1))]
    compared = 0
    for _ in range(1500):
        fields = [(0, 59), (0, 23), (1, 31, ["L"]), (1, 12), (0, 6, ["5L", "1#2"])]
        texts = [random_field(rng, *field) for field in fields]
        zone, slot = rng.choice(zones), NEW_YEAR + timedelta(seconds=rng.randrange(4 * 365 * 86400))
        if rng.random() < 0.5:
            texts[2:] = "***"
            slot = rng.choice(days_before_changes) + timedelta(seconds=rng.randrange(86400))
        expression = " ".join(texts)
        try:
            reference = CronSim(expression, slot.astimezone(zone))
        except CronSimError:  # It refuses 30 February even where a weekday would do instead.
            continue
        schedule = cron(expression, zone)
        for _, expected in zip(range(6), reference, strict=False):
            slot = schedule.next_after(slot)
            assert slot.isoformat() == expected.isoformat(), (expression, zone)
            compared += 1
    assert compared > 8000
