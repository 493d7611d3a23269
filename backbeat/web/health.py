"""From every step's verdict to a process's: `/healthz` and `/readyz`."""

import json
from collections.abc import Callable, Mapping
from functools import partial

from backbeat import urls
from backbeat.bootsteps import Health
from backbeat.web.server import Reply

#: Gives each step's verdict by its label. It is called on any thread, and must not wait.
Checkup = Callable[[], Mapping[str, Health]]


def overall(steps: Mapping[str, Health]) -> Health:
    live = all(each.live for each in steps.values())
    faults = [f"{label}: {each.reason or 'not ready'}" for label, each in steps.items() if not _is_well(each)]
    return Health(not faults, urls.mask_within("; ".join(faults)), live)


def routes(name: str, checkup: Checkup) -> dict[str, Callable[[], Reply]]:
    return {"/healthz": partial(_answer, name, checkup, "live"), "/readyz": partial(_answer, name, checkup, "ready")}


def _answer(name: str, checkup: Checkup, asked: str) -> Reply:
    steps = checkup()
    whole = overall(steps)
    passed = getattr(whole, asked)
    report = {
        "status": "ok" if passed else "failing",
        "name": name,
        "live": whole.live,
        "ready": whole.ready,
        "steps": {label: _describe(each) for label, each in steps.items()},
    }
    return Reply(200 if passed else 503, json.dumps(report, indent=2).encode() + b"\n", "application/json")


def _describe(health: Health) -> dict[str, object]:
    return {
        "state": "ok" if _is_well(health) else "not ready" if health.live else "stuck",
        "reason": urls.mask_within(str(health.reason)),
        "live": bool(health.live),
        "ready": _is_well(health),
    }


def _is_well(health: Health) -> bool:
    return bool(health.ready and health.live)
