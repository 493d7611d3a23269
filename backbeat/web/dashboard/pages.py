"""What each page shows, and what its buttons do. All of it may block, so it runs on threads."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from backbeat import urls
from backbeat.app.queues import queues_in_use
from backbeat.beat.overview import UnknownJob
from backbeat.beat.stores.location import locate
from backbeat.beat.views import HistoryRow, JobInfo, history_row
from backbeat.exceptions import ImproperlyConfigured, QueueNotFound, StorageError
from backbeat.protocol.deliveries import DeadLetter
from backbeat.web.backlog import Backlog, read_backlog
from backbeat.web.census import UNUSUAL_STATES, JobReader, state_of
from backbeat.web.dashboard import figures, words
from backbeat.web.dashboard.roster import Member, Roster
from backbeat.web.readings import Reading

if TYPE_CHECKING:
    from backbeat.app.app import App

Query = Mapping[str, str]
Facts = dict[str, Any]

_A_PAGE = 25
_STRIP_LENGTH = 20
_HISTORY_SHOWN = 100
_MOST_DEAD_LETTERS = 1000
_LONGEST_TEXT = 4000


class Paging(NamedTuple):
    number: int
    last: int
    total: int

    @classmethod
    def of(cls, query: Query, total: int) -> "Paging":
        asked, last = query.get("page", "").strip()[:9], max(1, -(-total // _A_PAGE))
        return cls(min(max(int(asked), 1), last) if asked.isdecimal() else 1, last, total)

    @property
    def span(self) -> slice:
        return slice((self.number - 1) * _A_PAGE, min(self.number * _A_PAGE, self.total))


class JobRow(NamedTuple):
    job: JobInfo
    state: str
    #: Newest first.
    history: list[HistoryRow]
    why: str


@dataclass
class Outlook:
    """What the head of every page says. A server that did not answer leaves None, and a line in `faults`."""

    beats: list[str] | None
    backlog: Backlog | None
    workers: list[Member]
    faults: dict[str, str]

    @property
    def online(self) -> list[Member]:
        return [each for each in self.workers if each.state == "online"]


class Pages:
    def __init__(self, app: "App") -> None:
        app.import_modules()
        self._app = app
        self._jobs = JobReader(app)
        self._roster = Roster(app)
        self._queues = queues_in_use(app)
        self._consumed: set[str] = set()
        self._beats = Reading(self._jobs.book.live_beats)
        self._census = Reading(self._jobs.census)
        self._backlog = Reading(self._read_backlog)

    def jobs(self, query: Query) -> Facts:
        outlook, schedule = self._outlook(), self._app.schedule
        search, state = query.get("q", "").strip(), query.get("state", "")
        facts = {"outlook": outlook, "search": search, "state": "", "rows": [], "census": None}
        if outlook.beats is None:
            return facts
        self._census.begin()
        facts["census"] = census = self._census.latest()
        if state in UNUSUAL_STATES:
            names = [name for name in (census.named[state] if census else ()) if search.casefold() in name.casefold()]
            paging, jobs = Paging.of(query, len(names)), []
            for name in names[paging.span]:
                with suppress(UnknownJob):
                    jobs.append(schedule.get(name))
        else:
            state, paging = "", Paging.of(query, schedule.count(search))
            jobs = schedule.list(search, paging.span.start, _A_PAGE)
        return facts | {"state": state, "paging": paging, "rows": self._rows(jobs, _STRIP_LENGTH)}

    def job(self, query: Query) -> Facts:
        outlook, job = self._outlook(), self._app.schedule.get(query.get("name", ""))
        (row,) = self._rows([job], _HISTORY_SHOWN)
        stored, call = self._jobs.book.read(jobs=[job.name]).jobs.get(job.name), None
        if stored and stored.definition.call:
            parts = zip(("args", "kwargs"), orjson.loads(stored.definition.call), strict=False)
            call = {name: orjson.dumps(part).decode()[:_LONGEST_TEXT] for name, part in parts if part}
        failed = next((each for each in row.history if each.outcome == "failed"), None)
        paging = Paging.of(query, len(row.history))
        return {
            "outlook": outlook,
            "row": row._replace(why=row.why or self._why(job.name)),
            "call": call or {},
            "plot": figures.plot(row.history),
            "failed": failed,
            "traceback": failed and self._traceback(failed.task_id),
            "paging": paging,
        }

    def workers(self, query: Query) -> Facts:
        outlook = self._outlook()
        paging = Paging.of(query, len(outlook.workers))
        shown = [(each, figures.graphs(each.stats.get("steps"))) for each in outlook.workers[paging.span]]
        return {"outlook": outlook, "workers": shown, "paging": paging, "unheard": self._roster.fault}

    def queues(self, query: Query) -> Facts:
        outlook = self._outlook()
        depths = outlook.backlog.depths if outlook.backlog else {}
        rows = [
            (name, depths[name], [each.name for each in outlook.online if name in each.queues])
            for name in sorted(depths)
        ]
        places = {"Broker": str(self._app.broker), "Beat's store": str(locate(self._app))}
        places["Results"] = urls.mask(self._app.backend.url) if self._app.backend.enabled else "not kept"
        return {"outlook": outlook, "queues": rows, "deepest": max([1, *depths.values()]), "places": places}

    def dead(self, query: Query) -> Facts:
        outlook = self._outlook()
        total = outlook.backlog.dead_letters if outlook.backlog else 0
        paging = Paging.of(query, min(total, _MOST_DEAD_LETTERS))
        letters = self._app.dead_letters.list(paging.span.stop)[paging.span] if total else []
        return {
            "outlook": outlook,
            "letters": [self._letter(each) for each in letters],
            "paging": paging,
            "total": total,
        }

    def change(self, action: str, subject: str) -> str:
        """Do what a button asks, and say what was done."""
        schedule, dead = self._app.schedule, self._app.dead_letters
        actions: dict[str, tuple[Callable[[str], object], str]] = {
            "pause": (schedule.pause, "Paused {}."),
            "resume": (schedule.resume, "Resumed {}."),
            "run": (schedule.run, "Asked for a run of {}."),
            "retry": (dead.retry, "Sent {} again."),
            "drop": (dead.drop, "Dropped {}."),
        }
        if action not in actions:
            raise ImproperlyConfigured(f"The action must be one of {', '.join(actions)}.")
        do, done = actions[action]
        do(subject)
        self._census.expire()
        return done.format(subject)

    def close(self) -> None:
        self._roster.close()

    def _outlook(self) -> Outlook:
        workers = self._roster.members()
        self._consumed = {name for each in workers for name in each.queues}
        self._beats.begin()
        self._backlog.begin()
        beats, backlog = self._beats.fresh(), self._backlog.fresh()
        faults = {
            "Beat's store": beats is None and self._beats.fault,
            "The broker": backlog is None and self._backlog.fault,
        }
        return Outlook(beats, backlog, workers, {server: fault for server, fault in faults.items() if fault})

    def _read_backlog(self) -> Backlog:
        queues = {queue.name: queue for queue in self._queues}
        for name in self._consumed - queues.keys():
            with suppress(QueueNotFound, ValueError):
                queues[name] = self._app.router.queue(name)
        return read_backlog(self._app, queues.values())

    def _rows(self, jobs: list[JobInfo], depth: int) -> list[JobRow]:
        book, rows = self._jobs.book, []
        now, stored, _ = book.read(jobs=[job.name for job in jobs])
        for job in jobs:
            runs = sorted(book.history(job.name, 0, depth), key=lambda run: run.slot, reverse=True)
            record = stored.get(job.name)
            active = book.read(runs=record.active).runs.values() if record and record.active else ()
            state = (
                state_of(record, any(self._jobs.is_waiting(run, now) for run in (*runs, *active)), now)
                if record
                else "ok"
            )
            history = [history_row(run, self._app.timezone) for run in runs]
            rows.append(JobRow(job, state, history, "" if state == "ok" else self._why(job.name)))
        return rows

    def _why(self, name: str) -> str:
        """The sentence without the job's name, which stands beside it."""
        try:
            sentence = words.with_short_times(self._app.schedule.why(name).removeprefix(name), self._app.timezone)
        except UnknownJob:
            return ""
        return sentence[2:3].upper() + sentence[3:] if sentence.startswith(": ") else f"It{sentence}"

    def _traceback(self, task_id: str | None) -> str:
        if task_id and self._app.backend.enabled:
            with suppress(StorageError, ImproperlyConfigured):
                return str(self._app.AsyncResult(task_id).traceback or "")[-_LONGEST_TEXT:]
        return ""

    def _letter(self, letter: DeadLetter) -> Facts:
        """Its body is never decoded here: that may be why it was parked."""
        try:
            headers = orjson.loads(letter.message)["headers"]
            call = {name: str(headers[f"{name}repr"])[:_LONGEST_TEXT] for name in ("args", "kwargs")}
        except (ValueError, KeyError, TypeError):
            call = {}
        return letter._asdict() | {
            "call": call,
            "parked_at": datetime.fromtimestamp(letter.parked_at, self._app.timezone),
            "message": letter.message[:_LONGEST_TEXT].decode(errors="backslashreplace"),
        }
