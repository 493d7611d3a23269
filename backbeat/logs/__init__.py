"""Setting up the log of a worker or a beat."""

import logging
import os
import sys
from dataclasses import dataclass

from backbeat import signals
from backbeat.exceptions import ImproperlyConfigured
from backbeat.logs.formats import JsonFormatter, LineFormatter
from backbeat.logs.prints import PrintsToLog

#: Starting, ready and stopping: the few lines that show at every level.
milestones = logging.getLogger("backbeat.milestones")

#: In place of a line's format, asks for one JSON object a line.
JSON = "json"

_TASK_LOGGER = "backbeat.task"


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
        if self.print_level is not None and not isinstance(sys.stdout, PrintsToLog):
            sys.stdout = PrintsToLog(sys.stdout, self.print_level)
            sys.stderr = PrintsToLog(sys.stderr, self.print_level)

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
            handler.setFormatter(JsonFormatter())
            return handler
        on_terminal = not self.path and os.isatty(2) and not os.environ.get("NO_COLOR")
        colour = on_terminal if self.colour is None else self.colour
        handler.setFormatter(LineFormatter(self.line_format, self.task_line_format, colour))
        return handler


applied: LogSetup | None = None
