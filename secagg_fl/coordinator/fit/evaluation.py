"""The scores of a round's new model. A round stands without them, so a failure here is only a warning."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from secagg_fl.coordinator.federation.cohort import form_cohort, protocol_for
from secagg_fl.coordinator.federation.dispatch import TaskResults, TaskSpec
from secagg_fl.coordinator.federation.federation import Federation
from secagg_fl.coordinator.federation.secure_sum import SumFailed, SumResult, require_enough
from secagg_fl.coordinator.federation.sites import Failures, RemoteSite
from secagg_fl.coordinator.fit.holdout import read_holdout, score_holdout
from secagg_fl.coordinator.fit.run import Run
from secagg_fl.data.array_faults import magnitude
from secagg_fl.data.datasets import Dataset
from secagg_fl.data.flow import Flow
from secagg_fl.model import torch_thread
from secagg_fl.model.batch import ModelDataMismatch
from secagg_fl.protocol.parameters import Layout
from secagg_fl.protocol.refusal import MISFITS, Code
from secagg_fl.protocol.thresholds import METRICS
from secagg_fl.protocol.total import Total
from secagg_fl.runs.state import Record
from secagg_fl.tasks import evaluate
from secagg_fl.tasks.metrics import common_fields, not_offered_by_all
from secagg_fl.tasks.request import Request, TaskKind
from secagg_fl.text import by_reason
from secagg_fl.transport.blobs import Blob

MIN_GROUP_SIZE = 20
_NOTHING_TO_SCORE = {
    Code.NO_TEST_SPLIT: "no site has a test split",
    Code.WITHHELD: "sites with a privacy budget give none; `holdout` scores on data that you hold",
}
_FAULTS = (*MISFITS, Code.BAD_METRIC, Code.NOT_FINITE, Code.FAILED, Code.NO_SCORER)


class SiteScores(NamedTuple):
    """One model's scores at the sites."""

    summed: evaluate.Scores | None
    disclosed: dict[str, dict[str, float]]  # by the sites that share their metrics


class Evaluator:
    """Scores a run's model at the sites, by secure sum, and on a holdout that the coordinator has itself."""

    def __init__(self, run: Run, federation: Federation) -> None:
        self.details: Record | None = None  # the latest confusion matrix and curves, with their round
        self._run, self._federation, self._warn = run, federation, federation.progress.warn
        self._caveat = federation.progress.caveat
        self._holdout: Dataset | None = None
        self.holdout_flow: Flow = {}  # of a table or of images
        self.holdout_magnitude: set[str] = set()  # of arrays
        self._last_layout: Layout | None = None

    @classmethod
    async def of(cls, run: Run, federation: Federation) -> "Evaluator":
        """With the job's holdout read and tried."""
        evaluator = cls(run, federation)
        if run.settings.holdout is not None:
            found: list[str] = []
            evaluator._holdout = await torch_thread.run(
                read_holdout, run, evaluator.holdout_flow, found.append
            )
            federation.progress.caveat(*(f"in `holdout`, {warning}" for warning in found))
            if not evaluator.holdout_flow:
                evaluator.holdout_magnitude = await torch_thread.run(magnitude, evaluator._holdout)
        return evaluator

    async def evaluate(
        self, number: int, config: dict[str, Any], sites: Sequence[RemoteSite], on_sent: Callable[[], None]
    ) -> Record:
        """`on_sent` is called once the task to score is on its way, so that another can follow it."""
        run, settings = self._run, self._run.settings
        if number % (settings.score_every or 1) and number < settings.rounds:
            return {}
        results: dict[str, evaluate.Scores | None] = {}
        disclosed: dict[str, dict[str, float]] = {}

        async def at_sites(split: str) -> SiteScores:
            return await self.at_sites(
                run.request(number, config, split=split), run.model.blobs(), sites, on_sent
            )

        if settings.score_every:
            results["test"], disclosed = await at_sites("test")
        if settings.score_train:
            results["on_train"], _ = await at_sites("train")
        if self._holdout is not None:
            try:
                results["holdout"] = held = await torch_thread.run(score_holdout, run, self._holdout, number)
                self._caveat(*held.caveats)
            except ModelDataMismatch as error:
                self._caveat(f"no holdout scores: {error}")
        scored = {key: scores for key, scores in results.items() if scores}
        if best_source := scored.get("test") or scored.get("holdout"):
            self.details = {"round": number, "details": best_source.details}
        return {key: s.metrics for key, s in scored.items()} | ({"sites": disclosed} if disclosed else {})

    async def at_sites(
        self,
        request: Request,
        blobs: Sequence[Blob],
        sites: Sequence[RemoteSite],
        on_sent: Callable[[], None] = lambda: None,
    ) -> SiteScores:
        needed = self._federation.needed
        task = TaskSpec(TaskKind.SCORE, request, blobs, evaluate.REQUIRED_FIELDS, [METRICS])
        failures = {site.name: why for site in sites if (why := site.excluded_from.get(task.subject))}
        able = [
            site
            for site in sites
            if not (site.name in failures or TaskKind.TRAIN in site.excluded_from or site.link.lost.done())
        ]
        cohort, left_out = form_cohort(able, quantities=task.quantities)
        groups = self._groups(cohort, needed) if len(cohort) >= needed else []
        if groups and self._last_layout:
            task = task._replace(expected_sum=("main", self._last_layout))
        # With no sum, those that share their metrics can still disclose them.
        asked = groups or [[site for site in able if METRICS in site.discloses]]
        scored = await self._federation.dispatcher.run_in_groups(task, asked, needed, on_sent)
        failures |= left_out | {name: why for done in scored for name, why in done.failures.items()}
        disclosed = {
            site.name: {name: value for name, value in ready.metrics if math.isfinite(value)}
            for done in scored
            for site, ready in done.answers.items()
            if ready.metrics and METRICS in site.discloses
        }
        try:
            require_enough(cohort, needed)
            total, lost = await _added_up(scored)
        except SumFailed as error:
            self._explain(request.split, error, failures | error.failures, len(sites))
            return SiteScores(None, disclosed)
        self._last_layout = total.layout
        left_out = {name: why for name, why in (failures | lost).items() if name not in total.survivors}
        if failed := {name: why for name, why in left_out.items() if why.code not in _NOTHING_TO_SCORE}:
            self._tell(f"some sites are not in the {request.split} scores", failed)
        offered = {field for done in scored for ready in done.answers.values() for field in ready.fields}
        scores = evaluate.read(total)
        self._caveat(*scores.caveats, *not_offered_by_all(offered, total.words))
        return SiteScores(scores, disclosed)

    def _tell(self, what: str, failures: Failures) -> None:
        """A lost link passes, but a fault in a site's data or code is one in the result."""
        is_lasting = any(why.code in _FAULTS for why in failures.values())
        (self._caveat if is_lasting else self._warn)(f"{what}{by_reason(failures)}")

    def _groups(self, cohort: list[RemoteSite], needed: int) -> list[list[RemoteSite]]:
        """A sum of version 1 costs the square of its sites. Where few train, that would dwarf the round."""
        sampled = self._run.settings.workers_per_round
        if sampled is None or protocol_for(cohort) == 2 or any(site.discloses for site in cohort):
            return [cohort]
        size = max(MIN_GROUP_SIZE, sampled, 2 * needed, *(2 * site.min_workers for site in cohort))
        count = max(1, len(cohort) // size)
        return [cohort[first::count] for first in range(count)]

    def _explain(self, split: str, error: SumFailed, failures: Failures, sites: int) -> None:
        codes = {why.code for why in failures.values()}
        if len(failures) < sites or not codes <= _NOTHING_TO_SCORE.keys():
            self._tell(f"no {split} scores: {error}", failures)
        elif self._holdout is None:
            code = Code.WITHHELD if Code.WITHHELD in codes else Code.NO_TEST_SPLIT
            self._warn(f"no {split} scores: {_NOTHING_TO_SCORE[code]}")


async def _added_up(groups: Sequence[TaskResults]) -> tuple[Total, Failures]:
    """The total of the groups whose sums succeed. Raises SumFailed if none does."""
    outcomes = await asyncio.gather(*(done.sum_fields() for done in groups), return_exceptions=True)
    failures: Failures = {}
    for outcome in outcomes:
        if not isinstance(outcome, SumResult | SumFailed):
            raise outcome
        failures |= outcome.failures
    if not (totals := [outcome.total for outcome in outcomes if isinstance(outcome, SumResult)]):
        raise SumFailed(str(outcomes[0]), failures)
    fields = common_fields(total.layout.fields for total in totals)
    words = {field: sum(total.words[field] for total in totals) for field in fields}
    survivors = [name for total in totals for name in total.survivors]
    return replace(totals[0], survivors=survivors, words=words), failures
