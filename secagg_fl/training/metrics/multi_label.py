"""Each label of a multi-label output by itself. Pooled, they would credit knowing which label is common."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from secagg_fl.model.losses import Loss
from secagg_fl.training.metrics import classes, diagnostic, packing, slots
from secagg_fl.training.metrics.curves import Ranking
from secagg_fl.training.metrics.packing import Counters

SLOT, SLOTS = "m", 2_000
MAX_LABELS = 80
_MAX_BINS, _MAX_CURVES = 418, 10


def _empty_counters(labels: int) -> Counters:
    bins = min(_MAX_BINS, (3 * SLOTS // labels - 4) // 2)
    # By label, whether it holds, and the prediction or the score's bin.
    return {"confusion": np.zeros((labels, 2, 2), np.int64), "scores": np.zeros((labels, 2, bins), np.int64)}


class Labels:
    """A binary loss's predictions, counted by label."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._widths: set[int] = set()
        self._counters: Counters = {}

    def add(self, output: torch.Tensor, target: torch.Tensor) -> None:
        axis = self._loss.class_axis or (-1 if output.shape[-1] == 1 else 1)
        self._widths.add(width := output.shape[axis] if output.ndim > 1 else 1)
        if len(self._widths) > 1 or not 1 < width <= MAX_LABELS:
            self._counters = {}
            return
        self._counters = counters = self._counters or _empty_counters(width)
        scores, holds = (t.movedim(axis, -1).reshape(-1, width).cpu() for t in (output, target > 0.5))
        odds = (scores.double().logit() if self._loss.output == "probability" else scores.double()).numpy()
        edges = packing.bin_edges(2, counters["scores"].shape[-1])
        classes.tick(counters["confusion"], np.arange(width), holds.numpy(), odds > 0)
        classes.tick(counters["scores"], np.arange(width), holds.numpy(), edges.searchsorted(odds))

    def slots(self) -> dict[str, float]:
        values = list(packing.pack(self._counters, "").values()) if self._counters else []
        return slots.fill(SLOT, SLOTS, max(self._widths), values)


def _names(labels: int) -> list[str]:
    return list(packing.pack(_empty_counters(labels), f"{labels}/")) if 1 < labels <= MAX_LABELS else []


def by_label(
    words: Mapping[str, int], scalars: dict[str, float], details: dict[str, Any]
) -> tuple[dict[str, float], dict[str, Any]]:
    """Replaces what was read of all values together, where the sites also counted by label."""
    if not details or words.get(f"{SLOT}width") == words.get(f"{SLOT}sites"):  # absent, or all of one label
        return scalars, details
    scalars = {name: value for name, value in scalars.items() if name not in diagnostic.METRICS}
    details = {key: value for key, value in details.items() if key != "intervals"}
    named = slots.name_totals(words, SLOT, _names)
    labels = int(next(iter(named), "0/").partition("/")[0])
    counters = packing.unpack(named, f"{labels}/", _empty_counters(labels)) if labels else {}
    if not counters or any(int(counts.sum()) != details["count"] for counts in counters.values()):
        return scalars, details | {"labels": 0}
    rows, curves = [], []
    for label, (matrix, (others, own)) in enumerate(zip(*counters.values(), strict=True)):
        rows.append(classes.class_metrics(int(matrix[1, 1]), int(matrix[1].sum()), int(matrix[:, 1].sum())))
        if others.any() and own.any():
            ranking = Ranking(others, own)
            rows[label] |= {"auroc": ranking.auroc(), "average_precision": ranking.average_precision()}
            curves += [{"class": label, **ranking.curves()}] if labels <= _MAX_CURVES else []
    kept = {name: value for name, value in scalars.items() if name not in classes.OF_A_CLASS}
    details = details | {"labels": labels, "per_class": rows, "curves": curves, "confusion": []}
    return classes.mean_over(rows) | kept, details
