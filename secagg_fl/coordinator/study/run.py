"""A study from its keys to its findings."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from secagg_fl.coordinator.federation.query_runner import schemas_of
from secagg_fl.coordinator.progress import ProgressDisplay
from secagg_fl.coordinator.server import Server
from secagg_fl.coordinator.study.settings import StudySettings
from secagg_fl.coordinator.study.sites import FixedSites
from secagg_fl.data.names import ticked
from secagg_fl.data.schema import Schema
from secagg_fl.data.selection import SELECTS_ALL, Selection
from secagg_fl.errors import JobError, SetupError
from secagg_fl.runs.state import RunState
from secagg_fl.settings import unknown
from secagg_fl.studies.base import SMALL, AnalysisFailed, Findings, FlowStep, StudySites
from secagg_fl.studies.folder import prepare_folder, write_study
from secagg_fl.studies.report import StudyReport
from secagg_fl.studies.study import Study
from secagg_fl.text import by_reason, printable

_UNREAD = "some site leaves rows out as it reads them, such as those without its `label`. Its log names them"


async def run_study(server: Server, settings: StudySettings) -> StudyReport:
    """An analysis that fails has only its `error`, and the others go on."""
    if settings.out:
        prepare_folder(Path(settings.out))
    progress, selection = ProgressDisplay(), settings.selection or Selection()
    with server.federation(RunState({}).run, settings, progress) as federation:
        fixed = FixedSites(federation)
        schemas = schemas_of(await fixed.find(settings.sites))
        study = _study(settings, selection, schemas)
        await fixed.propose(study)
        has_test_rows = study.split == "train" and all(schema.has_test for schema in schemas.values())
        sites, findings = StudySites(partial(fixed.ask, study), study.listed, has_test_rows), {}
        not_selected, has_unread = await sites.sum(FlowStep(analysis=study.analyses[0]))
        progress.caveat(*[_UNREAD] * has_unread, *[SELECTS_ALL] * bool(selection.where and not not_selected))
        for analysis in study.analyses:
            try:
                findings[analysis.name] = found = await analysis.run(sites)
            except AnalysisFailed as error:
                findings[analysis.name] = {"error": str(error)}
                continue
            found["left_out"] = _unless_small(found["left_out"])
            for warning in found["warnings"]:
                progress.warn(f"{analysis.name}: {warning}")
    dates = tuple(sorted({name for schema in schemas.values() for name in schema.dates}))
    report = StudyReport(
        settings.dataset, study, selection, dates, findings, _unless_small(not_selected), progress.caveats
    )
    if settings.out:
        write_study(Path(settings.out), report)
    return report


def _unless_small(count: int) -> int | None:
    return None if 0 < count < SMALL else count


def require_success(findings: Mapping[str, Findings]) -> None:
    if errors := {name: found["error"] for name, found in findings.items() if "error" in found}:
        raise JobError(f"{len(errors)} of {len(findings)} analyses failed{by_reason(errors)}")


def _study(settings: StudySettings, selection: Selection, schemas: Mapping[str, Schema]) -> Study:
    """Checked against what is public of each site's table."""
    known = {
        site: {*schema.columns, *filter(None, [schema.label]), *dict(selection.derive)}
        for site, schema in schemas.items()
    }
    study, misfits = settings.study(list(schemas), sorted(set.intersection(*known.values()))), {}
    for name in study.listed.keys() - study.columns:
        raise SetupError(f"`categories` lists {ticked(name)}, which no analysis uses. Remove it.")
    for site, schema in schemas.items():
        try:
            selection.check(schema)
        except SetupError as error:
            misfits[site] = str(error)
        for analysis in study.analyses:
            for name in (v.column for v in analysis.variables if v.column not in known[site]):
                what = f"column {ticked(name)} in `analyses.{analysis.name}`"
                misfits.setdefault(site, printable(unknown(what, name, known[site])))
    if misfits:
        raise SetupError(f"the study does not fit the sites' tables:{by_reason(misfits)}")
    return study
