"""A resource that is opened before the pool and closed after it. Run it with: backbeat -A scratch worker"""

import os
import tempfile
from pathlib import Path

from backbeat import App, bootsteps

app = App("scratch")


class ScratchFolder(bootsteps.Step):
    before = ("backbeat.worker.components:Pool",)

    def start(self, worker):
        self.folder = tempfile.TemporaryDirectory(prefix="scratch-")
        os.environ["SCRATCH"] = self.folder.name  # The pool's children inherit it.

    def stop(self, worker):
        self.folder.cleanup()

    def info(self, worker):
        return {"scratch": self.folder.name}


app.steps["worker"].add(ScratchFolder)


@app.task
def render(name):
    page = Path(os.environ["SCRATCH"], name)
    page.write_text("rendered")
    return str(page)
