"""Kaplan-Meier curves and the log-rank test, from pooled counts of events on a public grid of times."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from scipy import special

from secagg_fl.data.names import ticked
from secagg_fl.data.tables.columns import Array
from secagg_fl.queries import union
from secagg_fl.queries.base import MAX_FIELDS
from secagg_fl.settings import AboveZero, Name, Positive
from secagg_fl.studies.base import (
    COMMON_STEPS,
    Analysis,
    AnalysisFailed,
    Findings,
    Groups,
    StudySites,
    StudyStep,
    StudyView,
    groups_of,
    large_groups,
)
from secagg_fl.studies.formula import Variable
from secagg_fl.studies.suppression import suppressed

_TICKS = 6  # times at which the numbers at risk are given


class TimesStep(StudyStep[tuple[Array, bool, bool, bool]]):
    """The counts by group, event and time; and whether a row is later, below 0, or in no group."""

    topic = "times"
    what = "for each group and each step of time, how many of its rows had the event or were censored"
    groups: Groups
    times: Positive

    @property
    def size(self) -> int:
        return 3 + 2 * len(self.groups) * self.times

    def at_site(self, view: StudyView) -> list[int]:
        km = self.analysis
        time, event, group = (
            view.numbers(km.time),
            view.numbers(km.event),
            groups_of(view, km.by, self.groups),
        )
        keep = ~np.isnan(time) & ~np.isnan(event) & (group >= 0)
        view.require(keep)
        with np.errstate(over="ignore"):  # rounded, since 1.1 / 0.1 is a hair over 11
            place = np.ceil(np.round(np.maximum(time[keep], 0) / km.step, 9))
        cell = (2 * group[keep] + (event[keep] == 1)) * self.times + np.minimum(place, self.times - 1)
        flags = bool((place >= self.times).any()), bool((time[keep] < 0).any()), bool((group < 0).any())
        return [
            *map(union.blinded_flag, flags),
            *np.bincount(cell.astype(int), minlength=self.size - 3).tolist(),
        ]

    def decode(self, total: Sequence[int]) -> tuple[Array, bool, bool, bool]:
        counts = np.array(total[3:]).reshape(len(self.groups), 2, self.times)
        return counts, union.any_flag(total[0]), union.any_flag(total[1]), union.any_flag(total[2])


class KaplanMeier(Analysis):
    """Times are rounded up to a multiple of `step`, which the sites approve."""

    steps = (*COMMON_STEPS, TimesStep)
    kind: Literal["km"] = "km"
    time: Name
    event: Name
    step: AboveZero
    by: Name | None = None

    @property
    def variables(self) -> tuple[Variable, ...]:
        by = [Variable(name=self.by, categorical=True)] if self.by else []
        return Variable(name=self.time), Variable(name=self.event), *by

    def describe(self) -> str:
        return (
            f"Kaplan-Meier curves of the time {self.time} to the event {self.event}, "
            f"in steps of {self.step:g}{f', by {self.by}' * bool(self.by)}"
        )

    async def run(self, sites: StudySites) -> Findings:
        survey = await sites.survey(self)
        survey.require_numbers(self.time)
        survey.require_numbers(self.event, binary=True)
        groups = survey.groups(self.by)
        most = (MAX_FIELDS - 3) // (2 * len(groups))
        for times in sorted({min(size, most) for size in (128, 512, 2048, most)}):
            step = TimesStep(analysis=self, groups=groups, times=times)
            counts, has_later, has_negative, has_ungrouped = await sites.sum(step)
            if not has_later:
                break
        else:
            raise AnalysisFailed(f"{ticked(self.time)} spans over {most} steps. Raise `step`.")
        names, kept, warnings = large_groups(self.by, groups, counts.sum((1, 2)), has_ungrouped)
        counts = counts[kept][..., : np.flatnonzero(counts[kept].sum((0, 1)))[-1] + 1]
        if not counts[:, 1].any():
            raise AnalysisFailed(f"no events: {ticked(self.event)} is 0 in every complete row. Check it.")
        warnings += [f"{ticked(self.time)} is below 0 in some rows, which count as time 0"] * has_negative
        each = dict(zip(names, [counts.sum(0), *counts], strict=False))
        curves = {name: self._curve(*those) for name, those in each.items()}
        ticks = range(0, counts.shape[2], self._between_ticks(counts.shape[2] - 1))
        # What is protected is the rows that leave between two times, since the numbers at risk give those.
        leaving = suppressed(np.add.reduceat(counts.sum(1), ticks, axis=1).T)
        events = suppressed(counts.sum(2).T)[1]
        for place, (name, those) in enumerate(each.items()):
            hidden = [tick for tick, row in enumerate(leaving) if row[place] is None]
            at_risk = _at_risk(those)[ticks].tolist()
            shown = [None if hidden and hidden[0] < n <= hidden[-1] else c for n, c in enumerate(at_risk)]
            curves[name] |= {"events": events[place], "at_risk": shown}
        rows = int(counts.sum())
        findings = {"rows": rows, "left_out": survey.rows - rows, "groups": curves}
        findings["at_risk_time"] = [self._time(tick) for tick in ticks]
        return findings | {"log_rank": _log_rank(counts), "warnings": warnings}

    def _time(self, place: int) -> float:
        return float(f"{place * self.step:.12g}")

    def _between_ticks(self, last: int) -> int:
        sizes = (size * 10**power for power in range(6) for size in (1, 2, 3, 5))
        return next(int(size) for size in sizes if size * _TICKS > last)

    def _curve(self, censored: Array, events: Array) -> dict[str, Any]:
        """It has a point at 0, at each event and at the end. Intervals are Greenwood's, of log(-log)."""
        at_risk = _at_risk(np.array([censored, events]))
        places = np.unique([0, *np.flatnonzero(events), np.flatnonzero(at_risk)[-1]])
        events, at_risk = events[places], at_risk[places].astype(float)
        survival = np.cumprod(1 - events / at_risk)
        with np.errstate(all="ignore"):
            spread = np.sqrt(np.cumsum(events / (at_risk * (at_risk - events)))) / np.log(survival)
            factor = np.exp(special.ndtri(0.975) * np.nan_to_num(spread))
            low, high = survival ** (1 / factor), survival**factor
        time = [self._time(place) for place in places.tolist()]
        median, *interval = (
            next((t for t, value in zip(time, curve, strict=True) if value <= 0.5 + 1e-12), None)
            for curve in (survival, low, high)
        )
        curve = {"time": time, "survival": survival.tolist(), "low": low.tolist(), "high": high.tolist()}
        return {"rows": int(at_risk[0]), **curve, "median": median, "median_ci": interval}


def _at_risk(counts: Array) -> Array:
    return np.asarray(counts.sum(-2)[..., ::-1].cumsum(-1)[..., ::-1])


def _log_rank(counts: Array) -> dict[str, float] | None:
    at_risk, events = _at_risk(counts), counts[:, 1]
    rows, deaths = at_risk.sum(0), events.sum(0)
    share, weight = at_risk / rows, deaths * (rows - deaths) / np.maximum(rows - 1, 1)
    excess, variance = (events - share * deaths).sum(1), np.diag(share @ weight) - (share * weight) @ share.T
    if not (freedom := int(np.linalg.matrix_rank(variance[1:, 1:])) if len(counts) > 1 else 0):
        return None
    statistic = float(excess[1:] @ np.linalg.pinv(variance[1:, 1:]) @ excess[1:])
    return {"chi2": statistic, "df": freedom, "p": float(special.chdtrc(freedom, statistic))}
