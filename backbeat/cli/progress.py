"""Showing that a long command is getting on."""

import sys
import time
from collections.abc import Collection, Iterator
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
