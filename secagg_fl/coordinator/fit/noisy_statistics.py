"""Buys a table's statistics with part of the sites' budgets, once: what was paid for is kept in `out`."""

import asyncio
import json
from pathlib import Path
from typing import Any, NamedTuple

from secagg_fl.coordinator.federation.cohort import form_cohort
from secagg_fl.coordinator.federation.dispatch import TaskSpec
from secagg_fl.coordinator.federation.query_runner import QueryRunner
from secagg_fl.coordinator.federation.secure_sum import SumFailed, require_enough
from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.coordinator.fit.noise import deviation_for, strictest_delta
from secagg_fl.data.names import LABEL, ticked
from secagg_fl.data.options import DataOptions
from secagg_fl.data.preprocessing import Note
from secagg_fl.data.schema import shared_schema
from secagg_fl.errors import JobError, SetupError
from secagg_fl.files import explaining_os_errors, replacing
from secagg_fl.model.privacy import Privacy
from secagg_fl.privacy.budget import statistics_steps
from secagg_fl.protocol import encoding
from secagg_fl.queries.bounded import BoundedQuery, Estimates
from secagg_fl.runs.checksums import verified, with_checksum
from secagg_fl.tasks.noisy import STATISTICS
from secagg_fl.tasks.request import Request, TaskKind
from secagg_fl.text import by_reason, listed

FILE = "statistics.json"
_FORMAT = 1


class Bought(NamedTuple):
    """Noisy statistics, and the sites whose rows are in them."""

    estimates: Estimates
    sites: list[str]


class StatisticsPurchase:
    """One job's purchase. Making it spends nothing."""

    def __init__(self, runner: QueryRunner, options: DataOptions, privacy: Privacy, out: str | None) -> None:
        runner.leave_out_mismatched()
        federation = runner.federation
        self._federation, self._runner, self._options, self._privacy = federation, runner, options, privacy
        self._shared = shared_schema(runner.schemas, options)
        if self._shared.kind != "table":
            raise SetupError(
                "`privacy.statistics_epsilon` is for tables, and the sites have none. Remove it."
            )
        self.query, self._file = BoundedQuery.of(options, self._shared), Path(out, FILE) if out else None
        if self.query.size == 1:
            raise SetupError(
                "`privacy.statistics_epsilon` has nothing to measure. Give public ranges, as in "
                "bounds = { age = [0, 110] }, or lists in `candidates`."
            )
        terms = privacy.model_dump(include={"statistics_epsilon", "unit", "noise_among"})
        self._asked = {"dataset": federation.settings.dataset, **terms, "query": self.query.to_plain()}
        if federation.selection:
            self._asked["selection"] = federation.selection.model_copy(update={"purpose": ""}).to_plain()

    def saved(self) -> Bought | None:
        """A damaged file is an error, since buying again would spend the sites' budgets unasked."""
        if self._file is None or not self._file.exists():
            return None
        try:
            content = verified(json.loads(self._file.read_bytes()))
            if content["format"] != _FORMAT or content["asked"] != self._asked:
                return None
            return Bought(self.query.read(content["total"], content["deviation"]), content["sites"])
        except (OSError, ValueError, LookupError, TypeError, StopIteration) as error:
            raise SetupError(
                f"{self._file} is damaged, or cannot be read ({error}). Restore it, or delete it to pay for "
                "the statistics again."
            ) from None

    async def willing(self) -> tuple[Request, list[RemoteSite]]:
        """Raises JobError if too few could pay."""
        privacy, sites = self._privacy, self._runner.sites
        (steps,) = await asyncio.to_thread(statistics_steps, privacy, strictest_delta(privacy, sites))
        request = Request.for_query(self._asked["dataset"], self.query.to_plain()).model_copy(
            update={
                "config": {"privacy": privacy.model_dump(exclude_defaults=True)},
                "deviation": deviation_for(privacy, steps.noise_multiplier, sites),
            }
        )
        results = await self._federation.run(TaskSpec(TaskKind.PRECHECK, request), sites)
        cohort, left_out = form_cohort(results.answers)
        self._runner.failures |= results.failures | left_out
        try:
            require_enough(cohort, self._federation.needed)
        except SumFailed as error:
            raise self._failure(error, "Nothing was charged.") from None
        return request, cohort

    async def buy(self) -> Bought:
        if bought := self.saved():
            self._federation.progress.warn(f"using the statistics in {self._file}, which cost nothing more")
            return bought
        request, sites = await self.willing()
        exponent = encoding.coarsest_exponent(request.deviation)
        layout = encoding.noisy_layout(STATISTICS, {STATISTICS: self.query.size}, exponent)
        results = await self._federation.run(TaskSpec(TaskKind.NOISY_STATISTICS, request), sites)
        self._runner.failures |= results.failures
        try:
            total, _, failures = await results.sum_once(lambda _: layout)
        except SumFailed as error:
            raise self._failure(error, "The sites that answered were charged.") from None
        self._runner.failures |= failures
        integers, unit = total.tensors(STATISTICS)[STATISTICS]
        if integers[0] >= encoding.NOISY_LIMIT / 2:
            raise JobError("the sites have too many rows for so little noise. Lower `statistics_epsilon`.")
        values, deviation = (integers * unit).tolist(), request.deviation * len(total.survivors) ** 0.5
        self._save({"total": values, "deviation": deviation, "sites": total.survivors})
        return Bought(self.query.read(values, deviation), total.survivors)

    def options_with(self, found: Estimates | None, warn: Note) -> DataOptions:
        """The job's keys with what was found, or for a check with stand-ins that give the largest model."""
        options, label = self._options, self._shared.label or "label"
        scales = {name: [(low + high) / 2, (high - low) / 4] for name, (low, high) in options.bounds.items()}
        categories = dict(options.candidates)
        if found:
            numbers = {label if name == LABEL else name: number for name, number in found.numbers.items()}
            scales = {name: [number.mean, number.std] for name, number in numbers.items()}
            categories = {name: found.likely(name) for name in categories}
            if vague := [name for name, number in numbers.items() if number.error > number.std / 4]:
                warn(
                    f"the noise leaves the scale of {listed(map(ticked, vague))} in doubt. Narrow `bounds`, "
                    "raise `statistics_epsilon`, or give public `scales`"
                )
        changes = {"scales": options.scales | scales, "categories": options.categories | categories}
        return options.model_copy(update=changes | {"bounds": {}, "candidates": {}})

    def _save(self, found: dict[str, Any]) -> None:
        if self._file:
            with explaining_os_errors(f"cannot write {self._file}", "Choose another `out`."):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with replacing(self._file, durable=True) as partial:
                    content = with_checksum({"format": _FORMAT, "asked": self._asked, **found})
                    partial.write_text(json.dumps(content) + "\n", encoding="utf-8")

    def _failure(self, error: SumFailed, charged: str) -> JobError:
        failures = by_reason(self._runner.failures | error.failures)
        return JobError(f"the statistics cannot be bought: {error}{failures}\n{charged}")
