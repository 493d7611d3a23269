"""Beat's store in Redis: each operation is one call of the script beside this file."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import orjson

from backbeat.beat.stores.base import Due, Row, Store, Write
from backbeat.storage.redis import Client, Script

_FORMAT = 1
_SCRIPT = Script.beside(__file__, "redis.lua")


class RedisStore(Store):
    def __init__(self, app: str, url: str, timeout: float, options: Mapping[str, Any] | None = None) -> None:
        self._client = Client(url, timeout, options)
        self._prefix = f"{(options or {}).get('global_keyprefix', '')}backbeat:beat:{quote(app, safe='')}:"
        self._ready = False

    def apply(self, changes: Sequence[Sequence[Write]], revision: str, not_before: int) -> list[bool]:
        return list(map(bool, self._run("apply", orjson.dumps(changes), revision, not_before)))

    def due(self, limit: int) -> Due:
        now, rows, following = self._run("due", limit)
        return Due(now, _decoded(rows), following)

    def get(self, keys: Sequence[tuple[str, str]]) -> tuple[int, list[Row]]:
        now, rows = self._run("get", orjson.dumps(keys))
        return now, _decoded(rows)

    def keys(self, kind: str) -> list[str]:
        return [key.decode() for key in self._prepared().call("HKEYS", f"{self._prefix}rows:{kind}")]

    def history(self, job: str | None, offset: int, limit: int, newest_first: bool = True) -> list[Row]:
        index = "history" if job is None else f"history:{job}"
        command = "ZREVRANGE" if newest_first else "ZRANGE"
        return _decoded(self._run("history", index, command, offset, offset + limit - 1)) if limit else []

    def history_size(self) -> int:
        return int(self._prepared().call("ZCARD", f"{self._prefix}history"))

    def close(self) -> None:
        self._client.close()

    def _run(self, *arguments: bytes | str | int) -> Any:
        return self._prepared().run(_SCRIPT, (self._prefix,), arguments)

    def _prepared(self) -> Client:
        if not self._ready:
            self._client.use(lambda link: link.check_format(f"{self._prefix}format", "beat", _FORMAT))
            self._ready = True
        return self._client


def _decoded(rows: list[list[bytes]]) -> list[Row]:
    return [(kind.decode(), key.decode(), value[:16].decode(), value[16:]) for kind, key, value in rows]
