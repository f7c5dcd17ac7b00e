"""A pooled figure is that of the pooled rows, whatever the batches, weights, padding, types and sites."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import secagg_fl as fl
from secagg_fl.model.losses import LOSSES
from secagg_fl.protocol import exact
from secagg_fl.tasks import evaluate
from secagg_fl.tasks.metrics import common_fields, finding_fields, means_of, metric_fields
from secagg_fl.training.scoring import score

ROWS, CLASSES = 60, 3
TYPES = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16])
CASES = {
    "seed": st.integers(0, 10_000),
    "cuts": st.sets(st.integers(1, ROWS - 1), min_size=2, max_size=5).map(sorted),
    "batch_size": st.sampled_from([0, 1, 2, 7, 32]),
    "dtype": TYPES,
}
quickly = settings(max_examples=20)


class Given(nn.Module):
    """Its inputs are its outputs, so that a test can choose them."""

    def __init__(self, dtype):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1, dtype=dtype))

    def forward(self, x):
        return x


def pooled(outputs, labels, cuts, **keys):
    """Each site's fields, added up as the secure sum does, and read as the coordinator does."""
    config, sites = fl.ModelConfig(Given(outputs.dtype).eval(), **keys), []
    task = fl.Task(0, config, "", torch.device("cpu"), 0, Path(), lambda: False)
    for rows in map(TensorDataset, outputs.tensor_split(cuts), labels.tensor_split(cuts)):
        means, counts, findings = score(config.model, rows, task)
        sites.append(metric_fields("", means, None) | finding_fields(findings, len(rows)) | counts.slots())
    words = Counter()
    for fields in sites:
        words.update({name: exact.encode(fields[name]) for name in common_fields(map(tuple, sites))})
    return evaluate.combined(means_of(words), words, len(labels)).metrics


def assert_close(found, **expected):
    for name, value in expected.items():
        is_binned = name in ("auroc", "average_precision")
        assert found[name] == pytest.approx(value, rel=1e-5, abs=0.04 if is_binned else 1e-6), name


def of_classes(labels, predicted, **how):
    found = metrics.precision_recall_fscore_support(labels, predicted, zero_division=np.nan, **how)
    return dict(zip(("precision", "recall", "f1"), found, strict=False))


@pytest.mark.parametrize("loss", ["cross_entropy", "nll_loss"])
@quickly
@given(
    **CASES,
    weight=st.sampled_from([None, [1.0, 9.0, 0.5]]),
    smoothing=st.sampled_from([0.0, 0.2]),
    length=st.sampled_from([(), (5,)]),
    padding=st.sampled_from([0, 0.4]),
)
def test_classes(loss, seed, cuts, batch_size, dtype, weight, smoothing, length, padding):
    torch.manual_seed(seed)
    labels = torch.randint(CLASSES, (ROWS, *length)).sort(0).values  # so the sites differ
    outputs = torch.randn(ROWS, CLASSES, *length) + functional.one_hot(labels, CLASSES).movedim(-1, 1)
    outputs = (outputs.log_softmax(1) if loss == "nll_loss" else outputs).to(dtype)
    labels[torch.rand(labels.shape) < padding] = -100
    args = {"weight": weight, "label_smoothing": smoothing}
    args = {name: value for name, value in args.items() if value and name in LOSSES[loss].arguments}

    found = pooled(outputs, labels, cuts, loss=loss, loss_args=args, batch_size=batch_size)

    plain = args | ({"weight": torch.tensor(weight).double()} if weight else {})
    assert_close(found, loss=getattr(functional, loss)(outputs.double(), labels, **plain).item())
    chances, kept = outputs.double().softmax(1).movedim(1, -1)[labels >= 0], labels[labels >= 0]
    predicted, each = chances.argmax(1), functional.one_hot(kept, CLASSES)
    assert_close(
        found,
        accuracy=metrics.accuracy_score(kept, predicted),
        auroc=metrics.roc_auc_score(each, chances),
        average_precision=metrics.average_precision_score(each, chances),
        **of_classes(kept, predicted, average="macro"),
    )


@pytest.mark.parametrize("loss", ["binary_cross_entropy", "binary_cross_entropy_with_logits"])
@quickly
@given(
    **CASES,
    labels_each=st.sampled_from([1, 4]),
    pos_weight=st.sampled_from([None, 7.0]),
    stored_as=st.sampled_from([torch.float32, torch.int64, torch.bool]),
)
def test_binary_labels(loss, seed, cuts, batch_size, dtype, labels_each, pos_weight, stored_as):
    torch.manual_seed(seed)
    labels = (torch.rand(ROWS, labels_each) < torch.linspace(0.3, 0.7, labels_each)).double()
    labels = labels[labels[:, 0].argsort()]
    logits, takes_logits = torch.randn(ROWS, labels_each) + labels - 0.5, loss.endswith("logits")
    outputs = (logits if takes_logits else logits.sigmoid()).to(dtype)
    args = {"pos_weight": pos_weight} if pos_weight and takes_logits else {}

    found = pooled(outputs, labels.to(stored_as), cuts, loss=loss, loss_args=args, batch_size=batch_size)

    plain = {name: torch.tensor(value).double() for name, value in args.items()}
    chances = outputs.double().sigmoid() if takes_logits else outputs.double()
    assert_close(
        found,
        loss=getattr(functional, loss)(outputs.double(), labels, **plain).item(),
        accuracy=metrics.accuracy_score(labels.ravel(), chances.ravel() > 0.5),
        auroc=metrics.roc_auc_score(labels.squeeze(), chances.squeeze()),
        average_precision=metrics.average_precision_score(labels.squeeze(), chances.squeeze()),
        **of_classes(labels, chances > 0.5, average="macro" if labels_each > 1 else "binary"),
    )
    if labels_each == 1:
        bins = np.digitize(chances.ravel(), np.linspace(0, 1, 11)[1:-1], right=True)
        gaps = np.bincount(bins, (chances - labels).ravel())
        assert found["calibration_error"] == pytest.approx(np.abs(gaps).sum() / ROWS, abs=1e-5)


VALUE_LOSSES = {"mse_loss": {}, "l1_loss": {}, "smooth_l1_loss": {"beta": 0.3}, "huber_loss": {"delta": 2.0}}


@pytest.mark.parametrize("loss", VALUE_LOSSES)
@quickly
@given(**CASES, width=st.sampled_from([1, 3]), stored_as=TYPES)
def test_values(loss, seed, cuts, batch_size, dtype, width, stored_as):
    torch.manual_seed(seed)
    labels = (50 + 9 * torch.randn(ROWS, width, dtype=torch.float64)).sort(0).values.to(stored_as)
    outputs, args = (labels + 3 * torch.randn(ROWS, width)).to(dtype), VALUE_LOSSES[loss]

    found = pooled(outputs, labels, cuts, loss=loss, loss_args=args, batch_size=batch_size)

    outputs, labels = outputs.double(), labels.double()
    assert_close(
        found,
        loss=getattr(functional, loss)(outputs, labels, **args).item(),
        mae=metrics.mean_absolute_error(labels, outputs),
        rmse=metrics.mean_squared_error(labels, outputs) ** 0.5,
        r2=metrics.r2_score(labels, outputs),
    )


def test_those_are_all_the_losses():
    tested = {*VALUE_LOSSES, "cross_entropy", "nll_loss"}
    tested |= {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
    tested |= {"dice", "dice_ce", "focal", "loss_in"}  # in test_segmentation.py and test_own_losses.py
    tested |= {"cox"}  # in test_for_a_paper.py
    assert {loss.function.__name__ for loss in LOSSES.values()} == tested
