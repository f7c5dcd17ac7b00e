"""The coordinator's end of the links. It is handed them, by sockets or by the simulator."""

import asyncio
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import AsyncExitStack, closing, contextmanager
from pathlib import Path

from secagg_fl.coordinator.federation.federation import Federation, FederationSettings
from secagg_fl.coordinator.federation.registry import OtherProcesses, SiteRegistry
from secagg_fl.coordinator.port import SharedPort
from secagg_fl.coordinator.progress import ProgressDisplay
from secagg_fl.coordinator.settings import CoordinatorSettings
from secagg_fl.coordinator.status import add_run
from secagg_fl.errors import SetupError
from secagg_fl.status import ProcessStatus, StatusFile
from secagg_fl.transport.dial import ConnectFailure
from secagg_fl.transport.link import Link, LinkHandler
from secagg_fl.transport.network import Network
from secagg_fl.transport.trust import Trust, TrustFolder


class Server:
    """Gives each link to the run at hand. A link's `place` is a position among the `addresses`."""

    def __init__(self, name: str, trust: Trust, addresses: Sequence[str], *, listening: bool = False) -> None:
        self._name, self._trust, self._addresses, self._listening = name, trust, addresses, listening
        self.job = b""  # names the runs that belong together, so that a site gives them the same data
        self._federation: Federation | None = None
        self._unshown: list[str] = []  # warnings that came between runs
        self._waiting: dict[asyncio.Future[None], Link] = {}  # the links that came between runs

    async def serve(self, link: Link) -> bool:
        """A link belongs to one run, so one that comes between runs waits for the next."""
        while self._federation is None and not link.lost.done():
            starting = asyncio.get_running_loop().create_future()
            self._waiting[starting] = link
            try:
                await link.unless_lost(starting)
            finally:
                self._waiting.pop(starting, None)
        return self._federation is not None and await self._federation.registry.serve(link)

    def dial_failed(self, place: int, failure: ConnectFailure) -> None:
        if self._federation:
            self._federation.registry.dial_failed(place, failure)

    def warn(self, message: str) -> None:
        if self._federation:
            self._federation.progress.warn(message)
        else:  # the network reports each stranger only once
            self._unshown.append(message)

    def count_sites(self) -> int:
        return len(self._trust()) - 1 if self._listening else len(self._addresses)

    def check_sites(self, settings: FederationSettings) -> None:
        wanted, sites = settings.min_workers, self.count_sites()
        if not self._listening and wanted != "all" and wanted > sites:
            raise SetupError(f"`min_workers` is {wanted}, but `workers` lists {sites}. Lower it.")

    @contextmanager
    def federation(
        self, run: bytes, settings: FederationSettings, progress: ProgressDisplay, *, read_only: bool = False
    ) -> Iterator[Federation]:
        """Takes links on for one run, and ends them with it."""
        registry = SiteRegistry(
            run,
            self._name,
            self._trust,
            self._addresses,
            settings.protocol,
            listening=self._listening,
            read_only=read_only,
            rounds=progress.rounds,
            job=self.job,
            other_processes=self._other_processes,
        )
        with closing(Federation(registry, settings, progress)) as self._federation:
            try:
                while self._waiting:
                    self._waiting.popitem()[0].set_result(None)
                self._run_began(progress)
                while self._unshown:
                    progress.warn(self._unshown.pop(0))
                yield self._federation
            finally:
                self._federation = None

    def _run_began(self, progress: ProgressDisplay) -> None:
        pass

    def _other_processes(self) -> OtherProcesses:
        return OtherProcesses()


class NetworkServer(Server):
    """A server that dials and listens, for the member in `folder`."""

    def __init__(self, folder: Path, links: CoordinatorSettings) -> None:
        self._folder, self._links = TrustFolder(folder.absolute()), links
        name, addresses = self._folder.identity().member.name, [str(address) for address in links.workers]
        super().__init__(name, self._folder, addresses, listening=links.listen is not None)
        self.network: Network | None = None  # while it is open
        self._port: SharedPort | None = None
        self._opened_at, self._open = 0.0, AsyncExitStack()

    async def open(self, handler: LinkHandler | None = None) -> None:
        network = Network(
            self._folder,
            self._links,
            self._links.workers,
            handler=handler or self.serve,
            dial_failed=self.dial_failed,
            turned_away=self.warn,
        )
        async with AsyncExitStack() as stack:
            self._opened_at, status = time.time(), StatusFile(self._folder.member_folder, self._describe)
            stack.enter_context(status)
            stack.push_async_callback(network.close)
            if self._links.listen:
                self._port = port = SharedPort(self._links.listen, network, status)
                await port.open()
                sharing = port.share(self._is_lacking, self._ask_to_dial_again, self._send_idle_links_on)
                stack.callback(asyncio.create_task(sharing).cancel)
            await network.open(listen=False)
            self.network, self._open = network, stack.pop_all()
            status.write()

    async def aclose(self) -> None:
        self.network = self._port = None
        await self._open.aclose()

    def _describe(self) -> ProcessStatus:
        status = ProcessStatus(role="coordinator", name=self._name, started_at=self._opened_at)
        if listen := self._links.listen:
            status.listen = str((self.network and self.network.address) or listen)
            status.is_listening = bool(self.network and self.network.is_listening)
        if self._federation:
            add_run(status, self._federation)
        return status

    def _is_lacking(self) -> bool:
        return bool(self._federation and self._federation.registry.awaited_to_dial_in())

    async def _ask_to_dial_again(self, names: Collection[str]) -> None:
        for site in self._federation.registry.linked() if self._federation else ():
            if site.name in names:
                await site.link.ask_to_dial_again()

    def _send_idle_links_on(self) -> None:
        for link in self._waiting.values():
            link.close()

    def _other_processes(self) -> OtherProcesses:
        others = self._port.others if self._port else []
        return OtherProcesses(
            linked=frozenset(name for other in others for name in other.linked),
            has_earlier_job=any(other.jobs and other.started_at < self._opened_at for other in others),
        )

    def _run_began(self, progress: ProgressDisplay) -> None:
        assert self.network is not None
        self.network.dial_now()
        if self._links.listen:
            progress.note(
                f"Listening on {self.network.address or self._links.listen} for sites that dial in."
            )
