"""What `fit` returns and leaves behind."""

import json
import logging

import pytest
import torch
from torch import nn

import secagg_fl as fl
from secagg_fl.coordinator.fit.job import Callbacks, fit
from secagg_fl.coordinator.settings import FitSettings
from tests.federation import HUB, linear, make_members, rows


def noisy_config():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
    return fl.ModelConfig(model, optimizer_args={"lr": 0.1}, batch_size=8, max_batches=3)


def same_bits(first, second):
    return all(map(torch.equal, first.model.state_dict().values(), second.model.state_dict().values()))


@pytest.mark.parametrize("bits", [32, 16])
async def test_a_job_repeats_bit_for_bit_in_any_order_and_the_seed_matters(federation, bits):
    await federation.start({name: rows(41, seed) for seed, name in enumerate("abcd")})
    first = await federation.fit(noisy_config(), rounds=3, bits=bits)
    federation.workers = dict(reversed(federation.workers.items()))
    assert same_bits(first, await federation.fit(noisy_config(), rounds=3, bits=bits))
    assert not same_bits(first, await federation.fit(noisy_config(), rounds=3, bits=bits, seed=1))


async def test_fit_leaves_the_model_alone_and_saves_nothing_without_out(federation, monkeypatch, tmp_path):
    await federation.start({name: rows(20) for name in "abc"})
    monkeypatch.chdir(tmp_path / HUB)
    files, config = set((tmp_path / HUB).rglob("*")), fl.ModelConfig(linear())

    result = await federation.fit(config)

    torch.testing.assert_close(config.model.state_dict(), linear().state_dict(), rtol=0, atol=0)
    assert type(result.model) is nn.Linear
    assert not torch.equal(result.model.weight, config.model.weight)
    assert set((tmp_path / HUB).rglob("*")) == files | {tmp_path / HUB / "status"}  # which is empty


async def test_each_round_is_logged_as_it_finishes(federation, tmp_path, capsys):
    await federation.start({name: (rows(20), rows(5)) for name in "abc"})
    seen = []

    def read_log(record):
        seen.append(
            [json.loads(line) for line in (tmp_path / "out" / "metrics.jsonl").read_text().splitlines()]
        )

    result = await federation.fit(fl.ModelConfig(linear()), rounds=2, out=tmp_path / "out", on_round=read_log)

    assert seen == [result.history[:1], result.history]
    record = result.history[1]
    assert list(record["phases"]) == ["train", "bounds", "sum", "step", "score", "save"]
    assert 0 < sum(record["phases"].values()) <= record["seconds"] + 1e-5
    printed = capsys.readouterr().out
    assert f"round 2/2  3 sites  loss {record['loss']:.4f}" in printed
    assert "\x1b" not in printed


async def test_one_coordinator_runs_job_after_job_with_sites_in_both_directions(federation):
    root = federation.root
    make_members(root, [HUB, *"abcd"])
    for name in "ab":
        await federation.add(name, rows(9))
    async with fl.Coordinator(root / HUB, workers=federation.addresses, listen="127.0.0.1:0") as coordinator:
        for name in "cd":
            await federation.add(name, rows(9), connect=coordinator.address)
        for config in (fl.ModelConfig(linear()), noisy_config(), fl.ModelConfig(linear())):
            result = await coordinator.fit(config, dataset="d", rounds=2, min_workers="all")
            assert [record["workers"] for record in result.history] == [list("abcd")] * 2


async def test_sites_that_cannot_train_are_named_and_the_rest_go_on(federation, capsys, caplog):
    caplog.set_level(logging.INFO)
    make_members(federation.root, [HUB, *"abc", "lacks", "empty", "wide"])
    for name, dataset in {"a": rows(9), "b": rows(9), "c": rows(9), "empty": rows(0)}.items():
        await federation.add(name, dataset)
    await federation.add("lacks", None, datasets={"other": rows(9)})
    await federation.add("wide", rows(9, features=731))

    result = await federation.fit(fl.ModelConfig(linear()), rounds=2)

    for record in result.history:
        assert (record["workers"], record["examples"]) == (["a", "b", "c"], 27)
        assert "no dataset of that name" in record["dropped"]["lacks"]
        assert "no training examples" in record["dropped"]["empty"]
        assert "does not fit its data" in record["dropped"]["wide"]
        assert "731" not in str(record["dropped"])
    assert "float32 [9, 731]" in caplog.text
    assert "examples/s" in caplog.text
    assert "wide: missed 2 of 2 rounds" in capsys.readouterr().err


async def test_a_model_that_fits_no_site_is_a_mistake_in_the_job(federation):
    await federation.start({name: rows(9) for name in "abc"})
    with pytest.raises(fl.SetupError, match="does not fit the dataset 'd'"):
        await federation.fit(fl.ModelConfig(nn.Linear(6, 3)))


@pytest.mark.parametrize(("with_test", "examples"), [("abc", 15), ("ab", None), ("", None)])
async def test_scores_need_enough_sites_with_a_test_split(federation, with_test, examples):
    await federation.start({name: (rows(9), rows(5) if name in with_test else None) for name in "abcd"})
    result = await federation.fit(fl.ModelConfig(linear()), rounds=2)
    assert [record.get("test", {}).get("examples") for record in result.history] == [examples] * 2
    assert all(record["dropped"] == {} for record in result.history)


async def test_the_model_goes_down_once_a_round_and_frozen_tensors_once_a_job(federation):
    await federation.start({name: (rows(9), rows(5)) for name in "abc"}, policy={"statistics": False})
    model = nn.Sequential(nn.Linear(5, 50_000).requires_grad_(False), nn.Linear(50_000, 3))
    frozen, trained = 4 * 300_000, 4 * 150_003

    history = (await federation.fit(fl.ModelConfig(model), rounds=3)).history

    down, up = ([record["bytes"][way] / 3 for record in history] for way in ("down", "up"))
    assert down == pytest.approx([frozen + 2 * trained, trained, trained], rel=0.02)
    assert up == pytest.approx([trained] * 3, rel=0.02)
    halved = (await federation.fit(fl.ModelConfig(model), bits=16)).history[0]["bytes"]["up"] / 3
    assert halved == pytest.approx(trained / 2, rel=0.02)


async def test_16_bits_are_refused_for_too_many_sites(tmp_path):
    fl.init(tmp_path / HUB)
    coordinator = fl.Coordinator(tmp_path / HUB, workers=[f"127.0.0.1:{port}" for port in range(1, 130)])
    settings = FitSettings(dataset="d", rounds=1, bits=16)  # it is never opened, so nothing is dialled
    with pytest.raises(fl.SetupError, match="`bits` = 16 leaves too little precision for 129 sites"):
        await fit(coordinator._server, fl.ModelConfig(linear()), settings, Callbacks(), show_progress=False)


async def test_real_sites_do_not_go_on_from_a_simulation(federation, tmp_path):
    await federation.start({name: rows(5) for name in "abc"})
    (tmp_path / "simulation.json").write_text("{}")
    with pytest.raises(fl.SetupError, match="holds a simulation"):
        await federation.fit(fl.ModelConfig(linear()), out=tmp_path)
