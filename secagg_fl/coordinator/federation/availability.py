"""Which sites are available for a round, and waiting for missing ones only while that can help."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Literal

from secagg_fl.coordinator.federation.cohort import form_cohort
from secagg_fl.coordinator.federation.registry import SiteRegistry
from secagg_fl.coordinator.federation.sites import Exclusion, Failures, RemoteSite, gather
from secagg_fl.coordinator.federation.teams import form_teams
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.tasks.request import TaskKind
from secagg_fl.text import listed

_POLL_SECONDS = 1.0
_GRACE_SECONDS = 2.0  # for a site to link again after the coordinator itself hung up on it
_OUTAGE_SECONDS = 4.0  # longer than any pause between two dials


class Availability:
    """The linked sites that are willing and, with `needs_cohort`, can share a sum."""

    def __init__(
        self,
        registry: SiteRegistry,
        dataset: str,
        min_workers: int | Literal["all"],
        needs_cohort: bool,
        announce: Callable[[str], None],
    ) -> None:
        self._registry, self._min_workers, self._announce = registry, min_workers, announce
        self._update_status, self._needs_cohort = (
            partial(RemoteSite.update_status, dataset=dataset),
            needs_cohort,
        )
        self._dataset = dataset
        self._last: list[RemoteSite] = []
        self._clock = asyncio.get_running_loop().time

    def needed(self) -> int:
        if self._min_workers == "all":
            return max(len(self._registry.expected()), MIN_SITES)
        return self._min_workers

    async def wait_for_start(self, seconds: float, *, quietly: bool = False) -> None:
        """Waits for every site that has not refused."""
        awaited, deadline = self._registry.awaited, self._clock() + seconds
        await self._wait_until(lambda: not awaited(), min(deadline, self._clock() + _POLL_SECONDS))
        if awaited() and self._clock() < deadline:
            if not quietly:
                self._announce(
                    f"waiting up to {seconds:g} s (`join_timeout`) for {self._describe(awaited())}"
                )
            await self._wait_until(lambda: not awaited(), deadline)

    async def sites(
        self, patience: float, *, only_lost: bool = False, failing: Collection[str] = ()
    ) -> tuple[list[RemoteSite], Failures]:
        """Returns the available sites, and why the others are out.

        With `only_lost`, it does not wait for sites that have never linked. Sites that are `failing`
        still count, but it waits for others that could stand in for them.
        """
        await self._wait_for([site for site in self._last if site.hung_up_because], _GRACE_SECONDS)
        lost = [site for site in self._last if site.link.lost.done()]
        was_outage = len(self._last) - len(lost) < self.needed()
        cohort, missing = await self._wait_for_enough(patience, only_lost, failing)
        if was_outage and len(cohort) >= self.needed() and any(site.name in missing for site in lost):
            # Sites that were lost together come back together. The first few should not go on alone.
            await self._wait_for(lost, min(patience, _OUTAGE_SECONDS))
            cohort, missing = await self._wait_for_enough(patience, only_lost, failing)
        self._last = cohort
        return cohort, missing

    def could_reach_enough(self) -> bool:
        return len(self.everyone()) >= self.needed()

    def everyone(self) -> list[str]:
        """The sites that have not refused, whether they are linked or not."""
        return [*(site.name for site in self._willing()), *self._registry.awaited()]

    async def wait_for_any(self, names: Sequence[str], seconds: float) -> bool:
        def has_come() -> bool:
            return not set(names) <= set(self._registry.awaited())

        if not has_come():
            self._announce(f"waiting up to {seconds:g} s (`rejoin_timeout`) for {self._describe(names)}")
            await self._wait_until(has_come, self._clock() + seconds)
        return has_come()

    def expire_statuses(self) -> None:
        for site in self._registry.linked():
            site.has_fresh_status = False

    async def _wait_for_enough(
        self, patience: float, only_lost: bool, failing: Collection[str]
    ) -> tuple[list[RemoteSite], Failures]:
        registry, deadline, announced = self._registry, self._clock() + patience, None
        while True:
            registry.changed.clear()
            cohort, missing = await self._poll()
            awaited = [name for name in registry.awaited() if not only_lost or registry.has_linked(name)]
            sound = [site for site in cohort if site.name not in failing]
            hopeful = [site for site in self._willing() if site.name not in failing]
            may_change = awaited or registry.changed.is_set()
            can_improve = may_change and len(hopeful) + len(awaited) >= self.needed()
            if len(sound) >= self.needed() or not can_improve or self._clock() >= deadline:
                return cohort, missing
            if awaited and awaited != announced:
                announced, left = awaited, f"{deadline - self._clock():.0f} s (`rejoin_timeout`)"
                self._announce(
                    f"too few sites for a round; waiting up to {left} for {self._describe(awaited)}"
                )
            await self._wait_until(registry.changed.is_set, min(deadline, self._clock() + _POLL_SECONDS))

    async def _poll(self) -> tuple[list[RemoteSite], Failures]:
        registry = self._registry
        registry.drop_untrusted()
        missing = {
            site.name: site.excluded_from[TaskKind.TRAIN]
            for site in registry.linked()
            if TaskKind.TRAIN in site.excluded_from
        }
        sites = self._willing()
        missing |= (await gather([site for site in sites if not site.has_fresh_status], self._update_status))[
            1
        ]
        sites = [site for site in sites if site.name not in missing and not site.link.lost.done()]
        absent = sorted(set(registry.expected()) - {site.name for site in sites})
        teamless = await form_teams(sites, self._dataset, absent)
        cohort, left_out = (
            form_cohort(sites) if self._needs_cohort else (sorted(sites, key=attrgetter("name")), {})
        )
        missing |= left_out | teamless
        if len(cohort) < len(sites):  # someone may copy the missing certificate at any time
            self.expire_statuses()
        present = {site.name for site in cohort}
        for name in registry.expected():
            if name not in present and name not in missing:
                missing[name] = Exclusion(registry.why_missing(name))
        return cohort, missing

    def _willing(self) -> list[RemoteSite]:
        return [site for site in self._registry.linked() if TaskKind.TRAIN not in site.excluded_from]

    def _describe(self, names: Sequence[str]) -> str:
        return listed(f"{name} ({self._registry.why_missing(name)})" for name in names)

    async def _wait_for(self, sites: Sequence[RemoteSite], seconds: float) -> None:
        if names := {site.name for site in sites}:
            await self._wait_until(
                lambda: names.isdisjoint(self._registry.awaited()), self._clock() + seconds
            )

    async def _wait_until(self, condition: Callable[[], bool], deadline: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while not condition():
                    self._registry.changed.clear()
                    await self._registry.changed.wait()
