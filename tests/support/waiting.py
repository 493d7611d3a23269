"""Waiting for a condition rather than for a fixed time."""

import time


def wait_until(condition, timeout=30, message=None):
    """Call `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            waited_for = message or getattr(condition, "__qualname__", condition)
            raise AssertionError(f"Waited {timeout} s in vain for {waited_for}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value
