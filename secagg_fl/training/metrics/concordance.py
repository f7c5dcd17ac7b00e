"""The pairs behind Harrell's concordance index."""

import numpy as np

from secagg_fl.data.tables.columns import Array


def count_pairs(time: Array, event: Array, risk: Array) -> tuple[int, int]:
    """The pairs in which one is known to have failed first, and twice those in order. A tie is half."""
    order = np.lexsort((event, -time))
    rank, event, time = np.unique(risk, return_inverse=True)[1][order], event[order], -time[order]
    # An event is compared with the rows before the first event of its time, cut as in a Fenwick tree.
    before = np.flatnonzero(event)[np.searchsorted(time[event], time[event])]
    rows, in_order = len(rank), 0
    for bit in range(rows.bit_length()):
        keys, has = np.sort((np.arange(rows) >> bit) * rows + rank), (before >> bit) & 1 == 1
        block = (before[has] >> bit) - 1
        wanted = np.sort(block * rows + rank[event][has])
        in_order += int(np.searchsorted(keys, wanted).sum() + np.searchsorted(keys, wanted, "right").sum())
        in_order -= 2 * int((block << bit).sum())
    return int(before.sum()), in_order
