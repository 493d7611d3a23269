"""Settings as they may be shown."""

import re
from collections.abc import Mapping
from typing import Any

from backbeat import urls
from backbeat.conf.addresses import Address

_SECRET_NAME = re.compile(r"pass|pwd|secret|token|credential|auth|(?<!routing_)key(?!prefix|file)", re.IGNORECASE)
_DEEPEST = 8


def masked(name: str, value: Any, depth: int = 0) -> Any:
    """Plain data, with stars for a URL's password and for any value whose name suggests a secret."""
    if value is None or isinstance(value, bool):
        return value
    is_anothers = not depth and name.isupper()  # As from a Flask app's config, where anything may be a secret.
    if is_anothers or _SECRET_NAME.search(name) or depth > _DEEPEST:
        return "**"
    if isinstance(value, Mapping):
        return {str(key): masked(str(key), each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset) and not isinstance(value, Address):
        return [masked("", each, depth + 1) for each in value]
    if isinstance(value, int | float):
        return value
    return urls.mask(text) if "://" in (text := str(value)) else text
