"""The asyncio pool: `async def` tasks share one event loop, and plain ones run on threads."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

from backbeat.awaiting import Interruptible
from backbeat.pools.base import BasePool, report_of_fault
from backbeat.protocol.deliveries import Delivery
from backbeat.protocol.runs import Abandon

_MOST_THREADS = 100_000  # The pool's concurrency is the real limit; threads are made only as needed.


class AsyncioPool(BasePool):
    cannot_interrupt = "a plain (not async) task, or one that never awaits"
    default_concurrency = 100

    def start(self) -> None:
        super().start()
        self._events = asyncio.new_event_loop()
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "backbeat-task")
        self._coroutines: dict[Delivery, Interruptible] = {}
        self._thread = threading.Thread(target=self._run_events, name="backbeat-asyncio", daemon=True)
        self._thread.start()

    def _run_events(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._events) as runner:  # Its exit cancels what tasks left behind.
            runner.get_loop().run_forever()

    def launch(self, delivery: Delivery) -> None:
        if self.runner.is_async(delivery.name):
            self._coroutines[delivery] = Interruptible()
            self._events.call_soon_threadsafe(self._create_task, delivery)
        else:
            self._threads.submit(self.execute, delivery)

    def _create_task(self, delivery: Delivery) -> None:
        self._coroutines[delivery].task = self._events.create_task(self._await(delivery))

    async def _await(self, delivery: Delivery) -> None:
        self.mark_started(delivery, os.getpid())
        try:
            report = await self.runner.arun(self.order_for(delivery), self._coroutines[delivery])
        except Abandon:
            return
        except BaseException as error:
            report = report_of_fault(error)
        finally:
            del self._coroutines[delivery]
        self.finish(delivery, report)

    def throw(self, delivery: Delivery, error: BaseException) -> bool:
        if running := self._coroutines.get(delivery):
            self._events.call_soon_threadsafe(running.throw, error)
        return running is not None

    def stop(self) -> None:
        self._events.call_soon_threadsafe(self._events.stop)
        self._thread.join(2)
        self._threads.shutdown(wait=False)
        super().stop()
