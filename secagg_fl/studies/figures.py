"""The geometry of a forest plot and of survival curves, which study_figure.svg draws."""

import math
from typing import Any

import numpy as np

from secagg_fl.runs.report.charts import Axis, axis, tick_step
from secagg_fl.studies.base import Findings
from secagg_fl.studies.km import KaplanMeier
from secagg_fl.studies.study import AnyAnalysis
from secagg_fl.studies.tables import figure, measure_of

_ROW, _MOST_CURVES = 20, 10


def figure_of(analysis: AnyAnalysis, found: Findings) -> dict[str, Any] | None:
    if isinstance(analysis, KaplanMeier):
        return _curves(analysis, found)
    terms = {name: term for name, term in found.get("terms", {}).items() if name != "Intercept"}
    return _forest(measure_of(analysis), terms) if terms else None


def _forest(measure: str, terms: dict[str, Any]) -> dict[str, Any]:
    """Ratios are on a log scale, on which an interval beyond 1000 runs off the edge."""
    ends, is_log = [0, *(end for term in terms.values() for end in term["ci"])], measure != "Estimate"
    limit, margin = math.log(1000) if is_log else math.inf, (max(ends) - min(ends)) / 25
    low, high = max(min(ends) - margin, -limit), min(max(ends) + margin, limit)
    x = axis(low, high, tick_step(high - low), 280, 600)
    if is_log:
        ratios = np.outer(10.0 ** np.arange(-3, 4), [1, 2, 5] if high - low < 6 else [1]).ravel()
        if high - low < 2:
            step = tick_step(math.exp(high) - math.exp(low))
            ratios = np.unique([1, *np.arange(1, math.exp(high) / step + 1) * step])
        x = x._replace(
            ticks=[(float(x.place(np.log(r))), f"{r:g}") for r in ratios if low <= np.log(r) <= high]
        )
    rows = []
    for place, (name, term) in enumerate(terms.items(), 1):
        shown = map(figure, (term["ratio"], *term["ratio_ci"]) if is_log else (term["estimate"], *term["ci"]))
        places = x.place(np.clip([term["estimate"], *term["ci"]], low, high)).tolist()
        rows.append((name, _ROW * place, *places, "{} ({} to {})".format(*shown)))
    bottom, title = _ROW * (len(rows) + 1), f"{measure} with 95% confidence interval"
    return {
        "title": title,
        "across": title,
        "x": x,
        "bottom": bottom,
        "rows": rows,
        "null": float(x.place(0)),
    }


def _curves(analysis: KaplanMeier, found: Findings) -> dict[str, Any]:
    groups = list(found["groups"].items())
    groups = groups[1:] if 1 < len(groups) <= _MOST_CURVES + 1 else groups[:1]
    x = Axis(0, max(analysis.step, *(curve["time"][-1] for _, curve in groups)), 60, 600, [])
    x = x._replace(ticks=[(float(x.place(time)), f"{time:g}") for time in found["at_risk_time"]])
    y = axis(0, 1, 0.25, 290, 14, as_percent=True)

    def stairs(curve: dict[str, Any], key: str) -> list[str]:
        across, down = np.repeat(x.place(curve["time"]), 2), np.repeat(y.place([1, *curve[key]]), 2)[1:-1]
        return [f"{a:g},{d:g}" for a, d in zip(across, down, strict=True)]

    lines = [(name, stairs(c, "survival"), stairs(c, "low") + stairs(c, "high")[::-1]) for name, c in groups]
    title, by = "Kaplan-Meier curves with 95% confidence intervals", analysis.by or ""
    return {
        "title": title,
        "by": by,
        "across": analysis.time,
        "x": x,
        "y": y,
        "bottom": y.start,
        "lines": lines,
    }
