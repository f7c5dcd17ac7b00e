"""Hides small counts, and enough others that the totals beside them do not give them back."""

import numpy as np

from secagg_fl.data.tables.columns import Array
from secagg_fl.studies.base import SMALL


def is_small(counts: Array) -> Array:
    return np.asarray((counts > 0) & (counts < SMALL))


def suppressed(counts: Array) -> list[list[int | None]]:
    """A table whose column totals are public, with each row's total put first, and None for what is hidden.

    A row is hidden in all groups or in none, so the hidden cells form a block. It takes in the smallest
    other rows until each of its columns has two rows and a total that is not small. Then every small cell
    can trade with another, and leave all totals as they are.
    """
    totals = counts.sum(1)
    cells = _closed(counts, np.asarray(is_small(counts).any(1)), np.ones(len(counts), bool))
    while True:
        # A total is hidden only with its cells, or they would add up to it.
        margin = _closed(totals[:, None], is_small(totals), cells)
        if not (margin & ~cells).any():
            break
        cells = _closed(counts, cells | margin, cells)
    if counts.shape[1] == 1:
        margin = cells
    return [
        [None if margin[row] else int(totals[row]), *(None if cells[row] else int(n) for n in counts[row])]
        for row in range(len(counts))
    ]


def _closed(counts: Array, hidden: Array, preferred: Array) -> Array:
    hidden, totals = hidden.copy(), counts.sum(1)
    for row in np.lexsort((totals, ~preferred)):
        is_open = hidden.sum() == 1 or is_small(counts[hidden].sum(0)).any()
        hidden[row] |= is_open and totals[row] > 0
    return hidden
