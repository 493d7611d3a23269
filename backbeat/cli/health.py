"""`backbeat health`. Probes run it every few seconds, so it imports neither the app nor a broker's client."""

import json
import os
import socket
import sys
from typing import Any, cast

import click

from backbeat.cli.output import json_option, print_json, printable
from backbeat.cli.params import Parsed
from backbeat.conf import Settings, files, kinds
from backbeat.conf.addresses import Address, address
from backbeat.conf.settings import DECLARED

_SETTINGS = ("worker_http", "beat_http")
_LARGEST_REPORT = 1 << 20


@click.command()
@click.option("--http", type=Parsed("[host:]port", address), help="As it was given to the worker or to beat.")
@click.option("--ready/--live", help="Ask /readyz, or /healthz (default).")
@click.option("--timeout", type=Parsed("duration", kinds.period), default="3s", show_default=True)
@json_option
def health(http: Address | None, ready: bool, timeout: float, as_json: bool) -> None:
    """Exit with 0 if a running worker or beat is healthy."""
    if (http := http or _configured_address()) is None:
        raise click.UsageError(
            "Say where to ask: start the worker with --http PORT and give the same here, "
            "or set BACKBEAT_WORKER_HTTP=PORT for both."
        )
    try:
        report = _ask(http.from_here, "/readyz" if ready else "/healthz", timeout)
        faults = [
            f"{label}: {step['reason'] or step['state']}"
            for label, step in report["steps"].items()
            if not step["ready"]
        ]
        passed = report["status"] == "ok"
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = (error.strerror or str(error)) if isinstance(error, OSError) else "what answered is not Backbeat"
        passed, faults = False, [f"No report from {http.from_here}: {cause}."]
        report = {"status": "failing", "live": False, "ready": False, "steps": {}, "error": faults[0]}
    if as_json:
        print_json(report)
    else:
        verdict = ("" if passed else "not ") + ("ready" if ready else "healthy")
        click.echo("\n  ".join([verdict, *map(printable, faults)]))
    sys.exit(0 if passed else 1)


def _configured_address() -> Address | None:
    """Only these two settings are read: a mistake in another says nothing about the process that is running."""
    for name in _SETTINGS:
        if value := os.environ.get(variable := f"BACKBEAT_{name.upper()}", "").strip():
            return cast(Address, DECLARED[name].check(value, variable))
    if files.module_in(os.environ.get(files.VARIABLE, "")):
        return (conf := Settings()).worker_http or conf.beat_http
    path = files.find(None)
    values = files.read(path, DECLARED) if path else {}
    return next((DECLARED[name].check(values[name], str(path)) for name in _SETTINGS if name in values), None)


def _ask(where: Address, path: str, timeout: float) -> Any:
    with socket.create_connection(where, timeout) as connection:
        connection.sendall(f"GET {path} HTTP/1.0\r\nHost: {where}\r\n\r\n".encode())
        with connection.makefile("rb") as stream:
            return json.loads(stream.read(_LARGEST_REPORT).partition(b"\r\n\r\n")[2])
