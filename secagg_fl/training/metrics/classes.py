"""A classifier's predictions as counts, and the metrics of their total."""

import re
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from secagg_fl.model.losses import Loss, class_labels
from secagg_fl.protocol import exact
from secagg_fl.training.metrics import diagnostic, packing
from secagg_fl.training.metrics.curves import Ranking
from secagg_fl.training.metrics.packing import CALIBRATION_BINS, Counters

SLOT, SLOTS = "c", 298  # the most fields that any number of classes gives
OF_A_CLASS = ("precision", "recall", "f1", "auroc", "average_precision")
_TOTAL = re.compile(r"(classes/([2-9]|[1-9][0-9]{1,9})/)all")
_CALIBRATION_EDGES = np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1]


class Predictions:
    """Each position of a sequence, pixel of a mask and label of a multi-label output is one prediction."""

    def __init__(self, loss: Loss) -> None:
        self._kind = loss.output
        self._widths: set[int] = set()
        self._counters: Counters = {}
        self._edges = np.zeros(0)
        self._all = 0
        self._confidence = np.zeros(CALIBRATION_BINS)

    def add(self, output: torch.Tensor, target: torch.Tensor) -> None:
        classes = output.shape[1] if self._kind == "classes" else 2
        self._widths.add(classes)
        if len(self._widths) > 1 or classes < 2:  # it picks among positions, say, and not among classes
            return
        if not self._counters:
            self._counters = packing.empty_counters(classes)
            if "scores" in self._counters:
                self._edges = packing.bin_edges(classes, self._counters["scores"].shape[-1])
        if self._kind != "classes":
            scores = output.cpu().double().flatten()
            odds = scores.logit() if self._kind == "probability" else scores
            self._add_binary(odds, (target > 0.5).flatten().long().cpu())
            return
        labels = class_labels(target).flatten().to(output.device)
        scores = output.movedim(1, -1).reshape(-1, classes)
        if not (known := (labels >= 0) & (labels < classes)).all():
            scores, labels = scores[known], labels[known]
        if classes == 2:
            self._add_binary(scores.cpu().double().diff().flatten(), labels.cpu())
        else:
            self._add_many(scores, labels.cpu())

    def _add_binary(self, odds: torch.Tensor, labels: torch.Tensor) -> None:
        self._count(labels.numpy(), (odds > 0).long().numpy(), odds.sigmoid().numpy(), labels.numpy())
        self._count_scores(odds.numpy()[:, None], labels.numpy()[:, None])

    def _add_many(self, scores: torch.Tensor, labels: torch.Tensor) -> None:
        has_curves = "scores" in self._counters
        # A vocabulary's scores are too large to copy from their device.
        chances = (scores.cpu().double() if has_curves else scores.float()).softmax(1)
        guesses, confidence = scores.argmax(1).cpu(), chances.amax(1).cpu().double()
        self._count(labels.numpy(), guesses.numpy(), confidence.numpy(), (guesses == labels).numpy())
        if has_curves:
            self._count_scores(chances.logit().numpy(), labels.numpy()[:, None] == np.arange(scores.shape[1]))

    def _count(
        self, labels: NDArray[Any], guesses: NDArray[Any], chances: NDArray[Any], events: NDArray[Any]
    ) -> None:
        self._all += len(labels)
        # A NaN goes in no bin, so that the total does not add up and no metric is read from it.
        chances, events = chances[real := ~np.isnan(chances)], events[real]
        bins = _CALIBRATION_EDGES.searchsorted(chances)
        tick(self._counters["calibration"], events, bins)
        self._confidence += np.bincount(bins, chances, CALIBRATION_BINS)
        if "confusion" in self._counters:
            tick(self._counters["confusion"], labels, guesses)
        elif "margins" in self._counters:
            for row, classes in enumerate((labels[labels == guesses], labels, guesses)):
                tick(self._counters["margins"][row], classes)

    def _count_scores(self, odds: NDArray[Any], is_label: NDArray[Any]) -> None:
        tick(self._counters["scores"], np.arange(odds.shape[1]), is_label, self._edges.searchsorted(odds))

    @property
    def width(self) -> int:
        return min(self._widths) if len(self._widths) == 1 and self._counters else 0

    def fields(self) -> dict[str, int | float]:
        return _fields(self.width, self._all, self._confidence.tolist(), self._counters) if self.width else {}


def names(classes: int) -> list[str]:
    return (
        list(_fields(classes, 0, [0] * CALIBRATION_BINS, packing.empty_counters(classes)))
        if classes > 1
        else []
    )


def _fields(classes: int, total: int, confidence: list[float], counters: Counters) -> dict[str, int | float]:
    prefix = f"classes/{classes}/"
    by_bin = {f"{prefix}p{place}": summed for place, summed in enumerate(confidence)}
    return {f"{prefix}all": total, **by_bin, **packing.pack(counters, prefix)}


def tick(counts: NDArray[np.int64], *places: NDArray[Any]) -> None:
    cells = np.ravel(np.ravel_multi_index(places, counts.shape))
    counts += np.bincount(cells, minlength=counts.size).reshape(counts.shape)


def read(words: Mapping[str, int]) -> tuple[dict[str, float], dict[str, Any]] | None:
    if not (found := next(filter(None, map(_TOTAL.fullmatch, words)), None)):
        return None
    prefix, classes, total = found[1], int(found[2]), words[found[0]] >> exact.FRACTION_BITS
    try:
        counters = packing.unpack(words, prefix, packing.empty_counters(classes))
        confidence = [exact.decode(words[f"{prefix}p{place}"]) for place in range(CALIBRATION_BINS)]
    except KeyError:
        return None
    if not _adds_up(counters, confidence, total):
        return None
    bins = [
        {"predicted": min(summed / (no + yes), 1.0), "observed": yes / (no + yes), "count": no + yes}
        for summed, no, yes in zip(confidence, *counters["calibration"].tolist(), strict=True)
        if no + yes
    ]
    rows = [class_metrics(*counts) for counts in _margins(counters).T.tolist()]
    details: dict[str, Any] = {"version": 1, "classes": classes, "count": total, "calibration": bins}
    if rows:
        details["per_class"] = rows
    if "confusion" in counters:
        details["confusion"] = counters["confusion"].tolist()
    for label, (others, own) in enumerate(counters.get("scores", ()), 1 if classes == 2 else 0):
        if others.any() and own.any():
            ranking = Ranking(others, own)
            rows[label] |= {"auroc": ranking.auroc(), "average_precision": ranking.average_precision()}
            details.setdefault("curves", []).append({"class": label, **ranking.curves()})
    scalars = mean_over(rows[1:] if classes == 2 else rows)
    scalars["calibration_error"] = sum(b["count"] * abs(b["predicted"] - b["observed"]) for b in bins) / total
    if classes == 2:
        further, details["intervals"] = diagnostic.diagnose(counters, scalars.get("auroc"))
        scalars |= further
    return scalars, details


def mean_over(rows: list[dict[str, float]]) -> dict[str, float]:
    """Each metric's, over the classes for which it is defined."""
    return {
        name: fmean(values) for name in OF_A_CLASS if (values := [row[name] for row in rows if name in row])
    }


def _margins(counters: Counters) -> NDArray[np.int64]:
    if (matrix := counters.get("confusion")) is not None:
        return np.stack([matrix.diagonal(), matrix.sum(1), matrix.sum(0)])
    return counters.get("margins", np.zeros((3, 0), np.int64))


def _adds_up(counters: Counters, confidence: list[float], total: int) -> bool:
    """False after a NaN, a counter that overflowed into its neighbour, or a clumsy lie."""
    hits, labels, guesses = _margins(counters)
    wholes = [counters["calibration"], *counters.get("scores", ()), *((labels, guesses) if len(hits) else ())]
    in_bins = counters["calibration"].sum(0).tolist()
    return (
        total > 0
        and all(int(counts.sum()) == total for counts in wholes)
        and bool((hits <= np.minimum(labels, guesses)).all())
        and all(0 <= summed <= count * 1.001 for summed, count in zip(confidence, in_bins, strict=True))
    )


def class_metrics(hits: int, labels: int, guesses: int) -> dict[str, float]:
    ratios = {"precision": (hits, guesses), "recall": (hits, labels), "f1": (2 * hits, labels + guesses)}
    return {"count": labels} | {name: part / whole for name, (part, whole) in ratios.items() if whole}
