"""Every built-in method against release 0.2: its results, its workers, and the runs that it stored."""

import json
import shutil
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

import secagg_fl as fl
from tests.federation import make_members
from tests.releases import jobs
from tests.releases.history import python_with

# Three rounds of each job, as 0.2 left them. Never make it anew: add another beside it.
STORED = Path(__file__).with_name("stored_methods")
ROUNDS = 4


def members(root):
    make_members(root, [jobs.HUB, *jobs.SITES])
    return root


def without_newer_scores(text):
    newer = ("specificity", "npv", "brier", "intervals")
    return json.loads(text, object_hook=lambda found: {k: v for k, v in found.items() if k not in newer})


def contents(out):
    """All that a run holds, but for its id, its release, its times, and the counts and scores added since."""
    with safe_open(out / "checkpoint.safetensors", "np") as file:
        header = without_newer_scores(file.metadata()["secagg_fl"])
        tensors = {name: file.get_tensor(name) for name in set(file.keys()) - {"history"}}
    history = [without_newer_scores(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    apart = dict.fromkeys(["seconds", "bytes", "rows"])
    return {
        "model": save(load_file(out / "model.safetensors")),  # without its checksum
        "tensors": {name: (array.shape, array.dtype, array.tobytes()) for name, array in tensors.items()},
        "header": header
        | {"run": None, "digest": None, "job": header["job"] | {"traced_by": None, "shapes": None}},
        "history": [record | apart | {"phases": list(record["phases"])} for record in history],
    }


async def run_every_job(root, addresses):
    for name in jobs.JOBS:
        await jobs.run_job(name, root, addresses, ROUNDS, root / "runs" / name)


@pytest.mark.timeout(900)
@pytest.mark.slow
async def test_every_method_gives_the_same_bytes_whichever_release_each_side_runs(tmp_path):
    old, new, old_sites = (members(tmp_path / name) for name in ("old", "new", "old sites"))
    with (
        python_with("0.2", old, jobs.__file__, "run", old, ROUNDS) as all_old,
        python_with("0.2", old_sites, jobs.__file__, "serve", old_sites) as serving,
    ):
        async with AsyncExitStack() as stack:
            await run_every_job(new, await jobs.open_sites(new, stack))
        package, *addresses = serving.stdout.readline().rstrip("\n").split("\t")
        assert Path(package).is_relative_to(old_sites)
        await run_every_job(old_sites, addresses)
        assert all_old.wait(200) == 0
        assert all_old.stdout.readline().startswith(str(old))

    for name in jobs.JOBS:
        expected = contents(old / "runs" / name)
        assert contents(new / "runs" / name) == expected, name
        assert contents(old_sites / "runs" / name) == expected, name


@pytest.mark.parametrize("name", jobs.JOBS)
async def test_a_stored_run_goes_on_as_if_it_had_never_stopped(tmp_path, name):
    shutil.copytree(STORED, members(tmp_path), dirs_exist_ok=True)
    out = tmp_path / "runs" / name
    with safe_open(out / "checkpoint.safetensors", "np") as file:
        assert json.loads(file.metadata()["secagg_fl"])["round"] == 3

    async with AsyncExitStack() as stack:
        addresses = await jobs.open_sites(tmp_path, stack)
        resumed = await jobs.run_job(name, tmp_path, addresses, ROUNDS, out)
        unbroken = await jobs.run_job(name, tmp_path, addresses, ROUNDS, None)

    # Another machine stored it, and at 16 bits its last digits decide how an update is rounded.
    near = {"atol": 1e-3 if name == "fedprox" else 2e-5, "rtol": 0}
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), **near)
    assert [r["workers"] for r in resumed.history] == [r["workers"] for r in unbroken.history]


class Branching(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x if x.dim() == 2 else x.flatten(1))


@pytest.mark.slow
async def test_its_workers_are_told_to_upgrade_for_what_they_cannot_run(tmp_path):
    linear, example = torch.nn.Linear(5, 3), torch.ones(2, 5)
    newer = [
        (fl.ModelConfig(Branching(5, 3), example=example), {"dataset": "tensors"}),
        (fl.ModelConfig(linear, loss=torch.nn.CrossEntropyLoss()), {"dataset": "tensors"}),
        (fl.ModelConfig(linear, clip_norm=1), {"dataset": "tensors"}),
        (fl.ModelConfig("linear"), {"dataset": "table", "where": "1 > 0"}),
    ]
    with python_with("0.2", members(tmp_path), jobs.__file__, "serve", tmp_path) as serving:
        _, *addresses = serving.stdout.readline().rstrip("\n").split("\t")
        async with fl.Coordinator(tmp_path / jobs.HUB, addresses) as coordinator:
            for config, keys in newer:
                with pytest.raises(fl.JobError, match="upgrade"):
                    await coordinator.fit(config, rounds=1, rejoin_timeout=0, **keys)
