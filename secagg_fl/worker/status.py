"""What `secagg-fl status` shows of a worker, and how `secagg-fl reload` reaches it."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from secagg_fl.errors import SetupError
from secagg_fl.privacy.ledger import Ledger, LedgerDamaged
from secagg_fl.status import RELOAD_SUFFIX, BudgetStatus, ProcessStatus, StatusFile
from secagg_fl.transport.address import Address
from secagg_fl.transport.network import Network
from secagg_fl.worker.connection import ConnectionHandler
from secagg_fl.worker.site import Site

_COUNTING_SHARE = 0.05  # of the worker's time


class SiteStatus:
    """The status of one worker, from before it reads its data."""

    def __init__(self, folder: Path, name: str, dialled: Mapping[str, Address]) -> None:
        connect = [str(address) for address in dialled.values()]
        self._known = ProcessStatus(role="site", name=name, started_at=time.time(), connect=connect)
        self.file = StatusFile(folder, self._describe)
        self._ledger = Ledger(folder)  # its own, since it is read on another thread
        self._ledger_stamp: object = None
        self._next_count = 0.0
        self._problems: dict[str, str] = {}
        self._refused_dials: dict[str, str] = {}  # by coordinator
        self._serving: tuple[Site, ConnectionHandler] | None = None

    def require_no_twin(self) -> None:
        """Two that listen are told apart by their ports. Two that dial would take each other's links."""
        for other in self.file.others():
            if other.started_at <= self._known.started_at:
                for address in set(other.connect) & set(self._known.connect):
                    raise SetupError(
                        f"a worker of this folder is running already, and dials {address}. Stop that one "
                        "first, or let it read changed data with `secagg-fl reload`."
                    )

    def begin(self, site: Site, handler: ConnectionHandler, network: Network) -> None:
        self._serving = site, handler
        self._known.listen, self._known.is_listening = (
            network.address and str(network.address),
            network.is_listening,
        )
        self.note_reading(self._known.started_at, site.resources.unreadable)

    def note_reading(self, began: float, unread: Mapping[str, str]) -> None:
        self._known.data_read_at, self._known.unread = began, dict(unread)
        self.file.write()

    def note_dial(self, coordinator: str, refusal: str) -> None:
        self._refused_dials[coordinator] = refusal

    def note_problem(self, what: str, problem: str) -> None:
        self._problems[what] = problem

    def take_reload_request(self) -> bool:
        with suppress(OSError):
            self.file.path.with_suffix(RELOAD_SUFFIX).unlink()
            return True
        return False

    async def count_spending(self) -> None:
        """The accountant takes its time, so it is asked only after a change, and not at each of many."""
        assert self._serving
        if (began := time.monotonic()) < self._next_count:
            return
        budgets, path = self._serving[0].resources.budgets, self._ledger.path
        if budgets and (stamp := path.exists() and path.stat().st_mtime_ns) != self._ledger_stamp:
            self._ledger_stamp, self._problems["ledger"] = stamp, ""
            for name, budget in budgets.items():
                spent = None
                try:
                    spent = await asyncio.to_thread(self._ledger.spent, name, budget)
                except LedgerDamaged as error:
                    self._problems["ledger"] = str(error)
                self._known.budgets[name] = BudgetStatus(epsilon=budget.epsilon, spent=spent)
            self._next_count = began + (time.monotonic() - began) / _COUNTING_SHARE

    def _describe(self) -> ProcessStatus:
        if self._serving is None:
            return self._known
        handler, known = self._serving[1], self._known
        linked = sorted({run.site.coordinator for run in handler.linked()})
        self._refused_dials = {name: why for name, why in self._refused_dials.items() if name not in linked}
        unread = [f"dataset {name} could not be read: {why}" for name, why in known.unread.items()]
        problems = [*unread, *filter(None, [*self._problems.values(), *self._refused_dials.values()])]
        jobs = [run.status() for run in handler.queue.runs]
        return known.model_copy(update={"linked": linked, "jobs": jobs, "problems": problems})
