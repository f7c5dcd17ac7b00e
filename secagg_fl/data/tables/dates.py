"""Dates in their usual spellings, as days since 1 January 1970."""

import datetime
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from secagg_fl.data.names import quoted, ticked
from secagg_fl.data.tables.cells import Place, word_rows
from secagg_fl.data.tables.columns import Array, Column
from secagg_fl.errors import SetupError

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:end]: n for n, name in enumerate(_NAMES.split(), 1) for end in (3, 4, None)}
_DAY, _YEAR, _GAP = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<year>\d{4})", "[-/., ]"
_TIME = (
    r"(?:(?:t|,? |:)(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?P<half>[ap]m)?"
    r" ?(?P<zone>z|utc|[+-]\d\d(?::?\d\d)?)?)?"
)
_EITHER_ORDER, *_ = _SPELLINGS = [
    re.compile(date + _TIME, re.ASCII)
    for date in (
        rf"{_DAY}{_GAP} ?(?P<month>\d\d?){_GAP} ?{_YEAR}",
        rf"{_YEAR}{_GAP}(?P<month>\d\d?|[a-z]+){_GAP}{_DAY}",
        rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)",
        rf"{_DAY}{_GAP}*(?P<month>[a-z]+){_GAP}*{_YEAR}",
        rf"(?P<month>[a-z]+){_GAP}+{_DAY}{_GAP}+{_YEAR}",
    )
]


def days_in(name: str, column: Column, order: str | None, place: Place) -> Array:
    """Without an `order`, the column must show which of day and month comes first, if that matters."""
    rows, cells = column.keyed()
    rows[(column.codes >= 0) & ~word_rows(column)] = -1
    day_first, month_first = np.array([*map(_readings, cells), (np.nan, np.nan)])[rows].T

    def at(those: Array) -> str:
        return f"{place(row := int(those.argmax()))}: {quoted(column.cell(row))} in {ticked(name)}"

    if (neither := (rows >= 0) & np.isnan(day_first) & np.isnan(month_first)).any():
        raise SetupError(
            f"{at(neither)} is no date. Write it like 2024-12-31, with the year in four digits, or list it "
            "in `missing`."
        )
    readings = {"dmy": day_first, "mdy": month_first}
    misfits = {each: (rows >= 0) & np.isnan(days) for each, days in readings.items()}
    fitting = [each for each in ([order] if order else readings) if not misfits[each].any()]
    if not fitting:
        other = f'date_order = "{order}"' if order else at(misfits["mdy"])
        raise SetupError(
            f"{at(misfits[order or 'dmy'])} has day and month in another order than {other}. Use one order."
        )
    if len(fitting) == 2 and (differ := (rows >= 0) & (day_first != month_first)).any():
        raise SetupError(
            f'{at(differ)} could begin with the day or with the month. Set date_order = "dmy" or '
            'date_order = "mdy".'
        )
    return np.asarray(readings[fitting[0]])


def _readings(cell: str) -> tuple[float, float]:
    """The days if the day comes first, and if the month does. NaN is no date."""
    if not (match := next(filter(None, (spelling.fullmatch(cell) for spelling in _SPELLINGS)), None)):
        return np.nan, np.nan
    day, month = int(match["day"]), int(m) if (m := match["month"]).isdigit() else _MONTHS.get(m, 0)
    days = next(_days(match, month, day), np.nan)
    return days, next(_days(match, day, month), np.nan) if match.re is _EITHER_ORDER else days


def _days(match: re.Match[str], month: int, day: int) -> Iterator[float]:
    hour, zone = int(match["hour"] or 0), match["zone"] if match["zone"] not in (None, "z", "utc") else "Z"
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    with suppress(ValueError):
        text = f"{match['year']}-{month:02}-{day:02}T{hour:02}{match['rest'] or ''}{zone}"
        yield (datetime.datetime.fromisoformat(text) - _EPOCH) / datetime.timedelta(1)


def as_date(days: float) -> str:
    return str(np.datetime64(int(np.floor(days)), "D"))
