"""What a task does. Every one ends by marking the ledger."""

import os
import time

from benchmarks.apps import WORKLOAD
from benchmarks.ledger import Ledger
from benchmarks.peers import IO_WAIT

STRAGGLER = 100

ledger = Ledger(os.environ["BENCH_LEDGER"])


def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(500))


BODIES = {
    "10ms": lambda number: compute(0.01),
    "mix": lambda number: compute(0.2) if number % 200 == 100 else None,
    "straggler": lambda number: time.sleep(1.5) if number == STRAGGLER else None,
    "gevent": lambda number: time.sleep(IO_WAIT),
    "chaos": lambda number: time.sleep(0.002),
}
body = BODIES.get(WORKLOAD)


def run(number, payload):
    if body:
        body(number)
    ledger.mark(number)
    return number


async def run_async(number, payload):
    if WORKLOAD == "asyncio":
        import asyncio

        await asyncio.sleep(IO_WAIT)
    return run(number, payload)
