"""Pooled statistics of all the sites' rows, from secure sums alone."""

import math
from collections.abc import Mapping
from typing import Any

from secagg_fl.data.names import LABEL, keys_of
from secagg_fl.data.options import DataOptions
from secagg_fl.data.preprocessing import Class, listed_classes
from secagg_fl.data.schema import Schema, shared_schema
from secagg_fl.queries.base import Ask, Cohort
from secagg_fl.queries.categories import common_values, count_values
from secagg_fl.queries.summary import MAX_EDGES, ColumnSummary, TableSummary, histograms, summarise

_MAX_NUMBERED_CLASSES = 20  # a table's label with more different numbers is shown as a quantity


async def pooled_statistics(
    schemas: Mapping[str, Schema], options: DataOptions, ask: Ask, *, regression: bool | None = None
) -> dict[str, Any]:
    """`other` counts the rows whose value is not listed, or too rare at their site to be counted."""
    shared, cohort = shared_schema(schemas, options), Cohort(ask, all_rows=True)
    has_label = shared.has_one_label
    pool = await summarise(cohort, [*shared.columns, *([LABEL] if has_label else [])], options)
    classes = listed_classes(options)
    if classes and shared.kind in ("arrays", "other"):
        classes = tuple(Class(name=entry.name, labels=(str(n),)) for n, entry in enumerate(classes))
    text = [name for name in shared.columns if pool.columns[name].has_text and name not in options.categories]
    find_classes = has_label and classes is None and (not regression or pool.columns[LABEL].has_text)
    values = await common_values(cohort, [*text, *([LABEL] if find_classes else [])])
    values |= {name: keys_of(listed) for name, listed in options.categories.items()}
    if classes and has_label:
        values[LABEL] = [label for entry in classes for label in entry.labels]
    counts = await count_values(cohort, values)
    if find_classes and regression is None and _is_quantity(shared, pool, counts[LABEL]):
        del counts[LABEL]
    edges = {
        name: _edges(facts) for name, facts in pool.columns.items() if name not in counts and facts.present
    }
    bins = await histograms(cohort, edges)

    statistics: dict[str, Any] = {"rows": pool.rows, "label": shared.label, "columns": {}}
    for name, facts in pool.columns.items():
        entry: dict[str, Any] = {"missing": pool.rows - facts.present}
        if name in counts:
            entry |= {"categories": counts[name], "other": facts.present - sum(counts[name].values())}
        elif facts.present:
            histogram = {"edges": edges[name], "counts": bins[name]}
            entry = {"mean": facts.mean, "std": facts.std, **entry, "histogram": histogram}
        else:
            entry = {"mean": None, "std": None, **entry}
        if name == LABEL and name in counts:
            merged = {c.name: sum(counts[LABEL][label] for label in c.labels) for c in classes or ()}
            statistics |= {"classes": merged or counts[LABEL], "other": entry["other"]}
        else:
            statistics["columns"][name or shared.label or "label"] = entry
    return statistics


def _is_quantity(shared: Schema, pool: TableSummary, counts: Mapping[str, int]) -> bool:
    is_varied = shared.kind == "table" and len(counts) > _MAX_NUMBERED_CLASSES
    return not pool.columns[LABEL].has_text and (is_varied or 2 * sum(counts.values()) < pool.rows)


def _edges(facts: ColumnSummary) -> list[float]:
    """Round numbers over 2.5 standard deviations each way. The two outer bins have no far edge."""
    if not facts.std:
        return [facts.mean]
    power = math.floor(math.log10(facts.std / 2))
    step = next(size for size in (1, 2, 5, 10) if size * 10.0**power >= facts.std / 3)
    first, last = (round((facts.mean + side * 2.5 * facts.std) / (step * 10.0**power)) for side in (-1, 1))
    return sorted({float(f"{place * step}e{power}") for place in range(first, last + 1)[:MAX_EDGES]})
