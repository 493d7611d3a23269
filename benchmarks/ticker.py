"""Drives a scheduler by its `tick`, in a process of its own: `ticker APP_MODULE MODE SIZE`. Prints JSON."""

import importlib
import json
import math
import statistics
import sys
import time
from pathlib import Path

import redis

from benchmarks.apps import BROKER_URL

PATIENCE = 3.0
client = redis.Redis.from_url(BROKER_URL)


def queued():
    return client.llen("celery")


def load(module, jobs, period):
    module.app.conf.beat_schedule = {
        f"job-{number}": {"task": "job", "schedule": period, "args": (0, "")} for number in range(jobs)
    }
    scheduler = module.make_scheduler(Path.cwd())
    if getattr(module, "LOADS_ON_FIRST_TICK", True):
        scheduler.tick()
    return scheduler


def tick_until(scheduler, total, patience=math.inf):
    deadline = time.perf_counter() + patience
    while queued() < total and time.perf_counter() < deadline:
        wait = scheduler.tick()
        if wait and wait > 0 and queued() < total:
            time.sleep(min(wait, 0.01))


def all_due(module, jobs):
    """Sends a second when every job is due. No tick begins after PATIENCE: Celery's would go on for minutes."""
    period = 2.0
    scheduler = load(module, jobs, period)
    time.sleep(period)
    client.delete("celery")
    started = time.perf_counter()
    tick_until(scheduler, jobs, PATIENCE)
    if not queued():  # RedBeat's first tick only reads the entries.
        started = time.perf_counter()
        tick_until(scheduler, jobs, PATIENCE)
    seconds, sent = time.perf_counter() - started, queued()
    if not sent:
        raise SystemExit(f"Nothing was sent in {seconds:.1f} s.")
    return {"sends": sent / seconds} | ({"seconds": seconds} if sent >= jobs else {})


def idle(module, jobs):
    scheduler = load(module, jobs, 86_400.0)
    before, durations, until = queued(), [], time.perf_counter() + 0.5
    while time.perf_counter() < until or len(durations) < 3:
        started = time.perf_counter()
        scheduler.tick()
        durations.append(time.perf_counter() - started)
    if queued() != before:
        raise SystemExit("A tick that should have been idle sent a task.")
    return {"tick_ms": statistics.median(durations) * 1000}


def history(module, runs):
    """The time to read every job's history once that many runs are on record."""
    jobs = max(runs // 10, 1)
    tick_until(load(module, jobs, 0.25), runs)
    started = time.perf_counter()
    rows = sum(len(module.app.schedule.history(f"job-{number}")) for number in range(jobs))
    seconds = time.perf_counter() - started
    if rows < runs:
        raise SystemExit(f"{runs} runs were sent, but the history has {rows} rows.")
    return {"seconds": seconds}


if __name__ == "__main__":
    mode = {"all_due": all_due, "idle": idle, "history": history}[sys.argv[2]]
    print("\nFIGURES", json.dumps(mode(importlib.import_module(sys.argv[1]), int(sys.argv[3]))), flush=True)
