"""Celery's scheduler interface: entries, the heap and sending."""

import inspect
import pickle
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

import backbeat.beat
from backbeat import Task
from backbeat.beat import BeatLazyFunc, PersistentScheduler, ScheduleEntry, Scheduler, SchedulingError
from backbeat.exceptions import ImproperlyConfigured
from backbeat.schedules import BaseSchedule, crontab, schedule
from tests.beat.world import START, both_schedulers, seconds


class Scripted(BaseSchedule):
    def __init__(self, answer):
        self.answer = answer

    def is_due(self, last_run_at):
        return self.answer(self.now(), last_run_at)


def test_the_methods_and_their_leading_parameters_are_celerys():
    import celery.beat

    internals = {"event_t", "min", "heappop", "heappush", "heapify", "remote_control", "hostname", "args", "kwargs"}

    def parameters(function):
        named = inspect.signature(function).parameters.values()
        return [each.name for each in named if each.name not in internals and each.kind != each.KEYWORD_ONLY]

    for name in ("ScheduleEntry", "Scheduler", "Service", "BeatLazyFunc"):
        for method, theirs in vars(getattr(celery.beat, name)).items():
            if inspect.isfunction(theirs) and (method == "__init__" or not method.startswith("_")):
                assert parameters(getattr(getattr(backbeat.beat, name), method)) == parameters(theirs), (name, method)


def test_an_entry_is_equal_by_its_editable_fields_and_update_keeps_its_run_state(world):
    app = world.make_app()
    entry = ScheduleEntry("a", "work", START, 3, 10, (1,), app=app)
    following = next(entry)
    assert (following == entry, following.total_run_count, entry.total_run_count) == (True, 4, 3)
    other = ScheduleEntry("b", "other", schedule=crontab(0), kwargs={"x": 1}, options={"queue": "q"}, app=app)
    assert entry != other
    entry.update(other)
    assert (entry == other, entry.name, entry.last_run_at, entry.total_run_count) == (True, "a", START, 3)
    assert ScheduleEntry(**dict(entry)) == entry
    thawed = pickle.loads(pickle.dumps(entry))
    assert (thawed, thawed.last_run_at, thawed.total_run_count) == (entry, START, 3)


@both_schedulers
def test_a_lazy_scheduler_does_nothing(world, kind):
    scheduler = kind(world.make_app({"job": {"schedule": 1}}), lazy=True, schedule_filename=str(world.folder / "s"))
    assert (scheduler.schedule, isinstance(scheduler.info, str)) == ({}, True)
    scheduler.close()
    assert list(world.folder.iterdir()) == []


def test_the_longest_sleep_comes_from_the_argument_then_the_setting(world):
    assert Scheduler(world.make_app()).tick() == 300
    app = world.make_app(beat_max_loop_interval=7)
    assert (Scheduler(app).tick(), Scheduler(app, max_interval=2).tick()) == (7, 2)


def test_tick_says_how_long_to_sleep_and_an_interval_does_not_drift(world):
    scheduler = world.start({"job": {"schedule": 3}}, Scheduler)
    assert scheduler.tick() == 3
    world.run_for(1.7 * 54, step=1.7)
    assert seconds(world.take()) == [3 * n for n in range(1, 31)]
    assert scheduler.tick() == pytest.approx(1.2, abs=1e-4)


@both_schedulers
def test_results_are_cleaned_nightly_only_where_they_do_not_expire_themselves(world, kind):
    entry = world.start({}, kind, result_expires=60).schedule["celery.backend_cleanup"]
    assert (entry.schedule, entry.options) == (crontab(0, 4), {"expires": 43200})
    assert world.start({}, kind).schedule == {}
    assert kind(world.make_app(result_expires=60, result_backend="disabled"), clock=world.clock).schedule == {}


@both_schedulers
def test_merging_drops_what_left_and_keeps_run_state(world, kind):
    scheduler = world.start({"a": {"fixed_rate": 5}, "b": {"schedule": 1}}, kind)
    scheduler.merge_inplace({"a": {"task": "work", "fixed_rate": 5, "args": [1]}, "c": {"task": "work", "schedule": 4}})
    assert {name: entry.total_run_count for name, entry in scheduler.schedule.items()} == {"a": 1, "c": 0}
    world.tick()
    world.run_for(5)
    assert [(message.second, message.args) for message in world.take()] == [(0, []), (4, []), (5, [1])]


@both_schedulers
def test_additions_and_edits_in_place_are_noticed(world, kind):
    scheduler = world.start({"a": {"schedule": 3600}}, kind)
    scheduler.add(name="b", task="work", schedule=2, args=["b"])
    scheduler.schedule["a"].schedule = schedule(3, app=world.app)
    world.tick()
    world.run_for(3)
    assert [message.args for message in world.take()] == [["b"], []]
    with pytest.raises(ImproperlyConfigured, match="Did you mean 'schedule'"):
        scheduler.add(name="c", task="work", shedule=2)


def test_an_idle_tick_asks_one_entry_however_many_there_are(world):
    asked = []

    class Counting(Scheduler):
        def is_due(self, entry):
            asked.append(entry)
            return super().is_due(entry)

    scheduler = world.start({f"j{n}": {"schedule": 60} for n in range(300)}, Counting)
    asked.clear()
    scheduler.tick()
    assert len(asked) == 1


@both_schedulers
def test_an_entry_that_is_never_due_or_that_raises_starves_no_other(world, kind, caplog):
    never, broken = Scripted(lambda now, last: (False, 0)), Scripted(lambda now, last: 1 / 0)
    world.start({"never": {"schedule": never}, "broken": {"schedule": broken}, "job": {"schedule": 1}}, kind)
    world.run_for(3)
    assert seconds(world.take()) == [1, 2, 3]
    assert "'broken'" in caplog.text


@both_schedulers
def test_a_users_schedule_is_asked_with_its_last_run(world, kind):
    every_third = Scripted(lambda now, last: (now - last >= timedelta(seconds=3), 1))
    world.start({"job": {"schedule": every_third}}, kind)
    world.run_for(10)
    assert seconds(world.take()) == [3, 6, 9]


@both_schedulers
def test_lazy_arguments_are_called_at_each_send_and_only_then(world, kind):
    numbers = count(1)
    job = {"schedule": 1, "args": [BeatLazyFunc(next, numbers)], "kwargs": {"x": BeatLazyFunc(max, 1, 2)}}
    world.start({"job": job}, kind)
    world.run_for(2)
    assert [(message.args, message.kwargs) for message in world.take()] == [([1], {"x": 2}), ([2], {"x": 2})]


@both_schedulers
def test_faulty_entries_are_named_and_the_others_run(world, kind, caplog):
    jobs = {
        "misspelt": {"schedule": 1, "kwarg": {}},
        "unsendable": {"schedule": 1, "args": [object()]},
        "february": {"cron": "0 0 31 2 *"},
        "policy": {"schedule": 1, "overlap": "skp"},
        "elsewhere": {"schedule": 1, "task": "wrok", "options": {"queue": "other", "headers": {"mine": 1}}},
        "good": {"schedule": 1},
    }
    world.start(jobs, kind)
    world.run_for(1)
    assert len(world.take()) == 1
    (by_name,) = world.take("other")
    assert [by_name.headers[key] for key in ("task", "mine", "celery_beat_task")] == ["wrok", 1, True]
    for name, cause in zip(jobs, ["'kwargs'", "cannot be sent", "never exists", "'skip'", "'work'"], strict=False):
        assert any(f"'{name}'" in line and cause in line for line in caplog.messages), name


@both_schedulers
def test_a_failed_send_is_logged_stops_nothing_and_is_tried_again(world, kind, caplog):
    divisors = iter([0, 1])
    flaky = {"cron": "1 * * * * *", "args": [BeatLazyFunc(lambda: 1 / next(divisors))]}
    world.start({"flaky": flaky, "good": {"cron": "1 * * * * *"}}, kind)
    world.run_for(1)
    assert [message.args for message in world.take()] == [[]]
    assert "division by zero" in caplog.text
    world.run_for(5)
    assert [(message.second, message.args) for message in world.take()] == [(1, [1])]


def test_a_run_that_can_never_be_sent_ends_as_failed(world):
    world.start_one(fixed_rate=3600, args=[BeatLazyFunc(object)])
    world.run_for(10)
    assert world.history() == [(0, "failed", 1)]
    assert "could not be sent" in world.live.why("job")


@both_schedulers
def test_apply_async_reserves_or_raises(world, kind):
    scheduler = world.start({"job": {"schedule": 60}}, kind)
    result = scheduler.apply_async(scheduler.schedule["job"], producer=scheduler.producer)
    assert ([message.id for message in world.take()], scheduler.schedule["job"].total_run_count) == ([result.id], 1)
    with pytest.raises(SchedulingError, match="'bad'"):
        scheduler.apply_async(ScheduleEntry("bad", "work", schedule=1, args=[object()]), advance=False)


def test_a_tasks_own_apply_async_is_used(world):
    class Routed(Task):
        def apply_async(self, args=None, kwargs=None, **options):
            return super().apply_async(args, kwargs, queue="special", **options)

    app = world.make_app({"job": {"task": "routed", "fixed_rate": 1}})
    app.task(name="routed", base=Routed)(lambda: None)
    PersistentScheduler(app, clock=world.clock).tick()
    assert seconds(world.take("special")) == [0]


def test_the_plain_scheduler_keeps_a_season_and_names_the_policies_that_it_cannot(world, caplog):
    season = {"start_at": START + timedelta(seconds=2), "end_at": START + timedelta(seconds=3)}
    world.start({"job": {"fixed_rate": 1, "jitter": 1, **season}}, Scheduler)
    world.run_for(5)
    assert seconds(world.take()) == [2, 3]
    assert "'job' has jitter, which Scheduler does not enforce" in caplog.text


def test_a_given_last_run_counts_for_a_new_job(world):
    world.start_one(schedule=60, last_run_at=datetime(2027, 1, 3, 23, 59, 10, tzinfo=UTC), total_run_count=5)
    world.run_for(10)
    assert (seconds(world.take()), world.live.get("job").runs) == ([10], 6)
