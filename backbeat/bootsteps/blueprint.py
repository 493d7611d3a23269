"""The Blueprint: takes a parent's steps through create, start, close and stop."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, Self

from backbeat.bootsteps.order import Graph, arrange
from backbeat.bootsteps.patience import call_within
from backbeat.bootsteps.steps import Health, Parent, Step, StepReference
from backbeat.exceptions import ImproperlyConfigured

logger = logging.getLogger("backbeat.bootsteps")

#: The values of `Blueprint.state` once it has been started: running, closing, stopped.
RUN, CLOSE, TERMINATE = 1, 2, 3


class Blueprint(Generic[Parent]):
    """Steps in dependency order. A subclass may set `name` and `default_steps`.

    `outer` is a blueprint that outlives this one: its steps satisfy this one's `requires`.
    A step that takes longer than `stop_timeout` seconds to close or stop is left behind.
    """

    name = ""
    default_steps: Collection[StepReference] = ()

    def __init__(
        self,
        steps: Iterable[StepReference] | None = None,
        name: str | None = None,
        on_start: Callable[[], object] | None = None,
        on_close: Callable[[], object] | None = None,
        on_stopped: Callable[[], object] | None = None,
        *,
        outer: "Blueprint[Any] | None" = None,
        stop_timeout: float | None = None,
    ) -> None:
        self.name = name or self.name or type(self).__name__
        self.graph: Graph = arrange(self.name, [*self.default_steps, *(steps or ())], outer.graph if outer else ())
        self.on_start, self.on_close, self.on_stopped = on_start, on_close, on_stopped
        self.stop_timeout = stop_timeout
        #: The labels of steps to leave out, whatever they say themselves.
        self.disabled: Collection[str] = ()
        self.state: int | None = None
        #: Every step in start order; those that `include_if` let in; those that run now.
        self.order: list[Step[Parent]] = []
        self.included: list[Step[Parent]] = []
        self.started: list[Step[Parent]] = []
        self._awaiting_shutdown: list[Step[Parent]] = []

    def apply(self, parent: Parent, **options: Any) -> Self:
        """Make every step, then ask each whether it is wanted and let it create."""
        self.order, self.included = [], []
        for step_class in self.graph:
            with _naming(step_class.label, "__init__"):
                self.order.append(step_class(parent, **options))
        for step in self.order:
            with _naming(step.label, "create"):
                if step.label not in self.disabled and step.include_if(parent):
                    step.obj = step.create(parent)
                    self.included.append(step)
        return self

    def start(self, parent: Parent) -> None:
        """Start the steps. If one raises, those before it are stopped and its error passes on."""
        if self.started:
            return
        self.state = RUN
        if self.on_start:
            self.on_start()
        for step in self.included:
            began = time.monotonic()
            try:
                with _naming(step.label, "start"):
                    step.start(parent)
            except BaseException:
                self.stop(parent, close=False, final=False)
                raise
            self.started.append(step)
            if step not in self._awaiting_shutdown:
                self._awaiting_shutdown.append(step)
            logger.debug("%s: started %s in %.1f ms", self.name, step.label, 1000 * (time.monotonic() - began))

    def register_with_event_loop(self, parent: Parent, hub: Any) -> None:
        """Let the steps that have started join the Hub, if there is one."""
        for step in self.started if hub else ():
            step.register_with_event_loop(parent, hub)

    def close(self, parent: Parent) -> None:
        """Tell the steps, in start order, to take no new work."""
        if self.state == RUN:
            self.state = CLOSE
            if self.on_close:
                self.on_close()
            for step in list(self.started):
                self._wind_down(step, "close", parent)

    def stop(self, parent: Parent, close: bool = True, terminate: bool = False, final: bool = True) -> None:
        """Stop what has started, in reverse order. With `final`, the steps are then shut down."""
        was_running = self.state in (RUN, CLOSE)
        if close:
            self.close(parent)
        while self.started:
            self._wind_down(self.started.pop(), "terminate" if terminate else "stop", parent)
        while final and self._awaiting_shutdown:
            self._wind_down(self._awaiting_shutdown.pop(), "shutdown", parent)
        if was_running:
            self.state = TERMINATE
            if self.on_stopped:
                self.on_stopped()

    def terminate(self, parent: Parent) -> None:
        self.stop(parent, terminate=True)

    def restart(self, parent: Parent) -> None:
        self.stop(parent, close=False, final=False)
        self.start(parent)

    def info(self, parent: Parent) -> dict[str, Any]:
        return {key: value for step in self.included for key, value in (step.info(parent) or {}).items()}

    def health(self, parent: Parent) -> dict[str, Health]:
        """Each included step's verdict, by label."""
        return {step.label: self._health_of(step, parent) for step in self.included}

    def _health_of(self, step: Step[Parent], parent: Parent) -> Health:
        try:
            verdict = step.health(parent)
        except Exception as error:
            verdict = Health(False, f"its health check raised {error!r}")
        if verdict is None:
            verdict = True
        if not isinstance(verdict, Health):
            verdict = Health(*verdict) if isinstance(verdict, tuple) else Health(bool(verdict))
        return Health(False, "not running") if verdict.ready and step not in self.started else verdict

    def _wind_down(self, step: Step[Parent], phase: str, parent: Parent) -> None:
        if getattr(type(step), phase) is getattr(Step, phase) and phase != "terminate":
            return
        seconds = step.stop_timeout or self.stop_timeout
        if not call_within(seconds, partial(self._call_logging_errors, step, phase, parent)):
            logger.error(
                "The step %s did not finish %s within %gs, and is left behind.",
                step.label,
                phase,
                seconds,
            )

    def _call_logging_errors(self, step: Step[Parent], phase: str, parent: Parent) -> None:
        try:
            getattr(step, phase)(parent)
        except Exception:
            logger.exception("The step %s raised in %s; the other steps go on.", step.label, phase)


@contextmanager
def _naming(label: str, phase: str) -> Iterator[None]:
    """Say which step raised, but keep the exception's type: callers tell broker faults by it."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, ImproperlyConfigured):  # Its message says all that is needed.
            error.add_note(f"The step {label} raised this in {phase}.")
        raise
