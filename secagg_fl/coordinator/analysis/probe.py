"""Links to the sites only to look. It takes no job's place, and waits for no site that has failed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path

from secagg_fl.coordinator.federation.federation import Federation, FederationSettings
from secagg_fl.coordinator.federation.registry import SiteRegistry
from secagg_fl.coordinator.progress import ProgressDisplay
from secagg_fl.coordinator.server import NetworkServer
from secagg_fl.coordinator.settings import CoordinatorSettings
from secagg_fl.errors import SetupError
from secagg_fl.runs.state import RunState
from secagg_fl.transport.dial import ConnectFailure
from secagg_fl.transport.link import STEP_SECONDS, Link
from secagg_fl.transport.listen import is_port_in_use

_LISTED_SECONDS = 12.0  # a dial gives up after 10
_DIAL_IN_SECONDS = 7.0  # a site's dials are at most 5 apart


class Probe(NetworkServer):
    """A server whose sessions are read-only, so it takes no job's place even at a site of release 0.2."""

    def __init__(self, folder: Path, links: CoordinatorSettings) -> None:
        super().__init__(folder, links)
        self._failed: set[str] = set()  # addresses
        self._answered: set[str] = set()  # names
        self.port_problem: str | None = None  # set if another program holds `listen`

    async def serve(self, link: Link) -> bool:
        self._answered.add(link.peer.name)
        return await super().serve(link)

    def dial_failed(self, place: int, failure: ConnectFailure) -> None:
        self._failed.add(self._addresses[place])
        super().dial_failed(place, failure)

    @asynccontextmanager
    async def look(self, settings: FederationSettings) -> AsyncIterator[Federation]:
        self.check_sites(settings)
        brief = settings.model_copy(
            update={"rejoin_timeout": 0, "timeout": min(settings.timeout, STEP_SECONDS)}
        )
        async with aclosing(self):
            await self._open_even_if_taken()
            with self.federation(RunState({}).run, brief, ProgressDisplay(), read_only=True) as federation:
                await self._wait(federation.registry, settings.join_timeout)
                federation.progress.phase("query")
                yield federation

    async def _open_even_if_taken(self) -> None:
        try:
            return await self.open()
        except SetupError as error:
            if not is_port_in_use(error):
                raise
        self.port_problem = (
            f"`listen` is {self._links.listen}, and that port is in use, so sites that dial in cannot be "
            "asked. Stop the program that has it, or choose another port"
        )
        self._links = self._links.model_copy(update={"listen": None})
        await self.open()

    async def _wait(self, registry: SiteRegistry, most_seconds: float) -> None:
        clock = asyncio.get_running_loop().time
        began = clock()

        def patience(name: str) -> float:
            if name in registry.linked_elsewhere() and name not in self._addresses:
                return most_seconds
            if name in self._addresses or name in self._answered:
                return 0 if name in self._failed else _LISTED_SECONDS
            return _DIAL_IN_SECONDS if self._listening and not self.port_problem else 0

        while True:
            seconds = min(max(map(patience, registry.awaited()), default=0), most_seconds)
            if clock() >= began + seconds:
                return
            registry.changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(began + seconds):
                    await registry.changed.wait()
