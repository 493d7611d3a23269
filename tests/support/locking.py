"""The embedded file's write lock, held from outside."""

import contextlib
import sqlite3

import psutil

from tests.support.waiting import wait_until


@contextlib.contextmanager
def write_locked(url):
    """Hold the write lock of a `sqlite:///` URL or a path, as another program might."""
    path = str(url).removeprefix("sqlite:///")
    with contextlib.closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def freeze_outside_the_lock(worker, url):
    """Freeze a worker that uses `url`. Frozen with the embedded file's lock, it would stop all the others."""
    with write_locked(url) if url.startswith("sqlite") else contextlib.nullcontext():
        worker.freeze()
        wait_until(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED)
