"""When jobs run, and what the policies do, in simulated time."""

import gc
import tracemalloc
import weakref
from concurrent.futures import wait
from datetime import timedelta

import pytest

from backbeat.local import Trigger
from backbeat.schedules import SlotSchedule, cron, fixed_delay, fixed_rate

SECOND = timedelta(seconds=1)
EVERY_TEN_SECONDS = [fixed_rate(10, 10), cron("*/10 * * * * *", "UTC")]


def test_a_fixed_rate_counts_from_start_to_start(sim):
    task = sim.scheduler().schedule_at_fixed_rate(sim.job(2, 1, 2), "3s", initial_delay=1)
    sim.sleep(3000)
    assert sim.starts == [1 + 3 * number for number in range(1000)]
    assert task.next_run == sim.start + 3001 * SECOND


def test_a_fixed_delay_counts_from_end_to_start(sim):
    sim.scheduler().schedule_with_fixed_delay(sim.job(2, 5), 3)
    sim.sleep(16)
    assert sim.starts == [0, 5, 13, 16]


def test_an_error_is_logged_and_every_job_stays_on_schedule(sim, caplog):
    runs = []

    def fragile():
        runs.append(sim.clock.monotonic())
        if len(runs) == 2:
            raise OSError("disk full")

    scheduler = sim.scheduler()
    task = scheduler.schedule_with_fixed_delay(fragile, 2)
    scheduler.schedule_at_fixed_rate(sim.job(), 2)
    sim.sleep(2)
    assert task.last_outcome.status == "failed" and isinstance(task.last_outcome.error, OSError)
    sim.sleep(4)
    assert runs == sim.starts == [0, 2, 4, 6]
    assert task.last_outcome.status == "succeeded"
    [record] = caplog.records
    assert "fragile" in record.message and record.exc_info


def test_error_handlers(sim, caplog):
    seen = []
    sim.scheduler(error_handler=seen.append).schedule(lambda: 1 / 0, sim.start)
    stopped = sim.scheduler(error_handler=lambda error, task: task.cancel()).schedule(exit, fixed_rate(1))
    sim.sleep(5)
    assert [type(error) for error in seen] == [ZeroDivisionError]
    assert stopped.runs == 1 and not caplog.records

    task = sim.scheduler(error_handler=lambda error: [][0]).schedule_at_fixed_rate(lambda: 1 / 0, 1)
    sim.sleep(1)
    assert task.runs == 2
    assert "IndexError" in caplog.text and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("policies", "starts", "skipped", "missed"),
    [
        ({}, [10, 50], 3, 0),
        ({"overlap": "queue"}, [10, 45, 50], 2, 0),
        ({"overlap": "queue", "missed": "skip"}, [10, 45, 50], 2, 0),
        ({"overlap": "replace"}, [10, 45, 50], 2, 0),
        ({"overlap": "allow"}, [10, 45, 50], 0, 2),
        ({"overlap": "allow", "missed": "all"}, [10, 45, 45, 45, 50], 0, 0),
    ],
)
@pytest.mark.parametrize("schedule", EVERY_TEN_SECONDS, ids=repr)
def test_a_slow_run(sim, schedule, policies, starts, skipped, missed):
    task = sim.scheduler().schedule(sim.job(35), schedule, **policies)
    sim.sleep(55)
    assert (sim.starts, task.skipped, task.missed) == (starts, skipped, missed)


@pytest.mark.parametrize(("policy", "slots", "missed"), [("once", [30], 2), ("skip", [], 3), ("all", [10, 20, 30], 0)])
@pytest.mark.parametrize("schedule", EVERY_TEN_SECONDS, ids=repr)
@pytest.mark.parametrize("cause", ["a stall", "a busy thread"])
def test_slots_that_came_late(sim, cause, schedule, policy, slots, missed):
    scheduler, outcomes = sim.scheduler(error_handler=lambda _, task: outcomes.append(task.last_outcome)), []
    task = scheduler.schedule(lambda: 1 / 0, schedule, missed=policy)
    if cause == "a stall":
        sim.clock.advance(35)
    else:
        scheduler.schedule(sim.job(35), sim.start)
    sim.sleep(0)
    sim.sleep(6)
    assert [(outcome.scheduled_for - sim.start).seconds for outcome in outcomes] == [*slots, 40]
    assert task.missed == missed


@pytest.mark.parametrize("schedule", [fixed_rate(1, 1), cron("* * * * * *", "Europe/Berlin")], ids=repr)
def test_catching_up_is_bounded(sim, schedule):
    task = sim.scheduler().schedule(sim.job(), schedule, missed="all")
    sim.clock.advance(10**8)
    sim.sleep(0)
    assert (task.runs, task.missed) == (1000, 10**8 - 1000)


@pytest.mark.parametrize("overlap", ["skip", "queue", "allow"])
def test_a_stuck_job_takes_no_more_memory_as_its_slots_pass(sim, overlap):
    sizes = []

    def stuck():
        for seconds in (1, 50):
            sim.sleep(seconds)
            sizes.append(tracemalloc.get_traced_memory()[0])
        task.cancel()

    task = sim.scheduler().schedule_at_fixed_rate(stuck, 0.01, overlap=overlap)
    tracemalloc.start()
    try:
        sim.sleep(0)
    finally:
        tracemalloc.stop()
    assert task.skipped + task.missed > 5000
    assert sizes[1] - sizes[0] < 50_000


def test_the_warning_names_the_job_that_holds_the_thread(sim, caplog):
    scheduler = sim.scheduler()
    scheduler.schedule(sim.job(30), sim.start, name="export")
    scheduler.schedule_at_fixed_rate(sim.job(), 1, name="poll")
    sim.sleep(40)
    [warning] = caplog.messages
    assert warning.startswith("poll has waited") and "busy with export" in warning


def test_cron_follows_a_stepped_clock_and_a_rate_does_not(sim):
    scheduler = sim.scheduler()
    hourly = scheduler.schedule(sim.job(), cron("@hourly", "UTC"))
    rate = scheduler.schedule_at_fixed_rate(sim.job(), 600, 600)
    sim.clock.step(3600)
    sim.sleep(1)
    assert (hourly.runs, rate.runs) == (1, 0)
    sim.clock.step(-1800)
    sim.sleep(5398)
    assert (hourly.runs, rate.runs) == (1, 8)
    sim.sleep(1)
    assert hourly.runs == 2


def test_a_one_off_run_gives_its_future_a_result_or_an_error(sim):
    scheduler = sim.scheduler()
    good = scheduler.schedule(lambda: 42, sim.start + 5 * SECOND)
    bad = scheduler.schedule(lambda: 1 / 0, sim.start - SECOND)
    sim.sleep(4)
    assert not good.future.done()
    sim.sleep(10)
    good.cancel()
    assert (good.future.result(0), good.runs, good.next_run, good.cancelled) == (42, 1, None, False)
    assert isinstance(bad.future.exception(0), ZeroDivisionError)


def test_jobs_that_have_ended_are_forgotten(sim):
    scheduler = sim.scheduler()
    first = weakref.ref(scheduler.schedule(sim.job(), sim.start))
    for _ in range(50):
        sim.sleep(1)
        scheduler.schedule(sim.job(), sim.start)
    gc.collect()
    assert first() is None


@pytest.mark.parametrize("cancel", [lambda task: task.cancel(), lambda task: task.future.cancel()])
@pytest.mark.parametrize("schedule", [fixed_rate(1), fixed_delay(1)], ids=repr)
def test_cancelling(sim, schedule, cancel):
    task = sim.scheduler().schedule(sim.job(), schedule)
    sim.sleep(1)
    cancel(task)
    sim.sleep(5)
    assert (sim.starts, task.cancelled, task.next_run) == ([0, 1], True, None)
    assert task.future.cancelled() and wait([task.future], timeout=0).done


def test_a_run_that_waits_for_a_thread_is_cancelled_too(sim):
    scheduler = sim.scheduler()
    scheduler.schedule(lambda: (sim.sleep(1), task.cancel()), sim.start)
    task = scheduler.schedule_at_fixed_rate(sim.job(), 1)
    sim.sleep(5)
    assert sim.starts == []


def test_a_trigger_decides_each_time_until_it_returns_none(sim):
    contexts = []

    class Doubling(Trigger):
        def next_execution(self, context):
            contexts.append(context)
            if len(contexts) <= 3:
                return (context.last_completed or sim.start) + 2 ** len(contexts) * SECOND

    task = sim.scheduler().schedule(sim.job(1, 1), Doubling())
    sim.sleep(100)
    assert sim.starts == [2, 7, 16]
    assert contexts[0] == (None, None, None)
    assert contexts[1] == (sim.start + 2 * SECOND, sim.start + 2 * SECOND, sim.start + 3 * SECOND)
    assert task.future.result(0) is None and not task.cancelled


def test_a_broken_trigger_ends_its_job_loudly(sim, caplog):
    class Seconds:
        def next_execution(self, context):
            return 5

    task = sim.scheduler().schedule(sim.job(), Seconds())
    assert "must return a datetime or None" in str(task.future.exception(0))
    assert "will not run again" in caplog.text


def test_a_users_slots_are_followed_until_they_stop_advancing(sim):
    class Stuck(SlotSchedule):
        def next_after(self, instant):
            return min(instant + 2 * SECOND, sim.start + 6 * SECOND)

    task = sim.scheduler().schedule(sim.job(), Stuck(zone="UTC"))
    sim.sleep(10)
    assert sim.starts == [2, 4]
    assert "which is not later" in str(task.future.exception(0))
