"""Result backends: where a task's state and return value wait for its caller."""

from backbeat import urls
from backbeat.conf import Settings
from backbeat.exceptions import ImproperlyConfigured
from backbeat.imports import resolve
from backbeat.results.base import Backend, NoBackend

_BACKENDS = {
    "sqlite": "backbeat.results.sqlite:SqliteBackend",
    **dict.fromkeys(("redis", "rediss", "sentinel", "redis+socket", "socket"), "backbeat.results.redis:RedisBackend"),
}


def open_backend(url: str | None, conf: Settings) -> Backend:
    """The backend that `url` names. It connects when it is first used."""
    if url is None or urls.scheme(url) == "disabled":
        return NoBackend("disabled://", conf)
    if urls.scheme(url) not in _BACKENDS:
        raise ImproperlyConfigured(
            f"The result backend {urls.mask(url)} is not supported. Use one of: "
            + ", ".join(f"{scheme}://" for scheme in _BACKENDS)
        )
    backend: Backend = resolve(_BACKENDS[urls.scheme(url)], "the result backend")(url, conf)
    return backend
