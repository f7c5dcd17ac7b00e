"""Coordinator: links to the sites, and `fit`."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Self

from torch import nn

from secagg_fl.coordinator.choosing import Chooser
from secagg_fl.coordinator.display import Display
from secagg_fl.coordinator.job import Job, OnRound, check_bits
from secagg_fl.coordinator.roster import Roster
from secagg_fl.coordinator.rounds import Rounds
from secagg_fl.coordinator.settings import CoordinatorSettings, FitSettings
from secagg_fl.errors import SetupError
from secagg_fl.model import torch_thread
from secagg_fl.model.config import ModelConfig, check_trainable, settings_of
from secagg_fl.runs.folder import RunFolder
from secagg_fl.runs.job import describe_job
from secagg_fl.runs.state import Record, RunState
from secagg_fl.tasks.joint_model import JointModel
from secagg_fl.transport.dial import Trouble
from secagg_fl.transport.link import Farewell, Link
from secagg_fl.transport.network import Network
from secagg_fl.transport.trust import TrustFolder


@dataclass(frozen=True)
class Result:
    model: nn.Module  # a copy of the config's model, with the trained weights
    history: list[Record]  # the lines of metrics.jsonl


class Coordinator:
    """Dials `workers` and accepts sites on `listen`, while `async with` holds it open.

    `folder` is the member's folder. `workers` is a list of "host:port", or the path of a CSV file.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        workers: Iterable[str] | str | os.PathLike[str] | None = None,
        *,
        listen: str | None = None,
        proxy: str | Literal[False] | None = None,
        ping_timeout: float | None = None,
    ) -> None:
        given = {k: v for k, v in locals().items() if k in CoordinatorSettings.model_fields and v is not None}
        self._settings = CoordinatorSettings.checked(given)
        self._trust = TrustFolder(Path(folder).absolute())
        self._name = self._trust.identity().member.name
        self._network: Network | None = None
        self._roster: Roster | None = None  # these two while a job runs
        self._display: Display | None = None
        self._unshown: list[str] = []  # warnings that came between jobs
        self._is_fitting = False
        self._next_job = asyncio.Event()

    @property
    def address(self) -> str | None:
        """Where it listens while it is open, with the real port if `listen` gave 0."""
        return str(self._network.address) if self._network and self._network.address else None

    async def __aenter__(self) -> Self:
        network = Network(
            self._trust,
            self._settings,
            self._settings.workers,
            handler=self._serve,
            dial_failed=self._dial_failed,
            turned_away=self._turned_away,
        )
        await network.open()
        self._network, self._next_job = network, asyncio.Event()
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._network is not None:
            network, self._network = self._network, None
            await network.close()

    async def fit(
        self,
        config: ModelConfig,
        *,
        dataset: str,
        rounds: int,
        seed: int | None = None,
        out: str | os.PathLike[str] | None = None,
        min_workers: int | Literal["all"] | None = None,
        timeout: float | None = None,
        join_timeout: float | None = None,
        rejoin_timeout: float | None = None,
        bits: Literal[16, 32] | None = None,
        on_round: OnRound | None = None,
        progress: bool = True,
    ) -> Result:
        """Trains a copy of `config.model`. The arguments are the keys of job.toml; None is a key's default.

        With `out`, each round is saved there and the same call resumes. `on_round` is called, or
        awaited, with each finished round's line of metrics. Raises SetupError or JobError.
        """
        given = {k: v for k, v in locals().items() if k in FitSettings.model_fields and v is not None}
        settings = FitSettings.checked(given)
        if not isinstance(config, ModelConfig):
            raise SetupError(f"`config` should be a ModelConfig(model=...), not a {type(config).__name__}")
        if self._network is None or self._is_fitting:
            raise SetupError("call fit inside `async with Coordinator(...)`, and one fit at a time")
        self._is_fitting = True
        try:
            return await self._fit(config, settings, on_round, progress)
        finally:
            self._is_fitting = False

    async def _fit(
        self, config: ModelConfig, settings: FitSettings, on_round: OnRound | None, progress: bool
    ) -> Result:
        plain_config = settings_of(config)
        self._check_sites(settings)
        check_trainable(config)
        model = await torch_thread.run(partial(JointModel, config))
        identity = describe_job(settings.dataset, settings.seed, config, model, bits=settings.bits)
        with ExitStack() as stack:
            folder = stack.enter_context(RunFolder(Path(settings.out))) if settings.out else None
            state = folder.resume(identity, model) if folder else RunState(identity)
            done = len(state.history)
            display = stack.enter_context(Display(settings.rounds, done, progress))
            if folder and done >= settings.rounds:
                display.note(f"{folder.path} holds {done} rounds already. Raise `rounds` to train on.")
                return Result(model.module(), state.history)
            if done:
                display.note(f"Resuming: going on from the saved weights of round {done}.")
            rounds = Rounds(settings, plain_config, model, state, display.warn, display.phase)
            stack.callback(rounds.close)
            roster = self._new_roster(state.run)
            chooser = Chooser(roster, settings.min_workers, display.note)
            await self._run(Job(settings, model, state, folder, chooser, rounds, display, on_round), roster)
            display.summary(state.history, folder.model_file if folder else None)
        return Result(model.module(), state.history)

    def _check_sites(self, settings: FitSettings) -> None:
        sites = len(self._trust()) - 1 if self._settings.listen else len(self._settings.workers)
        check_bits(settings, sites)
        if not self._settings.listen and settings.min_workers != "all" and settings.min_workers > sites:
            raise SetupError(
                f"`min_workers` is {settings.min_workers}, but `workers` lists {sites}. Lower it."
            )

    def _new_roster(self, run: bytes) -> Roster:
        addresses, listening = [str(a) for a in self._settings.workers], self._settings.listen is not None
        return Roster(run, self._name, self._trust, addresses, listening=listening)

    async def _run(self, job: Job, roster: Roster) -> None:
        assert self._network is not None
        self._roster, self._display = roster, job.display
        self._next_job.set()
        self._network.dial_now()
        if self.address:
            job.display.note(f"Listening on {self.address} for sites that dial in.")
        while self._unshown:
            job.display.warn(self._unshown.pop(0))
        try:
            await job.run()
        finally:
            self._roster, self._display, self._next_job = None, None, asyncio.Event()
            roster.close(Farewell.JOB_ENDED)

    async def _serve(self, link: Link) -> bool:
        """A link belongs to one run, so one that comes between jobs waits for the next."""
        while self._roster is None and not link.lost.done():
            starting = asyncio.ensure_future(self._next_job.wait())
            try:
                await link.unless_lost(starting)
            finally:
                starting.cancel()
        return self._roster is not None and await self._roster.serve(link)

    def _dial_failed(self, place: int, trouble: Trouble) -> None:
        if self._roster:
            self._roster.dial_failed(place, trouble)

    def _turned_away(self, message: str) -> None:
        if self._display:
            self._display.warn(message)
        else:  # the network reports each stranger only once
            self._unshown.append(message)
