"""Finds rows that sum up other rows, by their arithmetic.

A row is named only if chance would hardly give its numbers, so that a patient whose age is the mean is not.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from secagg_fl.data.tables.columns import Array, Column

_CAPTIONS = {
    "totals": r"(?:sub-?|grand ?)?(?:total[es]?|sums?)|totaal|(?:zwischen|gesamt)?summe|gesamt|somme|suma",
    "means": r"means?|averages?|avg|mittelwert|durchschnitt|moyenne|promedio|media",
    "standard deviations": r"s\.?d|std|st(?:d|andard)?\.? ?dev(?:iation)?|standardabweichung",
    "medians": "median",
    "minima": "min|minimum",
    "maxima": "max|maximum",
    "counts": "count|n(?= ?[=:])",
    "statistics": "iqr|range|variance|sem",
}
_CAPTION = re.compile(rf"\b(?:{'|'.join(f'({words})' for words in _CAPTIONS.values())})\b", re.IGNORECASE)
_LETTERS = re.compile(r"[a-zA-Z][a-zA-Z =:.]")
_LONGEST_CAPTION = 40
_BY_SORTING: dict[str, Callable[[Array], float]] = {"medians": np.median, "minima": np.min, "maxima": np.max}
_MOST_COLUMNS, _FIRST, LAST = 32, 3, 10
_LOOKED_AT = 20, 3000  # rows of each sort: at first, and once a row has been found
_ROUNDING = 2e-7  # of a number that has been through float32
_CHANCE, _CHANCE_WITH_CAPTION = 1e-5, 1e-3  # in one table


def caption_of(cell: str) -> str | None:
    """What a row with this cell claims to hold, such as "means"."""
    match = _CAPTION.search(cell) if len(cell) <= _LONGEST_CAPTION else None
    return list(_CAPTIONS)[match.lastindex - 1] if match and match.lastindex else None


def captions_among(cells: Sequence[str]) -> dict[str, str]:
    if not _LETTERS.search("\n".join(cells)):  # one search, as a column of identifiers is long
        return {}
    return {cell: caption for cell in set(cells) if (caption := caption_of(cell))}


class Clues(NamedTuple):
    """What shows in a table apart from its numbers."""

    captions: Mapping[int, str]  # by row
    blanks: Sequence[Array]  # for each column, whether each cell is empty
    label: Column | None


class _Block(NamedTuple):
    start: int
    end: int
    is_fitted: bool = False  # chosen so that one column adds up
    has_totals: bool = False  # those found in it count too, as in a careless SUM


def find_totals(columns: Sequence[Array], has_label: bool, clues: Clues) -> dict[int, str]:
    """What each such row holds. `columns` have NaN for no number. With `has_label`, the label is first."""
    if not columns or (rows := len(columns[0])) < 2:
        return {}
    search = _Search(columns[:_MOST_COLUMNS], has_label, clues)
    found = search.out_of_date() | (search.among(_LOOKED_AT[0]) and search.among(_LOOKED_AT[1]))
    # Under a table, the rows among and after two such rows belong with them.
    captioned = [row for row in range(rows)[-LAST:] if row in clues.captions]
    if len(sure := [row for row in captioned if row in found]) > 1:
        first = min(row for row in captioned if row >= sure[0] - 1)
        found |= {row: clues.captions.get(row, "statistics") for row in range(first, captioned[-1] + 1)}
    # A patient's missing values may all have been filled with the means.
    return {
        row: what
        for row, what in found.items()
        if what != "means"
        or _has_odd_label(row, clues.label)
        or clues.captions.get(row) == "means"
        or search.rarest_blank(row) < 0.5
        or found.keys() & {row - 1, row + 1}
    }


def _has_odd_label(row: int, label: Column | None) -> bool:
    if label is None:
        return False
    same = label.codes == label.codes[row] if label.codes[row] >= 0 else label.numbers == label.numbers[row]
    return bool(same.sum() <= len(label) / 20 or (same.sum() <= 1 and label.numbers[row] % 1 > 0))


class _Search:
    def __init__(self, columns: Sequence[Array], has_label: bool, clues: Clues) -> None:
        self._columns, self._has_label, self._clues = columns, has_label, clues
        self._rows = len(columns[0])
        self._blanks = sorted(((int(b.sum()), b) for b in clues.blanks if b.any()), key=lambda b: b[0])
        self._uses = Counter(clues.captions.values())
        self._sizes = np.zeros(self._rows)  # how far a row stands out, as a subtotal does
        for column in columns:
            size = np.abs(column)
            size[np.isnan(size)] = 0
            size /= size.mean() or 1
            self._sizes += size

    def rarest_blank(self, row: int) -> float:
        """Of the columns that are empty in this row, the least share of empty cells."""
        return next((count / self._rows for count, blank in self._blanks if blank[row]), 1)

    def out_of_date(self) -> dict[int, str]:
        """Totals that no longer add up, since rows were skipped or edited, are still far beyond any row."""
        row = int(self._sizes.argmax())
        if _FIRST <= row < self._rows - LAST:
            return {}
        near, cells = set(), [column[row] for column in self._columns]
        for column, cell in zip(self._columns, cells, strict=True):
            others = np.fmax(np.delete(column, row), 0)
            if 0 < 3 * others.max() < min(cell, others.sum()) and 0.5 < cell / others.sum() < 2:
                near.add(cell)
        is_captioned = self._clues.captions.get(row) == "totals" and self._uses["totals"] == 1
        is_most = len(near) > 1 and 2 * len(near) >= sum(cell > 0 for cell in cells)
        return {row: "totals"} if is_most or (near and is_captioned) else {}

    def among(self, most: int) -> dict[int, str]:
        blocks = self._blocks(self._candidates(most))
        edges = sorted({0, *blocks, *(edge for each in blocks.values() for b in each for edge in b[:2])})
        edges = sorted({*edges, *(row + 1 for row in blocks)})
        above = dict(zip(edges, _moments_above(self._columns, edges), strict=True))
        found: dict[int, str] = {}
        run, taken = (0, 0), 0 * above[0]  # the rows above the last ones found, and the moments of all found
        for row, fitted in blocks.items():
            last = next(reversed(found), -1)
            run = run if row == last + 1 else (last + 1, row)
            cells = np.array([column[row] for column in self._columns])
            steps = np.fmax([*map(_last_digit, cells.tolist())], _ROUNDING * abs(cells))
            for block in dict.fromkeys(
                [_Block(0, row), _Block(*run), _Block(0, row, False, bool(found)), *fitted]
            ):
                moments = above[block.end] - above[block.start] - taken * (block == _Block(0, row))
                if block.start < block.end and (
                    what := self._holds(row, cells, steps, block, moments, found)
                ):
                    found[row] = what
                    taken = taken + above[row + 1] - above[row]
                    break
        return found

    def _candidates(self, most: int) -> list[int]:
        largest = np.argpartition(self._sizes, -min(most, self._rows))[-most:]
        gaps = [row for count, blank in self._blanks[:3] if count <= most for row in np.flatnonzero(blank)]
        captioned = sorted(self._clues.captions, key=lambda row: self._uses[self._clues.captions[row]])
        ends = [*range(self._rows)[:_FIRST], *range(self._rows)[-LAST:]]
        return sorted({*map(int, (*largest, *gaps)), *captioned[:most], *ends})

    def _blocks(self, rows: Sequence[int]) -> dict[int, list[_Block]]:
        """For each row, the runs just above or below it that it might sum up."""
        blocks: dict[int, list[_Block]] = {row: [] for row in rows}
        for row in rows[:_FIRST]:
            blocks[row] += [
                _Block(start, self._rows) for start in range(row + 1, min(_FIRST + 2, self._rows))
            ]
        for column in self._columns[self._has_label :][:3]:
            running = np.append(0, np.cumsum(np.fmax(column, 0)))
            at, values = np.array(rows), np.fmax(column[rows], 0) * (1 - 1e-9)
            starts = np.searchsorted(running, running[at] - values, "right") - 1
            ends = np.searchsorted(running, running[at + 1] + values)
            for row, start, end in zip(rows, starts.tolist(), ends.tolist(), strict=True):
                runs = _Block(max(start, 0), row, True), _Block(row + 1, min(end, self._rows), True)
                blocks[row] += [run for run in runs if run.end - run.start > 1]
        return blocks

    def _holds(
        self, row: int, cells: Array, steps: Array, block: _Block, moments: Array, found: Mapping[int, str]
    ) -> str | None:
        """What the row holds about this block, if anything."""
        caption = self._clues.captions.get(row)
        if block.end - block.start < 2 and caption != "totals":
            return None
        if caption in _BY_SORTING and not block.is_fitted:
            kept = np.setdiff1d(np.arange(block.start, block.end), list(found), assume_unique=True)
            each = (column[kept][~np.isnan(column[kept])] for column in self._columns)
            statistics = [(caption, np.array([_BY_SORTING[caption](c) if len(c) else np.nan for c in each]))]
        else:
            statistics = (
                [("totals", moments[1])] if block.is_fitted or block.has_totals else _statistics(moments)
            )
        matches = abs(cells - [values for _, values in statistics]) <= (steps + _ROUNDING * abs(cells)) / 2
        hits, misses = matches.any(0) & (cells != 0), ~matches.any(0) & ~np.isnan(cells)
        if not hits.any():
            return None
        counts = (matches & hits).sum(1)
        best, blank = int(counts.argmax()), self.rarest_blank(row)
        what, is_sum = statistics[best][0], statistics[best][0] == "totals"
        if not any(
            name == caption and 2 * n >= counts[best] for (name, _), n in zip(statistics, counts, strict=True)
        ):
            caption = None  # it may be a category, such as a total resection
        # Someone may have typed a label there, or filled one down.
        is_label_free = self._has_label and bool(caption or (is_sum and hits.sum() > 1) or blank < 1)
        missed = int(misses[is_label_free:].sum())
        if missed > _misses_allowed(int(hits.sum()), caption, is_sum):
            return None

        chances, oddest = {}, 1.0  # by value, since a copy of a column is no more evidence
        for place in np.flatnonzero(hits).tolist():
            chance, odd = _chance(self._columns[place], row, steps[place])
            chances[cells[place]] = chance * (1 if matches[best, place] else len(statistics))
            oddest = min(oddest, odd)
        telling = sorted(chance for chance in chances.values() if chance < 0.3)
        if missed > _misses_allowed(len(telling), caption, is_sum):
            return None
        chance = np.prod(telling[block.is_fitted :]) * oddest * blank * 20.0**missed
        is_at_an_end = row < _FIRST or row >= self._rows - LAST or row - 1 in found
        if caption and (is_at_an_end or caption not in _BY_SORTING):
            return caption if chance * self._uses[caption] < _CHANCE_WITH_CAPTION else None
        if blank > 0.5 and (len(chances) < 2 or (misses.any() and not is_sum)):
            return None
        return what if chance * (1 if is_at_an_end else self._rows) < _CHANCE else None


def _misses_allowed(hits: int, caption: str | None, is_sum: bool) -> int:
    return hits - 1 if caption else hits // 2 if is_sum else hits // 4


def _moments_above(columns: Sequence[Array], edges: Sequence[int]) -> Array:
    """For each edge, the count, sum and sum of squares of each column above it."""
    starts = [edge for edge in edges if edge < len(columns[0])]
    parts = []
    for column in columns:
        gaps = np.flatnonzero(np.isnan(column))
        values = np.nan_to_num(column) if len(gaps) else column
        counts = np.diff([*starts, len(column)]) - np.diff([*gaps.searchsorted(starts), len(gaps)])
        parts.append([counts, np.add.reduceat(values, starts), np.add.reduceat(values**2, starts)])
    running: Array = np.cumsum(np.transpose(parts), 0)
    return np.concatenate([0 * running[:1], running])[: len(edges)]


def _statistics(moments: Array) -> list[tuple[str, Array]]:
    count, total, squares = moments
    with np.errstate(all="ignore"):
        spread = np.maximum(squares - total**2 / count, 0)
        deviations = [("standard deviations", np.sqrt(spread / n)) for n in (count - 1, count)]
        return [("totals", total), ("means", total / count), *deviations, ("counts", count)]


def _last_digit(number: float) -> float:
    """0.01 for 54.25: a statistic may have been rounded to that."""
    return 10.0 ** -len(np.format_float_positional(number).partition(".")[2])


def _chance(column: Array, row: int, step: float) -> tuple[float, float]:
    """How often the other rows would give this one's number; and, if it is unlike all, one in so many."""
    others = np.delete(column, row)
    others = others[~np.isnan(others)]
    if not len(others):
        return 1, 1
    distances = np.abs(others - column[row])
    near = min(2, len(others) - 1)
    reach = max(np.partition(distances, near)[near], step / 2)
    chance = (distances <= reach).mean() * step / (2 * reach)
    alike = (others != np.round(others)).sum() if step < 1 else len(others)
    if reach > distances.max() - reach:  # farther from the others than they are from each other
        alike = min(alike, (distances < reach).sum())
    return chance, (alike + 1) / (len(others) + 1)
