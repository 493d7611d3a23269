"""The log of a worker or a beat: its format, its colours, and the task that each line belongs to."""

import json
import logging
import os
import re
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from io import TextIOBase
from typing import TextIO

from backbeat import signals
from backbeat.context import current_request
from backbeat.exceptions import ImproperlyConfigured

#: Starting, ready and stopping: the few lines that show at every level.
milestones = logging.getLogger("backbeat.milestones")

#: In place of a line's format, asks for one JSON object a line.
JSON = "json"

_TASK_LOGGER = "backbeat.task"
_OUTCOME_LOGGER = "backbeat.run"
_COLOURS = {logging.DEBUG: "2", logging.WARNING: "33", logging.ERROR: "31", logging.CRITICAL: "1;31"}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_writing_log: ContextVar[bool] = ContextVar("backbeat.writing_log", default=False)


def get_task_logger(name: str) -> logging.Logger:
    """A logger for tasks' own lines. Handlers added in `after_setup_task_logger` see them."""
    logger = logging.getLogger(name)
    if logger is not logging.root and name.partition(".")[0] != "backbeat":
        logger.parent = logging.getLogger(_TASK_LOGGER)
    return logger


def _is_not_a_task_loggers(record: logging.LogRecord) -> bool:
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger is not None and logger.name != _TASK_LOGGER:
        logger = logger.parent
    return logger is None or not logger.handlers


def _name_the_task(record: logging.LogRecord) -> bool:
    """An outcome names its task in the message itself, because a user's own handler may show nothing else."""
    if (request := current_request.get()) is not None:
        has_values = isinstance(record.args, tuple) and record.args
        text, values = (record.msg, record.args) if has_values else ("%s", (record.getMessage(),))
        record.msg, record.args = f"Task %s[%s] {text}", (request.shadow or request.task, request.id, *(values or ()))
    return True


logging.getLogger(_OUTCOME_LOGGER).addFilter(_name_the_task)


def to_level(level: int | str) -> int:
    word = str(level).strip().upper()
    if word.isdecimal():
        return int(word)
    if word not in logging.getLevelNamesMapping():
        raise ImproperlyConfigured(f"{level!r} is not a log level: use debug, info, warning, error or critical.")
    return logging.getLevelNamesMapping()[word]


@dataclass(frozen=True)
class LogSetup:
    """All that a process needs to set up its log. A spawned child is sent its parent's."""

    level: int
    path: str | None
    line_format: str
    task_line_format: str
    colour: bool | None
    hijack_root: bool
    #: The level at which printed text is logged, or None to leave standard output alone.
    print_level: int | None

    def apply(self) -> None:
        global applied
        applied = self
        facts = {"loglevel": self.level, "logfile": self.path, "format": self.line_format, "colorize": self.colour}
        if signals.setup_logging.send(None, **facts):
            return
        root = logging.getLogger()
        if self.hijack_root or not root.handlers:
            root.handlers[:] = [self._handler()]
            # Tasks' loggers get a handler of their own, which `after_setup_task_logger` can give another format.
            logging.getLogger(_TASK_LOGGER).handlers[:] = [self._handler()]
            root.handlers[0].addFilter(_is_not_a_task_loggers)
        root.setLevel(self.level)
        milestones.setLevel(min(self.level, logging.INFO))
        # At debug level py-amqp logs several lines a second, and pymongo every command.
        for chatty in ("amqp", "pymongo"):
            logging.getLogger(chatty).setLevel(max(self.level, logging.INFO))
        logging.captureWarnings(True)
        signals.after_setup_logger.send(None, logger=root, **facts)
        signals.after_setup_task_logger.send(None, logger=logging.getLogger(_TASK_LOGGER), **facts)
        if self.print_level is not None and not isinstance(sys.stdout, _PrintsToLog):
            sys.stdout = _PrintsToLog(sys.stdout, self.print_level)
            sys.stderr = _PrintsToLog(sys.stderr, self.print_level)

    def _handler(self) -> logging.Handler:
        handler: logging.Handler
        if self.path:
            from logging.handlers import WatchedFileHandler

            try:
                handler = WatchedFileHandler(self.path, encoding="utf-8", errors="backslashreplace")
            except OSError as error:
                raise ImproperlyConfigured(f"Cannot write the log to {self.path}: {error.strerror}.") from None
        else:
            handler = logging.StreamHandler(sys.__stderr__)
        if self.line_format.lower() == JSON:
            handler.setFormatter(_JsonFormatter())
            return handler
        on_terminal = not self.path and os.isatty(2) and not os.environ.get("NO_COLOR")
        colour = on_terminal if self.colour is None else self.colour
        handler.setFormatter(_LineFormatter(self.line_format, self.task_line_format, colour))
        return handler


applied: LogSetup | None = None


class _LineFormatter(logging.Formatter):
    """Adds the running task's name and id, and keeps users' text from forging lines or steering a terminal."""

    def __init__(self, line_format: str, task_line_format: str, colour: bool) -> None:
        try:
            super().__init__(line_format, defaults={"task_name": "-", "task_id": "-"})
            self._in_task = logging.PercentStyle(task_line_format)
            self._in_task.validate()
        except ValueError as error:
            raise ImproperlyConfigured(f"A log format is wrong: {error}.") from None
        self._colour = colour

    def formatMessage(self, record: logging.LogRecord) -> str:
        if (request := current_request.get()) is None:
            return super().formatMessage(record)
        record.task_name, record.task_id = request.shadow or request.task, request.id
        return super().formatMessage(record) if record.name == _OUTCOME_LOGGER else self._in_task.format(record)

    def format(self, record: logging.LogRecord) -> str:
        text = _CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], super().format(record))
        text = text.replace("\n", "\n  ")
        colour = self._colour and _COLOURS.get(record.levelno)
        return f"\x1b[{colour}m{text}\x1b[0m" if colour else text


class _JsonFormatter(logging.Formatter):
    """Whatever a call passed as `extra` becomes keys too, but never replaces one of these."""

    _BUILT_IN = frozenset({*vars(logging.makeLogRecord({})), "message", "asctime"})

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "process": record.processName,
            "pid": record.process,
        }
        if (request := current_request.get()) is not None:
            line |= {"task_name": request.shadow or request.task, "task_id": request.id}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            line["stack"] = record.stack_info
        extra = {key: value for key, value in vars(record).items() if key not in self._BUILT_IN and key not in line}
        try:
            return json.dumps(line | extra, default=str, allow_nan=False)
        except (TypeError, ValueError, RecursionError):
            return json.dumps(line | {str(key): _plain(value) for key, value in extra.items()})


def _plain(value: object) -> object:
    return value if value is None or isinstance(value, str | int) else repr(value)


class _PrintsToLog(TextIOBase):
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
