"""Excel workbooks."""

import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from secagg_fl.data.names import column_name, quoted
from secagg_fl.data.options import TableKeys
from secagg_fl.data.readers.base import TableReader, reading, register
from secagg_fl.data.tables.header import Lines, Sheet
from secagg_fl.data.tables.layout import SheetLayout
from secagg_fl.data.tables.pieces import as_text
from secagg_fl.errors import SetupError
from secagg_fl.limits import TooLarge, require_memory
from secagg_fl.text import listed

# openpyxl shows merged and hidden cells only if it holds a whole sheet in memory, so these find them.
_MERGED = re.compile(rb"""mergeCell\s[^<>]*?ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_HIDDEN = re.compile(
    rb"""<(?:\w+:)?(row|col)\s(?=[^<>]*?(?:hidden=["'][1t]|\b(?:ht|width)=["']0["']))([^<>]*)"""
)
_FORMULA = re.compile(
    rb"<(?:\w+:)?c\b([^<>]*)>\s*<(?:\w+:)?f\b[^<>]*?(?:/>|>[^<]*<[^<>]*>)\s*(<(?:\w+:)?(?:v|is)\b[^<>]*>([^<]*))?"
)
_ANY_FORMULA = re.compile(rb"f(?<=[<:]f)[\s>]")
_ATTRIBUTE = re.compile(r"""(\w+)=["']([^"']*)""")
_LEFT_TO_CALCULATE = re.compile(rb"""fullCalcOnLoad=["'][1t]|calcOnSave=["'][0f]""")
_LITERAL = re.compile(r'"[^"]*"|[\\_*].')  # in a number format
_MAX_ROWS = 2**20  # as in Excel
_MAX_PACKING, _ANY_PACKING_BYTES = 300, 32 << 20  # a real workbook packs 5 to 30 times
_HELD_WHOLE = ("sharedStrings.xml", "styles.xml", "workbook.xml")


@register
class ExcelReader(TableReader):
    """Offers the visible worksheets, or the one that `sheet` names."""

    suffixes, own_keys = (".xlsx", ".xlsm"), ("sheet",)

    @contextmanager
    def sheets(self, path: Path, keys: TableKeys) -> Iterator[list[Sheet]]:
        import openpyxl

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and the like
            with reading(path):
                _require_usable_size(path)
                book = openpyxl.load_workbook(path, read_only=True, data_only=True)
            with closing(book):
                chosen = {n: _Worksheet(path, book[n]) for n in _chosen_sheets(path, book, *keys.sheet)}
                yield [
                    Sheet(f"sheet {quoted(name)}", each.lines, "row", ".", True, layout=each.layout)
                    for name, each in chosen.items()
                ]


def _require_usable_size(path: Path) -> None:
    """zipfile never unpacks more of a part than the archive states."""
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".rels"))]
    unpacked, packed = sum(p.file_size for p in parts), sum(p.compress_size for p in parts)
    if unpacked > max(_ANY_PACKING_BYTES, _MAX_PACKING * packed):
        raise TooLarge(
            f"{path} unpacks to {unpacked >> 20:,} MiB, and the limit is {_MAX_PACKING} times its size. "
            "If it is a real table, save it again from Excel, or as .csv."
        )
    require_memory(path, sum(p.file_size for p in parts if p.filename.endswith(_HELD_WHOLE)) // 2)


def _chosen_sheets(path: Path, book: Any, wanted: str | None = None) -> list[str]:
    if wanted is None:
        return [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    names = [sheet.title for sheet in book.worksheets]
    if found := [name for name in names if column_name(name) == column_name(wanted)]:
        return found
    raise SetupError(
        f"{path} has no sheet {quoted(wanted)}. Set `sheet` to one of: {listed(map(quoted, names))}."
    )


class _Worksheet:
    """Gives each cell as a person sees it, and notes in `layout` what else they see."""

    def __init__(self, path: Path, sheet: Any) -> None:
        self._path, self._sheet, self.layout = path, sheet, SheetLayout()
        self._styles: dict[int, tuple[bool, bool, int]] = {}

    def lines(self) -> Lines:
        with reading(self._path):
            self._sheet.reset_dimensions()  # some programs state too few rows
            merges, merged = self._merges, dict[int, tuple[int, str]]()  # by column: its last row, and value
            for number, cells in enumerate(self._sheet.iter_rows(), 1):
                if number > _MAX_ROWS:
                    raise TooLarge(
                        f"{self._path} has over {_MAX_ROWS:,} rows, Excel's limit. Save it as .csv."
                    )
                row = [self._text(cell) for cell in cells]
                for place, last in merges.get(number, ()):
                    merged[place] = last, row[place] if place < len(row) else ""
                merged = {place: entry for place, entry in merged.items() if number <= entry[0]}
                if merged and any(row):  # else it is only the lower part of a tall row
                    row += [""] * (max(merged) + 1 - len(row))
                    for place, (_, value) in merged.items():
                        row[place] = value
                yield number, row

    def _text(self, cell: Any) -> str:
        text = as_text(cell.value)
        if not text or not (style := cell._style_id):
            return text
        if style not in self._styles:
            form = _LITERAL.sub("", cell.number_format).partition(";")[0]
            self._styles[style] = bool(cell.font.strike), "%" in form, 0 if form.strip("0") else len(form)
        is_struck, is_percent, digits = self._styles[style]
        if is_struck:
            self.layout.marked["struck"].add(cell.row)
        if is_percent:
            self.layout.percent[cell.column - 1].add(cell.row)
        return text.zfill(digits) if digits > 1 and text.isdecimal() else text

    @cached_property
    def _merges(self) -> dict[int, list[tuple[int, int]]]:
        """By its first row, the column and the last row of each merged cell. It fills in `layout` too."""
        from openpyxl.utils import range_boundaries

        merges, layout = defaultdict(list), self.layout
        zeros, calculated = defaultdict[int, set[int]](set), set[int]()
        for xml in self._xml():
            for match in _MERGED.finditer(xml):
                left, top, right, bottom = range_boundaries(match[1].decode())
                merges[top].append((left - 1, bottom))
                if left < right:
                    layout.across[left - 1].append((top, bottom, right - 1))
            for match in _HIDDEN.finditer(xml):
                named = _attributes(match[2])
                if match[1] == b"col":
                    layout.hidden_columns.update(range(int(named["min"]) - 1, min(int(named["max"]), 2**14)))
                elif "r" in named:
                    layout.marked["hidden"].add(int(named["r"]))
            for match in _FORMULA.finditer(xml) if _ANY_FORMULA.search(xml) else ():
                named = _attributes(match[1])
                is_unsaved = not match[2] or (not match[3] and named.get("t", "n") == "n")
                if "r" in named:
                    column, number = range_boundaries(named["r"])[:2]
                    if is_unsaved or match[3] == b"0":
                        (layout.uncalculated if is_unsaved else zeros)[column - 1].add(number)
                    else:
                        calculated.add(column - 1)
                elif is_unsaved:
                    raise SetupError(
                        f"{self._path} has a formula that was not calculated. {SheetLayout.CALCULATE}"
                    )
        # A program that cannot calculate stores 0 for each formula, and asks the next one to do it.
        if zeros.keys() - calculated and self._is_left_to_calculate():
            for column in zeros.keys() - calculated:
                layout.uncalculated[column] |= zeros[column]
        return merges

    def _xml(self) -> Iterator[bytes]:
        """The sheet's source, cut between rows."""
        rest = b""
        with self._sheet._get_source() as source:
            while block := source.read(2**22):
                whole, end, rest = (rest + block).rpartition(b"row>")
                yield whole + end
        yield rest

    def _is_left_to_calculate(self) -> bool:
        """Not `book.calculation`, whose `fullCalcOnLoad` is true where the file says nothing."""
        with zipfile.ZipFile(self._path) as archive:
            parts = (name for name in archive.namelist() if name.endswith("workbook.xml"))
            return any(_LEFT_TO_CALCULATE.search(archive.read(name)) for name in parts)


def _attributes(tag: bytes) -> dict[str, str]:
    return dict(_ATTRIBUTE.findall(tag.decode(errors="replace")))
