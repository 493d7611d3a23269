"""The sender's half of an App: its broker, its backend, and getting messages to them."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, partialmethod
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar, cast

from kombu import Producer
from kombu.clocks import LamportClock
from kombu.exceptions import OperationalError

from backbeat import native, signals, urls
from backbeat.app.composing import OPTIONS, compose, refuse_unknown, sender_name
from backbeat.app.dead import DeadLetters
from backbeat.app.events import EventDispatcher, Events
from backbeat.app.routing import Router
from backbeat.backends import open_backend
from backbeat.backends.base import Backend
from backbeat.brokers.broker import NO_RETRY, Broker
from backbeat.brokers.connection import make_connection
from backbeat.conf import Settings
from backbeat.exceptions import StorageError
from backbeat.outage import Outage
from backbeat.protocol.messages import Outgoing, new_id
from backbeat.result import AsyncResult, GroupResult
from backbeat.result.caller import note_child
from backbeat.workflows.signatures import Signature, signature

if TYPE_CHECKING:
    from backbeat.app.app import App
    from backbeat.app.task import Task
    from backbeat.backends.rpc import RpcBackend
    from backbeat.control.client import Control

logger = logging.getLogger("backbeat.app")
T = TypeVar("T")
_AnyResult = AsyncResult[Any]


class Sender:
    """Each part is made when it is first needed, and made again after a setting changes."""

    conf: Settings
    embedded_path: str
    #: Options of `apply_async` that say how to send, and so are not part of the message.
    TRANSPORT_OPTIONS = frozenset({"retry", "retry_policy", "producer", "connection", "add_to_parent"})
    OPTIONS = OPTIONS | TRANSPORT_OPTIONS

    def __init__(self) -> None:
        self._app = cast("App", self)
        self.clock = LamportClock(Lock=native.original("_thread", "allocate_lock"))
        self._id = new_id()
        self.events = Events(self._app)
        self.dead_letters = DeadLetters(self._app)
        self._outage = Outage(logger, "A result backend, broker or store that this task's outcome needs")

    @property
    def broker_url(self) -> str:
        from backbeat.storage.sqlite import url_of

        return self.conf.broker_url or url_of(self.embedded_path)

    @cached_property
    def broker(self) -> Broker:
        return Broker(self.broker_url, self.conf)

    @cached_property
    def backend(self) -> Backend:
        url = self.conf.result_backend
        if url is None and urls.scheme(self.broker_url) == "sqlite":
            url = self.broker_url
        return open_backend(url, self.conf, lambda: self.broker)

    @property
    def reply_to(self) -> str:
        """Where `rpc://` results come back to."""
        return str(queue.name) if (queue := self._reply_queue) else self._id

    @property
    def _reply_queue(self) -> Any:
        is_rpc = (self.conf.result_backend or "").startswith("rpc:")
        return cast("RpcBackend", self.backend).reply_queue if is_rpc else None

    @cached_property
    def router(self) -> Router:
        return Router(self.conf)

    @property
    def amqp(self) -> Any:
        """Of Celery's object, only `queues.select_add` and `queues.deselect`."""
        return SimpleNamespace(queues=self.router)

    @cached_property
    def control(self) -> "Control":
        from backbeat.control.client import Control

        return Control(self._app)

    @cached_property
    def _sent_events(self) -> EventDispatcher:
        return EventDispatcher(self._app, sender_name())

    def AsyncResult(self, task_id: str) -> "AsyncResult[Any]":
        return AsyncResult(task_id, app=self._app)

    @cached_property
    def GroupResult(self) -> "type[GroupResult]":
        """`GroupResult`, for this app."""
        bound = {
            "__init__": partialmethod(GroupResult.__init__, app=self._app),
            "restore": staticmethod(partial(GroupResult.restore, app=self._app)),
        }
        return type("GroupResult", (GroupResult,), bound)

    def signature(self, task: Any, *args: Any, **keywords: Any) -> Signature:
        return signature(task, *args, app=self._app, **keywords)

    def refuse_unknown(self, options: Mapping[str, Any]) -> None:
        refuse_unknown({name: value for name, value in options.items() if name not in self.TRANSPORT_OPTIONS})

    def send_task(
        self,
        name: str,
        args: Any = None,
        kwargs: Any = None,
        *,
        task_type: "Task[..., Any] | None" = None,
        **options: Any,
    ) -> "_AnyResult":
        """Send a task by name, whether or not this process knows it."""
        given = {option: value for option, value in options.items() if value is not None}
        how = {option: given.pop(option) for option in given.keys() & self.TRANSPORT_OPTIONS} if given else {}
        outgoing = self._compose(name, args, kwargs, given, task_type)
        keep_as_child = how.pop("add_to_parent", True)
        self.publish([outgoing], **how)
        headers = outgoing.message.headers
        result: AsyncResult[Any] = AsyncResult(headers["id"], app=self._app)
        result.ignored = headers["ignore_result"]
        if keep_as_child:
            note_child(result)
        return result

    def prepare(self, name: str, args: Any = None, kwargs: Any = None, **options: Any) -> Outgoing:
        """The message that `apply_async` would send, for `publish` to send among others. Does no I/O."""
        given = {option: value for option, value in options.items() if value is not None}
        for option in given.keys() & self.TRANSPORT_OPTIONS:
            del given[option]
        return self._compose(name, args, kwargs, given, self._app.tasks.get(name))

    def _compose(self, name: str, args: Any, kwargs: Any, options: dict[str, Any], task: Any) -> Outgoing:
        app = self._app
        if not app.finalized:
            app.finalize()
        if task and "shadow" not in options and (shadow := task.shadow_name(args or (), kwargs or {}, options)):
            options["shadow"] = shadow
        return compose(app, name, args, kwargs, task.sending_options() | options if task else options, task)

    def publish(
        self,
        batch: Sequence[Outgoing],
        retry: bool | None = None,
        retry_policy: Mapping[str, Any] | None = None,
        producer: Any = None,
        connection: Any = None,
    ) -> None:
        """Return once the broker has the whole batch, or raise OperationalError."""
        conf, broker = self.conf, self.broker
        connection = connection or (producer and producer.connection)
        if connection is not None and connection.as_uri(True) != broker.uri:
            broker = self._broker_behind(connection)
        policy = conf.task_publish_retry_policy | dict(retry_policy) if retry_policy else conf.task_publish_retry_policy
        if (replies := self._reply_queue) and any(
            each.message.properties["reply_to"] == replies.name for each in batch
        ):
            self.broker.use(lambda driver: driver.declare([replies]))
        broker.publish(batch, policy if (conf.task_publish_retry if retry is None else retry) else NO_RETRY)
        if conf.task_send_sent_event or signals.after_task_publish.receivers:
            for outgoing in batch:
                self._announce(outgoing)

    def _broker_behind(self, connection: Any) -> Broker:
        others: dict[str, Broker] = vars(self).setdefault("_other_brokers", {})
        url = connection.as_uri(True)
        return others.get(url) or others.setdefault(url, Broker(url, self.conf))

    def _announce(self, outgoing: Outgoing) -> None:
        headers = outgoing.message.headers
        where = {"exchange": outgoing.route.exchange, "routing_key": outgoing.route.routing_key}
        signals.after_task_publish.send(headers["task"], body=outgoing.call, headers=headers, **where)
        if self.conf.task_send_sent_event:
            queue = None if outgoing.route.exchange else outgoing.route.routing_key
            self._sent_events.send("task-sent", **describe_task(headers), queue=queue, **where)

    def send_event(self, type: str, **fields: Any) -> bool:
        """Publish an event of your own, and say whether it went."""
        return self._sent_events.send(type, **fields)

    def persistently(self, call: Callable[[], T]) -> T:
        """Repeat a write that an acknowledgement depends on, for as long as its server is away."""
        return self._outage.persist(call, (StorageError, OperationalError))

    def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
        """A new kombu connection, which opens on first use. The caller closes it."""
        return make_connection(url or self.broker_url, self.conf, **options)

    connection = connection_for_read = connection_for_write

    @contextmanager
    def connection_or_acquire(self, connection: Any = None) -> Iterator[Any]:
        """Lend a pooled kombu connection, unless one is given."""
        if connection is not None:
            yield connection
            return
        with self.broker.lend() as driver:
            yield driver.connection

    @contextmanager
    def producer_or_acquire(self, producer: Any = None) -> Iterator[Any]:
        """Lend a kombu producer on a pooled connection, unless one is given."""
        if producer is not None:
            yield producer
            return
        with self.connection_or_acquire() as connection:
            yield Producer(connection)

    def _on_setting_changed(self, name: str) -> None:
        if name.startswith(("broker_", "embedded_")):
            self._drop("broker", "backend", "_sent_events")
        if name.startswith(("result_", "redis_", "accept_")):
            self._drop("backend")
        if name.startswith(("broker_", "result_", "accept_", "control_")):
            self._drop("control")
        if name.startswith("task_"):
            self._drop("router")

    def _drop(self, *parts: str) -> None:
        for part in parts:
            if close := getattr(vars(self).pop(part, None), "close", None):
                close()


def describe_task(headers: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that the events `task-sent` and `task-received` share."""
    return {
        "uuid": headers["id"],
        "name": headers.get("shadow") or headers["task"],
        "args": headers.get("argsrepr", ""),
        "kwargs": headers.get("kwargsrepr", ""),
        "retries": headers.get("retries") or 0,
        **{name: headers.get(name) for name in ("root_id", "parent_id", "eta", "expires")},
    }
