"""What `secagg-fl status` shows of a coordinator's run. It is all public, or told by fixed codes."""

from collections.abc import Sequence
from statistics import median
from time import monotonic

from secagg_fl.coordinator.federation.federation import Federation
from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.protocol.refusal import Code
from secagg_fl.status import BudgetStatus, JobStatus, ProcessStatus
from secagg_fl.tasks.request import TaskKind
from secagg_fl.text import listed

_SLOW_FACTOR, _SLOW_SECONDS = 2.0, 5.0


def add_run(status: ProcessStatus, federation: Federation) -> None:
    registry, progress, sites = federation.registry, federation.progress, federation.registry.linked()
    status.linked, status.awaited = sorted(site.name for site in sites), registry.awaited_to_dial_in()
    missing = {name: registry.why_missing(name) for name in {*registry.expected()} - {*status.linked}}
    waiting: dict[str, list[str]] = {}
    for site in sites:
        refusal = site.refusal or site.excluded_from.get(TaskKind.TRAIN)
        if refusal and refusal.code in (Code.NOT_APPROVED, Code.STUDY_NOT_APPROVED):
            waiting.setdefault(refusal.about, []).append(site.name)
        elif TaskKind.TRAIN in site.excluded_from:
            missing[site.name] = str(refusal)
        if site.info and site.info.budget:
            status.budgets[site.name] = BudgetStatus(epsilon=site.info.budget[0])
    status.approvals = {asked: f"at {listed(sorted(names))}" for asked, names in waiting.items()}
    missing |= {
        name: why for name, why in progress.dropped.items() if name not in missing and name in status.linked
    }
    if len(sites) < federation.needed:
        status.problems.append(f"{len(sites)} sites are linked, and the job needs {federation.needed}")
    status.jobs.append(
        JobStatus(
            run=registry.run.hex(),
            coordinator=status.name,
            dataset=federation.settings.dataset,
            round=min(progress.rounds_done + 1, progress.rounds) or None,
            rounds=progress.rounds or None,
            phase=progress.current_phase,
            ends_at=progress.pace.end_of(progress.rounds),
            missing=dict(sorted(missing.items())),
            queued={site.name: site.queued_behind for site in sites if site.queued_behind},
            slow=_slow(sites),
        )
    )


def _slow(sites: Sequence[RemoteSite]) -> list[str]:
    """Those that are still at a task long after most have ended it."""
    took = [site.task_seconds for site in sites if site.working_since is None and site.task_seconds]
    working = {site.name: site.working_since for site in sites if site.working_since is not None}
    if len(took) < max(len(working), 1):
        return []
    limit = max(_SLOW_FACTOR * median(took), median(took) + _SLOW_SECONDS)
    return sorted(name for name, since in working.items() if monotonic() - since > limit)
