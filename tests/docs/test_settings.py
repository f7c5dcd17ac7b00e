"""Each TOML block in the manual is held against the classes that read the real files."""

import re
import tomllib

import pytest

from secagg_fl.coordinator.job_file import read_job
from secagg_fl.coordinator.study.settings import StudyFile
from secagg_fl.data.options import Source
from secagg_fl.simulation.settings import SimulationSettings
from secagg_fl.worker.settings import WorkerSettings
from secagg_fl.worker.site import budgets_of
from tests.docs.pages import PAGES, blocks

ADDRESSES = [f"127.0.0.1:{port}" for port in range(8701, 8721)]


def parts():
    """A block may show both files, each under a comment that names it."""
    for page in PAGES:
        for block in blocks(page, "toml"):
            for text in filter(None, re.split(r"(?m)^(?=# (?:job|worker)\.toml)", block.text)):
                yield pytest.param(text, id=block.place)


def check_worker(values):
    link = {} if "connect" in values else {"listen": ADDRESSES[0]}
    rest = {"coordinator": "hub", "datasets": {"d": {"train": "train.npz"}}, **link}
    settings = WorkerSettings.checked(rest | values)
    for source in settings.datasets.values():
        Source.checked({key: value for key, value in source.items() if key != "budget"})
    budgets_of(settings)


def check_job(values, folder, monkeypatch):
    """What a fragment leaves out is filled in, and the files that it names are made."""
    values = {"workers": ADDRESSES, "dataset": "d", "rounds": 1} | values
    values["config"] = {"model": "linear"} | values.get("config", {})
    (folder / "workers.csv").write_text("\n".join(ADDRESSES))
    if own := re.fullmatch(r"(\w+\.py):(\w+)", str(values["config"]["model"])):
        (folder / own[1]).write_text(f"import torch\n{own[2]} = lambda: torch.nn.Linear(2, 2)\n")
    if own := re.fullmatch(r"(\w+\.py):(\w+)", values.get("strategy", "")):
        code = f"import secagg_fl\nclass {own[2]}(secagg_fl.Strategy):\n    def __init__(self, **_): pass\n"
        (folder / own[1]).write_text(code)
    monkeypatch.setattr("secagg_fl.settings.read_toml", lambda _: values)
    job = read_job(folder / "job.toml", simulated="simulation" in values)
    if job.simulation is not None:
        SimulationSettings.checked({"sites": 3} | job.simulation)


@pytest.mark.parametrize("text", list(parts()))
def test_a_toml_block_holds_only_valid_settings(text, tmp_path, monkeypatch):
    values = tomllib.loads(text)
    if "analyses" in values:
        StudyFile.checked(values)
    elif not text.startswith("# job.toml") and values.keys() <= WorkerSettings.model_fields.keys():
        check_worker(values)
    else:
        check_job(values, tmp_path, monkeypatch)
