"""A study's `out` folder: its page, its findings as JSON, and each table, figure and model as a file."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from secagg_fl.files import explaining_os_errors, remove_partials, replacing
from secagg_fl.runs.csv_rows import write_rows
from secagg_fl.runs.report import template
from secagg_fl.studies.cox import Cox
from secagg_fl.studies.figures import figure_of
from secagg_fl.studies.fitted import SUFFIX, FittedModel
from secagg_fl.studies.glm import Glm
from secagg_fl.studies.report import StudyReport
from secagg_fl.studies.tables import Table, flow_of, tables_of

PAGE = "study.html"
_SUFFIXES = (".csv", ".at-risk.csv", ".svg", SUFFIX)


def prepare_folder(out: Path) -> None:
    """Before any site is asked, so that no release is wasted."""
    with explaining_os_errors(f"cannot write to {out}", "Choose another `out`."):
        out.mkdir(parents=True, exist_ok=True)
        (probe := out / f".{PAGE}.partial").touch()
        probe.unlink()


def write_study(out: Path, report: StudyReport) -> None:
    files = dict(_files(report))
    with explaining_os_errors(f"cannot write to {out}", "Choose another `out`."):
        out.mkdir(parents=True, exist_ok=True)  # it may have been deleted meanwhile
        remove_partials(out)
        # What an earlier run left of an analysis must not pass for its result, now that it has failed.
        for stale in {name + suffix for name in report.findings for suffix in _SUFFIXES} - files.keys():
            (out / stale).unlink(missing_ok=True)
        for name, text in files.items():
            with replacing(out / name) as partial:
                partial.write_text(text, encoding="utf-8", newline="")


def _files(report: StudyReport) -> Iterator[tuple[str, str]]:
    flow, parts = flow_of(report.findings, report.not_selected), {}
    yield _csv(flow)
    for analysis, found in report.done():
        parts[analysis.name] = tables, figure = tables_of(analysis, found), figure_of(analysis, found)
        yield from map(_csv, tables)
        if figure:
            yield f"{analysis.name}.svg", template("study_figure.svg").render(figure=figure, is_file=True)
        if isinstance(analysis, Glm | Cox):
            model = FittedModel.of(analysis, found, report.selection, report.dates)
            yield analysis.name + SUFFIX, json.dumps(model.to_plain(), indent=1)
    yield "study.json", json.dumps({"format": 1, "analyses": report.findings}, indent=1)
    yield PAGE, report.page(flow, parts)


def _csv(table: Table) -> tuple[str, str]:
    write_rows(text := io.StringIO(), table.rows)
    return f"{table.file}.csv", text.getvalue()
