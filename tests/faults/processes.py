"""Members as real `secagg-fl` processes, with the files that a user would write."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import secagg_fl

_PACKAGE_ROOT = str(Path(secagg_fl.__file__).parent.parent)


async def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        await asyncio.sleep(0.01)
    return value


def write_toml(path, keys):
    def text(value):
        if isinstance(value, dict):
            return "{ " + ", ".join(f"{key} = {text(item)}" for key, item in value.items()) + " }"
        return json.dumps(value)

    path.write_text("".join(f"{key} = {text(value)}\n" for key, value in keys.items()))
    return path


def logged_rounds(out):
    """The whole lines of metrics.jsonl."""
    file = out / "metrics.jsonl"
    return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []


class Command:
    """`secagg-fl worker` or `secagg-fl run` on a file. `with` makes sure that it ends."""

    def __init__(self, file, prefix=(), env=None):
        verb = ["worker", "--until-stdin-closes"] if file.name == "worker.toml" else ["run"]
        self._log = file.with_suffix(".log")
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-m", "secagg_fl", *verb, str(file)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=_PACKAGE_ROOT,
                env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        with self._log.open("rb") as file:
            file.seek(self._log_start)
            return file.read().decode(errors="replace")

    @property
    def has_ended(self):
        return self.process.poll() is not None

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()

    async def says(self, pattern, seconds=240):
        await until(lambda: self.has_ended or re.search(pattern, self.log), seconds)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    async def address(self, seconds=240):
        return (await self.says(r"[Ll]istening on (\S+) for", seconds))[1]

    async def status(self, seconds=240):
        await until(lambda: self.has_ended, seconds)
        return self.process.returncode
