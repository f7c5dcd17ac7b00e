"""Examples as they were read, column by column, before the preprocessing turns them into tensors."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from secagg_fl.data.names import LABEL, are_codes, code_of, key_of
from secagg_fl.data.schema import Kind
from secagg_fl.text import listed, printable

Array = NDArray[Any]
# Why a reader leaves a row out. "skipped" is by the site's own keys, and "unreadable" is for images.
LeftOut = Literal["empty", "no_label", "skipped", "unreadable", "not_selected", "incomplete"]

LARGEST = 1e18  # so that the sum of a column's squares fits a secure sum


@dataclass(frozen=True, eq=False)
class Column:
    """One column in memory. Each cell is a number, a word or missing."""

    numbers: Array  # float64; NaN where the cell is no number
    codes: Array  # int32 places in `words`; -1 where the cell is no word
    words: Sequence[str] = ()
    is_text: bool = False
    spelled: Array | None = None  # places in `spellings`; -1 where a number is written the plain way
    spellings: Sequence[str] = ()  # of numbers that may be codes, such as 042
    is_date: bool = False  # `numbers` are then days since 1 January 1970, with the time as a fraction

    @classmethod
    def of_numbers(cls, numbers: Array) -> Self:
        usable = np.where(np.abs(numbers.astype(np.float64)) <= LARGEST, numbers.astype(np.float64), np.nan)
        return cls(usable, np.full(len(numbers), -1, np.int32))

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def present(self) -> Array:
        has_number = ~np.isnan(self.numbers)
        return np.asarray(has_number | (self.codes >= 0) if self.words else has_number)

    def cell(self, row: int) -> str:
        return self.words[self.codes[row]] if self.codes[row] >= 0 else key_of(float(self.numbers[row]))

    def where(self, of_words: Sequence[bool]) -> Array:
        """The rows that hold a word which is true here. Those beyond its end are not."""
        if not any(of_words):
            return np.zeros(len(self), bool)
        if all(of_words) and len(of_words) == len(self.words):
            return self.codes >= 0
        return np.asarray(np.array([*of_words, *[False] * (len(self.words) + 1 - len(of_words))])[self.codes])

    def take(self, rows: Array | slice) -> Self:
        spelled = None if self.spelled is None else self.spelled[rows]
        return replace(self, numbers=self.numbers[rows], codes=self.codes[rows], spelled=spelled)

    def without_unused_words(self) -> Self:
        used = np.unique(self.codes[self.codes >= 0])
        codes = np.where(self.codes < 0, -1, np.searchsorted(used, self.codes)).astype(np.int32)
        return replace(self, codes=codes, words=[self.words[code] for code in used])

    def followed_by(self, *others: "Column") -> "Column":
        each = (self, *others)
        codes, words = _joined([(c.codes, c.words) for c in each])
        spelled, spellings = _joined(
            [(np.full(len(c), -1) if c.spelled is None else c.spelled, c.spellings) for c in each]
        )
        numbers, is_text = np.concatenate([c.numbers for c in each]), any(c.is_text for c in each)
        return Column(numbers, codes, words, is_text, spelled if spellings else None, spellings, self.is_date)

    def keyed(self, as_written: bool = False) -> tuple[Array, list[str]]:
        """Each row's place in a list of distinct keys, or -1 if it is missing; and that list."""
        places: dict[str, int] = {}
        key = code_of if as_written else key_of
        of_words = [places.setdefault(key(word), len(places)) for word in self.words]
        rows = np.array([*of_words, -1])[self.codes]
        is_number = ~np.isnan(self.numbers)
        if as_written and self.spelled is not None:
            of_codes = [places.setdefault(code_of(code), len(places)) for code in self.spellings]
            rows = np.where(self.spelled < 0, rows, np.array([*of_codes, -1])[self.spelled])
            is_number &= self.spelled < 0
        distinct, which = np.unique(self.numbers[is_number], return_inverse=True)
        of_numbers = [places.setdefault(key_of(number), len(places)) for number in distinct.tolist()]
        rows[is_number] = np.array(of_numbers, np.int64)[which]
        return rows, list(places)

    def looked_up(self, places: Mapping[str, int]) -> Array:
        """Each row's entry in `places`, or -1."""
        rows, keys = self.keyed(are_codes(places))
        return np.asarray(np.array([*(places.get(key, -1) for key in keys), -1])[rows])

    def hashes(self) -> Array:
        """64 bits for each cell that depend on its value alone, in every version and on every machine."""
        of_words = np.array([*(hash_of(key_of(word)) for word in self.words), 0], np.uint64)
        if (is_no_number := np.isnan(self.numbers)).all():
            return np.asarray(of_words[self.codes])
        hashes = mixed((self.numbers + 0.0).view(np.uint64))  # adding zero turns -0 into 0
        hashes[is_no_number] = of_words[self.codes[is_no_number]]
        return hashes


def _joined(each: Sequence[tuple[Array, Sequence[str]]]) -> tuple[Array, list[str]]:
    """Places in several lists, as places in one."""
    known: dict[str, int] = {}
    moved = [np.array([*(known.setdefault(w, len(known)) for w in words), -1])[at] for at, words in each]
    return np.concatenate(moved, dtype=np.int32), list(known)


def hash_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])


def mixed(bits: Array) -> Array:
    """One step of SplitMix64, in place."""
    for piece in np.array_split(bits, 1 + len(bits) // 2**14):  # which stays in the processor's cache
        piece += np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            piece ^= piece >> np.uint64(shift)
            piece *= np.uint64(factor)
        piece ^= piece >> np.uint64(31)
    return bits


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows of a table, or the images of a folder, with where each came from."""

    path: Path
    columns: Mapping[str, Column]  # the label is under LABEL
    origins: Array  # each row's line, or each image's file within `path`
    unit: str  # "line", "row" or "image"
    label_name: str | None = None
    people: Array | None = None  # a hash of each row's `group`
    form: str = ""  # how it was read
    notes: tuple[str, ...] = ()
    unused: Mapping[str, list[str]] = field(default_factory=dict)  # the other columns, for predictions
    left_out: Mapping[LeftOut, Sequence[Any]] = field(default_factory=dict)  # the origins of other rows
    with_gaps: frozenset[str] = frozenset()  # the columns that the site's `missing` names
    parts: Sequence[tuple[Path, str]] = ()  # of a stacked table: each one's file, and the words before a line
    part_of: Array | None = None  # each row's place in `parts`

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def are_images(self) -> bool:
        return self.unit == "image"

    @property
    def kind(self) -> Kind:
        return "pictures" if self.are_images else "table"

    @property
    def features(self) -> list[str]:
        return sorted(name for name in self.columns if name != LABEL)

    @property
    def by_name(self) -> dict[str, Column]:
        """The columns, with the label under its own name."""
        return {name or self.label_name or LABEL: column for name, column in self.columns.items()}

    @property
    def dates(self) -> tuple[str, ...]:
        return tuple(name for name in self.features if self.columns[name].is_date)

    def place(self, row: int) -> str:
        origin = self.origins[row]
        return printable(str(self.path / origin) if self.are_images else f"{self._within(row)} {origin}")

    def places(self, chosen: Array) -> str:
        """Names the first few of the rows that are true in `chosen`."""
        first, elsewhere = int(chosen.argmax()) if len(self) else 0, 0
        if self.part_of is not None:
            others = chosen & (self.part_of != self.part_of[first])
            chosen, elsewhere = chosen & ~others, others.sum()
        origins = printable(listed(map(str, self.origins[chosen]), 5))
        more = f", and {elsewhere} in other files or sheets" * bool(elsewhere)
        return f"{self._within(first)}{'s' if chosen.sum() > 1 else ''} {origins}{more}"

    def _within(self, row: int) -> str:
        return f"{self.path}, {self.unit}" if self.part_of is None else self.parts[self.part_of[row]][1]

    def take(self, rows: Array) -> Self:
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return replace(
            self,
            columns={name: column.take(rows) for name, column in self.columns.items()},
            origins=self.origins[rows],
            people=None if self.people is None else self.people[rows],
            part_of=None if self.part_of is None else self.part_of[rows],
            unused={name: [cells[row] for row in rows.tolist()] for name, cells in self.unused.items()},
        )

    def split(self, test_fraction: float, seed: int) -> tuple[Self, Self]:
        """A row's side follows from its own values, so no other row and no way of saving can move it."""
        draws = mixed(self._identities() ^ np.uint64(hash_of(str(seed))))
        is_test = draws >> np.uint64(11) < test_fraction * 2**53
        return self.take(~is_test), replace(self.take(is_test), form="", notes=(), left_out={})

    def _identities(self) -> Array:
        import pandas as pd

        if self.people is not None:
            return self.people
        if self.are_images:
            return np.array([hash_of(name) for name in self.origins], np.uint64)
        hashes = np.zeros(len(self), np.uint64)
        for name, column in self.columns.items():
            own = column.hashes()
            own ^= np.uint64(hash_of(name))
            hashes += mixed(own)
        # Equal rows are numbered, or a table of a few categories would be split by category.
        repeats = np.zeros(len(self), np.uint64)
        if not np.diff(np.sort(hashes)).all():
            repeats = pd.Series(hashes).groupby(hashes, sort=False).cumcount().to_numpy(np.uint64)
        return np.asarray(hashes + mixed(repeats))
