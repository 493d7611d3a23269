"""How much waits in an app's broker."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from backbeat.brokers.broker import NO_RETRY

if TYPE_CHECKING:
    from backbeat.app.app import App


class Backlog(NamedTuple):
    depths: dict[str, int]
    dead_letters: int


def read_backlog(app: "App", queues: Iterable[Any]) -> Backlog:
    listed = list(queues)
    return app.broker.use(
        lambda driver: Backlog({each.name: driver.size(each) for each in listed}, driver.count_dead_letters()), NO_RETRY
    )
