"""Telling beat's store which scheduled runs this worker holds, and ending those that it wants replaced."""

import logging
import signal
from collections.abc import Collection
from typing import TYPE_CHECKING

from backbeat.outage import Outage
from backbeat.protocol.messages import JOB
from backbeat.worker.pulse import Pulse

if TYPE_CHECKING:
    from backbeat.worker.dispatcher import Dispatcher

logger = logging.getLogger("backbeat.worker")

_INTERVAL = 1.0


class RunKeeper:
    def __init__(self, dispatcher: "Dispatcher") -> None:
        from backbeat.beat.ledger import RunLedger

        self._dispatcher = dispatcher
        self._ledger = RunLedger(dispatcher.app)
        self._told_to_end: set[str] = set()
        outage = Outage(logger, "The schedule's store")
        self._pulse = Pulse(_INTERVAL, self._renew, dispatcher.loop, outage, self._ledger.close)

    def stop(self) -> None:
        self._pulse.stop()

    def _renew(self) -> None:
        headers = [delivery.message.headers for delivery in list(self._dispatcher.held)]
        runs = [(each["id"], each) for each in headers if JOB in each]
        if runs and (to_end := self._ledger.renew(runs, self._dispatcher.runner.hostname)):
            self._dispatcher.loop.call_soon(self._end, to_end)

    def _end(self, task_ids: Collection[str]) -> None:
        for delivery in [each for each in list(self._dispatcher.pool.running) if each.id in task_ids]:
            if not self._dispatcher.terminate(delivery, signal.SIGTERM) and delivery.id not in self._told_to_end:
                logger.warning("This pool cannot end %s, so overlap='replace' acts as 'queue'.", delivery)
        self._told_to_end = set(task_ids)
