"""What a worker or a beat says about its schedule when it starts. Nothing here touches the network."""

from itertools import islice
from typing import TYPE_CHECKING, Any

from backbeat.beat import checks
from backbeat.beat.declare import jobs_in_code
from backbeat.beat.lookup import scheduler_class
from backbeat.beat.stores.location import Location, locate
from backbeat.exceptions import ImproperlyConfigured
from backbeat.storage.sqlite import is_writable

if TYPE_CHECKING:
    from backbeat.app.app import App

_MOST_JOBS_SHOWN = 20
_MODES = {
    "shared": "shared: any number of beats send each slot once",
    "elected": "one sender, elected through RabbitMQ",
    "machine": "shared by the beats of this machine only",
    "alone": "for this beat alone",
}
_LACKS = (
    "overlap, fixed_delay, history and the live schedule reach only this machine's workers. "
    "Set beat_store_url to share them."
)


def describe(app: "App") -> list[str]:
    """Lines about the store and the jobs. Raises ImproperlyConfigured if beat could never start."""
    from backbeat.beat.persistent import PersistentScheduler

    kind = scheduler_class(app.conf.beat_scheduler)
    lines = [] if kind is PersistentScheduler else [f"scheduler: {kind.__module__}.{kind.__qualname__}"]
    if issubclass(kind, PersistentScheduler):
        location = locate(app)
        _check(app, location)
        lines += store_lines(location)
    else:
        lines.append("it chooses its own jobs; the code has these:")
    return lines + job_lines(app)


def store_lines(location: Location) -> list[str]:
    lines = [f"store: {location} ({_MODES[location.mode]})"]
    if location.mode == "elected":
        lines.append("a slot may be lost or repeated when the sender changes machine")
    if location.mode == "machine":
        lines.append("a beat on another machine would repeat these jobs")
    return lines if location.hears_workers else [*lines, _LACKS]


def warning_about(location: Location) -> str | None:
    if location.mode != "alone":
        return None
    return (
        f"This beat keeps its state in {location}, outside the shared store, so any other beat will repeat its jobs. "
        "Leave out -s (beat_schedule_filename) to have each slot sent once."
    )


def job_lines(app: "App") -> list[str]:
    jobs = jobs_in_code(app)
    lines = [f"job {name}: {_in_words(app, name, written)}" for name, written in islice(jobs.items(), _MOST_JOBS_SHOWN)]
    if len(jobs) > _MOST_JOBS_SHOWN:
        lines.append(f"and {len(jobs) - _MOST_JOBS_SHOWN} more jobs: see `backbeat schedule list`")
    return lines or ["no jobs in the code"]


def _in_words(app: "App", name: str, written: Any) -> str:
    try:
        if (entry := checks.make_entry(app, name, written)) is None:
            return "turned off"
        checks.check_sendable(app, entry)
        return str(entry.schedule.describe())
    except Exception:
        return "FAULTY, and will not run (the log says why)"


def _check(app: "App", location: Location) -> None:
    location.open(app).close()
    if (path := location.path) and not is_writable(path):
        raise ImproperlyConfigured(
            f"Beat cannot keep its state in {path}: name a file that this user can write, in a folder that exists."
        )
