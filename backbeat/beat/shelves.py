"""Reading Celery's schedule file, which is a pickle, without running anything that it names."""

import datetime
import dbm
import io
import os
import pickle
import pickletools
import shutil
import tempfile
from typing import Any
from zoneinfo import ZoneInfo

from backbeat.exceptions import ImproperlyConfigured

_SUFFIXES = ("", ".db", ".dat", ".dir", ".pag", "-wal")
_LARGEST = 64 * 1024 * 1024
_MOST_MEMOS = 5_000_000


class _Inert:
    """Stands in for one of Celery's or kombu's classes: it keeps what it is given, and does nothing."""

    args: tuple[Any, ...] = ()

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def _zone(name: str, *_: Any) -> ZoneInfo:
    return ZoneInfo(name)


def _attribute(owner: Any, name: str) -> Any:
    """A pickled ZoneInfo is a call of `getattr(ZoneInfo, "_unpickle")`."""
    if owner is not _zone or name != "_unpickle":
        raise pickle.UnpicklingError(f"it asks for the attribute {name!r:.80}")
    return _zone


_ALLOWED: dict[tuple[str, str], Any] = {
    **{("datetime", name): getattr(datetime, name) for name in ("datetime", "date", "time", "timedelta", "timezone")},
    ("builtins", "getattr"): _attribute,
    ("zoneinfo", "ZoneInfo"): _zone,
    ("backports.zoneinfo", "ZoneInfo"): _zone,
    ("pytz", "_UTC"): lambda: datetime.UTC,
    ("pytz", "_p"): lambda name, offset=None, *_: (
        ZoneInfo(name) if offset is None else datetime.timezone(datetime.timedelta(seconds=offset))
    ),
    ("celery.beat", "ScheduleEntry"): _Inert,
    **{("celery.schedules", name): _Inert for name in ("schedule", "crontab", "solar")},
    # What the arguments and options of an entry ordinarily hold. They are not imported.
    **{("kombu.entity", name): _Inert for name in ("Queue", "Exchange", "binding")},
    **{("builtins", name): _Inert for name in ("set", "frozenset")},
    **dict.fromkeys([("kombu.abstract", "unpickle_dict"), ("celery.canvas", "signature")], _Inert),
    **dict.fromkeys([("uuid", "UUID"), ("decimal", "Decimal")], _Inert),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {module!s:.80}.{name!s:.80}, which a schedule has no need of")
        return _ALLOWED[module, name]


def read_last_runs(path: str, zone: datetime.tzinfo) -> dict[str, tuple[datetime.datetime, int]]:
    """Each entry's last run and count of runs. A time with no zone is in `zone`."""
    data = _entries_of(path)
    try:
        if any("PUT" in code.name and int(slot or 0) > _MOST_MEMOS for code, slot, _ in pickletools.genops(data)):
            raise pickle.UnpicklingError("it asks for more memory than a schedule needs")
        last_runs = {}
        for name, entry in _Unpickler(io.BytesIO(data)).load().items():
            _, _, when, runs, *_ = entry.args
            last_runs[str(name)] = (when if when.tzinfo else when.replace(tzinfo=zone), int(runs))
    except Exception as error:
        raise ImproperlyConfigured(f"{path} is not a schedule that can be imported: {error}.") from None
    return last_runs


def _entries_of(path: str) -> bytes:
    """Opening a dbm file can write to it, so a copy is opened."""
    stem, suffix = os.path.splitext(path)
    base = stem if suffix in (".dat", ".dir", ".bak", ".pag") else path
    if not (parts := [each for each in _SUFFIXES if os.path.isfile(base + each)]):
        raise ImproperlyConfigured(
            f"There is no file {path}. Celery's is named celerybeat-schedule, unless -s gave it."
        )
    if sum(os.path.getsize(base + each) for each in parts) > _LARGEST:
        raise ImproperlyConfigured(f"{path} is larger than {_LARGEST // 2**20} MiB, which is the most that is read.")
    with tempfile.TemporaryDirectory() as folder:
        copy = os.path.join(folder, "schedule")
        try:
            for each in parts:
                shutil.copyfile(base + each, copy + each)
            if not dbm.whichdb(copy) and os.path.exists(copy):  # ndbm's file, named with the suffix that ndbm adds.
                os.rename(copy, copy + ".db")
            with dbm.open(copy, "r") as shelf:
                return bytes(shelf[b"entries"])
        except KeyError:
            raise ImproperlyConfigured(f"{path} is a shelve file, but holds no schedule.") from None
        except Exception as error:
            raise ImproperlyConfigured(
                f"{path} cannot be read as a shelve file ({error}). Run this with the Python that Celery's beat ran on."
            ) from None
