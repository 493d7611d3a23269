"""What a result backend does by itself: counting a chord's members, and forgetting."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from backbeat import App
from backbeat.backends.chords import Count
from tests.support import wait_until

BACKENDS = ["embedded", *(pytest.param(each, marks=pytest.mark.server) for each in ("redis", "postgres"))]


@pytest.fixture(scope="module", params=BACKENDS)
def fleet(request, make_fleet):
    with make_fleet("embedded", request.param) as fleet:
        yield fleet


def test_exactly_one_of_many_racing_counts_gets_the_entries(fleet):
    with App(backend=fleet.backend, set_as_current=False, home=str(fleet.path)) as app:
        backend = app.backend
        for seed in range(5):
            arrivals = list(range(10)) * 2
            random.Random(seed).shuffle(arrivals)
            backend.open_chord(f"race{seed}", 10, afresh=True)

            def count(n, seed=seed):
                return backend.count_member(f"race{seed}", f"member{n}", n, b"%d" % n)

            with ThreadPoolExecutor(4) as threads:
                answers = [each for each in threads.map(count, arrivals) if not isinstance(each, Count)]
            assert answers == [[b"%d" % n for n in range(10)]]
            backend.close_chord(f"race{seed}")
            assert count(0) is Count.NOTHING_TO_DO


def test_results_expire_and_a_late_revocation_changes_none(fleet):
    with App(backend=fleet.backend, set_as_current=False, home=str(fleet.path)) as app:
        app.backend.store_result("done", 1, "SUCCESS")
        app.backend.mark_as_revoked(["done", "waiting"])
        assert [app.AsyncResult(each).state for each in ("done", "waiting")] == ["SUCCESS", "REVOKED"]
        app.conf.result_expires = 0.05
        app.backend.store_result("brief", 1, "SUCCESS")
        wait_until(lambda: app.AsyncResult("brief").state == "PENDING")
        app.backend.cleanup()
        assert (
            app.backend.supports_autoexpire
            or app.backend.query("SELECT 1 FROM {results} WHERE key LIKE ?", ["%brief"]) == []
        )
        assert app.AsyncResult("done").result == 1
