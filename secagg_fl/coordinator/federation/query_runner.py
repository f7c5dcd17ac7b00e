"""Runs secure queries over the sites whose data fits, and fits the preprocessing from them."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from secagg_fl.coordinator.federation.dispatch import TaskSpec
from secagg_fl.coordinator.federation.federation import Federation
from secagg_fl.coordinator.federation.registry import TrustUnreadable
from secagg_fl.coordinator.federation.secure_sum import SumFailed, require_enough
from secagg_fl.coordinator.federation.sites import Exclusion, Failures, RemoteSite
from secagg_fl.data.options import DataOptions
from secagg_fl.data.preprocessing import Preprocessing
from secagg_fl.data.schema import Schema, label_clashes, odd_ones, other_labels, shared_schema
from secagg_fl.data.selection import Selection
from secagg_fl.errors import JobError, SetupError
from secagg_fl.protocol.refusal import Code
from secagg_fl.protocol.thresholds import QUERY_PREFIX
from secagg_fl.queries.base import Cohort, Query
from secagg_fl.queries.comparison import Agreed, compare
from secagg_fl.queries.preprocessing import agree
from secagg_fl.queries.summary import ColumnsQuery, TableSummary
from secagg_fl.tasks.query import read
from secagg_fl.tasks.request import Request, TaskKind
from secagg_fl.text import by_reason, listed


def schemas_of(sites: Iterable[RemoteSite], selection: Selection | None = None) -> dict[str, Schema]:
    schemas = {site.name: schema for site in sites if site.info and (schema := site.info.read_schema())}
    return {name: selection.applied_to(schema) for name, schema in schemas.items()} if selection else schemas


class QueryRunner:
    """Asks for sums over the rows of its `sites`, and notes in `failures` why others are out."""

    def __init__(self, federation: Federation, sites: list[RemoteSite], failures: Failures) -> None:
        self.sites, self.failures = sites, failures
        self.federation, self._dataset = federation, federation.settings.dataset
        self._measured = TableSummary(0, 0, {})

    @classmethod
    async def of(cls, federation: Federation) -> "QueryRunner":
        """Over the sites that are available now."""
        try:
            available = await federation.availability.sites(
                federation.settings.rejoin_timeout, only_lost=True
            )
        except TrustUnreadable as error:
            raise JobError(str(error)) from None
        return cls(federation, *available)

    @property
    def schemas(self) -> dict[str, Schema]:
        return schemas_of(self.sites, self.federation.selection)

    async def fit_preprocessing(
        self, options: DataOptions, *, regression: bool, private: bool, measure: bool = True
    ) -> Preprocessing:
        if not private:
            self.leave_out(
                dict.fromkeys(self.budgeted(), Exclusion(Code.NEEDS_PRIVACY.value, Code.NEEDS_PRIVACY))
            )
        if options.picture_range and any(schema.kind == "pictures" for schema in self.schemas.values()):
            why = Exclusion("its secagg-fl is too old for the job's `picture_range`; upgrade it")
            self.leave_out({site.name: why for site in self.sites if site.is_older_than(0, 3)})
        self.leave_out_mismatched()
        ask, warn = self.ask if measure and not self.budgeted() else None, self.federation.progress.caveat
        return await agree(self.schemas, options, regression=regression, ask=ask, warn=warn)

    def budgeted(self) -> list[str]:
        return [site.name for site in self.sites if site.info and site.info.budget]

    def leave_out(self, reasons: Failures) -> None:
        for site in self.sites:
            if site.name in reasons:
                site.excluded_from[TaskKind.TRAIN] = self.failures[site.name] = reasons[site.name]
        self.sites = [site for site in self.sites if site.name not in reasons]

    def leave_out_mismatched(self) -> None:
        """Raises JobError if that leaves too few."""
        # A site that takes no queries may still train on what the others agree.
        too_old = [site.name for site in self.sites if not site.supports(TaskKind.QUERY)]
        self.failures |= dict.fromkeys(too_old, Exclusion(Code.UNSUPPORTED.value))
        self.sites, schemas = [site for site in self.sites if site.name not in too_old], self.schemas
        self.leave_out(
            {s.name: Exclusion(Code.NO_DATASET.value) for s in self.sites if s.name not in schemas}
        )
        if clashes := label_clashes(schemas):
            raise SetupError(f"the sites disagree on what to predict:{by_reason(clashes)}")
        self.leave_out({name: Exclusion(why) for name, why in odd_ones(schemas).items()})
        self.require_enough()
        self.federation.progress.caveat(*other_labels(self.schemas))

    def require_enough(self) -> None:
        try:
            require_enough(self.sites, self.federation.needed)
        except SumFailed as error:
            raise self._failure(error) from None

    def have_no_gaps(self) -> set[str]:
        """The columns that the sums so far have shown to be filled in every row."""
        return {
            name for name, facts in self._measured.columns.items() if facts.present == self._measured.rows
        }

    async def compare(self, agreed: Agreed, *, private: bool = False, all_rows: bool = False) -> list[str]:
        """Warns of what the sites disagree on. It leaves no site out, and returns notes on those it skips."""
        federation, measured, budgeted = self.federation, self._measured, self.budgeted()
        if private and budgeted:
            return ["The sites' columns are not compared under a privacy budget."]
        schemas = {name: schema for name, schema in self.schemas.items() if name not in budgeted}
        if not schemas or odd_ones(schemas):  # your own model may take tensors of several shapes
            return []
        shared = shared_schema(schemas, DataOptions())
        out = {s.name: why for s in self.sites if s.name in schemas and (why := s.declines_statistics())}
        sites = [site for site in self.sites if site.name in schemas and site.name not in out]
        # A count over the other sites alone could be subtracted from one over all.
        if out and (len(sites) < federation.needed or {*agreed.to_measure(shared)} - {*measured.columns}):
            return ["The sites' columns are not compared, since {} {}.".format(*min(out.items()))]
        runner = QueryRunner(federation, sites, {})
        try:
            warnings = await compare(Cohort(runner.ask, all_rows), len(sites), shared, agreed, measured)
        except JobError:
            return ["The sites' columns are not compared, since too few sites took part."]
        federation.progress.caveat(*warnings)
        left = sorted(schemas.keys() - runner.schemas.keys())
        return [f"The columns of {listed(left)} are not compared with the others'."] * bool(left)

    async def ask(self, query: Query[Any]) -> Mapping[str, Fraction]:
        request = Request.for_query(self._dataset, query.to_plain())
        task = TaskSpec(TaskKind.QUERY, request, required=[QUERY_PREFIX + field for field in query.fields])
        results = await self.federation.run(task, self.sites)
        self.failures |= results.failures
        try:
            total, _, failures = await results.sum_fields()
        except SumFailed as error:
            raise self._failure(error) from None
        self.failures |= failures
        self.sites = [site for site in self.sites if site.name in total.survivors]
        totals = read(total)
        if isinstance(query, ColumnsQuery):
            more = query.decode([int(totals[name]) for name in query.fields])
            self._measured = more._replace(columns=self._measured.columns | more.columns)
        return totals

    def _failure(self, error: SumFailed) -> JobError:
        self.failures |= error.failures
        return JobError(f"the dataset {self._dataset!r} cannot be used: {error}{by_reason(self.failures)}")
