"""The events that a worker sends."""

import threading

import pytest

from tests.support import wait_until


@pytest.mark.parametrize("fixture", ["redis_url", "amqp_url"])
def test_celerys_receiver_hears_the_heart_and_the_tasks(request, project, shop, fixture):
    import celery

    url, events, listening = request.getfixturevalue(fixture), [], threading.Event()
    tasks = shop(url)
    with celery.Celery(broker=url, set_as_current=False) as theirs, theirs.connection() as connection:
        receiver = theirs.events.Receiver(connection, handlers={"*": events.append})
        receiver.on_iteration = listening.set
        thread = threading.Thread(target=lambda: list(receiver.consume(safety_interval=0.1, wakeup=False)))
        thread.start()
        try:
            assert listening.wait(30)
            worker = project.worker("-E", "-n", "w@here", "--heartbeat-interval", "0.2")
            tasks.add.delay(2, 3).get(30)
            wait_until(lambda: any(each.get("processed") == 1 for each in events))
            worker.stop()
            wait_until(lambda: events[-1]["type"] == "worker-offline")
        finally:
            receiver.should_stop = True
            thread.join()
    by_type = {each["type"]: each for each in events}
    assert events[0]["type"] == "worker-online"
    assert [kind for kind in by_type if kind.startswith("task")] == ["task-received", "task-started", "task-succeeded"]
    assert (by_type["task-received"]["args"], by_type["task-succeeded"]["result"]) == ("(2, 3)", "5")
    beat = by_type["worker-heartbeat"]
    assert (beat["hostname"], beat["freq"], beat["active"], len(beat["loadavg"])) == ("w@here", 0.2, 0, 3)
    assert beat["sw_ident"] == "py-backbeat"
