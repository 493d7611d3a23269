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
from backbeat.brokers.refusals import Refused, Unroutable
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
    """A channel in confirm mode, which sends a batch and then waits for the server's word on all of it."""

    def __init__(self, connection: Any) -> None:
        self.channel = connection.channel()
        self.channel.confirm_select()
        self.channel.events["basic_ack"].add(self._settle)
        self.channel.events["basic_nack"].add(lambda *answer: self._refused.extend(self._settle(*answer)))
        self.channel.events["basic_return"].add(lambda _, exchange, key, message: self._unroutable.add((exchange, key)))
        self._sent = 0
        self._pending: set[int] = set()
        self._refused: list[int] = []
        self._unroutable: set[tuple[str, str]] = set()

    def send(self, batch: list[tuple[Any, str, str]], on_block: Callable[[Exception], object] | None) -> None:
        first, self._refused, self._unroutable = self._sent + 1, [], set()
        for message, exchange, key in batch:
            self._sent += 1
            self._pending.add(self._sent)
            self.channel.send_method(amqp.spec.Basic.Publish, "Bssbb", (0, exchange, key, True, False), message)
        self._wait(on_block)
        returned = [place for place, each in enumerate(batch) if each[1:] in self._unroutable]
        if self._refused:
            raise Refused(
                "it refused the message; its queue may be full", [*returned, *(n - first for n in self._refused)]
            )
        if returned:
            raise Unroutable.to(*batch[returned[0]][1:], returned)

    def _wait(self, on_block: Callable[[Exception], object] | None) -> None:
        connection = self.channel.connection
        while self._pending:
            try:
                connection.blocking_read()
            except TimeoutError:
                if not connection.blocked:
                    raise StorageError(f"it did not confirm within {connection.timeout:g}s") from None
                error = StorageError("it has blocked senders, for lack of memory or disk")
                if on_block is None:
                    raise error from None
                on_block(error)

    def _settle(self, tag: int, multiple: bool) -> set[int]:
        answered = {each for each in self._pending if each <= tag} if multiple else {tag}
        self._pending -= answered
        return answered


class AmqpDriver(Driver):
    Inbox = AmqpInbox

    @cached_property
    def _confirms(self) -> _Confirms:
        return _Confirms(self.connection)

    def publish(self, batch: Sequence[Outgoing], on_block: Callable[[Exception], object] | None = None) -> None:
        """With `on_block`, wait for as long as the server blocks senders, and call it now and then."""
        prepared = []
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
            prepared.append((message, exchange, routing_key))
        self._confirms.send(prepared, on_block)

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
