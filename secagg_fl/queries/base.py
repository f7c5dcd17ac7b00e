"""What a coordinator may ask about the sites' rows, and what a query may see of them."""

import re
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cache, cached_property
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import Field, model_validator
from torch.utils.data import TensorDataset

from secagg_fl.data import samples
from secagg_fl.data.datasets import Dataset, Splits
from secagg_fl.data.names import LABEL, LONGEST_KEY, are_codes, code_of, key_of, ticked
from secagg_fl.data.preprocessing import MAX_CLASSES, Class, Note, SchemaMismatch
from secagg_fl.data.schema import Text
from secagg_fl.data.tables.columns import Array, Column, Rows
from secagg_fl.errors import SetupError
from secagg_fl.privacy.release import Release
from secagg_fl.text import listed
from secagg_fl.transport.document import Document

MAX_FIELDS = 30_000
MAX_COLUMNS_ASKED = 2000  # in one query
_SMALL_LABELS = range(-1, 100)  # of a table or a folder: too plain to tell anything about a person
# Every query travels with all of these keys, in this order, as in release 0.2.
_WIRE = {"format": 1, "topic": "", "columns": [], "all_rows": False}
_WIRE |= {"cells": 64, "part": 0, "parts": 1, "values": [], "edges": []}

_T = TypeVar("_T")
_Q = TypeVar("_Q", bound="type[Query[Any]]")
QUERIES: dict[str, "type[Query[Any]]"] = {}


class TableView:
    """A query's rows. A value is common if `min_rows` rows (people, with `group`) hold it."""

    def __init__(
        self, splits: Splits, all_rows: bool, min_rows: int, note: Note = lambda _: None, sample: bool = False
    ) -> None:
        """With `sample`, a dataset of tensors has columns too."""
        self._sampled = samples.NAMES if sample and not isinstance(splits.train, Rows) else ()
        self.train, self.note = splits.train, note  # a note goes to the site's log
        self._test = None if all_rows else splits.test
        self._parts = [splits.train, *([splits.test] if all_rows and splits.test is not None else [])]
        self.min_rows, self._are_tensors = min_rows, not isinstance(splits.train, Rows)
        self.rows = sum(map(len, self._parts))
        people = [] if self._are_tensors else [p.people for p in self._parts if p.people is not None]
        self._people = np.unique(np.concatenate(people), return_inverse=True)[1] if people else None
        self._samples = cache(lambda: [samples.sample(part) for part in self._parts])
        self.places = cache(self._places)

    def column(self, name: str) -> Column:
        if name in self._sampled:
            first, *others = (each.get(name, Column.of_numbers(np.zeros(0))) for each in self._samples())
        else:
            first, *others = (_column(part, name) for part in self._parts)
        return first.followed_by(*others) if others else first

    def test_numbers(self, name: str) -> Array:
        """Of a table's test rows, where the query is not about them anyway."""
        numbers = _column(self._test, name).numbers if isinstance(self._test, Rows) else np.zeros(0)
        return np.asarray(numbers[~np.isnan(numbers)])

    @cached_property
    def one_row_each(self) -> Array:
        """One row of each person."""
        if self._people is None:
            return np.arange(len(self.column(samples.TENSOR_LABEL)) if self._are_tensors else self.rows)
        return np.unique(self._people, return_index=True)[1]

    def _places(self, name: str, values: tuple[Class, ...], rare_too: bool = False) -> Array:
        """Each row's place among `values`, or -1. A rare value is in none, so it cannot be guessed."""
        places = {key: place for place, value in enumerate(values) for key in value.labels}
        column, key = self.column(name), code_of if are_codes(places) else key_of
        if not rare_too:
            common = set(map(key, self.common(name)))
            places = {value: place if value in common else -1 for value, place in places.items()}
        return column.looked_up(places)

    def common(self, name: str) -> dict[str, int]:
        """The values that may leave this site, each with its rows."""
        column = self.column(name)
        rows, keys = column.keyed(as_written=column.is_text)
        counts = holders = np.bincount(rows[rows >= 0], minlength=len(keys))
        if self._people is not None:
            pairs = np.unique((rows * self.rows + self._people)[rows >= 0])
            holders = np.bincount(pairs // max(self.rows, 1), minlength=len(keys))
        plain = range(MAX_CLASSES) if self._are_tensors else _SMALL_LABELS
        has_plain = name == LABEL and not column.is_text
        return {
            key: count
            for key, count, held in zip(keys, counts.tolist(), holders.tolist(), strict=True)
            if count
            and (held >= self.min_rows or (has_plain and re.fullmatch(r"-?\d+", key) and int(key) in plain))
        }

    def common_values(self, name: str, spelled: bool = False) -> list[str]:
        """Classes, and what is to be `spelled`, keep their capitals, for reports and predictions."""
        common = self.common(name)
        spellings = {}
        if (spelled or name == LABEL) and (column := self.column(name)).is_text:
            uses = np.bincount(column.codes[column.codes >= 0], minlength=len(column.words))
            for count, word in sorted(zip(uses.tolist(), column.words, strict=True)):
                if count and word.isprintable() and len(word.encode()) <= LONGEST_KEY:
                    spellings[code_of(word)] = word
        return [spellings.get(key, key) for key in common]

    def rare_labels(self) -> int:
        return 0 if self._are_tensors else self.rows - sum(self.common(LABEL).values())


def _column(part: Dataset, name: str) -> Column:
    if isinstance(part, Rows) and name in part.columns:
        return part.columns[name]
    if isinstance(part, Rows) or name != LABEL:
        raise SchemaMismatch(
            "columns", f"the job asks about {ticked(name)}, which this dataset lacks or ignores."
        )
    with suppress(TypeError, ValueError, RuntimeError, LookupError):
        if type(part) is TensorDataset:
            labels = part.tensors[-1].detach().cpu().double().numpy()
        else:
            labels = np.array([float(part[row][-1]) for row in range(len(part))])
        return Column.of_numbers(labels.reshape(len(part)))
    raise SchemaMismatch(
        "classes", "the job needs each example as (input, label), with one number as its label."
    )


class Query(Document, Generic[_T]):
    """A fixed row of numbers from each site. The fields are its parameters, and a site trusts none."""

    topic: ClassVar[str]
    format: Literal[1] = 1
    columns: Annotated[tuple[Text, ...], Field(max_length=MAX_COLUMNS_ASKED)] = ()
    all_rows: bool = False  # the test rows too, which no training needs

    @property
    @abstractmethod
    def releases(self) -> Release:
        """What the sum discloses, for a site's policy to allow or refuse."""

    @property
    @abstractmethod
    def size(self) -> int:
        """How many numbers. It follows from the parameters, never from the data."""

    @abstractmethod
    def compute(self, view: TableView) -> Sequence[int]:
        """A site's numbers. They go into a secure sum, and nowhere else."""

    @abstractmethod
    def decode(self, total: Sequence[int]) -> _T:
        """What their sum means."""

    @property
    def fields(self) -> list[str]:
        """The names of the numbers, in sorted order."""
        return [f"{self.topic}.{place:05}" for place in range(self.size)]

    def answer(self, splits: Splits, min_rows: int, note: Note = lambda _: None) -> dict[str, float | int]:
        view = TableView(splits, self.all_rows, min_rows, note, self.releases is Release.STATISTICS)
        return dict(zip(self.fields, self.compute(view), strict=True))

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if len(set(self.columns)) < len(self.columns):
            raise ValueError("needs each column once")
        if self.size > MAX_FIELDS:
            raise ValueError(f"asks for more than {MAX_FIELDS} numbers")
        return self

    def to_plain(self) -> dict[str, Any]:
        return _WIRE | {"topic": self.topic} | super().to_plain()

    @classmethod
    def checked(cls, values: Mapping[str, Any], prefix: str = "") -> Any:
        """The query that `topic` names. The keys of other queries must be unset."""
        given = {key: value for key, value in values.items() if not _is_unset(key, value)}
        if (query := QUERIES.get(str(given.pop("topic", "")))) is None:
            raise SetupError(f"`{prefix}topic` should be one of {listed(QUERIES)}")
        return super(Query, query).checked(given, prefix)


def _is_unset(key: str, value: object) -> bool:
    value = list(value) if isinstance(value, tuple) else value
    return key in _WIRE and type(value) is type(_WIRE[key]) and value == _WIRE[key]


def register(query: _Q) -> _Q:
    QUERIES[query.topic] = query
    return query


Ask = Callable[[Query[Any]], Awaitable[Mapping[str, Fraction]]]  # runs one secure sum


class Cohort(NamedTuple):
    """The sites that an analysis asks, and whether it is about their test rows too."""

    ask: Ask
    all_rows: bool = False

    async def sum(self, query: Query[_T]) -> _T:
        totals = await self.ask(query.model_copy(update={"all_rows": query.all_rows or self.all_rows}))
        return query.decode([int(totals[name]) for name in query.fields])


def batches(items: Sequence[_T], size: int = MAX_COLUMNS_ASKED) -> list[tuple[_T, ...]]:
    return [tuple(items[start : start + size]) for start in range(0, len(items), size)]
