"""Text files with a separator between cells."""

import csv
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from secagg_fl.data.options import TableKeys
from secagg_fl.data.readers.base import TableReader, reading, register
from secagg_fl.data.tables.columns import Array
from secagg_fl.data.tables.header import Blocks, Lines, Sheet
from secagg_fl.data.tables.pieces import ROWS_OF_A_WIDE_TABLE, WIDE
from secagg_fl.errors import SetupError
from secagg_fl.files import decoded, explaining_os_errors
from secagg_fl.limits import MAX_TEXT_BYTES, TooLarge, require_memory

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_SMALLEST_BLOCK, _LARGEST_BLOCK, _LONGEST_CELL = 2**14, 2**21, 256  # bytes
_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], "<u8")


@register
class CsvReader(TableReader):
    """Offers a sheet for each separator."""

    suffixes, is_default = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz"), True
    own_keys = ("encoding",)

    @contextmanager
    def sheets(self, path: Path, keys: TableKeys) -> Iterator[list[Sheet]]:
        if path.suffix.lower() in (".xls", ".ods", ".numbers"):
            raise SetupError(f"{path} is of a kind that cannot be read. Save it as .xlsx or .csv.")
        text, encoding = decoded(_stored(path), path, keys.encoding)
        data = text.encode(errors="replace")  # a StringIO would take four bytes a letter
        is_spaced = not re.search(r"[,;\t|]", text[-4096:])  # else they would split words
        del text
        each = {s: _Text(path, data, s) for s in _SEPARATORS if s != " " or is_spaced}
        yield [
            Sheet(
                f"{encoding}, {_SEPARATORS[s]}", t.lines, "line", None if s == ";" else ".", blocks=t.blocks
            )
            for s, t in each.items()
        ]


def _stored(path: Path) -> bytes:
    """In steps, so that it stops early at a line without end, or at more than memory can hold."""
    is_packed, data, line_start = path.suffix.lower() == ".gz", io.BytesIO(), 0
    with (
        reading(path) if is_packed else explaining_os_errors(f"cannot read {path}", "Check the path."),
        gzip.open(path) if is_packed else path.open("rb") as file,
    ):
        require_memory(path, 2 * path.stat().st_size)  # as bytes and as text
        while step := file.read(2**20):
            if (end := max(step.rfind(b"\n"), step.rfind(b"\r"))) >= 0:
                line_start = data.tell() + end + 1
            data.write(step)
            if data.tell() - line_start > MAX_TEXT_BYTES:
                raise TooLarge(
                    f"{path} has a line of over {MAX_TEXT_BYTES >> 20} MiB, which is the limit. Check that "
                    "it is a table, with a line for each row."
                )
            require_memory(path, data.tell())
    return data.getvalue()


class _Text:
    """Not pandas.read_csv: it pads a short row in silence, and keeps neither lines nor spellings."""

    def __init__(self, path: Path, data: bytes, separator: str) -> None:
        self._path, self._data, self._separator = path, data, separator

    def lines(self) -> Lines:
        return ((number, row) for number, row, _ in self._rows(io.BytesIO(self._data), 1))

    def blocks(self, header_line: int, width: int) -> Blocks:
        """Regular lines are split all at once. Blocks shrink around any other, which is read by row."""
        smallest = _SMALLEST_BLOCK if width < WIDE else 8 * width * ROWS_OF_A_WIDE_TABLE
        data, stream, number, size = self._data, io.BytesIO(self._data), 1, smallest
        while (start := stream.tell()) < len(data):
            end = data.find(b"\n", start + size) + 1 or len(data)
            if number > header_line and (cells := _split(data[start:end], self._separator, width)):
                yield number + np.arange(len(cells[0])), cells
                number, size = number + len(cells[0]), min(2 * size, max(_LARGEST_BLOCK, smallest))
                stream.seek(end)
            elif size > smallest:
                size //= 2
            else:
                for first, row, number in self._rows(stream, number):  # noqa: B020
                    yield first, row
                    if stream.tell() >= end or first <= header_line < number:
                        break

    def _rows(self, stream: io.BytesIO, first: int) -> Iterator[tuple[int, list[str], int]]:
        """Each row's line, its cells, and the line of the next."""
        separator, number = self._separator, first
        unpadded = re.compile(f'" +(?={re.escape(separator)}|$)')
        text = map(bytes.decode, stream)
        lines = (unpadded.sub('"', line) if separator != " " and '" ' in line else line for line in text)
        # Strict, or a quote that is never closed would swallow the rows below it.
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                yield number, row, (number := first + reader.line_num)
        except csv.Error as error:
            raise SetupError(f"{self._path}, line {number}: {error}. Check the quotes in that row.") from None


def _split(block: bytes, separator: str, width: int) -> list[Array] | None:
    """The cells by column, if each line is a filled row of `width` cells with no quote inside them."""
    if separator == " ":
        return None
    block += b"\n" * (not block.endswith(b"\n")) + bytes(_LONGEST_CELL + 8)
    letters = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero((is_break := letters == ord("\n")) | (letters == ord(separator)))
    if has_quotes := b'"' in block:
        is_quote = letters == ord('"')
        ends = ends[~np.logical_xor.accumulate(is_quote)[ends]]
    if len(ends) != width * np.count_nonzero(is_break) or not is_break[ends[width - 1 :: width]].all():
        return None
    starts = np.append(0, ends[:-1] + 1)
    while b" " in block and (is_padded := letters[starts] == ord(" ")).any():
        starts += is_padded
    if has_quotes:
        is_quoted = is_quote[starts] & is_quote[ends - 1]
        if 2 * np.count_nonzero(is_quoted) != np.count_nonzero(is_quote) or b'" ' in block:
            return None
        starts, ends = starts + is_quoted, ends - is_quoted
    words = np.ndarray(len(block) - 7, "<u8", block, strides=(1,))  # the 8 bytes from each place on
    cells, is_filled = [], np.zeros(len(ends) // width, bool)
    for at, lengths in zip(
        *(each.reshape(-1, width).T.copy() for each in (starts, ends - starts)), strict=True
    ):
        if (longest := int(lengths.max())) > _LONGEST_CELL:
            return None
        parts = [words[at] & _FIRST_BYTES.take(lengths, mode="clip")]
        parts += [words[at + n] & _FIRST_BYTES.take(lengths - n, mode="clip") for n in range(8, longest, 8)]
        is_filled |= parts[0].astype(np.int8) > ord(" ")
        cells.append((np.stack(parts, 1).ravel() if parts[1:] else parts[0]).view(f"S{8 * len(parts)}"))
    return cells if is_filled.all() else None
