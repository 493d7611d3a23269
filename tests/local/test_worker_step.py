"""Local jobs inside real workers."""

import signal

import pytest

from tests.support import wait_until

SHOP = """
import os, time
from backbeat import App
from backbeat.local import enable_scheduling, scheduled
from backbeat.worker.local_jobs import LocalJobs

app = App("shop")

def note(text):
    with open("notes", "a") as notes:
        print(text, file=notes)
"""

TICKING = """
app.steps["worker"].add(LocalJobs)

@scheduled(fixed_rate="${tick.rate:20ms}")
def tick():
    note(os.getpid())
"""


@pytest.mark.parametrize("pools", [("prefork", "threads"), ("gevent", "eventlet")], ids="+".join)
def test_each_worker_runs_the_jobs_in_its_main_process(project, pools):
    project.write("shop.py", SHOP + TICKING)
    workers = [project.worker("-P", pool, "-c", "2", "-n", pool) for pool in pools]
    pids = {str(worker.pid) for worker in workers}
    wait_until(lambda: all(project.lines("notes").count(pid) >= 3 for pid in pids))
    assert [worker.stop() for worker in workers] == [0, 0]
    assert set(project.lines("notes")) == pids


def test_a_subclass_chooses_the_jobs_and_a_warm_shutdown_waits_for_them(project):
    chosen = """
class Buffer:
    @scheduled(fixed_delay="${flush.delay}")
    def flush(self):
        note("began")
        [task] = Flushing.registrar.tasks or [None]
        while task and not task.cancelled:
            time.sleep(0.01)
        time.sleep(0.3)
        note("ended")

class Flushing(LocalJobs):
    def jobs(self, worker):
        Flushing.registrar = enable_scheduling(Buffer(), properties={"flush.delay": "1ms"})
        return Flushing.registrar

app.steps["worker"].add(Flushing)
"""
    project.write("shop.py", SHOP + chosen)
    worker = project.worker("-P", "solo")
    wait_until(lambda: project.lines("notes"))
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert project.lines("notes") == ["began", "ended"]


def test_a_wrong_declaration_stops_the_worker_before_it_starts(project):
    project.write("shop.py", SHOP + TICKING)
    done = project.run("-A", "shop", "worker", "-P", "solo", env={"TICK_RATE": "0"})
    assert done.returncode == 2
    assert "Cannot schedule shop.tick: The period must be positive" in done.stderr
    assert "Traceback" not in done.stderr
