"""Reading settings out of a module, an object or the environment, where other names live too."""

import datetime
import re
import warnings
from collections.abc import Collection, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from backbeat.conf import files
from backbeat.conf.celery_names import has_no_effect, modern
from backbeat.exceptions import BackbeatWarning, ImproperlyConfigured
from backbeat.imports import resolve
from backbeat.wording import did_you_mean

_OLDEST_PREFIXES = ("BROKER_", "CELERYBEAT_", "CELERYD_")
_SECTIONS = ("beat_", "broker_", "result_", "task_", "worker_")
_PLACES = ("broker_url", "result_backend", "beat_store_url")
_COMMAND_LINE_VARIABLES = ("BACKBEAT_APP", files.VARIABLE)
_CELERY_VARIABLES = ("CELERY_BROKER_URL", "CELERY_RESULT_BACKEND")
# Kubernetes sets these in every pod that has a service named backbeat-something beside it.
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP)\w*)?)")


def load_object(name: Any) -> Any:
    """The module or attribute that `name` names; anything but text is itself."""
    if not isinstance(name, str) or ":" in name:
        return resolve(name, "the configuration")
    try:
        return import_module(name)
    except ImportError as error:
        if "." not in name or error.name != name:
            raise ImproperlyConfigured(f"Cannot load the configuration {name!r}: {error}.") from error
        return resolve(name, "the configuration")


def from_object(source: Any, namespace: str | None, declared: Collection[str]) -> dict[str, Any]:
    """The names in `source` that are settings, or were meant to be, with their values."""
    is_mapping = isinstance(source, Mapping)
    names = [str(name) for name in (source if is_mapping else dir(source))]
    read = source.__getitem__ if is_mapping else lambda name: getattr(source, name)
    # As in Celery, Django's own zone is the default for jobs.
    found = {"timezone": read("TIME_ZONE")} if "TIME_ZONE" in names and read("TIME_ZONE") else {}
    names = [name for name in names if name != "TIME_ZONE"]
    if not namespace:
        return found | {name: read(name) for name in names if is_mapping or _looks_like_setting(name, source, declared)}
    prefix = namespace.lower().rstrip("_") + "_"
    # Celery reads the oldest spellings, such as BROKER_URL, whatever the namespace.
    old = [name for name in names if name.startswith(_OLDEST_PREFIXES) and modern(name) in declared]
    found |= {modern(name): read(name) for name in old}
    for name in names:
        if name.lower().startswith(prefix):
            short = name.lower().removeprefix(prefix)
            found[short if short in declared or prefix != "celery_" else name] = read(name)
    return found


def _looks_like_setting(name: str, source: Any, declared: Collection[str]) -> bool:
    """Tells a setting, even a misspelt one, from a module's imports and helper variables."""
    short = modern(name)
    value = None if name.startswith("_") else getattr(source, name)
    if name.startswith("_") or isinstance(value, ModuleType) or value is datetime.timezone:
        return False
    if short in declared or callable(value):
        return short in declared
    meant_for_us = name.islower() or short != name.lower()
    return bool(did_you_mean(short, declared, 0.85)) or (
        meant_for_us and (has_no_effect(short) or short.startswith(_SECTIONS))
    )


def is_anothers(name: str, declared: Collection[str]) -> bool:
    """Whether a name is another library's, as in a Flask app's config: in capitals, and like none of ours."""
    short = modern(name)
    if not name.isupper() or name.startswith((*_OLDEST_PREFIXES, "_")) or short.startswith("redbeat_"):
        return False
    if name.startswith("CELERY_") and (has_no_effect(short) or short.startswith(_SECTIONS)):
        return False
    return not did_you_mean(short, [each for each in declared if each.islower()], 0.85)


def from_environment(environ: Mapping[str, str], declared: Collection[str]) -> dict[str, tuple[str, str]]:
    """For each setting that the environment gives: its text, and the variable."""
    found = {modern(name): (environ[name], name) for name in _CELERY_VARIABLES if environ.get(name)}
    for variable, value in environ.items():
        name = variable.removeprefix("BACKBEAT_").lower()
        if not variable.startswith("BACKBEAT_") or variable in _COMMAND_LINE_VARIABLES:
            continue
        if name not in declared and _SERVICE_LINK.fullmatch(variable):
            continue
        if name in _PLACES and not value.strip():  # As a deploy leaves it when its secret is missing.
            warnings.warn(f"{variable} is empty, and has no effect.", BackbeatWarning, stacklevel=2)
        elif name in declared or has_no_effect(name) or name.startswith(_SECTIONS) or did_you_mean(name, declared, 0.7):
            found[name] = (value, variable)
        else:
            warnings.warn(f"{variable} names no setting, and has no effect.", BackbeatWarning, stacklevel=2)
    return found
