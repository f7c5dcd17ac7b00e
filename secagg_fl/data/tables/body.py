"""The rows below a header, in pieces, without those that are empty or skipped."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from secagg_fl.data.tables.columns import Array, LeftOut
from secagg_fl.data.tables.header import Header
from secagg_fl.data.tables.layout import SheetLayout
from secagg_fl.data.tables.pieces import ROWS_OF_A_WIDE_TABLE, empty_cells
from secagg_fl.data.tables.skipping import ListedRows
from secagg_fl.errors import SetupError

_CELLS_AT_ONCE = 200_000

_Pieces = Iterator[tuple[Array, list[Array]]]  # some rows' numbers, and their cells by column
_Ragged = Callable[[int, Sequence[str]], None]  # takes a row of another width


class Body:
    """Goes through the rows once, and keeps the numbers of those that it leaves out."""

    def __init__(self, path: Path, header: Header, skip: ListedRows) -> None:
        self._path, self._header, self._skip = path, header, skip
        self.layout = header.sheet.layout or SheetLayout()
        self.skipped: list[int] = []
        self._empty: list[int] = []

    def pieces(self, ragged: _Ragged, *, typed: bool) -> _Pieces:
        batches = self._header.sheet.batches if typed else None
        for numbers, piece in self._typed(batches()) if batches else self._of_text(ragged):
            is_skipped = self._skip.among(numbers, self.layout.marked)
            self.skipped += numbers[is_skipped].tolist()
            if not is_skipped.any():
                yield numbers, piece
            elif not is_skipped.all():
                yield numbers[~is_skipped], [cells[~is_skipped] for cells in piece]

    def left_out(self, last: int) -> dict[LeftOut, list[int]]:
        """Once all is read, with the number of the last row that was kept."""
        end = max([last, self._header.line, *self.skipped, *self._empty[-1:]])
        if beyond := [first for first, _ in self._skip.spans if first > end]:
            unit = self._header.sheet.unit
            raise SetupError(
                f"`skip_rows` lists {unit} {beyond[0]}, but {self._path} ends at {unit} {end}. If the file "
                "has changed, list its rows again."
            )
        empty = [number for number in self._empty if number < last]  # spreadsheets pad a table with such rows
        return {"empty": empty, "skipped": sorted(self.skipped)} if self.skipped else {"empty": empty}

    def _typed(self, batches: Iterator[list[Array]]) -> _Pieces:
        start, line = 1, self._header.line
        for batch in batches:
            numbers = start + np.arange(len(batch[0]))
            start += len(numbers)
            empty = np.arange(len(numbers))
            for cells in sorted(batch, key=lambda cells: cells.dtype == object):
                if cells.dtype == object:
                    empty = empty[np.array([not cell.strip() for cell in cells[empty]], bool)]
                else:
                    empty = empty[empty_cells(cells)[empty]]
            kept = numbers > line
            self._empty += numbers[empty[kept[empty]]].tolist()
            kept[empty] = False
            if kept.any():
                yield numbers[kept], batch if kept.all() else [cells[kept] for cells in batch]

    def _of_text(self, ragged: _Ragged) -> _Pieces:
        header, sheet = self._header, self._header.sheet
        width, least = len(header.names), max(place for place, name in enumerate(header.names, 1) if name)
        across = self.layout.merged_across(header.names)
        numbers: list[int] = []
        rows: list[list[str]] = []
        lines: Iterator[tuple[Any, Any]] = sheet.blocks(header.line, width) if sheet.blocks else sheet.lines()
        for number, row in lines:
            is_block = isinstance(number, np.ndarray)
            if rows and (is_block or len(rows) >= max(_CELLS_AT_ONCE / width, ROWS_OF_A_WIDE_TABLE)):
                yield np.array(numbers), list(np.array(rows, object).T)
                numbers, rows = [], []
            if is_block:
                yield number, row
                continue
            if number <= header.line:
                continue
            if not (text := "".join(row).strip()):
                if len(row) >= least or sheet.is_worksheet:  # a blank line of text is no row
                    self._empty.append(number)
                continue
            if len(row) != width:
                if "".join(row[width:]).strip() or (len(row) < least and not sheet.is_worksheet):
                    if self._skip.among(np.array(number), self.layout.marked):
                        self.skipped.append(number)
                    elif not text.startswith("#"):
                        ragged(number, row)
                    continue
                row = [*row, *[""] * width][:width]
            if "\n" in text and sheet.unit == "line":
                _refuse_swallowed_rows(f"{self._path}, line {number}", row)
            if across and number in across and sum(map(bool, row)) > 1:  # else it is a note or a heading
                for source, place in across[number]:
                    row[place] = row[source]
            numbers.append(number)
            rows.append(row)
        if rows:
            yield np.array(numbers), list(np.array(rows, object).T)


def _refuse_swallowed_rows(place: str, row: Sequence[str]) -> None:
    """Two stray quotes, such as ditto marks, make one valid cell of all the rows between them."""
    for cell in row:
        if (
            "\n" in cell
            and len(row) > 2
            and any(cell.count(s) == (len(row) - 1) * cell.count("\n") for s in ",;\t|")
        ):
            raise SetupError(f"{place} opens a quote that takes in the rows below it. Remove that quote.")
