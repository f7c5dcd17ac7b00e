"""A study's fixed set of sites. A sum without one of them could be subtracted from a sum with it."""

import asyncio
from collections.abc import Sequence
from typing import Any

from secagg_fl.coordinator.federation.dispatch import TaskSpec
from secagg_fl.coordinator.federation.federation import Federation
from secagg_fl.coordinator.federation.registry import TrustUnreadable
from secagg_fl.coordinator.federation.secure_sum import SumFailed
from secagg_fl.coordinator.federation.selecting import ApprovalPauses
from secagg_fl.coordinator.federation.sites import Exclusion, Failures, RemoteSite
from secagg_fl.errors import JobError
from secagg_fl.protocol.refusal import Code
from secagg_fl.protocol.thresholds import QUERY_PREFIX
from secagg_fl.studies.base import AnalysisFailed, StudyStep
from secagg_fl.studies.study import Study, StudyTask
from secagg_fl.tasks.query import read
from secagg_fl.tasks.request import Request, TaskKind
from secagg_fl.text import by_reason

_PAUSE = 0.25  # seconds between two looks for a site that has left
_ATTEMPTS = 3  # of one step
_ELSE = "A study needs all of its sites. To run it with others, name them in `sites`"


class FixedSites:
    """Asks all of its sites or none, and waits `rejoin_timeout` for one that has left."""

    def __init__(self, federation: Federation) -> None:
        self._federation, self._clock = federation, asyncio.get_running_loop().time
        self._sites: list[RemoteSite] = []

    async def find(self, named: Sequence[str]) -> list[RemoteSite]:
        """The sites that are `named`, or else all."""
        federation = self._federation
        if named:
            await self._wait_for(named, federation.settings.join_timeout)
        else:
            await federation.wait_for_start(federation.settings.join_timeout)
            self._sites, missing = await self._available()
            if missing:
                raise JobError(f"some sites cannot take part. {_ELSE}{by_reason(missing)}")
        if declining := {site.name: why for site in self._sites if (why := _declines(site))}:
            raise JobError(f"some sites decline the study. {_ELSE}{by_reason(declining)}")
        return self._sites

    async def propose(self, study: Study) -> None:
        """Returns once every site's operator has approved it."""
        federation, spec = self._federation, self._spec(StudyTask(study=study))
        deadline = self._clock() + federation.settings.rejoin_timeout
        pauses = ApprovalPauses(federation.progress)
        while failures := (await federation.run(spec, self._sites)).failures:
            if any(why.code not in (None, Code.STUDY_NOT_APPROVED) for why in failures.values()):
                raise JobError(f"some sites decline the study. {_ELSE}{by_reason(failures)}")
            if (left := deadline - self._clock()) <= 0:
                raise JobError(f"the study is not approved yet. Run it again once it is{by_reason(failures)}")
            await pauses.sleep(failures, left)
            await self._wait_for(study.sites, deadline - self._clock())

    async def ask(self, study: Study, step: StudyStep[Any]) -> list[int]:
        spec = self._spec(StudyTask.of(study, step), [QUERY_PREFIX + field for field in step.fields])
        self._federation.progress.phase(f"analysis {step.analysis.name}")
        for _ in range(_ATTEMPTS):
            await self._wait_for(study.sites, self._federation.settings.rejoin_timeout)
            results = await self._federation.dispatcher.run(spec, self._sites, len(study.sites))
            try:
                totals = read((await results.sum_fields()).total)
                return [int(totals[field]) for field in step.fields]
            except SumFailed as error:
                failures = results.failures | error.failures
                if {why.code for why in failures.values()} == {Code.FEW_COMPLETE_ROWS}:
                    fix = "Drop a column that is mostly missing there, or name the other sites in `sites`"
                    raise AnalysisFailed(f"some sites decline it. {fix}{by_reason(failures)}") from None
                if not failures or any(why.code for why in failures.values()):
                    raise JobError(f"the study cannot go on{by_reason(failures) or f': {error}'}") from None
        raise JobError(f"the study cannot go on, since sites keep leaving{by_reason(failures)}")

    def _spec(self, task: StudyTask, fields: Sequence[str] = ()) -> TaskSpec:
        request = Request.for_query(self._federation.settings.dataset, task.to_plain())
        return TaskSpec(TaskKind.STUDY, request, required=fields)

    async def _available(self) -> tuple[list[RemoteSite], Failures]:
        try:
            return await self._federation.availability.sites(0)
        except TrustUnreadable as error:
            raise JobError(str(error)) from None

    async def _wait_for(self, names: Sequence[str], seconds: float) -> None:
        began, is_announced = self._clock(), False
        while len(self._sites) < len(set(names)) or any(site.link.lost.done() for site in self._sites):
            available, reasons = await self._available()
            self._sites = [site for site in available if site.name in names]
            absent = set(names) - {site.name for site in self._sites}
            missing = {
                name: reasons.get(name, Exclusion("no site of that name is linked")) for name in absent
            }
            if missing and self._clock() >= began + seconds:
                raise JobError(f"a study never goes on without one of its sites{by_reason(missing)}")
            if missing and self._clock() > began + 1 and not is_announced:
                self._federation.progress.warn(f"waiting up to {seconds:.0f} s for{by_reason(missing)}")
                is_announced = True
            await asyncio.sleep(_PAUSE if missing else 0)


def _declines(site: RemoteSite) -> str | None:
    if site.info is None or not site.supports(TaskKind.STUDY):
        return "its secagg-fl is too old for a study; upgrade it"
    if site.info.dataset is None:
        return Code.NO_DATASET.value
    if site.info.budget:
        return Code.WITHHELD.value
    return None if site.info.statistics else Code.NO_STATISTICS.value
