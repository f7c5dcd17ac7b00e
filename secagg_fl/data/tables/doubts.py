"""Cells that are read as written, though a person would take them for something else."""

import re
from collections.abc import Iterator

import numpy as np

from secagg_fl.data.names import quoted, ticked
from secagg_fl.data.tables.columns import Array, Column, Rows

_N = r"\d[\d.,]*"
_SHARE = re.compile(rf"[-+]?{_N} ?[%‰]")
_LIMIT = re.compile(rf"(?:[<>]=?|[≤≥~≈]) ?-?\.?{_N} ?\D{{0,8}}")
_RANGE = re.compile(rf"{_N} ?(?:[-\u2013]|to) ?{_N}.{{0,8}}|{_N} ?\+")
_ERROR = re.compile(r"#[\w/]+[!?]|#(?:NV|N/[DB]|GETTING_DATA)|#{3,}|Err:\d+")
_DITTO = re.compile(r"""["“”„〃]|''|-+ ?["“”] ?-+|ditt?o\.?|do\.|idem|(?:same )?as above|s\. ?o\.""", re.I)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = re.compile(
    rf"\d{{4}}-\d\d-\d\d.*|\d\d?([/.])\d\d?\1\d{{4}}|\d\d?:\d\d:\d\d|\d\d?[-.] ?{_MONTH}|{_MONTH}-\d\d", re.I
)
_MARKED = re.compile(r"(.*?[^\s*†‡])\s*(?:[*†‡]+|[¹²³⁴⁵]|\[\w\])")
_NEGATIVE = re.compile(rf"\(\W?{_N}\)|{_N}-")
_UNIT = re.compile(
    rf"-?(?:[$€£¥] ?-?{_N}|{_N} ?[$€£¥°].?|{_N}(?: [^\W\d]|(?!st|nd|rd|th)[^\W\d]{{2}})\D{{0,8}})"
)
_CAUSES = {
    _ERROR: "a spreadsheet's error. Mend its formula, or set missing = [{cell}]",
    _DITTO: "a ditto mark. Write the value out",
    _DATE: "a date or a time, as a spreadsheet makes of 3-4 or 1:20. Write it again, in a cell of text",
    _LIMIT: 'a limit. Write a plain number, or set censored = {{ COLUMN = "limit" }}, "half" or "missing"',
    _SHARE: "a percentage. Write plain numbers",
    _NEGATIVE: "a negative number as accountants write it. Write a minus sign before it",
    _MARKED: "a value with a footnote mark. Remove the mark",
    _UNIT: "a number with a unit. Write plain numbers, all in one unit",
}
_MOST_WORDS = 5000


def cause_of(word: str) -> str | None:
    """What a word is that stands where a number belongs, and how to mend it."""
    found = (cause for pattern, cause in _CAUSES.items() if len(word) < 40 and pattern.fullmatch(word))
    return next((cause.format(cell=quoted(word)) for cause in found), None)


def doubts(table: Rows, name: str, column: Column, *, is_listed: bool) -> Iterator[str]:
    """Warnings about a column of categories. It `is_listed` if someone has said that it holds categories."""
    words, present = [w if len(w) < 40 else "" for w in column.words[:_MOST_WORDS]], column.present.sum()
    known, numbers = {word.lower() for word in words}, column.numbers[~np.isnan(column.numbers)]

    def rows_of(*patterns: re.Pattern[str]) -> Array:
        return column.where([any(pattern.fullmatch(word) for pattern in patterns) for word in words])

    def about(rows: Array) -> str:
        cell = column.cell(int(rows.argmax()))
        cause = cause_of(cell) or f"a word among numbers. Mend it, or set missing = [{quoted(cell)}]"
        return f"{table.places(rows)}: {ticked(name)} is read as categories, but {quoted(cell)} is {cause}"

    marked = [(match := _MARKED.fullmatch(w)) is not None and match[1].lower() in known for w in words]
    dates = rows_of(_DATE)
    each = rows_of(_ERROR), rows_of(_DITTO), dates & (2 * dates.sum() < present), column.where(marked)
    yield from (about(rows) for rows in each if rows.any())
    if is_rounded(numbers):
        yield rounded_codes(table, name)
    if is_listed:
        return
    distinct, measured = len(np.unique(numbers)), rows_of(_LIMIT, _SHARE, _NEGATIVE, _UNIT)
    sides = {word[0] in "<≤" for word in words if _LIMIT.fullmatch(word)}
    are_bands = rows_of(_RANGE).any() or (not distinct and len(sides) == 2)  # such as <65 and >=65
    has_fillers = distinct > 2 >= len(known) and not any(word[:1].isdigit() for word in words)
    or_else = f". If categories are meant, add {quoted(name)} to `categorical`"
    if 2 * measured.sum() > present - len(numbers) and not are_bands:
        yield about(measured) + or_else
    elif has_fillers or (distinct and known & {"true", "false"}):
        yield about(column.codes >= 0) + or_else
    elif column.present[:1].all() and 1 < len(known) == present < len(column) / 3:
        yield (
            f"{table.path}: {ticked(name)} has each value once, and then empty cells, which count as "
            f"missing. If a value holds for the rows below it, fill it in there. If not, add {quoted(name)} "
            "to `categorical`"
        )


def is_rounded(codes: Array) -> bool:
    """A spreadsheet writes a long code to a text file as 1.23457E+15."""
    long = np.unique(codes[codes >= 1e11])[:100].tolist()
    return bool(long) and all(float(f"{code:.5e}") == code for code in long)


def rounded_codes(table: Rows, name: str) -> str:
    return (
        f"{table.path}: {ticked(name)} has long codes that were rounded, as in 1.23457E+15, so that "
        "different ones count as the same. Export them again, as text"
    )
