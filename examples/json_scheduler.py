"""A third-party scheduler: its jobs are in a JSON file, which may be edited while beat runs.

    backbeat -A shop beat -S json_scheduler:JsonScheduler -s jobs.json

The file maps names to entries, as `beat_schedule` does: {"poll": {"task": "shop.poll", "schedule": "30s"}}.
Each job's last run is kept beside it, in jobs.json.state.
"""

import json
from datetime import datetime
from pathlib import Path

from backbeat.beat import Scheduler
from backbeat.exceptions import ImproperlyConfigured


class JsonScheduler(Scheduler):
    max_interval = 1  # So that an edit is seen within a second.

    def __init__(self, app, *args, schedule_filename=None, **kwargs):
        self.path = Path(schedule_filename or "jobs.json")
        self.state_path = self.path.with_name(self.path.name + ".state")
        self.text = None
        super().__init__(app, *args, **kwargs)

    def setup_schedule(self):
        try:
            self.read_jobs()
        except (OSError, ValueError) as error:
            raise ImproperlyConfigured(f"{self.path} must be a JSON file of jobs: {error}") from None
        saved = json.loads(self.state_path.read_text()) if self.state_path.exists() else {}
        for name in saved.keys() & self.schedule.keys():
            entry = self.schedule[name]
            entry.last_run_at, entry.total_run_count = datetime.fromisoformat(saved[name][0]), saved[name][1]

    def tick(self):
        try:
            self.read_jobs()
        except (OSError, ValueError) as error:
            self.logger.error("%s cannot be read, so the jobs stay as they were: %s", self.path, error)
        return super().tick()

    def read_jobs(self):
        text = self.path.read_text()
        if text != self.text:
            self.text = text
            self.merge_inplace(json.loads(text))

    def sync(self):
        state = {name: [entry.last_run_at.isoformat(), entry.total_run_count] for name, entry in self.schedule.items()}
        draft = self.state_path.with_suffix(".new")
        draft.write_text(json.dumps(state))
        draft.replace(self.state_path)

    @property
    def info(self):
        return f"jobs from {self.path}"
