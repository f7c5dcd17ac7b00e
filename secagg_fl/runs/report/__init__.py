"""report.html: a run on one page, with no script and nothing to fetch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import jinja2
from markupsafe import Markup

from secagg_fl.model.privacy import Privacy
from secagg_fl.runs.report.charts import FILTERS
from secagg_fl.runs.report.rounds import summarise_participation, summarise_time
from secagg_fl.runs.report.rows import summarise_rows
from secagg_fl.runs.report.scores import (
    summarise_classes,
    summarise_folds,
    summarise_intervals,
    summarise_scores,
)
from secagg_fl.runs.state import WARNINGS, Record
from secagg_fl.text import printable
from secagg_fl.version import __version__

_MAX_BUDGETS = 12


@dataclass(frozen=True)
class ReportData:
    """All that a report is made from."""

    job: dict[str, Any]
    rounds: int  # asked for
    history: list[Record]
    details: dict[str, Any] | None = None  # from read_counts, of the latest scored round
    details_round: int | None = None
    class_names: list[str] | None = None
    status: Literal["running", "done", "stopped", "failed"] = "running"
    why: str = ""  # it stopped or failed
    shares: dict[str, list[str]] = field(default_factory=dict)  # what each site's policy shows
    budgets: dict[str, tuple[float, float]] = field(default_factory=dict)  # (epsilon, delta) by site
    has_preprocessing: bool = False
    outcome: str | None = None  # these two of a table
    predictors: Sequence[str] = ()
    is_linear: bool = False
    folds: Record | None = None


def render(run: ReportData) -> str:
    participation = summarise_participation(run.history)
    return template("page.html").render(
        run=run,
        version=__version__,
        done=run.history[-1]["round"] if run.history else 0,
        warnings=[(record["round"], text) for record in run.history for text in record.get(WARNINGS, ())],
        scores=summarise_scores(run.history),
        classes=summarise_classes(run.details, run.class_names) if run.details else None,
        intervals=summarise_intervals(run.history, run.details, run.details_round or 0)
        if run.details
        else [],
        folds=summarise_folds(run.folds) if run.folds else [],
        rows=summarise_rows(run.history, participation.counted),
        participation=participation,
        time=summarise_time(run.history),
        seen=_disclosure(run, participation.counted),
    )


def _disclosure(run: ReportData, counted: Sequence[str]) -> dict[str, Any]:
    """What this run's settings let the coordinator see. templates/privacy.html puts it in words."""
    methods, privacy = run.job.get("methods", {}), run.job.get("config", {}).get("privacy")
    by_budget = defaultdict(list)
    for site, (epsilon, delta) in sorted(run.budgets.items()):
        by_budget[epsilon, delta].append(site)
    budgets = [  # the weakest first, so that a shortened list never flatters
        {"sites": sites, "epsilon": epsilon, "delta": delta, "factor": math.exp(min(epsilon, 700))}
        for (epsilon, delta), sites in sorted(by_budget.items(), reverse=True)
    ]
    cohorts = [record["workers"] for record in run.history if record["workers"]]
    return {
        "is_relay": methods.get("mode") == "relay",
        "is_sampled": bool(methods.get("workers_per_round")),
        # A cohort is a set, so it has changed if any was smaller than all of them together.
        "cohort_changed": any(len(cohort) < len(counted) for cohort in cohorts),
        "smallest_cohort": min(map(len, cohorts), default=0),
        "show_model": sorted(site for site, shown in run.shares.items() if "model" in shown),
        "show_metrics": sorted(
            site for site, shown in run.shares.items() if "metrics" in shown and site not in run.budgets
        ),
        "has_totals": any("examples" in record or "loss" in record for record in run.history),
        "has_scores": any("test" in record or "on_train" in record for record in run.history),
        "privacy": None if privacy is None else Privacy.model_construct(**privacy),
        "budgets": budgets[:_MAX_BUDGETS],
        "more_budgets": len(budgets[_MAX_BUDGETS:]),
        "unbudgeted": [site for site in counted if site not in run.budgets],
    }


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(FILTERS)
    return environment.get_template(name)


def _as_text(value: object) -> object:
    """Escaping leaves invisible characters, such as one that turns the rest of a line around."""
    return printable(value, len(value)) if isinstance(value, str) and not isinstance(value, Markup) else value
