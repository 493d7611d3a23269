"""One beat among any number: its turn at the store, and what it does while the store or the broker is away."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from backbeat import urls
from backbeat.beat.book import Book, Conflict
from backbeat.beat.checks import log_faults
from backbeat.beat.code import Code
from backbeat.beat.courier import BrokerAway, Call, Courier
from backbeat.beat.engine import Engine
from backbeat.beat.entry import ScheduleEntry
from backbeat.beat.instants import SECOND, span
from backbeat.beat.plan import Plan
from backbeat.beat.records import Presence
from backbeat.beat.releases import Membership
from backbeat.beat.retention import Retention
from backbeat.beat.runs import Patience
from backbeat.beat.stores import files
from backbeat.beat.stores.location import Location, namespace_of
from backbeat.clock import Clock
from backbeat.exceptions import StorageError
from backbeat.outage import Outage
from backbeat.storage.sqlite import DamagedFile, Database

if TYPE_CHECKING:
    from backbeat.app.app import App

logger = logging.getLogger("backbeat.beat")

_LIFE_SIGN_INTERVAL = 1.0
_STANDBY_SLEEP = 0.25


def patience_of(app: "App", location: Location) -> Patience:
    overdue_after, in_queue = span(app.conf.beat_overdue_after), span(app.conf.beat_queue_patience)
    if location.hears_workers:
        return Patience(overdue_after, in_queue, between_looks=2 * SECOND, empty_looks=2)
    # Silence is no sign of trouble here, and waiting for news would skip slots for nothing.
    return Patience(overdue_after, min(in_queue, 60 * SECOND), between_looks=SECOND // 2, empty_looks=1)


class Node:
    """`send_one` is as for `Courier`. `on_sent` is told of each plan that sent something."""

    def __init__(
        self,
        app: "App",
        location: Location,
        clock: Clock,
        send_one: Callable[[Call], object] | None,
        on_sent: Callable[[Plan], object],
    ) -> None:
        conf, name = app.conf, namespace_of(app)
        self._location = location
        self._clock = clock
        self._on_sent = on_sent
        self.book = Book(location.open(app, clock=clock), name)
        self.code = Code(app.timezone, conf.beat_cron_starting_deadline)
        self._courier = Courier(app, self.code, location, send_one)
        self._engine = Engine(self.book, self.code, self._courier, patience_of(app, location))
        self._engine.on_made = self._note
        age = span(conf.beat_history_age)
        self._membership = Membership(self.book, self.code, age)
        self._retention = Retention(self.book, conf.beat_history_per_job, conf.beat_history_total, age)
        self._store_outage = Outage(logger, f"Beat's store {location}", clock)
        self._broker_outage = Outage(logger, f"The broker {urls.mask(app.broker_url)}, which beat sends to,", clock)
        self._life_sign_at: float | None = None
        self._now = 0
        self._sending = location.mode != "elected"
        self._election = None
        if not self._sending:
            from backbeat.beat.election import HEARTBEAT, Election

            self._election = Election(lambda: app.connection_for_write(heartbeat=HEARTBEAT), name, clock)
        self._own_file = location.path if location.own_file else None
        self._replace_damaged_file()

    def take(self, entries: Mapping[str, ScheduleEntry], faults: Mapping[str, str]) -> None:
        """Make these the code's schedule. The store learns of it at the next turn."""
        log_faults(self.code.take(entries, faults), entries)
        for name in [name for name, entry in entries.items() if "task_id" in (entry.options or {})][:1]:
            logger.warning("The option task_id of the job %r has no effect: each slot has an id of its own.", name)
        self._life_sign_at = None

    @property
    def trouble(self) -> str:
        reason = self._store_outage.reason
        return reason and f"its store, {self._location}, cannot be used: {reason}"

    def turn(self) -> float:
        """Do what is due, and return how long to sleep."""
        if self._store_outage.pausing:
            return _STANDBY_SLEEP
        try:
            wait = self._work()
        except Conflict:
            return 0.01
        except StorageError as error:
            self._engine.interrupted("the store could not be reached")
            if isinstance(error, DamagedFile):
                with suppress(StorageError):
                    self._replace_damaged_file()
            self._life_sign_at = None
            return min(self._store_outage.failed(error), _STANDBY_SLEEP)
        self._store_outage.recovered()
        return wait

    def join(self) -> None:
        """Show that this beat is alive, and see to it that the right version of the code's schedule is in force."""
        began = self._clock.monotonic()
        if self._own_file and files.is_cut_short(self._own_file):
            self._replace_damaged_file()
        self._now, release = self._membership.show_life(self._sending)
        settled = self._engine.observe(self._now) if self._is_working else True
        self._membership.assert_version(self._now, release, settled)
        self._life_sign_at = began

    def close(self) -> None:
        if not self._store_outage.failures:
            with suppress(StorageError):
                self._membership.leave()
        if self._election is not None:
            self._election.resign()
        self.book.store.close()
        if self._own_file:
            Database.at(self._own_file).close()

    def _replace_damaged_file(self) -> None:
        if self._own_file:
            # Where beats share a file, an empty one may be one that another has just created.
            files.set_aside_if_damaged(self._own_file, empty_is_damaged=self._location.mode == "alone")
            self.book.store.close()

    @property
    def _is_working(self) -> bool:
        return self._sending and not self._broker_outage.failures

    def _work(self) -> float:
        if self._life_sign_at is None or self._clock.monotonic() - self._life_sign_at >= _LIFE_SIGN_INTERVAL:
            self.join()
        if not self._may_send():
            return _STANDBY_SLEEP
        try:
            if self._broker_outage.failures:
                if self._broker_outage.pausing:
                    return _STANDBY_SLEEP
                # Slots stay unclaimed meanwhile, so that afterwards each job's `missed` policy has its say.
                self._courier.check_broker()
                self._broker_outage.recovered()
            wait = self._engine.step()
        except BrokerAway as error:
            self._engine.interrupted("the broker could not be reached")
            return min(self._broker_outage.failed(error), _STANDBY_SLEEP)
        self._retention.tidy(self._now)
        poll = self.book.store.poll_interval
        return poll if wait is None else min(wait, poll)

    def _may_send(self) -> bool:
        if self._election is None:
            return True
        was_sending, self._sending = self._sending, self._election.is_won()
        if self._sending and not was_sending:
            self._engine.interrupted("no beat was sending", self._covered_until(self._election.rival_seen_at))
            self.join()
        return self._sending

    def _covered_until(self, rival_seen_at: float | None) -> int:
        """Until when slots were sent by a beat whose records are not in this machine's file."""
        if rival_seen_at is None:
            return 0
        seen = span(self._clock.time() - (self._clock.monotonic() - rival_seen_at))
        others = [beat for beat in self.book.scan(Presence) if beat.id != self._membership.presence.id]
        return 0 if any(beat.sending_at > seen - 15 * SECOND for beat in others) else seen

    def _note(self, made: list[Plan]) -> None:
        for plan in made:
            if plan.job is not None:
                self._retention.note(plan.job)
                if plan.sends:
                    self._on_sent(plan)
