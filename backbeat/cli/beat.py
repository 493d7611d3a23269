"""`backbeat beat`."""

from typing import TYPE_CHECKING, Any

import click

from backbeat.cli import watching
from backbeat.cli.context import UserOptionsCommand, give_trailing, pass_app
from backbeat.cli.params import DURATION

if TYPE_CHECKING:
    from backbeat.app.app import App


@click.command(cls=UserOptionsCommand, user_options="beat")
@click.option("-s", "--schedule", metavar="FILE", help="Keep the state in this file, not in the shared store.")
@click.option("-S", "--scheduler", metavar="CLASS", help="The scheduler, by dotted name or entry point.")
@click.option("--max-interval", type=DURATION, help="The longest sleep between ticks.")
@click.option("--pidfile", metavar="FILE", help="Hold the process id in this file.")
@click.option("-f", "--logfile", metavar="FILE", help="Log to this file, not to standard error.")
@click.option("-l", "--loglevel", metavar="LEVEL", default="warning", show_default=True, help="What to log.")
@watching.options
@click.argument("settings", nargs=-1, metavar="[-- SETTING=VALUE...]")
@pass_app
def beat(app: "App", settings: tuple[str, ...], **options: Any) -> None:
    """Run the scheduler, without a worker."""
    give_trailing(app, settings)
    watching.apply(app, "beat_http", options)
    program = app.Beat(quiet=not watching.wants_banner(app), **options)
    with watching.beat(program):
        program.run()
