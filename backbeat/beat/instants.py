"""Beat counts time in whole microseconds since 1970, so that a slot is the same number on every node."""

from datetime import date, datetime, time, tzinfo

from backbeat.schedules.zones import EPOCH, MICROSECOND

SECOND = 1_000_000


def span(seconds: float) -> int:
    return round(seconds * SECOND)


def instant_of(moment: datetime) -> int:
    return (moment - EPOCH) // MICROSECOND


def moment_of(instant: int) -> datetime:
    return EPOCH + instant * MICROSECOND


def read_time(value: object) -> date:
    """A datetime or a date, from one of those or from ISO text."""
    if isinstance(value, str):
        for kind in (date, datetime):
            try:
                value = kind.fromisoformat(str(value).strip().upper())
                break
            except ValueError:
                continue
    if not isinstance(value, date):
        raise ValueError(f"{value!r:.100} is not a time: give a datetime, or text such as 2027-01-31T04:00:00+01:00")
    if not 1900 <= value.year <= 9000:
        raise ValueError(f"{value} is not between the years 1900 and 9000")
    return value


def placed(value: date, zone: tzinfo, *, end: bool = False) -> int:
    """The instant of a time that may lack a zone. A bare date stands for its start, or with `end` for all of it."""
    moment = value if isinstance(value, datetime) else datetime.combine(value, time.max if end else time.min)
    return instant_of(moment if moment.utcoffset() is not None else moment.replace(tzinfo=zone))
