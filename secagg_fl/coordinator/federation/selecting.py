"""Puts a job's selection to the sites before anything is summed, and waits for their operators to approve."""

import asyncio

from secagg_fl.coordinator.federation.dispatch import TaskSpec
from secagg_fl.coordinator.federation.query_runner import QueryRunner, schemas_of
from secagg_fl.coordinator.federation.sites import Exclusion, Failures
from secagg_fl.coordinator.progress import ProgressDisplay
from secagg_fl.errors import SetupError
from secagg_fl.protocol.refusal import Code
from secagg_fl.tasks.request import Request, TaskKind
from secagg_fl.text import by_reason

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 20.0  # seconds; each asking is a line in the site's audit log
_TOO_OLD = "its secagg-fl is too old for a job that selects rows or columns; upgrade it"


class ApprovalPauses:
    """The pauses between two askings for an approval. The first says who is waited for."""

    def __init__(self, progress: ProgressDisplay) -> None:
        self._progress, self._pause = progress, _FIRST_PAUSE

    async def sleep(self, waiting: Failures, seconds_left: float) -> None:
        if self._pause == _FIRST_PAUSE:
            self._progress.warn(f"waiting up to {seconds_left:.0f} s for approval{by_reason(waiting)}")
        await asyncio.sleep(min(self._pause, seconds_left))
        self._pause = min(1.5 * self._pause, _LONGEST_PAUSE)


async def propose_selection(runner: QueryRunner) -> None:
    """Leaves out the sites that decline it. Raises if too few remain, or half lack one of its columns."""
    federation, selection = runner.federation, runner.federation.selection
    if selection is None:
        return
    declined: Failures = {
        s.name: Exclusion(_TOO_OLD) for s in runner.sites if not s.supports(TaskKind.SELECT)
    }
    misfits = {}
    for name, schema in schemas_of(runner.sites).items():
        try:
            selection.check(schema)
        except SetupError as error:
            misfits[name] = Exclusion(str(error))
    if misfits and 2 * len(misfits) >= len(runner.sites):
        raise SetupError(f"the job's selection does not fit the sites' tables:{by_reason(misfits)}")
    runner.leave_out(declined := declined | misfits)
    refusals = await _wait_for_approvals(runner)
    if refusals and sum(why.code is Code.COLUMN_TYPE for why in refusals.values()) == len(runner.sites):
        raise SetupError(f"the job's selection does not fit the sites' tables:{by_reason(refusals)}")
    runner.leave_out(refusals)
    runner.require_enough()
    if declined := declined | refusals:
        federation.progress.caveat(f"the job's selection leaves these sites out{by_reason(declined)}")


async def _wait_for_approvals(runner: QueryRunner) -> Failures:
    """For `rejoin_timeout` while too few have approved, and then for `join_timeout` for the others."""
    federation, clock = runner.federation, asyncio.get_running_loop().time
    settings, asked, refusals = federation.settings, runner.sites, Failures()
    task = TaskSpec(TaskKind.SELECT, Request(dataset=settings.dataset, round=1, seed=0, config={}, turns={}))
    deadline, pauses = clock() + settings.rejoin_timeout, ApprovalPauses(federation.progress)
    while True:
        failures = (await federation.run(task, asked)).failures
        waiting = {name: why for name, why in failures.items() if why.code is Code.STUDY_NOT_APPROVED}
        refusals |= {name: why for name, why in failures.items() if name not in waiting}
        could_join = len(runner.sites) - len(refusals)
        if could_join - len(waiting) >= federation.needed:
            deadline = min(deadline, clock() + settings.join_timeout)
        if not waiting or could_join < federation.needed or clock() >= deadline:
            return refusals | waiting
        await pauses.sleep(waiting, deadline - clock())
        asked = [site for site in asked if site.name in waiting]
