"""State across restarts, damaged files, and several versions of the code at once."""

import importlib.util
import os
from datetime import UTC, datetime

import pytest

from backbeat.beat import BeatLazyFunc
from backbeat.exceptions import ImproperlyConfigured
from backbeat.storage.sqlite import Database
from tests.beat.world import seconds

HOUR = 3600
OLD = {"job": {"fixed_rate": 1, "args": ["old"]}, "dropped": {"fixed_rate": 1, "args": ["dropped"]}}
NEW = {"job": {"fixed_rate": 1, "args": ["new"]}}


def arguments(world):
    return {message.args[0] for message in world.take()}


def test_a_killed_beat_neither_repeats_nor_shifts_a_slot(world):
    beat = world.start_one(schedule=10)
    world.run_for(13)
    world.kill(beat)
    assert world.start_one(schedule=10).schedule["job"].total_run_count == 1
    world.run_for(7)
    assert seconds(world.take()) == [10, 20]


def test_a_restart_in_a_london_summer_has_no_silent_hour(world):
    world.clock.step((datetime(2027, 7, 1, 12, tzinfo=UTC) - world.clock.now()).total_seconds())
    for _ in range(2):
        world.start({"cron": {"cron": "* * * * *"}, "interval": {"schedule": 60}}, timezone="Europe/London")
        world.run_for(60, step=2)
        world.stop()
    slots = sorted(message.slot.isoformat() for message in world.take())
    assert slots == [f"2027-07-01T13:0{minute}:00+01:00" for minute in (1, 1, 2, 2)]


def test_a_new_zone_moves_future_slots_and_causes_no_run(world):
    jobs = {"job": {"cron": "0 4 * * *"}, "rate": {"fixed_rate": "1w"}}
    world.start(jobs)
    world.live.add("live", "work", cron="0 4 * * *")
    world.run_for(5 * HOUR, step=HOUR)
    assert len(world.work()) == 3
    world.stop()
    world.start(jobs, timezone="Europe/Berlin")
    assert world.take() == []
    assert [job.next.isoformat() for job in world.live.list()[:2]] == ["2027-01-05T04:00:00+01:00"] * 2
    assert world.history() == [(4 * HOUR, "succeeded", 1)]


def test_a_new_period_counts_from_the_last_run(world):
    world.start_one(fixed_rate=10)
    world.run_for(13)
    world.stop()
    world.start_one(fixed_rate=7)
    world.run_for(11)
    assert seconds(world.take()) == [0, 10, 17, 24]


def test_a_slot_that_passes_during_a_deploy_is_not_lost(world):
    world.start_one(cron="5 * * * * *")
    world.stop()
    world.clock.advance(8)
    world.start_one(cron="5,35 * * * * *")
    assert seconds(world.take()) == [5]


def test_a_wall_clock_that_steps_back_repeats_nothing(world):
    world.start_one(fixed_rate=2)
    world.run_for(4)
    world.clock.step(-3)
    world.run_for(5)
    assert seconds(world.take()) == [0, 2, 4, 6]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: b"junk" * 500])
def test_a_damaged_file_of_its_own_is_set_aside(world, damage, caplog):
    path = world.folder / "schedule"
    world.start({"job": {"fixed_rate": 5}}, beat_schedule_filename=str(path))
    ledger, (first,) = world.ledger, world.work()
    assert "any other beat will repeat its jobs" in caplog.text
    world.stop()
    Database.at(str(path)).close()
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert world.begin(first) == "run"
    world.clock.advance(1)
    world.start({"job": {"fixed_rate": 5}}, beat_schedule_filename=str(path))
    world.ledger = ledger
    assert (seconds(world.work()), world.history()) == ([1], [(1, "succeeded", 1)])
    (aside,) = world.folder.glob("schedule.damaged-*[0-9]")
    assert aside.name in caplog.text
    assert not damaged or aside.read_bytes() == damaged


def test_a_file_that_is_truncated_under_a_running_beat_is_set_aside(world, caplog):
    path = world.folder / "schedule"
    world.start({"job": {"fixed_rate": 1}}, beat_schedule_filename=str(path))
    os.truncate(path, 0)
    world.run_for(3)
    assert (seconds(world.take()), "set aside" in caplog.text) == ([0, 1, 2, 3], True)


#: Each format that shelve may write, with the module that this Python needs for it.
SHELVE_FORMATS = {"dbm.dumb": "dbm.dumb", "dbm.gnu": "_gdbm", "dbm.ndbm": "_dbm", "dbm.sqlite3": "dbm.sqlite3"}


@pytest.mark.parametrize("dbm", [name for name, needed in SHELVE_FORMATS.items() if importlib.util.find_spec(needed)])
def test_celerys_schedule_file_is_refused_and_left_as_it_is(world, dbm):
    path = str(world.folder / "celerybeat-schedule")
    with importlib.import_module(dbm).open(path, "c") as shelf:
        shelf[b"entries"] = b"precious"
    before = {each: each.read_bytes() for each in world.folder.iterdir()}
    with pytest.raises(ImproperlyConfigured, match="schedule import"):
        world.start({}, beat_schedule_filename=path)
    assert {each: each.read_bytes() for each in world.folder.iterdir()} == before


def test_a_damaged_file_that_holds_the_queue_is_only_reported(world, caplog):
    path = world.folder / "shop.backbeat.db"
    path.write_bytes(b"junk" * 500)
    world.start({"job": {"fixed_rate": 5}}, beat_schedule_filename=str(path))
    world.run_for(10)
    assert (path.read_bytes(), list(world.folder.glob("*damaged*"))) == (b"junk" * 500, [])
    assert sum("not a database" in line for line in caplog.messages) == 1


def test_a_worker_that_cannot_see_the_beats_file_runs_its_messages_and_touches_nothing(world):
    world.start({"job": {"fixed_rate": 5}}, beat_schedule_filename=str(world.folder / "schedule"))
    (message,) = world.take()
    other = world.folder / "notes.txt"
    other.write_text("mine")
    for path in (world.folder / "absent", other):
        message.headers["backbeat_file"] = str(path)
        assert (world.begin(message), world.end(message), world.begin(message)) == ("run", None, "run")
    assert (other.read_text(), (world.folder / "absent").exists()) == ("mine", False)


def test_a_stored_schedule_for_31_february_is_reported_and_the_others_go_on(world, caplog):
    world.start({"job": {"fixed_rate": 1}})
    world.live.add("odd", "work", cron="* * * * 1 *")
    world.live.add("torn", "work", fixed_rate=1, initial_delay=1)
    database = Database.at(world.app.embedded_path)
    database.query("UPDATE backbeat_beat SET data = replace(data, '* * * * 1 *', '0 0 31 2 *')")
    database.query("UPDATE backbeat_beat SET data = 'not JSON' WHERE key = 'torn'")
    world.run_for(130)
    assert len(world.take()) == 131
    assert sum("'odd'" in line and "never exists" in line for line in caplog.messages) == 1
    assert sum("'torn'" in line for line in caplog.messages) == 1
    assert "never exists" in world.live.why("odd")


def test_the_newest_code_wins_while_it_has_a_live_beat(world):
    old = world.start(OLD)
    assert arguments(world) == {"old", "dropped"}
    new = world.start(NEW)
    world.run_for(10)
    world.stop(old)
    world.start(OLD)
    world.run_for(10)
    assert [(message.second, message.args) for message in world.take()] == [(n, ["new"]) for n in range(1, 21)]
    assert [job.name for job in world.live.list()] == ["job"]
    world.kill(new)
    world.run_for(4)
    assert seconds(world.take()) == [21, 22, 23, 24]
    world.run_for(3)
    world.take()
    world.run_for(1)
    assert arguments(world) == {"old", "dropped"}


def test_a_rollback_takes_effect_as_soon_as_the_new_beats_have_stopped(world):
    world.start(OLD)
    world.start(NEW)
    world.stop()
    world.take()
    world.start(OLD)
    world.run_for(1)
    assert arguments(world) == {"old", "dropped"}


def test_an_outage_does_not_bring_the_old_code_back(world):
    world.start(OLD)
    world.start(NEW)
    world.take()
    world.jump(60)
    world.run_for(5)
    assert arguments(world) == {"new"}


def test_a_job_that_needs_the_new_code_is_left_to_the_beat_that_has_it(world):
    world.start(OLD)
    world.start({"job": {"fixed_rate": 1, "args": [BeatLazyFunc(str, "lazy")]}})
    world.take()
    world.run_for(3)
    assert [message.args for message in world.take()] == [["lazy"]] * 3


def test_a_pause_outlives_deploys_and_a_job_that_returns_makes_up_for_nothing(world):
    world.start(OLD)
    world.live.pause("job")
    for jobs in ({}, NEW | {"dropped": OLD["dropped"]}):
        world.stop()
        world.take()
        world.start(jobs)
        world.run_for(100)
        assert len(world.take()) == (100 if jobs else 0)
    assert (world.live.get("job").paused, world.live.get("dropped").missed) == (True, 0)


def test_neither_the_code_nor_the_live_schedule_wipes_the_other(world, caplog):
    world.start({})
    world.live.add("job", "work", 1, args=["live"])
    world.stop()
    world.start(NEW)
    world.run_for(2)
    assert arguments(world) == {"live"}
    assert "a live job has that name" in caplog.text
    world.live.remove("job")
    world.run_for(2)
    assert arguments(world) == {"new"}


@pytest.mark.parametrize("mistake", [{"cron": "0 25 * * *"}, {"fixed_rate": 10, "args": [{"a set"}]}])
def test_a_job_that_a_deploy_breaks_stays_in_sight_and_catches_up_once_mended(world, mistake):
    world.start_one(fixed_rate=10)
    world.work()
    world.stop()
    world.start_one(**mistake)
    world.run_for(95, 5)
    (job,) = world.live.list()
    assert (job.schedule, job.next, bool(job.problem), world.take()) == ("every 10 seconds", None, True, [])
    assert world.live.why("job") == f"job cannot be scheduled: {job.problem}."
    with pytest.raises(ValueError, match="The job 'job'"):
        world.live.run("job")

    world.stop()
    world.start_one(fixed_rate=10)
    assert world.history() == [(0, "succeeded", 1), (10, "missed", 8), (90, "sent", 1)]
    assert (world.live.history("job")[1].reason, world.live.get("job").problem) == ("the job was faulty", None)


def test_a_job_that_was_never_sound_is_listed_until_it_is_mended_or_leaves(world):
    faulty = {"mended": {"cron": "never"}, "leaves": {"cron": "never"}}
    world.make_app(faulty)
    assert [bool(job.problem) for job in world.live.list()] == [True, True]
    world.start(faulty)
    assert [bool(job.problem) for job in world.live.list()] == [True, True]
    world.stop()
    world.start({"mended": {"fixed_rate": 10}})
    assert ([job.name for job in world.live.list()], [each.job for each in world.take()]) == (["mended"], ["mended"])
