"""A loss or a score has the denominator, the axis and the labels that plain PyTorch gives the pooled rows."""

import copy

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score, roc_auc_score
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import secagg_fl as fl
from secagg_fl.coordinator.fit.stopping import Stopping
from tests.federation import linear, rows, told

STILL = {"lr": 0.0}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def dealt(x, y, cuts=3):
    """Each site tests on the rows that it trains on."""
    parts = map(TensorDataset, x.tensor_split(cuts), y.tensor_split(cuts))
    return {site: (part, part) for site, part in zip("abc", parts, strict=True)}


def one_step(model, x, y, **loss_args):
    model = copy.deepcopy(model)
    loss = functional.cross_entropy(model(x), y, **loss_args)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    return model, loss.item()


def assert_same(model, plain):
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)


async def test_class_weights_give_the_pooled_step_though_each_site_has_one_class(federation):
    x, y, model = torch.randn(50, 5), (torch.arange(50) >= 38).long(), nn.Linear(5, 2)
    await federation.start(dealt(x, y, [15, 38]))
    keys = {"loss_args": {"weight": [1, 9]}, "batch_size": 0, "optimizer_args": {"lr": 0.5}}
    result = await federation.fit(fl.ModelConfig(model, **keys))
    plain, loss = one_step(model, x, y, weight=torch.tensor([1.0, 9]))
    assert_same(result.model, plain)
    assert result.history[0]["loss"] == pytest.approx(loss, rel=1e-5)


async def test_padding_gives_the_pooled_step_though_it_differs_by_site(federation):
    x, y, model = torch.randn(30, 5, 6), torch.randint(3, (30, 6)), nn.Conv1d(5, 3, 1)
    y[:10, 1:] = y[10:20, 4:] = -100
    await federation.start(dealt(x, y))
    result = await federation.fit(fl.ModelConfig(model, batch_size=0, optimizer_args={"lr": 0.5}))
    plain, loss = one_step(model, x, y)
    assert_same(result.model, plain)
    assert result.history[0]["loss"] == pytest.approx(loss, rel=1e-5)
    assert result.history[0]["test"]["loss"] == pytest.approx(one_step(plain, x, y)[1], rel=1e-5)


async def test_class_weights_do_not_cancel_within_small_batches(federation):
    y = (torch.rand(6000) < 0.02).long()
    x = torch.randn(6000, 2) + 1.2 * y[:, None]
    await federation.start(dealt(x, y))
    keys = {"loss_args": {"weight": [1, 49]}, "batch_size": 16, "optimizer_args": {"lr": 0.02}}
    result = await federation.fit(fl.ModelConfig(nn.Linear(2, 2), **keys), rounds=3)
    plain = recall_score(y, LogisticRegression(class_weight={0: 1, 1: 49}).fit(x, y).predict(x))
    assert plain > 0.7 and result.history[-1]["test"]["recall"] == pytest.approx(plain, abs=0.06)


async def test_the_weighted_test_loss_is_the_pooled_one_at_the_sites_and_on_a_holdout(federation):
    x, y, model = torch.randn(216, 5), (torch.arange(216) % 72 >= 64).long(), nn.Linear(5, 2)
    await federation.start(dealt(x, y))
    config = fl.ModelConfig(model, loss_args={"weight": [1, 9]}, optimizer_args=STILL)
    (record,) = (await federation.fit(config, holdout=TensorDataset(x, y))).history
    loss = pytest.approx(one_step(model, x, y, weight=torch.tensor([1.0, 9]))[1], rel=1e-5)
    assert record["test"]["loss"] == loss and record["holdout"]["loss"] == loss


async def test_an_axis_in_doubt_is_told_and_the_advice_settles_it(federation):
    y, model = torch.randint(8, (120, 8)), nn.Linear(8, 8)
    nn.init.eye_(model.weight)
    await federation.start(dealt(9.0 * functional.one_hot(y), y))
    assert "Set `class_axis` to -1" in told(await federation.fit(fl.ModelConfig(model, optimizer_args=STILL)))
    result = await federation.fit(fl.ModelConfig(model, optimizer_args=STILL, class_axis=-1))
    assert result.history[0]["test"]["accuracy"] == 1 and "axis" not in told(result)


@pytest.mark.parametrize(
    ("loss", "outputs", "labels"),
    [
        ("binary_cross_entropy_with_logits", 1, [1.0, 2.0]),
        ("binary_cross_entropy_with_logits", 1, [-1, 1]),
        ("cross_entropy", 2, [1, 2]),
        ("cross_entropy", 2, [0.0, 0.5]),
    ],
)
async def test_labels_that_the_loss_does_not_take_are_refused(federation, logs, loss, outputs, labels):
    await federation.start(dealt(torch.randn(60, 5), torch.tensor(labels * 30)))
    with pytest.raises(fl.SetupError, match="label"):
        await federation.fit(fl.ModelConfig(nn.Linear(5, outputs), loss=loss))
    assert "a label is" in logs.of("a")


async def test_noise_has_no_skill_at_labels_of_different_frequency(federation):
    shares, model = torch.tensor([0.03, 0.2, 0.6, 0.95]), nn.Linear(5, 4)
    x, y = torch.randn(3000, 5), (torch.rand(3000, 4) < shares).float()
    model.bias.data = shares.logit()
    await federation.start(dealt(x, y))
    config = fl.ModelConfig(model, loss="binary_cross_entropy_with_logits", optimizer_args=STILL)
    auroc, scores = (await federation.fit(config)).history[0]["test"]["auroc"], model(x).detach()
    assert auroc == pytest.approx(roc_auc_score(y, scores), abs=0.005)
    assert auroc < 0.55 and roc_auc_score(y, scores, average="micro") > 0.85


@pytest.mark.parametrize("channel", [(), (1,)])
async def test_a_mask_moves_with_its_image(federation, channel):
    masks, model = (torch.rand(30, 1, 16, 16) < 0.3).float(), nn.Conv2d(1, 1, 1)
    model.weight.data[:], model.bias.data[:] = 40, -20
    await federation.start(dealt(masks, masks.reshape(30, *channel, 16, 16)))
    keys = {"loss": "binary_cross_entropy_with_logits", "augment": ["flip", "crop"], "optimizer_args": STILL}
    assert (await federation.fit(fl.ModelConfig(model, **keys))).history[0]["loss"] < 1e-6


async def test_points_that_augment_cannot_move_are_told(federation):
    await federation.start(dealt(torch.rand(30, 1, 8, 8), torch.rand(30, 2)))
    config = fl.ModelConfig(nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), loss="mse", augment=["flip"])
    assert "moved the images but not their labels" in told(await federation.fit(config))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([0.1, 0.9], {"dice_0": 0.1, "dice_1": 0.9}),
        (torch.tensor([0.25, 2.0, 1.0]), {"dice_0": 0.25, "dice_1": 2, "dice_2": 1}),
        ((torch.tensor([1.0, 3.0]), torch.tensor([4, 4])), {"dice_0": 0.25, "dice_1": 0.75}),
        ((3.0, 4), {"dice": 0.75}),
        ([3.0, 4], {"dice": 0.75}),
    ],
)
async def test_a_scorer_may_give_a_vector_or_a_total_and_a_count(federation, value, expected):
    scorer = {"s": lambda *_: {"dice": value, "gradients": torch.is_grad_enabled()}}
    await federation.start(dealt(*rows(60).tensors), scorers=scorer)
    scores = (await federation.fit(fl.ModelConfig(linear(), scorer="s"))).history[0]["test"]
    assert scores == pytest.approx(expected | {"examples": 60, "gradients": 0})


@pytest.mark.parametrize("value", [(0.1, 0.9), "low", torch.ones(2, 2)])
async def test_a_metric_that_could_be_misread_is_refused(federation, logs, value):
    await federation.start(dealt(*rows(60).tensors), scorers={"s": lambda *_: {"dice": value}})
    result = await federation.fit(fl.ModelConfig(linear(), scorer="s"))
    assert "test" not in result.history[0] and "no test scores" in told(result)
    assert "The metric dice is" in logs.of("a")


async def test_a_softmax_that_the_loss_applies_again_is_told(federation):
    await federation.start(dealt(*rows(60).tensors))
    result = await federation.fit(fl.ModelConfig(nn.Sequential(linear(), nn.Softmax(1))))
    assert "the model ends in softmax" in told(result)


@pytest.mark.parametrize(
    ("name", "best", "is_told"),
    [
        *((name, 1, False) for name in ("perplexity", "wer", "hd95", "val_loss", "rmse")),
        *((name, 2, False) for name in ("dice", "mIoU", "auroc")),
        ("wellness", 2, True),
    ],
)
def test_a_monitored_metric_goes_the_right_way_or_the_guess_is_told(name, best, is_told):
    history = [{"round": number, "test": {name: number}} for number in (1, 2)]
    watched = Stopping(monitor=f"test.{name}", keep_best=True)
    assert watched.best_round(history) == best and any(watched.guessed_direction()) == is_told
    settled = Stopping(monitor=f"test.{name}", keep_best=True, maximize=False)
    assert settled.best_round(history) == 1 and not any(settled.guessed_direction())


async def test_sparse_momentum_is_kept_as_plain_pytorch_keeps_it(federation):
    x, y = torch.randint(20, (12, 2)), torch.randint(3, (12,))
    model = nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Flatten(), nn.Linear(8, 3))
    await federation.start(dealt(x.repeat(3, 1), y.repeat(3)))
    keys = {"optimizer_args": {"lr": 0.1, "momentum": 0.9}, "keep_optimizer": True, "batch_size": 0}
    result = await federation.fit(fl.ModelConfig(model, **keys), rounds=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert_same(result.model, model)
