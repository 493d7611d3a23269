"""Running an `async def` task to its end from code that is not async."""

import asyncio
import contextvars
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from backbeat.native import green_library

_loop: asyncio.AbstractEventLoop | None = None


def run_to_end(coroutine: Coroutine[Any, Any, Any]) -> Any:
    if green_library():
        future = asyncio.run_coroutine_threadsafe(coroutine, _shared_loop())
        try:
            return future.result()
        finally:
            future.cancel()
    if asyncio._get_running_loop() is None:
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as thread:  # An eager call from async code: this thread's loop is taken.
        return thread.submit(contextvars.copy_context().run, asyncio.run, coroutine).result()


def _shared_loop() -> asyncio.AbstractEventLoop:
    """asyncio allows one running loop on a thread, and all greenlets are on the same thread."""
    global _loop
    if _loop is None:
        _loop = asyncio.new_event_loop()
        threading.Thread(target=_loop.run_forever, name="backbeat-asyncio", daemon=True).start()
    return _loop
