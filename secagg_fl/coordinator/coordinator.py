"""Coordinator: links to the sites, `fit` and `study`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self, Unpack

from secagg_fl.coordinator.fit.job import Callbacks, OnRound, Result, fit
from secagg_fl.coordinator.fit.schedule import ConfigForRound
from secagg_fl.coordinator.server import NetworkServer
from secagg_fl.coordinator.settings import CoordinatorSettings, FitKeys, FitSettings
from secagg_fl.coordinator.study.run import require_success, run_study
from secagg_fl.coordinator.study.settings import StudyKeys, StudySettings
from secagg_fl.errors import SetupError
from secagg_fl.model.config import ModelConfig
from secagg_fl.runs.folder import SIMULATION_FILE
from secagg_fl.transport.link import Link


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
        self._server = NetworkServer(Path(folder), CoordinatorSettings.checked(given))
        self._is_fitting = False

    @property
    def address(self) -> str | None:
        """Where it listens while it is open, with the real port if `listen` gave 0."""
        network = self._server.network
        return str(network.address) if network and network.address else None

    async def __aenter__(self) -> Self:
        await self._server.open(self._serve)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._server.aclose()

    async def fit(
        self,
        config: ModelConfig,
        *,
        dataset: str,
        rounds: int,
        on_round: OnRound | None = None,
        config_for_round: ConfigForRound | None = None,
        progress: bool = True,
        **keys: Unpack[FitKeys],
    ) -> Result:
        """Trains a copy of `config.model`. The arguments are the keys of job.toml; None is a key's default.

        With `out`, each round is saved there and the same call resumes. `on_round` is called, or
        awaited, with each finished round's line of metrics. `config_for_round` takes a round's number
        and returns its ModelConfig, or a dict of changes. Raises SetupError or JobError.
        """
        given = {"dataset": dataset, "rounds": rounds, **keys}
        settings = FitSettings.checked({key: value for key, value in given.items() if value is not None})
        if settings.out and (Path(settings.out) / SIMULATION_FILE).exists():
            raise SetupError(f"{settings.out} holds a simulation. Choose another `out` for the real sites.")
        if self._server.network is None or self._is_fitting:
            raise SetupError("call fit inside `async with Coordinator(...)`, and one fit at a time")
        callbacks = Callbacks(on_round, config_for_round)
        self._is_fitting = True
        try:
            return await fit(self._server, config, settings, callbacks, show_progress=progress)
        finally:
            self._is_fitting = False

    async def study(
        self, analyses: Mapping[str, Mapping[str, Any]], *, dataset: str, **keys: Unpack[StudyKeys]
    ) -> dict[str, dict[str, Any]]:
        """Runs a study. The arguments are the keys of study.toml; None is a key's default.

        Returns the findings by analysis, as `secagg-fl study --json` prints them. Raises SetupError or
        JobError. If an analysis fails, it raises once the others are done and written to `out`.
        """
        given = {"analyses": analyses, "dataset": dataset, **keys}
        settings = StudySettings.checked({key: value for key, value in given.items() if value is not None})
        if self._server.network is None or self._is_fitting:
            raise SetupError(
                "call study inside `async with Coordinator(...)`, and one fit or study at a time"
            )
        self._is_fitting = True
        self._server.job = b""
        try:
            findings = (await run_study(self._server, settings)).findings
        finally:
            self._is_fitting = False
        require_success(findings)
        return findings

    async def _serve(self, link: Link) -> bool:
        return await self._server.serve(link)
