"""Telling systemd that a service is ready, and that it still makes progress."""

import logging
import os
import socket
from collections.abc import Callable
from typing import Any

from backbeat import forks, native

logger = logging.getLogger("backbeat.systemd")

_LOOK_WHILE_STARTING = 0.05
_LOOK_EVERY = 2.0


def is_listening() -> bool:
    return bool(os.environ.get("NOTIFY_SOCKET"))


class Notifier:
    """`verdict` says whether the process is ready, why not, and whether it is live.

    The watchdog is fed only while it is live, so systemd restarts a process that is stuck.
    """

    def __init__(self, verdict: Callable[[], tuple[bool, str, bool]]) -> None:
        self._verdict = verdict
        path = os.environ["NOTIFY_SOCKET"]
        self._path = "\0" + path[1:] if path.startswith("@") else path
        micros, mine = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
        self._watchdog = int(micros) / 1e6 if micros.isdecimal() and os.environ.get("WATCHDOG_PID", mine) == mine else 0
        self._running: Any = native.original("_thread", "allocate_lock")()
        self._complained = False

    def start(self) -> None:
        self._running.acquire()
        native.start_thread(self._run)

    def stopping(self) -> None:
        """The watchdog is still fed, for as long as running tasks take."""
        self._send("STOPPING=1")

    def stop(self) -> None:
        if self._running.locked():
            self._running.release()

    def _run(self) -> None:
        announced, status = False, None
        pause = min(self._watchdog / 3 or _LOOK_EVERY, _LOOK_EVERY)
        while not self._running.acquire(timeout=pause if announced else _LOOK_WHILE_STARTING):
            with forks.held_off():
                ready, reason, live = self._verdict()
            if reason != status:
                status = reason
                self._send(f"STATUS={' '.join(reason.split())[:500] or 'Ready'}")
            if ready and not announced:
                announced = self._send("READY=1")
            if live and self._watchdog:
                self._send("WATCHDOG=1")

    def _send(self, notice: str) -> bool:
        try:
            with native.original("socket", "socket")(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(1)
                sender.sendto(notice.encode(errors="replace"), self._path)
        except OSError as error:
            if not self._complained:
                logger.warning("Cannot notify systemd at NOTIFY_SOCKET: %s.", error)
            self._complained = True
            return False
        return True
