"""The loop that drives a scheduler."""

import gc
import logging
import select
import threading
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from backbeat import signals
from backbeat.beat.lookup import ENTRY_POINTS, scheduler_class
from backbeat.clock import SYSTEM_CLOCK, Clock
from backbeat.native import Bell

if TYPE_CHECKING:
    from backbeat.app.app import App
    from backbeat.beat.scheduler import Scheduler

logger = logging.getLogger("backbeat.beat")

#: A sleep is taken in parts of this many seconds, between which the wall clock is compared with real time.
_NAP = 0.5
_CLOCK_STEP = 0.25
#: Loading a hundred thousand jobs takes a while, and must not look like being stuck.
TIME_TO_LOAD = 120.0
STARTING = "it is starting"


class Service:
    """Ticks a scheduler until it is stopped. `stop` may be called from any thread, or from a signal handler."""

    #: The class to use when neither the argument nor the setting `beat_scheduler` names one.
    scheduler_cls: Any = None

    def __init__(
        self,
        app: "App",
        max_interval: float | None = None,
        schedule_filename: str | None = None,
        scheduler_cls: Any = None,
        *,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.app = app
        self.max_interval = max_interval or app.conf.beat_max_loop_interval
        self.schedule_filename = schedule_filename or app.conf.beat_schedule_filename
        self.scheduler_cls = scheduler_cls or self.scheduler_cls or app.conf.beat_scheduler
        #: Called whenever the loop shows that it is not stuck.
        self.on_progress: Callable[[], object] = self._note_progress
        #: What kept the latest tick from its work; empty if nothing did.
        self.trouble = STARTING
        self._clock = clock
        self._progress_at = clock.monotonic() + TIME_TO_LOAD
        self._stopping = False
        self._bell: Bell | None = None
        self._idle = threading.Event()
        self._idle.set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.app, self.max_interval, self.schedule_filename, self.scheduler_cls)

    @cached_property
    def scheduler(self) -> "Scheduler":
        return self.get_scheduler()

    def get_scheduler(self, lazy: bool = False, extension_namespace: str = ENTRY_POINTS) -> "Scheduler":
        self.app.finalize()
        kind = scheduler_class(self.scheduler_cls, extension_namespace)
        options: dict[str, Any] = {} if self._clock is SYSTEM_CLOCK else {"clock": self._clock}
        return kind(
            app=self.app, schedule_filename=self.schedule_filename, max_interval=self.max_interval, lazy=lazy, **options
        )

    def settle_in(self) -> None:
        """Set the scheduler up in a process that is beat's alone, and spare the collector its long-lived entries."""
        self.scheduler  # noqa: B018
        gc.freeze()

    def start(self, embedded_process: bool = False) -> None:
        """Run until `stop` is called, and then close the scheduler."""
        self._idle.clear()
        self._bell = bell = Bell()
        try:
            scheduler = self.scheduler
            self.on_progress()
            logger.info("Beat is running.")
            signals.beat_init.send(self)
            if embedded_process:
                signals.beat_embedded_init.send(self)
            while not self._stopping:
                wait = scheduler.tick()
                self.trouble = getattr(scheduler, "_trouble", "")
                self.on_progress()
                if wait and wait > 0:
                    if scheduler.should_sync():
                        scheduler._do_sync()
                    self._sleep(wait, bell)
        except (KeyboardInterrupt, SystemExit):
            self._stopping = True
        finally:
            self._bell = None
            bell.close()
            self.sync()

    def sync(self) -> None:
        """Save the schedule's state, and close the scheduler."""
        try:
            if "scheduler" in vars(self):
                self.scheduler.close()
        finally:
            self._idle.set()

    def stop(self, wait: bool = False) -> None:
        self._stopping = True
        if (bell := self._bell) is not None:
            bell.ring()
        if wait:
            self._idle.wait()

    def seconds_since_tick(self) -> float:
        """How long ago the loop last showed that it is not stuck. A long sleep does not count."""
        return max(self._clock.monotonic() - self._progress_at, 0)

    def _note_progress(self) -> None:
        self._progress_at = self._clock.monotonic()

    def _sleep(self, seconds: float, bell: Bell) -> None:
        clock = self._clock
        began, offset = clock.monotonic(), clock.time() - clock.monotonic()
        while not self._stopping and (left := began + seconds - clock.monotonic()) > 0:
            _wait_for(bell, min(left, _NAP))
            self.on_progress()
            if abs(clock.time() - clock.monotonic() - offset) > _CLOCK_STEP:
                return


def _wait_for(bell: Bell, seconds: float) -> None:
    if hasattr(select, "poll"):  # Unlike `select`, it takes any descriptor; eventlet removes it.
        poller = select.poll()
        poller.register(bell.fileno(), select.POLLIN)
        poller.poll(seconds * 1000)
    else:
        select.select([bell.fileno()], [], [], seconds)
