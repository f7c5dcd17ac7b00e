"""The round loop: choose sites, run the round, save it, and try again when it fails."""

import asyncio
import inspect
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

from secagg_fl.coordinator.choosing import Chooser
from secagg_fl.coordinator.display import Display
from secagg_fl.coordinator.remote import Absences, RemoteSite
from secagg_fl.coordinator.roster import TrustUnreadable
from secagg_fl.coordinator.rounds import Rounds
from secagg_fl.coordinator.secure_sum import SumFailed, require_enough
from secagg_fl.coordinator.settings import FitSettings
from secagg_fl.errors import Error, JobError, SetupError
from secagg_fl.protocol.encoding import MOST_SITES_AT_16_BITS
from secagg_fl.protocol.refusal import Code
from secagg_fl.protocol.terms import FEWEST_SITES
from secagg_fl.runs.folder import RunFolder
from secagg_fl.runs.state import Record, RunState
from secagg_fl.tasks.joint_model import JointModel
from secagg_fl.text import by_reason

ATTEMPTS = 4  # at one round
_PAUSE_SECONDS = 0.25  # times the attempts so far

OnRound = Callable[[Record], object]


@dataclass
class Job:
    settings: FitSettings
    model: JointModel
    state: RunState
    folder: RunFolder | None
    chooser: Chooser
    rounds: Rounds
    display: Display
    on_round: OnRound | None

    async def run(self) -> None:
        await self.chooser.wait_for_all(self.settings.join_timeout)
        first = len(self.state.history) + 1
        for number in range(first, self.settings.rounds + 1):
            record = await self._finish_round(number, has_waited=number == first)
            self.state.count(record)
            await self._save()
            self.display.round_done(record)
            if self.on_round and inspect.isawaitable(result := self.on_round(deepcopy(record))):
                await result

    async def _finish_round(self, number: int, has_waited: bool) -> Record:
        failing: list[str] = []
        for attempt in range(1, ATTEMPTS + 1):
            # `join_timeout` has just passed for those that never came.
            only_lost = (has_waited and attempt == 1) or bool(failing)
            absent: Absences = {}
            try:
                sites, absent = await self.chooser.choose(
                    self.settings.rejoin_timeout, only_lost=only_lost, failing=failing
                )
                self._check_crowd(number, sites, absent)
                return await self._timed_round(number, sites, absent)
            except (SumFailed, TrustUnreadable) as failure:
                if attempt == ATTEMPTS:
                    raise self._failure(
                        f"round {number} failed {ATTEMPTS} times: {failure}", absent
                    ) from None
                self.chooser.expire_standings()
                if self.chooser.could_reach_enough():
                    self.display.warn(
                        f"round {number} failed, and will be tried again: {failure}{by_reason(absent)}"
                    )
                    await asyncio.sleep(_PAUSE_SECONDS * attempt)
                if attempt == ATTEMPTS - 1:
                    failing = [name for name, why in absent.items() if why.code]
        raise AssertionError("the last attempt returns or raises")

    def _check_crowd(self, number: int, sites: list[RemoteSite], absent: Absences) -> None:
        try:
            require_enough(sites, self.chooser.needed())
        except SumFailed as failure:
            raise self._failure(f"round {number} cannot run: {failure}", absent) from None
        check_bits(self.settings, len(sites))

    async def _timed_round(self, number: int, sites: list[RemoteSite], absent: Absences) -> Record:
        began = time.perf_counter()
        for site in sites:
            site.bytes_down = site.bytes_up = 0
        record = await self.rounds.run(number, sites, self.chooser.needed(), absent)
        if any(site.name not in record["workers"] and not site.link.lost.done() for site in sites):
            self.chooser.expire_standings()  # someone's trust/ may have changed
        record["bytes"] = {"down": sum(s.bytes_down for s in sites), "up": sum(s.bytes_up for s in sites)}
        record["seconds"] = round(time.perf_counter() - began, 6)
        return record

    async def _save(self) -> None:
        if self.folder is not None:
            self.display.phase("save")
            saving = asyncio.ensure_future(asyncio.to_thread(self.folder.save, self.state, self.model))
            try:
                await asyncio.shield(saving)
            finally:  # even when cancelled, the folder stays locked until the writing ends
                await asyncio.wait([saving])

    def _failure(self, what: str, absent: Absences) -> Error:
        done = len(self.state.history)
        kept = f"\nRound {done} is saved. Run the same job again to go on." if done and self.folder else ""
        codes = [why.code for why in absent.values() if why.code]
        if not done and len(codes) >= FEWEST_SITES and all(code is Code.MISFIT for code in codes):
            return SetupError(
                f"the model does not fit the dataset {self.settings.dataset!r}. "
                f"Correct `model` or `loss`.{by_reason(absent)}"
            )
        return JobError(f"{what}{by_reason(absent)}{kept}")


def check_bits(settings: FitSettings, sites: int) -> None:
    if settings.bits == 16 and sites > MOST_SITES_AT_16_BITS:
        raise SetupError(
            f"`bits` = 16 leaves too little precision for {sites} sites; it serves up to "
            f"{MOST_SITES_AT_16_BITS}. Remove the key to use 32 bits."
        )
