"""Queries about quantities: each column's moments, and histograms."""

import math
import operator
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import islice
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from secagg_fl.data.names import LABEL, ticked
from secagg_fl.data.options import DataOptions
from secagg_fl.data.schema import Finite
from secagg_fl.data.tables.columns import Array, Column
from secagg_fl.errors import SetupError
from secagg_fl.privacy.release import Release
from secagg_fl.queries import union
from secagg_fl.queries.base import MAX_COLUMNS_ASKED, MAX_FIELDS, Cohort, Query, TableView, batches, register

MAX_EDGES = 31
_FRACTION_BITS, _LIMB_BITS, _LIMBS = 150, 100, 3  # a fixed-point sum, in limbs that a secure sum can carry
MOMENTS_WIDTH = 2 * _LIMBS
_COLUMN_WIDTH = 3 + MOMENTS_WIDTH  # cells present, two flags for the kind, and the moments
_Edges = Annotated[tuple[Finite, ...], Field(max_length=MAX_EDGES)]


class ColumnSummary(NamedTuple):
    """One column, pooled over the sites."""

    present: int
    has_text: bool  # at some site
    has_numbers: bool
    mean: float
    std: float


class TableSummary(NamedTuple):
    """The sites' tables, pooled."""

    rows: int
    rare_labels: int
    columns: dict[str, ColumnSummary]


@register
class ColumnsQuery(Query[TableSummary]):
    """The rows, those of a rare class, and each column's kind, filled cells and moments."""

    topic = "columns"

    @property
    def releases(self) -> Release:
        return Release.STATISTICS if self.all_rows else Release.PREPROCESSING

    @property
    def size(self) -> int:
        return 2 + _COLUMN_WIDTH * len(self.columns)

    def compute(self, view: TableView) -> list[int]:
        numbers = [view.rows, 0 if LABEL in self.columns else view.rare_labels()]
        for column in map(view.column, self.columns):
            present = int(column.present.sum())
            flags = (union.blinded_flag(present > 0 and column.is_text == kind) for kind in (True, False))
            numbers += [present, *flags, *_encode_moments(numbers_in(column))]
        return numbers

    def decode(self, total: Sequence[int]) -> TableSummary:
        columns, each = {}, batches(total[2:], _COLUMN_WIDTH)
        for name, (present, text, numbers, *limbs) in zip(self.columns, each, strict=True):
            mean, std = decode_moments(limbs, present) if present > 0 else (0.0, 0.0)
            columns[name] = ColumnSummary(present, union.any_flag(text), union.any_flag(numbers), mean, std)
        return TableSummary(total[0], total[1], columns)


@register
class MomentsQuery(ColumnsQuery):
    """The same sums where no training needs them. It may also ask about a sample of tensors."""

    topic = "moments"

    @property
    def releases(self) -> Release:
        return Release.STATISTICS


@register
class HistogramsQuery(Query[dict[str, list[int]]]):
    """The rows below, between and above each column's `edges`."""

    topic = "histograms"
    edges: Annotated[tuple[_Edges, ...], Field(max_length=MAX_COLUMNS_ASKED)] = ()

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        if len(self.edges) != len(self.columns) or any(list(e) != sorted(e) for e in self.edges):
            raise ValueError("needs one list of edges for each column, in rising order")
        return self

    @property
    def releases(self) -> Release:
        return Release.STATISTICS

    @property
    def size(self) -> int:
        return sum(len(edges) + 1 for edges in self.edges)

    def compute(self, view: TableView) -> list[int]:
        counts: list[int] = []
        for name, edges in zip(self.columns, self.edges, strict=True):
            bins = np.searchsorted(edges, numbers_in(view.column(name)), side="right")
            counts += np.bincount(bins, minlength=len(edges) + 1).tolist()
        return counts

    def decode(self, total: Sequence[int]) -> dict[str, list[int]]:
        counts = iter(total)
        return {n: list(islice(counts, len(e) + 1)) for n, e in zip(self.columns, self.edges, strict=True)}


async def summarise(cohort: Cohort, names: Sequence[str], options: DataOptions) -> TableSummary:
    """Refuses a column whose kind differs among the sites, unless the job lists its categories."""
    parts = [await cohort.sum(ColumnsQuery(columns=batch)) for batch in batches(names) or [()]]
    columns = {name: facts for part in parts for name, facts in part.columns.items()}
    for name, facts in columns.items():
        if name != LABEL and name not in options.categories and facts.has_text and facts.has_numbers:
            raise SetupError(
                f"{ticked(name)} holds text at some sites and numbers at others. `secagg-fl check "
                "worker.toml` shows each site what it has. If they mean the same, as M and 1 may, have all "
                "sites write it alike. Only if they are further categories, such as 2 beside 2a, list every "
                "site's words and numbers in the job's `categories`."
            )
    return parts[-1]._replace(columns=columns)


async def histograms(cohort: Cohort, edges: Mapping[str, Sequence[float]]) -> dict[str, list[int]]:
    counts: dict[str, list[int]] = {}
    for batch in batches([*edges], MAX_FIELDS // (MAX_EDGES + 1)):
        counts |= await cohort.sum(
            HistogramsQuery(columns=batch, edges=tuple(tuple(edges[n]) for n in batch))
        )
    return counts


def numbers_in(column: Column) -> Array:
    """A number among text, such as a phone number in the wrong column, enters no sum."""
    return column.numbers[:0] if column.is_text else column.numbers[~np.isnan(column.numbers)]


def _encode_moments(numbers: Array) -> list[int]:
    """The sum and the sum of squares, unrounded so that the rows' order cannot matter, cut into limbs."""
    fractions, exponents = np.frexp(numbers)
    mantissas = np.ldexp(fractions, 53).astype(np.int64)
    total = squares = Fraction()
    for exponent in np.unique(exponents).tolist():
        those, unit = mantissas[exponents == exponent].tolist(), Fraction(2) ** (exponent - 53)
        total += sum(those) * unit
        squares += sum(map(operator.mul, those, those)) * unit**2
    return [*limbs_of(total), *limbs_of(squares)]


def limbs_of(value: Fraction) -> list[int]:
    """Each limb has the sign. Borrowing from the top one would show how many sites are negative."""
    size, sign = int(abs(value) * 2**_FRACTION_BITS), -1 if value < 0 else 1
    limbs = [size >> (_LIMB_BITS * n) for n in range(_LIMBS)]
    return [sign * (limb % 2**_LIMB_BITS) for limb in limbs[:-1]] + [sign * limbs[-1]]


def decode_moments(limbs: Sequence[int], count: int) -> tuple[float, float]:
    """The mean and the standard deviation of the pooled values, dividing by `count`."""
    mean, square = (
        Fraction(sum(limb << (_LIMB_BITS * n) for n, limb in enumerate(part)), count << _FRACTION_BITS)
        for part in (limbs[:_LIMBS], limbs[_LIMBS:])
    )
    variance, resolution = square - mean**2, Fraction(4, 2**_FRACTION_BITS)
    return float(mean), math.sqrt(variance) if variance > resolution else 0.0
