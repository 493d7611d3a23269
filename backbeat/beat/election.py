"""With RabbitMQ and no shared store, the one beat that holds an exclusive queue is the sender."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from amqp.exceptions import ResourceLocked

from backbeat.clock import Clock
from backbeat.outage import Outage

logger = logging.getLogger("backbeat.beat")

#: RabbitMQ frees the queue of a beat that has been silent for about two of these, in seconds.
HEARTBEAT = 2
_CHECK_INTERVAL = 0.5


class Election:
    """`connect` makes a kombu connection with that heartbeat."""

    def __init__(self, connect: Callable[[], Any], app_name: str, clock: Clock) -> None:
        self._connect = connect
        self._queue = f"backbeat.beat.{app_name}"
        self._clock = clock
        self._connection: Any = None
        self._channel: Any = None
        self._checked_at: float | None = None
        self._outage = Outage(logger, "The broker, which elects the beat that sends,", clock)
        self._leading: bool | None = None
        #: When another beat was last seen to be the sender, by the monotonic clock.
        self.rival_seen_at: float | None = None

    def is_won(self) -> bool:
        """Whether this beat is the sender. An answer is trusted for half a second, so one that froze asks again."""
        now = self._clock.monotonic()
        if (self._checked_at is None or now - self._checked_at >= _CHECK_INTERVAL) and not self._outage.pausing:
            self._checked_at = now
            try:
                leading = self._claim(now)
            except Exception as error:
                self._outage.failed(error)
                self._drop()
            else:
                self._outage.recovered()
                if leading != self._leading:
                    logger.warning("This beat is the sender." if leading else "Another beat sends; this one stands by.")
                self._leading = leading
        return bool(self._leading)

    def resign(self) -> None:
        if self._connection is not None:
            with suppress(Exception):
                self._connection.release()
        self._drop()

    def _claim(self, now: float) -> bool:
        if self._connection is None:
            self._connection = self._connect()
            self._connection.ensure_connection(max_retries=0)
        self._channel = self._channel or self._connection.channel()
        try:
            self._channel.queue_declare(queue=self._queue, exclusive=True, auto_delete=False)
        except ResourceLocked:
            self.rival_seen_at = now  # The broker closes the channel, and py-amqp opens it again.
            return False
        return True

    def _drop(self) -> None:
        connection, self._connection, self._channel, self._leading = self._connection, None, None, None
        if connection is not None:
            with suppress(Exception):
                connection.collect()
