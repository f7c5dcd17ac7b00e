"""A study's findings as the tables of a paper, for the page, the CSV files and the terminal alike."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from secagg_fl.studies.base import SMALL, Findings
from secagg_fl.studies.glm import Glm
from secagg_fl.studies.km import KaplanMeier
from secagg_fl.studies.study import AnyAnalysis
from secagg_fl.studies.table1 import Table1

HIDDEN = "*"
_HIDDEN_NOTE = f"{HIDDEN} Withheld: a count under {SMALL}, or a figure that would give one back."
_RATIOS = {"gaussian": "Estimate", "binomial": "Odds ratio", "poisson": "Rate ratio"}


class Table(NamedTuple):
    """The first of its rows is the heading."""

    file: str  # without .csv
    rows: list[list[str]]
    note: str = ""


def measure_of(analysis: AnyAnalysis) -> str:
    return _RATIOS[analysis.family] if isinstance(analysis, Glm) else "Hazard ratio"


def tables_of(analysis: AnyAnalysis, found: Findings) -> list[Table]:
    if isinstance(analysis, Table1):
        tables = [_table1(analysis, found)]
    else:
        tables = (
            _survival(analysis, found) if isinstance(analysis, KaplanMeier) else [_terms(analysis, found)]
        )
    return list(map(_with_legend, tables))


def flow_of(findings: Mapping[str, Findings], not_selected: int | None) -> Table:
    """If few rows are left out of one analysis, the rows selected would show how many."""
    done = {name: found for name, found in findings.items() if "error" not in found}
    is_hidden = any(found["left_out"] is None for found in done.values())
    rows = [["Analysis", "Not selected", "Selected", "Left out as incomplete", "Analysed"]]
    for name, found in done.items():
        before = (None, None) if is_hidden else (found["rows"] + found["left_out"], found["left_out"])
        rows.append([name, *map(_count, (not_selected, *before, found["rows"]))])
    return _with_legend(Table("study.rows", rows))


def _with_legend(table: Table) -> Table:
    has_hidden = any(HIDDEN in row for row in table.rows)
    return table._replace(note=f"{table.note} {_HIDDEN_NOTE * has_hidden}".strip())


def _table1(analysis: Table1, found: Findings) -> Table:
    groups = [name if name == "all" else f"{analysis.by} = {name}" for name in found["groups"]]
    tests = ["SMD", "p"] * bool(analysis.by)
    rows = [["Characteristic", "All", *groups[1:], *tests]]
    rows.append(["n", *map(_count, found["groups"].values()), *[""] * len(tests)])
    for name, entry in found["columns"].items():
        results = ["" if entry["smd"] is None else f"{entry['smd']:.2f}", p_value(entry["p"])]
        for line in _lines(name, list(entry["groups"].values())):
            rows.append([*line, *results[: len(tests)]])
            results = ["", ""]
    return Table(analysis.name, rows, "Percentages are of each column's n.")


def _lines(name: str, groups: list[dict[str, Any]]) -> Iterator[list[str]]:
    if "counts" in groups[0]:
        for level in groups[0]["counts"]:
            cells = ((group["counts"][level], group["percent"][level]) for group in groups)
            yield [f"{name} = {level}, n (%)", *(HIDDEN if n is None else f"{n} ({p:.1f})" for n, p in cells)]
    else:
        sd = groups[0]["sd"]  # rounded, since an exact mean would show how many values it has
        digits = max(1 - math.floor(math.log10(sd)), 1) if sd else 2
        forms = {"mean (SD)": "{mean:.{0}f} ({sd:.{0}f})"}
        forms["median [Q1, Q3]"] = "{median:.{0}f} [{q1:.{0}f}, {q3:.{0}f}]"
        for label, form in forms.items():
            shown = (
                form.format(digits, **g) if g["sd"] is not None else HIDDEN * (g["n"] != 0) for g in groups
            )
            yield [f"{name}, {label}", *shown]
    for key, label in (("other", "rare or not listed"), ("missing", "missing")):
        if any(group.get(key, 0) != 0 for group in groups):
            yield [f"{name}, {label}", *(_count(group[key]) for group in groups)]


def _terms(analysis: AnyAnalysis, found: Findings) -> Table:
    has_ratios = (measure := measure_of(analysis)) != "Estimate"
    rows = [["Term", "Estimate", "SE", *[measure] * has_ratios, "95% CI low", "95% CI high", "p"]]
    for name, term in found["terms"].items():
        more = [term["ratio"], *term["ratio_ci"]] if has_ratios else term["ci"]
        rows.append([name, *map(figure, (term["estimate"], term["se"], *more)), p_value(term["p"])])
    notes = [f"{found['rows']} rows."]
    notes += [f"{found.get('events')} events."] * bool(found.get("events"))
    labels = {"deviance": "Deviance", "concordance": "Concordance within sites"}
    for key, label in (labels | {"test_concordance": "On the test rows"}).items():
        notes += [f"{label}: {found[key]:.{2 if key == 'deviance' else 3}f}."] if found.get(key) else []
    if references := [f"{column} = {levels[0]}" for column, levels in found["levels"].items()]:
        notes.append(f"Reference: {', '.join(references)}.")
    return Table(analysis.name, rows, " ".join(notes))


def _survival(analysis: KaplanMeier, found: Findings) -> list[Table]:
    medians = [["Group", "n", "Events", "Median", "95% CI low", "95% CI high"]]
    at_risk = [["At risk at time", *(f"{time:g}" for time in found["at_risk_time"])]]
    for name, curve in found["groups"].items():
        label = "All" if name == "all" else f"{analysis.by} = {name}"
        times = ("not reached" if t is None else f"{t:g}" for t in (curve["median"], *curve["median_ci"]))
        medians.append([label, _count(curve["rows"]), _count(curve["events"]), *times])
        at_risk.append([label, *map(_count, curve["at_risk"])])
    note = ""
    if test := found["log_rank"]:
        note = f"Log-rank test: chi-squared {test['chi2']:.2f}, df {test['df']}, p {p_value(test['p'])}."
    return [Table(f"{analysis.name}.at-risk", at_risk), Table(analysis.name, medians, note)]


def _count(count: int | None) -> str:
    return HIDDEN if count is None else str(count)


def figure(value: float | None) -> str:
    return "inf" if value is None else f"{value:.3f}" if 0.01 <= abs(value) < 1e5 else f"{value:.3g}"


def p_value(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"
