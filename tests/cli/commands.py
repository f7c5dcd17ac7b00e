"""Running the commands, in this process or as real ones."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from secagg_fl.cli import main

REPOSITORY = Path(__file__).parents[2]
SECAGG_FL = [sys.executable, "-m", "secagg_fl"]
PATIENCE = 240

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs Unix signals or file modes")


def cli(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def assert_refused(result, *parts, status=2):
    """One message, which has all the parts."""
    assert result.exit_code == status, result.output
    assert result.stderr.count("error: ") == 1
    assert "Traceback" not in result.output
    message = result.stderr.partition("error: ")[2]
    for part in parts:
        assert part in message


def save_rows(path, count, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 5)).astype(np.float32)
    np.savez(path, x=x, y=x[:, :3].argmax(1))


def metrics_in(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.05)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Program:
    """A real process in a group of its own, as a shell would start it, with a private temporary folder."""

    def __init__(self, command, folder):
        self.temporary, self._log = folder / "tmp", folder / "output.txt"
        self.temporary.mkdir(parents=True)
        environment = os.environ | {"TMPDIR": str(self.temporary), "PYTHONUTF8": "1", "no_proxy": "*"}
        environment.pop("TORCHINDUCTOR_CACHE_DIR", None)  # torch sets it in this process
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        self.children = set()

    @property
    def output(self):
        return self._log.read_text(encoding="utf-8")

    def wait_for(self, text="", children=0):
        def has_happened():
            assert self.process.poll() is None, self.output
            seen = text in self.output
            self.children.update(psutil.Process(self.process.pid).children(recursive=True))
            return seen and len(self.children) >= children

        wait_until(has_happened, repr(text))

    def finish(self):
        return self.process.wait(PATIENCE)

    def survivors(self):
        return [child for child in self.children if is_running(child)]

    def close(self):
        for process in (self.process, *self.survivors()):
            process.kill()
        self.finish()
