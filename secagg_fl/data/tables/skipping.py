"""The keys `skip_rows` and `keep_rows`, and the advice to set them."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Literal

import numpy as np

from secagg_fl.data.names import quoted
from secagg_fl.data.options import ROWS, TableKeys
from secagg_fl.data.tables.columns import Array
from secagg_fl.errors import SetupError
from secagg_fl.text import listed


class ListedRows:
    """The rows of one file that one of these keys lists under one of its `prefixes`, such as "test:"."""

    def __init__(
        self, key: Literal["skip_rows", "keep_rows"], keys: TableKeys, prefixes: Sequence[str]
    ) -> None:
        self.key, self._given, self._prefix = key, getattr(keys, key), prefixes[-1]
        own = [m for entry in self._given if (m := ROWS.fullmatch(str(entry))) and (m[1] or "") in prefixes]
        self.marks = {match[2] for match in own if match[2]}  # "hidden" and "struck"
        self.spans = [(int(match[3]), int(match[4] or match[3])) for match in own if match[3]]

    def __contains__(self, number: object) -> bool:
        return isinstance(number, int) and any(first <= number <= last for first, last in self.spans)

    def among(self, numbers: Array, marked: Mapping[str, Collection[int]]) -> Array:
        found = np.isin(numbers, [number for mark in self.marks for number in marked.get(mark, ())])
        for first, last in self.spans:
            found |= (first <= numbers) & (numbers <= last)
        return found

    def advice(self, more: Iterable[int | str]) -> str:
        """The whole setting, so that pasting it loses nothing that was listed before."""
        added = (f"{self._prefix}{entry}" if self._prefix else entry for entry in more)
        return f"{self.key} = {json.dumps([*self._given, *added])}"


def require_prefixes(keys: TableKeys, split: str, parts: Collection[str]) -> None:
    """`split` is "test:" or nothing, and `parts` are the prefixes of its files or sheets."""
    for entry in map(str, (*keys.skip_rows, *keys.keep_rows)):
        prefix = entry[: entry.rfind(":") + 1]
        if prefix.startswith("test:") == bool(split) and prefix not in (split, *parts):
            raise SetupError(
                f"{quoted(entry)} in `skip_rows` or `keep_rows` names no file or sheet of this table. Write "
                f"it like {listed((quoted(f'{part}41') for part in parts), 3)}."
            )


def in_spans(numbers: Iterable[int]) -> list[int | str]:
    """[2, "5-7"] for 2, 5, 6 and 7."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0]))
    return [run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]


def named_rows(unit: str, numbers: Collection[int]) -> str:
    return f"{unit}{'s' * (len(numbers) > 1)} {listed(map(str, in_spans(numbers)), 5)}"
