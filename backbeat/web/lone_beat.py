"""The health of a beat that runs alone, over HTTP and to systemd."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from backbeat import signals, systemd
from backbeat.beat.persistent import PersistentScheduler
from backbeat.bootsteps import Health
from backbeat.bootsteps.progress import health_of
from backbeat.web.census import JobReader
from backbeat.web.endpoint import Endpoint
from backbeat.web.health import overall
from backbeat.wording import cause_of

if TYPE_CHECKING:
    from backbeat.app.app import App
    from backbeat.beat.service import Service

_ASK_EVERY = 2.0


class _Probe:
    """Keeps asking a server, because a beat with nothing due would not notice that it has gone."""

    def __init__(self, ask: Callable[[], object], ended: threading.Event) -> None:
        self.health = Health(False, "it has not answered yet")
        threading.Thread(target=self._run, args=(ask, ended), name="backbeat-probe", daemon=True).start()

    def _run(self, ask: Callable[[], object], ended: threading.Event) -> None:
        while not ended.is_set():
            try:
                ask()
                self.health = Health(True)
            except Exception as error:
                self.health = Health(False, cause_of(error))
            ended.wait(_ASK_EVERY)


class _Vitals:
    def __init__(self, app: "App") -> None:
        self._app = app
        self._service: Service | None = None
        self._probes: dict[str, _Probe] = {}
        self.ended = threading.Event()

    def follow(self, service: "Service") -> None:
        app = self._app
        asks: dict[str, Callable[[], object]] = {"Broker": lambda: app.broker.ping(app.router.declared[0])}
        if isinstance(service.scheduler, PersistentScheduler):
            asks["Store"] = JobReader(app).book.now
        self._probes = {label: _Probe(ask, self.ended) for label, ask in asks.items()}
        self._service = service

    def checkup(self) -> dict[str, Health]:
        assert self._service
        beat = health_of("beat", self._service.seconds_since_tick(), self._app.conf.broker_timeout)
        return {"Beat": beat, **{label: probe.health for label, probe in self._probes.items()}}


@contextmanager
def reporting(app: "App") -> Iterator[None]:
    """Report on the beat that runs in this `with` block."""
    vitals = _Vitals(app)
    reporters: list[Endpoint | systemd.Notifier] = []
    if address := app.conf.beat_http:
        reporters.append(Endpoint(app, address, f"beat@{socket.gethostname()}:{os.getpid()}", vitals.checkup))
    if systemd.is_listening():
        reporters.append(notifier := systemd.Notifier(lambda: overall(vitals.checkup())))

    def on_beat_init(sender: "Service", **_: Any) -> None:
        vitals.follow(sender)
        for reporter in reporters:
            reporter.start()

    with ExitStack() as stack:
        stack.callback(signals.beat_init.disconnect, signals.beat_init.connect(on_beat_init))
        stack.callback(vitals.ended.set)
        for reporter in reporters:
            stack.callback(reporter.stop)
        if systemd.is_listening():
            stack.callback(notifier.stopping)
        yield
