"""Installed outside the checkout, with no extras, a worker with beat runs on the embedded broker."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, free_port
from tests.support.project import wait_until_ready


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=170, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_the_checkout(folder):
    """What a commit of the working tree would hold, so that a build leaves nothing in the checkout."""
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def wheel(source):
    run(sys.executable, "-m", "build", "--outdir", source / "dist", source)  # By way of the sdist.
    (built,) = (source / "dist").glob("*.whl")
    return built


def git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "-c", "commit.gpgsign=false", "commit", "--no-verify", "--message", "Snapshot")
    return f"git+{source.as_uri()}"


@pytest.mark.timeout(400)
@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_first_screen_runs(package, project, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source, venv = copy_of_the_checkout(tmp_path / "source"), tmp_path / "venv"
    python, backbeat = venv / "bin" / "python", venv / "bin" / "backbeat"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", package(source))

    (installed,) = venv.glob("lib/*/site-packages/backbeat")
    shipped = {path.relative_to(installed) for path in installed.rglob("*")}
    assert {path.relative_to(source / "backbeat") for path in source.glob("backbeat/**/*")} <= shipped
    assert not {"celery", "redis", "tests", "benchmarks"} & set(os.listdir(installed.parent))
    shutil.rmtree(source)

    shutil.copy(ROOT / "examples/shop.py", project.path)
    worker = wait_until_ready(project.spawn(backbeat, "-A", "shop", "worker", "-B"))

    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    outside = {"cwd": elsewhere, "env": {**os.environ, "PYTHONPATH": str(project.path)}}
    assert run(python, "-c", "import shop; print(shop.add.delay(2, 3).get(timeout=60))", **outside) == "5\n"
    scheduled_job_has_run = '"last": "'
    worker.wait_while_running(
        lambda: scheduled_job_has_run in run(backbeat, "-A", "shop", "schedule", "list", "--json", **outside),
        "a scheduled job to run",
    )
    assert worker.stop() == 0
    assert "Traceback" not in worker.log
    assert list(elsewhere.iterdir()) == []

    without_extra = project.spawn(backbeat, "-A", "shop", "-b", f"redis://127.0.0.1:{free_port()}", "worker")
    assert without_extra.wait() == 2
    assert "[redis]" in without_extra.log
    assert "Traceback" not in without_extra.log
