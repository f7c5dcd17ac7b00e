"""Dict batches, exported models, and losses that the model or the user brings, against plain PyTorch."""

import copy
import logging
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import StackDataset, TensorDataset

import secagg_fl as fl
from secagg_fl.model.batch import Binding, ModelDataMismatch
from secagg_fl.model.own_loss import OwnLoss
from secagg_fl.tasks.metrics import metric_fields
from secagg_fl.training.scoring import score
from tests.federation import linear, rows, told
from tests.model.graph.exported_zoo import Attention, tokens
from tests.strategies.plain import vector

X, Y = rows(30).tensors
STEP = {"optimizer_args": {"lr": 0.5}, "batch_size": 0}
NO_NOISE = {"noise_multiplier": 1e-6, "max_grad_norm": 100.0}


def dealt(*tensors, **named):
    def part(span):
        made = TensorDataset(*(t[span] for t in tensors)) if tensors else None
        return made or StackDataset(**{key: t[span] for key, t in named.items()})

    spans = {"a": slice(0, 4), "b": slice(4, 13), "c": slice(13, None)}
    return {name: (part(span), part(span)) for name, span in spans.items()}


def assert_is_the_pooled_step(result, model, loss_of, atol=2e-6):
    loss_of(model := copy.deepcopy(model)).backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    torch.testing.assert_close(vector(result.model), vector(model), atol=atol, rtol=0)


class Language(Attention):
    def train(self, mode=True):
        return super().train(False)  # no dropout, so that steps can be compared


def language():
    torch.manual_seed(0)
    return Language().eval(), dict(zip(("input_ids", "attention_mask", "labels"), tokens(30), strict=True))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = linear()

    def forward(self, x):
        return {"logits": self.fc(x if x.dim() == 2 else x.flatten(1)), "features": x}


class Focal(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, output, target):
        each = F.cross_entropy(output, target, reduction="none")
        return (self.weight[target] * (1 - (-each).exp()) ** 2 * each).mean()


def shaped_loss(output, target):
    """The tracer refuses its test of a shape."""
    if output.shape[1] == 1:
        raise ValueError("give two classes or more")
    return F.cross_entropy(output, target, label_smoothing=0.2)


async def test_a_language_model_brings_its_own_loss(federation, tmp_path):
    model, data = language()
    await federation.start(dealt(**data))
    example = {key: tensor[:1, :4] for key, tensor in data.items()}

    result = await federation.fit(
        fl.ModelConfig(model, example=example, loss="model", **STEP), out=tmp_path / "r"
    )

    assert_is_the_pooled_step(result, model, lambda m: m(**data)["loss"], 1e-5)
    output, test = result.model(**data), result.history[0]["test"]
    kept, right = data["labels"][:, 1:] >= 0, output["logits"][:, :-1].argmax(2) == data["labels"][:, 1:]
    assert test["loss"] == pytest.approx(output["loss"].item(), 1e-5)
    assert test["perplexity"] == pytest.approx(math.exp(output["loss"].item()), 1e-4)
    assert test["accuracy"] == pytest.approx(right[kept].float().mean().item())
    assert told(result) == ""
    del data["labels"]
    torch.testing.assert_close(fl.load(tmp_path / "r")(**data).logits, output["logits"])


async def test_labels_that_repeat_the_input_and_a_mask_that_is_not_used_are_told(federation):
    model, data = language()
    await federation.start(dealt(**data))
    keys = {"example": {key: data[key][:2] for key in ("input_ids", "labels")}, **STEP}
    warnings = told(await federation.fit(fl.ModelConfig(model, **keys)))
    assert "copying them" in warnings and "`attention_mask`" in warnings

    result = await federation.fit(fl.ModelConfig(model, output="next_token", **keys))
    assert_is_the_pooled_step(
        result, model, lambda m: m(data["input_ids"], labels=data["labels"])["loss"], 1e-5
    )
    assert "copying them" not in told(result)


async def test_the_public_shapes_stand_in_for_an_example_also_on_a_resume(federation, tmp_path):
    await federation.start(dealt(X, Y))
    result = await federation.fit(config := fl.ModelConfig(Branching(), **STEP), out=tmp_path / "r")
    assert_is_the_pooled_step(result, config.model, lambda m: F.cross_entropy(m(X)["logits"], Y))
    assert len((await federation.fit(config, rounds=2, out=tmp_path / "r")).history) == 2


async def test_a_shape_that_the_model_does_not_take_is_named(federation):
    await federation.start(dealt(torch.ones(len(Y), 3, 7, 7), Y))
    with pytest.raises(fl.SetupError, match=r"shape, \[3, 7, 7\], did not suit it.*`picture_size`"):
        await federation.fit(fl.ModelConfig(Branching()))


async def test_where_no_shape_is_public_an_example_is_asked_for(federation):
    await federation.start(dealt(image=X, label=Y))
    with pytest.raises(fl.SetupError, match=r"without an `example`: .*test_own_losses.py, line"):
        await federation.fit(fl.ModelConfig(Branching()))
    result = await federation.fit(config := fl.ModelConfig(Branching(), example=X[:1], **STEP))
    assert_is_the_pooled_step(result, config.model, lambda m: F.cross_entropy(m(X)["logits"], Y))


@pytest.mark.parametrize("privacy", [None, NO_NOISE])
@pytest.mark.parametrize("loss", [Focal(), shaped_loss, nn.CrossEntropyLoss(label_smoothing=0.1)])
async def test_a_loss_of_the_user_travels(federation, loss, privacy):
    await federation.start(dealt(X, Y))
    config = fl.ModelConfig(linear(), loss=loss, privacy=privacy, **STEP)
    result = await federation.fit(config, holdout=TensorDataset(X, Y))
    assert_is_the_pooled_step(result, linear(), lambda m: loss(m(X), Y), 1e-3 if privacy else 2e-6)
    for scores in (result.history[0]["test"], result.history[0]["holdout"]):
        assert scores["loss"] == pytest.approx(loss(result.model(X), Y).item(), 1e-5)
        assert scores["accuracy"] == pytest.approx((result.model(X).argmax(1) == Y).float().mean().item())


async def test_a_loss_gets_the_whole_output(federation):
    def loss(output, target):
        return F.cross_entropy(output.logits, target) + output["logits"].square().mean()

    await federation.start(dealt(X, Y))
    result = await federation.fit(config := fl.ModelConfig(Branching(), loss=loss, **STEP))
    assert_is_the_pooled_step(
        result, config.model, lambda m: F.cross_entropy(s := m(X)["logits"], Y) + s.square().mean()
    )


@pytest.mark.parametrize("loss", [lambda o, t: (o - t).abs().mean(), lambda o, t: (o[:, 0] - t).abs().mean()])
async def test_one_label_a_row_is_never_broadcast(federation, loss):
    await federation.start(dealt(X, X[:, 0]))
    result = await federation.fit(fl.ModelConfig(model := nn.Linear(5, 1), loss=loss, **STEP))
    assert_is_the_pooled_step(result, model, lambda m: F.l1_loss(m(X)[:, 0], X[:, 0]))
    assert set(result.history[0]["test"]) == {"loss", "examples"} and "set `output`" in told(result)
    result = await federation.fit(fl.ModelConfig(model, loss=loss, output="value", **STEP))
    assert result.history[0]["test"]["mae"] == pytest.approx(result.history[0]["test"]["loss"])


async def test_a_model_that_needs_no_label(federation):
    class Autoencoder(nn.Sequential):
        def forward(self, x):
            return {"loss": F.mse_loss(super().forward(x), x)}

    await federation.start(dealt(X))
    result = await federation.fit(fl.ModelConfig(model := Autoencoder(nn.Linear(5, 5)), loss="model", **STEP))
    assert_is_the_pooled_step(result, model, lambda m: m(X)["loss"])


class Counting(Focal):
    def forward(self, output, target):
        self.weight += 1
        return super().forward(output, target)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss": nn.PReLU()}, "has the trainable weight"),
        ({"loss": Counting()}, "writes to loss.weight"),
        ({"loss": lambda o, t: o.sum() if o.sum() > 0 else o.mean()}, "the loss cannot travel.*line"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "a value for each row"),
        ({"loss": lambda o, t: (o[:, 0] - t) ** 2, "output": "value"}, "a value for each row"),
        ({"loss": nn.CrossEntropyLoss}, r"CrossEntropyLoss\(\)"),
        ({"loss": "model", "example": (X, Y)}, "must return one number"),
        ({"example": X[:, :4]}, "cannot take the `example`"),
        ({"trainer": print}, "only `simulate` takes"),
    ],
)
async def test_a_mistake_is_named(federation, keys, message):
    await federation.start(dealt(X, Y))
    with pytest.raises(fl.SetupError, match=message):
        await federation.fit(fl.ModelConfig(linear(), **keys))


async def test_another_loss_is_another_job_and_needs_its_own_approval(federation, tmp_path):
    await federation.start(dealt(X, Y))
    await federation.fit(fl.ModelConfig(linear(), loss=Focal()), out=tmp_path / "r")
    (other := Focal()).weight[0] = 7
    with pytest.raises(fl.SetupError, match="those of `loss`"):
        await federation.fit(fl.ModelConfig(linear(), loss=other), rounds=2, out=tmp_path / "r")

    await federation.stop("a")
    await federation.add("a", rows(9), policy={"require_approval": True})
    for loss in (Focal(), other):
        with pytest.raises(fl.JobError, match="approve"):
            await federation.fit(fl.ModelConfig(linear(), loss=loss), rejoin_timeout=0)
    first, _ = (federation.root / "a/approvals/pending").iterdir()
    assert "The job's own loss:" in first.read_text() and "functional.cross_entropy" in first.read_text()


@pytest.mark.parametrize("more", [{}, {"noise_among": 3}])
async def test_an_exported_model_trains_privately_on_dicts(federation, more):
    model, data = language()
    await federation.start(dealt(**data))
    config = fl.ModelConfig(
        model, example=data, loss="model", privacy=NO_NOISE | {"max_grad_norm": 500.0} | more, **STEP
    )
    if more:
        config.privacy |= {"noise_multiplier": 1e-4}
        config.optimizer_groups = {"norm": {"lr": 0}}

    def by_row(model):
        model.norm.requires_grad_(not more)
        return sum(model(**{key: t[row, None] for key, t in data.items()})["loss"] for row in range(30)) / 30

    assert_is_the_pooled_step(await federation.fit(config), model, by_row, 5e-3)


async def test_an_exported_model_keeps_a_layer_local(federation):
    await federation.start(dealt(X, Y))
    result = await federation.fit(config := fl.ModelConfig(Branching(), keep_local=["fc.bias"], **STEP))
    assert torch.equal(result.model.fc.bias, config.model.fc.bias)
    own = fl.load(next((federation.root / "a/runs").iterdir()), model=Branching())
    assert torch.equal(own.fc.weight, result.model.fc.weight) and not torch.equal(
        own.fc.bias, result.model.fc.bias
    )


async def test_the_coordinator_scores_its_holdout_with_a_function(federation):
    def scorer(model, dataset, task):
        x, y = dataset.tensors
        right = model(x).argmax(1) == y
        return {"recall": torch.stack([right[y == c].float().mean() for c in range(3)]), "round": task.round}

    await federation.start(dealt(X, Y))
    keys = {"holdout": TensorDataset(X, Y), "rounds": 2, "keep_best": True, "monitor": "holdout.recall_1"}
    result = await federation.fit(fl.ModelConfig(linear(), **STEP), holdout_scorer=scorer, **keys)
    recall = (result.model(X[Y == 1]).argmax(1) == 1).float().mean().item()
    assert result.history[1]["holdout"]["recall_1"] == pytest.approx(recall)
    assert result.history[1]["holdout"]["round"] == 2 and result.best is not None
    with pytest.raises(fl.SetupError, match="`holdout_scorer` raised ZeroDivisionError"):
        await federation.fit(fl.ModelConfig(linear()), holdout_scorer=lambda *_: 1 / 0, **keys)


def taking(forward):
    return type("Net", (nn.Module,), {"forward": forward})()


@pytest.mark.parametrize(
    ("forward", "keys", "gives_loss", "given"),
    [
        (lambda s, x: 0, "image label", False, {"x": "image"}),
        (lambda s, x: 0, "id image y", False, {"x": "image"}),
        (lambda s, a, b: 0, "b a target", False, {"a": "a", "b": "b"}),
        (lambda s, x, labels: 0, "x labels", False, {"x": "x", "labels": "labels"}),
        (lambda s, x, truth: 0, "x label", True, {"x": "x", "truth": "label"}),
        (lambda s, ids=None, labels=None: 0, "ids label", False, {"ids": "ids"}),
        (lambda s, ids=None, labels=None: 0, "ids label", True, {"ids": "ids", "labels": "label"}),
        (lambda s, pixels=None, mask=None: 0, "image label", False, {"pixels": "image"}),
        (lambda s, *a, **k: 0, "ids mask label", True, {"ids": "ids", "mask": "mask", "labels": "label"}),
    ],
)
def test_which_key_goes_to_which_parameter(forward, keys, gives_loss, given):
    batch = {key: key for key in keys.split()}
    binding = Binding.of(taking(forward), batch, None, gives_loss)
    assert binding.arguments([batch[key] for key in binding.sources]) == ((), given)


def test_a_parameter_called_batch_gets_the_dict_and_other_keys_are_named():
    batch = {"scan": 1, "age": 2, "mask": 3}
    binding = Binding.of(taking(lambda s, batch: 0), batch, "mask", False)
    assert binding.arguments([1, 2]) == (({"scan": 1, "age": 2},), {})
    with pytest.raises(ModelDataMismatch, match="`label_key`"):
        Binding.of(taking(lambda s, batch: 0), batch, None, False)
    with pytest.raises(ModelDataMismatch, match="the keys scan, age, mask"):
        Binding.of(taking(lambda s, data: 0), batch, "mask", False)


def test_the_names_that_a_site_offers_do_not_follow_the_output():
    def names(output, labels, **keys):
        model = taking(lambda _self, _x: output)
        task = fl.Task(1, fl.ModelConfig(model, **keys), "a", torch.device("cpu"), 0, Path(), lambda: False)
        metrics, counts, _ = score(model, TensorDataset(labels.float(), labels), task)
        return [*metric_fields("", metrics, logging.getLogger()), *counts.slots()]

    (odd := torch.zeros(4, 3, 5))[0, 2, 0] = torch.inf
    words, masks = torch.zeros(4, 5, dtype=torch.long), torch.zeros(4, 6, 6)
    assert names(odd, words, loss="nll") == names(torch.zeros(4, 3, 5), words, loss="nll")
    for keys in (
        {"loss": "binary_cross_entropy_with_logits"},
        {"loss": "dice", "loss_args": {"sigmoid": True}},
    ):
        assert names(torch.zeros(4, 1, 6, 6), masks, **keys) == names(torch.zeros(4, 6, 1, 6), masks, **keys)


def test_a_loss_remembers_nothing_of_an_earlier_example():
    def loss(output, target):
        return (output[:, 0].softmax(0) * target.flatten()).sum() * (-1) ** target.ndim

    fresh, used = (OwnLoss(loss, torch.device("cpu")) for _ in range(2))
    used.fitted(torch.ones(1, 1, dtype=torch.long), torch.ones(1))  # on which the trial fails
    assert used(torch.ones(1, 1), torch.ones(1)) == fresh(torch.ones(1, 1), torch.ones(1)) == -1
