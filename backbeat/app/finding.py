"""Finding an app by name, where its files live, and the modules that hold its tasks."""

import os
import re
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from backbeat.conf.settings import Layer
from backbeat.exceptions import ImproperlyConfigured

if TYPE_CHECKING:
    from backbeat.app.app import App

_USUAL_ATTRIBUTES = ("app", "backbeat", "celery", "celery_app")
_USUAL_SUBMODULES = ("backbeat", "celery")


def creating_module(app: "App") -> dict[str, Any]:
    """The globals of the code that is calling `App(...)`, past any subclass's `__init__`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is app:
        frame = frame.f_back
    return frame.f_globals if frame else {}


def embedded_path(name: str | None, module: dict[str, Any], home: str | None) -> str:
    source = module.get("__file__")
    has_file = isinstance(source, str) and not source.startswith("<")
    folder = home or (os.path.dirname(str(source)) if has_file else ".")
    name = name or (os.path.splitext(os.path.basename(str(source)))[0] if has_file else "main")
    return os.path.abspath(os.path.join(folder, re.sub(r"[^\w.-]", "_", name) + ".backbeat.db"))


def find_app(name: str) -> "App":
    """The app that `-A` names: "module", "module:attribute", "module.attribute", or the module's file."""
    from backbeat.app.app import App

    module_name, _, attribute = name.partition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").strip("/").replace("/", ".")
    if not attribute and "." in module_name and not _exists(module_name):
        module_name, _, attribute = module_name.rpartition(".")
    if not _exists(module_name):
        raise ImproperlyConfigured(
            f"Cannot find the app {name!r}: there is no module named {module_name!r}. "
            "Run this from the folder that holds it, or give --workdir."
        )
    module = import_user_module(module_name)
    if attribute:
        found = getattr(module, attribute, None)
        if not isinstance(found, App):
            raise ImproperlyConfigured(f"{module_name} has no backbeat.App named {attribute!r}.")
        return found
    for candidate in (module_name, *(f"{module_name}.{each}" for each in _USUAL_SUBMODULES)):
        if _exists(candidate):
            names = vars(import_user_module(candidate))
            for found in (*map(names.get, _USUAL_ATTRIBUTES), *names.values()):
                if type(found) is not type and issubclass(type(found), App):
                    return found  # type: ignore[return-value]
    raise ImproperlyConfigured(
        f'{module_name} holds no backbeat.App. Add app = App("{module_name}"), or name it: -A module:name.'
    )


def import_user_module(name: str) -> ModuleType:
    """Import a module. If that fails, say in one line what was raised, and where in the user's code."""
    try:
        return import_module(name)
    except Exception as error:
        kind = "" if isinstance(error, ImproperlyConfigured) else f"{type(error).__name__}: "
        raise ImproperlyConfigured(f"Cannot import {name}{_place_of(error)}: {kind}{error}") from error


def _place_of(error: Exception) -> str:
    import traceback

    libraries = (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(os.__file__), "<")
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(libraries)]
    own = [each for each in frames if "site-packages" not in each.filename] or frames
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""


def _exists(name: str) -> bool:
    parent = name.rpartition(".")[0]
    if not all(name.split(".")) or (
        parent and not (_exists(parent) and hasattr(import_user_module(parent), "__path__"))
    ):
        return False
    return name in sys.modules or find_spec(name) is not None


def discover(packages: Iterable[str], related_name: str | None) -> None:
    """Import `package.related_name` for each package that has it."""
    for package in packages:
        import_user_module(package)
        if related_name and _exists(f"{package}.{related_name}"):
            import_user_module(f"{package}.{related_name}")


def address_of(app: "App") -> str:
    """A name by which another process can import this very app."""
    for module_name, module in [(app.module.get("__name__", ""), None), *list(sys.modules.items())]:
        for attribute, value in list((app.module if module is None else getattr(module, "__dict__", {})).items()):
            if value is app:
                return f"{module_name}:{attribute}"
    raise ImproperlyConfigured("A spawned process must import the app, so it must be a global of some module.")


def restore(address: str, changes: dict[Layer, dict[str, Any]]) -> "App":
    app = find_app(address)
    for layer, values in changes.items():
        for name, (value, origin) in values.items():
            app.conf.give(layer, name, value, origin)
    app.import_modules()
    return app
