"""The sites of one run, and the keys that say how long to wait for how many of them."""

import asyncio
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from secagg_fl.coordinator.federation.availability import Availability
from secagg_fl.coordinator.federation.dispatch import Dispatcher, TaskResults, TaskSpec
from secagg_fl.coordinator.federation.registry import SiteRegistry
from secagg_fl.coordinator.federation.sites import RemoteSite, Waiting
from secagg_fl.coordinator.progress import ProgressDisplay
from secagg_fl.data.selection import SelectionKeys
from secagg_fl.errors import JobError
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.settings import MinWorkers, Name, Seconds
from secagg_fl.tasks.request import Request, TaskKind
from secagg_fl.text import listed
from secagg_fl.transport.link import CloseReason

_REDIAL_SECONDS = 10.0
_MOST_WAITS_TOLD = 100


class FederationSettings(SelectionKeys):
    """The keys of a job that any work with the sites needs, whether it trains or not."""

    dataset: Name
    min_workers: MinWorkers = MIN_SITES
    protocol: Annotated[int, Field(ge=1, le=2)] | None = None
    timeout: Seconds = 86_400.0
    queue_timeout: Seconds = 86_400.0
    join_timeout: Seconds = 60.0
    rejoin_timeout: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 3_600.0

    @property
    def needs_cohort(self) -> bool:
        """Whether the sites must be able to share a sum."""
        return True

    @property
    def fold(self) -> tuple[int, int] | None:
        """In a cross-validation, which of how many folds the sites hold out."""
        return None


class Federation:
    """Who is linked to a run, who of them is available, and the means to send them tasks."""

    def __init__(
        self, registry: SiteRegistry, settings: FederationSettings, progress: ProgressDisplay
    ) -> None:
        self.registry, self.settings, self.progress = registry, settings, progress
        self.availability = Availability(
            registry, settings.dataset, settings.min_workers, settings.needs_cohort, progress.note
        )
        self.selection = settings.selection
        waiting = Waiting(settings.timeout, settings.queue_timeout, lambda _site, _points: None, self._queued)
        self.dispatcher = Dispatcher(registry, waiting, progress.warn, self.selection, settings.fold)
        self._known_as_old: set[str] = set()
        self._waited_for: set[str] = set()

    @property
    def needed(self) -> int:
        """The fewest sites for a sum."""
        return self.availability.needed()

    def warn_of_protocol(self, sites: Sequence[RemoteSite]) -> None:
        """Where the job did not choose version 1 but gets it."""
        old = sorted({site.name for site in sites if 2 not in site.protocols} - self._known_as_old)
        if old and not self.settings.protocol:
            self._known_as_old.update(old)
            self.progress.warn(
                f"sums with {listed(old)} use protocol 1, which is slower and has no post-quantum keys. "
                "Upgrade secagg-fl there, or set `protocol = 1`"
            )

    async def run(self, task: TaskSpec, sites: Sequence[RemoteSite]) -> TaskResults:
        return await self.dispatcher.run(task, sites, self.needed)

    async def wait_for_start(self, seconds: float) -> None:
        """Sites that another process of this coordinator has are sure to come, so they get longer."""
        registry, clock = self.registry, asyncio.get_running_loop().time
        deadline = clock() + self.settings.queue_timeout
        await self.availability.wait_for_start(seconds)
        while clock() < deadline and (busy := sorted(registry.linked_elsewhere() & {*registry.awaited()})):
            self._queued(listed(busy), "another job of this coordinator")
            await self.availability.wait_for_start(
                min(max(seconds, _REDIAL_SECONDS), deadline - clock()), quietly=True
            )

    async def reserve_trainer(self, trainer: str) -> None:
        """Site by site, in one order, so that two jobs never each hold a trainer that the other waits for."""
        request = Request(
            dataset=self.settings.dataset, round=1, seed=0, config={"trainer": trainer}, turns={}
        )
        clock = asyncio.get_running_loop().time
        for site in sorted(self.registry.linked(), key=lambda site: site.name):
            if site.supports(TaskKind.SELECT):
                deadline = clock() + self.settings.queue_timeout
                await self.dispatcher.run(TaskSpec(TaskKind.SELECT, request), [site], 1)
                if site.hung_up_because and clock() >= deadline:  # any other fault is the round's to meet
                    raise JobError(f"the job did not get its turn at {site.name}: {site.hung_up_because}")

    def _queued(self, site: str, behind: str) -> None:
        """Jobs that take turns wait at every site in every round, so only the first wait for each is told."""
        if behind not in self._waited_for and len(self._waited_for) < _MOST_WAITS_TOLD:
            self._waited_for.add(behind)
            self.progress.aside(f"queued at {site}: waiting for {behind}")

    def close(self) -> None:
        self.dispatcher.close()
        self.registry.close(CloseReason.JOB_ENDED)
