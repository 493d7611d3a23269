"""`/metrics`: every series that a worker or a beat exposes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from backbeat.beat.lookup import scheduler_class
from backbeat.beat.persistent import PersistentScheduler
from backbeat.beat.stores.location import locate
from backbeat.web.backlog import Backlog, read_backlog
from backbeat.web.census import Census, JobReader
from backbeat.web.health import Checkup
from backbeat.web.readings import Reading
from backbeat.web.server import Reply
from backbeat.web.tally import Spread, Tally

if TYPE_CHECKING:
    from backbeat.app.app import App
    from backbeat.worker.worker import Worker

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_FOR_EACH_JOB = {
    "overdue": (GaugeMetricFamily, "job_overdue_seconds", "How long the next slot has been due without being sent."),
    "lateness": (GaugeMetricFamily, "job_lateness_seconds", "How late the latest slot was sent."),
    "last_success": (GaugeMetricFamily, "job_last_success_timestamp_seconds", "When a run last succeeded."),
    "failures": (GaugeMetricFamily, "job_consecutive_failures", "Runs that have failed in a row."),
    "runs": (CounterMetricFamily, "job_runs", "Slots that were sent."),
    "missed": (CounterMetricFamily, "job_missed_slots", "Slots that were missed."),
}


class Metrics:
    """Servers are read at each scrape. One that does not answer has its series left out, and `backbeat_up` says so."""

    def __init__(self, app: "App", checkup: Checkup, worker: "Worker | None" = None) -> None:
        self._checkup = checkup
        self._worker = worker
        launch: dict[str, Any] = {"call_soon": worker.loop.call_soon} if worker else {}
        self._readings: dict[str, Reading[Any]] = {
            "broker": Reading(lambda: read_backlog(app, worker.queues if worker else app.router.declared), **launch)
        }
        self._census: Reading[Census] | None = None
        sees_store = worker is None or worker.beat is not None or locate(app).mode == "shared"
        if sees_store and issubclass(scheduler_class(app.conf.beat_scheduler), PersistentScheduler):
            jobs, most = JobReader(app), app.conf.metrics_max_jobs
            self._readings["store"] = Reading(jobs.book.live_beats, **launch)
            self._census = Reading(lambda: jobs.census(most), **launch)
        self._tally = Tally(app.tasks)
        if worker:
            # A series that first appears at 1 shows no increase, so the first failure would raise no alert.
            own = app.tasks.own_names()
            self._tally.outcomes.update({(name, outcome): 0 for name in own for outcome in ("succeeded", "failed")})
            worker.dispatcher.observers.append(self._tally.note)

    def reply(self) -> Reply:
        return Reply(200, generate_latest(self), _CONTENT_TYPE)

    def collect(self) -> Iterator[Metric]:
        for reading in self._readings.values():
            reading.begin()
        found = {name: reading.fresh() for name, reading in self._readings.items()}
        answered = {name: value is not None for name, value in found.items()}
        yield _gauge("up", "Whether a server answered this scrape.", answered, "server")
        steps = self._checkup()
        yield _gauge("step_ready", "Whether a step is ready.", {k: bool(v.ready) for k, v in steps.items()}, "step")
        yield _gauge("step_live", "Whether it makes progress.", {k: bool(v.live) for k, v in steps.items()}, "step")
        if self._worker:
            yield from _of_tasks(self._worker, self._tally)
        if backlog := found["broker"]:
            yield from _of_queues(backlog)
        if self._census and (beats := found["store"]) is not None:
            yield GaugeMetricFamily("backbeat_beats_alive", "Beats that the store has heard from lately.", len(beats))
            self._census.begin()
            if census := self._census.latest():
                yield from _of_jobs(census)


def _of_tasks(worker: "Worker", tally: Tally) -> Iterator[Metric]:
    ended = CounterMetricFamily("backbeat_tasks", "Runs that have ended in this worker.", labels=["task", "outcome"])
    for labels, count in sorted(tally.outcomes.copy().items()):
        ended.add_metric(labels, count)
    yield ended
    yield _histogram("task_duration_seconds", "How long runs took.", tally.run_times.copy(), "task")
    yield _histogram("task_wait_seconds", "From being sent, or due, to starting.", tally.waits.copy(), "queue")
    yield GaugeMetricFamily("backbeat_tasks_running", "Tasks that this worker is running.", len(worker.pool.running))
    yield GaugeMetricFamily("backbeat_concurrency", "Tasks that it can run at once.", worker.pool.concurrency)


def _of_queues(backlog: Backlog) -> Iterator[Metric]:
    yield _gauge("queue_depth", "Messages that are ready, and that no worker holds.", backlog.depths, "queue")
    yield GaugeMetricFamily("backbeat_dead_letters", "Messages that are parked.", backlog.dead_letters)


def _of_jobs(census: Census) -> Iterator[Metric]:
    counts = {state: len(names) for state, names in census.named.items()}
    yield _gauge("jobs", "Jobs in each state.", {"ok": census.total - sum(counts.values()), **counts}, "state")
    for attribute, (kind, name, meaning) in _FOR_EACH_JOB.items():
        values = ((job, getattr(figures, attribute)) for job, figures in census.figures.items())
        yield _family(kind, name, meaning, values, "job_name")  # Prometheus keeps the label `job` for itself.


def _gauge(name: str, meaning: str, values: Mapping[str, float], label: str) -> Metric:
    return _family(GaugeMetricFamily, name, meaning, values.items(), label)


def _family(kind: Callable[..., Any], name: str, meaning: str, values: Iterable[tuple[str, Any]], label: str) -> Metric:
    family = kind(f"backbeat_{name}", meaning, labels=[label])
    for key, value in values:
        if value is not None:
            family.add_metric([key], value)
    return family  # type: ignore[no-any-return]


def _histogram(name: str, meaning: str, spreads: Mapping[str, Spread], label: str) -> Metric:
    family = HistogramMetricFamily(f"backbeat_{name}", meaning, labels=[label])
    for key, spread in sorted(spreads.items()):
        family.add_metric([key], spread.buckets(), spread.total)
    return family
