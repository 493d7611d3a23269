"""Extending both schedulers, as schedulers written for Celery do."""

import json
import runpy
from datetime import timedelta

from backbeat.beat import PersistentScheduler, ScheduleEntry, Scheduler
from tests.beat.world import START, both_schedulers, seconds
from tests.support import ROOT


def test_a_subclass_that_keeps_its_own_plain_schedule_is_followed(world):
    class Own(Scheduler):
        def setup_schedule(self):
            self.entries = {}

        schedule = property(lambda self: self.entries)

    scheduler = world.start({}, Own)
    scheduler.entries["a"] = ScheduleEntry("a", "work", schedule=2, app=world.app)
    world.run_for(4)
    scheduler.entries.clear()
    world.run_for(4)
    assert seconds(world.take()) == [2, 4]


def test_a_subclass_of_the_entry_may_take_keys_of_its_own(world):
    class Switched(ScheduleEntry):
        def __init__(self, *args, enabled=True, **kwargs):
            super().__init__(*args, **kwargs)
            self.enabled = enabled

        def is_due(self):
            return super().is_due() if self.enabled else (False, 5)

    class Switching(Scheduler):
        Entry = Switched

    world.start({"on": {"schedule": 2}, "off": {"schedule": 1, "enabled": False}}, Switching)
    world.run_for(4)
    assert (seconds(world.take()), len(world.beats[0].schedule)) == ([2, 4], 2)


def test_a_subclass_that_invalidates_its_heap_at_set_up_sends_an_overdue_job_once(world):
    class Database(Scheduler):
        schedule = property(lambda self: self.entries)

        def setup_schedule(self):
            self.entries = {"a": ScheduleEntry("a", "work", START - timedelta(hours=1), 1, 60, app=self.app)}
            self.invalidated = True

        def schedules_equal(self, *schedules):
            was_invalidated, self.invalidated = self.invalidated, False
            return not was_invalidated and super().schedules_equal(*schedules)

        def reserve(self, entry):
            return next(entry)

    world.start({}, Database)
    assert len(world.take()) == 1


def test_what_the_default_scheduler_cannot_honour_is_named(world, caplog):
    class Switched(ScheduleEntry):
        def is_due(self):
            return False, 5

    class Switching(PersistentScheduler):
        Entry = Switched

    world.start({"job": {"schedule": 1, "options": {"task_id": "x"}}}, Switching)
    assert ("overrides Entry.is_due" in caplog.text, "task_id of the job 'job'" in caplog.text) == (True, True)


@both_schedulers
def test_sync_comes_after_so_many_sends_or_three_minutes(world, kind):
    syncs = []

    class Saving(kind):
        def sync(self):
            syncs.append(self.schedule["job"].total_run_count)

    scheduler = world.start({"job": {"schedule": 1}}, Saving, beat_sync_every=3)
    world.run_for(7)
    assert (syncs, scheduler.should_sync()) == ([1, 4, 7], False)
    world.clock.advance(181)
    assert scheduler.should_sync()


@both_schedulers
def test_a_subclass_sees_each_send(world, kind):
    class Stamping(kind):
        def apply_async(self, entry, producer=None, advance=True, **kwargs):
            entry.kwargs = {"job": entry.name}
            return super().apply_async(entry, producer, advance, **kwargs)

    world.start({"job": {"schedule": 1}}, Stamping)
    world.run_for(2)
    assert [(message.second, message.kwargs) for message in world.take()] == [(1, {"job": "job"}), (2, {"job": "job"})]


def test_the_example_scheduler_follows_its_file_and_keeps_its_state(world):
    kind = runpy.run_path(str(ROOT / "examples/json_scheduler.py"))["JsonScheduler"]
    jobs = world.folder / "jobs.json"

    def start():
        world.beats.append(kind(world.make_app(), schedule_filename=str(jobs), clock=world.clock))

    jobs.write_text(json.dumps({"a": {"task": "work", "schedule": "4s"}}))
    start()
    world.run_for(6)
    world.stop()
    start()
    world.run_for(3)
    jobs.write_text("{}")
    world.run_for(6)
    assert seconds(world.take()) == [4, 8]
