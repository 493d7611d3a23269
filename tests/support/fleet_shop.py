"""The tasks of a `Fleet`. The same source is saved once for Celery and once for Backbeat."""

import os
import time
from pathlib import Path

from kombu import serialization
from kombu.utils import json

from backbeat import App, Task, chain, chord, group, signals, signature  # noqa: F401 - For the scenarios.
from backbeat.exceptions import SoftTimeLimitExceeded
from backbeat.utils.log import get_task_logger
from backbeat.worker.control import control_command, inspect_command

serialization.register(
    "backwards", lambda value: json.dumps(value).encode()[::-1], lambda data: json.loads(data[::-1]), "x/back", "binary"
)

HERE = Path(__file__).parent
app = App("shop", broker=BROKER, backend=BACKEND, set_as_current=False)  # noqa: F821 - Filled in when it is saved.
app.conf.update(
    accept_content=["json", "backwards"],
    task_routes={"routed": {"queue": "side"}},
    task_queue_max_priority=10,
    worker_prefetch_multiplier=1,
)
logger = get_task_logger(__name__)


def task(function=None, **options):
    if function is None:
        return lambda function: task(function, **options)
    return app.task(function, name=function.__name__, shared=False, **options)


def write(book, line):
    with open(HERE / f"{book}.notes", "a") as file:
        file.write(f"{line}\n")


@task
def add(x, y):
    return x + y


@task
def total(numbers):
    return sum(numbers)


@task
def echo(*args):
    return list(args)


@task
def boom(*args):
    raise KeyError("no stock", 7)


@task
def note(value, book):
    write(book, value)
    return value


@task
def explain(request, exc, traceback, book):
    write(book, f"{request.id} {type(exc).__name__}")


@task(bind=True)
def about(self, *args):
    request = self.request
    names = ("id", "root_id", "parent_id", "retries", "hostname", "tenant")
    facts = {name: request.get(name) for name in names}
    return facts | {name: request.delivery_info[name] for name in ("routing_key", "priority")} | {"at": time.time()}


@task(bind=True)
def routed(self):
    return self.request.delivery_info["routing_key"]


@task(bind=True, max_retries=2)
def flaky(self, failures):
    if self.request.retries < failures:
        raise self.retry(exc=ValueError("not yet"), countdown=0)
    return self.request.retries


@task(bind=True, acks_late=True)
def occupy(self, gate):
    """Like `hold`. With late acks a Celery worker fetches no more than it can run, and leaves the rest to others."""
    write(gate, self.request.hostname)
    while not (HERE / f"{gate}.open").exists():
        time.sleep(0.01)
    return self.request.hostname


@task(bind=True)
def hold(self, gate):
    """Runs until the test opens the gate."""
    self.update_state(state="HOLDING", meta={"gate": gate})
    write(gate, self.request.hostname)
    try:
        while not (HERE / f"{gate}.open").exists():
            time.sleep(0.01)
    except SoftTimeLimitExceeded:
        return "interrupted"
    return self.request.hostname


@task(bind=True)
def become(self, other):
    return self.replace(signature(other, app=app))


@task
def spawn(x):
    return add.delay(x, x).id


class Noting(Task):
    def before_start(self, task_id, args, kwargs):
        write(args[0], "before_start")

    def on_success(self, retval, task_id, args, kwargs):
        write(args[0], f"on_success {retval}")

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        write(args[0], "on_retry")

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        write(args[0], f"on_failure {exc!r} {'ValueError' in str(einfo)}")

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        write(args[0], f"after_return {status}")


@task(bind=True, base=Noting)
def hooked(self, book, outcome):
    logger.warning("the book is %s", book)
    if outcome == "retry" and not self.request.retries:
        raise self.retry(countdown=0)
    if outcome == "fail":
        raise ValueError("no")
    return "done"


@signals.after_setup_task_logger.connect
def on_task_logger(logger, **_):
    write("task-logger", os.getpid())


@inspect_command(args=[("word", str)], signature="WORD")
def shout(state, word):
    """Say it louder."""
    return {"ok": f"{word.upper()} from {state.hostname}"}


@control_command()
def stumble(state):
    raise RuntimeError("tripped")
