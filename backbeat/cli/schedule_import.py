"""`backbeat schedule import`: last runs from Celery's `celerybeat-schedule`."""

from typing import TYPE_CHECKING

import click

from backbeat.beat.shelves import read_last_runs
from backbeat.cli.context import give, pass_app
from backbeat.cli.output import json_option, print_json, print_table

if TYPE_CHECKING:
    from backbeat.app.app import App


@click.command("import")
@click.argument("shelve", metavar="FILE")
@click.option("-s", "--schedule", "filename", metavar="FILE", help="Import into the file that a beat has as -s.")
@json_option
@pass_app
def import_shelve(app: "App", shelve: str, filename: str | None, as_json: bool) -> None:
    """Carry last runs over from Celery's schedule file, which is left untouched."""
    group = click.get_current_context().parent
    give(app, beat_schedule_filename=filename or (group.params.get("filename") if group else None))
    last_runs = read_last_runs(shelve, app.timezone)
    known = {job.name for job in app.schedule.list()}
    rows = []
    for name, (when, runs) in sorted(last_runs.items()):
        if name not in known:
            outcome = "skipped: this app has no such job"
        else:
            outcome = "imported" if app.schedule.set_last_run(name, when, runs) else "kept: it has run since"
        rows.append((name, when, runs, outcome))
    headers = ("job", "last", "runs", "outcome")
    print_json([dict(zip(headers, row, strict=True)) for row in rows]) if as_json else print_table(headers, rows)
