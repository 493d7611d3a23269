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
    **dict.fromkeys(("redis", "rediss", "sentinel", "redis+socket", "socket"), "backbeat.backends.redis:RedisBackend"),
    **dict.fromkeys(("postgresql", "postgres", "postgresql+psycopg"), "backbeat.backends.postgres:PostgresBackend"),
    "rpc": "backbeat.backends.rpc:RpcBackend",
}
_NOT_CELERYS_TABLES = (
    "Backbeat keeps SQL results in tables of its own, which Celery does not read. "
    "Drop db+ from result_backend to accept that, or use Redis to share results with Celery."
)


def open_backend(url: str | None, conf: Settings, broker: Callable[[], Any] | None = None) -> Backend:
    """The backend that `url` names. It connects when it is first used. Only `rpc://` asks for the broker."""
    if url is None or urls.scheme(url) == "disabled":
        return NoBackend("disabled://", conf)
    if url.startswith("db+") and urls.scheme(url[3:].replace("+psycopg2:", ":", 1)) in _BACKENDS:
        warnings.warn(_NOT_CELERYS_TABLES, BackbeatWarning, stacklevel=2)
        url = url[3:].replace("+psycopg2:", ":", 1)
    if urls.scheme(url) not in _BACKENDS:
        raise ImproperlyConfigured(
            f"The result backend {urls.mask(url)} is not supported. Use one of: "
            + ", ".join(f"{scheme}://" for scheme in _BACKENDS)
        )
    needs = (broker(),) if broker and urls.scheme(url) == "rpc" else ()
    backend: Backend = resolve(_BACKENDS[urls.scheme(url)], "the result backend")(url, conf, *needs)
    return backend
