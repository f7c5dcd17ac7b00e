"""Metrics as fields of a secure sum: each is a sum and a count, so that the pooled mean is exact."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from secagg_fl.data.tables.columns import Array
from secagg_fl.model.state import under
from secagg_fl.protocol import exact
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.text import printable
from secagg_fl.training.batches import BatchTotals
from secagg_fl.training.labels import Doubt
from secagg_fl.training.scoring import LOG_PERPLEXITY

EXAMPLES = "examples"
_BY_LABEL = "by label/"  # the loss that stands if every site offers it, since rows may differ in length
_LONGEST_VECTOR = 1000
Metrics = dict[str, tuple[float, float]]  # each as (sum, count)


def own_metrics(returned: object, examples: int) -> Metrics:
    """Reads what a trainer or scorer returned. A plain number is weighted by the site's examples."""
    if returned is None:
        return {}
    if not isinstance(returned, Mapping):
        raise TypeError(f"it should return a dict of metrics or None, not a {type(returned).__name__}")
    metrics: Metrics = {}
    for name, value in returned.items():
        if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()) or name == EXAMPLES:
            raise ValueError(f"a metric's name should be short text other than {EXAMPLES!r}, not {name!r}")
        try:
            totals, counts = _totals_and_counts(value, examples)
        except (TypeError, ValueError, RuntimeError):
            raise Refusal(
                Code.BAD_METRIC,
                detail=f"The metric {name} is {value!r:.200}. Return a number, a vector of at most "
                f"{_LONGEST_VECTOR} numbers, or a tuple (total, count) of either.",
            ) from None
        names = [f"{name}_{place}" for place in range(totals.size)] if totals.ndim else [name]
        metrics |= zip(names, zip(totals.ravel().tolist(), counts.ravel().tolist(), strict=True), strict=True)
    return metrics


def _totals_and_counts(value: Any, examples: int) -> Sequence[Array]:
    if isinstance(value, tuple) or (isinstance(value, list) and _is_a_pair(value)):
        totals, counts = np.broadcast_arrays(*map(_numbers, value))
        # Two scores of classes, most likely.
        if (
            (counts < 0) | ((counts > 0) & (counts < 1)) | ((counts == 0) & (totals > 0) & (totals <= 1))
        ).any():
            raise ValueError
        return totals, counts
    return np.broadcast_arrays(_numbers(value) * examples, float(examples))


def _is_a_pair(value: list[Any]) -> bool:
    """Release 0.2 took a list for (total, count) where its second number looks like a count."""
    if len(value) != 2 or np.ndim(count := _numbers(value[1])):
        return False
    return not torch.as_tensor(value[1]).is_floating_point() or bool(count > 1 and count % 1 == 0)


def _numbers(value: Any) -> Array:
    if isinstance(value, list):
        value = list(map(float, value))
    numbers = value.detach().cpu().double().numpy() if torch.is_tensor(value) else np.asarray(value)
    numbers = (
        np.asarray(float(numbers.item())) if numbers.size == 1 else numbers.astype(float, casting="same_kind")
    )
    if numbers.ndim > 1 or not 0 < numbers.size <= _LONGEST_VECTOR:
        raise ValueError
    return numbers


def finding_fields(findings: BatchTotals, examples: int) -> dict[str, float]:
    """Only dicts, and labels with a further axis, can need these. Their names depend on nothing else."""
    if not (findings.has_long_labels or findings.has_keys):
        return {}
    fields: dict[str, float] = {doubt.field: int(doubt in findings.doubts) for doubt in Doubt}
    if findings.rows:
        total, count = (part * (examples / findings.rows) for part in findings.loss_by_label)
        if exact.is_finite(total) and exact.is_finite(count):
            fields |= {f"{_BY_LABEL}sum/loss": total, f"{_BY_LABEL}count/loss": count}
    return fields


def doubts_in(fields: Mapping[str, float]) -> list[str]:
    return [doubt.value for doubt in Doubt if fields.get(doubt.field)]


def metric_fields(prefix: str, metrics: Metrics, log: logging.Logger) -> dict[str, float]:
    fields = {}
    for name, (total, count) in metrics.items():
        if exact.is_finite(total) and exact.is_finite(count):
            fields[f"{prefix}sum/{name}"], fields[f"{prefix}count/{name}"] = total, count
        elif name == "loss":
            fix = "Look for NaN or infinity in the data, or lower the learning rate."
            raise Refusal(Code.NOT_FINITE, detail=f"The loss is {total}. {fix}")
        else:  # never a zero in its place, which would hide the others less
            log.warning("the metric %s is not finite, so this site does not offer it", name)
    return fields


def means_of(fields: Mapping[str, float], prefix: str = "") -> dict[str, float]:
    """The means, and never a count."""
    sums, counts = under(f"{prefix}sum/", fields), under(f"{prefix}count/", fields)
    means = {name: total / counts[name] for name, total in sums.items() if counts.get(name)}
    if LOG_PERPLEXITY in means:
        means["perplexity"] = math.exp(min(means.pop(LOG_PERPLEXITY), 700))
    return means if prefix else means | means_of(fields, _BY_LABEL)


def common_fields(offered: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """A field is summed only if every member of the sum offers it."""
    first, *others = offered
    shared = set(first).intersection(*others)
    return tuple(field for field in dict.fromkeys(first) if field in shared)


def not_offered_by_all(offered: Iterable[str], summed: Mapping[str, int]) -> Iterator[str]:
    for name in sorted(under("sum/", dict.fromkeys(set(offered) - summed.keys()))):
        yield (
            f"the metric {printable(name)} is left out, since it is missing or not finite at some site. Have "
            "the `scorer` return (total, count) for it at every site, with (0, 0) where it is not defined"
        )


def describe(metrics: Metrics) -> str:
    return "".join(f", {name} {total / count:.4g}" for name, (total, count) in metrics.items() if count)
