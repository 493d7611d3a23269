"""Reading servers' URLs, and showing them without their secrets."""

import re
from urllib.parse import urlsplit

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*)://")
# Greedy up to the last "@", because people paste passwords that hold "@", "/" or "#" unescaped.
_PASSWORD = re.compile(r"(://[^:/]*:).*@", re.DOTALL)
_SECRET_NAME = r"(?i)([?& ][a-z_]*(?:password|secret|token)[a-z_]*=)"
_SECRET_IN_URL, _SECRET_IN_SENTENCE = re.compile(_SECRET_NAME + "[^&]*"), re.compile(_SECRET_NAME + "[^& ]*")
# Ends in what is no port, so it may be a password's beginning, cut off at a ";" that seemed to begin the next URL.
_UNFINISHED = re.compile(r"[^@]*://[^:/\[]*:(?![0-9]*(?:/|$))[^@]*")
_NEXT_URL = re.compile(r"\s*;\s*(?=[A-Za-z][A-Za-z0-9+]*://)")
_FAMILIES = {
    **dict.fromkeys(("redis", "rediss", "sentinel", "redis+socket", "socket"), "redis"),
    **dict.fromkeys(("amqp", "amqps", "pyamqp", "librabbitmq"), "amqp"),
    "sqlite": "sqlite",
}


def alternatives(url: str) -> list[str]:
    """The members of a fail-over list, "amqp://a;amqp://b"."""
    return _NEXT_URL.split(url)


def mask(url: str) -> str:
    """`url` with every password replaced by stars. Safe on text that is not a valid URL."""
    if "://" not in url and "@" in url:
        return "**@" + url.rpartition("@")[2]
    members: list[str] = []
    for each in alternatives(url):
        if members and _UNFINISHED.fullmatch(members[-1]):
            members[-1] += f";{each}"
        else:
            members.append(each)
    return _SECRET_IN_URL.sub(r"\1**", ";".join(_PASSWORD.sub(r"\1**@", each) for each in members))


def mask_within(sentence: str) -> str:
    """The same for each URL in a sentence. The rest, where "@" may be part of a node's name, is left as it is."""
    return _SECRET_IN_SENTENCE.sub(r"\1**", re.sub(r"\S+", _mask_if_url, sentence))


def _mask_if_url(word: re.Match[str]) -> str:
    return mask(word[0]) if "://" in word[0] else word[0]


def family(url: str) -> str | None:
    """The kind of server: "redis", "amqp", "postgres" or "sqlite"; None for any other."""
    name = scheme(url).removeprefix("db+")
    return "postgres" if name.partition("+")[0] in ("postgresql", "postgres") else _FAMILIES.get(name)


def scheme(url: str) -> str:
    found = _SCHEME.match(url)
    return found[1].lower() if found else ""


def check(url: str) -> str:
    """Return `url` tidied, or raise a ValueError that does not quote its password."""
    members = alternatives(url.strip())
    for member in members:
        if not scheme(member):
            raise ValueError(f"{mask(member)!r} is not a URL: it should begin like redis://, amqp:// or sqlite:///")
        try:
            if "sqlite" not in scheme(member) and "," not in member:  # A comma lists several hosts.
                urlsplit(member).port  # noqa: B018
        except ValueError:
            raise ValueError(
                f"{mask(url)!r} has a bad host or port; in a password, write / # ? ; as %2F %23 %3F %3B"
            ) from None
    return ";".join(scheme(member) + member[member.index("://") :] for member in members)
