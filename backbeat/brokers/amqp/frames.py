"""Reading AMQP frames many to a system call, and deliveries without py-amqp's dispatch."""

import ssl
from collections.abc import Callable
from struct import Struct
from typing import Any

from amqp.serialization import decode_properties_basic

from backbeat.protocol.messages import Message

#: A frame's type, channel and payload.
Frame = tuple[int, int, bytes]
#: Is given a delivery's consumer tag, delivery tag, whether it is redelivered, and the message.
OnDelivery = Callable[[str, int, bool, Message], None]

_METHOD, _HEADER, _BODY = 1, 2, 3
_FRAME_START = Struct(">BHI")
_TAG_AND_FLAG = Struct(">Q?")
_ACK = Struct(">BHIHHQ?B")
_DELIVER = b"\x00\x3c\x00\x3c"
_READ_SIZE = 1 << 18


class FrameReader:
    def __init__(self, sock: Any) -> None:
        self._sock = sock
        self._data = b""
        self._at = 0

    @property
    def has_data(self) -> bool:
        """Whether bytes wait here, where no selector can see them."""
        return self._at < len(self._data) or (hasattr(self._sock, "pending") and self._sock.pending() > 0)

    def read(self, timeout: float | None) -> Frame:
        """Raises TimeoutError, losing nothing. With no `timeout`, the socket's own applies."""
        while True:
            data, start = self._data, self._at + _FRAME_START.size
            if start <= len(data):
                kind, channel, size = _FRAME_START.unpack_from(data, self._at)
                if start + size < len(data):
                    self._at = start + size + 1
                    return kind, channel, data[start : start + size]
            self._data, self._at = data[self._at :] + self._receive(timeout), 0

    def _receive(self, timeout: float | None) -> bytes:
        usual = self._sock.gettimeout()
        try:
            self._sock.settimeout(usual if timeout is None else timeout)
            more: bytes = self._sock.recv(_READ_SIZE)
        except (BlockingIOError, ssl.SSLWantReadError):
            raise TimeoutError("timed out") from None
        finally:
            self._sock.settimeout(usual)
        if not more:
            raise ConnectionResetError("the server closed the connection")
        return more


class DeliveryAssembler:
    """Joins the three or more frames of each delivery on one channel."""

    def __init__(self, on_delivery: OnDelivery) -> None:
        self._on_delivery = on_delivery
        self._method = self._header = b""
        self._body: list[bytes] = []
        self._missing = 0

    def take(self, kind: int, payload: bytes) -> bool:
        """Whether the frame was part of a delivery."""
        if kind == _METHOD:
            self._method = payload if payload.startswith(_DELIVER) else b""
        if not self._method:
            return False
        if kind == _HEADER:
            self._header, self._body, self._missing = payload, [], int.from_bytes(payload[4:12])
        elif kind == _BODY:
            self._body.append(payload)
            self._missing -= len(payload)
        if kind != _METHOD and self._missing <= 0:
            method, self._method = self._method, b""
            end = 5 + method[4]
            tag, redelivered = _TAG_AND_FLAG.unpack_from(method, end)
            message = _message(self._header, b"".join(self._body))
            key_at = end + 10 + method[end + 9]
            exchange, key = method[end + 10 : key_at].decode(errors="replace"), method[key_at + 1 :]
            message.properties["delivery_info"] = {"exchange": exchange, "routing_key": key.decode(errors="replace")}
            self._on_delivery(method[5:end].decode(), tag, redelivered, message)
        return True


def _message(header: bytes, body: bytes) -> Message:
    try:
        properties = decode_properties_basic(header, 12)[0]
    except Exception:  # Without headers it will be parked, which is better than blocking its queue.
        properties = {}
    return to_message(properties, body)


def to_message(properties: dict[str, Any], body: bytes | str) -> Message:
    headers = properties.pop("application_headers", None) or {}
    content_type, encoding = properties.pop("content_type", ""), properties.pop("content_encoding", "")
    return Message(headers, body.encode() if isinstance(body, str) else body, content_type, encoding, properties)


def acknowledgement(channel: int, tag: int, multiple: bool) -> bytes:
    return _ACK.pack(_METHOD, channel, 13, 60, 80, tag, multiple, 0xCE)
