"""Poison and junk are parked where a person can see them."""

import json
import sqlite3

import pytest
from kombu import Queue

from backbeat.exceptions import ContentDisallowed, NotRegistered, WorkerLostError
from tests.support import wait_until


def letters(tasks, count):
    return wait_until(lambda: len(found := tasks.app.dead_letters.list()) == count and found, timeout=90)


def test_poison_is_parked_and_can_be_retried(project, shop, broker_url):
    tasks = shop(broker_url)
    before = [tasks.add.delay(n, 0) for n in range(50)]
    poison = tasks.poison.delay()
    after = [tasks.add.delay(n, 0) for n in range(50)]
    project.worker("-c", "2")
    with pytest.raises(WorkerLostError, match="SIGKILL"):
        poison.get(60)
    assert [each.get(30) for each in before + after] == [*range(50)] * 2
    letters(tasks, 1)
    [listed] = json.loads(project.run("-A", "shop", "dead", "list", "--json").stdout)
    assert (listed["id"], listed["task"], listed["deliveries"]) == (poison.id, "shop.poison", 5)
    assert len(project.lines("poisoned")) == 5

    project.write("cured", "")
    assert project.run("-A", "shop", "dead", "retry", poison.id).returncode == 0
    assert tasks.app.AsyncResult(poison.id).get(30) == "cured"
    again = project.run("-A", "shop", "dead", "drop", poison.id)
    assert again.returncode == 1 and "No dead letter has the id" in again.stderr


def test_when_poison_takes_the_whole_worker_those_beside_it_are_not_blamed(project, shop, broker_url):
    extra = """
import time, shop

@shop.app.task
def slow_poison():
    time.sleep(0.3)
    shop.poison()
"""
    tasks = shop(broker_url, extra=extra, worker_lease=0.5)
    innocents = [tasks.nap.delay(0.8) for _ in range(3)]
    poison = tasks.app.send_task("extra.slow_poison")
    workers = []

    def restart_until_settled():
        if not workers or not workers[-1].running:
            workers.append(project.worker("-P", "threads", "-c", "4", wait=False))
        return all(each.ready() for each in (poison, *innocents))

    wait_until(restart_until_settled, timeout=150)
    assert [each.state for each in innocents] == ["SUCCESS"] * 3 and poison.failed()
    assert [(each.id, each.deliveries) for each in letters(tasks, 1)] == [(poison.id, 5)]
    assert len(project.lines("poisoned")) == 5


def test_bad_messages_are_parked_whole_and_the_queue_moves_on(project, shop, broker_url):
    tasks = shop(broker_url, task_max_message_size=100_000)
    as_json = {"content_type": "application/json", "content_encoding": "utf-8"}
    add, call = {"task": "shop.add"}, "[[1, 2], {}, {}]"
    bad = {
        "not valid application/json": ("{oops", add | {"id": "garbled"}, as_json),
        "no 'id' header": (call, add, as_json),
        "no 'task' header": (call, {}, as_json),
        "'eta' header": (call, add | {"id": "eta", "eta": "tomorrow"}, as_json),
        "'timelimit' header": (call, add | {"id": "limit", "timelimit": "soon"}, as_json),
        "not [args, kwargs, workflow]": ("[1]", add | {"id": "shape"}, as_json),
        "nested more than": ("[" * 9000, add | {"id": "deep"}, as_json),
        "task_max_message_size": (json.dumps([["x" * 200_000], {}, {}]), add | {"id": "big"}, as_json),
        "not in accept_content": (((1, 2), {}, {}), add | {"id": "pickled"}, {"serializer": "pickle"}),
        "unknown task": (call, {"task": "shop.ad", "id": "unknown"}, as_json),
    }
    with tasks.app.producer_or_acquire() as producer:
        for body, headers, encoding in bad.values():
            producer.publish(body, routing_key="celery", headers=headers, declare=[Queue("celery")], **encoding)
    tasks.refuse.delay("park")
    worker = project.worker()
    assert tasks.add.delay(1, 1).get(30) == 2

    parked = letters(tasks, len(bad) + 1)
    assert all(sum(words in each.reason for each in parked) == 1 for words in [*bad, "not for me"])
    assert json.loads(next(each.message for each in parked if each.id == "garbled"))["body"] == "e29vcHM="
    for task_id, error in (("pickled", ContentDisallowed), ("unknown", NotRegistered)):
        with pytest.raises(error):
            tasks.app.AsyncResult(task_id).get(30)
    assert "Did you mean 'shop.add'" in project.run("-A", "shop", "dead", "list").stdout
    for each in parked:
        tasks.app.dead_letters.drop(each.id)
    assert tasks.app.dead_letters.count() == 0 and worker.running


@pytest.mark.parametrize("fixture", ["embedded_url", "redis_url"])
def test_items_that_are_not_messages_at_all(request, project, shop, fixture):
    url, junk = request.getfixturevalue(fixture), [b"not json", b"{}", b"[]", b"\xff\x00\xfe", b"", b"[" * 100_000]
    tasks = shop(url)
    tasks.mark.delay("first")
    if fixture == "redis_url":
        import redis

        redis.Redis.from_url(url).lpush("celery", *junk)
    else:
        with sqlite3.connect(url.removeprefix("sqlite:///")) as file:
            file.executemany("INSERT INTO messages (queue, priority, envelope) VALUES ('celery', 0, ?)", zip(junk))
        file.close()
    project.worker()
    assert tasks.add.delay(1, 1).get(30) == 2
    assert sorted(each.message for each in letters(tasks, len(junk))) == sorted(junk)
    assert len(json.loads(project.run("-A", "shop", "dead", "list", "--json").stdout)) == len(junk)
