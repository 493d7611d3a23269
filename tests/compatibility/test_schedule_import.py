"""`schedule import`, on a file that Celery's own scheduler wrote."""

import json
import os
import shelve

import pytest

SHOP = """
from datetime import timedelta
from {library} import {App}
from {library}.schedules import crontab

app = {App}("shop")
app.conf.timezone = "Europe/Berlin"
app.task(lambda: None, name="report")
app.conf.beat_schedule = {{
    "weekly": {{"task": "report", "schedule": timedelta(days=7), "options": {{"expires": 60}}}},
    "nightly": {{"task": "report", "schedule": crontab(hour=4, minute=0)}},
}}
"""
RUN_CELERYS_BEAT = """
from celery.beat import PersistentScheduler
from old import app

app.conf.broker_url = "memory://"
app.conf.beat_schedule["retired"] = {"task": "report", "schedule": 5}
scheduler = PersistentScheduler(app, schedule_filename="celerybeat-schedule")
entry = scheduler.schedule["weekly"]
entry.last_run_at, entry.total_run_count = app.now().replace(microsecond=0) - entry.schedule.run_every / 2, 12
print((entry.last_run_at + entry.schedule.run_every).timestamp())
scheduler.close()
"""


@pytest.fixture
def shop(project):
    project.write("shop.py", SHOP.format(library="backbeat", App="App"))
    return project


def files_of(project):
    return {each: (each.read_bytes(), each.stat().st_mtime_ns) for each in project.path.glob("celerybeat-schedule*")}


def test_last_runs_are_carried_over_and_the_file_is_untouched(shop):
    shop.write("old.py", SHOP.format(library="celery", App="Celery"))
    due = float(shop.python("-c", RUN_CELERYS_BEAT).stdout)
    before = files_of(shop)
    done = shop.run("-A", "shop", "schedule", "import", "celerybeat-schedule", "--json")
    outcomes = {row["job"]: row["outcome"].partition(":")[0] for row in json.loads(done.stdout)}
    assert {"weekly": "imported", "nightly": "imported", "retired": "skipped"}.items() <= outcomes.items()
    weekly = next(job for job in shop.load().app.schedule.list() if job.name == "weekly")
    assert weekly.runs == 12
    assert abs(weekly.next.timestamp() - due) <= 3600  # Celery counts across a clock change by the wall clock.

    refused = shop.run("-A", "shop", "beat", "-s", "celerybeat-schedule", timeout=30)
    assert (refused.returncode, "schedule import" in refused.stderr) == (2, True)
    assert files_of(shop) == before


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [({"entries": {"job": MakesAFolder()}}, "mkdir"), ({"other": 1}, "holds no schedule"), (None, "There is no file")],
)
def test_any_other_file_is_refused(shop, contents, complaint):
    if contents:
        with shelve.open(str(shop.path / "state")) as shelf:
            shelf.update(contents)
    done = shop.run("-A", "shop", "schedule", "import", "state")
    assert (done.returncode, complaint in done.stderr) == (2, True), done.stderr
    assert not (shop.path / "made").exists()
