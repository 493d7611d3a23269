"""A watchdog on `worker.timer`. Run it with: backbeat -A watchdog worker --slow-after 60"""

import logging
import time

from click import Option

from backbeat import App, bootsteps

logger = logging.getLogger(__name__)
app = App("watchdog")
app.user_options["worker"].add(Option(["--slow-after"], default=300.0, help="Seconds after which a task is slow."))


class Watchdog(bootsteps.StartStopStep):
    requires = ("backbeat.worker.components:Timer",)

    def __init__(self, worker, slow_after, **options):
        self.slow_after = slow_after
        self.slow = set()

    def start(self, worker):
        self.entry = worker.timer.call_repeatedly(self.slow_after / 2, self.look, (worker,))

    def stop(self, worker):
        self.entry.cancel()

    def look(self, worker):
        slow = {each.id for each in worker.active_requests if time.time() - each.time_start > self.slow_after}
        for task_id in slow - self.slow:
            logger.warning("Task %s has run for more than %gs.", task_id, self.slow_after)
        self.slow = slow

    def health(self, worker):
        return bootsteps.Health(not self.slow, f"{len(self.slow)} slow tasks")


app.steps["worker"].add(Watchdog)


@app.task
def dawdle(seconds):
    time.sleep(seconds)
