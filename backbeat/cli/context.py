"""What every command shares: the app that the global options name."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import click

from backbeat import signals
from backbeat.conf import files
from backbeat.conf.settings import Layer

if TYPE_CHECKING:
    from backbeat.app.app import App


_ABSENT_OPTIONS = {
    "--statedb": "revocations survive a restart without it",
    **dict.fromkeys(
        ("-D", "--detach", "--uid", "--gid", "--umask", "--executable"), "leave that to a supervisor, such as systemd"
    ),
}


@dataclass
class Invocation:
    """The global options. The app is imported only when a command asks for it."""

    given_app: "App | None" = None
    app_name: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    quiet: bool = False
    #: The working folder before `--workdir` changed it.
    first_folder: str = field(default_factory=os.getcwd)

    @property
    def has_app(self) -> bool:
        return bool(self.given_app or self.app_name)

    def use_config(self, name: str) -> None:
        """In the environment, it also reaches child processes, and settings that are read as the app is imported."""
        os.environ[files.VARIABLE] = name if files.module_in(name) else os.path.abspath(os.path.expanduser(name))
        if self.given_app:
            self.given_app.conf.reload()

    @functools.cached_property
    def app(self) -> "App":
        from backbeat.app.app import App
        from backbeat.app.finding import find_app

        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        app = self.given_app or (find_app(self.app_name) if self.app_name else App("default", home="."))
        give(app, **self.settings)
        app.set_current()
        if not self.has_app and not app.conf.broker_url and not app.conf.result_backend:
            raise click.UsageError("Name your app, as in: backbeat -A shop COMMAND")
        return app


def invocation() -> Invocation:
    return click.get_current_context().ensure_object(Invocation)


def pass_app(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command the app, with its tasks imported, as its first argument."""

    @functools.wraps(command)
    def with_app(*args: Any, **kwargs: Any) -> Any:
        app = invocation().app
        app.import_modules()
        return command(app, *args, **kwargs)

    return with_app


def give(app: "App", **settings: Any) -> None:
    """Apply settings from the command line. A flag that was not given is None."""
    for name, value in settings.items():
        if value is not None:
            app.conf.give(Layer.COMMAND_LINE, name, value, "the command line")


def give_trailing(app: "App", arguments: Sequence[str]) -> None:
    """Apply the settings that follow `--`, written as beat.sync_every=1 or beat_sync_every=1."""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if not equals:
            raise click.UsageError(f"Unexpected argument {argument!r}. A setting is written as name=value, after --.")
        give(app, **{name.strip().removeprefix("celery.").lstrip(".").replace(".", "_").replace("-", "_"): value})


class UserOptionsCommand(click.Command):
    """A command that also takes `app.user_options["preload"]`, and those under the key `user_options`."""

    def __init__(self, *args: Any, user_options: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._keys = ("preload", user_options or "preload")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if error.option_name not in _ABSENT_OPTIONS:
                raise
            ctx.fail(f"Backbeat has no {error.option_name}: {_ABSENT_OPTIONS[error.option_name]}.")

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *_user_options(ctx, *self._keys)]

    def invoke(self, ctx: click.Context) -> Any:
        if preload := _user_options(ctx, "preload"):
            app = invocation().app
            values = {each.name: ctx.params[each.name] for each in preload if each.name}
            signals.user_preload_options.send(app, app=app, options=values)
            if self._keys[1] == "preload":  # Only the worker and beat have a use for them as keywords.
                ctx.params = {name: value for name, value in ctx.params.items() if name not in values}
        return super().invoke(ctx)


def _user_options(ctx: click.Context, *keys: str) -> list[click.Parameter]:
    given = ctx.ensure_object(Invocation)
    found = {each for key in keys for each in given.app.user_options.get(key, ())} if given.has_app else set()
    for each in found:
        if not isinstance(each, click.Parameter):
            raise click.UsageError(f"app.user_options holds {each!r}. Add a click.Option instead.")
    return sorted(found, key=lambda each: each.name or "")
