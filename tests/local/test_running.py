"""Real threads, executors, event loops and processes."""

import asyncio
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from backbeat.local import TaskScheduler, enable_scheduling, scheduled
from tests.support import ROOT, wait_until

EXAMPLES = ROOT / "examples"
PAST = datetime(2000, 1, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    wait_until(lambda: set(threading.enumerate()) <= before, message="the threads to end")


class Gate:
    """A job that runs until it is let go."""

    def __init__(self):
        self.entered, self.opened = threading.Semaphore(0), threading.Event()

    def __call__(self):
        self.entered.release()
        return self.opened.wait(60)

    def await_entry(self):
        assert self.entered.acquire(timeout=60)


def thread_name():
    return threading.current_thread().name


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


def test_with_two_threads_a_slow_job_does_not_hold_up_a_fast_one():
    slow = Gate()
    with TaskScheduler(pool_size=2) as scheduler:
        scheduler.schedule_at_fixed_rate(slow, 0.01)
        slow.await_entry()
        fast = scheduler.schedule_at_fixed_rate(thread_name, 0.01)
        wait_until(lambda: fast.runs >= 5)
        slow.opened.set()
    assert fast.last_outcome.result.startswith("scheduling-")


def test_one_thread_by_default_and_a_warning_while_it_is_held(caplog):
    slow = Gate()
    with TaskScheduler() as scheduler:
        scheduler.schedule(slow, PAST)
        slow.await_entry()
        fast = scheduler.schedule_at_fixed_rate(thread_name, 0.01)
        wait_until(lambda: "thread_name has waited" in caplog.text)
        assert "Gate (for" in caplog.text and fast.runs == 0
        slow.opened.set()
        wait_until(lambda: fast.runs)


def test_the_pool_from_properties_lets_runs_overlap():
    gate, properties = Gate(), {"scheduling.pool.size": "3", "scheduling.thread-name-prefix": "jobs-"}
    with enable_scheduling(properties=properties) as registrar:
        task = registrar.add_fixed_rate(gate, 0.005, overlap="allow")
        for _ in range(3):
            gate.await_entry()
        wait_until(lambda: task.missed > 3)
        names = sorted(thread.name for thread in threading.enumerate() if thread.name.startswith("jobs-"))
        gate.opened.set()
    assert names == ["jobs-1", "jobs-2", "jobs-3"]


def test_shutdown_waits_for_a_run_and_drops_those_behind_it():
    before, gate, scheduler = set(threading.enumerate()), Gate(), TaskScheduler()
    running, waiting = scheduler.schedule(gate, PAST), scheduler.schedule(print, datetime.now())
    gate.await_entry()
    waiting.future.add_done_callback(lambda _: gate.opened.set())
    scheduler.shutdown()
    assert running.future.result(0) is True
    assert waiting.cancelled and waiting.runs == 0
    assert set(threading.enumerate()) <= before


def test_shutdown_gives_up_once_and_names_the_job(caplog):
    gate = Gate()
    with TaskScheduler(shutdown_timeout=3600) as scheduler:
        task = scheduler.schedule(gate, PAST, name="stuck")
        gate.await_entry()
        scheduler.shutdown(timeout="10ms")
    assert "stuck still running" in caplog.text and task.runs == 0
    gate.opened.set()


def test_a_job_may_shut_its_own_scheduler_down():
    scheduler = TaskScheduler(shutdown_timeout=3600)
    assert scheduler.schedule(scheduler.shutdown, PAST).future.result(60) is None


def test_the_users_executor_is_used_and_left_open():
    with ThreadPoolExecutor(thread_name_prefix="mine") as executor:
        with enable_scheduling(scheduler=TaskScheduler(executor=executor)) as registrar:
            assert registrar.add_trigger(thread_name, PAST).future.result(60).startswith("mine")
        assert executor.submit(int).result() == 0
        with pytest.raises(ValueError, match="its own threads"):
            TaskScheduler(2, executor=executor)
    with TaskScheduler(executor=executor) as scheduler:
        assert "after shutdown" in str(scheduler.schedule(int, PAST).future.exception(60))


def test_a_process_pool():
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with executor, TaskScheduler(executor=executor) as scheduler:
        assert scheduler.schedule(os.getppid, PAST).future.result(60) == os.getpid()
        assert "local object" in str(scheduler.schedule(lambda: 1, PAST).future.exception(60))  # It cannot be pickled.


@pytest.mark.filterwarnings("error")
def test_coroutines_run_on_the_callers_loop_and_clean_up_before_the_block_ends():
    loops, cleaned = [], []

    @scheduled(fixed_rate=0.01)
    async def forever():
        loops.append(asyncio.get_running_loop())
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)
            cleaned.append(True)

    async def main():
        async with enable_scheduling(forever) as registrar:
            tasks = [*registrar.tasks, registrar.add_fixed_delay(lambda: forever(), 1)]
            plain = registrar.add_trigger(thread_name, PAST)
            assert await asyncio.wrap_future(plain.future) == "scheduling-1"
            await until(lambda: len(loops) == 2)
        assert loops == [asyncio.get_running_loop()] * 2 and cleaned == [True] * 2
        assert [task.last_outcome.status for task in tasks] == ["cancelled"] * 2
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


def test_replace_cancels_a_coroutine_and_then_starts_the_next():
    events = []

    async def slow():
        events.append("start")
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)
            events.append("end")

    async def main():
        async with TaskScheduler() as scheduler:
            scheduler.schedule_at_fixed_rate(slow, 0.005, overlap="replace")
            await until(lambda: len(events) >= 6)

    asyncio.run(main())
    assert events[:6] == ["start", "end"] * 3


def test_a_coroutine_that_raises_or_exits_goes_on(caplog):
    async def quits():
        raise SystemExit(3)

    async def main():
        async with enable_scheduling() as registrar:
            task = registrar.add_fixed_delay(quits, 0.001)
            await until(lambda: task.runs >= 2)

    asyncio.run(main())
    assert "quits raised SystemExit(3)" in caplog.text


def test_a_blocking_shutdown_on_the_loop_does_not_wait_for_itself():
    async def main():
        started = asyncio.Event()

        async def forever():
            started.set()
            await asyncio.Event().wait()

        with TaskScheduler(shutdown_timeout=3600) as scheduler:
            task = scheduler.schedule_at_fixed_rate(forever, 1)
            await started.wait()
        await until(lambda: task.runs)

    asyncio.run(main())


def test_with_no_loop_a_coroutine_gets_its_own_and_is_cancelled_at_shutdown():
    started = threading.Event()

    async def forever():
        started.set()
        await asyncio.Event().wait()

    with TaskScheduler() as scheduler:
        assert scheduler.schedule(lambda: asyncio.sleep(0, 7), PAST).future.result(60) == 7
        task = scheduler.schedule(forever, PAST)
        assert started.wait(60)
    assert task.last_outcome.status == "cancelled" and task.future.cancelled()


def test_a_forgotten_scheduler_with_a_stuck_job_does_not_hang_the_exit(project):
    script = """
import threading
from backbeat.local import TaskScheduler
started = threading.Event()
TaskScheduler().schedule_at_fixed_rate(lambda: (started.set(), threading.Event().wait()), 60)
started.wait()
"""
    done = project.python("-c", script)
    assert (done.returncode, done.stderr) == (0, "")


def test_importing_is_inert(project):
    script = """
import os, sys, threading
descriptors = os.listdir("/dev/fd")
import backbeat.local
assert os.listdir("/dev/fd") == descriptors and threading.active_count() == 1
print([name for name in sys.modules if name.startswith(("kombu", "asyncio", "backbeat.app", "backbeat.worker"))])
"""
    done = project.python("-c", script)
    assert done.stdout == "[]\n", done.stderr
    assert list(project.path.iterdir()) == []


def test_the_script_example(project):
    done = project.python(EXAMPLES / "local_script.py", env={"PRICES_REFRESH": "10ms"})
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("refreshed") >= 3 and done.stdout.count("retrying") == 3


@pytest.mark.filterwarnings("ignore:.*httpx")
def test_the_starlette_example(project, monkeypatch):
    from starlette.testclient import TestClient

    monkeypatch.setenv("RATES_REFRESH", "10ms")
    project.write("web.py", (EXAMPLES / "local_starlette.py").read_text())
    with TestClient(project.load("web").application) as client:
        wait_until(lambda: client.get("/").json()["refreshes"] >= 3)
