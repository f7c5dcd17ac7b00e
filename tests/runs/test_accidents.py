"""Stored runs after a deletion, a wrong restore, a kill, a flipped bit, or with a reader in the way."""

import configparser
import errno
import json
import logging
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import secagg_fl as fl
from secagg_fl import files
from secagg_fl.coordinator.fit.job import Job
from secagg_fl.coordinator.study.sites import FixedSites
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.runs import folder, site_runs
from secagg_fl.runs.site_folder import LocalState, RunStore
from tests.faults.processes import logged_rounds
from tests.federation import linear, rows
from tests.runs.test_run_folder import contents
from tests.studies.pooled import sources
from tests.studies.test_study import ANY, FOUR, study

DATA = {name: (rows(12, seed), rows(9, 9)) for seed, name in enumerate("abc")}


@pytest.fixture
async def sites(federation):
    return await federation.start(DATA)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def job(**fields):
    return fl.ModelConfig(linear(), **fields)


def assert_equal(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=0, rtol=0)


def each_flip(file):
    whole = file.read_bytes()
    for at in range(0, len(whole)):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        yield at
    file.write_bytes(whole)


def flip_last_bit(file):
    file.write_bytes((data := file.read_bytes())[:-1] + bytes([data[-1] ^ 1]))


def empty(out):
    for path in out.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def worse_after_round_1(number):
    return {"optimizer_args": {"lr": 0.2, "maximize": number > 1}}


@pytest.mark.parametrize(
    "fields", [{"scaffold": True}, pytest.param({"keep_local": "bias"}, marks=pytest.mark.slow)]
)
async def test_an_old_checkpoint_names_the_rounds_held_and_each_way_on_works(sites, out, tmp_path, fields):
    await sites.fit(job(**fields), rounds=1, out=out)
    old = (out / "checkpoint.safetensors").read_bytes()
    for name in DATA:
        shutil.copytree(tmp_path / name / "runs", tmp_path / "backup" / name / "runs")
    fourth = await sites.fit(job(**fields), rounds=4, out=out)
    (out / "checkpoint.safetensors").write_bytes(old)

    with pytest.raises(fl.JobError, match="from round 3 and 4, and not from round 1") as refusal:
        await sites.fit(job(**fields), rounds=4, out=out)

    assert "Run the same job again" not in str(refusal.value)
    assert_equal(fl.load(out / "checkpoints/round-0004.safetensors"), fourth.model)
    assert (await sites.fit(job(**fields), start_from=out)).history[0]["workers"] == list(DATA)
    shutil.copytree(tmp_path / "backup", tmp_path, dirs_exist_ok=True)
    assert_equal((await sites.fit(job(**fields), rounds=4, out=out)).model, fourth.model)


async def test_the_best_model_of_a_round_after_a_restored_checkpoint_is_not_passed_off(sites, out, capsys):
    keys = {"out": out, "keep_best": True}
    await sites.fit(job(), rounds=2, config_for_round=worse_after_round_1, **keys)
    old = (out / "checkpoint.safetensors").read_bytes()
    later = await sites.fit(job(), rounds=4, config_for_round=lambda _: {"optimizer_args": {"lr": 1}}, **keys)
    (out / "checkpoint.safetensors").write_bytes(old)

    assert (await sites.fit(job(), rounds=2, **keys)).best is None
    assert "the best model, of round 1, is lost" in "".join(capsys.readouterr())
    assert_equal(fl.load(out / "best-set-aside.safetensors"), later.best)


@pytest.mark.parametrize(("lose", "after"), [(shutil.rmtree, 2), (empty, 2), (shutil.rmtree, 3)])
async def test_a_deleted_out_is_written_again(sites, out, tmp_path, capsys, lose, after):
    keys = {
        "rounds": 3,
        "keep_best": True,
        "server_optimizer": "Adam",
        "config_for_round": worse_after_round_1,
    }
    await sites.fit(job(), out=tmp_path / "kept", **keys)

    result = await sites.fit(job(), out=out, on_round=lambda r: r["round"] == after and lose(out), **keys)

    assert "have been written again" in "".join(capsys.readouterr())
    found, expected = contents(out), contents(tmp_path / "kept")
    assert found.keys() == expected.keys() and logged_rounds(out) == result.history
    assert all(found[name] == expected[name] for name in ("model.safetensors", "best.safetensors"))
    assert len((await sites.fit(job(), out=out, **keys | {"rounds": 4})).history) == 4


async def test_so_is_one_that_is_deleted_in_the_middle_of_a_save(sites, out, monkeypatch):
    write, calls = folder.checkpoint.write, iter(range(100))

    def deleting(*arguments):
        if next(calls) == 2:
            shutil.rmtree(out, ignore_errors=True)
        write(*arguments)

    monkeypatch.setattr(folder.checkpoint, "write", deleting)
    result = await sites.fit(job(), rounds=2, out=out)
    assert logged_rounds(out) == result.history
    assert_equal(fl.load(out), result.model)


async def test_a_job_that_then_fails_has_saved_the_round_that_it_names(sites, out):
    async def lose_both(record):
        shutil.rmtree(out)
        await sites.stop("a")

    with pytest.raises(fl.JobError, match="Round 1 is saved"):
        await sites.fit(job(), rounds=2, out=out, on_round=lose_both, rejoin_timeout=0)
    assert len(folder.checkpoint.read(out / "checkpoint.safetensors").state.history) == 1


async def test_a_half_finished_round_is_never_written_as_the_one_before(sites, out, monkeypatch, capsys):
    async def fail_after_a_step(self):
        shutil.rmtree(out)
        self._run.model.values["bias"] += 1
        raise fl.JobError("interrupted")

    monkeypatch.setattr(Job, "_deliver", fail_after_a_step)
    with pytest.raises(fl.JobError, match="interrupted"):
        await sites.fit(job(), out=out)
    assert "cannot be written again" in "".join(capsys.readouterr())
    assert not out.exists()


async def test_a_deleted_out_that_another_job_has_taken_is_left_to_it(sites, out):
    rival = FileLock(out / ".lock", blocking=False)

    def take(record):
        shutil.rmtree(out)
        rival.acquire()

    with pytest.raises(fl.JobError, match="deleted during the job, and now another coordinator"):
        await sites.fit(job(), rounds=2, out=out, on_round=take)
    rival.release()
    assert [path.name for path in out.iterdir()] == [".lock"]


KILLED_WHILE_SAVING = """
import os, resource, signal, sys, numpy, safetensors.numpy
from pathlib import Path
from secagg_fl.files import replacing
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
with replacing(Path(sys.argv[1])) as partial:
    safetensors.numpy.save_file({"w": numpy.ones(1000)}, partial)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGXFSZ")
async def test_a_start_removes_what_a_kill_left_but_not_what_is_being_written(sites, tmp_path, monkeypatch):
    await sites.fit(job(keep_local="bias"))
    await sites.stop("a")
    site, before = tmp_path / "a", contents(tmp_path / "a").keys()
    (run,) = (site / "runs").iterdir()
    killed = subprocess.run([sys.executable, "-B", "-c", KILLED_WHILE_SAVING, run / "state/next"], timeout=60)
    assert killed.returncode < 0 and contents(site).keys() > before
    for old in (run / ".trained.safetensors.partial", site / ".teams.json.partial"):
        old.write_bytes(b"half")
        os.utime(old, (0, 0))
    (site / "trust/.new.crt.partial").write_bytes(b"half")

    monkeypatch.setattr(site_runs, "LOCK_SECONDS", 0)
    with site_runs.lock_of(run):
        site_runs.clean_up(site)
    assert (run / ".trained.safetensors.partial").exists()
    await sites.add("a", DATA["a"])
    kept = {name for name in contents(site) if not name.startswith("status")}
    assert kept == before | {str(Path("trust/.new.crt.partial"))}


def test_no_flipped_bit_in_a_sites_files_is_taken_for_other_values(tmp_path):
    store = RunStore(tmp_path / "runs/d", logging.getLogger(__name__))
    tensors = {"w": torch.rand(2, 2), "step": torch.tensor(3), "half": torch.rand(2).bfloat16()}
    store.write_state(1, LocalState(tensors, b"task", b"lineage"), 0)
    store.write_trained({"w": tensors["w"].numpy()}, 1, ["w"])
    for _ in each_flip(store.path / "state/round-1.safetensors"):
        try:
            state = store.read_state(1)
        except Refusal as refusal:
            assert refusal.code == Code.DAMAGED_STATE
        else:
            torch.testing.assert_close(state.tensors, tensors, atol=0, rtol=0)
            assert state[1:] == (b"task", b"lineage")
    for _ in each_flip(store.path / "trained.safetensors"):
        with suppress(Refusal):
            assert [values.tobytes() for values in store.read_disclosed()] == [tensors["w"].numpy().tobytes()]
    torch.testing.assert_close(store.read_state(1).tensors, tensors, atol=0, rtol=0)


async def test_damaged_state_and_models_are_refused_as_such(sites, out, tmp_path):
    await sites.fit(job(keep_local="bias"), out=out)
    (run,) = (tmp_path / "a/runs").iterdir()
    flip_last_bit(run / "state/round-1.safetensors")
    with pytest.raises(fl.JobError, match="a: what it kept from its last round is damaged"):
        await sites.fit(job(keep_local="bias"), rounds=2, out=out)
    for file in (run / "architecture.safetensors", out / "model.safetensors"):
        flip_last_bit(file)
        with pytest.raises(fl.SetupError, match="does not match its checksum"):
            fl.load(file.parent)
    with pytest.raises(fl.SetupError, match=r"`start_from`.*does not match its checksum"):
        await sites.fit(job(), start_from=out)


@pytest.fixture
def held(monkeypatch):
    """How many more renames fail, as they do on Windows while the file is open."""
    refusals, replace = [0], Path.replace

    def replace_unless_held(source, target):
        if refusals[0]:
            refusals[0] -= 1
            (error := PermissionError(errno.EACCES, "Access is denied")).winerror = 5
            raise error
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_held)
    return refusals


async def test_a_reader_that_lets_go_costs_no_round(sites, out, held):
    def hold(record):
        held[0] = 3

    result = await sites.fit(job(keep_local="bias"), rounds=2, out=out, on_round=hold)
    assert held == [0] and [record["dropped"] for record in result.history] == [{}, {}]
    assert_equal(fl.load(out), result.model)


def test_one_that_does_not_is_named_and_the_old_file_stays(tmp_path, held, monkeypatch):
    monkeypatch.setattr(files, "RENAME_SECONDS", 0.05)
    (file := tmp_path / "model").write_text("old")
    held[0] = 10**9
    with pytest.raises(PermissionError, match="keeps model open"), files.replacing(file) as partial:
        partial.write_text("new")
    assert contents(tmp_path) == {"model": b"old"}


def test_the_unit_restarts_after_any_status_and_may_write_both_marks():
    text = (Path(__file__).parents[2] / "workers/secagg-fl-worker@.service").read_text()
    (unit := configparser.ConfigParser(strict=False, interpolation=None)).read_string(text)
    service = unit["Service"]
    assert service["Restart"] == "always" and "RestartPreventExitStatus" not in service
    assert unit["Unit"]["StartLimitIntervalSec"] == "0"
    writable = {f"/var/lib/{name}" for name in service["StateDirectory"].split()}
    outside = service["Environment"].removeprefix("SECAGG_FL_MARKS=")
    assert writable == {f"{service['WorkingDirectory']}/trust/.marks", outside}


@pytest.mark.slow
async def test_a_study_whose_out_is_deleted_meanwhile_still_writes_it(federation, out, monkeypatch):
    await federation.start(sources(FOUR, federation.root), **ANY)
    ask = FixedSites.ask

    async def deleting(*arguments):
        shutil.rmtree(out, ignore_errors=True)
        return await ask(*arguments)

    monkeypatch.setattr(FixedSites, "ask", deleting)
    report = await study(federation, out=out)
    assert json.loads((out / "study.json").read_text())["analyses"]["risk"]["rows"] == report["risk"]["rows"]
