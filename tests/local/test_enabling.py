"""Declaring jobs, finding them, and the registrar."""

import functools
import re
import types

import pytest

from backbeat.local import TaskScheduler, enable_scheduling, scheduled


def short_names(registrar):
    return sorted(task.name.rpartition(".")[2] for task in registrar.tasks)


def passing_through(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Base:
    @scheduled(fixed_rate=10)
    def inherited(self):
        return "inherited"

    @scheduled(fixed_rate=10)
    def overridden(self): ...


class Reports(Base):
    def overridden(self): ...

    @scheduled(fixed_rate=10)
    @scheduled(fixed_delay=10)
    def stacked(self):
        return "stacked"

    @scheduled(fixed_rate=10)
    @classmethod
    def of_class(cls):
        return cls.__name__

    @staticmethod
    @scheduled(fixed_rate=10)
    def static():
        return "static"

    @passing_through
    @scheduled(fixed_rate=10)
    def _wrapped(self):
        return "wrapped"

    @scheduled(cron="-")
    def off(self): ...

    @property
    def trap(self):
        raise AssertionError("a property was read")

    def __getattr__(self, name):
        raise AssertionError(f"{name} was looked up")


def test_an_object_is_scanned_once_without_touching_properties(sim):
    reports = Reports()
    with enable_scheduling(reports, reports, reports.stacked, scheduler=sim.scheduler()) as registrar:
        sim.sleep(1)
        results = sorted(task.last_outcome.result for task in registrar.tasks)
    assert results == ["Reports", "inherited", "stacked", "stacked", "static", "wrapped"]
    assert (reports.stacked(), Reports.of_class(), Reports.static()) == ("stacked", "Reports", "static")


def test_a_module_gives_what_it_defines_or_exports(project):
    header = "from backbeat.local import scheduled\n"
    job = "@scheduled(fixed_rate=1)\ndef {}(): ...\n".format
    project.write("elsewhere.py", header + job("imported") + job("exported"))
    project.write("jobs.py", header + "from elsewhere import *\n__all__ = ['exported']\n" + job("own"))
    jobs = project.load("jobs")
    assert short_names(enable_scheduling(jobs)) == ["exported", "own"]
    assert short_names(enable_scheduling(jobs, jobs.own, jobs.imported)) == ["exported", "imported", "own"]


def test_a_bound_method_can_be_marked(sim):
    items = [1, 2]
    with enable_scheduling(scheduled(fixed_rate=5)(items.pop), scheduler=sim.scheduler()):
        sim.sleep(1)
    assert items == [1]


def test_a_target_with_no_jobs_is_warned_about(caplog):
    enable_scheduling(types.ModuleType("empty"))
    assert caplog.messages == ["empty has nothing marked with @scheduled."]


def test_placeholders_come_from_properties_then_the_environment(sim, monkeypatch):
    monkeypatch.setenv("POLL_RATE", "1s")
    monkeypatch.setenv("POLL_FIRST", "3")
    job = scheduled(fixed_rate="${poll.rate:9}", initial_delay="${poll.first:9}", missed="${m:all}")(sim.job())
    with enable_scheduling(job, properties={"poll.rate": 5}, scheduler=sim.scheduler()):
        sim.sleep(10)
    assert sim.starts == [3, 8]


def test_cron_uses_the_machines_zone(project):
    script = """
from backbeat.local import enable_scheduling
with enable_scheduling() as registrar:
    print(registrar.add_cron(print, "0 12 * * *").next_run.strftime("%H:%M %Z"))
"""
    assert project.python("-c", script, env={"TZ": "Asia/Kolkata"}).stdout == "06:30 UTC\n"


def test_configurers_run_in_order_after_the_scan_and_before_the_start(sim):
    calls = []

    class Configurer:
        def __init__(self, **attributes):
            vars(self).update(attributes)

        def configure_tasks(self, registrar):
            sim.sleep(1)
            calls.append((getattr(self, "order", None), len(registrar.tasks), len(sim.starts)))
            registrar.add_fixed_rate(sim.job(), 60)

    job = scheduled(fixed_rate=60)(sim.job())
    configurers = [Configurer(), Configurer(order=2), lambda r: r.set_scheduler(sim.scheduler())]
    with enable_scheduling(job, Configurer(order=-1), configurers=configurers):
        sim.sleep(1)
    assert calls == [(-1, 1, 0), (2, 2, 0), (None, 3, 0)]
    assert sim.starts == [3] * 4


def test_the_registrar_adds_before_and_after_the_start(sim):
    scheduler = sim.scheduler()
    registrar = enable_scheduling(scheduler=scheduler)
    early, dropped = registrar.add_fixed_delay(sim.job(), 10, 1), registrar.add_fixed_rate(sim.job(), 1)
    dropped.cancel()
    assert early.next_run is None
    assert registrar.start() is registrar.start()
    late = registrar.add_cron(sim.job(), "5 * * * * *", "UTC")
    once = registrar.add_trigger(sim.job(), sim.start)
    assert registrar.add_cron(sim.job(), "-").cancelled
    assert registrar.tasks == [early, late, once]
    sim.sleep(11)
    assert sim.starts == [0, 1, 5, 11]

    registrar.shutdown()
    assert early.cancelled and registrar.tasks == []
    for again in (registrar.start, lambda: registrar.add_fixed_rate(print, 1)):
        with pytest.raises(RuntimeError, match="shut down"):
            again()
    with pytest.raises(RuntimeError, match="shut down"):
        scheduler.schedule_at_fixed_rate(print, 1)


def test_a_failing_configurer_starts_nothing(sim):
    job = scheduled(fixed_rate=1)(sim.job())
    with pytest.raises(ZeroDivisionError):
        enable_scheduling(job, scheduler=sim.scheduler(), configurers=[lambda registrar: 1 / 0]).start()
    sim.sleep(5)
    assert sim.starts == []


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "exactly one"),
        ({"cron": "@daily", "fixed_rate": 1}, "exactly one"),
        ({"cron": "@daily", "initial_delay": 1}, "not with cron"),
        ({"cron": "0 0 31 2 *"}, "never exists"),
        ({"fixed_delay": 0}, "must be positive"),
        ({"cron": "@daily", "zone": "Mars/Olympus"}, "Unknown time zone"),
        ({"cron": "${no.such.key}"}, "has no value"),
        ({"fixed_rate": 1, "overlap": "no"}, "overlap must be one of"),
        ({"fixed_delay": 1, "missed": "all"}, "missed goes with cron or a fixed rate"),
    ],
)
def test_a_wrong_declaration_names_the_function(keywords, message):
    def refresh(): ...

    with pytest.raises(ValueError, match=rf"Cannot schedule \S+\.refresh: .*{message}"):
        enable_scheduling(scheduled(**keywords)(refresh))


class Needy:
    @scheduled(fixed_rate=1)
    def send(self, to): ...


def numbers():
    yield 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: enable_scheduling(Needy()), "Needy.send: It needs arguments (to)"),
        (lambda: enable_scheduling(Base), "pass an instance"),
        (lambda: enable_scheduling([Base()]), "one by one"),
        (lambda: enable_scheduling(configurers=[object()]), "configure_tasks"),
        (lambda: enable_scheduling(scheduler=object()), "not a TaskScheduler"),
        (lambda: enable_scheduling(properties={"scheduling.pool.size": "x"}).start(), "scheduling.pool.size"),
        (lambda: enable_scheduling().add_fixed_rate(numbers, 1), "numbers: It is a generator"),
        (lambda: enable_scheduling().add_fixed_rate(None, 1), "not callable"),
        (lambda: enable_scheduling().add_trigger(print, 5), "does not say when"),
        (lambda: scheduled(numbers), "numbers: give @scheduled one of"),
        (lambda: scheduled(fixed_rate=1)(Reports.trap), "goes on a function or a method"),
        (lambda: TaskScheduler(pool_size=0), "pool_size must be a whole number from 1"),
        (lambda: TaskScheduler(error_handler=lambda: None), "error_handler must take"),
        (lambda: TaskScheduler().schedule_at_fixed_rate(print, -1), "print: The period must be positive"),
    ],
)
def test_other_mistakes(mistake, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        mistake()
