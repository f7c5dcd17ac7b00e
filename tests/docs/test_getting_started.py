"""Follows both tutorials, the Python one with real processes. Only the port differs from the pages."""

import csv
import glob
import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack, closing, redirect_stdout
from pathlib import Path

import pytest

import secagg_fl as fl
from tests.cli.commands import PATIENCE, REPOSITORY, SECAGG_FL, cli, metrics_in, wait_until
from tests.cli.sites import Sites, free_address
from tests.docs.pages import blocks

SPREADSHEETS, PYTHON = "docs/tutorials/spreadsheets.md", "docs/tutorials/python.md"
SITES = ("clinic-a", "clinic-b", "clinic-c")
ENVIRONMENT = {"PYTHONUTF8": "1", "OMP_NUM_THREADS": "1", "no_proxy": "*"}


def run_script(file, *arguments):
    """The reader's own scripts run in this process: each would spend seconds on its imports."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        patch.setattr(sys, "argv", [file, *arguments])
        patch.syspath_prepend(Path(file).resolve().parent)
        patch.delitem(sys.modules, "net", raising=False)
        try:
            runpy.run_path(file, run_name="__main__")
        finally:
            sys.modules.pop("net", None)
    return printed.getvalue()


class Reader:
    """Does what the page says, in the working folder."""

    def __init__(self):
        self.address = free_address()
        self.printed = {}  # by command
        self._workers = {}  # by log

    def follow(self, page, steps):
        for block in blocks(page):
            if not block.heading.startswith(tuple(f"{step}." for step in steps)):
                continue
            text = block.text.replace("127.0.0.1:8700", self.address)
            if block.language == "sh":
                for line in text.splitlines():
                    self.type(line)
            elif block.language:
                self._save(re.findall(r"`([\w/-]+\.(?:py|toml))`", block.lead)[-1], text)

    def _save(self, name, text):
        for file in [f"{site}/worker.toml" for site in SITES] if name.endswith("worker.toml") else [name]:
            Path(file).write_text(text, encoding="utf-8")

    def type(self, line):
        words = [name for word in shlex.split(line) for name in sorted(glob.glob(word)) or [word]]  # noqa: PTH207
        match words:
            case []:
                pass
            case ["mkdir", folder]:
                Path(folder).mkdir()
            case ["cp", *files, folder]:
                for file in files:
                    shutil.copy(file, folder)
            case ["secagg-fl", "worker", file]:
                self._start(file)
            case ["secagg-fl", "join", site, *arguments]:  # the flag stands in for pasting at the prompt
                pasted = re.findall(r"(?m)^fingerprint +(\S+)", "".join(self.printed.values()))[-1]
                self._run(["join", site, *(a for a in arguments if a != "--start"), "--fingerprint", pasted])
                if "--start" in arguments:  # tests/cli/test_join.py starts real processes that way
                    self._start(f"{site}/worker.toml")
            case ["secagg-fl", *arguments]:
                self.printed[line] = self._run(arguments)
            case ["python", *arguments]:
                self.printed[line] = run_script(*arguments)
            case _:
                pytest.fail(f"the page has a command that this test cannot follow: {line}")

    def _start(self, file):
        log = Path(file).with_suffix(".log")
        with log.open("wb") as output:
            command = [*SECAGG_FL, "worker", file]
            self._workers[log] = subprocess.Popen(command, stdout=output, stderr=output)

    def _run(self, arguments):
        wait_until(self._workers_are_ready, "the workers")
        command = [*SECAGG_FL, *arguments]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=PATIENCE)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def _workers_are_ready(self):
        logs = {log: log.read_text(encoding="utf-8") for log in self._workers}
        assert all(worker.poll() is None for worker in self._workers.values()), logs
        return all("ready" in text for text in logs.values())

    def close(self):
        for worker in self._workers.values():
            worker.kill()
            worker.wait(PATIENCE)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def reader(folder):
    made = Reader()
    yield made
    made.close()


@pytest.mark.slow
def test_the_numbered_steps_train_a_model_that_reads_digits(reader):
    reader.follow(SPREADSHEETS, [2, 3])  # step 1 is the installation
    reader.follow(PYTHON, range(1, 10))

    run = Path("hub/runs/digits")
    assert "would run with all 3 sites" in reader.printed["secagg-fl check hub/job.toml"]
    assert metrics_in(run)[-1]["test"]["accuracy"] == pytest.approx(0.97, abs=0.02)
    assert (run / "report.html").exists()
    predicted, real = reader.printed["python hub/predict.py"].strip().split(" should be ")
    assert predicted == real


class QuickReader(Reader):
    """Runs the commands and workers in this process, since a real one takes seconds to import torch."""

    def __init__(self, sites):
        super().__init__()
        self._sites, self._serving = sites, AsyncExitStack()

    def _start(self, file):
        self._sites.do(self._serving.enter_async_context(fl.Worker.from_file(file)))

    def _run(self, arguments):
        result = cli(*arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    def close(self):
        self._sites.do(self._serving.aclose())


def test_the_steps_with_no_code_train_on_spreadsheets(folder):
    tables = re.search(r"cp -r (\S+)", blocks(SPREADSHEETS, "sh")[0].text)[1]
    shutil.copytree(REPOSITORY / tables, Path.cwd(), dirs_exist_ok=True)

    with closing(Sites(Path.cwd())) as sites, closing(QuickReader(sites)) as reader:
        reader.follow(SPREADSHEETS, range(2, 10))

    assert "blood_pressure" in reader.printed["secagg-fl stats hub/job.toml"]
    rows = csv.DictReader(io.StringIO(list(reader.printed.values())[-1]))
    assert [row["prediction"] for row in rows] == ["ill", "well"]
    assert Path("hub/runs/patients/report.html").exists()
