"""One fold of a site's training rows, for cross-validation."""

from dataclasses import replace

import numpy as np

from secagg_fl.data.datasets import Splits
from secagg_fl.data.tables.columns import Rows
from secagg_fl.protocol.refusal import Code, Refusal, require


def fold_of(whole: Splits, place: int, count: int) -> Splits:
    """The fold is the test split. A row's fold follows from its person, or else from its own values."""
    require(place < count, Code.MALFORMED)
    if not isinstance(rows := whole.train, Rows) or rows.are_images:
        raise Refusal(Code.COLUMNS, detail="Only a table can be cut into `folds`.")
    # A seed for each count, or the first folds of 9 and of 10 would differ by few rows. It is no split_seed.
    numbered = replace(rows, origins=np.arange(len(rows)))
    before, through = (numbered.split(edge / count, -count)[1].origins for edge in (place, place + 1))
    is_held = np.isin(numbered.origins, np.setdiff1d(through, before))
    require(not is_held.all(), Code.NO_EXAMPLES)
    test = replace(rows.take(is_held), form="", notes=(), left_out={}) if is_held.any() else None
    return Splits(rows.take(~is_held), test, left_out={"train": whole.left_out.get("train", {})})
