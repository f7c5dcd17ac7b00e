"""Dice and IoU of each class of a mask, over all the sites' pixels together."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

MASKS = "masks"  # a field that sites offer if their labels are masks


def read(details: Mapping[str, Any]) -> dict[str, float]:
    """The means leave out class 0, the background, unless each label is a channel of its own."""
    dice = {number: row["f1"] for number, row in enumerate(details.get("per_class", ())) if "f1" in row}
    metrics: dict[str, float] = {}
    for name, values in {"dice": dice, "iou": {n: value / (2 - value) for n, value in dice.items()}}.items():
        if foreground := [value for number, value in values.items() if number or details.get("labels")]:
            metrics |= {name: fmean(foreground), **{f"{name}_{n}": value for n, value in values.items()}}
    return metrics
