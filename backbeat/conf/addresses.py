"""Where to listen, written as [HOST:]PORT."""

import re
from typing import Any, NamedTuple

_WRITTEN = re.compile(r"(?:http://)?(?:(?:\[([0-9a-f:.]+)\]|([\w.-]{0,253})):)?([0-9]{1,5})/?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def from_here(self) -> "Address":
        """How this machine reaches it, even if it stands for every interface."""
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)


def address(value: Any) -> Address:
    """With no host, only this machine can connect. Port 0 is any free one."""
    if isinstance(value, Address):
        return value
    found = _WRITTEN.fullmatch(str(value).strip().lower())
    if not found or int(found[3]) > 65535:
        raise ValueError(f"expected a port or HOST:PORT, such as 9100 or 0.0.0.0:9100, not {value!r:.80}")
    return Address(found[1] or found[2] or "127.0.0.1", int(found[3]))


def is_loopback(host: str) -> bool:
    from ipaddress import ip_address

    try:
        return ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"
