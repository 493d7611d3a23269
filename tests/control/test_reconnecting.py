"""Remote control and waiting for results, while a server comes and goes or cannot broadcast."""

import threading

import pytest

from tests.support import wait_until
from tests.support.fleet import NODE, Fleet


@pytest.fixture
def fleet_on(tmp_path):
    fleets = []

    def make(broker, backend=None):
        fleets.append(Fleet(tmp_path, broker, backend))
        return fleets[-1]

    yield make
    for fleet in fleets:
        fleet.close()


def test_a_worker_that_was_cut_off_catches_up_and_answers(fleet_on, redis_server, book):
    fleet = fleet_on(redis_server.url, redis_server.url)
    shop, worker = fleet.client(), fleet.join()
    worker.freeze()
    redis_server.client().execute_command("CLIENT", "KILL", "TYPE", "pubsub")
    shop.app.control.revoke("unheard")
    worker.thaw()
    inspect = shop.app.control.inspect(NODE, timeout=0.5)
    wait_until(lambda: inspect.revoked() == {NODE: ["unheard"]})
    assert shop.add.delay(1, 2).get(30) == 3


def test_a_group_waits_on_redis_by_subscription(fleet_on, redis_server):
    app = fleet_on(redis_server.url, redis_server.url).client().app
    results = app.GroupResult("all", [app.AsyncResult(name) for name in "ab"])
    server = redis_server.client()

    def publish_without_storing():
        wait_until(lambda: len(server.pubsub_channels("celery-task-meta-*")) == 2 and reads() >= 2)
        for name in "ba":
            server.publish(f"celery-task-meta-{name}", app.backend.encode({"status": "SUCCESS", "result": name}))

    def reads():
        return server.info("commandstats")["cmdstat_mget"]["calls"]

    threading.Thread(target=publish_without_storing).start()
    assert results.get(30) == ["a", "b"]


@pytest.mark.parametrize("pool", ["prefork", "eventlet"])
def test_two_workers_with_one_name_both_answer(fleet_on, broker_url, pool):
    fleet = fleet_on(broker_url, "rpc://")
    fleet.join("backbeat", "-P", pool)
    fleet.join("backbeat", "-P", "solo")
    shop = fleet.client()
    with pytest.warns(UserWarning, match="Several workers are named"):
        assert shop.app.control.inspect(limit=2, timeout=30).ping() == {NODE: {"ok": "pong"}}
    assert (shop.add.s(1, 2) | shop.add.s(3)).delay().get(30) == 6


def test_a_transport_that_cannot_broadcast_refuses_commands(fleet_on, mongodb_url, embedded_url):
    fleet = fleet_on(mongodb_url, embedded_url)
    result = fleet.client().add.delay(1, 2)
    with pytest.raises(ValueError, match="no remote control"):
        result.revoke()
    assert result.state == "PENDING"
    assert (
        "the mongodb transport cannot broadcast"
        in fleet.command("backbeat", "graph", "bootsteps", "--format", "text").stdout
    )
