"""Calling something that may never return."""

import signal
import threading
import time
from collections.abc import Callable

from backbeat.native import green_library


class _OutOfPatience(BaseException):
    pass


def call_within(seconds: float | None, call: Callable[[], object]) -> bool:
    """Run `call`, which must not raise, and give up on it after `seconds`. True if it finished.

    The main thread makes the call itself, because what a step opened may belong to that thread.
    """
    if seconds is None or seconds == float("inf"):
        call()
        return True
    if threading.current_thread() is threading.main_thread() and not green_library():
        return _until_alarm(seconds, call)
    thread = threading.Thread(target=call, name="backbeat-stop", daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()


def _until_alarm(seconds: float, call: Callable[[], object]) -> bool:
    def interrupt(*_: object) -> None:
        raise _OutOfPatience

    began = time.monotonic()
    earlier_handler = signal.signal(signal.SIGALRM, interrupt)
    earlier_alarm, earlier_period = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        call()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except _OutOfPatience:
        return False
    finally:
        signal.signal(signal.SIGALRM, earlier_handler)
        remaining = earlier_alarm and max(earlier_alarm - (time.monotonic() - began), 0.001)
        signal.setitimer(signal.ITIMER_REAL, remaining, earlier_period)
    return True
