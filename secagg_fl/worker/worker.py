"""Worker: one long-lived site, serving job after job."""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from secagg_fl.errors import SetupError
from secagg_fl.model import torch_thread
from secagg_fl.privacy.ledger import Ledger
from secagg_fl.protocol.refusal import Refusal
from secagg_fl.runs.site_folder import SiteStore
from secagg_fl.runs.site_runs import clean_up
from secagg_fl.settings import blaming, read_toml
from secagg_fl.text import listed, os_reason
from secagg_fl.transport.network import Network
from secagg_fl.transport.trust import TrustFolder
from secagg_fl.version import __version__
from secagg_fl.worker.approvals import Approvals
from secagg_fl.worker.audit import Audit
from secagg_fl.worker.connection import ConnectionHandler
from secagg_fl.worker.log import site_log
from secagg_fl.worker.settings import WorkerSettings
from secagg_fl.worker.site import Resources, Site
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
        others = [name for name in self._trust() if name != self.name]
        if settings.coordinator not in others:
            raise SetupError(
                f"`coordinator` is {settings.coordinator!r}, but the other members in {self._trust.path} "
                f"are: {listed(others)}. "
                "Correct the name, or add its certificate with `secagg-fl trust`."
            )

    @property
    def name(self) -> str:
        return self._identity.member.name

    @property
    def address(self) -> str | None:
        """Where it listens while it is open, with the real port if `listen` gave 0."""
        return str(self._network.address) if self._network and self._network.address else None

    async def __aenter__(self) -> Self:
        settings = self._settings
        with blaming(self._file):
            resources = await torch_thread.run(Resources.load, settings, self._base)
            site = self._open_site(resources)
            handler = ConnectionHandler(site)
            self._network = Network(
                self._trust,
                settings,
                [settings.connect] if settings.connect else [],
                handler=handler.handle,
                dial_failed=lambda _, trouble: handler.warn(
                    f"no link to {site.coordinator} at {settings.connect} yet: {trouble.reason}"
                ),
                turned_away=handler.warn,
                max_message_bytes=settings.policy.max_message_bytes,
                max_pending_handshakes=settings.policy.max_pending_handshakes,
            )
            await self._network.open()
        _log_resources(site)
        how = f"listening on {self.address}" if settings.listen else f"dialling {settings.connect}"
        site.log.info("ready on %s, %s for %s", resources.device, how, site.coordinator)
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._network is not None:
            network, self._network = self._network, None
            await network.close()

    async def serve_forever(self) -> None:
        """Opens the worker and serves until cancelled."""
        async with self:
            await asyncio.Event().wait()

    def _open_site(self, resources: Resources) -> Site:
        folder, settings, audit = self._folder, self._settings, Audit(self._folder)
        try:
            (folder / "work").mkdir(exist_ok=True)
            clean_up(folder)
            audit.record("start", release=__version__, policy=settings.policy.model_dump())
        except (OSError, Refusal) as error:
            why = (
                error.detail if isinstance(error, Refusal) else f"Cannot write {folder}: {os_reason(error)}."
            )
            raise SetupError(f"{why} A worker must be able to write in its own folder.") from None
        ledger = Ledger(folder)
        if resources.budgets:
            ledger.open(resources.budgets)
        policy = settings.policy
        for name, budget in resources.budgets.items():
            ledger.counted(name, budget)  # spending of another unit stops it here
            policy = policy.model_copy(update={"min_protocol": 2}) if budget.shared_noise else policy
        teams = Teams(folder)
        if settings.policy.strict:
            teams.read()  # a damaged file stops it here
        return Site(
            identity=self._identity,
            trust=self._trust,
            coordinator=settings.coordinator,
            policy=policy,
            resources=resources,
            work_folder=folder / "work",
            audit=audit,
            approvals=Approvals(folder),
            log=site_log(self.name),
            store=SiteStore(folder / "runs"),
            ledger=ledger,
            teams=teams,
        )


def _log_resources(site: Site) -> None:
    for name, splits in site.resources.datasets.items():
        site.log.info("dataset %s: %s", name, splits.summary())
        for fault in splits.faults():
            site.log.warning("dataset %s: %s", name, fault)
    for name, why in site.resources.unreadable.items():
        site.log.error("dataset %s is not served: %s Then restart.", name, why)
    rules = site.rules()
    if len(rules.sites) < (needed := rules.smallest_cohort):
        site.log.warning(
            "trust/ holds %d of the %d sites that a sum needs; "
            "add the other sites' .crt files with `secagg-fl trust`",
            *(len(rules.sites), needed),
        )
