"""A user's project in a folder: its modules, the command line, and workers."""

import importlib
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.processes import Process

READY = re.compile(r"\bready\.(\x1b\[0m)?$", re.MULTILINE)


def wait_until_ready(process):
    process.wait_while_running(lambda: READY.search(process.log), "a line ending in 'ready.'")
    return process


class Project:
    """`env` is added to the environment of every process, and of this one from `load` on."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self.env = {}
        self.processes = []
        self._loaded = []
        self._replaced_variables = {}

    def write(self, name, source):
        target = self.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(textwrap.dedent(source).lstrip("\n"))
        # Python would trust stale bytecode after an edit of the same size within the same second.
        shutil.rmtree(target.parent / "__pycache__", ignore_errors=True)
        return target

    def lines(self, name):
        """The complete lines of a file that tasks append to; none if it does not exist yet."""
        try:
            return (self.path / name).read_text().split("\n")[:-1]
        except FileNotFoundError:
            return []

    def load(self, name="shop"):
        """Import one of the project's modules afresh, into this process."""
        for variable, value in self.env.items():
            self._replaced_variables.setdefault(variable, os.environ.get(variable))
            os.environ[variable] = str(value)
        if str(self.path) not in sys.path:
            sys.path.insert(0, str(self.path))
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        self._loaded.append(importlib.import_module(name))
        return self._loaded[-1]

    def run(self, *args, **options):
        """Run `backbeat` with these arguments to its end."""
        return self.python("-m", "backbeat", *args, **options)

    def python(self, *args, env=None, cwd=None, input="", timeout=60):
        """Run Python with these arguments to its end."""
        return subprocess.run(
            [sys.executable, *map(str, args)],
            cwd=cwd or self.path,
            env=self._environment(env),
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def start(self, *args, **options):
        """Start `backbeat` with these arguments."""
        return self.spawn(sys.executable, "-m", "backbeat", *args, **options)

    def spawn(self, *command, env=None, cwd=None, **popen_options):
        """Start any program, such as Celery's worker."""
        log_path = self.path / f"process-{len(self.processes) + 1}.log"
        process = Process(command, log_path, cwd=cwd or self.path, env=self._environment(env), **popen_options)
        self.processes.append(process)
        return process

    def worker(self, *args, app="shop", wait=True, **options):
        worker = self.start("-A", app, "worker", *args, **options)
        return wait_until_ready(worker) if wait else worker

    def beat(self, *args, app="shop", **options):
        beat = self.start("-A", app, "beat", *args, **options)
        beat.wait_for("beat ready.")
        return beat

    def close(self):
        for process in self.processes:
            process.kill()
        try:
            for module in self._loaded:
                if hasattr(module, "app"):
                    module.app.close()
        finally:
            self._undo_loading()

    def _environment(self, extra):
        added = {name: str(value) for name, value in {**self.env, **(extra or {})}.items()}
        return {**os.environ, "PYTHONUNBUFFERED": "1", **added}

    def _undo_loading(self):
        if str(self.path) not in sys.path:
            return
        for name, module in list(sys.modules.items()):
            # Through `vars`, so that a lazy module is not asked for an attribute that it lacks.
            attributes = getattr(module, "__dict__", {})
            location = attributes.get("__file__") or attributes.get("__path__")
            if f"{self.path}{os.sep}" in str(location):
                del sys.modules[name]
        sys.path.remove(str(self.path))
        for variable, value in self._replaced_variables.items():
            if value is None:
                os.environ.pop(variable, None)
            else:
                os.environ[variable] = value
