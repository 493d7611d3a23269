"""The logic that paces a worker, on a clock that the tests move."""

import logging
from itertools import pairwise

from backbeat.clock import ManualClock
from backbeat.outage import Outage
from backbeat.worker.autoscale import Scale
from backbeat.worker.prefetch import Prefetch
from backbeat.worker.rates import RateLimit


def test_prefetch_is_deep_for_short_tasks_and_none_for_long_ones():
    prefetch = Prefetch(128)
    assert prefetch.demand(slots=2, held=0).room == 2
    prefetch.note(0.00002)
    assert prefetch.demand(slots=2, held=0).room == 256
    for _ in range(2):
        prefetch.note(5)
    assert prefetch.demand(slots=2, held=1).room == 1


def test_the_multiplier_bounds_prefetch():
    prefetch = Prefetch(1)
    prefetch.note(0.00002)
    assert prefetch.demand(slots=4, held=0).room == 4


def test_a_rate_limit_spaces_a_burst_and_each_task_finds_its_turn_on_return():
    clock = ManualClock()
    limit, starts = RateLimit("30/m", clock), []
    answers = [limit.take_turn() for _ in range(10)]
    assert answers[0] == (True, 0) and not any(given for given, _ in answers[1:])
    for _, returns in answers[1:]:
        clock.advance(returns - clock.monotonic())
        given, wait = limit.take_turn()
        assert given
        starts.append(clock.monotonic() + wait)
    assert [round(later - earlier, 6) for earlier, later in pairwise([0, *starts])] == [2] * 9


def test_autoscale_grows_when_full_and_shrinks_only_after_a_quiet_spell():
    clock = ManualClock()
    scale, size = Scale(10, 2, keepalive=30, clock=clock), 2
    for _ in range(6):
        size = scale.size_for(size, busy=size)
    assert size == 10
    clock.advance(29)
    assert scale.size_for(10, busy=0) == 10
    clock.advance(1)
    assert scale.size_for(10, busy=0) == 2


def test_an_outage_takes_a_few_lines_and_its_pauses_grow(caplog):
    clock = ManualClock()
    outage, pauses = Outage(logging.getLogger("test"), "The broker", clock), []
    while clock.monotonic() < 70:
        pauses.append(outage.failed(OSError("refused")))
        clock.advance(pauses[-1])
    outage.recovered()
    assert pauses == sorted(pauses) and pauses[0] < 0.2 and pauses[-1] == 2
    assert len(caplog.records) == 4 and "is back" in caplog.messages[-1]
