"""The three kinds of step."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

Parent = TypeVar("Parent")
#: A step's class, or "module:Name".
StepReference = type["Step[Any]"] | str


class Health(NamedTuple):
    """A step's verdict on itself. `live` is false only where restarting the process would help."""

    ready: bool
    reason: str = ""
    live: bool = True


class Step(Generic[Parent]):
    """One part of a parent's life. Every method is optional, and is given the parent."""

    #: The step's dotted name, and its short one for logs and graphs. Both default to the class's.
    name: str = ""
    label: str = ""
    #: Steps that start before this one and stop after it. Missing ones are pulled in.
    requires: Collection[StepReference] = ()
    #: Steps that start after this one and stop before it, if they are there.
    before: Collection[StepReference] = ()
    #: Start before, or after, every step that has no stated order with this one.
    first = False
    last = False
    #: The step whose place this one takes, for those that require it too.
    replaces: StepReference | None = None
    #: The name of the only blueprint that this step works in.
    belongs_to: str | None = None
    enabled = True
    #: Seconds that this step may take to stop, in place of the blueprint's `stop_timeout`; may be infinite.
    stop_timeout: float | None = None
    #: What `create` returned.
    obj: Any = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.name = vars(cls).get("name") or f"{cls.__module__}.{cls.__qualname__}"
        cls.label = vars(cls).get("label") or cls.__name__

    def __init__(self, parent: Parent, **options: Any) -> None:
        """Runs for every step, even one that is then left out: declare the parent's attributes here."""

    def include_if(self, parent: Parent) -> bool:
        return self.enabled

    def reason(self, parent: Parent) -> str:
        """Why `include_if` answers as it does, for `graph bootsteps`."""
        return ""

    def create(self, parent: Parent) -> Any:
        """Build what the step will start. Runs once, in dependency order."""

    def start(self, parent: Parent) -> Any:
        """Begin, and return: a start must not block for the parent's whole life."""

    def close(self, parent: Parent) -> Any:
        """Take no new work. Runs in start order, before any step is stopped."""

    def stop(self, parent: Parent) -> Any:
        """Undo `start`. Runs in reverse order, and `start` may follow again."""

    def terminate(self, parent: Parent) -> Any:
        """Stop without waiting for work in progress."""
        return self.stop(parent)

    def shutdown(self, parent: Parent) -> Any:
        """Runs once after the last `stop`, when no `start` will follow."""

    def info(self, parent: Parent) -> Mapping[str, Any] | None:
        """Facts to add to the parent's statistics."""
        return None

    def health(self, parent: Parent) -> Health | bool | None:
        """How the step is doing, or None for no opinion. It may be asked from any thread."""
        return None

    def register_with_event_loop(self, parent: Parent, hub: Any) -> Any:
        """Add readers and timers to the parent's Hub, where it has one."""

    def __repr__(self) -> str:
        return f"<step: {self.label}>"


class StartStopStep(Step[Parent]):
    """Starts and stops the object that its `create` returns."""

    def start(self, parent: Parent) -> Any:
        return None if self.obj is None else self.obj.start()

    def stop(self, parent: Parent) -> Any:
        return None if self.obj is None else self.obj.stop()

    def terminate(self, parent: Parent) -> Any:
        has_its_own = self.obj is not self and hasattr(self.obj, "terminate")
        return self.obj.terminate() if has_its_own else self.stop(parent)


class ConsumerStep(StartStopStep[Parent]):
    """Runs kombu consumers on a channel of the parent's `connection`, anew on each connection."""

    belongs_to = "consumer"
    consumers: Collection[Any] = ()
    _channel: Any = None

    def get_consumers(self, channel: Any) -> Iterable[Any]:
        raise NotImplementedError(f"{self.label} must define get_consumers(self, channel).")

    def start(self, parent: Any) -> None:
        self._channel = parent.connection.channel()
        self.consumers = list(self.get_consumers(self._channel) or ())
        for consumer in self.consumers:
            consumer.consume()

    def stop(self, parent: Any) -> None:
        consumers, channel, self.consumers, self._channel = self.consumers, self._channel, (), None
        if channel is not None:
            with suppress(*parent.connection.connection_errors, *parent.connection.channel_errors):
                for consumer in consumers:
                    consumer.cancel()
                channel.close()
