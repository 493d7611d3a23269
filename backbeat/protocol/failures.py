"""Exceptions as data, and back again without importing or calling what the data names."""

import sys
from functools import lru_cache
from typing import Any

from kombu.exceptions import EncodeError

from backbeat import exceptions
from backbeat.protocol import bodies

_WIRE_MODULE = "celery.exceptions"


def to_data(error: BaseException) -> dict[str, Any]:
    kind = type(error)
    module = _WIRE_MODULE if kind.__module__ == exceptions.__name__ else kind.__module__
    return {
        "exc_type": kind.__qualname__,
        "exc_message": [_storable(each) for each in error.args],
        "exc_module": module,
    }


def from_data(data: Any) -> BaseException:
    """The exception itself if its class is loaded already; otherwise a stand-in of the same name."""
    if isinstance(data, BaseException):
        return data
    if not isinstance(data, dict) or not isinstance(data.get("exc_type"), str):
        return Exception(data)
    name, module, given = data["exc_type"], str(data.get("exc_module") or "builtins"), data.get("exc_message", ())
    args = tuple(given) if isinstance(given, list | tuple) else (given,)
    kind = _loaded_class(module, name) or _stand_in(module, name)
    try:
        error = kind(*args)
    except Exception:  # Its constructor does not take its own `args`.
        try:
            error = kind.__new__(kind)
        except Exception:
            error = _stand_in(module, name)()
    error.args = args
    return error


def _loaded_class(module: str, name: str) -> type[Exception] | None:
    if module == _WIRE_MODULE and name in exceptions.__all__:
        found: Any = getattr(exceptions, name)
    else:
        found = sys.modules.get(module)
        for part in name.split("."):
            # `vars`, because attribute access can run a module's or a class's code.
            found = vars(found).get(part) if issubclass(type(found), type | type(sys)) else None
    return found if issubclass(type(found), type) and issubclass(found, Exception) else None


@lru_cache(maxsize=256)
def _stand_in(module: str, name: str) -> type[Exception]:
    short = name.rpartition(".")[2]
    return type(short if short.isidentifier() else "Exception", (Exception,), {"__module__": module})


def _storable(value: Any) -> Any:
    try:
        bodies.encode(value, "json")
    except EncodeError:
        return brief(value)
    return value


def brief(value: Any, longest: int = 1024) -> str:
    """A `repr` of bounded length that never raises."""
    try:
        text = repr(value)
    except Exception:
        text = f"<a {type(value).__name__} whose repr fails>"
    return text if len(text) <= longest else text[: longest - 3] + "..."
