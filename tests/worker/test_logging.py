"""Where a worker's log goes, and how it looks."""

import os
import pty
import subprocess
import sys

from tests.support import wait_until


def test_log_file_pid_file_and_text_that_stays_text(project, shop):
    tasks = shop(extra="import shop\n@shop.app.task\ndef say(text):\n    print(text)")
    flags = [
        "-n",
        "w1@host",
        "-f",
        "%n.log",
        "--pidfile",
        "%n.pid",
        "--without-gossip",
        "--without-mingle",
        "-O",
        "fair",
    ]
    worker = project.worker(*flags, wait=False)
    wait_until(lambda: any(line.endswith("ready.") for line in project.lines("w1.log")))
    assert project.lines("w1.pid") == [str(worker.pid)]
    second = project.run("-A", "shop", "worker", *flags)
    assert second.returncode == 2 and f"names process {worker.pid}" in second.stderr
    said = tasks.app.send_task("extra.say", ["hello\x1b[2J\n[forged] line"])
    said.get(30)
    assert worker.stop() == 0 and not (project.path / "w1.pid").exists()
    printed = [line.partition(f" extra.say[{said.id}]: ")[2] for line in project.lines("w1.log")]
    assert printed[1:3] == ["hello\\x1b[2J", "[forged] line"]


def test_the_log_is_coloured_on_a_terminal(project, shop):
    shop()
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "backbeat", "-A", "shop", "worker", "-P", "solo", "-c", "2"]
    with subprocess.Popen(
        command, cwd=project.path, stdout=terminal, stderr=terminal, env={**os.environ, "NO_COLOR": ""}
    ) as worker:
        os.close(terminal)
        shown = b""
        try:
            while b"ready." not in shown:
                shown += os.read(screen, 4096)
        finally:
            worker.terminate()
    os.close(screen)
    assert b"\x1b[33m" in shown and b"has a concurrency of 1" in shown


def test_the_task_loggers_handler_can_be_given_a_format(project, shop):
    extra = """
import logging, shop
from backbeat import signals
from backbeat.utils.log import get_task_logger

@signals.after_setup_task_logger.connect
def reformat(logger, **_):
    for handler in logger.handlers:
        handler.setFormatter(logging.Formatter("MINE %(message)s"))

@shop.app.task
def say():
    get_task_logger(__name__).warning("hello")
"""
    tasks = shop(extra=extra)
    worker = project.worker()
    tasks.app.send_task("extra.say").get(30)
    assert [line for line in worker.log.splitlines() if "hello" in line] == ["MINE hello"]
