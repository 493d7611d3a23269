"""For brokers that cannot change a message in place: a fate is a copy sent, and then the original acknowledged."""

import time
from typing import Any

from kombu import Queue

from backbeat.protocol import envelopes
from backbeat.protocol.deliveries import DeadLetter, Delivery, Fate
from backbeat.protocol.messages import DEATHS, Message, Outgoing, Route

DEAD_QUEUE = Queue("backbeat.dead")
_LETTER = "backbeat_dead_letter"
# RabbitMQ drops a message whose x-death shows that it has been dead-lettered the same way before.
_BROKERS_OWN = ("x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "backbeat-", DEATHS, _LETTER)
_PROPERTIES = ("correlation_id", "reply_to", "priority", "message_id", "timestamp", "type", "app_id")


def from_kombu(held: Any) -> Message:
    """kombu has decompressed the body already, unless that failed."""
    headers = dict(held.headers)
    if not held.errors:
        headers.pop("compression", None)
    body = held.body.encode() if isinstance(held.body, str) else bytes(held.body or b"")
    return Message(headers, body, str(held.content_type), held.content_encoding, held.properties)


def deaths_of(message: Message) -> int:
    deaths = message.headers.get(DEATHS)
    return deaths if type(deaths) is int and deaths > 0 else 0


def revived(message: Message, **added: Any) -> Message:
    """`message` as its sender made it, plus the headers `added`."""
    headers = {name: value for name, value in message.headers.items() if not name.startswith(_BROKERS_OWN)}
    properties = {name: message.properties[name] for name in _PROPERTIES if name in message.properties}
    return message._replace(headers=headers | added, properties=properties | {"delivery_mode": 2})


def copy_for_fate(delivery: Delivery) -> Outgoing:
    if delivery.fate is Fate.PARK:
        facts = delivery.as_dead_letter(time.time())._asdict()
        del facts["message"]
        return Outgoing(revived(delivery.message, **{_LETTER: facts}), Route("", DEAD_QUEUE.name, [DEAD_QUEUE]))
    deaths = delivery.deaths + (delivery.fate is Fate.BLAME)
    message = revived(delivery.message, **({DEATHS: deaths} if deaths else {}))
    return Outgoing(message, Route("", delivery.queue), delivery.due if delivery.fate is Fate.DELAY else 0.0)


def as_dead_letter(held: Any) -> tuple[DeadLetter, Message]:
    message = from_kombu(held)
    try:
        letter = DeadLetter(**message.headers[_LETTER])
    except (KeyError, TypeError):
        letter = DeadLetter("unknown", None, "it was not parked by Backbeat", 0, DEAD_QUEUE.name, 0.0)
    return letter._replace(message=envelopes.wrap(revived(message), Route("", letter.queue))), message
