"""Lending connections to one thread or greenlet at a time."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_lenders: "weakref.WeakSet[Lender[Any]]" = weakref.WeakSet()
# Closing a connection in a forked child would end it for the parent too, so these are kept for ever.
_inherited: list[Any] = []


class Lender(Generic[T]):
    """Opens connections on demand, at most `limit` at once, and discards one on which anything went wrong."""

    def __init__(self, connect: Callable[[], T], close: Callable[[T], object], limit: int | None = None) -> None:
        self._connect = connect
        self._close = close
        self._limit = limit
        self._reset()
        _lenders.add(self)

    def _reset(self) -> None:
        self._idle: list[T] = []
        self._opened = 0
        self._waiting = 0
        self._returned = threading.Condition()

    def use(self, work: Callable[[T], R]) -> R:
        connection = self.borrow()
        try:
            answer = work(connection)
        except BaseException:
            self.discard(connection)
            raise
        self.give_back(connection)
        return answer

    def borrow(self) -> T:
        while True:
            try:
                return self._idle.pop()
            except IndexError:
                pass
            with self._returned:
                if not self._limit or self._opened < self._limit:
                    self._opened += 1
                    break
                self._waiting += 1
                try:
                    if not self._idle:
                        self._returned.wait(1)
                finally:
                    self._waiting -= 1
        try:
            return self._connect()
        except BaseException:
            self._count_out()
            raise

    def give_back(self, connection: T) -> None:
        self._idle.append(connection)
        if self._waiting:
            with self._returned:
                self._returned.notify()

    def discard(self, connection: T) -> None:
        self._count_out()
        with suppress(Exception):
            self._close(connection)

    def close(self) -> None:
        """Close the idle connections. Later use opens new ones."""
        for connection in self.take_idle():
            with suppress(Exception):
                self._close(connection)

    def take_idle(self) -> list[T]:
        """Hand over the idle connections for good."""
        taken = []
        with suppress(IndexError):
            while True:
                taken.append(self._idle.pop())
                self._count_out()
        return taken

    def _count_out(self) -> None:
        with self._returned:
            self._opened -= 1
            self._returned.notify()


def _forget_after_fork() -> None:
    for lender in _lenders:
        _inherited.append(lender._idle)
        lender._reset()


os.register_at_fork(after_in_child=_forget_after_fork)
