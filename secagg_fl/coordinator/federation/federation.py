"""The sites of one run, and the keys that say how long to wait for how many of them."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from secagg_fl.coordinator.federation.availability import Availability
from secagg_fl.coordinator.federation.dispatch import Dispatcher, TaskResults, TaskSpec
from secagg_fl.coordinator.federation.registry import SiteRegistry
from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.coordinator.progress import ProgressDisplay
from secagg_fl.data.selection import SelectionKeys
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.settings import MinWorkers, Name, Seconds
from secagg_fl.text import listed
from secagg_fl.transport.link import CloseReason


class FederationSettings(SelectionKeys):
    """The keys of a job that any work with the sites needs, whether it trains or not."""

    dataset: Name
    min_workers: MinWorkers = MIN_SITES
    protocol: Annotated[int, Field(ge=1, le=2)] | None = None
    timeout: Seconds = 86_400.0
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
        self.dispatcher = Dispatcher(registry, settings.timeout, progress.warn, self.selection, settings.fold)
        self._known_as_old: set[str] = set()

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

    def close(self) -> None:
        self.dispatcher.close()
        self.registry.close(CloseReason.JOB_ENDED)
