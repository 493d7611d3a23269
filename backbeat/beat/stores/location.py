"""Which store an app's settings name, and who else can see it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from backbeat import urls
from backbeat.beat.stores import files
from backbeat.beat.stores.base import Store
from backbeat.clock import SYSTEM_CLOCK, Clock
from backbeat.exceptions import ImproperlyConfigured
from backbeat.storage import sqlite

if TYPE_CHECKING:
    from backbeat.app.app import App

#: shared: every node sees the store. elected: each machine has a file, and RabbitMQ picks the one beat that sends.
#: machine: each machine has a file, and nothing picks. alone: the file was named with -s.
Mode = Literal["shared", "elected", "machine", "alone"]


@dataclass(frozen=True)
class Location:
    url: str
    mode: Mode = "shared"
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Whether the file holds nothing but beat's state, so that it may be set aside when it is damaged.
    own_file: bool = False
    #: Whether every worker that can take a run is sure to reach the store, and so to report on it.
    hears_workers: bool = True

    @property
    def path(self) -> str | None:
        return _path_of(self.url)

    def __str__(self) -> str:
        return self.path or urls.mask(self.url)

    def open(self, app: "App", name: str | None = None, clock: Clock = SYSTEM_CLOCK) -> Store:
        """The store of `app`, or of another app's `name`. Nothing is touched until it is used."""
        name, timeout = name or namespace_of(app), app.conf.broker_timeout
        if path := self.path:
            from backbeat.beat.stores.sqlite import SqliteStore

            return SqliteStore(name, sqlite.Database.at(path, timeout, app.conf.embedded_synchronous), clock)
        if urls.family(self.url) == "redis":
            from backbeat.beat.stores.redis import RedisStore

            return RedisStore(name, self.url, timeout, self.options)
        from backbeat.beat.stores.postgres import PostgresStore

        return PostgresStore(name, self.url, timeout)


def namespace_of(app: "App") -> str:
    """What keeps an app's records apart from another's: its name, or for want of one, its module's."""
    return app.main or os.path.basename(app.embedded_path).removesuffix(".backbeat.db")


def locate(app: "App", filename: str | None = None) -> Location:
    """Where a beat keeps its state: in `filename` or the file that the settings name, else with the other beats."""
    filename = filename or app.conf.beat_schedule_filename
    if not filename:
        return locate_shared(app)
    url, shared = sqlite.url_of(os.path.expanduser(filename)), locate_shared(app)
    if _path_of(url) == shared.path:
        return shared
    if is_spare := _is_spare(app, url):
        files.refuse_celerys_file(sqlite.path_of(url))
    return Location(url, "alone", own_file=is_spare, hears_workers=urls.family(app.broker_url) == "sqlite")


def locate_shared(app: "App") -> Location:
    conf, broker = app.conf, app.broker_url
    if (url := conf.beat_store_url) and not _can_be_a_store(url):
        raise ImproperlyConfigured(
            f"beat_store_url is {urls.mask(url)}, but a store is sqlite:///, redis:// or postgresql://."
        )
    backend = conf.result_backend or ""
    if urls.family(broker) in ("sqlite", "redis") and url in (None, broker):
        return Location(broker, options=_options(conf.broker_transport_options, conf.broker_use_ssl))
    if _can_be_a_store(backend) and url in (None, backend):
        return Location(backend, options=_options(conf.result_backend_transport_options, conf.redis_backend_use_ssl))
    if url:
        return Location(url)
    url = sqlite.url_of(app.embedded_path)
    return Location(url, "elected" if urls.family(broker) == "amqp" else "machine", own_file=True, hears_workers=False)


def _can_be_a_store(url: str) -> bool:
    return urls.family(url) in ("sqlite", "redis", "postgres")


def _path_of(url: str) -> str | None:
    return os.path.realpath(sqlite.path_of(url)) if urls.family(url) == "sqlite" else None


def _is_spare(app: "App", url: str) -> bool:
    return _path_of(url) not in (_path_of(app.broker_url), _path_of(app.conf.result_backend or ""))


def _options(transport: Mapping[str, Any], tls: object) -> dict[str, Any]:
    secure = tls if isinstance(tls, dict) else {"ssl_cert_reqs": "required"} if tls else {}
    return {**transport, **secure}
