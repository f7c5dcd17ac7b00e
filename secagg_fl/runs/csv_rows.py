"""CSV that is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from typing import TextIO

from secagg_fl.data.names import PLAIN_NUMBER
from secagg_fl.text import printable

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
# Where commas are decimal marks, a spreadsheet starts a new cell at each semicolon, even between quotes.
_FORMULA = re.compile(r'(^|;)(?=[\s"\u200b\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20])')


def write_rows(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    """As CSV in which no cell becomes a formula."""
    csv.writer(file, lineterminator="\n").writerows(map(_as_text, row) for row in rows)


def _as_text(value: object) -> str:
    text = str(value)
    if PLAIN_NUMBER.fullmatch(text.strip(" ")):
        return text
    return _FORMULA.sub(r"\1'", _CONTROL.sub(lambda found: printable(found[0]), text))
