"""Where a table begins, and what its columns are called."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from secagg_fl.data.names import PLAIN_NUMBER, column_name, quoted, ticked
from secagg_fl.data.schema import MAX_COLUMNS
from secagg_fl.data.tables.columns import Array
from secagg_fl.data.tables.layout import SheetLayout
from secagg_fl.errors import SetupError
from secagg_fl.text import listed

_LOOKED_AT = 60  # rows

Lines = Iterator[tuple[int, list[str]]]  # each row's number and cells
# As `Lines`; or for many filled rows of the right width at once, their numbers and their cells by column.
Blocks = Iterator[tuple[int, list[str]] | tuple[Array, list[Array]]]
_Top = list[tuple[int, list[str]]]


class Sheet(NamedTuple):
    """One way to read a file: with one separator, or from one of its worksheets."""

    form: str
    lines: Callable[[], Lines]
    unit: str = "line"
    usual_decimal: str | None = "."
    is_worksheet: bool = False
    batches: Callable[[], Iterator[list[Array]]] | None = None  # `lines` from 1 on, as typed columns
    layout: SheetLayout | None = None
    blocks: Callable[[int, int], Blocks] | None = None  # given the header's line and its width
    partly_labelled: Mapping[str, str] = {}  # the columns with labels for only some values, and an example
    length: int = 0  # in rows, where the file states it


class Header(NamedTuple):
    """A sheet's column names, and where its data begins."""

    sheet: Sheet
    names: list[str]  # "" for a column without one
    line: int  # the data begins below it
    fit: tuple[int, int]
    note: str
    above: Sequence[tuple[int, list[str]]] = ()


def find_header(
    path: Path,
    sheets: Sequence[Sheet],
    wanted: Collection[str],
    given: Sequence[str],
    skipped: Container[int],
) -> Header:
    """The row with the `wanted` names. So a row of data is never taken for names, which are public."""
    tops = [(sheet, _top(sheet, skipped)) for sheet in sheets]
    candidates = (_as_given(s, top, given) if given else _as_written(s, top, wanted) for s, top in tops)
    found = [header for header in candidates if header]
    if not found:
        raise SetupError(_why_none(path, tops, wanted, given))
    if len(found) > 1 and found[0].sheet.is_worksheet:
        forms = listed(header.sheet.form for header in found)
        raise SetupError(f"{path} has such a table in {forms}. Name one with `sheet`, or list several.")
    header = max(found, key=lambda header: header.fit)
    where = "`columns`" if given else f"{path}, {header.sheet.unit} {header.line}"
    if len(header.names) > MAX_COLUMNS or max(map(len, header.names)) > 200:
        raise SetupError(f"{where} may hold {MAX_COLUMNS} names of up to 200 letters. Shorten it.")
    if twice := [name for name, count in Counter(header.names).items() if name and count > 1]:
        raise SetupError(f"{where} has {ticked(twice[0])} twice. Give each column a name of its own.")
    return header


def _top(sheet: Sheet, skipped: Container[int]) -> _Top:
    top: _Top = []
    filled = (
        (number, row) for number, row in sheet.lines() if "".join(row).strip() and number not in skipped
    )
    with suppress(SetupError):  # a wrong separator trips over quotes; the right one reports it later
        for number, row in islice(filled, _LOOKED_AT):
            top.append((number, [column_name(cell) for cell in row[: MAX_COLUMNS + 1]]))
    return top


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _as_written(sheet: Sheet, top: _Top, wanted: Collection[str]) -> Header | None:
    headers, widest = list[Header](), max((_filled(row) for _, row in top), default=0)
    for place, (number, row) in enumerate(top):
        matches = set(wanted).intersection(row)
        is_the_first = not (wanted or headers) and 2 * _filled(row) > widest  # below any title
        if (
            is_the_first
            or any(not PLAIN_NUMBER.fullmatch(name) for name in matches)
            or len(matches) == len(wanted) > 1
        ):
            alike = sum(len(below) == len(row) > 1 for _, below in top[place:])
            note = f"header on {sheet.unit} {number}" if number else ""
            headers.append(
                Header(sheet, row, number, (len(matches), alike * _filled(row)), note, top[:place])
            )
    return max(headers, key=lambda header: (header.fit[0], _filled(header.names)), default=None)


def _as_given(sheet: Sheet, top: _Top, given: Sequence[str]) -> Header | None:
    def fits(row: list[str]) -> bool:
        is_padded = sheet.is_worksheet or len(row) >= len(given)
        return is_padded and not any(row[len(given) :]) and _filled(row) >= min(2, len(given))

    fitting = sum(fits(row) for _, row in top)
    if not fitting:
        return None
    above = 0
    for number, row in top:
        is_header = [name for name in row if name] == list(given) or not number
        is_title = _filled(row) == 1 < len(given) and not PLAIN_NUMBER.fullmatch("".join(row))
        if not (is_header or is_title or row[0].startswith("# ")):
            break
        above = number
    note = f"names from `columns`, data below {sheet.unit} {above}" if above else "names from `columns`"
    return Header(sheet, list(given), above, (0, fitting), note)


def _why_none(
    path: Path, tops: Sequence[tuple[Sheet, _Top]], wanted: Collection[str], given: Sequence[str]
) -> str:
    rows = [(sheet, number, row) for sheet, top in tops for number, row in top]
    if not rows:
        for sheet, _ in tops[:1]:
            list(islice(sheet.lines(), _LOOKED_AT))  # says why, if it cannot be read at all
        return f"{path} is empty. Check the path, or save the table again."
    sheet, number, row = max(rows, key=lambda entry: _filled(entry[2]))
    where = f"{path}, {sheet.unit} {number}" if number else str(path)
    if len(row) > MAX_COLUMNS:
        return f"{where} has over {MAX_COLUMNS} cells, the limit. Give each row a line, or drop columns."
    if given:
        return f"{where} has {len(row)} cells, but `columns` has {len(given)} names. Name every column."
    return (
        f"{path} has no header with {listed(map(ticked, sorted(wanted)))}; {where.removeprefix(f'{path}, ')} "
        f"reads {listed(map(quoted, row))}. Check the names. If the file has no header, list them in "
        "`columns`. A label needs a name that is not a number."
    )
