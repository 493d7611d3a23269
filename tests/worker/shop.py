"""The app that the worker tests run. Tasks leave their traces in files beside it."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

from backbeat import App
from backbeat.exceptions import Ignore, Reject, SoftTimeLimitExceeded

HERE = Path(__file__).parent
app = App("shop", include=["extra"])


def note(name, text=""):
    with open(HERE / name, "a") as file:
        file.write(f"{text}\n")


@app.task
def add(x, y):
    return x + y


@app.task
async def async_add(x, y):
    await asyncio.sleep(0.01)
    return x + y


@app.task(ignore_result=True)
def mark(label):
    note("marks", label)


@app.task
def fail():
    raise KeyError("no such thing", 42)


@app.task(bind=True)
def flaky(self):
    if self.request.retries < 2:
        raise self.retry(exc=OSError("not yet"), countdown=0.05)
    return [self.request.retries, self.request.headers, self.request.queue]


@app.task(bind=True, autoretry_for=(OSError,), retry_backoff=0.05, retry_jitter=False, max_retries=3)
def hopeless(self):
    note("tries", time.time())
    raise OSError("never")


@app.task(bind=True)
def describe(self, *args, **kwargs):
    names = ("id", "headers", "delivery_info", "hostname", "args", "kwargs", "eta", "deaths")
    return {"pid": os.getpid(), "at": time.time()} | {name: getattr(self.request, name) for name in names}


@app.task
def hold(label="go"):
    """Runs until the file `label` exists."""
    note("started", f"{label} {os.getpid()}")
    while not (HERE / label).exists():
        time.sleep(0.02)
    note("finished", label)
    return label


@app.task(acks_late=False)
def hold_acked(label="go"):
    return hold(label)


@app.task
def burn(label="go"):
    """The same, but it never yields."""
    note("started", label)
    while not os.path.exists(HERE / label):
        sum(range(20_000))


@app.task
def meet(count):
    """Returns once `count` of these are running together."""
    note("met")
    while os.path.getsize(HERE / "met") < count:
        time.sleep(0.2)


@app.task
async def async_meet(count):
    note("met")
    while os.path.getsize(HERE / "met") < count:
        await asyncio.sleep(0.2)


@app.task
def nap(seconds, stubborn=False):
    try:
        time.sleep(seconds)
    except SoftTimeLimitExceeded:
        note("soft")
        time.sleep(seconds * stubborn)
        return "tidied up"


@app.task
async def async_nap(seconds, stubborn=False):
    try:
        await asyncio.sleep(seconds)
    except SoftTimeLimitExceeded:
        note("soft")
        await asyncio.sleep(seconds * stubborn)
        return "tidied up"


@app.task
def poison():
    note("poisoned")
    if not (HERE / "cured").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return "cured"


@app.task(bind=True)
def refuse(self, how):
    note("refused", how)
    if how == "ignore":
        raise Ignore
    if how == "exit":
        raise SystemExit(3)
    if how == "unserialisable":
        return object()
    if how == "park" or not self.request.delivery_info["redelivered"]:
        raise Reject("not for me", requeue=how == "requeue")


@app.task
def use_processes():
    for _ in range(20):  # Each is told to end before it has had time to start.
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(300,))
        process.start(), process.terminate(), process.join()
    with multiprocessing.Pool(2) as pool:
        return pool.map(abs, [-1, -2])


@app.task
def leave_a_process():
    note("grandchild", subprocess.Popen(["sleep", "300"]).pid)
    time.sleep(300)


@app.task
def grow(megabytes):
    ballast = b"x" * (megabytes << 20)
    del ballast
    return os.getpid()


@app.task(rate_limit="5/s")
def limited():
    return time.time()
