"""Real threads and real descriptors, whether or not gevent or eventlet has patched the process."""

import posix
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any


def green_library() -> str | None:
    """The name of the library that has patched this process, if any."""
    if (gevent := sys.modules.get("gevent.monkey")) and gevent.is_module_patched("socket"):
        return "gevent"
    if (eventlet := sys.modules.get("eventlet.patcher")) and eventlet.is_monkey_patched("socket"):
        return "eventlet"
    return None


def original(module: str, name: str) -> Any:
    """An attribute of the standard library as it was before any patch."""
    match green_library():
        case "gevent":
            return sys.modules["gevent.monkey"].get_original(module, name)
        case "eventlet":
            return getattr(sys.modules["eventlet.patcher"].original(module), name)
    return getattr(import_module(module), name)


def start_thread(target: Callable[[], object]) -> None:
    """Run `target` on an operating-system thread that does not delay the interpreter's exit."""
    original("_thread", "start_new_thread")(target, ())


def drain(fd: int) -> int:
    """Empty a non-blocking pipe, and count the bytes that it held."""
    try:
        return len(posix.read(fd, 1 << 16))
    except BlockingIOError:
        return 0


class Bell:
    """Makes a descriptor readable. Ringing takes no lock, so threads and signal handlers may."""

    def __init__(self) -> None:
        self._reader, self._writer = posix.pipe()
        posix.set_blocking(self._reader, False)
        posix.set_blocking(self._writer, False)

    def fileno(self) -> int:
        return self._reader

    def ring(self) -> None:
        with suppress(OSError):  # A full pipe is ringing already; a closed one has no listener.
            posix.write(self._writer, b"!")

    def silence(self) -> None:
        drain(self._reader)

    def close(self) -> None:
        ends, self._reader, self._writer = (self._reader, self._writer), -1, -1
        for fd in ends:
            if fd >= 0:
                posix.close(fd)
