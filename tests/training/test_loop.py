"""The built-in loop's batches, losses and scores, against plain PyTorch and scikit-learn."""

from pathlib import Path

import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss, mean_squared_error
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import secagg_fl as fl
from secagg_fl.model.batch import ModelDataMismatch
from secagg_fl.training import batches, loop
from secagg_fl.training.order import BatchOrder, in_order
from secagg_fl.training.scoring import score
from secagg_fl.training.task import Cancelled, Task
from tests.federation import linear, rows


def task_for(model, cancelled=lambda: False, **settings):
    return Task(1, fl.ModelConfig(model, **settings), "a", torch.device("cpu"), 0, Path(), cancelled)


def train(model, dataset, **settings):
    task = task_for(model, **settings)
    order = BatchOrder(len(dataset), task.config, 7, 1)
    return loop.train(
        loop.PlainGradients(batches.BatchRunner(model, dataset, task), order),
        loop.new_optimizer(model, task.config),
    )


def round_of(count, number=1, model=None, **settings):
    config = fl.ModelConfig(model or linear(), **settings)
    return [batch.tolist() for batch in BatchOrder(count, config, 7, number)]


def test_each_epoch_uses_every_row_once_in_a_new_order():
    drawn = round_of(10, batch_size=4, epochs=2)
    assert [len(batch) for batch in drawn] == [4, 4, 2, 4, 4, 2]
    first, second = ([row for batch in epoch for row in batch] for epoch in (drawn[:3], drawn[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_a_limit_on_batches_still_covers_every_row_over_the_rounds():
    drawn = [batch for number in range(1, 6) for batch in round_of(100, number, batch_size=10, max_batches=2)]
    assert sorted(row for batch in drawn for row in batch) == list(range(100))


def test_a_lone_last_row_joins_the_batch_before_only_under_batch_norm():
    assert [len(batch) for batch in round_of(9, batch_size=4)] == [4, 4, 1]
    assert [len(batch) for batch in round_of(9, model=nn.BatchNorm1d(5), batch_size=4)] == [4, 5]


def test_the_loss_is_the_example_weighted_mean_taken_before_each_step():
    model, plain, dataset = linear(), linear(), rows(10)
    order = in_order(10, 8)
    loss, seen = train(model, dataset, optimizer_args={"lr": 0.5}, batch_size=8, shuffle=False)

    expected = 0
    for x, y in (dataset[batch] for batch in order):
        plain.zero_grad()
        batch_loss = functional.cross_entropy(plain(x), y)
        batch_loss.backward()
        torch.optim.SGD(plain.parameters(), lr=0.5).step()
        expected += batch_loss.item() * len(x) / 10
    assert (loss, seen) == (pytest.approx(expected), 10)
    assert torch.equal(model.weight, plain.weight)


def test_cancelling_stops_at_the_next_batch():
    model, answers = linear(), iter([False, False, True])
    with pytest.raises(Cancelled):
        train(model, rows(100), cancelled=answers.__next__, batch_size=1)
    assert next(answers, None) is None


def scores(model, dataset, **settings):
    return {
        name: total / count
        for name, (total, count) in score(model, dataset, task_for(model, **settings))[0].items()
    }


@pytest.mark.parametrize(
    "labels", [torch.Tensor.long, torch.Tensor.float, torch.Tensor.byte, lambda y: y[:, None]]
)
def test_class_scores_match_scikit_learn_however_the_labels_are_stored(labels):
    model, (x, y) = linear(), rows(50).tensors
    chances = model(x).double().softmax(1).detach().numpy()
    assert scores(model, TensorDataset(x.double(), labels(y)), batch_size=16) == pytest.approx(
        {"loss": log_loss(y, chances), "accuracy": accuracy_score(y, chances.argmax(1))}
    )


def test_one_output_is_matched_with_flat_labels_and_never_broadcast():
    model, x = nn.Linear(5, 1), rows(50).tensors[0]
    output, y = model(x).detach().flatten(), (x[:, 0] > 0).long()
    assert scores(model, TensorDataset(x, y), loss="binary_cross_entropy_with_logits") == pytest.approx(
        {"loss": log_loss(y, output.sigmoid()), "accuracy": accuracy_score(y, output > 0)}
    )
    assert scores(model, TensorDataset(x, y), loss="mse") == pytest.approx(
        {"loss": mean_squared_error(y, output)}
    )
    with pytest.raises(ModelDataMismatch, match=r"output is \[3, 3\], but the labels are \[3\]"):
        scores(linear(), rows(3), loss="mse_loss")
    with pytest.raises(ModelDataMismatch, match="for a single score use binary_cross_entropy_with_logits"):
        scores(model, TensorDataset(x, y))


class OneHot(nn.Linear):
    def forward(self, tokens):
        return super().forward(functional.one_hot(tokens, 5).float().mean(1))


@pytest.mark.parametrize(
    ("model", "cast"), [(linear(), torch.Tensor.float), (OneHot(5, 3), torch.Tensor.long)]
)
def test_whole_numbers_reach_a_model_as_the_type_that_it_takes(model, cast):
    x, y = torch.randint(5, (20, 5), dtype=torch.uint8), torch.randint(3, (20,))
    expected = functional.cross_entropy(model(cast(x)), y).item()
    assert scores(model, TensorDataset(x, y))["loss"] == pytest.approx(expected)


def test_any_indexable_dataset_gives_the_same_scores():
    dataset = rows(20)
    assert scores(linear(), [(x.numpy(), int(y)) for x, y in dataset]) == scores(linear(), dataset)
    dicts = [{"image": x.tolist(), "label": y.numpy(), "file": "a.png"} for x, y in dataset]
    assert scores(linear(), dicts) == scores(linear(), dataset)
    with pytest.raises(ModelDataMismatch, match=r"\(input, label\)"):
        scores(linear(), [(x, "ill") for x, _ in dataset])
    with pytest.raises(ModelDataMismatch, match="pad them to one size"):
        scores(linear(), [{"x": x[: 4 + y % 2], "y": y} for x, y in dataset])
