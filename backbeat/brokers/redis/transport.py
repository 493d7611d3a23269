"""kombu's Redis transport, with time-outs, verified TLS, and Backbeat's queues on its channel."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from kombu import Queue
from kombu.transport import redis as kombu_redis

from backbeat.brokers.driver import Driver
from backbeat.brokers.leases import LeasedDriver
from backbeat.brokers.redis.queues import RedisQueues
from backbeat.exceptions import ImproperlyConfigured, StorageError
from backbeat.protocol.messages import Outgoing
from backbeat.storage.redis import redis, tls_options


class RedisDriver(LeasedDriver):
    def _declare(self, entity: Any) -> None:
        if isinstance(entity, Queue) and entity.exchange and entity.exchange.type == "fanout":
            raise ImproperlyConfigured(
                f"{entity.alias or entity.name} is a broadcast (fanout) queue, which Redis cannot lease. "
                "Give each worker a queue of its own instead."
            )
        # A worker must still drain a full server, and a sender will be refused at its next step.
        with suppress(redis.OutOfMemoryError):
            super()._declare(entity)

    def publish(self, batch: Sequence[Outgoing]) -> None:
        if batch and (route := batch[0].route).exchange:
            self.declare(route.declare)
            if self.channel.typeof(route.exchange).type == "fanout":  # A broadcast, for Celery's workers to hear.
                return Driver.publish(self, batch)
        return super().publish(batch)

    def purge(self, queue: Any) -> int:
        return super().purge(queue) + int(self.channel.queues.purge_delayed(queue.name))

    def cautions(self) -> list[str]:
        try:
            report = b"".join(self.channel.queues.link.pipeline([("INFO", "persistence"), ("INFO", "memory")]))
        except StorageError:
            return []
        facts = dict(line.split(":", 1) for line in report.decode().splitlines() if ":" in line)
        cautions = []
        if facts.get("aof_enabled") == "0":
            cautions.append(
                "Redis has no append-only file, so without persistence a restart of it loses queued tasks "
                "and the schedule's state. Set `appendonly yes`."
            )
        if (policy := facts.get("maxmemory_policy", "")).startswith("allkeys"):
            cautions.append(f"Redis may evict queues when it is full ({policy}). Set `maxmemory-policy noeviction`.")
        return cautions

    def sever(self) -> None:
        if transport := self.connection._transport:
            transport.severed = True
            for channel in transport.channels:
                channel.drop_sockets()


class _QoS(kombu_redis.QoS):
    def restore_visible(self, *args: Any, **kwargs: Any) -> None:
        with suppress(redis.OutOfMemoryError):  # It takes a lock, and is tried again later.
            super().restore_visible(*args, **kwargs)


class _Extras:
    """What Backbeat adds to both of kombu's channels. Their bookkeeping must not stop a full server from draining."""

    QoS: type = _QoS
    connection: Any
    active_fanout_queues: set[str]
    _in_poll: Any
    _disconnect_pools: Any

    @cached_property
    def queues(self) -> RedisQueues:
        return RedisQueues(self)

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        parameters: dict[str, Any] = super()._connparams(asynchronous)  # type: ignore[misc]
        if self.connection.client.ssl:
            parameters |= tls_options("", parameters)
        return parameters | {"protocol": 2}

    def _create_client(self, asynchronous: bool = False) -> Any:
        if self.connection is None or self.connection.severed:
            raise redis.ConnectionError("This connection was given up.")
        return super()._create_client(asynchronous)  # type: ignore[misc]

    def basic_consume(self, queue: str, *args: Any, **kwargs: Any) -> None:
        super().basic_consume(queue, *args, **kwargs)  # type: ignore[misc]
        if queue in self.active_fanout_queues:
            # kombu would subscribe only on the loop's next turn, and miss what is broadcast before it.
            self.connection.cycle._register_LISTEN(self)

    def _size(self, queue: str) -> int:
        """Not in a transaction, as kombu's is: a full server refuses those even when they only read."""
        channel: Any = self
        with channel.conn_or_acquire() as client, client.pipeline(transaction=False) as pipe:
            for priority in channel.priority_steps:
                pipe.llen(channel._q_for_pri(queue, priority))
            return sum(pipe.execute())

    def _queue_bind(self, exchange: str, *args: Any) -> None:
        try:
            super()._queue_bind(exchange, *args)  # type: ignore[misc]
        except redis.OutOfMemoryError:
            if self.typeof(exchange).type != "fanout":  # type: ignore[attr-defined]
                raise  # Only a broadcast works without its stored binding.

    def maybe_refresh_binding_expiry(self) -> None:
        with suppress(redis.OutOfMemoryError):
            super().maybe_refresh_binding_expiry()  # type: ignore[misc]

    def drop_sockets(self) -> None:
        self._in_poll = None
        self._disconnect_pools()
        if "queues" in vars(self):
            self.queues.close()

    def close(self) -> None:
        try:
            with suppress(redis.RedisError):
                super().close()  # type: ignore[misc]
        finally:
            self.drop_sockets()


class Channel(_Extras, kombu_redis.Channel):
    pass


class SentinelChannel(_Extras, kombu_redis.SentinelChannel):
    pass


class Transport(kombu_redis.Transport):
    Channel: type = Channel
    Driver = RedisDriver
    severed = False
    connection_errors = (*kombu_redis.Transport.connection_errors, StorageError, redis.ReadOnlyError)


class SentinelTransport(Transport):
    Channel = SentinelChannel
    default_port = kombu_redis.SentinelTransport.default_port
