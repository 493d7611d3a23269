"""What is checked about the code's jobs at start-up, so that one faulty job is named and stops no other."""

import logging
from collections.abc import Callable, Collection, Mapping
from copy import copy
from functools import cache
from inspect import signature
from typing import TYPE_CHECKING, Any

from backbeat.beat.declare import jobs_in_code, read_entry, refusal
from backbeat.beat.entry import ScheduleEntry, evaluated
from backbeat.exceptions import ImproperlyConfigured
from backbeat.schedules import crontab
from backbeat.wording import did_you_mean

if TYPE_CHECKING:
    from backbeat.app.app import App

logger = logging.getLogger("backbeat.beat")

CLEAN_UP = "celery.backend_cleanup"
_MOST_NAMED = 20


def default_jobs(app: "App") -> dict[str, Any]:
    if not app.conf.result_expires or app.backend.supports_autoexpire:
        return {}
    return {CLEAN_UP: {"task": CLEAN_UP, "schedule": crontab(0, 4), "options": {"expires": 12 * 3600}}}


def make_entry(app: "App", name: str, written: Any, kind: type[ScheduleEntry] = ScheduleEntry) -> ScheduleEntry | None:
    """The entry that was written as a mapping; None if it is turned off."""
    if isinstance(written, ScheduleEntry):
        return _adopt(app, name, written)
    own = _own_parameters(kind.__init__) if isinstance(written, Mapping) else ()
    extra = {key: written[key] for key in own if key in written}
    fields = read_entry(name, {key: written[key] for key in written if key not in extra} if extra else written)
    if fields is None:
        return None
    policies = fields.pop("policies")
    entry = kind(**fields, **extra, name=name, app=app)
    entry.policies = policies
    return entry


@cache
def _own_parameters(initialiser: Callable[..., None]) -> frozenset[str]:
    """What a subclass of ScheduleEntry takes besides, and its entries may therefore have as keys."""
    return frozenset(signature(initialiser).parameters).difference(signature(ScheduleEntry.__init__).parameters)


def _adopt(app: "App", name: str, entry: ScheduleEntry) -> ScheduleEntry:
    """Give an entry that was made elsewhere, or unpickled, its app."""
    entry.app, entry.name = app, entry.name or name
    if entry.schedule is not None and getattr(entry.schedule, "app", app) is not app:
        vars(entry)["schedule"] = copy(entry.schedule)
        entry.schedule.app = app
    return entry


def check_sendable(app: "App", entry: ScheduleEntry) -> None:
    """Encode the entry's message, without sending it and without calling its lazy arguments."""
    try:
        arguments = evaluated(entry.args, entry.kwargs, lambda _: None)
        if (task := app.tasks.get(entry.task)) is not None and task.typing:
            task.check_arguments(*arguments)
        app.prepare(entry.task, *arguments, **(entry.options or {}))
    except Exception as error:
        raise refusal(entry.name, f"it cannot be sent: {error}") from None


def sort_out(
    app: "App", written: Mapping[str, Any], make: Callable[[str, Any], ScheduleEntry | None]
) -> tuple[dict[str, ScheduleEntry], dict[str, str]]:
    """The entries that are sound, and what is wrong with each of the others."""
    entries, faults = {}, {}
    for name, each in written.items():
        try:
            if (entry := make(name, each)) is not None:
                check_sendable(app, entry)
                entries[name] = entry
        except ImproperlyConfigured as error:
            faults[name] = str(error)
    return entries, faults


def entries_in_code(app: "App") -> tuple[dict[str, ScheduleEntry], dict[str, str]]:
    """The entries that a beat of this app would start with, and the faults of the rest."""
    return sort_out(app, default_jobs(app) | jobs_in_code(app), lambda name, each: make_entry(app, name, each))


def log_faults(faults: Mapping[str, str], written: Mapping[str, Any]) -> None:
    for name, fault in faults.items():
        file = getattr(written[name], "origin", None)
        logger.error("%s%s It will not run; the other jobs will.", f"{file}: " if file else "", fault)


def warn_of_doubts(app: "App", entries: Mapping[str, ScheduleEntry], supported: Collection[str], by: str) -> None:
    """Name the jobs that will be sent, but perhaps not as their author meant."""
    doubts = 0
    for name, entry in entries.items():
        if doubts >= _MOST_NAMED:
            logger.warning("Further warnings about jobs are left out.")
            return
        if entry.task not in app.tasks:
            doubts += 1
            hint = did_you_mean(entry.task, app.tasks)
            logger.warning(
                "The job %r names the task %r, which is not known here; it is sent by name.%s", name, entry.task, hint
            )
        policies = {key for key, value in entry.policies.items() if value not in ("allow", "once")}
        if ignored := sorted(policies.difference(supported)):
            doubts += 1
            logger.warning(
                "The job %r has %s, which %s does not enforce; the default scheduler does.",
                name,
                ", ".join(ignored),
                by,
            )
