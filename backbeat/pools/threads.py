"""The threads pool."""

import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from backbeat.pools.base import BasePool
from backbeat.protocol.deliveries import Delivery


class ThreadPool(BasePool):
    """Threads take deliveries from the line themselves, so a run of short tasks never waits for the loop."""

    longest_nap: float | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._threads = 0
        self._counting = threading.Lock()

    def feed(self) -> None:
        for _ in range(min(len(self.waiting), self.concurrency) - self._wake_ups.qsize()):
            self._wake_ups.put(None)
        with self._counting:
            while self._threads < self.concurrency:
                self._threads += 1
                self.add_thread()

    def add_thread(self) -> None:
        threading.Thread(target=self.work, name=f"backbeat-task-{self._threads}", daemon=True).start()

    def work(self) -> None:
        while not self._is_spare():
            try:
                delivery = self.waiting.popleft()
            except IndexError:
                with suppress(Empty):
                    self._wake_ups.get(timeout=self.longest_nap)
            else:
                self.run_one(delivery)
        self._wake_ups.put(None)  # The one that woke this thread may have been meant for work.

    def run_one(self, delivery: Delivery) -> None:
        self.execute(delivery)

    def _is_spare(self) -> bool:
        if self._threads > self.concurrency:
            with self._counting:
                if self._threads > self.concurrency:
                    self._threads -= 1
                    return True
        return False

    def dismiss_threads(self) -> None:
        self.concurrency = 0
        self._wake_ups.put(None)

    def stop(self) -> None:
        self.dismiss_threads()
        super().stop()
