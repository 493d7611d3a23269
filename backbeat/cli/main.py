"""The global options, the table of commands, and how errors end the program."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import click

from backbeat import __version__
from backbeat.cli.context import Invocation
from backbeat.exceptions import BackbeatError, BackbeatWarning, ImproperlyConfigured
from backbeat.imports import resolve
from backbeat.wording import did_you_mean

if TYPE_CHECKING:
    from backbeat.app.app import App

#: Each command, and the module of `backbeat.cli` that defines it. Only the one that runs is imported.
_COMMANDS = {
    "worker": "worker",
    "beat": "beat",
    "call": "tasks",
    "result": "tasks",
    "purge": "tasks",
    "dead": "dead",
    "schedule": "schedule",
    "cron": "cron",
    "status": "control",
    "inspect": "control",
    "control": "control",
    "events": "events",
    "graph": "graph",
    "check": "check",
    "health": "health",
    "dashboard": "dashboard",
    "completion": "completion",
}
#: Global options that take a value, and that people also write after the command.
_MOVABLE = ("-A", "--app", "--broker", "--result-backend", "--workdir", "--config")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            return resolve(f"backbeat.cli.{_COMMANDS[cmd_name]}:{cmd_name}", "the command")  # type: ignore[no-any-return]
        if not ctx.resilient_parsing:
            ctx.fail(f"No such command {cmd_name!r}.{did_you_mean(cmd_name, _COMMANDS)}")
        return None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option("-A", "--app", envvar="BACKBEAT_APP", metavar="APP", help="The app: module, or module:attribute.")
@click.option("-b", "--broker", metavar="URL", help="The broker, in place of the app's.")
@click.option("--result-backend", metavar="URL", help="The result backend, in place of the app's.")
@click.option("--config", type=click.Path(), metavar="FILE", help="Read settings and jobs from this TOML file.")
@click.option("--workdir", type=click.Path(exists=True, file_okay=False), help="Change to this folder first.")
@click.option("-C", "--no-color", is_flag=True, help="Use no colours.")
@click.option("-q", "--quiet", is_flag=True, help="Print no banner.")
@click.version_option(__version__, message="%(version)s")
@click.pass_context
def backbeat(
    ctx: click.Context,
    app: str | None,
    broker: str | None,
    result_backend: str | None,
    config: str | None,
    workdir: str | None,
    no_color: bool,
    quiet: bool,
) -> None:
    """A task worker with its scheduler built in."""
    given = ctx.ensure_object(Invocation)
    given.app_name, given.quiet = app, quiet
    given.settings = {"broker_url": broker, "result_backend": result_backend}
    if no_color:
        ctx.color = given.settings["worker_log_color"] = False
    if workdir:
        os.chdir(workdir)
    if config:
        given.use_config(config)


def run(arguments: Sequence[str], app: "App | None" = None) -> NoReturn:
    """Exit with 0 when done, 1 when the work failed, and 2 for wrong usage or configuration."""
    _show_own_warnings_plainly()
    try:
        backbeat.main(_globals_first(arguments), "backbeat", obj=Invocation(app))
    except Exception as error:
        from kombu.exceptions import KombuError, OperationalError

        if not isinstance(error, BackbeatError | KombuError | OperationalError):
            raise
        click.echo(" ".join(["Error:", str(error), *getattr(error, "__notes__", ())]), err=True)
        sys.exit(2 if isinstance(error, ImproperlyConfigured) else 1)


def _globals_first(arguments: Sequence[str]) -> list[str]:
    moved, others, rest = [], [], iter(arguments)
    for argument in rest:
        if argument == "--":
            others += [argument, *rest]
        elif argument in _MOVABLE:
            moved += [argument, next(rest, "")]
        else:
            (moved if argument.partition("=")[0] in _MOVABLE else others).append(argument)
    return moved + others


def _show_own_warnings_plainly() -> None:
    usual = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> str:
        return (
            f"Warning: {message}\n"
            if issubclass(category, BackbeatWarning)
            else usual(message, category, *args, **kwargs)
        )

    warnings.formatwarning = format_warning
