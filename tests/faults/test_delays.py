"""A delayed task waits in the broker. How promptly it is released is measured in benchmarks/."""

import sys
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import wait_until

SERVERS = ["redis_url", "amqp_url"]


def unacknowledged(rabbitmq, url):
    queues = f'rabbit_amqqueue:info_all(<<"{url.rpartition("/")[2]}">>, [messages_unacknowledged])'
    return int(rabbitmq.evaluate(f"lists:sum([Count || [{{_, Count}}] <- {queues}])"))


def kill_once_it_holds_nothing(shop, worker, request):
    """Had the worker kept a task, then with a lease this long, nobody else could run it in time."""
    assert shop.settings["worker_lease"] >= 600
    shop.assert_serves()
    shop.assert_serves()
    if shop.url.startswith("amqp"):  # RabbitMQ would take it back at once, so ask.
        wait_until(lambda: unacknowledged(request.getfixturevalue("rabbitmq"), shop.url) == 0)
    worker.kill()


def test_delayed_tasks_run_once_and_never_early(deploy, broker_url):
    shop = deploy(broker_url)
    shop.worker()
    now = datetime.now(UTC)
    etas = {f"in{delay}": now + timedelta(seconds=delay) for delay in (2.3, 1.5, 0.999, 0.4, 0.05, -5)}
    shop.tasks.note.apply_async(["next-month"], countdown=30 * 86_400)
    for label, eta in etas.items():
        shop.tasks.note.apply_async([label], eta=eta)

    for label, eta in etas.items():
        (run,) = shop.wait_for(label)
        assert run.time >= eta.timestamp()
    assert shop.runs("next-month") == []


def test_delays_and_retries_wait_in_the_broker_and_hold_up_nothing(deploy, broker_url, request):
    shop = deploy(broker_url, worker_lease=600)
    for _ in range(500):
        shop.tasks.note.apply_async(["tomorrow"], countdown=86_400)
    worker = shop.worker()
    shop.open_gate("order")
    shop.tasks.stumble.delay("order", countdown=2)
    shop.tasks.note.apply_async(["soon"], countdown=2)
    (first_try,) = shop.wait_for("order-done")
    kill_once_it_holds_nothing(shop, worker, request)

    shop.worker()
    shop.wait_for("soon")
    assert shop.wait_for("order-retried")[0].time >= first_try.time + 2
    assert shop.runs("tomorrow") == []


@pytest.mark.parametrize("server_url", SERVERS)
def test_a_delayed_task_from_celery_is_handed_back_to_the_broker(deploy, project, server_url, request):
    shop = deploy(request.getfixturevalue(server_url), worker_lease=600)
    worker = shop.worker()
    celery_shop = project.load(shop.for_celery())
    celery_shop.note.apply_async(["tomorrow"], countdown=86_400)
    due = time.time() + 2
    celery_shop.note.apply_async(["soon"], countdown=2)
    kill_once_it_holds_nothing(shop, worker, request)

    shop.worker()
    assert shop.wait_for("soon")[0].time >= due
    assert shop.runs("tomorrow") == []


@pytest.mark.parametrize("server_url", SERVERS)
def test_a_delayed_task_runs_where_there_are_only_celery_workers(deploy, project, server_url, request):
    shop = deploy(request.getfixturevalue(server_url))
    options = ["-P", "solo", "-Q", "legacy", "--without-mingle", "--without-gossip"]
    project.spawn(sys.executable, "-m", "celery", "-A", shop.for_celery(), "worker", *options)
    due = time.time() + 1.5
    shop.tasks.note.apply_async(["order"], countdown=1.5, queue="legacy")

    assert shop.wait_for("order")[0].time >= due - 0.01  # Celery's timer may round.
