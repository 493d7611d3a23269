"""A thread for writes that may have to wait for a server, so that the loop never does."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

from backbeat import forks
from backbeat.loop import Loop

logger = logging.getLogger("backbeat.worker")

Errand = Callable[[], object]


class Clerk:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._errands: SimpleQueue[tuple[Errand, Errand] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, errand: Errand, then: Errand = lambda: None) -> None:
        """Do `errand` on the clerk's thread, and afterwards, however it went, `then` on the loop's."""
        self._errands.put((errand, then))
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="backbeat-clerk", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._errands.put(None)
        if self._thread:
            self._thread.join(1)

    def _work(self) -> None:
        for errand, then in iter(self._errands.get, None):
            try:
                with forks.held_off():
                    errand()
            except BaseException:  # A hook may even call sys.exit.
                logger.exception("A task's outcome could not be recorded")
            self._loop.call_soon(then)
