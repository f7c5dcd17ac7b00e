"""Columns that a model should not learn from, and whose values should not be pooled."""

import re

import numpy as np

from secagg_fl.data.names import quoted, ticked
from secagg_fl.data.options import TableKeys
from secagg_fl.data.tables.columns import Array, Column, Rows
from secagg_fl.errors import SetupError

_WHO = "patient|pat|pt|subject|person|participant|customer|client|user|member|record|case|sample|account|row"
_ALWAYS = re.compile(
    rf"(?:{_WHO}) ?(?:id|identifier|no|nr|number|code|key|name)|id|uuid|guid|mrn|ssn|iban|nhs (?:no|number)"
    r"|(?:first|last|full|given|family|sur) ?name|unnamed \d+"
)
_IF_VARIED = re.compile(rf"(?:.* )?(?:id|identifier|mrn)|id .*|{_WHO}|index")
_IF_VARIED_TEXT = re.compile(r"(?:.* )?(?:name|notes?|comments?|remarks?|address|e ?mail|phone)")
_DATE = re.compile(r"\d{1,4}([-/.])(?:\d{1,2}|[A-Za-z]{3})\1\d{2,4}(?:[ T]\d.*)?")
_SERIAL = re.compile(r"[A-Za-z]*[-_ ]?\d{4,}")
_MAX_CATEGORIES = 1000


def refuse_identifiers(table: Rows, keys: TableKeys) -> None:
    if not table.features:
        raise SetupError(f"{table.path} has no column to learn from. Check its separator, and `ignore`.")
    checked = (name for name in table.features if name not in (*keys.keep, *keys.categorical, *keys.dates))
    if found := {name: what for name in checked if (what := _suspicion(name, table.columns[name]))}:
        looks = "; ".join(f"{ticked(name)} looks like {what}" for name, what in found.items())
        raise SetupError(
            f"{table.path}: {looks}. Set ignore = [{', '.join(map(quoted, [*keys.ignore, *found]))}]. "
            "If the model should learn from such a column, list it in `keep`."
        )


def _suspicion(name: str, column: Column) -> str | None:
    """What the column looks like, if not like a measurement or a category."""
    words = " ".join(re.findall(r"[^\W_]+", name))
    if not column.present.any():
        return None
    if _ALWAYS.fullmatch(words):
        return "an identifier"
    if column.is_text:
        return _of_text(words, column)
    numbers = column.numbers if column.present.all() else column.numbers[column.present]
    must_repeat = 2 * np.ptp(numbers) + 2 < len(numbers) and not _IF_VARIED.fullmatch(words)
    if must_repeat or (numbers != np.round(numbers)).any():
        return None
    distinct = np.unique(numbers)
    is_named = _IF_VARIED.fullmatch(words) and len(distinct) > min(20, max(2, len(numbers) / 2))
    if is_named and (not words.endswith("index") or len(distinct) == len(numbers)):
        return "an identifier"
    return "an identifier" if _is_handed_out(numbers, distinct) else None


def _is_handed_out(numbers: Array, distinct: Array) -> bool:
    """Measured whole numbers repeat by chance, and few have eight digits each. Those handed out do not."""
    repeats = len(numbers) - len(distinct)
    low, high = np.quantile(distinct, [0.05, 0.95])
    by_chance = (0.9 * len(numbers)) ** 2 / 2 / (high - low + 1)
    if by_chance > 12 and repeats < min(by_chance / 10, len(numbers) / 20):
        return True
    digits = {len(f"{number:.0f}") for number in distinct[[0, -1]]}
    return not repeats and len(numbers) >= 20 and distinct[0] >= 1e7 and len(digits) == 1


def _of_text(words: str, column: Column) -> str | None:
    rows, _ = column.keyed()
    present, distinct = int((rows >= 0).sum()), int(np.count_nonzero(np.bincount(rows[rows >= 0])))
    sample = column.words[:200]
    if sum(bool(_DATE.fullmatch(word)) for word in sample) > len(sample) / 2:
        return "dates (to read them as such, list the column in `dates`)"
    if (_IF_VARIED.fullmatch(words) or _IF_VARIED_TEXT.fullmatch(words)) and distinct > min(20, present / 2):
        return "an identifier or free text"
    is_varied = (distinct > 20 and distinct > present / 2) or distinct == present >= 10
    if is_varied or distinct > _MAX_CATEGORIES or (distinct > 20 and all(map(_SERIAL.fullmatch, sample))):
        if (
            sum(bool(re.fullmatch(r"\W{1,2}[\d.,]+|[\d.,]+ ?\D{1,6}", word)) for word in sample)
            > len(sample) / 2
        ):
            return "numbers with a unit or a sign (keep only the numbers)"
        return f"an identifier or free text ({distinct} different values in {present} rows)"
    return None
