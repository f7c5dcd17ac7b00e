"""Each column's range and missing count, for the site's own eyes."""

from collections.abc import Iterator

import numpy as np

from secagg_fl.data.names import LABEL, quoted
from secagg_fl.data.tables.columns import Column, Rows
from secagg_fl.data.tables.dates import as_date
from secagg_fl.text import listed


def overview(train: Rows, test: Rows | None) -> Iterator[tuple[str, int, str]]:
    """The name, the missing cells and the values of each column, over both splits."""
    for name in (*[LABEL] * bool(train.label_name), *train.features):
        column = train.columns[name] if test is None else train.columns[name].followed_by(test.columns[name])
        yield name or train.label_name or "", int((~column.present).sum()), _values(column)


def _values(column: Column) -> str:
    if not column.present.any():
        return "none"
    if not column.is_text:
        shown = as_date if column.is_date else "{:.7g}".format
        low, middle, high = map(shown, np.nanpercentile(column.numbers, [0, 50, 100]))
        return f"{low} to {high}, median {middle}"
    rows, keys = column.keyed(as_written=True)
    counts = np.bincount(rows[rows >= 0], minlength=len(keys))
    order = np.argsort(-counts, kind="stable")
    return listed((f"{quoted(keys[place])} ({counts[place]})" for place in order if counts[place]), 6)
