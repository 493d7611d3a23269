"""Letting gevent or eventlet patch the standard library before anything else imports it."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from backbeat.imports import require_extra


def library_named_in(arguments: Sequence[str]) -> str | None:
    """The green library that a `worker` command line asks for, as far as can be told without parsing it."""
    pool = os.environ.get("BACKBEAT_WORKER_POOL", "")
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument in ("-P", "--pool"):
            pool = following
        elif argument.startswith(("-P", "--pool=")):
            pool = argument.removeprefix("-P").removeprefix("--pool=")
    return pool.lower() if "worker" in arguments and pool.lower() in ("gevent", "eventlet") else None


def patch(library: str) -> None:
    if library == "gevent":
        require_extra("gevent.monkey", "gevent", "The gevent pool").patch_all()
    else:
        with warnings.catch_warnings(action="ignore"):  # Its notice of retirement is in the manual.
            require_extra("eventlet", "eventlet", "The eventlet pool").monkey_patch()


def require(library: str) -> None:
    """Say how to install a library that is missing, without importing one that is there."""
    from importlib.util import find_spec

    if find_spec(library) is None:
        require_extra(library, library, f"The {library} pool")


def restart_patched(library: str, folder: str) -> NoReturn:
    """Start this program again from `folder`, for a pool that became known only once the app was imported."""
    require(library)
    sys.stdout.flush()
    sys.stderr.flush()
    os.chdir(folder)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, "_BACKBEAT_PATCH": library})
