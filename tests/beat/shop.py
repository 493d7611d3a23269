"""An app for real processes, whose task writes down each of its runs."""

from datetime import datetime
from typing import NamedTuple

SOURCE = """
import os, time
from backbeat import App

app = App("shop")

def note(request, what):
    with open(os.path.join(os.path.dirname(__file__), "runs"), "a") as file:
        slot = request.scheduled_for.isoformat()
        file.write(f"{{what}} {{request.headers['backbeat_job']}} {{slot}} {{request.id}} {{time.time()}}\\n")

@app.task(bind=True)
def work(self, seconds=0):
    note(self.request, "began")
    time.sleep(seconds)
    note(self.request, "ended")

app.conf.beat_schedule = {jobs!r}
"""


class Mark(NamedTuple):
    slot: float
    id: str
    time: float


def write_shop(project, **jobs):
    project.write("shop.py", SOURCE.format(jobs={name: {"task": "shop.work", **job} for name, job in jobs.items()}))


def marks(project, what="began", job="job"):
    lines = [line.split() for line in project.lines("runs")]
    return [
        Mark(datetime.fromisoformat(slot).timestamp(), task_id, float(time))
        for kind, name, slot, task_id, time in lines
        if (kind, name) == (what, job)
    ]
