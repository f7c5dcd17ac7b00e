import json
import math
import random

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from secagg_fl.model.losses import LOSSES
from secagg_fl.protocol import exact
from secagg_fl.training.metrics import Counts, read_counts, read_slots

LOGITS = "binary_cross_entropy_with_logits"


def fields_of(loss, *batches):
    counts = Counts(LOSSES[loss])
    for output, target in batches:
        counts.add(*LOSSES[loss].align(torch.as_tensor(output), torch.as_tensor(target)))
    fields = counts.fields()
    assert all(type(value) in (int, float) and exact.is_finite(value) for value in fields.values())
    return fields


def summed(*sites):
    return {name: sum(exact.encode(site[name]) for site in sites) for name in sites[0]}


def pooled(loss, output, target):
    """Over three sites of unlike size, each with two batches."""
    parts = np.split(np.arange(len(target)), [len(target) // 7, len(target) // 2])
    sites = [
        fields_of(loss, *((output[rows], target[rows]) for rows in np.array_split(part, 2))) for part in parts
    ]
    scalars, details = read_counts(summed(*sites) | {"examples": exact.encode(len(target))})
    json.dumps([scalars, details], allow_nan=False)
    return scalars, details


def two_classes(rows, centre=0.0, spread=1.5, gap=1.8, share=0.5):
    rng = np.random.default_rng(0)
    labels = (rng.random(rows) < share).astype(int)
    return centre + spread * (rng.normal(size=rows) + gap * (labels - 0.5)), labels


def many_classes(rows, classes):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=rows)
    return 1.5 * (rng.normal(size=(rows, classes)) + 2 * np.eye(classes)[labels]), labels


@pytest.mark.parametrize("loss", [LOGITS, "binary_cross_entropy", "cross_entropy", "nll_loss"])
def test_two_classes_agree_with_scikit_learn(loss):
    odds, labels = two_classes(230)
    odds[:5] = 0  # a draw is class 0, as it is for accuracy
    chances = 1 / (1 + np.exp(-odds))
    output = {
        LOGITS: odds[:, None],
        "binary_cross_entropy": chances,
        "cross_entropy": np.stack([odds, 2 * odds], 1),
        "nll_loss": np.log(np.stack([1 - chances, chances], 1)),
    }[loss]
    scalars, details = pooled(loss, output, labels)
    assert details["confusion"] == sk.confusion_matrix(labels, odds > 0).tolist()
    expected = sk.precision_recall_fscore_support(labels, odds > 0, average="binary")[:3]
    assert [scalars[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)
    assert scalars["auroc"] == pytest.approx(sk.roc_auc_score(labels, odds), abs=0.002)
    observed, predicted = calibration_curve(labels, chances, n_bins=10)
    assert [b["observed"] for b in details["calibration"]] == pytest.approx(observed)
    assert [b["predicted"] for b in details["calibration"]] == pytest.approx(predicted)
    sizes = np.bincount(np.ceil(chances * 10).astype(int) - 1)
    assert scalars["calibration_error"] == pytest.approx(np.average(abs(observed - predicted), weights=sizes))
    (curve,) = details["curves"]
    true_points = np.stack(sk.roc_curve(labels, odds, drop_intermediate=False)[:2], 1)
    assert all(abs(true_points - point).max(1).min() < 1e-4 for point in curve["roc"])
    true_points = np.stack(sk.precision_recall_curve(labels, odds)[1::-1], 1)
    assert all(abs(true_points - point).max(1).min() < 1e-4 for point in curve["precision_recall"])
    assert curve["roc"][-1] == [1, 1]


@pytest.mark.parametrize(
    ("centre", "spread", "gap", "share", "error"),
    [
        pytest.param(0.05, 0.02, 0.5, 0.5, 0.002, id="barely trained"),
        pytest.param(0, 4, 4, 0.5, 0.002, id="confident"),
        pytest.param(0, 15, 2, 0.5, 0.002, id="too confident"),
        pytest.param(-3, 1, 1.5, 0.05, 0.002, id="rare"),
        pytest.param(-2, 0.05, 0.7, 0.12, 0.015, id="little learned but the share of cases"),
    ],
)
def test_binned_ranking_is_close_to_scikit_learn(centre, spread, gap, share, error):
    odds, labels = two_classes(10_000, centre, spread, gap, share)
    scalars, details = pooled(LOGITS, odds, labels)
    within = min(error, details["curves"][0]["auroc_within"] + 1e-12)
    assert scalars["auroc"] == pytest.approx(sk.roc_auc_score(labels, odds), abs=within)
    assert scalars["average_precision"] == pytest.approx(sk.average_precision_score(labels, odds), abs=error)


@pytest.mark.parametrize(
    ("classes", "kept"), [(3, 3), (10, 3), (11, 2), (28, 2), (29, 1), (280, 1), (281, 0)]
)
def test_many_classes_agree_with_scikit_learn_and_lose_the_details_first(classes, kept):
    scores, labels = many_classes(1000, classes)
    scalars, details = pooled("cross_entropy", scores, labels)
    guesses, chances = scores.argmax(1), torch.tensor(scores).softmax(1).numpy()
    assert len(fields_of("cross_entropy", (scores, labels))) <= 300
    assert [key in details for key in ("per_class", "confusion", "curves")] == [kept > n for n in range(3)]
    observed, predicted = calibration_curve(guesses == labels, chances.max(1), n_bins=10)
    assert [b["observed"] for b in details["calibration"]] == pytest.approx(observed)
    assert [b["predicted"] for b in details["calibration"]] == pytest.approx(predicted, abs=1e-6)
    if kept > 0:
        expected = sk.precision_recall_fscore_support(labels, guesses, average="macro", zero_division=np.nan)
        assert [scalars[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected[:3])
    if kept > 1:
        assert details["confusion"] == sk.confusion_matrix(labels, guesses).tolist()
    if kept > 2:
        hot = np.eye(classes)[labels]
        assert scalars["auroc"] == pytest.approx(sk.roc_auc_score(hot, chances), abs=0.002)
        assert scalars["average_precision"] == pytest.approx(
            sk.average_precision_score(hot, chances), abs=0.01
        )


def test_a_vocabulary_costs_a_few_words():
    fields = fields_of("cross_entropy", (torch.randn(2, 3, 50_000), torch.randint(50_000, (2, 3))))
    assert len(fields) < 20
    assert list(read_counts(summed(fields))[0]) == ["calibration_error"]


@pytest.mark.parametrize("classes", [2, 4, 40])
def test_sequences_masks_and_soft_labels_count_as_their_rows(classes):
    scores, labels = map(torch.tensor, many_classes(60, classes))
    plain = fields_of("cross_entropy", (scores, labels))
    padded = torch.cat([scores, scores[:6]]).reshape(6, 11, -1), torch.cat([labels, torch.full((6,), -100)])
    for batch in [
        (padded[0], padded[1].reshape(6, 11)),
        (scores.reshape(2, 5, 6, -1).movedim(-1, 1), labels.reshape(2, 5, 6)),
        (scores.clone().requires_grad_(), torch.eye(classes)[labels] * 0.9 + 0.1 / classes),
    ]:
        assert fields_of("cross_entropy", batch) == pytest.approx(plain, rel=0, abs=1e-9)
    ignored = fields_of("cross_entropy", (scores.bfloat16(), torch.full((60,), -100)))
    assert list(ignored) == list(plain) and read_counts(summed(ignored)) == ({}, {})


def test_multi_label_outputs_are_pooled():
    odds, labels = (array.reshape(-1, 5) for array in two_classes(500))
    scalars, _ = pooled(LOGITS, odds, labels)
    assert scalars["f1"] == pytest.approx(sk.f1_score(labels, odds > 0, average="micro"))


def test_what_is_undefined_is_left_out():
    scalars, _ = pooled(LOGITS, -np.ones(20), np.zeros(20))
    assert list(scalars) == ["calibration_error", "specificity", "npv", "brier"]
    scalars, _ = pooled(LOGITS, -np.ones(20), np.arange(20) % 2)
    assert "precision" not in scalars and (scalars["recall"], scalars["auroc"]) == (0, 0.5)
    assert pooled("mse", np.zeros(70), np.full(70, 0.1))[0].keys() == {"mae", "rmse"}
    assert fields_of("mse") == fields_of(LOGITS) == {} and read_counts({"examples": 1}) == ({}, {})
    assert fields_of("cross_entropy", many_classes(5, 3), many_classes(5, 4)) == {}


@pytest.mark.parametrize(
    ("loss", "width", "bad"),
    [(LOGITS, 1, math.nan), ("cross_entropy", 3, math.nan), ("mse", 1, math.nan), ("mse", 2, 1e30)],
)
def test_a_broken_output_changes_no_name_and_gives_no_metric(loss, width, bad):
    output, target = torch.rand(9, width), torch.rand(9, width)
    good = fields_of(loss, (output, target))
    output[3, 0] = bad
    broken = fields_of(loss, (output, target))
    assert list(broken) == list(good)
    assert not any(name.startswith(("sum/", "count/", "stat/")) for name in good)
    assert read_counts(summed(good, good))[0] and read_counts(summed(good, broken)) == ({}, {})


def test_counters_hold_billions_and_an_overflow_is_noticed():
    words = summed(fields_of(LOGITS, two_classes(64)))
    scalars, details = read_counts({name: word * 2**29 for name, word in words.items()})
    assert details["count"] == 2**35 and scalars["f1"] == read_counts(words)[0]["f1"]
    assert read_counts({name: word * 2**33 for name, word in words.items()}) == ({}, {})


@pytest.mark.parametrize(("columns", "centre"), [(1, 0), (1, 1e9), (3, 5), (40, 0)])
def test_regression_agrees_with_scikit_learn(columns, centre):
    rng = np.random.default_rng(0)
    labels = rng.normal(size=(500, columns)) * np.arange(1, columns + 1) + centre * np.arange(1, columns + 1)
    output = labels + rng.normal(size=labels.shape)
    expected = {
        "mae": sk.mean_absolute_error(labels, output),
        "rmse": math.sqrt(sk.mean_squared_error(labels, output)),
        **({"r2": sk.r2_score(labels, output)} if columns <= 32 else {}),
    }
    assert pooled("mse", output, labels)[0] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("loss", "width"), [(LOGITS, 1), ("cross_entropy", 3), ("cross_entropy", 40), ("mse", 2)]
)
def test_nonsense_from_a_lying_site_never_raises(loss, width):
    rng = random.Random(0)
    honest = summed(fields_of(loss, (torch.randn(50, width), torch.rand(50, width))))
    for _ in range(150):
        words = dict(honest)
        for name in rng.sample(list(words), rng.choice([1, 2, len(words)])):
            words[name] = rng.choice([0, 1, -1, 1]) * rng.getrandbits(rng.choice([1, 130, 170, 250]))
            if rng.random() < 0.1:
                del words[name]
        scalars, details = read_counts(words)
        json.dumps([scalars, details], allow_nan=False)
        assert all(0 <= value <= 1 for name, value in scalars.items() if name not in ("mae", "rmse", "r2"))


def slots_of(loss, output, target):
    counts = Counts(LOSSES[loss])
    counts.add(*LOSSES[loss].align(output, target))
    return counts.slots()


@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_the_names_that_travel_say_nothing_of_the_width_and_the_total_reads_the_same(loss):
    def batch(width):
        return torch.randn(9, width), torch.randn(9, width) if loss == "mse" else torch.randint(width, (9,))

    names = list(slots_of(loss, *batch(2)))
    for width in (*range(2, 35), 280, 281, 34_745):
        parts = [batch(width), batch(width)]
        offered = [slots_of(loss, *part) for part in parts]
        assert list(offered[0]) == names
        assert (
            read_slots(summed(*offered))
            == read_counts(summed(*(fields_of(loss, p) for p in parts)))
            != ({}, {})
        )
    mixed, _ = read_slots(summed(slots_of(loss, *batch(2)), slots_of(loss, *batch(4))))
    assert list(mixed) == (["mae", "rmse"] if loss == "mse" else [])
