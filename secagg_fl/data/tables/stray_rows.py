"""Rows that are no records: notes, units, headers, another table, and totals. None is left out unasked."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from secagg_fl.data.names import column_name
from secagg_fl.data.options import TableKeys
from secagg_fl.data.tables.cells import Parsed, is_number, is_text, with_decimal_marks, word_rows
from secagg_fl.data.tables.columns import Array, Column, Rows
from secagg_fl.data.tables.header import Header
from secagg_fl.data.tables.pieces import empty_cells, may_hold_words, texts
from secagg_fl.data.tables.skipping import ListedRows, in_spans, named_rows
from secagg_fl.data.tables.totals import LAST, Clues, caption_of, captions_among, find_totals
from secagg_fl.errors import SetupError

_NOTE, _UNITS = "a note or a heading", "a row of units, or a second row of the header"
_HEADER, _TABLE = "a row that repeats the header", "a second table"
_ABOVE = "data above the header. If it belongs to this table, move the header up"
_MOST_UNUSED = 4  # columns that are searched for captions
_TAIL = 200  # rows
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?")

_Columns = Mapping[str, Column]


class StrayRows:
    """Gathers what the used columns will not show while a table is read, and then judges its rows."""

    def __init__(self, header: Header, keys: TableKeys, skip: ListedRows, keep: ListedRows) -> None:
        self._header, self._keys, self._skip, self._keep = header, keys, skip, keep
        self._ragged: dict[int, tuple[int, bool]] = {}  # by line: its width, and whether it reads as a note
        self._captions: dict[int, str] = {}  # by line
        self._blanks: list[list[Array]] = []
        self._tail: list[tuple[Array, list[Array]]] = []  # the last rows of the last two pieces

    def add_ragged(self, number: int, row: Sequence[str]) -> None:
        first, *others = (cell.strip() for cell in row if cell.strip())
        has_numbers = any(map(is_number, [*others, *re.split("[,;\t|]", first)]))
        is_note = (
            first.endswith(":") or first.count(" ") > 2 or (not has_numbers and (" " in first or not others))
        )
        self._ragged[number] = len(row), is_note

    def add(self, numbers: Array, piece: Sequence[Array], is_unused: Sequence[bool]) -> None:
        unused = [cells for cells, is_so in zip(piece, is_unused, strict=True) if is_so][:_MOST_UNUSED]
        self._blanks.append([*map(empty_cells, unused)])
        for cells in unused:
            if may_hold_words(cells) and (captions := captions_among(words := texts(cells))):
                rows = zip(numbers.tolist(), words, strict=True)
                self._captions |= {number: captions[cell] for number, cell in rows if cell in captions}
        self._tail = [*self._tail[-1:], (numbers[-_TAIL:], [cells[-_TAIL:].copy() for cells in piece])]

    def _last_total(self) -> dict[int, str]:
        """The last row, if it begins with a word for totals that the rows above it lack."""
        rows: list[tuple[str, ...]] = []
        for _, piece in reversed(self._tail):
            rows[:0] = zip(*map(texts, piece), strict=True) if len(rows) < _TAIL else ()
        *above, last = rows[-_TAIL:] or [()]
        first = column_name(next((cell for cell in last if cell.strip()), ""))
        is_total = _TOTAL.fullmatch(first) and not any(first in map(column_name, row) for row in above)
        return {int(self._tail[-1][0][-1]): "totals"} if is_total else {}

    def refuse(self, table: Rows, read: Parsed) -> None:
        """In one message, so that one setting settles the file."""
        keys, columns = self._keys, {name: column for name, (column, _) in read.items()}
        numeric = {
            n: c
            for n, c in columns.items()
            if n not in (*keys.categorical, *keys.dates, keys.group) and not is_text(c)
        }
        with suppress(SetupError):  # which is raised again once these rows are settled
            usual = self._header.sheet.usual_decimal
            numeric, _ = with_decimal_marks({n: read[n] for n in numeric}, keys.decimal, usual, table.place)
        words = _counted(table, map(word_rows, numeric.values()))
        found = dict(self._of_text(table, columns, numeric, words))
        found |= self._of_ragged(table, found) | dict.fromkeys(self._above_header(columns), _ABOVE)
        totals = self._totals(table.origins, columns, numeric, found) | (last_total := self._last_total())
        found |= {number: f"a row of {what}" for number, what in totals.items()}
        found = {n: what for n, what in sorted(found.items()) if n in self._ragged or n not in self._keep}
        # A row that has no label and spoils no column is left out anyway.
        harmless = table.origins[(words == 0) & ~columns[keys.label].present].tolist() if keys.label else ()
        if found.keys() - harmless or found.keys() & last_total:
            raise SetupError(self._message(table, found, bool(totals)))

    def _of_text(
        self, table: Rows, columns: _Columns, numeric: _Columns, words: Array
    ) -> Iterator[tuple[int, str]]:
        """Rows with more words than numbers where numbers belong, and rows of the columns' names."""
        every, names, label = columns.values(), set(self._header.names), self._keys.label
        numbers = _counted(table, (~np.isnan(column.numbers) for column in numeric.values()))
        filled = _counted(table, (column.present for column in every))
        own = _counted(table, (_holds(column, {name}) for name, column in columns.items()))
        named = _counted(table, (_holds(column, names) for column in every))
        repeats = (2 * named > len(every)) & (numbers == 0) & ((words > 0) | (own == len(every)))
        prose = _counted(table, (c.where([word.count(" ") > 1 for word in c.words]) for c in every))
        is_odd = (words > numbers) | repeats | ((prose == 1) & (filled == 1) & (len(every) > 2))
        # A patient whose values are all "unknown" has a label, or shares that word with other rows.
        for name, column in columns.items() if is_odd.any() else ():
            if name == label or name in numeric or not label:
                rows, _ = column.keyed()
                is_usual = (column.codes >= 0) & np.isin(rows, rows[~is_odd])
                is_odd &= repeats | ~(is_usual | (~np.isnan(column.numbers) & (name == label)))
        first, units = int(is_odd.argmin()) if len(table) else 0, set[tuple[int, ...]]()
        for row in np.flatnonzero(is_odd).tolist():
            number, cells = int(table.origins[row]), tuple(int(column.codes[row]) for column in every)
            below = slice(row + 1, row + 4)
            if repeats[row] and own[row] < named[row]:
                raise SetupError(
                    f"{table.place(row)} repeats the header in another order. Give the rows below it the "
                    "order of the first header, and remove it."
                )
            if repeats[row]:
                yield number, _HEADER
            elif row < first or cells in units:
                units.add(cells)
                yield number, _UNITS
            elif filled[row] >= max([2, *filled[below]]) and numbers[below].any():
                yield from ((rest, _TABLE) for rest in range(number, int(table.origins[-1]) + 1))
                return
            else:
                yield number, _NOTE

    def _of_ragged(self, table: Rows, found: Mapping[int, str]) -> dict[int, str]:
        """Rows of another width. One that may be a damaged record is refused as that."""
        end = table.origins[~np.isin(table.origins, list(found))].max(initial=0)
        below = [number for number in self._ragged if number > end]
        named: dict[int, str] = {}
        if end and below and below[0] > end + 1:  # set apart from the last record
            is_table = len(below) > 1 and not all(self._ragged[number][1] for number in below)
            named = (
                dict.fromkeys(range(below[0], below[-1] + 1), _TABLE)
                if is_table
                else dict.fromkeys(below, _NOTE)
            )
        for number, (width, is_note) in self._ragged.items():
            if not ((is_note and end) or number in found or number in named):
                raise SetupError(
                    f"{table.path}, {table.unit} {number} has {width} cells, where the table has "
                    f"{len(self._header.names)} columns. Mend that row: a cell with the separator in it "
                    f"needs quotes. If it is no record, set {self._skip.advice([number])}."
                )
            named.setdefault(number, found.get(number, _NOTE))
        return named

    def _above_header(self, columns: _Columns) -> list[int]:
        """Sorting a sheet can move its header down, and a wider table can lie below the one that is meant."""
        names, label = self._header.names, self._keys.label
        rows = {
            number: {name: cell for name, cell in zip(names, row, strict=False) if cell}
            for number, row in self._header.above
            if 2 * sum(map(bool, row)) > max(2, sum(map(bool, names))) and any(map(is_number, row))
            if not any(map(caption_of, row)) and row[:3] != ["1", "2", "3"]
        }
        if not rows or sum(sum(map(is_number, row.values())) > 1 for row in rows.values()) > 3:
            return list(rows)
        labels, kinds = (
            columns[label].keyed()[1] if label else [],
            {n: is_text(c) for n, c in columns.items()},
        )
        return [
            number
            for number, row in rows.items()
            if row.get(label or "") in labels
            and all(is_number(row[n]) != kinds[n] for n in row.keys() & kinds)
        ]

    def _totals(
        self, lines: Array, columns: _Columns, numeric: _Columns, known: Collection[int]
    ) -> dict[int, str]:
        """By line, what each row of totals or other statistics holds."""
        label, captions, certain = self._keys.label, dict(self._captions), dict[int, str]()
        for name, column in columns.items():
            for word, caption in captions_among(column.words).items():
                those = lines[column.codes == column.words.index(word)].tolist()
                captions |= dict.fromkeys(those, caption)
                if name in numeric and (
                    caption == "totals" or (len(those) == 1 and those[0] in lines[-LAST:])
                ):
                    certain |= dict.fromkeys(those, caption)
        rows = ~np.isin(lines, list(known)) if known else slice(None)
        lines = lines[rows]
        blanks = [
            *(~c.present for c in columns.values()),
            *map(np.concatenate, zip(*self._blanks, strict=True)),
        ]
        clues = Clues(
            {row: captions[lines[row]] for row in np.flatnonzero(np.isin(lines, list(captions))).tolist()},
            [blank[rows] for blank in blanks],
            columns[label].take(rows) if label else None,
        )
        ordered = [numeric[name].numbers[rows] for name in sorted(numeric, key=lambda name: name != label)]
        totals = find_totals(ordered, label in numeric, clues)
        return certain | {int(lines[row]): what for row, what in totals.items()}

    def _message(self, table: Rows, found: Mapping[int, str], has_totals: bool) -> str:
        parts = []
        for what in dict.fromkeys(found.values()):
            those = [number for number in found if found[number] == what]
            verb = ":" if what == _HEADER else " look like" if those[1:] else " looks like"
            parts.append(f"{named_rows(table.unit, those)}{verb} {what}")
        them, advice = "them" if len(found) > 1 else "it", self._skip.advice(in_spans(found))
        text = f"{table.path}, {'; '.join(parts)}. To leave {them} out, set {advice}."
        if _HEADER in found.values():
            text += " If another table begins there, list its rows too."
        return text + " A row that is a record after all goes in `keep_rows` instead." * has_totals


def _counted(table: Rows, each: Iterable[Array]) -> Array:
    """For each row, in how many columns something holds."""
    return sum((holds for holds in each if holds.any()), np.zeros(len(table), np.int16))


def _holds(column: Column, names: set[str]) -> Array:
    return column.where([word.lower() in names for word in column.words])
