"""Table 1: the rows' characteristics, in all and by group."""

import math
from collections.abc import Sequence
from itertools import combinations, islice
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator
from scipy import special

from secagg_fl.data.tables.columns import Array
from secagg_fl.queries.base import MAX_FIELDS
from secagg_fl.queries.summary import MOMENTS_WIDTH, decode_moments
from secagg_fl.settings import Name
from secagg_fl.studies.base import (
    BINARY,
    COMMON_STEPS,
    Analysis,
    AnalysisFailed,
    Findings,
    Groups,
    Levels,
    StudySites,
    StudyStep,
    StudyView,
    groups_of,
    large_groups,
)
from secagg_fl.studies.design import moments_of
from secagg_fl.studies.formula import MAX_TERMS, Variable
from secagg_fl.studies.quartiles import MAX_MARKS, RanksStep, Sample, quartiles
from secagg_fl.studies.suppression import is_small, suppressed


class SummaryStep(StudyStep[dict[str, list[list[int]]]]):
    """For each column and group: the rows that are missing, and then each level's count or the moments."""

    topic = "summary"
    what = "for each group and column, the missing values, and each category's count or the mean and spread"
    groups: Groups
    levels: Annotated[Levels, Field(max_length=MAX_TERMS)] = Field(default_factory=dict)

    @property
    def _widths(self) -> dict[str, int]:
        widths = {v.column: 2 + MOMENTS_WIDTH for v in self.analysis.columns}
        return {name: 2 + len(self.levels[name]) if name in self.levels else n for name, n in widths.items()}

    @property
    def size(self) -> int:
        return len(self.groups) * sum(self._widths.values())

    def at_site(self, view: StudyView) -> list[int]:
        group, numbers = groups_of(view, self.analysis.by, self.groups), []
        view.require(group >= 0)
        for variable in self.analysis.columns:
            if (levels := self.levels.get(variable.column)) is None:
                values = view.numbers(variable.name)
            else:
                counted = Variable(name=variable.name, categorical=variable.categorical or levels == BINARY)
                codes = view.codes(counted, levels)
                values = np.where(view.column(variable.name).present, codes + 1, np.nan)
            for own in (values[group == place] for place in range(len(self.groups))):
                present = own[~np.isnan(own)]
                numbers.append(len(own) - len(present))
                if levels is None:
                    numbers += [len(present), *moments_of(present)]
                else:  # the first count is of the values that are not listed
                    numbers += np.bincount(present.astype(int), minlength=1 + len(levels)).tolist()
        return numbers

    def decode(self, total: Sequence[int]) -> dict[str, list[list[int]]]:
        numbers = iter(total)
        return {name: [list(islice(numbers, n)) for _ in self.groups] for name, n in self._widths.items()}


class Table1(Analysis):
    """Text, `C(...)` and columns of 0 and 1 are counted. Other numbers are summarised."""

    steps = (*COMMON_STEPS, SummaryStep, RanksStep)
    kind: Literal["table1"] = "table1"
    columns: Annotated[tuple[Variable, ...], Field(min_length=1, max_length=MAX_TERMS)]
    by: Name | None = None

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        if len({variable.column for variable in self.variables}) < len(self.variables):
            raise ValueError("names a column twice, in `columns` or as `by`. Name it once")
        return self

    @property
    def variables(self) -> tuple[Variable, ...]:
        return (*self.columns, Variable(name=self.by, categorical=True)) if self.by else self.columns

    def describe(self) -> str:
        columns = ", ".join(map(str, self.columns))
        return f"Table 1 (counts, means and quartiles) of {columns}" + f", by {self.by}" * bool(self.by)

    async def run(self, sites: StudySites) -> Findings:
        survey = await sites.survey(self)
        groups = survey.groups(self.by)
        levels = {v.column: BINARY for v in self.columns if survey.content[v.column].is_binary}
        levels |= {v.column: survey.levels[v.column] for v in self.columns if v.column in survey.levels}
        widest = sum(2 + len(levels[v.column]) if v.column in levels else MAX_MARKS for v in self.columns)
        if widest * (len(groups) + 1) > MAX_FIELDS:
            raise AnalysisFailed("it has too many columns and groups for one sum. Split it into two tables.")
        sums = await sites.sum(SummaryStep(analysis=self, groups=groups, levels=levels))
        first = self.columns[0].column
        sizes = np.array([sum(each if first in levels else each[:2]) for each in sums[first]])
        names, kept, warnings = large_groups(self.by, groups, sizes, int(sizes.sum()) < survey.rows)
        sizes, columns, samples = sizes[kept], {}, dict[tuple[int, int], Sample]()
        for place, variable in enumerate(self.columns):
            own = [sums[variable.column][group] for group in kept]
            if variable.column in levels:
                columns[variable.name] = _categories(np.array(own).T, levels[variable.column], names, sizes)
            else:
                columns[variable.name], found = _quantity(own, names)
                samples |= {(place, group): sample for group, sample in found.items()}
        found_quartiles = await quartiles(sites, self, tuple(groups[group] for group in kept), samples)
        for (place, group), (low, median, high) in found_quartiles.items():
            entry = columns[self.columns[place].name]["groups"][names[group]]
            entry |= {"median": median, "q1": low, "q3": high}
        rows = int(sizes.sum())
        return {
            "rows": rows,
            "left_out": survey.rows - rows,
            "groups": dict(zip(names, [rows, *sizes.tolist()], strict=False)),
            "columns": columns,
            "warnings": warnings,
        }


def _categories(counts: Array, levels: Sequence[str], names: Sequence[str], sizes: Array) -> dict[str, Any]:
    """A test or a difference would give a hidden count back, so such a column has neither."""
    table, groups = suppressed(counts), {}
    for place, (name, size) in enumerate(zip(names, [sizes.sum(), *sizes], strict=False)):
        missing, other, *shown = (row[place] for row in table)
        percent = [None if count is None else float(100 * count / size) for count in shown]
        groups[name] = {
            "missing": missing,
            "other": other,
            "counts": dict(zip(levels, shown, strict=True)),
            "percent": dict(zip(levels, percent, strict=True)),
        }
    entry: dict[str, Any] = {"groups": groups, "smd": None, "p": None}
    counts = counts[1:][counts[1:].any(1)].astype(float)
    if min(counts.shape) > 1 and counts.any(0).all() and not any(None in row for row in table):
        expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
        freedom = (len(counts) - 1) * (len(sizes) - 1)
        entry["p"] = float(special.chdtrc(freedom, ((counts - expected) ** 2 / expected).sum()))
        entry["smd"] = _largest([_distance(a, b) for a, b in combinations((counts / counts.sum(0)).T, 2)])
    return entry


def _distance(a: Array, b: Array) -> float:
    """Yang and Dalton's standardised difference of two sets of shares."""
    if not (a * b).any():
        return math.inf
    covariance = (np.diag(a + b) - np.outer(a, a) - np.outer(b, b)) / 2
    return math.sqrt(max((a - b) @ np.linalg.pinv(covariance, rcond=1e-12) @ (a - b), 0))


def _largest(differences: Sequence[float]) -> float | None:
    return float(max(differences)) if np.isfinite(differences).all() else None


def _quantity(sums: list[list[int]], names: Sequence[str]) -> tuple[dict[str, Any], dict[int, Sample]]:
    """If a group has few values, none has figures, since its mean would follow from the others'."""
    counts, samples = np.array([each[:2] for each in sums]).T, {}
    missing, present = suppressed(counts)
    blank = dict.fromkeys(("mean", "sd", "median", "q1", "q3"))
    groups = {name: {"n": present[at], "missing": missing[at], **blank} for at, name in enumerate(names)}
    pooled = [sum(each) for each in zip(*sums, strict=True)]
    for place, (name, (_, rows, *limbs)) in enumerate(zip(names, [pooled, *sums], strict=False)):
        if rows and not is_small(counts[1]).any():
            mean, sd = decode_moments(limbs, rows)
            samples[place] = Sample(rows, mean, sd * math.sqrt(rows / (rows - 1)))
            groups[name] |= {"mean": mean, "sd": samples[place].sd}
    entry: dict[str, Any] = {"groups": groups, "smd": None, "p": None}
    each = [sample for place, sample in samples.items() if place]
    if len(each) > 1 and all(sample.sd for sample in each):
        pairs = combinations(each, 2)
        entry["smd"] = max(abs(a.mean - b.mean) / math.sqrt((a.sd**2 + b.sd**2) / 2) for a, b in pairs)
        entry["p"] = _welch(*np.array(each).T)
    return entry, samples


def _welch(rows: Array, means: Array, sds: Array) -> float:
    """Welch's analysis of variance, which for two groups is his t-test."""
    groups, weights = len(rows), rows / sds**2
    spread = ((1 - weights / weights.sum()) ** 2 / (rows - 1)).sum() / (groups**2 - 1)
    between = weights @ (means - np.average(means, weights=weights)) ** 2 / (groups - 1)
    return float(special.fdtrc(groups - 1, 1 / (3 * spread), between / (1 + 2 * (groups - 2) * spread)))
