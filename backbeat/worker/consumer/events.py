"""The Events step."""

from typing import TYPE_CHECKING

from backbeat.app.events import EventDispatcher
from backbeat.bootsteps import Step
from backbeat.worker.consumer.connection import Connection
from backbeat.worker.task_events import TaskEvents

if TYPE_CHECKING:
    from backbeat.worker.consumer.consumer import Consumer


class Events(Step["Consumer"]):
    """Gives the consumer `event_dispatcher`."""

    belongs_to = "consumer"
    requires = (Connection,)

    def create(self, consumer: "Consumer") -> None:
        consumer.event_dispatcher = EventDispatcher(consumer.app, consumer.hostname, groups=["worker"])
        switch_task_events(consumer, consumer.app.conf.worker_send_task_events)

    def stop(self, consumer: "Consumer") -> None:
        assert consumer.event_dispatcher
        if not consumer.lost:
            consumer.event_dispatcher.flush()
        consumer.event_dispatcher.close(gently=not consumer.lost)


def switch_task_events(consumer: "Consumer", on: bool) -> None:
    events = consumer.event_dispatcher
    assert events
    events.groups = {"worker", "task"} if on else {"worker"}
    consumer.dispatcher.send_events_with(TaskEvents(events, consumer.loop) if on else None)
