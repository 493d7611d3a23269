"""`current_app` and `current_task`: stand-ins that find their object at each use."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from backbeat.context import current_request

if TYPE_CHECKING:
    from backbeat.app.app import App
    from backbeat.app.task import Task

_current: "App | None" = None


def set_current_app(app: "App") -> None:
    global _current
    _current = app


def get_current_app() -> "App":
    """The app of the running task; otherwise the one most recently made or set, or a new one."""
    if (task := get_current_task()) is not None:
        return task.app
    if _current is not None:
        return _current
    from backbeat.app.app import App

    return App("default", home=".")


def get_current_task() -> "Task[..., Any] | None":
    request = current_request.get()
    return request.task_object if request else None


class Proxy:
    """Passes everything on to whatever `find` returns at that moment."""

    __slots__ = ("_get_current_object",)
    _get_current_object: Callable[[], Any]

    def __init__(self, find: Callable[[], Any]) -> None:
        object.__setattr__(self, "_get_current_object", find)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._get_current_object(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._get_current_object(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._get_current_object(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._get_current_object()(*args, **kwargs)

    def __bool__(self) -> bool:
        return self._get_current_object() is not None

    def __eq__(self, other: object) -> bool:
        return bool(self._get_current_object() == other)

    def __hash__(self) -> int:
        return hash(self._get_current_object())

    def __reduce__(self) -> Any:
        return self._get_current_object().__reduce__()

    def __repr__(self) -> str:
        return repr(self._get_current_object())


current_app = cast("App", Proxy(get_current_app))
current_task = cast("Task[..., Any]", Proxy(get_current_task))
