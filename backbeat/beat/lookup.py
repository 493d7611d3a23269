"""Finding a scheduler's class by its name."""

from typing import TYPE_CHECKING, Any

from backbeat.exceptions import ImproperlyConfigured
from backbeat.imports import resolve
from backbeat.wording import did_you_mean

if TYPE_CHECKING:
    from backbeat.beat.scheduler import Scheduler

ENTRY_POINTS = "backbeat.beat_schedulers"


def scheduler_class(name: Any, group: str = ENTRY_POINTS) -> "type[Scheduler]":
    """From a class, a dotted name, or the name of an entry point in `group`."""
    if isinstance(name, str) and name.startswith(("celery.beat:", "celery.beat.")):
        name = "backbeat" + name.removeprefix("celery")
    if isinstance(name, str) and not {".", ":"}.intersection(name):
        from importlib.metadata import entry_points

        known = {each.name: each.value for each in entry_points(group=group)}
        if name not in known:
            raise ImproperlyConfigured(
                f"No scheduler is installed as {name!r}.{did_you_mean(name, known)} "
                "Give the name of a class, as in 'package.module:Name'."
            )
        name = known[name]
    found: type[Scheduler] = resolve(name, "the scheduler")
    if not isinstance(found, type) or not hasattr(found, "tick"):
        raise ImproperlyConfigured(f"{name!r} is not a scheduler: it should be a subclass of backbeat.beat.Scheduler.")
    return found
