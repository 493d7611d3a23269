"""The one loop that owns a worker's broker connection and its deliveries, in two ways of waiting."""

import os
import selectors
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from backbeat.native import Bell
from backbeat.timers.hub import Hub, Timer

Callback = Callable[..., object]

_loops: "weakref.WeakSet[Loop]" = weakref.WeakSet()


class Loop(ABC):
    """Waits for descriptors and timers, and calls back on one thread.

    `call_soon` is the only door for other threads and for signal handlers.
    """

    #: Fired on the loop's thread.
    timer: Timer

    def __init__(self) -> None:
        self._calls: deque[tuple[Callback, tuple[Any, ...]]] = deque()
        self.bell = Bell()
        #: When the latest turn ended, by the monotonic clock.
        self.turned_at = time.monotonic()
        self.add_reader(self.bell.fileno(), self._answer_door)
        _loops.add(self)

    def call_soon(self, callback: Callback, *args: Any) -> None:
        """Run `callback` on the loop's thread, after those that were given before it."""
        self._calls.append((callback, args))
        self.bell.ring()

    def wake_at(self, when: float) -> Any:
        """End a turn at this reading of the monotonic clock. Returns an entry that can be cancelled."""
        return self.timer.call_at(when, lambda: None)

    def _answer_door(self) -> None:
        self.bell.silence()
        try:
            for _ in range(len(self._calls)):
                callback, args = self._calls.popleft()
                callback(*args)
        finally:
            if self._calls:
                self.bell.ring()

    def turn(self) -> None:
        """Wait until something happens, and handle it. A callback's exception ends the turn and passes on."""
        self._wait_and_call()
        self.turned_at = time.monotonic()

    @abstractmethod
    def _wait_and_call(self) -> None: ...

    @abstractmethod
    def add_reader(self, fd: int, callback: Callback, *args: Any) -> None: ...

    @abstractmethod
    def add_writer(self, fd: int, callback: Callback, *args: Any) -> None:
        """A descriptor is watched for reading or for writing, never both."""

    @abstractmethod
    def remove(self, fd: int) -> None:
        """Stop watching `fd`, if it is watched. Do so before closing it."""

    @abstractmethod
    def descriptors(self) -> list[int]: ...

    def close(self) -> None:
        _loops.discard(self)
        self.remove(self.bell.fileno())
        self.bell.close()


class HubLoop(Loop):
    """Waits in kombu's Hub, which transports and users' steps can join."""

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.timer = hub.timer
        super().__init__()

    def _wait_and_call(self) -> None:
        self.hub.run_once()

    def add_reader(self, fd: int, callback: Callback, *args: Any) -> None:
        self.hub.add_reader(fd, callback, *args)

    def add_writer(self, fd: int, callback: Callback, *args: Any) -> None:
        self.hub.add_writer(fd, callback, *args)

    def remove(self, fd: int) -> None:
        self.hub.remove(fd)

    def descriptors(self) -> list[int]:
        return [*self.hub.readers, *self.hub.writers]


class SelectLoop(Loop):
    """Waits in the standard selector, which yields to other greenlets once it is patched."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.timer = Timer(max_interval=1)
        super().__init__()
        self.timer.adopt(self.bell.ring)

    def _wait_and_call(self) -> None:
        watched = self._selector.get_map()
        # A green selector that is given no time at all may not yield, nor look.
        for key, _ in self._selector.select(max(self.timer.turn(), 1e-6)):
            if watched.get(key.fd) is key:
                callback, args = key.data
                callback(*args)

    def add_reader(self, fd: int, callback: Callback, *args: Any) -> None:
        self.remove(fd)
        self._selector.register(fd, selectors.EVENT_READ, (callback, args))

    def add_writer(self, fd: int, callback: Callback, *args: Any) -> None:
        self.remove(fd)
        self._selector.register(fd, selectors.EVENT_WRITE, (callback, args))

    def remove(self, fd: int) -> None:
        with suppress(KeyError, ValueError):
            self._selector.unregister(fd)

    def descriptors(self) -> list[int]:
        return list(self._selector.get_map())  # type: ignore[arg-type]

    def close(self) -> None:
        super().close()
        self._selector.close()


def _let_go_after_fork() -> None:
    """A child's copy of a socket would keep it open, and in the parent's epoll set, after the parent closed it."""
    watched = [fd for loop in _loops for fd in loop.descriptors()]
    _loops.clear()
    if watched:
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd in watched:
            os.dup2(nothing, fd, inheritable=False)  # Not closed: objects still own these numbers.
        os.close(nothing)


os.register_at_fork(after_in_child=_let_go_after_fork)
