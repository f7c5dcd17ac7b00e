"""What a history of DP-SGD steps has cost.

The answer is the lower of two upper bounds, both Opacus's: the PRV accountant's, which is tight, and the
Rényi accountant's, which exists for any settings. The settings come from the coordinator, so PRV's grid
is sized here: left to itself, `PRVAccountant` takes whatever time and memory they ask for.
"""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from secagg_fl.extras import require_extra

EPSILON_ERROR = 0.01

_ORDERS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32, 48, 64, 128, 256, 512)  # fractions can loop for ever
_LEAST_NOISE, _MAX_NOISE = 1e-3, 1e6
_LEAST_RATE = 1e-12
_MAX_KINDS = 32
_MAX_POINTS, _MAX_POINTS_IN_ALL = 2**21, 2**23
_MAX_REACH = 300  # PRV takes exp() of this
_ROUNDING = 1e-14  # generously, what each step can add to a probability, or take from a divergence


class Steps(NamedTuple):
    """So many steps of DP-SGD, all with the same settings."""

    sample_rate: float
    noise_multiplier: float
    count: int  # type: ignore[assignment]  # it hides tuple.count


def epsilon(history: Sequence[Steps], delta: float) -> float:
    """An upper bound, which is infinite for settings that protect nothing or make no sense."""
    taken = [steps for steps in history if steps.count != 0]
    if not 0 < delta < 1 or not all(
        0 < rate <= 1 and noise >= _LEAST_NOISE and 0 < count < 2**256 for rate, noise, count in taken
    ):
        return math.inf
    return _epsilon(_merged(taken), delta) if taken else 0.0


def _merged(history: Iterable[Steps]) -> tuple[Steps, ...]:
    """A history of few kinds of step that costs no less: rates only rise, and noise only falls."""
    counts: Counter[tuple[float, float]] = Counter()
    for rate, noise, count in history:
        counts[max(rate, _LEAST_RATE), min(noise, _MAX_NOISE)] += count
    kinds = sorted(Steps(*kind, count) for kind, count in counts.items())
    # Steps on every row add up exactly to one with less noise.
    whole = sum(count / noise**2 for rate, noise, count in kinds if rate == 1)
    kinds = [steps for steps in kinds if steps.sample_rate < 1]
    while len(kinds) > _MAX_KINDS:
        kinds = _join_closest(kinds)
    return (*kinds, Steps(1.0, whole**-0.5, 1)) if whole else tuple(kinds)


def rough_cost(steps: Steps) -> float:
    return steps.count * (steps.sample_rate / steps.noise_multiplier) ** 2


def _join_closest(kinds: list[Steps]) -> list[Steps]:
    pairs = list(pairwise(kinds))
    joined = [Steps(b.sample_rate, min(a[1], b[1]), a.count + b.count) for a, b in pairs]
    waste = [rough_cost(j) - rough_cost(a) - rough_cost(b) for j, (a, b) in zip(joined, pairs, strict=True)]
    result = dict(enumerate(kinds))
    untouched = set(result)
    for place in np.argsort(waste)[: (len(kinds) - _MAX_KINDS + 3) // 4].tolist():
        if untouched >= {place, place + 1}:
            untouched -= {place, place + 1}
            result[place] = joined[place]
            del result[place + 1]
    return sorted(result.values())


@lru_cache(maxsize=1024)
def _epsilon(kinds: tuple[Steps, ...], delta: float) -> float:
    _opacus()
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        bounds = [_renyi(kinds, delta)]
        with suppress(ArithmeticError, LookupError, RuntimeError, ValueError):  # how PRV gives up
            bounds.append(_prv(kinds, delta))
    return max(0.0, min((bound for bound in bounds if math.isfinite(bound)), default=math.inf))


def _renyi(kinds: Iterable[Steps], delta: float) -> float:
    total = sum(_divergences(rate, noise) * float(count) for rate, noise, count in kinds)
    return float(_opacus().rdp.get_privacy_spent(orders=_ORDERS, rdp=total, delta=delta)[0])


@lru_cache(maxsize=1024)
def _divergences(rate: float, noise: float) -> Any:
    one_step = _opacus().rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_ORDERS)
    return np.maximum(one_step, 0) + _ROUNDING


def _prv(kinds: tuple[Steps, ...], delta: float) -> float:
    """As `PRVAccountant.get_epsilon` (Gopi et al. 2021), but a grid that is too large widens the error."""
    prv, total, delta_error = _opacus().prv, sum(steps.count for steps in kinds), delta / 1000
    singly = (_renyi([steps._replace(count=1)], delta_error / (8 * total)) for steps in kinds)
    reach = math.ceil(max(_renyi(kinds, delta_error / 4), *singly)) + 3
    spread = math.sqrt(total * math.log(12 / delta_error) / 2)
    most = min(_MAX_POINTS, _MAX_POINTS_IN_ALL // len(kinds))
    error = max(EPSILON_ERROR, 2 * reach * spread / most)
    if reach > _MAX_REACH or error > 0.5 or total * _ROUNDING > delta:
        return math.inf
    from scipy.fft import next_fast_len

    half = int(next_fast_len(math.ceil(reach * spread / error) + 1, real=True))
    domain = prv.Domain(-reach, reach + reach / (half - 1), 2 * half)  # even, with a point at 0
    each = [prv.discretize(_loss_variable(rate, noise, reach), domain) for rate, noise, _ in kinds]
    composed = prv.compose_heterogeneous(each, [steps.count for steps in kinds])
    _, _, upper = composed.compute_epsilon(delta, delta_error, error)
    return float(upper)


@lru_cache(maxsize=1024)
def _loss_variable(rate: float, noise: float, reach: int) -> Any:
    prv = _opacus().prv
    step = prv.PoissonSubsampledGaussianPRV(rate, noise)
    variable = prv.TruncatedPrivacyRandomVariable(step, -reach, reach)
    variable.mean = cache(variable.mean)  # an integral that takes longer than all the rest
    return variable


@cache
def _opacus() -> Any:
    require_extra("privacy", "differential privacy")
    # Importing Opacus calls logging.basicConfig, which does nothing while the root logger has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        from opacus.accountants import analysis
    finally:
        logging.root.removeHandler(placeholder)
    return analysis
