"""Result backends: where a task's state and return value wait for its caller."""

import warnings
from collections.abc import Callable
from typing import Any

from backbeat import urls
from backbeat.backends.base import Backend, NoBackend
from backbeat.conf import Settings
from backbeat.exceptions import BackbeatWarning, ImproperlyConfigured
from backbeat.imports import resolve

_BACKENDS = {
    "sqlite": "backbeat.backends.sqlite:SqliteBackend",
    "redis": "backbeat.backends.redis:RedisBackend",
    "postgres": "backbeat.backends.postgres:PostgresBackend",
}
_NOT_CELERYS_TABLES = (
    "Backbeat keeps SQL results in tables of its own, which Celery does not read. "
    "Drop db+ from result_backend to accept that, or use Redis to share results with Celery."
)


def open_backend(url: str | None, conf: Settings, broker: Callable[[], Any]) -> Backend:
    """The backend that `url` names. It connects when it is first used. Only `rpc://` asks for the broker."""
    if url is None or urls.scheme(url) == "disabled":
        return NoBackend("disabled://", conf)
    if urls.scheme(url) == "rpc":
        from backbeat.backends.rpc import RpcBackend

        return RpcBackend(url, conf, broker())
    if (name := _BACKENDS.get(urls.family(url) or "")) is None:
        raise ImproperlyConfigured(
            f"The result backend {urls.mask(url)} is not supported. Use redis://, postgresql://, sqlite:/// or rpc://."
        )
    if url.startswith("db+"):
        warnings.warn(_NOT_CELERYS_TABLES, BackbeatWarning, stacklevel=2)
    backend: Backend = resolve(name, "the result backend")(url.removeprefix("db+"), conf)
    return backend
