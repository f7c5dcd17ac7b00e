"""The example's own files, served in this process."""

import importlib
import json
import re
import sys
import tomllib

import pandas as pd
import pytest

import secagg_fl as fl
from secagg_fl.data.datasets import load
from tests.cli.commands import REPOSITORY, cli, metrics_in

EXAMPLE, DATA = REPOSITORY / "examples/heart", REPOSITORY.parent / "shared/data/heart"


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    yield importlib.import_module("compare")
    for name in ("compare", "start_sites", "download", "own_formats", "worker_split"):
        del sys.modules[name]


@pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data/heart")
def test_the_four_hospitals_come_close_to_scikit_learn(compare, sites, tmp_path):
    hub, stack = tmp_path / "hub", sites.federation._stack
    compare.lay_out(DATA, tmp_path, hub)
    files = [tmp_path / name / "worker.toml" for name in compare.HOSPITALS]
    workers = [sites.do(stack.enter_async_context(fl.Worker.from_file(file))) for file in files]
    compare.write_addresses(hub, [worker.address for worker in workers])
    (hub / "job.toml").write_text((EXAMPLE / "job.toml").read_text().replace("rounds = 50", "rounds = 20"))

    found = json.loads(cli("stats", hub / "job.toml", "--json").stdout)
    assert (found["rows"], found["classes"]) == (920, {"healthy": 411, "disease": 509})
    assert cli("run", hub / "job.toml").exit_code == 0
    for file in files:
        compare.add_splits(file)
    train, test = map(pd.concat, zip(*(compare.split(file.parent, 0) for file in files), strict=True))
    ours, pooled = metrics_in(hub / "runs/heart")[-1]["test"], compare.scikit_learn(train, test)
    assert ours["examples"] == len(test)
    assert ours["accuracy"] == pytest.approx(pooled["accuracy"], abs=0.015)
    assert ours["auroc"] == pytest.approx(pooled["auroc"], abs=0.01)
    assert ",made-up B,disease," in cli("predict", hub / "runs/heart", EXAMPLE / "new_patients.csv").stdout


def test_a_download_with_the_wrong_checksum_is_not_kept(compare, tmp_path):
    (tmp_path / "processed.cleveland.data").write_text("1,2,3")
    with pytest.raises(fl.JobError, match="its checksum is wrong"):
        compare.download(tmp_path / "kept", tmp_path.as_uri())
    assert not (tmp_path / "kept").exists()


@pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data/heart")
def test_scikit_learn_is_scored_on_the_very_rows_that_the_workers_test_on(compare, tmp_path):
    compare.lay_out(DATA, tmp_path, tmp_path / "hub")
    for folder in (tmp_path / name for name in compare.HOSPITALS):
        compare.add_splits(folder / "worker.toml")
        datasets = tomllib.loads((folder / "worker.toml").read_text())["datasets"]
        for seed in compare.SEEDS:
            lines = load(datasets[f"heart-{seed}"], folder, "heart").test.origins
            assert list(compare.split(folder, seed)[1].index + 1) == list(lines)


@pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data/heart")
def test_four_formats_with_their_own_names_and_codes_give_the_model_of_the_clean_files(
    compare, sites, tmp_path
):
    hub, stack = tmp_path / "hub", sites.federation._stack
    compare.lay_out(DATA, tmp_path, hub)
    sys.modules["own_formats"].add_own_formats(tmp_path)
    files = [tmp_path / name / "worker.toml" for name in compare.HOSPITALS]
    workers = [sites.do(stack.enter_async_context(fl.Worker.from_file(file))) for file in files]
    compare.write_addresses(hub, [worker.address for worker in workers])
    job = (EXAMPLE / "selection.toml").read_text().replace("rounds = 50", "rounds = 5")

    for dataset in ("records", "heart"):
        (file := hub / f"{dataset}.toml").write_text(job.replace('"records"', f'"{dataset}"'))
        asked = cli("check", file)
        assert asked.exit_code == 1
        for name in compare.HOSPITALS:
            assert "Rows: those where `age` is at least 45" in cli("approve", tmp_path / name).stdout
            cli("approve", tmp_path / name, re.search(r"approve FOLDER (\w+)", asked.stdout)[1])
        assert cli("run", file).exit_code == 0

    own, clean = (hub / "runs" / name for name in ("records", "heart"))
    assert (own / "model.safetensors").read_bytes() == (clean / "model.safetensors").read_bytes()
    ages = pd.concat(pd.read_csv(file, header=None)[0] for file in DATA.glob("*.data"))
    last = metrics_in(own)[-1]
    assert len(last["workers"]) == 4 and last["examples"] + last["test"]["examples"] == (ages >= 45).sum()
    assert re.search("made-up B,.*,disease,", cli("predict", own, EXAMPLE / "new_patients.csv").stdout)
