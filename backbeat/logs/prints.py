"""Logging what a task prints."""

import logging
from contextvars import ContextVar
from io import TextIOBase
from typing import TextIO

from backbeat.context import current_request

_writing_log: ContextVar[bool] = ContextVar("backbeat.writing_log", default=False)


class PrintsToLog(TextIOBase):
    """Stands in for a standard stream. What a task prints is logged; all else passes through."""

    def __init__(self, stream: TextIO, level: int) -> None:
        self._stream = stream
        self._level = level
        self._unfinished: ContextVar[str] = ContextVar("backbeat.unfinished_line", default="")

    def write(self, text: str) -> int:
        if current_request.get() is None or _writing_log.get():
            return self._stream.write(text)
        lines, _, rest = (self._unfinished.get() + text).rpartition("\n")
        self._unfinished.set(rest)
        self._log(lines)
        return len(text)

    def flush(self) -> None:
        if rest := self._unfinished.get():
            self._unfinished.set("")
            self._log(rest)
        self._stream.flush()

    def _log(self, text: str) -> None:
        if text.strip():
            token = _writing_log.set(True)
            try:
                logging.getLogger("backbeat.redirected").log(self._level, "%s", text)
            finally:
                _writing_log.reset(token)

    def fileno(self) -> int:
        return self._stream.fileno()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding
