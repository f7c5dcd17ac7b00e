"""What a paper reports of a classifier of two classes: further metrics, and 95% intervals."""

import math

import numpy as np
from numpy.typing import NDArray

from secagg_fl.training.metrics import packing

METRICS = ("specificity", "npv", "brier")
_Z = 1.959963984540054


def diagnose(
    counters: packing.Counters, auroc: float | None
) -> tuple[dict[str, float], dict[str, list[float]]]:
    """The further metrics, and the intervals. Those take each prediction to be another person's."""
    ((right_no, wrong_yes), (wrong_no, right_yes)), (others, cases) = (
        counters["confusion"],
        counters["scores"][0],
    )
    shares = {
        "accuracy": (right_no + right_yes, wrong_no + wrong_yes),
        "recall": (right_yes, wrong_no),
        "specificity": (right_no, wrong_yes),
        "precision": (right_yes, wrong_yes),
        "npv": (right_no, wrong_no),
    }
    defined = {
        name: (int(right), int(right + wrong)) for name, (right, wrong) in shares.items() if right + wrong
    }
    metrics = {name: right / count for name, (right, count) in defined.items() if name in METRICS}
    intervals = {name: _wilson(*counts) for name, counts in defined.items()}
    edges = packing.bin_edges(2, len(cases))
    chance = 1 / (1 + np.exp(-np.convolve(np.pad(edges, 1, "edge"), [0.5, 0.5], "valid")))
    metrics["brier"] = float((others @ chance**2 + cases @ (1 - chance) ** 2) / (others + cases).sum())
    has_enough = min(others.sum(), cases.sum()) > 1
    error = _Z * math.sqrt(_variance(cases, others) + _variance(others, cases)) if has_enough else 0
    if auroc is not None and error:
        intervals["auroc"] = [max(auroc - error, 0.0), min(auroc + error, 1.0)]
    return metrics, intervals


def _wilson(right: int, count: int) -> list[float]:
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return [min(max((right + _Z**2 / 2 + side * half) / (count + _Z**2), 0.0), 1.0) for side in (-1, 1)]


def _variance(own: NDArray[np.int64], rivals: NDArray[np.int64]) -> float:
    """One class's part in DeLong's variance: that of the share of its rivals that a row outranks."""
    below, count = (rivals.cumsum() - rivals / 2) / rivals.sum(), float(own.sum())
    return float(own @ (below - own @ below / count) ** 2 / (count - 1) / count)
