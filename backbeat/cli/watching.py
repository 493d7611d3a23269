"""The options by which `worker` and `beat` are watched from outside. What is not asked for is not imported."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import click

from backbeat import logs, systemd
from backbeat.cli.context import give, invocation
from backbeat.cli.params import Parsed
from backbeat.conf.addresses import address

if TYPE_CHECKING:
    from backbeat.app.app import App
    from backbeat.beat.program import Beat

ADDRESS = Parsed("[host:]port", address)


def options(command: Callable[..., Any]) -> Callable[..., Any]:
    formats = click.Choice(["text", logs.JSON], case_sensitive=False)
    command = click.option("--log-format", type=formats, help="Log lines of text (default), or of JSON.")(command)
    return click.option("--http", type=ADDRESS, help="Serve /healthz, /readyz and /metrics here.")(command)


def apply(app: "App", http_setting: str, given: dict[str, Any]) -> None:
    """Take these options out of `given`, and make them settings."""
    log_format = given.pop("log_format")
    if log_format == "text" and not _logs_json(app):
        log_format = None  # The app's own format of text stays.
    give(app, worker_log_format=log_format, **{http_setting: given.pop("http")})


def wants_banner(app: "App") -> bool:
    """A collector of JSON lines usually reads standard output too."""
    return not invocation().quiet and not _logs_json(app)


def steps(app: "App") -> tuple[Any, ...]:
    if not app.conf.worker_http and not systemd.is_listening():
        return ()
    from backbeat.web.steps import Http, Systemd

    return tuple(step for step, wanted in ((Http, app.conf.worker_http), (Systemd, systemd.is_listening())) if wanted)


def beat(program: "Beat") -> AbstractContextManager[None]:
    if not program.app.conf.beat_http and not systemd.is_listening():
        return nullcontext()
    from backbeat.web.lone_beat import reporting

    return reporting(program.app)


def _logs_json(app: "App") -> bool:
    return app.conf.worker_log_format.lower() == logs.JSON
