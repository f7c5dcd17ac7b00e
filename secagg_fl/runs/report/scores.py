"""The latest scores, how they moved from round to round, and a classifier's curves and classes."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from secagg_fl.runs.report import charts
from secagg_fl.runs.state import Record

_MAX_METRICS, _MAX_CHARTS, _MAX_HEADLINES, _MAX_SITES, _MAX_COLUMNS = 40, 9, 4, 30, 7
_MAX_CLASSES, _WIDEST_NAMED_MATRIX = 30, 6
_SOURCES = {
    "test": "Sites' test rows",
    "holdout": "Coordinator's test set",
    "on_train": "Sites' training rows",
    "train": "While training",
}
_UNSEEN = ("test", "holdout")


class Metric(NamedTuple):
    """How a metric is named, explained and written."""

    name: str
    meaning: str = ""
    is_share: bool = False

    def show(self, value: object) -> str:
        return charts.percent(value) if self.is_share else charts.number(value)


_KNOWN = {  # the most telling first
    "dice": Metric(
        "Dice",
        "The overlap with the real masks, as a mean over the classes but any background. 1 is perfect.",
    ),
    "iou": Metric("IoU", "That overlap over the union, as a mean over the same classes. 1 is perfect."),
    "perplexity": Metric(
        "Perplexity", "Among how many tokens the model is in effect guessing. 1 is perfect."
    ),
    "accuracy": Metric("Accuracy", "How many predictions were right.", True),
    "auroc": Metric("AUROC", "How often a case scores above a non-case. 0.5 is guessing, 1 is perfect."),
    "c_index": Metric("C-index", "How often the earlier event of two at one site has the higher risk."),
    "recall": Metric("Recall", "Of the real cases, how many the model found (sensitivity).", True),
    "precision": Metric("Precision", "Of the cases that the model named, how many were real.", True),
    "mae": Metric("Mean error (MAE)", "How far off a prediction is on average, in the label's units."),
    "rmse": Metric("RMSE", "Like the mean error, but large misses weigh more."),
    "r2": Metric(
        "R\N{SUPERSCRIPT TWO}", "The share of variation explained. 0 is guessing the mean, 1 is perfect."
    ),
    "loss": Metric("Loss", "The error that training reduces. Lower is better."),
    "f1": Metric("F1", "Precision and recall in one number. 1 is perfect."),
    "specificity": Metric("Specificity", "Of the real non-cases, how many the model cleared.", True),
    "npv": Metric("NPV", "Of those that the model cleared, how many were real non-cases.", True),
    "brier": Metric("Brier score", "The mean squared error of the predicted chances. 0 is perfect."),
    "average_precision": Metric("Average precision", "Precision over all thresholds. 1 is perfect."),
    "calibration_error": Metric(
        "Calibration error", "How far stated chances are from real ones. 0 is perfect."
    ),
}


class _Latest(NamedTuple):
    source: str
    is_test: bool
    round: int
    values: Mapping[str, Any]


class _Scored(NamedTuple):
    """The rounds that have scores from one source."""

    source: str
    rounds: NDArray[np.int64]
    tables: list[dict[str, Any]]

    def latest(self) -> _Latest:
        return _Latest(_SOURCES[self.source], self.source in _UNSEEN, int(self.rounds[-1]), self.tables[-1])

    def series(self, key: str) -> charts.Series | None:
        values = np.array([table.get(key, math.nan) for table in self.tables], float)
        if not (drawable := abs(values) < 1e300).any():
            return None
        colour = list(_SOURCES).index(self.source)
        return charts.Series(_SOURCES[self.source], colour, self.rounds[drawable], values[drawable])


def summarise_scores(history: Sequence[Record]) -> dict[str, Any] | None:
    sources = [found for source in _SOURCES if (found := _scored(source, history))]
    latest = [source.latest() for source in sources]
    if not (metrics := _metrics([last.values for last in latest])):
        return None
    # A user's own metric is the one that they care about.
    ranked = sorted((key for key in metrics if key in latest[0].values), key=_KNOWN.__contains__)
    shown = dict(list(metrics.items())[:_MAX_METRICS])
    curves = []
    for key in sorted(shown, key=lambda key: (key != "loss", key in _KNOWN))[:_MAX_CHARTS]:
        series = [line for source in sources if (line := source.series(key))]
        if series:
            span = history[0]["round"], history[-1]["round"]
            curves.append((shown[key], charts.over_rounds(series, *span, shown[key].is_share)))
    return {
        "latest": latest,
        "headlines": [(metrics[key], latest[0].values[key]) for key in ranked[:_MAX_HEADLINES]],
        "metrics": shown,
        "more": len(metrics) - len(shown),
        "curves": curves,
        "sites": _by_site(history),
    }


def summarise_intervals(history: Sequence[Record], details: Mapping[str, Any], number: int) -> list[Any]:
    """Pixels or tokens of one example are not independent, so they get none."""
    record = next((record for record in reversed(history) if record["round"] == number), {})
    scores = record.get("test") or record.get("holdout") or {}
    intervals = details.get("intervals", {}) if scores.get("examples") == details["count"] else {}
    return [
        (_KNOWN[key], scores[key], *intervals[key]) for key in _KNOWN if key in intervals and key in scores
    ]


def summarise_folds(found: Mapping[str, Any]) -> list[Any]:
    return [
        (metric, [fold[key] for fold in found["folds"]], found["mean"][key], found["sd"][key])
        for key, metric in list(_metrics([found["mean"]]).items())[:_MAX_METRICS]
    ]


def _scored(source: str, history: Sequence[Record]) -> _Scored | None:
    tables = [record.get(source) for record in history]
    if source == "train":
        pairs = zip(history, tables, strict=True)
        tables = [{"loss": r["loss"], **(table or {})} if "loss" in r else table for r, table in pairs]
    numbers = [record["round"] for record in compress(history, tables)]
    return _Scored(source, np.array(numbers), list(filter(None, tables))) if numbers else None


def _metrics(tables: Sequence[Mapping[str, Any]]) -> dict[str, Metric]:
    keys = {key for table in tables for key in table} - {"examples"}
    if "iou" in keys:  # the table of classes has these
        keys = {key for key in keys if not re.fullmatch(r"(dice|iou)_\d+", key)}
    known = {key: metric for key, metric in _KNOWN.items() if key in keys}
    return known | {key: Metric(key) for key in sorted(keys - known.keys())}


def _by_site(history: Sequence[Record]) -> dict[str, Any] | None:
    if not (record := next((record for record in reversed(history) if record.get("sites")), None)):
        return None
    rows = sorted(record["sites"].items())[:_MAX_SITES]
    return {
        "round": record["round"],
        "rows": rows,
        "metrics": dict(list(_metrics([values for _, values in rows]).items())[:_MAX_COLUMNS]),
        "more": len(record["sites"]) - len(rows),
    }


def summarise_classes(details: Mapping[str, Any], class_names: Sequence[str] | None) -> dict[str, Any]:
    labels = details.get("labels")  # how many, if each was counted by itself
    is_named = class_names is not None and len(class_names) == (labels or details["classes"])
    per_class, curves, bins = details.get("per_class", []), details.get("curves", []), details["calibration"]
    unit = "label" if labels else "class"
    names = class_names if class_names and is_named else [f"{unit} {n}" for n in range(len(per_class))]

    def chart(key: str) -> charts.Chart | None:
        series = [charts.Series(names[c["class"]], n, *np.transpose(c[key])) for n, c in enumerate(curves)]
        return charts.unit_square(series) if series else None

    rows = list(zip(names, per_class, strict=False))
    if len(rows) > _MAX_CLASSES and not labels:
        rows = sorted(rows, key=lambda row: row[1].get("f1", 2))[:_MAX_CLASSES]
    predicted, observed = ([b[key] for b in bins] for key in ("predicted", "observed"))
    return {
        "names": names,
        "unit": unit,
        "case": names[1] if details["classes"] == 2 and not labels else None,
        "has_aurocs": (labels or details["classes"] > 2) and any("auroc" in row for row in per_class),
        "count": details["count"],
        "roc": chart("roc"),
        "precision_recall": chart("precision_recall"),
        "auroc_within": float(np.mean([curve["auroc_within"] for curve in curves] or 0)),
        "calibration": charts.unit_square([charts.Series("", 0, predicted, observed)]),
        "fewest_in_bin": min(b["count"] for b in bins),
        "confusion": [
            [(n, round(n / max(sum(row), 1), 2)) for n in row] for row in details.get("confusion", [])
        ],
        "is_wide": details["classes"] > _WIDEST_NAMED_MATRIX,
        "rows": rows,
        "more": len(per_class) - len(rows),
    }
