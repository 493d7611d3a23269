"""What happened to each numbered task, in a file that every process maps into memory.

A mark costs a fraction of a microsecond and outlasts SIGKILL. Times are `time.monotonic()`, which all
the processes of one machine share.
"""

import mmap
import time

BYTES_PER_TASK = 8 + 8 + 1 + 1


class Ledger:
    """For task `n`: `released[n]` (it may be sent), `sent[n]`, `runs[n]`, and `finished[n]`, its first end."""

    def __init__(self, path):
        with open(path, "r+b") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0))
        self.size = size = len(memory) // BYTES_PER_TASK
        self.sent = memory[: 8 * size].cast("d")
        self.finished = memory[8 * size : 16 * size].cast("d")
        self.runs = memory[16 * size : 17 * size]
        self.released = memory[17 * size :]

    @classmethod
    def create(cls, path, size):
        with open(path, "wb") as file:
            file.write(bytes(size * BYTES_PER_TASK))
        return cls(path)

    def mark(self, number):
        runs = self.runs[number]
        if not runs:
            self.finished[number] = time.monotonic()
        if runs < 255:
            self.runs[number] = runs + 1

    def release(self, numbers):
        self.released[numbers.start : numbers.stop] = b"\1" * len(numbers)

    def done(self, numbers=None):
        """How many of these tasks, or of all, have run."""
        runs = bytes(self.runs if numbers is None else self.runs[numbers.start : numbers.stop])
        return len(runs) - runs.count(0)

    def repeated(self):
        return self.done() - bytes(self.runs).count(1)
