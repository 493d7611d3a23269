"""Child processes that never outlive their parent, and their titles in `ps`."""

import fcntl
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from backbeat import forks, logs, native

# For each child, a pipe's writing end that only this process holds: the kernel closes it at our death.
_tethers: dict[Any, Any] = {}


def start_process(
    target: Callable[..., object],
    args: Sequence[Any] = (),
    *,
    name: str,
    method: str | None = None,
    lead_group: bool = False,
) -> Any:
    """Start a `billiard.Process` that is killed when this process ends, however it ends.

    With `lead_group`, so are the processes that it starts in turn. It ignores Ctrl-C, which
    is its parent's to act on. It is not daemonic, so it may use multiprocessing.
    """
    import billiard

    # A forked copy of a green process would go on running every greenlet.
    method = "spawn" if native.green_library() else method or ("spawn" if sys.platform == "darwin" else "fork")
    for ended in [each for each in _tethers if each.exitcode is not None]:
        _tethers.pop(ended).close()
    reader, writer = billiard.Pipe(duplex=False)
    log_setup = None if method == "fork" else logs.applied
    process = billiard.get_context(method).Process(
        target=_run_child, args=(reader, lead_group, target, args, log_setup), name=name
    )
    _tethers[process] = writer
    # Until the child has its own handlers, a signal must not run ours in it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        with forks.quiet_moment() if method == "fork" else nullcontext():
            process.start()
    except BaseException:
        _tethers.pop(process).close()
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        reader.close()
    return process


_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP)


def _run_child(
    tether: Any, lead_group: bool, target: Callable[..., object], args: Sequence[Any], log_setup: logs.LogSetup | None
) -> None:
    if lead_group:
        os.setpgid(0, 0)
    _die_with_parent(tether.fileno(), -os.getpid() if lead_group else os.getpid())
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, a handler is not passed on to programs that it runs.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    if log_setup:
        log_setup.apply()
    target(*args)


def _die_with_parent(tether: int, victim: int) -> None:
    def die_at_end_of_file() -> None:
        with suppress(BlockingIOError):
            os.read(tether, 1)
            os.kill(victim, signal.SIGKILL)

    if sys.platform == "linux":
        # The kernel sends the signal itself, so this works even while a task holds the GIL.
        fcntl.fcntl(tether, fcntl.F_SETOWN, victim)
        fcntl.fcntl(tether, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(tether, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        die_at_end_of_file()
    else:
        os.set_blocking(tether, True)
        native.start_thread(die_at_end_of_file)


def _drop_tethers() -> None:
    while _tethers:
        _tethers.popitem()[1].close()


os.register_at_fork(after_in_child=_drop_tethers)


def set_title(text: str) -> None:
    """Name this process in `ps`."""
    os.environ.setdefault("SPT_NOENV", "1")  # Leaves /proc/PID/environ readable.
    from setproctitle import setproctitle

    setproctitle(text)
