"""`backbeat status`, `inspect` and `control`."""

import inspect as introspection
import json
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from backbeat.cli.context import UserOptionsCommand, pass_app
from backbeat.cli.output import print_json, print_rows, printable
from backbeat.cli.params import DURATION
from backbeat.wording import counted, did_you_mean

if TYPE_CHECKING:
    from backbeat.app.app import App
    from backbeat.worker.control.panel import Command


def _asking(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("-j", "--json", "as_json", is_flag=True, help="Print JSON."),
        click.option("-d", "--destination", multiple=True, metavar="NODE,NODE", help="Ask only these workers."),
        click.option("-t", "--timeout", type=DURATION, help="How long to wait for replies. By default, a second."),
    ):
        command = option(command)
    return command


@click.command(cls=UserOptionsCommand)
@_asking
@pass_app
def status(app: "App", timeout: float | None, destination: Sequence[str], as_json: bool) -> None:
    """List the workers that answer."""
    answers = _send(app, "ping", {}, timeout or 1, destination)
    if as_json:
        return print_json(answers)
    for node in sorted(answers):
        click.echo(f"->  {printable(node)}: OK")
    return click.echo(f"\n{counted(len(answers), 'node')} online.")


def _commands_of(kind: str, summary: str) -> click.Command:
    @click.command(kind, cls=UserOptionsCommand, help=f"{summary} --list shows the commands, your own among them.")
    @click.argument("name", metavar="COMMAND", required=False)
    @click.argument("words", metavar="[ARGUMENT]...", nargs=-1)
    @click.option("--list", "only_list", is_flag=True, help="List the commands.")
    @_asking
    @pass_app
    def command(
        app: "App",
        name: str | None,
        words: Sequence[str],
        only_list: bool,
        timeout: float | None,
        destination: Sequence[str],
        as_json: bool,
    ) -> None:
        from backbeat.worker.control.panel import COMMANDS

        offered = {each: facts for each, facts in sorted(COMMANDS.items()) if facts.kind == kind and facts.visible}
        if only_list:
            rows = [(each, facts.signature or "", facts.help) for each, facts in offered.items()]
            print_rows(("command", "arguments", "purpose"), rows, as_json)
            return
        if name is None or name not in COMMANDS:
            problem = f"Backbeat has no command {name!r}.{did_you_mean(name, offered)}" if name else "Name a command."
            raise click.UsageError(f"{problem} There are: {', '.join(offered)}.")
        if (facts := COMMANDS[name]).kind != kind:
            raise click.UsageError(f"Write it as: backbeat {facts.kind} {name}")
        answers = _send(app, name, _arguments(name, facts, words), timeout or facts.default_timeout, destination)
        print_json(answers) if as_json else _print_answers(answers)
        sys.exit(int(any(map(_is_error, answers.values()))))

    return command


inspect = _commands_of("inspect", "Ask the workers about themselves.")
control = _commands_of("control", "Tell the workers to do something.")


def _arguments(name: str, command: "Command", words: Sequence[str]) -> dict[str, Any]:
    try:
        arguments = {key: read(word) for (key, read), word in zip(command.args, words, strict=False)}
        if rest := list(words[len(command.args) :]):
            if not command.variadic:
                raise ValueError(f"{rest[0]!r} is one argument too many")
            arguments[command.variadic] = rest
        introspection.signature(command.function).bind(None, **arguments)
    except (TypeError, ValueError) as error:
        raise click.UsageError(f"{error}. Write: {command.kind} {name} {command.signature or ''}".rstrip()) from None
    return arguments


def _send(
    app: "App", name: str, arguments: dict[str, Any], timeout: float, destination: Sequence[str]
) -> dict[str, Any]:
    from backbeat.control.client import by_node

    nodes = ",".join(destination)
    options: dict[str, Any] = {"destination": nodes, "reply": True, "timeout": timeout}
    if name in ("revoke", "terminate"):
        try:
            replies = getattr(app.control, name)(**arguments, **options)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        if not replies and not nodes:
            click.echo("No worker replied. The revocation is recorded for those that start later.", err=True)
            return {}
    else:
        replies = app.control.broadcast(name, arguments, **options)
    if not replies:
        raise click.ClickException(f"No worker replied within {timeout:g}s on {app.broker}. Is one running there?")
    return by_node(replies)


def _is_error(answer: Any) -> bool:
    return isinstance(answer, dict) and answer.keys() == {"error"}


def _print_answers(answers: dict[str, Any]) -> None:
    for node, answer in sorted(answers.items()):
        click.echo(f"->  {printable(node)}: {'ERROR' if _is_error(answer) else 'OK'}")
        if isinstance(answer, dict) and answer.keys() in ({"ok"}, {"error"}):
            lines = list(answer.values())
        elif isinstance(answer, list):
            lines = [f"* {each if isinstance(each, str) else json.dumps(each, default=str)}" for each in answer]
        else:
            lines = json.dumps(answer, indent=2, default=str).splitlines() if answer is not None else ["done"]
        for line in lines or ["- empty -"]:
            click.echo(f"    {printable(line)}")
