"""Extending a real worker with steps."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT, wait_until

EXAMPLES = ROOT / "examples/steps"
PREAMBLE = """
import time
from backbeat import bootsteps, signals
from backbeat.worker.consumer import Heart
from shop import app, note
"""


def example(project, name):
    shutil.copy(EXAMPLES / f"{name}.py", project.path)
    return project.load(name)


def test_the_watchdog_example(project):
    watchdog = example(project, "watchdog")
    assert "--slow-after" in project.run("-A", "watchdog", "worker", "--help").stdout
    worker = project.worker("--slow-after", "0.2", app="watchdog")
    worker.wait_for(f"Task {watchdog.dawdle.delay(60).id} has run for more than 0.2s")


def test_the_resource_example(project):
    scratch = example(project, "scratch")
    worker = project.worker(app="scratch")
    page = Path(scratch.render.delay("a.html").get(30))
    assert page.read_text() == "rendered"
    assert worker.stop() == 0 and not page.parent.exists()


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_the_consumer_example_outlives_a_bad_message(project, broker_url, pool):
    project.env["BACKBEAT_BROKER_URL"] = broker_url
    orders = example(project, "orders")
    worker = project.worker("-P", pool, app="orders")
    with orders.app.producer_or_acquire() as producer:
        for body in ({"order": 1}, {"wrong": "key"}, {"order": 2}):
            producer.publish(body, exchange="orders", routing_key="orders")
    worker.wait_for("Shipped order 1"), worker.wait_for("Shipped order 2")
    assert "KeyError: 'order'" in worker.log and "unavailable" not in worker.log
    assert worker.stop() == 0


def test_consumer_steps_restart_on_reconnect_and_leave_nothing_on_the_hub(project, shop, redis_url):
    import redis

    extra = """
from kombu import Consumer, Queue

class Listener(bootsteps.ConsumerStep):
    requires = ["backbeat.worker.components:Timer"]  # A step of the other blueprint, which has started already.

    def get_consumers(self, channel):
        return [Consumer(channel, [Queue("news")], callbacks=[lambda body, _: note("news", body)], no_ack=True)]

    def register_with_event_loop(self, c, hub):
        live = sum(not each.entry.canceled and each.entry.period > 0 for each in hub.timer._queue)
        note("calls", f"hub {c.hub is hub and c.controller.pool is c.pool} {len(hub.on_tick)} {live}")

    def shutdown(self, c):
        note("calls", "shutdown")

app.steps["consumer"].add(Listener)
"""
    tasks = shop(redis_url, extra=PREAMBLE + extra)
    worker = project.worker()
    for number in (1, 2):
        redis.Redis.from_url(redis_url).client_kill_filter(_type="pubsub")
        worker.wait_for(f"The broker {redis_url} is back", count=number)
        with tasks.app.connection_for_write() as connection:
            connection.Producer().publish(number, routing_key="news")
        wait_until(lambda: str(number) in project.lines("news"))  # noqa: B023
    assert worker.stop() == 0
    first, *others = project.lines("calls")
    assert first.startswith("hub True") and others == [first, first, "shutdown"]


def test_user_options_reach_steps_and_the_preload_signal(project, shop):
    extra = """
from click import Option
app.user_options["preload"].add(Option(["-Z", "--zone"], default="none"))
app.user_options["worker"].add(Option(["--loud"], is_flag=True))
signals.user_preload_options.connect(lambda options, **_: note("options", options))

class Reader(bootsteps.Step):
    def __init__(self, parent, zone, loud, **options):
        note("options", [zone, loud])

app.steps["consumer"].add(Reader)
"""
    shop(extra=PREAMBLE + extra)
    project.write("main.py", "from shop import app\nimport extra")
    project.worker("-Z", "eu", "--loud", app="main")
    assert project.lines("options") == ["{'zone': 'eu'}", "['eu', True]"]
    assert project.run("-A", "main", "call", "shop.add", "-a", "[1, 2]", "-Z", "us").returncode == 0
    assert project.run("-A", "main", "graph", "bootsteps").returncode == 0


def test_steps_can_be_installed_replaced_and_disabled(project, shop):
    extra = """
class QuietHeart(Heart):
    replaces = Heart

class Installed(bootsteps.Step):
    belongs_to = "consumer"
    requires = [Heart]

app.steps["consumer"].add(QuietHeart)
"""
    shop(extra=PREAMBLE + extra, worker_disabled_steps="beat")
    project.write("plugin-1.0.dist-info/METADATA", "Name: plugin\nVersion: 1.0\n")
    project.write("plugin-1.0.dist-info/entry_points.txt", "[backbeat.steps]\ninstalled = extra:Installed\n")
    rows = {
        row["step"]: row for row in json.loads(project.run("-A", "shop", "graph", "bootsteps", "-B", "--json").stdout)
    }
    assert "Heart" not in rows and rows["Installed"]["requires"] == ["QuietHeart"]
    assert (rows["Beat"]["included"], rows["Beat"]["reason"]) == (False, "disabled by name")


@pytest.mark.parametrize("blueprint", ["worker", "consumer"])
def test_a_step_that_raises_is_named_with_its_traceback(project, shop, blueprint):
    extra = f"""
class Faulty(bootsteps.Step):
    requires = ["backbeat.worker.components:Pool"]

    def start(self, parent):
        open("/no/such/file")

app.steps[{blueprint!r}].add(Faulty)
"""
    shop(extra=PREAMBLE + extra)
    done = project.run("-A", "shop", "worker")
    assert done.returncode == 1
    assert all(
        words in done.stderr for words in ("The step Faulty raised this in start", "extra.py", "FileNotFoundError")
    )


def test_a_step_in_the_wrong_blueprint_is_told_where_it_belongs(project, shop):
    shop(extra=PREAMBLE + "class Lost(bootsteps.Step):\n    requires = [Heart]\napp.steps['worker'].add(Lost)")
    done = project.run("-A", "shop", "worker")
    assert done.returncode == 2 and 'Add Lost to app.steps["consumer"]' in done.stderr


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_step_that_hangs_is_left_behind_and_a_timer_can_stop_the_worker(project, shop, pool):
    extra = """
import sys

class Stuck(bootsteps.Step):
    requires = ["backbeat.worker.components:Timer"]

    def start(self, worker):
        worker.timer.call_after(0.2, sys.exit, (7,))

    def stop(self, worker):
        time.sleep(600)

app.steps["worker"].add(Stuck)
"""
    shop(extra=PREAMBLE + extra, worker_step_stop_timeout=1)
    done = project.run("-A", "shop", "worker", "-P", pool)
    assert done.returncode == 7 and "The step Stuck did not finish stop within 1s" in done.stderr


@pytest.mark.parametrize(
    ("broker", "said"), [("memory://", "extra.Mine (set by worker_timer)"), (None, "worker_timer has no effect")]
)
def test_worker_timer_applies_where_no_hub_runs(project, shop, broker, said):
    shop(broker, extra="from backbeat.timers import timer2\nclass Mine(timer2.Timer): pass", worker_timer="extra:Mine")
    assert said in project.worker().log
