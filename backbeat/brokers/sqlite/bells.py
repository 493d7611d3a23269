"""Waking idle workers without polling: each listens on a named pipe in a folder beside the file.

A bell is only a hint. Where pipes cannot be made or reached, polling finds the work a little later.
"""

import errno
import os
import posix
from contextlib import suppress

from backbeat import native
from backbeat.protocol.messages import new_id


class Listener:
    def __init__(self, database_path: str, topic: str) -> None:
        self.fd: int | None = None
        folder, name = _folder(database_path), f"{topic}-{new_id()}"
        self._path = os.path.join(folder, name)
        with suppress(OSError):
            mode = os.stat(database_path).st_mode & 0o666
            os.makedirs(folder, mode | (mode & 0o444) >> 2, exist_ok=True)
            # A pipe with no reader counts as stale, so it gets its name only once it is open.
            os.mkfifo(unnamed := os.path.join(folder, "." + name), mode)
            self.fd = posix.open(unnamed, os.O_RDWR | os.O_NONBLOCK)
            os.rename(unnamed, self._path)

    def silence(self) -> None:
        if self.fd is not None:
            native.drain(self.fd)

    def close(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            posix.close(fd)
            with suppress(OSError):
                os.unlink(self._path)
                os.rmdir(os.path.dirname(self._path))


def ring(database_path: str, topic: str = "") -> None:
    """Wake the listeners on `topic`, or all of them."""
    folder = _folder(database_path)
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in names:
        if name.startswith(topic) and not name.startswith("."):
            _ring_one(f"{folder}/{name}")


def _ring_one(path: str) -> None:
    try:
        fd = posix.open(path, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ENXIO:  # Its listener was killed.
            with suppress(OSError):
                os.unlink(path)
        return
    with suppress(OSError):
        posix.write(fd, b"!")
    posix.close(fd)


def _folder(database_path: str) -> str:
    return database_path + "-wake"
