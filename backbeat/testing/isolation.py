"""Keeping a test away from the servers that its app names."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from backbeat.storage.sqlite import Database, url_of

if TYPE_CHECKING:
    from backbeat.app.app import App

ORIGIN = "backbeat.testing"


@contextmanager
def isolated(app: "App") -> Iterator[None]:
    """Make one temporary file the app's broker, result backend and store. An inner block shares the outer one's."""
    if (given := app.conf.given().get("broker_url")) and given.origin == ORIGIN:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="backbeat-", ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "test.backbeat.db")
        places = dict.fromkeys(("broker_url", "result_backend", "beat_store_url"), url_of(path))
        for_other_servers: dict[str, object] = {
            "broker_transport": None,
            "broker_transport_options": {},
            "broker_use_ssl": False,
            "result_backend_transport_options": {},
            "beat_schedule_filename": None,
            "beat_scheduler": "backbeat.beat:PersistentScheduler",
        }
        app.close()
        with app.conf.overridden(ORIGIN, **places, **for_other_servers):
            try:
                yield
            finally:
                app.close()
                Database.at(path).close()
