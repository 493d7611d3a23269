"""kombu connections that use Backbeat's transports, with time-outs and verified TLS by default."""

import ssl
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import kombu
from kombu.transport import TRANSPORT_ALIASES

from backbeat import urls
from backbeat.conf import Settings
from backbeat.exceptions import ImproperlyConfigured
from backbeat.imports import require_extra, resolve
from backbeat.wording import did_you_mean

_TRANSPORTS = {
    **dict.fromkeys(("redis", "rediss"), "backbeat.brokers.redis.transport:Transport"),
    "filesystem": "backbeat.brokers.filesystem:Transport",
    "sentinel": "backbeat.brokers.redis.transport:SentinelTransport",
    **dict.fromkeys(("amqp", "amqps", "pyamqp", "librabbitmq"), "backbeat.brokers.amqp.transport:Transport"),
}
TRANSPORT_ALIASES.setdefault("sqlite", "backbeat.brokers.sqlite.transport:Transport")


class Connection(kombu.Connection):
    """Leaves kombu's own aliases alone, so that Celery in the same process keeps its transports."""

    def get_transport_cls(self) -> Any:
        ours = _TRANSPORTS.get(self.transport_cls)
        return resolve(ours, "the transport") if ours else super().get_transport_cls()


def make_connection(url: str, conf: Settings, **overrides: Any) -> Connection:
    """An unopened connection. Whatever is wrong with the URL or the options is refused here."""
    scheme = urls.scheme(url)
    first = urls.alternatives(url)[0]
    options = {**conf.broker_transport_options, **(overrides.pop("transport_options", None) or {})}
    arguments: dict[str, Any] = {
        "transport": conf.broker_transport,
        "ssl": conf.broker_use_ssl,
        "login_method": conf.broker_login_method,
        "failover_strategy": conf.broker_failover_strategy,
        "connect_timeout": conf.broker_connection_timeout,
    }
    if scheme.partition("+")[0] not in TRANSPORT_ALIASES and not conf.broker_transport:
        raise ImproperlyConfigured(
            f"The broker URL {urls.mask(url)} has an unknown scheme.{did_you_mean(scheme, TRANSPORT_ALIASES)} "
            "Use redis://, amqp://, sqlite:/// or another of kombu's."
        )
    if urls.family(url) == "redis":
        options = _for_redis(first, conf, arguments) | options
    elif urls.family(url) == "amqp":
        options = {"confirm_publish": True, "timeout": conf.broker_timeout} | options
        if scheme == "amqps" or conf.broker_use_ssl:
            arguments["ssl"] = _amqp_tls(first, conf.broker_use_ssl)
            url = ";".join(each.partition("?")[0] for each in urls.alternatives(url))
    elif scheme == "sqlite":
        options = {"timeout": conf.broker_timeout, "synchronous": conf.embedded_synchronous} | options
    elif scheme.startswith("mongodb"):
        require_extra("pymongo", "mongodb", "MongoDB")
        names = ("socketTimeoutMS", "connectTimeoutMS", "serverSelectionTimeoutMS")
        options = dict.fromkeys(names, int(1000 * conf.broker_timeout)) | options
    try:
        connection = Connection(url, transport_options=options, **arguments | overrides)
        # kombu would fill in the same default later, with a warning.
        connection.hostname = connection.hostname or connection.transport.default_connection_params.get("hostname")
        connection.transport  # noqa: B018
    except ImproperlyConfigured:
        raise
    except ImportError as error:
        raise ImproperlyConfigured(f'{error}. Install it with: pip install "kombu[{scheme}]"') from None
    except (ValueError, KeyError, TypeError) as error:
        raise ImproperlyConfigured(
            f"The broker URL {urls.mask(url)} cannot be used ({type(error).__name__})."
        ) from None
    return connection


def _for_redis(url: str, conf: Settings, arguments: dict[str, Any]) -> dict[str, Any]:
    require_extra("redis", "redis", "Redis")
    from backbeat.storage.redis import database_number, tls_options

    database_number(url)
    if urls.scheme(url) == "rediss" or conf.broker_use_ssl:
        arguments["ssl"] = tls_options(url, conf.broker_use_ssl if isinstance(conf.broker_use_ssl, dict) else {})
    options = {"socket_timeout": conf.broker_timeout, "socket_connect_timeout": conf.broker_connection_timeout}
    if urls.scheme(url) == "sentinel" and "master_name" not in conf.broker_transport_options:
        raise ImproperlyConfigured("A sentinel:// broker needs 'master_name' in broker_transport_options.")
    return options | {"sentinel_kwargs": dict(options), "socket_keepalive": True}


def _amqp_tls(url: str, given: bool | dict[str, Any]) -> dict[str, Any]:
    parts = urlsplit(url)
    options = {key.removeprefix("ssl_"): value for key, value in parse_qsl(parts.query) if key.startswith("ssl_")}
    merged: dict[str, Any] = {"cert_reqs": ssl.CERT_REQUIRED, **options, **(given if isinstance(given, dict) else {})}
    if isinstance(name := merged["cert_reqs"], str):
        name = "CERT_" + name.upper().removeprefix("CERT_")
        if name not in ssl.VerifyMode.__members__:
            raise ImproperlyConfigured(f"cert_reqs is {merged['cert_reqs']!r}: use required, optional or none.")
        merged["cert_reqs"] = ssl.VerifyMode[name]
    if merged["cert_reqs"] != ssl.CERT_NONE:
        # For None, kombu fills in each fail-over host's name; but it has turned "localhost" into an address by then.
        merged.setdefault("server_hostname", "localhost" if parts.hostname == "localhost" else None)
    return merged
