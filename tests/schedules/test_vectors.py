"""Reference vectors from cronsim, Spring and Celery. They are kept beside the checkout, not in it."""

import json
from datetime import datetime

import pytest

from backbeat.schedules import cron, crontab
from tests.schedules.conftest import VECTORS


def vectors(name):
    lines = [json.loads(line) for line in (VECTORS / f"{name}.jsonl").read_text().splitlines()]
    assert lines
    return lines


@pytest.mark.parametrize("name", ["unix", "spring", "celery", "hard"])
def test_every_vector(name):
    for vector in vectors(name):
        options = {key: vector[key] for key in ("zone", "on_gap", "on_fold") if key in vector}
        schedule = cron(vector["expr"], **options) if "expr" in vector else crontab(**vector["kwargs"], **options)
        after = slot = datetime.fromisoformat(vector["after"])
        slots = [slot := schedule.next_after(slot) for _ in vector["next"]]
        assert [each.isoformat() for each in slots] == vector["next"], vector
        assert schedule.count_between(after, slot) == len(slots), vector
        assert schedule.last_at_or_before(slot) == slot, vector
        assert schedule.describe()


def test_every_invalid_expression_is_refused():
    for vector in vectors("invalid"):
        with pytest.raises(ValueError, match=r"Invalid cron expression .*(field|macro|day of month)"):
            cron(vector["expr"])
