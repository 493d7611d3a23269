"""One suite of scenarios for every pairing of client and worker. Celery with Celery shows that it asks nothing new."""

import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tests.support import wait_until

WAIT = 30
BOTH = ("celery", "backbeat")
#: The broker, the backend, the workers, and the clients.
FLEETS = [
    *((broker, "redis", workers, BOTH) for broker in ("redis", "amqp") for workers in (BOTH[:1], BOTH[1:], BOTH)),
    ("embedded", "embedded", BOTH[1:], BOTH[1:]),
    ("redis", "postgres", BOTH[1:], BOTH[1:]),
]


def pytest_generate_tests(metafunc):
    cases = [
        pytest.param(
            each,
            client,
            id=f"{each[0]}-{each[1]}-{client}-to-{'+'.join(each[2])}",
            marks=[] if each[0] == "embedded" else [pytest.mark.server],
        )
        for each in FLEETS
        for client in each[3]
    ]
    metafunc.parametrize(("fleet", "library"), cases, indirect=["fleet"], scope="module")


@pytest.fixture(scope="module")
def fleet(request, make_fleet):
    broker, backend, kinds, _ = request.param
    with make_fleet(broker, backend) as fleet:
        fleet.workers = {kind: fleet.join(kind) for kind in kinds}
        yield fleet


@pytest.fixture
def shop(fleet, library):
    return fleet.client(library)


def failure_of(result):
    """The stored exception. Celery's `get` may raise an earlier step's instead."""
    wait_until(result.ready)
    assert result.state in ("FAILURE", "REVOKED")
    return result.result


def test_a_result_and_an_exception(shop):
    assert shop.add.delay(2, y=3).get(WAIT) == 5
    failed = shop.boom.delay()
    with pytest.raises(KeyError) as raised:
        failed.get(WAIT)
    assert raised.value.args == ("no stock", 7)
    assert (failed.state, "in boom" in failed.traceback) == ("FAILURE", True)


def test_a_custom_state(shop, fleet, book):
    result = shop.hold.delay(book)
    wait_until(lambda: result.state == "HOLDING")
    assert result.info == {"gate": book}
    fleet.open(book)
    assert result.get(WAIT).endswith("@test")


def test_retries_until_none_is_left(shop):
    assert shop.flaky.delay(2).get(WAIT) == 2
    with pytest.raises(ValueError, match="not yet"):
        shop.flaky.delay(3).get(WAIT)


def test_eta_and_expiry(shop):
    due = datetime.now(UTC) + timedelta(seconds=0.3)
    later = shop.about.apply_async(eta=due)
    # Celery's client would also have RabbitMQ drop a message that is sent with a date in the past.
    stale = shop.about.apply_async(headers={"expires": (due - timedelta(hours=1)).isoformat()})
    assert later.get(WAIT)["at"] >= due.timestamp() - 0.01
    assert shop.about.apply_async(expires=600).get(WAIT)["retries"] == 0
    assert type(failure_of(stale)).__name__ == "TaskRevokedError"


def test_time_limits(shop, book):
    soft = shop.hold.apply_async([book], soft_time_limit=0.5)
    hard = shop.hold.apply_async([book], time_limit=0.5)
    assert soft.get(WAIT) == "interrupted"
    assert type(failure_of(hard)).__name__ == "TimeLimitExceeded"


def test_routes_priorities_and_headers(shop):
    assert shop.routed.delay().get(WAIT) == "side"
    seen = shop.about.apply_async(queue="side", priority=6, headers={"tenant": "acme"}).get(WAIT)
    assert (seen["routing_key"], seen["priority"], seen["tenant"]) == ("side", 6, "acme")


@pytest.mark.parametrize("options", [{}, {"serializer": "backwards"}, {"compression": "gzip"}], ids=str)
def test_rich_values_arrive_as_themselves(shop, options):
    values = [datetime(2027, 1, 2, 3, 4, tzinfo=UTC), Decimal("1.10"), uuid.uuid4(), b"\xff\x00", "é\n", None]
    assert shop.echo.apply_async(values, **options).get(WAIT) == values


def test_hooks_and_the_task_logger(shop, fleet, book):
    shop.hooked.delay(book, "retry")
    expected = ["after_return SUCCESS", "before_start", "before_start", "on_retry", "on_success done"]
    assert sorted(fleet.notes(book, 5)) == expected
    failing = shop.hooked.delay(f"{book}2", "fail")
    assert fleet.notes(f"{book}2", 3) == ["before_start", "on_failure ValueError('no') True", "after_return FAILURE"]
    assert f"hooked[{failing.id}]: the book is {book}2" in "".join(each.log for each in fleet.workers.values())
    assert fleet.notes("task-logger")


def test_publish_signals_can_add_a_header(shop):
    sent = []

    def before(headers, **_):
        headers["tenant"] = "from a signal"

    def after(sender, headers, **_):
        sent.append((sender, headers["id"]))

    shop.signals.before_task_publish.connect(before)
    shop.signals.after_task_publish.connect(after)
    try:
        result = shop.about.delay()
    finally:
        shop.signals.before_task_publish.disconnect(before)
        shop.signals.after_task_publish.disconnect(after)
    assert (result.get(WAIT)["tenant"], sent) == ("from a signal", [("about", result.id)])


def test_children(shop):
    parent = shop.spawn.delay(4)
    child_id = parent.get(WAIT)
    assert [(each.id, each.get(WAIT)) for each in shop.app.AsyncResult(parent.id).children] == [(child_id, 8)]


def test_a_chain(shop):
    result = (shop.add.s(1, 2) | shop.add.s(10) | shop.add.si(5, 5) | shop.about.s()).delay()
    seen = result.get(WAIT)
    first = result.parent.parent.parent
    assert [each.get(WAIT) for each in (first, result.parent.parent, result.parent)] == [3, 13, 10]
    assert (seen["id"], seen["parent_id"], seen["root_id"]) == (result.id, result.parent.id, first.id)


def test_a_group_is_saved_and_restored(shop):
    result = shop.group(shop.add.s(n) for n in range(8)).delay(100)
    result.save()
    assert result.get(WAIT) == list(range(100, 108))
    restored = shop.app.GroupResult.restore(result.id)
    assert (restored.get(WAIT), restored.completed_count(), restored.successful()) == (list(range(100, 108)), 8, True)


def test_a_chord(shop, fleet, book):
    result = shop.chord(shop.add.s(n, n) for n in range(12))(shop.note.s(book))
    assert result.get(WAIT) == list(range(0, 24, 2))
    assert len(fleet.notes(book)) == 1
    assert shop.chord([], shop.total.s()).delay().get(WAIT) == 0


def test_workflows_within_workflows(shop):
    add, total, group, chord = shop.add, shop.total, shop.group, shop.chord
    staged = add.s(1, 1) | group(add.s(1), add.s(2) | add.s(3)) | total.s() | group(add.s(1), add.s(2)) | total.s()
    inner = chord([add.s(1, 1), add.s(2, 2)], total.s())
    nested = chord([add.s(0, 1), inner, add.s(1, 1) | add.s(5)], shop.echo.s())
    two_groups = group(add.s(1, 1), add.s(2, 2)) | group(total.s(), shop.echo.s())
    ends_in_group = chord([add.s(0, 1), add.s(1, 1) | group(add.s(1), add.s(2))], shop.echo.s())
    results = [each.delay() for each in (staged, nested, two_groups, ends_in_group)]
    assert [each.get(WAIT) for each in results] == [23, [[1, 6, 7]], [6, [[2, 4]]], [[1, [3, 4]]]]


def test_link_and_link_error(shop, fleet, book):
    shop.add.apply_async((1, 2), link=shop.note.s(book))
    assert fleet.notes(book, 1) == ["3"]
    errbacks = [shop.explain.s(f"{book}2"), shop.note.s(f"{book}2").set(immutable=True).replace(("alarm", f"{book}2"))]
    failed = shop.boom.apply_async(link=shop.note.s(book), link_error=errbacks)
    assert sorted(fleet.notes(f"{book}2", 2), key=len) == ["alarm", f"{failed.id} KeyError"]
    assert fleet.notes(book) == ["3"]


def test_a_failure_stops_a_chain(shop, fleet, book):
    result = (shop.add.s(1, 1) | shop.boom.s() | shop.note.s(book)).on_error(shop.explain.s(book)).delay()
    with pytest.raises(KeyError):
        result.get(WAIT)
    assert fleet.notes(book, 1) == [f"{result.parent.id} KeyError"]


def test_a_failure_stops_a_chord(shop, fleet, book):
    body = shop.note.s(book).on_error(shop.explain.s(book))
    result = shop.chord([shop.add.s(1, 1), shop.boom.s() | shop.add.s(1)], body).delay()
    error = failure_of(shop.app.AsyncResult(result.id))
    assert (type(error).__name__, "no stock" in str(error)) == ("ChordError", True)
    assert fleet.notes(book, 1) == [f"{result.id} ChordError"]


def test_replace(shop):
    add = shop.add
    stand_ins = [add.s(1, 2), add.s(1, 2) | add.s(3), shop.group(add.s(1, 1), add.s(2, 2))]
    chained = [(shop.become.s(each) | shop.echo.s()).delay() for each in stand_ins]
    in_chord = shop.chord([shop.become.s(each) for each in stand_ins], shop.echo.s()).delay()
    assert [each.get(WAIT) for each in chained] == [[3], [6], [[2, 4]]]
    assert in_chord.get(WAIT) == [[3, 6, [2, 4]]]


def test_map_and_chunks(shop):
    assert shop.total.map([[1, 2], [3]]).delay().get(WAIT) == [3, 3]
    assert shop.add.chunks([(n, n) for n in range(5)], 2).delay().get(WAIT) == [[0, 2], [4, 6], [8]]


def test_every_worker_takes_part_in_one_chord(shop, fleet, book):
    slots = 2 * len(fleet.workers)
    result = shop.chord([shop.occupy.s(book) for _ in range(slots)], shop.note.s(f"{book}2")).delay()
    fleet.notes(book, slots - 1)
    fleet.open(book)
    assert set(result.get(WAIT)) == {f"{kind}@test" for kind in fleet.workers}
    assert len(fleet.notes(f"{book}2")) == 1
