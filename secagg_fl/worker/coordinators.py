"""One site for each of a worker's coordinators, with only the datasets, members and policy that are its."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from secagg_fl.errors import SetupError
from secagg_fl.runs.site_folder import SiteStore
from secagg_fl.text import listed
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
    site = replace(site, strangers=lambda: whole.trust().keys() - trust().keys())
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
    others = {*served, *rosters} - {coordinator}
    if named is None and not others:
        return trusted
    if named is None and coordinator not in rosters:
        raise SetupError(
            f"trust/ also holds the members of {listed(sorted(others))}, so it does not say which are "
            f"the sites of {coordinator}. Join its roster, or list them as `sites` in its table under "
            "[coordinators] and restart the worker. If this site has left the other, delete its file in "
            f"{folder / 'rosters'}."
        )
    kept = {coordinator, own_name, *(rosters[coordinator] if named is None else named)}
    return {name: member for name, member in trusted.items() if name in kept}
