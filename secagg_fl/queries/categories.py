"""Queries about distinct values: which the sites hold, and how often."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator

from secagg_fl.data.names import LABEL, are_codes, code_of, in_order, key_of, keys_of, ticked
from secagg_fl.data.preprocessing import SchemaMismatch
from secagg_fl.data.schema import Text
from secagg_fl.data.tables.columns import Rows
from secagg_fl.errors import SetupError
from secagg_fl.privacy.release import Release
from secagg_fl.queries import union
from secagg_fl.queries.base import MAX_COLUMNS_ASKED, Cohort, Query, TableView, batches, register
from secagg_fl.text import listed

_TABLES = ((64, 1), (400, 1), (2000, 1), (2000, 4), (2000, 16))  # cells and parts, tried in turn

_Entries = list[tuple[int, str]]  # each value, with the place of its column


class _UnionQuery(Query[_Entries | None]):
    """The entries that any site holds, or None if a table of `cells` is too small for `part` of `parts`."""

    cells: Annotated[int, Field(ge=union.PLACES, multiple_of=union.PLACES)] = 64
    part: Annotated[int, Field(ge=0, le=255)] = 0
    parts: Annotated[int, Field(ge=1, le=256)] = 1

    @property
    def releases(self) -> Release:
        return Release.STATISTICS if self.all_rows else Release.PREPROCESSING

    @property
    def size(self) -> int:
        return self.cells * union.WIDTH

    def decode(self, total: Sequence[int]) -> _Entries | None:
        if (entries := union.decode(total)) is None:
            return None
        return [(int.from_bytes(entry[:2]), entry[2:].decode(errors="replace")) for entry in entries]


@register
class ValuesQuery(_UnionQuery):
    """The values in these columns that are common at some site."""

    topic = "values"

    def compute(self, view: TableView) -> list[int]:
        entries = (
            place.to_bytes(2) + value.encode()
            for place, name in enumerate(self.columns)
            for value in view.common_values(name)
        )
        asked = (entry for entry in entries if hashlib.sha256(entry).digest()[0] % self.parts == self.part)
        return union.encode(asked, self.cells)


@register
class ShapesQuery(_UnionQuery):
    """The shape of each site's first input (in place 0), and of its label (in place 1)."""

    topic = "shapes"

    def compute(self, view: TableView) -> list[int]:
        if isinstance(view.train, Rows) or not len(view.train):
            return union.encode((), self.cells)
        try:
            x, y = map(torch.as_tensor, view.train[0])
        except (TypeError, ValueError, RuntimeError, LookupError) as error:
            detail = f"a built-in model needs each example as (input, label): {error}"
            raise SchemaMismatch("columns", detail) from None
        entries = (n.to_bytes(2) + " ".join(map(str, t.shape)).encode() for n, t in enumerate((x, y)))
        return union.encode((entry[: union.LONGEST_ENTRY] for entry in entries), self.cells)


@register
class CountsQuery(Query[Sequence[int]]):
    """The rows with each of a column's `values`, at the sites where that value is common."""

    topic = "counts"
    values: Annotated[tuple[tuple[Text, ...], ...], Field(max_length=MAX_COLUMNS_ASKED)] = ()

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        if len(self.values) != len(self.columns):
            raise ValueError("needs one list of values for each column")
        return self

    @property
    def releases(self) -> Release:
        return Release.STATISTICS

    @property
    def size(self) -> int:
        return sum(map(len, self.values))

    def compute(self, view: TableView) -> list[int]:
        counts = []
        for name, values in zip(self.columns, self.values, strict=True):
            key, common = code_of if are_codes(values) else key_of, Counter[str]()
            for value, count in view.common(name).items():
                common[key(value)] += count
            counts += [common[value] for value in values]
        return counts

    def decode(self, total: Sequence[int]) -> Sequence[int]:
        return total


async def common_values(cohort: Cohort, names: Sequence[str]) -> dict[str, list[str]]:
    """Each column's values that are common at some site, in order."""
    found: dict[str, dict[str, str]] = {name: {} for name in names}
    for batch in batches(names):
        for place, value in sorted(await _union(cohort, ValuesQuery, batch)):
            if place < len(batch):
                found[batch[place]].setdefault(code_of(value), value)
    return {name: in_key_order(each) for name, each in found.items()}


def in_key_order(spellings: Mapping[str, str]) -> list[str]:
    keyed = zip(keys_of(spellings), spellings.items(), strict=True)
    values = {key: value if key == code else key for key, (code, value) in keyed}
    return [values[key] for key in sorted(values, key=in_order)]


async def example_shapes(cohort: Cohort) -> list[set[tuple[int, ...]]]:
    """The shapes of the sites' first inputs, and of their labels."""
    entries = await _union(cohort, ShapesQuery, ())
    shapes = [(place, tuple(int(n) for n in text.split() if n.isdecimal())) for place, text in entries]
    return [{shape for place, shape in shapes if place == which} for which in (0, 1)]


async def _union(cohort: Cohort, query: type[_UnionQuery], names: tuple[str, ...]) -> _Entries:
    for cells, parts in _TABLES:
        entries: _Entries = []
        for part in range(parts):
            if (found := await cohort.sum(query(columns=names, cells=cells, part=part, parts=parts))) is None:
                break
            entries += found
        else:
            return entries
    columns = listed(ticked(name) if name != LABEL else "the label" for name in names)
    raise SetupError(
        f"the sites hold too many different values in {columns}. List the `categories` or `classes` "
        "that matter in the job, or have the sites `ignore` a column."
    )


async def count_values(cohort: Cohort, values: Mapping[str, Sequence[str]]) -> dict[str, dict[str, int]]:
    counts: dict[str, dict[str, int]] = {name: {} for name in values}
    for batch in batches([(name, value) for name, those in values.items() for value in those]):
        asked: dict[str, list[str]] = {}
        for name, value in batch:
            asked.setdefault(name, []).append(code_of(value))
        query = CountsQuery(columns=tuple(asked), values=tuple(map(tuple, asked.values())))
        for (name, value), total in zip(batch, await cohort.sum(query), strict=True):
            counts[name][value] = total
    return counts
