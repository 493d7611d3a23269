"""Showing that a long command is getting on."""

import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

import click

T = TypeVar("T")

_QUIET_AT_FIRST = 1.0


def with_progress(items: Collection[T], label: str) -> Iterator[T]:
    """The items; once they have taken a second, with a bar on a terminal's standard error, or else one line."""
    began, rest = time.monotonic(), iter(items)
    for done, item in enumerate(rest, 1):
        yield item
        if time.monotonic() - began > _QUIET_AT_FIRST and done < len(items):
            steps = max(1, len(items) // 200)
            with click.progressbar(length=len(items), label=label, file=sys.stderr, update_min_steps=steps) as bar:
                bar.update(done)
                for later in rest:
                    yield later
                    bar.update(1)


@contextmanager
def counting_seconds(label: str) -> Iterator[None]:
    """For work that has no items to count: after a second, a running clock on a terminal, or else one line."""
    done, on_terminal = threading.Event(), sys.stderr.isatty()

    def show() -> None:
        seconds = 0
        while not done.wait(_QUIET_AT_FIRST) and (on_terminal or not seconds):
            seconds += 1
            click.echo(f"\r{label}... {seconds}s" if on_terminal else f"{label}...\n", nl=False, err=True)
        if seconds and on_terminal:
            click.echo(err=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
