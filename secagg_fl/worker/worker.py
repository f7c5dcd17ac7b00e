"""Worker: one long-lived site, which serves the jobs of its coordinators."""

import asyncio
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from secagg_fl.errors import JobError, SetupError
from secagg_fl.model import torch_thread
from secagg_fl.privacy.ledger import Ledger
from secagg_fl.protocol.refusal import Refusal
from secagg_fl.runs.site_folder import SiteStore
from secagg_fl.runs.site_runs import clean_up
from secagg_fl.settings import blaming, read_toml
from secagg_fl.status import TICK_SECONDS
from secagg_fl.text import listed, os_reason
from secagg_fl.training.devices import is_usable
from secagg_fl.transport.dial import ConnectFailure
from secagg_fl.transport.network import Network
from secagg_fl.transport.trust import TrustFolder
from secagg_fl.version import __version__
from secagg_fl.worker.approvals import Approvals
from secagg_fl.worker.audit import Audit
from secagg_fl.worker.connection import ConnectionHandler
from secagg_fl.worker.coordinators import members_for, site_for
from secagg_fl.worker.log import site_log
from secagg_fl.worker.queue import Needs
from secagg_fl.worker.settings import WorkerSettings
from secagg_fl.worker.site import Resources, Site, read_datasets
from secagg_fl.worker.status import SiteStatus
from secagg_fl.worker.teams import Teams

Entries = Mapping[str, Any] | None


class Worker:
    """A site. It takes the keys of worker.toml, and serves while `async with` holds it open.

    `folder` is the member's folder. Datasets, models, trainers, scorers and updates may be objects too.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        coordinator: str,
        listen: str | None = None,
        connect: str | None = None,
        datasets: Entries = None,
        models: Entries = None,
        trainers: Entries = None,
        scorers: Entries = None,
        updates: Entries = None,
        policy: Entries = None,
        coordinators: Entries = None,
        device: str | None = None,
        threads: int | None = None,
        proxy: str | Literal[False] | None = None,
        ping_timeout: float | None = None,
    ) -> None:
        given = {k: v for k, v in locals().items() if k in WorkerSettings.model_fields and v is not None}
        self._set_up(Path(folder), WorkerSettings.checked(given), None)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a worker.toml that lies in its member's folder."""
        file, worker = Path(path), cls.__new__(cls)
        values = read_toml(file)
        with blaming(file):
            worker._set_up(file.parent, WorkerSettings.checked(values), file)
        return worker

    def _set_up(self, folder: Path, settings: WorkerSettings, file: Path | None) -> None:
        self._folder, self._settings, self._file = folder.absolute(), settings, file
        self._base = self._folder if file else Path.cwd()
        self._trust = TrustFolder(self._folder)
        self._identity = self._trust.identity()
        self._network: Network | None = None
        self._open = AsyncExitStack()
        others = [name for name in self._trust() if name != self.name]
        for name in settings.served:
            if name not in others:
                key = "`coordinator` is" if name == settings.coordinator else "`coordinators` has"
                raise SetupError(
                    f"{key} {name!r}, but the other members in {self._trust.path} are: {listed(others)}. "
                    "Correct the name, or add its certificate with `secagg-fl join` or `secagg-fl trust`."
                )
            members_for(name, self.name, self._trust, settings.served, self._folder)

    @property
    def name(self) -> str:
        return self._identity.member.name

    @property
    def address(self) -> str | None:
        """Where it listens while it is open, with the real port if `listen` gave 0."""
        return str(self._network.address) if self._network and self._network.address else None

    async def __aenter__(self) -> Self:
        settings = self._settings
        dialled = {name: terms.connect for name, terms in settings.served.items() if terms.connect}
        self._status, self._has_refused = SiteStatus(self._folder, self.name, dialled), asyncio.Event()
        async with AsyncExitStack() as stack:
            with blaming(self._file):
                stack.enter_context(self._status.file)
                self._status.require_no_twin()
                self._whole = self._open_site(await torch_thread.run(Resources.load, settings, self._base))
                self._handler = handler = ConnectionHandler(*self._sites())
                network = Network(
                    self._trust,
                    settings,
                    list(dialled.values()),
                    handler=handler.handle,
                    dial_failed=partial(self._dial_failed, list(dialled)),
                    turned_away=handler.warn,
                    max_message_bytes=settings.policy.max_message_bytes,
                    max_pending_handshakes=settings.policy.max_pending_handshakes,
                    further_links=max(terms.policy.max_jobs for terms in settings.served.values()),
                )
                stack.push_async_callback(network.close)
                await network.open()
            self._status.begin(self._whole, handler, network)
            self._chores = [
                asyncio.create_task(self._keep_up()),
                asyncio.create_task(self._watch_device(network)),
            ]
            for chore in self._chores:
                stack.callback(chore.cancel)
            self._network, self._open = network, stack.pop_all()
        _log_datasets(self._whole)
        for name, site in handler.sites.items():
            _warn_of_too_few_sites(site)
            how = f"dialling {dialled[name]}" if name in dialled else f"listening on {self.address}"
            site.log.info("ready on %s, %s for %s", site.resources.device, how, name)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._network = None
        await self._open.aclose()

    async def serve_forever(self) -> None:
        """Opens the worker and serves until cancelled. It raises JobError if a task ruins the device."""
        async with self:
            await asyncio.gather(*self._chores)

    def _sites(self) -> list[Site]:
        return [site_for(name, self._whole, self._settings, self._folder) for name in self._settings.served]

    def _dial_failed(self, names: Sequence[str], place: int, failure: ConnectFailure) -> None:
        name = names[place]
        if not any(run.site.coordinator == name for run in self._handler.linked()):
            what = f"no link to {name} at {self._settings.served[name].connect} yet: {failure.reason}"
            self._handler.warn(what, name)
            self._status.note_dial(name, what if failure.refused else "")

    async def _keep_up(self) -> None:
        while True:
            self._handler.forget_lost_runs()
            await self._status.count_spending()
            if self._status.take_reload_request():
                await self._reload()
            await asyncio.sleep(TICK_SECONDS)

    async def _watch_device(self, network: Network) -> None:
        """After a failed assertion on a GPU, every later task of the process would fail too."""
        device, is_sound = self._whole.resources.device, True
        while is_sound:
            await self._has_refused.wait()
            self._has_refused.clear()
            is_sound = await torch_thread.run(is_usable, device)
        why = f"{device} has stopped working in this process, after the failure in its log. Start it again."
        self._whole.log.error("%s", why)
        self._status.note_problem("device", why)
        await network.close()
        raise JobError(why)

    async def _reload(self) -> None:
        """Runs that are under way keep the sites that they have, and so the data as they were."""
        whole, before = self._whole, self._whole.resources
        async with self._handler.queue.turn(None, Needs()):
            began = time.time()
            try:
                loaded, errors = await torch_thread.run(read_datasets, self._settings, self._base)
                unread = {name: str(error) for name, error in errors.items()}
                whole.audit.record("reload", datasets=list(loaded))
            except Exception as error:  # the worker goes on with what it has
                whole.log.error("reading the data again failed", exc_info=error)
                why = error.detail if isinstance(error, Refusal) else f"{error!r}; the worker's log has more."
                loaded, unread = {}, dict.fromkeys(self._settings.datasets, why)
        datasets = {**before.datasets, **loaded}
        unreadable = {name: why for name, why in unread.items() if name not in datasets}
        self._whole = replace(whole, resources=replace(before, datasets=datasets, unreadable=unreadable))
        self._handler.sites = {site.coordinator: site for site in self._sites()}
        self._status.note_reading(began, unread)
        _log_datasets(replace(whole, resources=self._whole.resources.only([*loaded, *unreadable])))
        for name in unread.keys() - unreadable.keys():
            whole.log.error("dataset %s is served as it was read before: %s", name, unread[name])

    def _open_site(self, resources: Resources) -> Site:
        folder, settings, audit = self._folder, self._settings, Audit(self._folder)
        terms = {
            name: {"datasets": own.datasets, "policy": own.policy.model_dump()}
            for name, own in settings.coordinators.items()
        }
        try:
            for further in ("", *list(settings.served)[1:]):
                (folder / "work" / further).mkdir(exist_ok=True)
            clean_up(folder)
            more = {"coordinators": terms} if terms else {}
            audit.record("start", release=__version__, policy=settings.policy.model_dump(), **more)
        except (OSError, Refusal) as error:
            why = (
                error.detail if isinstance(error, Refusal) else f"Cannot write {folder}: {os_reason(error)}."
            )
            raise SetupError(f"{why} A worker must be able to write in its own folder.") from None
        ledger = Ledger(folder)
        if resources.budgets:
            ledger.open(resources.budgets)
        for name, budget in resources.budgets.items():
            ledger.counted(name, budget)  # spending of another unit stops it here
        teams = Teams(folder)
        if any(own.policy.strict for own in settings.served.values()):
            teams.read()  # a damaged file stops it here
        return Site(
            identity=self._identity,
            trust=self._trust,
            coordinator=settings.coordinator,
            policy=settings.policy,
            resources=resources,
            work_folder=folder / "work",
            audit=audit,
            approvals=Approvals(folder),
            log=site_log(self.name),
            store=SiteStore(folder / "runs"),
            ledger=ledger,
            teams=teams,
            after_refusal=self._has_refused.set,
        )


def _log_datasets(site: Site) -> None:
    for name, splits in site.resources.datasets.items():
        site.log.info("dataset %s: %s", name, splits.summary())
        for fault in splits.faults():
            site.log.warning("dataset %s: %s", name, fault)
    for name, why in site.resources.unreadable.items():
        site.log.error("dataset %s is not served: %s Then restart, or run `secagg-fl reload`.", name, why)


def _warn_of_too_few_sites(site: Site) -> None:
    rules = site.rules()
    if len(rules.sites) < (needed := rules.smallest_cohort):
        site.log.warning(
            "trust/ holds %d of the %d sites that a sum needs; "
            "join a roster, or add the other sites' .crt files with `secagg-fl trust`",
            *(len(rules.sites), needed),
        )
