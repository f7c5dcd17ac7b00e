"""Pooled quartiles, by a search that asks only how many values are at or below round numbers near them."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from secagg_fl.data.schema import Finite
from secagg_fl.queries.base import MAX_FIELDS
from secagg_fl.settings import Whole
from secagg_fl.studies.base import Analysis, Groups, StudySites, StudyStep, StudyView, groups_of

_CUTS = 8
MAX_MARKS = 6 * (_CUTS - 1)  # each quartile lies between two values
_PRECISION = 0.004  # of the standard deviation
Cell = tuple[int, int]  # a column's place, and a group's from 1, or 0 for all


class Sample(NamedTuple):
    """The pooled values of one column in one group."""

    rows: int
    mean: float
    sd: float


class RanksStep(StudyStep[list[list[int]]]):
    """For each cell, the values at or below each of its marks."""

    topic = "ranks"
    what = "for each group and column, how many values are at or below given numbers, to find quartiles"
    groups: Groups
    cells: Annotated[tuple[tuple[Whole, Whole], ...], Field(max_length=MAX_FIELDS // MAX_MARKS)]
    marks: tuple[Annotated[tuple[Finite, ...], Field(max_length=MAX_MARKS)], ...]

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        is_outside = any(c >= len(self.analysis.columns) or g > len(self.groups) for c, g in self.cells)
        if is_outside or not len(set(self.cells)) == len(self.cells) == len(self.marks):
            raise ValueError("needs each cell of the table at most once, with its marks")
        return self

    @property
    def size(self) -> int:
        return sum(map(len, self.marks))

    def at_site(self, view: StudyView) -> list[int]:
        group, counts = groups_of(view, self.analysis.by, self.groups) + 1, []
        view.require(group > 0)
        for (column, place), marks in zip(self.cells, self.marks, strict=True):
            values = view.numbers(self.analysis.columns[column].name)[group == place if place else group > 0]
            counts += np.searchsorted(np.sort(values), marks, side="right").tolist()  # NaN sorts last
        return counts

    def decode(self, total: Sequence[int]) -> list[list[int]]:
        counts = iter(total)
        return [list(islice(counts, len(marks))) for marks in self.marks]


class _Search:
    """For the value of each rank, the first multiple of a power of ten that is not below it."""

    def __init__(self, sample: Sample) -> None:
        self._places = [(sample.rows - 1) * share for share in (0.25, 0.5, 0.75)]
        self._power = math.floor(math.log10(_PRECISION * sample.sd))
        # By Cantelli's inequality no quartile is further from the mean.
        low, high = (round((sample.mean + side * 3 * sample.sd) / 10.0**self._power) for side in (-1, 1))
        self._ranges = {f(place): (low, high) for place in self._places for f in (math.floor, math.ceil)}

    def cuts(self) -> list[int]:
        spans = self._ranges.values()
        return sorted({a + (b - a) * n // _CUTS for a, b in spans for n in range(1, _CUTS) if b - a > 1})

    def number(self, multiple: int) -> float:
        return float(f"{multiple}e{self._power}")

    def narrow(self, counts: Sequence[int]) -> None:
        cuts = self.cuts()
        for rank, (low, high) in self._ranges.items():
            place = bisect_right(counts, rank)
            self._ranges[rank] = max([low, *cuts[:place]]), min([high, *cuts[place:]])

    def quartiles(self) -> list[float]:
        ranks = sorted(self._ranges)
        return np.interp(self._places, ranks, [self.number(self._ranges[r][1]) for r in ranks]).tolist()


async def quartiles(
    sites: StudySites, analysis: Analysis, groups: tuple[str, ...], samples: Mapping[Cell, Sample]
) -> dict[Cell, list[float]]:
    """Interpolated as pandas does. They are exact for values that have no more digits than the search."""
    searches = {cell: _Search(sample) for cell, sample in samples.items() if sample.sd}
    for _ in range(5):  # 8^5 is more than the multiples in six standard deviations
        if unfinished := {cell: search for cell, search in searches.items() if search.cuts()}:
            marks = tuple(tuple(map(search.number, search.cuts())) for search in unfinished.values())
            step = RanksStep(analysis=analysis, groups=groups, cells=tuple(unfinished), marks=marks)
            for search, counts in zip(unfinished.values(), await sites.sum(step), strict=True):
                search.narrow(counts)
    return {c: searches[c].quartiles() if c in searches else [s.mean] * 3 for c, s in samples.items()}
