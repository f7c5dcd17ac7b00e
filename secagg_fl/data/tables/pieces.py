"""A column's cells as a reader hands them over, some thousands of rows at a time.

They are an array of strings (as objects), of UTF-8 text (as bytes, padded to a multiple of 8), or of stored
numbers (masked where they are empty).
"""

import datetime
import decimal
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from secagg_fl.data.tables.columns import Array

# Each piece has a cost for each column, so pieces of a fixed size would cost the square of the width.
WIDE, ROWS_OF_A_WIDE_TABLE = 500, 256

_LIKE_THOUSANDS = re.compile(r"-?\d{1,3}\.\d{3}")
_EXACT_DIGITS = 15  # so many fit a float, and one division then rounds as float() does
_POWERS = np.array([float(10**n) for n in range(_EXACT_DIGITS + 1)])
_LONGEST_NUMBER = 24


def as_text(value: object) -> str:
    """A typed cell, as a text file would hold it."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    text = str(value).removesuffix(".0")
    if isinstance(value, decimal.Decimal):
        text = f"{value:f}".rstrip("0").removesuffix(".") if "." in f"{value:f}" else f"{value:f}"
    return f"{text}0" if _LIKE_THOUSANDS.fullmatch(text) else text  # a stored number is never in doubt


def texts(cells: Array) -> list[str]:
    if cells.dtype.kind == "S" and len(cells):
        return b"\n".join(cells.tolist()).decode().split("\n")
    return list(cells) if cells.dtype == object else [*map(as_text, cells.tolist())]


def empty_cells(cells: Array) -> Array:
    if cells.dtype.kind == "S":
        return np.asarray(cells == b"")
    return np.asarray(cells == "" if cells.dtype == object else np.ma.getmaskarray(cells))


def may_hold_words(cells: Array) -> bool:
    """Numbers do not, nor do identifiers such as MRN0042, whose letters all run on into digits."""
    if cells.dtype.kind != "S":
        return cells.dtype == object
    letters = np.frombuffer(cells.astype(f"S{cells.itemsize + 1}").tobytes(), np.uint8)
    is_letter = (letters | np.uint8(32)) - np.uint8(ord("a")) < 26
    return bool((is_letter[:-1] & ~is_letter[1:] & (letters[1:] - np.uint8(ord("0")) > 9)).any())


def distinct_texts(cells: Array) -> tuple[Array, Sequence[str]]:
    """Each cell's place among the distinct ones, and those in the order in which they first appear."""
    import pandas as pd

    if cells.dtype == object:
        which, distinct = pd.factorize(cells)
        return which, distinct
    first, *others = np.ascontiguousarray(cells).view(np.uint64).reshape(len(cells), -1).T
    which, distinct = pd.factorize(first)
    for word in others:
        which, distinct = pd.factorize(which * len(cells) + pd.factorize(word)[0])
    rows = np.zeros(len(distinct), np.intp)
    rows[which] = np.arange(len(cells))
    return which, texts(cells[rows])


class Digits(NamedTuple):
    """How each cell of bytes is written. The other fields hold only where `is_plain`."""

    is_plain: Array  # such as -12, 0.5 or 3,25
    numbers: Array
    has_point: Array
    has_comma: Array
    like_thousands: Array  # 1.234
    like_code: Array  # 042 or 250.10


def digits_of(cells: Array) -> Digits | None:
    """Reads all cells at once; or gives None, if all begin with a letter."""
    stored = np.ascontiguousarray(cells).view(np.uint8).reshape(len(cells), -1)
    if stored[:, 0].min() > ord("9"):
        return None
    letters = stored.T[: _LONGEST_NUMBER + 8].copy()  # each row is one place in all the cells
    digits, is_comma, is_end = letters - np.uint8(ord("0")), letters == ord(","), letters == 0
    is_digit, is_mark = digits < 10, is_comma | (letters == ord("."))
    is_negative, has_comma = letters[0] == ord("-"), is_comma.any(0)
    fits = is_digit | is_mark | is_end
    fits[0] |= is_negative
    is_plain = fits.all(0) & is_end[_LONGEST_NUMBER:].all(0)
    ones = is_digit.view(np.uint8)
    count, marks, decimals = ones.sum(0, np.uint8), *np.zeros((2, len(cells)), np.uint8)
    for one, mark in zip(ones, is_mark.view(np.uint8), strict=True):
        marks += mark
        decimals += one & marks
    values, scales = digits * ones, ones * np.uint8(9) + np.uint8(1)
    for wider in (np.uint16, np.uint32, np.float64):  # neighbours are joined, in as few bytes as hold them
        values = (values[::2] * scales[1::2] + values[1::2]).astype(wider)
        scales = (scales[::2] * scales[1::2]).astype(wider)
    numbers = values[0]
    for value, scale in zip(values[1:], scales[1:], strict=True):
        numbers = numbers * scale + value
    leads_with_zero = (digits[0] == 0) | (is_negative & (digits[1] == 0))
    ends_in_zero = (digits[-1] == 0) | ((digits[:-1] == 0) & is_end[1:]).any(0)
    whole = count - decimals
    is_plain &= (whole > 0) & (whole <= _EXACT_DIGITS) & (marks == (decimals > 0))
    if decimals.any():
        numbers /= _POWERS.take(decimals, mode="clip")
    numbers[is_negative] *= -1
    if (is_long := is_plain & (count > _EXACT_DIGITS)).any():
        long = cells[is_long]
        numbers[is_long] = (np.strings.replace(long, b",", b".") if has_comma.any() else long).astype(float)
    like_thousands = (decimals == 3) & (whole <= 3) & ~leads_with_zero
    like_code = (leads_with_zero & (whole > 1)) | ((decimals > 1) & ends_in_zero)
    like_code &= (decimals != 4) | (whole > 3) | leads_with_zero  # 1.2340 is how `as_text` writes 1.234
    like_code &= ~(is_negative | has_comma)
    return Digits(is_plain, numbers, (marks > 0) & ~has_comma, has_comma, like_thousands, like_code)
