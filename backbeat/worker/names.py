"""A worker's node name, and file names that are made from it."""

import re
import socket


def node_name(given: str | None) -> str:
    """`name@host`, where %h is this host's full name, %n its first part, and %d its domain."""
    host = socket.gethostname()
    name, at, place = _expand(given or "", host).rpartition("@")
    return f"{name if at and name else 'celery'}@{place or host}"


def file_name(pattern: str | None, node: str) -> str | None:
    """Here %n is the node's name before the @, and %p all of it."""
    name, _, host = node.partition("@")
    return pattern and _expand(pattern, host, n=name, p=node, i="0", I="")


def _expand(pattern: str, host: str, **more: str) -> str:
    short, _, domain = host.partition(".")
    values = {"h": host, "n": short, "d": domain, "%": "%", **more}
    return re.sub("%(.)", lambda found: values.get(found[1], found[0]), pattern)
