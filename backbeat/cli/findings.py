"""What `backbeat check` looks for. Nothing here starts a step, sends a message or creates a file."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from backbeat import logs, patching, urls
from backbeat.beat import checks
from backbeat.beat.code import Code, define
from backbeat.beat.declare import jobs_in_code, refusal
from backbeat.beat.instants import span
from backbeat.beat.lookup import scheduler_class
from backbeat.beat.stores.location import locate
from backbeat.cli.progress import with_progress
from backbeat.clock import SYSTEM_CLOCK
from backbeat.imports import resolve
from backbeat.logs.formats import LineFormatter
from backbeat.pools import pool_class
from backbeat.storage.sqlite import is_writable, path_of
from backbeat.wording import did_you_mean
from backbeat.worker.assembly import assemble

if TYPE_CHECKING:
    from backbeat.app.app import App

_SQLITE_HEADER = b"SQLite format 3\0"


class Finding(NamedTuple):
    #: "settings", "jobs", "steps" or "servers".
    area: str
    message: str


def in_settings(app: "App") -> Iterator[Finding]:
    """Values that are well formed, but name something that is not there."""
    conf = app.conf
    yield from _attempt("settings", lambda: _find_pool(conf.worker_pool))
    yield from _attempt("settings", lambda: scheduler_class(conf.beat_scheduler))
    yield from _attempt("settings", lambda: resolve(conf.worker_timer, "the timer"))
    yield from _attempt("settings", lambda: app.prepare("backbeat.check"))
    if conf.worker_log_format.lower() != logs.JSON:
        yield from _attempt("settings", lambda: LineFormatter(conf.worker_log_format, conf.worker_task_log_format))
    # Making these reads their URLs and imports their clients, but connects to nothing.
    yield from _attempt("settings", lambda: (app.broker, app.backend, locate(app).open(app).close()))


def _find_pool(name: Any) -> None:
    if library := pool_class(name).green:
        patching.require(library)


def in_steps(app: "App") -> Iterator[Finding]:
    return _attempt("steps", lambda: assemble(app))


def in_jobs(app: "App") -> Iterator[Finding]:
    code, now = Code(app.timezone, app.conf.beat_cron_starting_deadline), span(SYSTEM_CLOCK.time())
    nearest_task = cache(lambda name: did_you_mean(name, app.tasks))

    def check(name: str, written: Any) -> None:
        if (entry := checks.make_entry(app, name, written)) is None:
            return
        if entry.task not in app.tasks:
            raise refusal(name, f"there is no task {entry.task!r:.200}.{nearest_task(entry.task[:200])}")
        checks.check_sendable(app, entry)
        code.entries[name], code.definitions[name] = entry, define(entry, code.zone)
        job = code.new_job(name, "code", code.definitions[name], now)
        table = code.timetable(job)
        if job.next is None or (table.has_slots and table.upcoming() is None):
            raise refusal(name, "it will never fire, as it has no slot left that its end_at and exclude allow")

    for name, written in with_progress(jobs_in_code(app).items(), "Checking jobs"):
        where = f"{written.origin}: " if hasattr(written, "origin") else ""
        yield from _attempt("jobs", lambda: check(name, written), where)  # noqa: B023


def in_servers(app: "App") -> Iterator[Finding]:
    """All are asked at once, so that this takes one time-out at most."""
    asks = {"The broker": _ask_broker, "The result backend": _ask_backend, "Beat's store": _ask_store}

    def ask(label: str) -> list[Finding]:
        return list(_attempt("servers", lambda: asks[label](app), f"{label}: "))

    with ThreadPoolExecutor(len(asks)) as threads:
        for findings in threads.map(ask, asks):
            yield from findings


def _ask_broker(app: "App") -> None:
    broker = app.broker
    if not _is_a_sound_file(broker.url):
        try:
            driver = broker.connect()
        except broker.errors as error:
            raise OSError(f"{broker} cannot be reached: {error}") from None
        driver.close()


def _ask_backend(app: "App") -> None:
    if app.conf.result_backend and app.backend.enabled and not _is_a_sound_file(app.backend.url):
        app.backend.get_task_meta("backbeat-check")


def _ask_store(app: "App") -> None:
    location = locate(app)
    if location.url not in (app.broker_url, app.conf.result_backend) and not _is_a_sound_file(location.url):
        store = location.open(app)
        try:
            store.get([])
        finally:
            store.close()


def _is_a_sound_file(url: str) -> bool:
    """False for a server; raises for an SQLite file that could not be used."""
    if urls.family(url) != "sqlite":
        return False
    if not is_writable(path := path_of(url)):
        raise OSError(f"{path} must be a file that this user can write, in a folder that exists.")
    if os.path.exists(path):
        with open(path, "rb") as file:
            if file.read(len(_SQLITE_HEADER)) not in (b"", _SQLITE_HEADER):
                raise OSError(f"{path} is not an SQLite file.")
    return True


def _attempt(area: str, work: Callable[[], object], prefix: str = "") -> Iterator[Finding]:
    try:
        work()
    except Exception as error:
        text = " ".join([str(error) or repr(error), *getattr(error, "__notes__", ())])
        yield Finding(area, prefix + urls.mask_within(" ".join(text.split())))
