"""Newton's method over secure sums, and the ways in which a fit can fail."""

import math
import secrets
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import Field, model_validator
from scipy import special

from secagg_fl.data.names import ticked
from secagg_fl.data.schema import Finite
from secagg_fl.data.tables.columns import Array
from secagg_fl.queries import union
from secagg_fl.studies.base import AnalysisFailed, Levels, StudyStep, StudyView
from secagg_fl.studies.design import Complete, Design, complete_rows, design_columns
from secagg_fl.studies.formula import MAX_TERMS
from secagg_fl.text import listed

MAX_NEWTON_STEPS = 50
_FRACTION_BITS, _LARGEST, _NOISE_BITS = 48, 2.0**38, 109
_COLLINEAR = 1e-10  # the share of a term's variance that the terms before it leave unexplained
_Numbers = Annotated[tuple[Finite, ...], Field(max_length=MAX_TERMS + 3)]
_T = TypeVar("_T")


class Derivatives(NamedTuple):
    """The log-likelihood, up to a constant, with its score and information."""

    value: float
    score: Array
    information: Array
    constant: float = 0.0  # the value of the saturated model


class AtCoefficients(StudyStep[_T]):
    """A step at coefficients of the standardised design. `mean` and `sd` go on with the outcomes'."""

    levels: Annotated[Levels, Field(max_length=MAX_TERMS)] = Field(default_factory=dict)
    mean: _Numbers
    sd: _Numbers
    coefficients: _Numbers

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        terms = len(design_columns(self.analysis.terms, self.levels))
        lengths = {len(self.mean), len(self.sd), terms + len(self.analysis.outcomes)}
        if len(lengths) > 1 or len(self.coefficients) != terms + (self.analysis.kind == "glm"):
            raise ValueError("needs one mean, sd and coefficient for each term")
        return self

    @classmethod
    def at(cls, analysis: Any, design: Design, coefficients: Array, **more: Any) -> Self:
        given = {"mean": design.mean, "sd": design.sd, "coefficients": coefficients}
        plain: dict[str, Any] = {key: tuple(each.tolist()) for key, each in given.items()}
        return cls(analysis=analysis, levels=design.levels, **plain, **more)

    def standardised(self, view: StudyView) -> Complete:
        rows = complete_rows(view, self.analysis, self.levels)
        with np.errstate(all="ignore"):
            for column, mean, sd in zip(rows.x, self.mean, self.sd, strict=False):
                column -= mean
                column /= sd
        return rows._replace(values={})


class NewtonStep(AtCoefficients[tuple[int, Derivatives | None]]):
    """The rows and the derivatives, which are None if they overflow at some site."""

    what = "the number of complete rows, and the log-likelihood, score and information at given coefficients"

    @abstractmethod
    def prepare(self, rows: Complete) -> Any:
        """What does not depend on the coefficients."""

    @abstractmethod
    def derivatives(self, prepared: Any, coefficients: Array) -> Derivatives: ...

    @property
    def size(self) -> int:
        return 4 + len(self.coefficients) * (len(self.coefficients) + 3) // 2

    def at_site(self, view: StudyView) -> list[int]:
        def prepare() -> tuple[int, Any]:
            rows = self.standardised(view)
            return rows.x.shape[1], self.prepare(rows)

        with np.errstate(all="ignore"):
            rows, prepared = view.kept((self.analysis, repr(self.levels), self.mean, self.sd), prepare)
            value, score, information, constant = self.derivatives(prepared, np.array(self.coefficients))
        numbers = np.concatenate([[value, constant], score, information[np.triu_indices(len(score))]])
        if (np.abs(numbers) < _LARGEST).all():
            return [rows, union.blinded_flag(False), *map(round, np.ldexp(numbers, _FRACTION_BITS).tolist())]
        # A refusal would name this site, and zeros would leave the others' numbers bare. Noise does neither.
        return [rows, union.blinded_flag(True), *(secrets.randbits(_NOISE_BITS) for _ in numbers)]

    def decode(self, total: Sequence[int]) -> tuple[int, Derivatives | None]:
        if union.any_flag(total[1]):
            return total[0], None
        value, constant, *rest = (number / 2**_FRACTION_BITS for number in total[2:])
        size = len(self.coefficients)
        upper = np.zeros((size, size))
        upper[np.triu_indices(size)] = rest[size:]
        return total[0], Derivatives(value, np.array(rest[:size]), upper + np.triu(upper, 1).T, constant)


class Fit(NamedTuple):
    """A maximum of the likelihood."""

    coefficients: Array
    covariance: Array
    last: Derivatives


async def maximise(
    at: Callable[[Array], Awaitable[tuple[int, Derivatives | None]]],
    start: Array,
    names: Sequence[str],
    rows: int,
    penalty: float = 0.0,
) -> Fit:
    """A step that does not raise the likelihood is halved. `penalty` multiplies half the squared length."""
    point, step = start, start * 0
    best, drifts = -math.inf, 0
    for _ in range(MAX_NEWTON_STEPS):
        counted, found = await at(trial := point + step)
        if counted != rows:
            raise AnalysisFailed("a site's rows changed during the fit. Run the study again.")
        value = found.value - penalty * float(trial @ trial) / 2 if found else -math.inf
        if found is None or value < best - 1e-10 * (1 + abs(best)):
            if best == -math.inf:
                raise AnalysisFailed(
                    "its likelihood is too large to be summed. Rescale its outcome or offset."
                )
            step = step / 2
            continue
        information, score = found.information + penalty * np.eye(len(trial)), found.score - penalty * trial
        if best == -math.inf:
            _refuse_collinear(information, names)
        if np.linalg.eigvalsh(information)[0] <= 0:
            raise _separated(step, names)
        point, best, last_size = trial, value, np.abs(step).max()
        step = np.linalg.solve(information, score)
        size, gain = np.abs(step).max(), score @ step
        if size < 1e-8 or (size < 1e-5 and size > last_size / 2 > 0):  # or rounding lets it get no closer
            return Fit(point + step, np.linalg.inv(information), found)
        # Near a maximum, steps shrink at once. Here they go on as long as before, and gain nothing.
        drifts = drifts + 1 if gain < 1e-6 and size > max(last_size / 2, 1e-4) else 0
        if drifts == 3:
            raise _separated(step, names)
    raise AnalysisFailed(
        f"no convergence in {MAX_NEWTON_STEPS} steps: the estimate of {_moving(step, names)} still moves. "
        "Look for outliers or separation in that term, or leave it out."
    )


def _refuse_collinear(information: Array, names: Sequence[str]) -> None:
    scale = np.sqrt(np.maximum(np.diag(information), 0))
    for place, name in enumerate(names):
        if scale[place] <= 1e-6 * max(scale.max(), 1):
            raise AnalysisFailed(
                f"the term {ticked(name)} does not vary among the rows that are compared, as when it is the "
                "same throughout each site. Leave it out."
            )
        corner = information[: place + 1, : place + 1] / np.outer(scale[: place + 1], scale[: place + 1])
        weights = np.linalg.solve(corner[:-1, :-1], corner[-1, :-1])
        if 1 - weights @ corner[-1, :-1] < _COLLINEAR:
            others = listed(ticked(names[other]) for other in np.flatnonzero(np.abs(weights) > 1e-5).tolist())
            raise AnalysisFailed(f"the term {ticked(name)} is collinear with {others}. Leave one out.")


def _separated(step: Array, names: Sequence[str]) -> AnalysisFailed:
    return AnalysisFailed(
        f"separation: {_moving(step, names)} predicts some outcomes perfectly, so its estimate is infinite. "
        "Merge its categories, or leave it out."
    )


def _moving(step: Array, names: Sequence[str]) -> str:
    sizes = {name: abs(size) for name, size in zip(names, step, strict=True) if name != "Intercept"}
    most = max(sizes.values(), default=0)
    return " with ".join(ticked(name) for name, size in sizes.items() if size >= most / 4) or "`Intercept`"


def wald_tests(
    names: Sequence[str], estimates: Array, covariance: Array, ratios: bool, freedom: int | None = None
) -> dict[str, dict[str, Any]]:
    """By Student's t with `freedom`, or else by the normal distribution."""
    quantile = float(special.stdtrit(freedom, 0.975) if freedom else special.ndtri(0.975))
    terms = {}
    for name, estimate, se in zip(
        names, estimates.tolist(), np.sqrt(np.diag(covariance)).tolist(), strict=True
    ):
        z, ci = -abs(estimate / se), [estimate - quantile * se, estimate + quantile * se]
        tail = special.stdtr(freedom, z) if freedom else special.ndtr(z)
        terms[name] = {"estimate": estimate, "se": se, "p": 2 * float(tail), "ci": ci}
        if ratios:
            ratio, *interval = (math.exp(value) if value < 700 else None for value in (estimate, *ci))
            terms[name] |= {"ratio": ratio, "ratio_ci": interval}
    return terms
