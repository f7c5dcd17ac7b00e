"""Cox's proportional hazards model. Each site is a stratum, so no risk set spans sites and no time leaves."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from secagg_fl.data.datasets import Splits
from secagg_fl.data.names import ticked
from secagg_fl.data.tables.columns import Array
from secagg_fl.settings import Name, ZeroOrMore
from secagg_fl.studies.base import COMMON_STEPS, SMALL, AnalysisFailed, Findings, StudySites, StudyView
from secagg_fl.studies.design import Complete, DesignStep, Regression, measure
from secagg_fl.studies.formula import spoken
from secagg_fl.studies.newton import AtCoefficients, Derivatives, NewtonStep, maximise, wald_tests
from secagg_fl.training.metrics.concordance import count_pairs


class _RiskSets(NamedTuple):
    """A site's rows from the latest time to the earliest, and for each event its place among them."""

    x: Array
    time: Array  # of each row, as a place among the distinct times
    events: Array
    share: Array  # for each event: how much of the events tied with it has left its risk set, by Efron


class CoxStep(NewtonStep):
    """The partial likelihood of one stratum."""

    topic = "cox"

    def prepare(self, rows: Complete) -> _RiskSets:
        order = np.argsort(-rows.outcomes[0], kind="stable")
        time = np.unique(-rows.outcomes[0, order], return_inverse=True)[1]
        events = np.flatnonzero(rows.outcomes[1, order] == 1)
        of_events = time[events]
        earlier_ties = np.arange(len(events)) - np.searchsorted(of_events, of_events)
        x = rows.x[:, order] - rows.x.mean(1, keepdims=True)  # a stratum's own mean cancels
        return _RiskSets(x, time, events, earlier_ties / np.bincount(of_events)[of_events])

    def derivatives(self, prepared: _RiskSets, coefficients: Array) -> Derivatives:
        x, time, events, share = prepared
        eta = coefficients @ x
        eta -= (eta.max() + eta.min()) / 2
        risk, of_events, times = np.exp(eta), time[events], time[-1] + 1

        def at_risk(values: Array) -> Array:
            tied = np.bincount(of_events, values[events], times)
            return np.asarray(np.bincount(time, values).cumsum()[of_events] - share * tied[of_events])

        total = at_risk(risk)
        means = np.array([at_risk(risk * column) / total for column in x])
        hazard = np.bincount(of_events, 1 / total, times)[::-1].cumsum()[::-1][time].astype(float)
        hazard[events] -= np.bincount(of_events, share / total, times)[of_events]
        information = (x * (risk * hazard)) @ x.T - means @ means.T
        return Derivatives((eta[events] - np.log(total)).sum(), (x[:, events] - means).sum(1), information)


class ConcordanceStep(AtCoefficients[float | None]):
    """Harrell's C over the pairs of rows within each site."""

    topic = "concordance"
    what = "how many pairs of its rows can be compared, and how many of them the model puts in order"
    of_test_rows: bool = False

    @property
    def size(self) -> int:
        return 2

    def at_site(self, view: StudyView) -> list[int]:
        if self.of_test_rows:
            view = view.of(Splits(view.splits.test or view.train.take(np.arange(0)), None))
        x, (time, event), _ = self.standardised(view)
        with np.errstate(all="ignore"):  # term by term, so that equal rows get equal risks
            risk = np.sum(x * np.array(self.coefficients)[:, None], axis=0)
        return list(count_pairs(time, event == 1, risk))

    def decode(self, total: Sequence[int]) -> float | None:
        return total[1] / (2 * total[0]) if total[0] else None


class Cox(Regression):
    """`ridge` is the `penalizer` of lifelines: for each row, on the standardised coefficients."""

    steps = (*COMMON_STEPS, DesignStep, CoxStep, ConcordanceStep)
    kind: Literal["cox"] = "cox"
    time: Name
    event: Name
    ridge: ZeroOrMore = 0.0

    @model_validator(mode="after")
    def _has_terms(self) -> Self:
        if not self.terms:
            raise ValueError("needs a term in its formula")
        return self

    @property
    def outcomes(self) -> tuple[str, ...]:
        return self.time, self.event

    def describe(self) -> str:
        ridge = f", with a ridge penalty of {self.ridge:g}" * bool(self.ridge)
        return (
            f"Cox regression of the time {self.time} to the event {self.event} on {spoken(self.terms)}{ridge}"
        )

    async def run(self, sites: StudySites) -> Findings:
        survey = await sites.survey(self)
        survey.require_numbers(self.time)
        survey.require_numbers(self.event, binary=True)
        design = await measure(sites, self, survey)
        if not (events := round(design.mean[-1] * design.rows)):
            raise AnalysisFailed(f"no events: {ticked(self.event)} is 0 in every complete row. Check it.")
        names, rows, sd = design.names, design.rows, design.sd[:-2]
        penalty = self.ridge * rows * rows / (rows - 1)  # lifelines standardises by the sample's deviation
        fit = await maximise(
            lambda at: sites.sum(CoxStep.at(self, design, at)), np.zeros(len(names)), names, rows, penalty
        )
        findings = {
            "rows": rows,
            "left_out": survey.rows - rows,
            "events": None if events < SMALL or 0 < rows - events < SMALL else events,
            "terms": wald_tests(names, fit.coefficients / sd, fit.covariance / np.outer(sd, sd), ratios=True),
            "log_likelihood": fit.last.value,
            "concordance": await sites.sum(ConcordanceStep.at(self, design, fit.coefficients)),
        }
        warnings = design.warnings()
        if sites.has_test_rows:
            step = ConcordanceStep.at(self, design, fit.coefficients, of_test_rows=True)
            try:
                findings["test_concordance"] = await sites.sum(step)
            except AnalysisFailed:
                warnings.append("a site has too few complete test rows, so they give no concordance")
        return findings | {"levels": design.levels, "warnings": warnings}
