"""From cells to columns: numbers, words, missing values and decimal marks."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from secagg_fl.data.names import CODE, PLAIN_NUMBER, key_of, quoted, ticked, tidy
from secagg_fl.data.tables.columns import LARGEST, Array, Column
from secagg_fl.data.tables.doubts import cause_of
from secagg_fl.data.tables.pieces import Digits, as_text, digits_of, distinct_texts
from secagg_fl.errors import SetupError

_MISSING = frozenset({"", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n"})
_MISSING_AMONG_NUMBERS = frozenset({"-", "--", "\u2013", "\u2014", ".", "none"})  # elsewhere, categories

# What a number shows about its file's decimal mark. 1.234 and 1,234 show nothing, and depend on it.
_WHOLE, _POINT, _COMMA, _POINT_OR_THOUSANDS, _COMMA_OR_THOUSANDS = range(5)
_POWER, _LEAD = r"(?:[eE][+-]?\d+)?", r"[1-9]\d{0,2}"
_FORMS = {
    _POINT_OR_THOUSANDS: rf"{_LEAD}\.\d{{3}}",
    _COMMA_OR_THOUSANDS: rf"{_LEAD},\d{{3}}",
    _WHOLE: rf"\d+{_POWER}",
    _POINT: rf"(?:\d+\.\d*|\.\d+){_POWER}|{_LEAD}(?:,\d{{3}})+(?:\.\d*)?",
    _COMMA: rf"\d*,\d+{_POWER}|{_LEAD}(?:\.\d{{3}})+(?:,\d*)?",
}
_NUMBER = re.compile(f"[+-]?(?:{'|'.join(f'({form})' for form in _FORMS.values())})", re.ASCII)
_FORM_OF_GROUP = dict(enumerate(_FORMS, 1))
_SPACED_THOUSANDS = re.compile(rf"[+-]?{_LEAD}(?:[ '\u2019]\d{{3}})+(?:[.,]\d+)?")
_CENSORED = re.compile(r"([<>]=?|[≤≥]) ?(.+)")
_MINUS = ("\u2212", "\u2013", "\u2010", "\u2011")  # as typesetting writes it
_MOST_SPELLINGS = 1000  # in a column that is not known to hold categories

Parsed = Mapping[str, tuple[Column, Array]]  # each column, and the form of each of its numbers
Place = Callable[[int], str]  # a row's file and line


class ColumnParser:
    """Takes a column's cells in pieces, and keeps the text of a number only if it may be a code."""

    def __init__(
        self, missing: Collection[str | float] = (), is_categorical: bool = False, censored: str | None = None
    ) -> None:
        self._missing, self._censored = {key_of(value) for value in missing}, censored
        with_points = (key.replace(",", ".") for key in self._missing)
        self._missing_numbers = [float(key) for key in with_points if PLAIN_NUMBER.fullmatch(key)]
        self._words: dict[str, int] = {}
        self.missing_as: set[str] = set()  # how missing values were written
        self._pieces = [(np.zeros(0), np.zeros(0, np.int32), np.zeros(0, np.int8))]
        self._spellings: dict[str, int] = {}
        self._most_spellings = math.inf if is_categorical else _MOST_SPELLINGS
        self._spelled: list[tuple[Array, Array]] = []
        self._rows = 0
        self._cell = lru_cache(2**12)(self._with_spelling)  # most come again in the next piece

    def add(self, cells: Array) -> None:
        """Plain numbers are read all at once. The rules for text read each distinct one of the others."""
        if cells.dtype.kind not in "OS":
            numbers, forms, odd = _of_numbers(cells)
        elif cells.dtype.kind == "S" and (digits := digits_of(cells)):
            numbers, forms, odd = self._of_digits(digits)
        else:
            numbers, forms, odd = (
                np.zeros(len(cells)),
                np.zeros(len(cells), np.int8),
                np.ones(len(cells), bool),
            )
        for number in self._missing_numbers:
            odd |= numbers == number
        codes = np.full(len(cells), -1, np.int32)
        if len(rows := np.flatnonzero(odd)):
            at = rows if len(rows) < len(cells) else slice(None)
            numbers[at], codes[at], forms[at] = self._of_text(cells[at], self._rows + rows)
        self._pieces.append((numbers, codes, forms))
        self._rows += len(cells)

    def finish(self) -> tuple[Column, Array]:
        """The column, with 1.234 and 1,234 read as fractions; and the form of each number."""
        numbers, codes, forms = map(np.concatenate, zip(*self._pieces, strict=True))
        self._pieces.clear()
        self._cell.cache_clear()
        column = Column(numbers, codes, list(self._words))
        if 0 < len(self._spellings) <= self._most_spellings:
            spelled = np.full(len(column), -1, np.min_scalar_type(-len(self._spellings)))
            for rows, places in self._spelled:
                spelled[rows] = places
            column = replace(column, spelled=spelled, spellings=list(self._spellings))
        return column, forms

    def _of_digits(self, digits: Digits) -> tuple[Array, Array, Array]:
        forms = digits.has_point * np.int8(_POINT) + digits.has_comma * np.int8(_COMMA)
        forms += digits.like_thousands * np.int8(_POINT_OR_THOUSANDS - _POINT)
        keeps_codes = len(self._spellings) <= self._most_spellings
        return digits.numbers, forms, ~digits.is_plain | (digits.like_code & keeps_codes)

    def _of_text(self, cells: Array, rows: Array) -> tuple[Array, Array, Array]:
        if cells.dtype.kind not in "OS":
            which, stored = np.full(len(cells), -1), ~np.ma.getmaskarray(cells)
            distinct, which[stored] = np.unique(np.asarray(cells)[stored], return_inverse=True)
            cells = np.array([*map(as_text, distinct.tolist()), ""], object)[which]
        which, distinct_cells = distinct_texts(cells)
        numbers, codes, forms, places = map(np.array, zip(*map(self._cell, distinct_cells), strict=True))
        if (places >= 0).any():
            self._spelled.append((rows[is_code := places[which] >= 0], places[which][is_code]))
        return numbers[which], codes[which], forms[which]

    def _with_spelling(self, cell: str) -> tuple[float, int, int, int]:
        number, code, form = self._read(cell)
        is_kept = len(self._spellings) <= self._most_spellings and not math.isnan(number)
        is_code = is_kept and CODE.fullmatch(cell := cell.strip())
        return number, code, form, self._spellings.setdefault(cell, len(self._spellings)) if is_code else -1

    def _read(self, cell: str) -> tuple[float, int, int]:
        match = _NUMBER.fullmatch(cell)
        if match is None:
            cell = tidy(cell)
            digits = f"-{cell[1:].lstrip()}" if cell.startswith(_MINUS) else cell.replace("\u2212", "-")
            if _SPACED_THOUSANDS.fullmatch(digits):
                digits = re.sub("[ '\u2019]", "", digits)
            match = _NUMBER.fullmatch(digits)
        if (self._missing and key_of(cell) in self._missing) or (not match and cell.lower() in _MISSING):
            self.missing_as.add(cell)
            return math.nan, -1, _WHOLE
        if self._censored and (limit := _CENSORED.fullmatch(cell)) and is_number(limit[2]):
            if self._censored == "missing":
                self.missing_as.add(cell)
                return math.nan, -1, _WHOLE
            number, form = _number(_NUMBER.fullmatch(limit[2]))
            is_halved = self._censored == "half" and limit[1][0] in "<≤" and number > 0
            if abs(number) <= LARGEST:
                return number / 2 if is_halved else number, -1, form
        if match:
            number, form = _number(match)
            if self._missing and key_of(number) in self._missing:
                return math.nan, -1, _WHOLE
            if abs(number) <= LARGEST:
                return number, -1, form
        return math.nan, self._words.setdefault(cell, len(self._words)), _WHOLE


def _number(match: re.Match[str] | None) -> tuple[float, int]:
    assert match is not None
    form = _FORM_OF_GROUP[match.lastindex or 0]
    is_comma = form in (_COMMA, _COMMA_OR_THOUSANDS)
    return float(match[0].replace(".", "").replace(",", ".") if is_comma else match[0].replace(",", "")), form


def _of_numbers(cells: Array) -> tuple[Array, Array, Array]:
    numbers = np.ma.filled(cells.astype(np.float64), np.nan)
    is_plain = (numbers == 0) | ((np.abs(numbers) >= 1e-4) & (np.abs(numbers) < 1e16))  # has no exponent
    return numbers, (numbers != np.round(numbers)) * np.int8(_POINT), ~is_plain


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def word_rows(column: Column) -> Array:
    """The rows with a word that does not stand for a missing number."""
    return column.where([word.lower() not in _MISSING_AMONG_NUMBERS for word in column.words])


def is_text(column: Column) -> bool:
    if not column.words or np.count_nonzero(word_rows(column)) <= np.count_nonzero(
        has_number := ~np.isnan(column.numbers)
    ):
        return False
    return len(np.unique(column.numbers[has_number])) <= max(10, len(column.words))


def with_kind(name: str, column: Column, place: Place) -> Column:
    """Marks a column as text or as numbers. A few words among numbers could be either."""
    is_word = word_rows(column)
    if not is_word.any():
        return replace(column, codes=np.full(len(column), -1, np.int32), words=()) if column.words else column
    if is_text(column):
        return replace(column, is_text=True)
    row = int(is_word.argmax())
    cell = quoted(column.cell(row))
    cause = cause_of(column.cell(row)) or f"a word. Mend it, or for a missing value set missing = [{cell}]"
    raise SetupError(
        f"{place(row)}: {ticked(name)} holds numbers, but here {cell}, {cause}. If the column holds "
        f"categories, set categorical = [{quoted(name)}]."
    )


def with_decimal_marks(
    columns: Parsed, given: str | None, usual: str | None, place: Place
) -> tuple[dict[str, Column], set[str]]:
    """Settles 1.234 and 1,234 by the rest of their column, or else of their file. Returns the marks too."""
    shown = {
        name: {mark for mark, form in ((".", _POINT), (",", _COMMA)) if (forms == form).any()}
        for name, (_, forms) in columns.items()
    }
    in_file: set[str] = set().union(*shown.values())
    settled = {}
    for name, (column, forms) in columns.items():
        marks = {given} if given else shown[name] or in_file
        if not given and len(shown[name]) == 2:
            point, comma = (int((forms == form).argmax()) for form in (_POINT, _COMMA))
            raise SetupError(
                f"{place(comma)}: {ticked(name)} has a decimal comma here, but a decimal point at "
                f"{place(point)}. Use one of them throughout."
            )
        # Beside 950, a 1.234 may well be the next thousand, whatever is usual with this separator.
        if len(marks) != 1 and usual == ".":
            in_doubt = (forms == _COMMA_OR_THOUSANDS) | ((forms == _WHOLE) & (np.abs(column.numbers) >= 100))
            marks = marks if in_doubt.any() else {"."}
        if len(marks) != 1 and (forms >= _POINT_OR_THOUSANDS).any():
            row = int((forms >= _POINT_OR_THOUSANDS).argmax())
            number = column.numbers[row]
            cell = f"{number:.3f}".replace(".", "." if forms[row] == _POINT_OR_THOUSANDS else ",")
            raise SetupError(
                f'{place(row)}: "{cell}" in {ticked(name)} could be {number:.3f} or {number * 1000:.0f}. '
                'Name the file\'s decimal mark: decimal = "." or decimal = ",".'
            )
        is_thousands = forms == (_POINT_OR_THOUSANDS if marks == {","} else _COMMA_OR_THOUSANDS)
        if is_thousands.any():
            numbers = np.where(is_thousands, np.round(column.numbers * 1000, 1), column.numbers)
            column = replace(column, numbers=numbers)
        settled[name] = column
    return settled, {given} if given else in_file
