"""When a site's column differs from the others' in a way that other patients would not explain.

Hospitals differ a great deal in their means, shares and gaps, so no rule here is a test of equal
distributions. Each looks for the trace of one mistake: another unit, another code, or a code for "missing".
"""

import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import combinations, product
from typing import NamedTuple, Self

import numpy as np

from secagg_fl.data.names import ticked
from secagg_fl.data.tables.columns import Array, Rows
from secagg_fl.text import listed

FEW_ROWS, ENOUGH_ROWS = 5, 30  # to see another unit; to see that something is absent
Pair = tuple[int, int]  # places among a column's categories
_NINES = (-9999, -999, -99, -9, 9, 99, 999, 9999, 99999)
_ALL_PAIRS_UP_TO, _SPELLINGS_UP_TO = 24, 300  # categories
_SYNONYMS = {"m": "male", "man": "male", "f": "female", "woman": "female", "pos": "positive"}
_SYNONYMS |= {"neg": "negative", "y": "yes", "true": "yes", "n": "no", "false": "no"}


class Moments(NamedTuple):
    """The count, mean and standard deviation of some numbers."""

    n: int
    mean: float
    std: float

    @classmethod
    def of(cls, numbers: Array) -> Self:
        return (
            cls(len(numbers), float(numbers.mean()), float(numbers.std())) if len(numbers) else cls(0, 0, 0)
        )

    def without(self, own: "Moments") -> "Moments":
        if (n := self.n - own.n) <= 0:
            return Moments(0, 0, 0)
        mean = self.mean + (self.mean - own.mean) * own.n / n
        between = own.n * (own.mean - self.mean) ** 2 + n * (mean - self.mean) ** 2
        return Moments(n, mean, math.sqrt(max(self.n * self.std**2 - own.n * own.std**2 - between, 0) / n))

    def __str__(self) -> str:
        return f"mean {self.mean:.4g}, standard deviation {self.std:.3g}"


def _ratio(a: float, b: float) -> float:
    """1 or more, and infinite unless both have one sign."""
    return 1 if a == b else max(a / b, b / a) if a * b > 0 else math.inf


def on_other_scales(a: Moments, b: Moments, lacks_classes: bool = False) -> bool:
    """A site that `lacks_classes` may honestly be far from the others in whatever tells the classes apart."""
    if min(a.n, b.n) < FEW_ROWS or not a.std or not b.std:
        return False
    apart = abs(a.mean - b.mean) / max(a.std, b.std)
    means, spreads = _ratio(a.mean, b.mean), _ratio(a.std, b.std)
    # Another unit multiplies the mean and the spread alike, so it keeps their ratio.
    variation = [m.std / abs(m.mean) if m.mean else math.inf for m in (a, b)]
    shapes = _ratio(*variation)
    error = math.hypot(variation[0] / a.n**0.5, variation[1] / b.n**0.5)  # of the logarithm of `means`
    if lacks_classes:
        return apart >= 3.5 and means >= 10 and spreads >= 8
    is_shifted = apart >= 6 and means >= 1.5  # kelvin, or a year of birth for an age
    is_multiplied = apart >= 1.8 and means >= 1.9 and shapes <= 1.8
    is_standardised = apart >= 2 and means >= 20 and spreads >= 3
    is_skewed = means < math.inf and math.log(means / 4) >= 3 * error and shapes <= 2.5
    return is_shifted or is_multiplied or is_standardised or is_skewed


def is_stretched(numbers: Array, b: Moments) -> bool:
    """Numbers that lie around 0 show another unit only in their spread."""
    low, high = np.quantile(numbers, [0.25, 0.75])
    is_far = b.std > 0 and _ratio(numbers.std(), b.std) >= 7 and _ratio(high - low, b.std) >= 5
    return bool(min(len(numbers), b.n) >= ENOUGH_ROWS and low < 0 < high and is_far)


def among_two_scales(own: Moments, rest: Moments) -> bool:
    """Whether the others look like a blend of this site's numbers and far larger ones."""
    gap = abs(rest.mean - own.mean)
    is_narrow = 0 < own.std <= min(gap / 3, rest.std / 2.5, abs(own.mean) / 2)
    is_blend = 0.4 * gap <= rest.std <= 3 * gap
    return min(own.n, rest.n) >= ENOUGH_ROWS and is_narrow and is_blend and _ratio(own.mean, rest.mean) >= 1.6


def missing_code(numbers: Array, elsewhere_positive: bool) -> tuple[float, int] | None:
    """A number that seems to stand for "missing", and its rows. 0 and -1 do only if some site has neither."""
    values, counts = np.unique(numbers, return_counts=True)
    for end in (0, -1) if len(values) > 1 else ():
        code, count, real = float(values[end]), int(counts[end]), numbers[numbers != values[end]]
        if len(values) == 2 or len(real) < 2 * FEW_ROWS:  # with no spread to go by, only a blatant one
            if code in _NINES and count >= FEW_ROWS and abs(code) >= max(99, 4 * np.abs(real).max()):
                return code, count
            continue
        gap = np.abs(real - code).min()
        if code in _NINES and (count > 1 or abs(code) > 99):
            if (
                gap > 2 * np.ptp(real)
                or (code < 0 <= real.min())
                or (count >= FEW_ROWS and gap > 2 * real.std())
            ):
                return code, count
        elif code in (0, -1) and end == 0 and count >= FEW_ROWS and elsewhere_positive:
            is_outside = real.mean() - code > 3 * real.std() and gap > real.std()
            is_spike = count >= len(numbers) / 8 and gap > 5 * np.diff(values[1:]).min()
            if (len(values) > 10 and (is_outside or is_spike)) or (code < 0 <= real.min()):
                return code, count
    return None


def likely_codes(rows: Rows) -> Iterator[str]:
    """What a site can tell with no other to compare with: a number such as -999 among its values."""
    found = {
        name or rows.label_name: hit[0]
        for name, column in rows.columns.items()
        if not (column.is_text or column.is_date)
        and (hit := missing_code(column.numbers[~np.isnan(column.numbers)], False))
    }
    if found:
        each = (f"{ticked(name or '')} has {code:g}" for name, code in found.items())
        keys = (f"{json.dumps(name, ensure_ascii=False)} = [{code:g}]" for name, code in found.items())
        yield (
            f'{rows.path}: {listed(each, len(found))}, far from the other values. If that means "missing", '
            f"set missing = {{ {', '.join(keys)} }}"
        )


def direction(numbers: Array, labels: Array, least: float) -> int:
    """1 if the column rises with the label by `least` standard errors, -1 if it falls so, and else 0."""
    both = ~np.isnan(numbers + labels)
    x, y = numbers[both], labels[both]
    # A few odd rows in a column that is otherwise constant would make for any correlation.
    if len(x) < ENOUGH_ROWS or min((each != np.median(each)).sum() for each in (x, y)) < 2 * FEW_ROWS:
        return 0
    ranks = [np.searchsorted(s := np.sort(each), each) + np.searchsorted(s, each, "right") for each in (x, y)]
    r = float(np.corrcoef(*ranks)[0, 1])
    weakest = 0.2 if len(np.unique(y)) == 2 else 0.3
    return int(math.copysign(1, r)) if abs(r) >= max(weakest, least / math.sqrt(len(x))) else 0


def _plain(word: str) -> str:
    letters = "".join(c for c in unicodedata.normalize("NFD", word.lower()) if not unicodedata.combining(c))
    plain = re.sub(r"(?<=[^\W\d_])[ _.-]+(?=[^\W\d_])", "", letters if letters.isascii() else word.lower())
    return _SYNONYMS.get(plain, plain)


def _look_alike(a: str, b: str) -> bool:
    """Only long words count: "ward a" and "ward b" are different places."""
    first, second = (re.findall(r"[^\W_]+", name.lower()) for name in (a, b))
    if (
        len(first) != len(second)
        or len(words := [*filter(lambda w: w[0] != w[1], zip(first, second, strict=True))]) != 1
    ):
        return False
    short, long = sorted(words[0], key=len)
    if not (short + long).isalpha() or len(short) < 3:
        return False
    is_cut = long == f"{short}s" or (len(short) > 3 and long.startswith(short) and len(long) - len(short) < 4)
    return is_cut or (len(short) > 4 and SequenceMatcher(None, short, long).ratio() >= 0.85)


def synonyms(names: Sequence[str]) -> set[int]:
    """The places of names that surely mean the same as another, such as "M" and "male"."""
    plain = [*map(_plain, names)]
    first: dict[str, int] = {}
    twins = [(first[word], n) for n, word in enumerate(plain) if first.setdefault(word, n) != n]
    if not {"yes", "no"} <= first.keys():  # "N" may be north, or normal
        twins = [pair for pair in twins if plain[pair[0]] not in ("yes", "no")]
    return {place for pair in twins for place in pair}


def pairs_to_ask(names: Sequence[str]) -> list[Pair]:
    """Two spellings of one category never meet at a site. These are the pairs for which that is asked."""
    pairs = combinations(range(len(names)), 2)
    if len(names) <= _ALL_PAIRS_UP_TO:
        return list(pairs) if len(names) > 2 else []
    alike = (
        [(a, b) for a, b in pairs if _look_alike(names[a], names[b])]
        if len(names) <= _SPELLINGS_UP_TO
        else []
    )
    return sorted({(0, len(names) - 1), *alike[:_SPELLINGS_UP_TO]})


def rivals(names: Sequence[str], apart: Collection[Pair], has_one_only: bool) -> set[int]:
    """The categories that some sites seem to write in place of others, given the pairs that never meet.

    If some site `has_one_only` of the classes, the sites do differ in their classes, and a gap proves less.
    """
    found = {place for a, b in apart if _look_alike(names[a], names[b]) for place in (a, b)}
    if not apart or has_one_only:
        return found
    left = {a if b == min(apart)[1] else b for a, b in apart if min(apart)[1] in (a, b)}
    right = {place for pair in apart for place in pair} - left
    if {tuple(sorted(pair)) for pair in product(left, right)} != set(apart):
        return found  # there are more than two ways to write it, so each site has its own categories
    ends, shared = {0, len(names) - 1}, len(names) - len(left | right)
    if all(re.fullmatch(r"-?\d+", name) for name in names):
        if int(names[-1]) - int(names[0]) == len(names) - 1:  # shifted by one, or -1 for 0
            is_coding = left | right == ends or [*names] == ["-1", "0", "1"]
        else:
            is_coding = len(left) == len(right) and shared <= 1
    elif len(names) > _ALL_PAIRS_UP_TO:
        is_coding = False
    else:
        is_coding = (
            len(left) == len(right)
            if shared
            else abs(len(left) - len(right)) < 2 <= min(len(left), len(right))
        )
    return found | left | right if is_coding else found
