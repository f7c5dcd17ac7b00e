"""Linear, logistic and Poisson regression.

Each link is canonical and no linear predictor is clipped. So, whatever the coefficients, the outcomes
enter a step only through sums that the first step has already given.
"""

import math
from typing import Literal

import numpy as np
from scipy import special

from secagg_fl.data.names import ticked
from secagg_fl.data.tables.columns import Array
from secagg_fl.settings import Name
from secagg_fl.studies.base import COMMON_STEPS, AnalysisFailed, Findings, StudySites
from secagg_fl.studies.design import Complete, Design, DesignStep, Regression, measure
from secagg_fl.studies.formula import spoken
from secagg_fl.studies.newton import Derivatives, NewtonStep, maximise, wald_tests

MODELS = {"gaussian": "linear regression", "binomial": "logistic regression", "poisson": "Poisson regression"}
_BLOCK = 4096  # rows that stay in the processor's cache


class GlmStep(NewtonStep):
    """A gaussian outcome is standardised too, and a Poisson likelihood is divided by the mean count."""

    topic = "glm"

    def prepare(self, rows: Complete) -> tuple[Array, Array, Array, float]:
        y, offset, place = rows.outcomes[0], self.analysis.offsets(rows.outcomes), len(rows.x)
        if self.analysis.family == "gaussian":
            y, offset = (y - offset - self.mean[place]) / self.sd[place], offset * 0
            return rows.x, y, offset, y @ y / 2
        saturated = (special.xlogy(y, y) - y).sum() if self.analysis.family == "poisson" else 0.0
        return rows.x, y, offset, saturated

    def derivatives(self, prepared: tuple[Array, Array, Array, float], coefficients: Array) -> Derivatives:
        terms, outcomes, offsets, saturated = prepared
        size, family = len(coefficients), self.analysis.family
        value, score, information = 0.0, np.zeros(size), np.zeros((size, size))
        for start in range(0, len(outcomes), _BLOCK):
            y = outcomes[block := slice(start, start + _BLOCK)]
            x = np.vstack([np.ones(len(y)), terms[:, block]])
            eta = coefficients @ x + offsets[block]
            if family == "binomial":
                mean, cumulant = special.expit(eta), np.logaddexp(0, eta)
                weight = mean * special.expit(-eta)
            elif family == "poisson":
                mean = cumulant = weight = np.exp(eta)
            else:
                mean, cumulant, weight = eta, eta**2 / 2, np.ones(len(y))
            value += (y * eta - cumulant).sum()
            score += x @ (y - mean)
            x *= np.sqrt(weight)
            information += x @ x.T
        unit = np.float64(self.mean[len(terms)] if family == "poisson" else 1)
        return Derivatives(value / unit, score / unit, information / unit, saturated / unit)


class Glm(Regression):
    """A generalised linear model of the complete rows."""

    steps = (*COMMON_STEPS, DesignStep, GlmStep)
    kind: Literal["glm"] = "glm"
    family: Literal["gaussian", "binomial", "poisson"]
    outcome: Name
    offset: Name | None = None
    log_offset: bool = False

    @property
    def outcomes(self) -> tuple[str, ...]:
        return (self.outcome, self.offset) if self.offset else (self.outcome,)

    def offsets(self, outcomes: Array) -> Array:
        """From the last row of `outcomes`."""
        if not self.offset:
            return np.zeros(outcomes.shape[1])
        return np.asarray(np.log(outcomes[-1]) if self.log_offset else outcomes[-1])

    def is_invalid(self, outcomes: Array) -> bool:
        is_negative = self.family == "poisson" and (outcomes[0] < 0).any()
        return bool(is_negative or (self.log_offset and (outcomes[-1] <= 0).any()))

    def describe(self) -> str:
        offset = f", with the offset {'log of ' * self.log_offset}{self.offset}" if self.offset else ""
        return f"{MODELS[self.family]} of {self.outcome} on {spoken(self.terms)}{offset}"

    async def run(self, sites: StudySites) -> Findings:
        survey = await sites.survey(self)
        for name in self.outcomes:
            survey.require_numbers(name, binary=self.family == "binomial" and name == self.outcome)
        design = await measure(sites, self, survey)
        names, terms = ["Intercept", *design.names], len(design.names)
        mean, sd = float(design.mean[terms]), float(design.sd[terms])
        self._check(design, mean, sd)
        start = np.zeros(len(names))
        if self.family != "gaussian":
            start[0] = special.logit(mean) if self.family == "binomial" else math.log(mean)
            start[0] -= self.offsets(design.mean[:, None])[0]
        fit = await maximise(lambda at: sites.sum(GlmStep.at(self, design, at)), start, names, design.rows)

        back = np.diag([1, *1 / design.sd[:terms]])  # from the standardised design to the columns' own units
        back[0, 1:] = -design.mean[:terms] / design.sd[:terms]
        estimates, covariance = back @ fit.coefficients, back @ fit.covariance @ back.T
        deviance, freedom = 2 * (fit.last.constant - fit.last.value), design.rows - len(names)
        if self.family == "gaussian":
            if deviance < 1e-12 * design.rows:
                raise AnalysisFailed(f"its terms give {ticked(self.outcome)} exactly. Leave one out.")
            estimates, deviance = estimates * sd, deviance * sd**2
            estimates[0] += mean
            covariance *= deviance / freedom
        elif self.family == "poisson":
            covariance, deviance = covariance / mean, deviance * mean
        has_ratios = self.family != "gaussian"
        return {
            "rows": design.rows,
            "left_out": survey.rows - design.rows,
            "terms": wald_tests(names, estimates, covariance, has_ratios, None if has_ratios else freedom),
            "deviance": deviance,
            "levels": design.levels,
            "warnings": design.warnings(),
        }

    def _check(self, design: Design, mean: float, sd: float) -> None:
        outcome = ticked(self.outcome)
        if design.is_invalid:
            faults = [f"{outcome} is below 0"] * (self.family == "poisson")
            faults += [f"{ticked(self.offset or '')} is 0 or less, and has no log"] * self.log_offset
            raise AnalysisFailed(f"in some row {', or '.join(faults)}. Leave such rows out with `where`.")
        if not sd and (self.family != "poisson" or not mean):
            cause = "no events: " * (not mean and self.family != "gaussian")
            raise AnalysisFailed(f"{cause}{outcome} is {mean:g} in every complete row. Check the outcome.")
        if design.rows <= len(design.names) + 1:
            raise AnalysisFailed("it has as many coefficients as complete rows, or more. Drop terms.")
