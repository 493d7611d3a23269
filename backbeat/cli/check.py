"""`backbeat check`."""

import json
import sys
import warnings
from typing import TYPE_CHECKING, Any

import click

from backbeat.cli.context import invocation
from backbeat.cli.output import json_option, print_json, print_table, printable
from backbeat.conf.secrets import masked
from backbeat.exceptions import BackbeatWarning, ImproperlyConfigured
from backbeat.wording import counted

if TYPE_CHECKING:
    from backbeat.app.app import App

_MOST_LISTED = 50
_WIDEST_VALUE = 70


@click.command()
@click.option("--offline", is_flag=True, help="Do not try to reach the broker, the result backend or the store.")
@json_option
def check(offline: bool, as_json: bool) -> None:
    """Find mistakes in settings, jobs and steps, running nothing.

    Exits with 2 if the configuration is wrong, and with 1 if only a server cannot be reached.
    """
    from backbeat.cli import findings

    report: dict[str, Any] = {"file": None, "settings": [], "tasks": 0, "jobs": 0}
    with warnings.catch_warnings(record=True, action="always", category=BackbeatWarning) as caught:
        try:
            app = invocation().app
            app.import_modules()
        except ImproperlyConfigured as error:
            problems = [findings.Finding("settings", str(error))]
        else:
            report |= _describe(app)
            problems = [*findings.in_settings(app), *findings.in_jobs(app), *findings.in_steps(app)]
            known = tuple(each.message for each in problems)
            in_servers = () if offline else findings.in_servers(app)
            problems += [each for each in in_servers if not each.message.endswith(known)]
    report["warnings"] = list(dict.fromkeys(str(each.message) for each in caught))
    report |= {"problems": [each._asdict() for each in problems], "ok": not problems}
    print_json(report) if as_json else _print(report, offline)
    sys.exit(2 if any(each.area != "servers" for each in problems) else 1 if problems else 0)


def _describe(app: "App") -> dict[str, Any]:
    conf = app.conf
    settings = [
        # A job's arguments may hold anything, so only the names are shown.
        {
            "name": name,
            "value": sorted(map(str, value)) if name == "beat_schedule" else masked(name, value),
            "source": source,
        }
        for name, (value, source) in sorted(conf.given().items())
    ]
    return {
        "file": conf.file,
        "settings": settings,
        "tasks": len(app.tasks.own_names()),
        "jobs": len(app.job_names()),
    }


def _print(report: dict[str, Any], offline: bool) -> None:
    if report["settings"]:
        rows = ((each["name"], _in_brief(each["value"]), each["source"]) for each in report["settings"])
        print_table(("setting", "value", "from"), rows)
        click.echo()
    for warning in report["warnings"]:
        click.echo(f"{click.style('Warning:', fg='yellow')} {printable(warning)}")
    problems = report["problems"]
    for problem in problems[:_MOST_LISTED]:
        click.echo(f"{click.style('Error:', fg='red')} {printable(problem['message'])}")
    if problems:
        more = "; --json lists them all" if len(problems) > _MOST_LISTED else ""
        click.echo(f"Found {counted(len(problems), 'problem')}{more}.")
    else:
        checked = f"{counted(report['tasks'], 'task')} and {counted(report['jobs'], 'job')}"
        click.secho(f"No problems in {checked}{'; servers were not tried' if offline else ''}.", fg="green")


def _in_brief(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _WIDEST_VALUE else text[: _WIDEST_VALUE - 1] + "…"
