"""Works an expression out for every row. A row's value depends on its own cells alone.

Whatever a missing value enters is missing, as in SQL, but `false and missing` is false and `true or missing`
is true. A result that is no finite number is missing too. A condition is 1 or 0.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from secagg_fl.data.expressions import Expression, Type, band_names, day_of
from secagg_fl.data.names import code_of, quoted, ticked
from secagg_fl.data.tables.columns import Array, Column

_OPERATORS: dict[str, Any] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power, "log": np.log},
    **{"==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal, ">": np.greater},
    **{">=": np.greater_equal, "not": lambda holds: 1 - holds, "days": lambda start, end: end - start},
}


def evaluate(expression: Expression, columns: Mapping[str, Column], rows: int) -> Column:
    sign, *parts = expression
    if sign == "column":
        return columns[parts[0]]
    if sign == "text":
        return Column(np.full(rows, np.nan), np.zeros(rows, np.int32), [parts[0]], is_text=True)
    if sign in ("number", "date"):
        value = day_of(parts[0]) if sign == "date" else parts[0]
        return replace(Column.of_numbers(np.full(rows, float(value))), is_date=sign == "date")
    if sign in ("==", "!=") and (texts := [part for part in parts if part[0] == "text"]):
        among = ("in", parts[parts[0] is texts[0]], texts[0])
        return evaluate(among if sign == "==" else ("not", among), columns, rows)
    first = evaluate(parts[0], columns, rows)
    if sign == "missing":
        return Column.of_numbers(~first.present)
    if sign == "in":
        return _where_known(_is_among(first, [part[1] for part in parts[1:]]), first.present)
    if sign == "bands":
        places = np.searchsorted([edge[1] for edge in parts[1:]], first.numbers, side="right")
        codes = np.where(np.isnan(first.numbers), -1, places).astype(np.int32)
        return Column(np.full(rows, np.nan), codes, band_names(expression), is_text=True)
    others = (evaluate(part, columns, rows) for part in parts[1:])
    if sign in ("and", "or"):
        return reduce(lambda one, other: _joined(one.numbers, other.numbers, sign == "or"), others, first)
    operands = [
        replace(c, numbers=np.floor(c.numbers)) if c.is_date else c for c in (first, *others)
    ]  # whole days
    if sign in ("==", "!="):  # by their values, whether those are words or numbers
        are_equal = operands[0].hashes() == operands[1].hashes()
        return _where_known(are_equal == (sign == "=="), operands[0].present & operands[1].present)
    numbers = [column.numbers for column in operands]
    with np.errstate(all="ignore"):
        return _where_known(_OPERATORS[sign](*numbers), np.asarray(~np.isnan(numbers).any(0)))


def _is_among(column: Column, values: list[Any]) -> Array:
    """Text is matched as categories are, whatever its capitals. As text, '042' is not '42'."""
    if not isinstance(values[0], str):
        return np.isin(column.numbers, values)
    (places, keys), wanted = column.keyed(as_written=True), set(map(code_of, values))
    return np.asarray(np.array([*(key in wanted for key in keys), False])[places])


def _joined(one: Array, other: Array, deciding: bool) -> Column:
    is_decided = (one == deciding) | (other == deciding)
    return _where_known(is_decided == deciding, is_decided | ~np.isnan(one + other))


def _where_known(values: Array, known: Array) -> Column:
    return Column.of_numbers(np.where(known, values, np.nan))


def of_another_type(needed: Mapping[str, Type], columns: Mapping[str, Column]) -> str | None:
    """The first column that holds text where numbers are needed, or the reverse."""
    odd = (name for name, kind in needed.items() if columns[name].is_text != (kind == "text"))
    return next((name for name in odd if columns[name].present.any()), None)


def absent_values(expression: Expression, columns: Mapping[str, Column]) -> Iterator[str]:
    """A line for each text that a column is compared with and never holds, as if it were spelt otherwise."""
    parts = [part for part in expression[1:] if isinstance(part, tuple)]
    for name in (part[1] for part in parts if part[0] == "column" and part[1] in columns):
        texts = [part[1] for part in parts if part[0] == "text"]
        for text in (text for text in texts if not _is_among(columns[name], [text]).any()):
            yield f"no row has {quoted(text)} in {ticked(name)}. If it is written otherwise, use `recode`"
    for part in parts:
        yield from absent_values(part, columns)
