"""Clipping, accumulation, 16 bits, the schedule and parameter groups, against loops in plain PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

import secagg_fl as fl
from secagg_fl.coordinator.fit.schedule import config_of_round
from secagg_fl.coordinator.settings import FitSettings
from tests.federation import rows
from tests.strategies.plain import mlp, vector

ROWS = rows(24)
X, Y = ROWS.tensors


@pytest.fixture
def fit(federation):
    """Every site has the same rows, in order, so the mean of their models is what one loop gives."""

    async def run(model=None, rounds=1, data=ROWS, **keys):
        if not federation.workers:
            await federation.start(dict.fromkeys("abc", data))
        keys = {"optimizer_args": {"lr": 0.5}, "batch_size": 6, "shuffle": False} | keys
        return await federation.fit(fl.ModelConfig(model or mlp(), **keys), rounds=rounds, score_every=0)

    return run


def plain(model, optimizer, epochs=1, before_step=lambda: None, after_step=lambda: None, dtype=None):
    for _ in range(epochs):
        for x, y in zip(X.split(6), Y.split(6), strict=True):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                scores = model(x)
            F.cross_entropy(scores.float(), y).backward()
            before_step()
            optimizer.step()
            after_step()
    return vector(model)


def assert_alike(result, weights, atol=2e-6):
    torch.testing.assert_close(vector(result.model), weights, atol=atol, rtol=0)


async def test_clip_norm(fit):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.5)
    expected = plain(model, optimizer, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    assert_alike(await fit(clip_norm=0.1), expected)


@pytest.mark.parametrize(
    "keys", [{}, {"loss_args": {"ignore_index": 0}}, {"loss_args": {"weight": [1, 2, 5]}}]
)
async def test_accumulated_batches_give_the_step_of_one_large_batch(fit, keys):
    large = await fit(batch_size=15, shuffle=True, epochs=2, **keys)
    small = await fit(batch_size=5, accumulate=3, shuffle=True, epochs=2, **keys)
    assert_alike(small, vector(large.model))
    assert small.history[0]["loss"] == pytest.approx(large.history[0]["loss"])


async def test_bf16_is_torchs_autocast(fit):
    expected = plain(model := mlp(), torch.optim.SGD(model.parameters(), 0.5), dtype=torch.bfloat16)
    assert_alike(await fit(precision="bf16"), expected)
    assert (expected - vector((await fit()).model)).abs().max() > 1e-4


@pytest.mark.parametrize("scale", [1e-7, 30])
async def test_fp16_loses_neither_a_small_gradient_nor_a_step(fit, scale):
    """Without scaling, the first would be zero. With GradScaler, the second would skip every step."""
    (model := nn.Linear(5, 1, bias=False)).weight.data[:] = 0
    data, keys = TensorDataset(X, X[:, 0] * scale), {"loss": "mse", "optimizer_args": {"lr": 0.1}}
    half, full = await fit(model, data=data, precision="fp16", **keys), await fit(model, **keys)
    assert_alike(half, vector(full.model), atol=scale * 0.02 if scale > 1 else scale * 0.2)


async def test_warm_up_and_cosine_run_over_the_whole_job(fit):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.5)
    parts = [
        lr_scheduler.LinearLR(optimizer, 1 / 5, 1, 4),
        lr_scheduler.CosineAnnealingLR(optimizer, 15, 0.05),
    ]
    expected = plain(model, optimizer, 5, after_step=lr_scheduler.SequentialLR(optimizer, parts, [5]).step)
    assert_alike(await fit(rounds=5, lr_schedule={"warmup": 0.25, "final": 0.1}), expected, 1e-5)


async def test_optimizer_groups(fit):
    first, last = (model := mlp())[0], model[2]
    groups = [
        {"params": [first.weight]},
        {"params": [first.bias], "weight_decay": 0},
        {"params": [last.weight], "lr": 0.1},
        {"params": [last.bias], "lr": 0.1, "weight_decay": 0},
    ]
    expected = plain(model, torch.optim.AdamW(groups, 0.01, weight_decay=2))
    result = await fit(
        optimizer="AdamW",
        optimizer_args={"lr": 0.01, "weight_decay": 2},
        optimizer_groups={"*.bias": {"weight_decay": 0}, "2": {"lr": 0.1}},
    )
    assert_alike(result, expected)


def test_a_rate_that_the_coordinator_works_out_scales_each_group_too():
    keys = {"optimizer_args": {"lr": 1}, "optimizer_groups": {"2": {"lr": 0.5}}}
    for more in ({"lr_decay": 0.5}, {"lr_schedule": "linear", "trainer": "t"}):
        sent = config_of_round(2, fl.ModelConfig(mlp(), **keys, **more), FitSettings(dataset="d", rounds=2))
        assert (sent["optimizer_args"], sent["optimizer_groups"]) == ({"lr": 0.5}, {"2": {"lr": 0.25}})
        assert "lr_schedule" not in sent


async def test_they_combine_with_the_methods_and_resume_bit_for_bit(federation, tmp_path):
    await federation.start({name: rows(30, seed) for seed, name in enumerate("abc")})
    config = fl.ModelConfig(
        mlp(),
        **{"optimizer": "Adam", "optimizer_groups": {"2": {"lr": 0.1}}, "batch_size": 4, "accumulate": 2},
        **{"clip_norm": 0.5, "precision": "bf16", "lr_schedule": {"warmup": 0.2, "rounds": 4}},
        **{"scaffold": True, "keep_optimizer": True, "proximal_mu": 0.01},
    )
    whole = await federation.fit(copy.copy(config), rounds=4)
    await federation.fit(config, rounds=2, out=tmp_path / "run")
    assert_alike(await federation.fit(config, rounds=4, out=tmp_path / "run"), vector(whole.model), 0)
    assert whole.history[-1]["loss"] < 0.8 * whole.history[0]["loss"]


PRIVATE = {"noise_multiplier": 1.0}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lr_schedule": "cosin"}, "`kind` should be 'cosine'"),
        ({"lr_schedule": "cosine", "lr_decay": 0.9}, "cannot be used with `lr_decay`"),
        ({"lr_schedule": {"warmup": 10}}, "`warmup` should be less than 1"),
        ({"accumulate": 2, "batch_size": 0}, "all rows at once"),
        ({"accumulate": 2, "privacy": PRIVATE}, "fits any `batch_size`"),
        ({"precision": "fp16", "privacy": PRIVATE}, 'takes "bf16"'),
        ({"clip_norm": 1, "privacy": PRIVATE | {"noise_among": 3}}, "cannot be used with `noise_among`"),
        ({"optimizer_groups": {"bias": {"lr": 1}}}, "matches none of: 0.weight"),
        ({"optimizer_groups": {"0": {"rate": 1}}}, "`optimizer_groups`, for '0'"),
        ({"optimizer_groups": {"lr": 1}}, "arguments for each pattern"),
    ],
)
async def test_a_mistake_is_named(fit, keys, message):
    with pytest.raises(fl.SetupError, match=message):
        await fit(**keys)
