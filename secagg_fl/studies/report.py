"""study.html: a study on one page, with a paragraph on its methods."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from secagg_fl.data.expressions import in_words
from secagg_fl.data.selection import Selection
from secagg_fl.runs.report import template
from secagg_fl.studies.base import SMALL, Findings
from secagg_fl.studies.cox import Cox
from secagg_fl.studies.glm import Glm
from secagg_fl.studies.study import AnyAnalysis, Study
from secagg_fl.studies.table1 import Table1
from secagg_fl.studies.tables import Table
from secagg_fl.version import __version__


class StudyReport(NamedTuple):
    """All that a study's files are made from."""

    dataset: str
    study: Study
    selection: Selection
    dates: tuple[str, ...]
    findings: dict[str, Findings]
    not_selected: int | None  # by `where`; None if it is small
    warnings: list[str]

    def done(self) -> list[tuple[AnyAnalysis, Findings]]:
        each = ((analysis, self.findings[analysis.name]) for analysis in self.study.analyses)
        return [(analysis, found) for analysis, found in each if "error" not in found]

    def page(self, flow: Table, parts: Mapping[str, object]) -> str:
        """`parts` has the tables and the figure of each analysis that is done."""
        methods = " ".join(dict.fromkeys(self._methods()))
        return template("study.html").render(
            report=self, version=__version__, flow=flow, parts=parts, methods=methods
        )

    def _methods(self) -> Iterator[str]:
        yield (
            f"Data from {len(self.study.sites)} sites were analysed with secagg-fl {__version__}. No record "
            "left its site: every statistic was computed from sums over all sites, by secure aggregation."
        )
        if self.selection.where:
            yield f"Records were included where {in_words(self.selection.where)}."
        if self.study.split == "train":
            yield "Each site's test records were held out."
        yield from (f"We defined {name} as {in_words(how)}." for name, how in self.selection.derive)
        for analysis, _ in self.done():
            yield from _sentences(analysis)
        yield (
            "Records were treated as independent. Tests are two-sided, and not adjusted for multiplicity. "
            f"Counts under {SMALL} are withheld from the tables."
        )


def _sentences(analysis: AnyAnalysis) -> Iterator[str]:
    if isinstance(analysis, Table1):
        yield (
            "Quantities are given as mean (SD) and as median [quartiles], the latter to within 0.5% of the "
            "SD, and categories as counts and percentages."
        )
        if analysis.by:
            yield (
                "Groups were compared by Welch's t-test or analysis of variance, by Pearson's chi-squared "
                "test without continuity correction, and by the largest standardised mean difference (SMD) "
                "between two of them."
            )
    elif isinstance(analysis, Glm):
        how = "least squares, with t" if analysis.family == "gaussian" else "maximum likelihood, with Wald"
        yield f"A {analysis.describe()} was fitted to the complete records by {how} intervals and tests."
    elif isinstance(analysis, Cox):
        yield (
            f"A {analysis.describe()} was fitted to the complete records, stratified by site, with Efron's "
            "method for ties and Wald intervals and tests."
        )
        yield "Harrell's concordance was computed over pairs of records within sites."
        if analysis.ridge:
            yield "Intervals under a ridge penalty come from the penalised information, and ignore its bias."
    else:
        yield (
            f"Survival was estimated by the Kaplan-Meier method, with {analysis.time} rounded up to "
            f"multiples of {analysis.step:g}, and Greenwood's intervals on the log(-log) scale."
        )
        if analysis.by:
            yield "Curves were compared by the log-rank test, without stratification by site."
