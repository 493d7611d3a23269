"""kombu's AMQP transport, with time-outs on every call and sends that are confirmed in batches."""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import amqp
from kombu.transport import pyamqp

from backbeat.brokers.amqp import delays
from backbeat.brokers.amqp.frames import DeliveryAssembler, FrameReader
from backbeat.brokers.amqp.inbox import AmqpInbox
from backbeat.brokers.driver import Driver
from backbeat.exceptions import StorageError
from backbeat.loop import Loop
from backbeat.protocol.messages import SENT_AT, Outgoing

_FRAMES_A_TURN = 3000


class Connection(pyamqp.Connection):
    frames: FrameReader | None = None
    blocked = False

    def __init__(self, *args: Any, timeout: float = 5, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.timeout = timeout
        #: By channel: what takes that channel's deliveries in place of py-amqp.
        self.assemblers: dict[int, DeliveryAssembler] = {}
        self.on_blocked = lambda reason: setattr(self, "blocked", True)
        self.on_unblocked = lambda: setattr(self, "blocked", False)

    def connect(self, callback: Any = None) -> None:
        super().connect(callback)
        if self.frames is None:
            self.sock.settimeout(self.timeout)
            self.frames = FrameReader(self.sock)

    def blocking_read(self, timeout: float | None = None) -> bool:
        if self.frames is None:
            return bool(super().blocking_read(timeout))
        frame = kind, channel, payload = self.frames.read(timeout)
        if channel in self.assemblers and self.assemblers[channel].take(kind, payload):
            self.bytes_recv += 1  # py-amqp's sign that the server lives.
            return False
        return bool(self.on_inbound_frame(frame))

    def read_available(self) -> None:
        try:
            for _ in range(_FRAMES_A_TURN):
                self.blocking_read(0)
        except TimeoutError:
            pass
        except amqp.PreconditionFailed as error:
            if "delivery acknowledgement" not in str(error):
                raise
            raise StorageError(
                "RabbitMQ took back a task that outlasted its consumer_timeout. Tell Backbeat that time-out, "
                "as broker_transport_options = {'consumer_timeout': SECONDS}, and it renews long tasks in time"
            ) from error


class _Confirms:
    """A channel in confirm mode, and the sequence numbers that the server has yet to confirm."""

    def __init__(self, connection: Any) -> None:
        self.channel = connection.channel()
        self.channel.confirm_select()
        self.channel.events["basic_ack"].add(self._on_ack)
        self.channel.events["basic_nack"].add(self._on_nack)
        self.channel.events["basic_return"].add(self._on_return)
        self._sent = 0
        self._pending: set[int] = set()

    def send(self, message: Any, exchange: str, routing_key: str) -> None:
        self._sent += 1
        self._pending.add(self._sent)
        self.channel.send_method(amqp.spec.Basic.Publish, "Bssbb", (0, exchange, routing_key, True, False), message)

    def wait(self) -> None:
        connection = self.channel.connection
        try:
            while self._pending:
                connection.blocking_read()
        except TimeoutError:
            cause = "it is blocking senders, for lack of memory or disk" if connection.blocked else "it did not confirm"
            raise StorageError(f"{cause} (waited {connection.timeout:g}s)") from None

    def _on_ack(self, tag: int, multiple: bool) -> None:
        if multiple:
            self._pending = {each for each in self._pending if each > tag}
        self._pending.discard(tag)

    def _on_nack(self, tag: int, multiple: bool) -> None:
        raise StorageError("it refused the message; its queue may be full")

    def _on_return(self, error: Exception, exchange: str, routing_key: str, message: Any) -> None:
        raise StorageError(f"no queue is bound to the exchange {exchange!r} with the key {routing_key!r}")


class AmqpDriver(Driver):
    Inbox = AmqpInbox

    @cached_property
    def _confirms(self) -> _Confirms:
        return _Confirms(self.connection)

    def publish(self, batch: Sequence[Outgoing]) -> None:
        confirms = self._confirms
        for outgoing in batch:
            headers, body, content_type, encoding, properties = outgoing.message
            exchange, routing_key, entities = outgoing.route
            self.declare(entities)
            if SENT_AT in properties:
                headers = {**headers, SENT_AT: properties[SENT_AT]}
            # The ladder ends at a queue's name. On any other route, the worker that gets the message delays it.
            if not exchange and outgoing.due and (wait := outgoing.due - time.time()) > 0:
                exchange, rungs, ladder = delays.plan(wait)
                self.declare(ladder)
                headers, properties = headers | rungs, {**properties, "expiration": None}
            message = amqp.Message(
                body, application_headers=headers, content_type=content_type, content_encoding=encoding, **properties
            )
            confirms.send(message, exchange, routing_key)
        confirms.wait()

    def serve_consumers(self, loop: Loop, hub: Any) -> Callable[[], None]:
        connection = self.connection.connection
        fd = connection.sock.fileno()
        loop.add_reader(fd, connection.read_available)
        return lambda: loop.remove(fd)

    def sever(self) -> None:
        with suppress(AttributeError, OSError):
            self.connection._connection._transport.sock.shutdown(socket.SHUT_RDWR)


class Transport(pyamqp.Transport):
    Connection = Connection
    Driver = AmqpDriver
    connection_errors = (*pyamqp.Transport.connection_errors, StorageError)
