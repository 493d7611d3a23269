"""Beat: which slots are due, claiming each once, and sending it.

Celery's interface    entry, scheduler (with agenda), persistent; service, embedded, program
Reading jobs          declare, checks, code
Policy, with no I/O   records, timetable, plan, slots, runs
One beat at work      node, engine, courier, releases, retention, election
Other processes       ledger for workers; overview, live, backfill, views and why for people; shelves from Celery
Storage               book, over one of stores/
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from backbeat.beat.embedded import EmbeddedService
    from backbeat.beat.entry import BeatLazyFunc, ScheduleEntry
    from backbeat.beat.persistent import PersistentScheduler
    from backbeat.beat.scheduler import DEFAULT_MAX_INTERVAL, Scheduler, SchedulingError
    from backbeat.beat.service import Service

__all__ = [
    "DEFAULT_MAX_INTERVAL",
    "BeatLazyFunc",
    "EmbeddedService",
    "PersistentScheduler",
    "ScheduleEntry",
    "Scheduler",
    "SchedulingError",
    "Service",
]

_HOMES = {
    "DEFAULT_MAX_INTERVAL": "scheduler",
    "BeatLazyFunc": "entry",
    "EmbeddedService": "embedded",
    "PersistentScheduler": "persistent",
    "ScheduleEntry": "entry",
    "Scheduler": "scheduler",
    "SchedulingError": "scheduler",
    "Service": "service",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'backbeat.beat' has no attribute {name!r}")
        return getattr(import_module(f"backbeat.beat.{_HOMES[name]}"), name)
