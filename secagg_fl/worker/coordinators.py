"""One site for each of a worker's coordinators, with only the datasets, members and policy that are its."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from secagg_fl.runs.site_folder import SiteStore
from secagg_fl.transport.identity import Member
from secagg_fl.transport.roster import joined_members
from secagg_fl.transport.trust import Trust
from secagg_fl.worker.settings import CoordinatorTerms, WorkerSettings
from secagg_fl.worker.site import Site


def site_for(coordinator: str, whole: Site, settings: WorkerSettings, folder: Path) -> Site:
    terms = settings.served[coordinator]
    resources, policy = whole.resources.only(terms.datasets), terms.policy
    if any(budget.shared_noise for budget in resources.budgets.values()):
        policy = policy.model_copy(update={"min_protocol": 2})
    trust = partial(members_for, coordinator, whole.name, whole.trust, settings.served, folder)
    site = replace(whole, coordinator=coordinator, trust=trust, resources=resources, policy=policy)
    if coordinator == settings.coordinator:
        return site
    # A coordinator chooses its runs' ids, so it could name another's run and be shown that model.
    store = SiteStore(whole.store.folder / coordinator)
    return replace(
        site, store=store, work_folder=whole.work_folder / coordinator, approval_scope=(coordinator,)
    )


def members_for(
    coordinator: str, own_name: str, trust: Trust, served: Mapping[str, CoordinatorTerms], folder: Path
) -> Mapping[str, Member]:
    """One consortium's members must not count towards `min_workers` in another, nor be named to it."""
    trusted, rosters, named = trust(), joined_members(folder), served[coordinator].sites
    if named is None:
        theirs = {
            name
            for other in {*served, *rosters} - {coordinator}
            for name in (other, *rosters.get(other, ()), *((other in served and served[other].sites) or ()))
        }
        if not theirs:
            return trusted
        named = [name for name in trusted if name not in theirs or name in rosters.get(coordinator, ())]
    kept = {coordinator, own_name, *named}
    return {name: member for name, member in trusted.items() if name in kept}
