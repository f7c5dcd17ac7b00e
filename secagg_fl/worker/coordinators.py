"""One site for each of a worker's coordinators, with only the datasets, members and policy that are its."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from secagg_fl.runs.site_folder import SiteStore
from secagg_fl.transport.identity import Member
from secagg_fl.worker.settings import WorkerSettings
from secagg_fl.worker.site import Site


def site_for(coordinator: str, whole: Site, settings: WorkerSettings, folder: Path) -> Site:
    terms = settings.served[coordinator]
    resources, policy = whole.resources.only(terms.datasets), terms.policy
    if any(budget.shared_noise for budget in resources.budgets.values()):
        policy = policy.model_copy(update={"min_protocol": 2})
    site = replace(whole, coordinator=coordinator, resources=resources, policy=policy)
    if settings.coordinators:
        site = replace(site, trust=partial(_members_for, coordinator, whole, settings, folder))
    if coordinator == settings.coordinator:
        return site
    # A coordinator chooses its runs' ids, so it could name another's run and be shown that model.
    store = SiteStore(whole.store.folder / coordinator)
    return replace(
        site, store=store, work_folder=whole.work_folder / coordinator, approval_scope=(coordinator,)
    )


def _members_for(
    coordinator: str, whole: Site, settings: WorkerSettings, folder: Path
) -> Mapping[str, Member]:
    """One consortium's members must not count towards `min_workers` in another, nor be named to it."""
    trusted, named = whole.trust(), settings.served[coordinator].sites
    if named is None:
        rosters: dict[str, frozenset[str]] = {}
        of_others = {
            name
            for other, terms in settings.served.items()
            if other != coordinator
            for name in (other, *rosters.get(other, ()), *(terms.sites or ()))
        }
        named = [name for name in trusted if name not in of_others or name in rosters.get(coordinator, ())]
    kept = {coordinator, whole.name, *named}
    return {name: member for name, member in trusted.items() if name in kept}
