"""`secagg-fl prune`, on the folders that real jobs leave."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import secagg_fl as fl
from secagg_fl.cli import main
from secagg_fl.runs.site_runs import StoredRun
from tests.federation import linear, rows

STORED = Path(__file__).parents[1] / "releases/stored/a/runs/d-2f0fb0b41a587f52"
STATEFUL = fl.ModelConfig(linear(), keep_local="bias")


@pytest.fixture
async def three(federation):
    return await federation.start({name: rows(12, seed) for seed, name in enumerate("abc")})


@pytest.fixture
def site(tmp_path):
    return tmp_path / "a"


def prune(*arguments, status=0):
    result = CliRunner().invoke(main, ["prune", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def age(folder, days):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - days * 86400,) * 2)


def interrupt(record):
    raise KeyError


async def test_it_lists_and_then_removes_only_old_runs(three, site):
    await three.fit(fl.ModelConfig(linear()), rounds=2)
    (old,) = (site / "runs").iterdir()
    age(old, 40)
    await three.fit(fl.ModelConfig(linear()))
    (site / "ledger.json").write_text("spent")
    before = files(site)

    row = prune(site / "worker.toml").splitlines()[1].split()
    size = sum(path.stat().st_size for path in old.rglob("*") if path.is_file())
    assert row[:7] == [old.name, "d", "hub", old.name[2:10], "2", "yes", "no"]
    assert row[7] == time.strftime("%Y-%m-%d", time.localtime((old / "job.json").stat().st_mtime))
    assert row[9:] == [f"{size / 1000:.1f}", "kB"]
    assert "would remove" in prune(site, "--older-than", 30, "--dry-run")
    assert "No run is that old" in prune(site, "--older-than", 50)
    assert "does not name one run" in prune(site, old.name, "../ledger.json", status=2)
    assert files(site) == before

    prune(site, "--older-than", 30)
    assert not old.exists() and files(site) == {name for name in before if old.name not in name}
    logged = [json.loads(line) for line in (site / "audit.jsonl").read_text().splitlines()]
    assert [line["runs"] for line in logged if line["event"] == "prune"] == [[old.name]]


async def test_a_run_ends_the_same_though_it_is_pruned_after_every_round_and_when_finished(three, site):
    def prune_all(record):
        assert "it has not finished" in prune(site, "--older-than", 0, "--with-state")
        assert not list(site.glob("runs/*/*.safetensors"))

    out = site.parent / "out"
    await three.fit(STATEFUL, rounds=2, out=out, on_round=prune_all)
    (run,) = (site / "runs").iterdir()
    assert "--with-state removes that" in prune(site, run.name[2:10])
    await three.fit(STATEFUL, rounds=4, out=out, on_round=prune_all)
    pruned = fl.load(run).state_dict()
    prune(site, run, "--with-state")
    assert not run.exists()

    await three.fit(STATEFUL, rounds=4)
    torch.testing.assert_close(fl.load(*(site / "runs").iterdir()).state_dict(), pruned, atol=0, rtol=0)


async def test_a_finished_run_that_goes_on_keeps_its_state_whatever_was_read_before(three, site):
    await three.fit(STATEFUL, out=(out := site.parent / "out"))
    (run,) = (site / "runs").iterdir()
    listed, note = StoredRun.read(run), (run / "job.json").read_bytes()
    with pytest.raises(KeyError):
        await three.fit(STATEFUL, rounds=3, out=out, on_round=interrupt)

    assert listed.is_finished and not listed.remove(with_state=True)
    (run / "job.json").write_bytes(note)  # as if the disk had been full
    prune(site, run.name, "--with-state")
    assert (await three.fit(STATEFUL, rounds=3, out=out)).history[-1]["dropped"] == {}


def test_old_and_further_coordinators_folders_lose_only_a_workers_own_files(site, tmp_path):
    fl.init(site)
    runs, elsewhere = site / "runs", shutil.copytree(STORED, tmp_path / "elsewhere" / STORED.name)
    for name in (
        STORED.name,
        f"other/{STORED.name}",
        "e-0123456789abcdef",
        "out-0123456789abcdef",
        "example",
    ):
        shutil.copytree(STORED, runs / name)
    shutil.rmtree(runs / "e-0123456789abcdef/state")
    (runs / "e-0123456789abcdef/ledger.json").write_text("put here by mistake")
    (runs / "out-0123456789abcdef/checkpoint.safetensors").touch()
    (runs / "linked-0123456789abcdef").symlink_to(elsewhere)
    (runs / "linked").symlink_to(elsewhere.parent)
    (runs / STORED.name / "tensorboard").symlink_to(elsewhere)
    before = files(runs)

    found = {line.split()[0]: line.split()[1:7] for line in prune(site).splitlines()[1:-2]}
    assert found.keys() == {STORED.name, f"other/{STORED.name}", "e-0123456789abcdef"}
    assert found[f"other/{STORED.name}"] == ["d", "unknown", "2f0fb0b4", "2", "unknown", "yes"]
    assert "does not name one run" in prune(site, "2f0fb0b4", status=2)
    prune(site, "--older-than", 0, "--with-state")

    models = [f"{name}.safetensors" for name in ("model", "architecture", "trained")]
    assert before - files(runs) == {f"{run}/{name}" for run in found for name in models}
    assert files(elsewhere) == files(STORED)


def test_nothing_goes_that_the_audit_log_cannot_record(site):
    assert "not a site's folder" in prune(site, status=2)
    fl.init(site)
    assert "no runs" in prune(site)
    run = shutil.copytree(STORED, site / "runs" / STORED.name)
    (site / "audit.jsonl").mkdir()
    assert "Nothing was removed" in prune(site, run.name, status=2)
    assert files(run) == files(STORED)


def test_it_imports_no_torch(site):
    fl.init(site)
    shutil.copytree(STORED, site / "runs" / STORED.name)
    command = [sys.executable, "-X", "importtime", "-m", "secagg_fl", "prune", site, "--older-than", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert "removed" in done.stdout and "filelock" in done.stderr and " torch" not in done.stderr
