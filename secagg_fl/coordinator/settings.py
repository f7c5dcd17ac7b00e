"""The keys of job.toml: the addresses, which Coordinator takes, and the rest, which `fit` takes."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from secagg_fl.coordinator.federation.federation import FederationSettings
from secagg_fl.coordinator.fit.stopping import Stopping
from secagg_fl.data.options import DataOptions
from secagg_fl.data.selection import SelectionKeys
from secagg_fl.errors import SetupError
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.settings import Positive, Whole
from secagg_fl.strategies.base import Strategy
from secagg_fl.strategies.custom import settings_of_strategy, update_args_of
from secagg_fl.strategies.settings import StrategySettings
from secagg_fl.tasks.request import MAX_FOLDS
from secagg_fl.transport.address import Address, parse_dial, read_addresses
from secagg_fl.transport.network import LinkSettings


def _addresses(value: Any) -> tuple[Address, ...]:
    if isinstance(value, str | os.PathLike):
        if not Path(value).exists():
            raise ValueError(
                f'names {value}, which does not exist. Give a CSV file, or a list of "host:port"'
            )
        try:
            value = read_addresses(Path(value))
        except SetupError as error:
            raise ValueError(f"cannot be read: {error}") from None
    if not isinstance(value, Iterable) or isinstance(value, Mapping):
        raise ValueError(f'should be a list of "host:port", or the path of a CSV file, not {value!r:.80}')
    addresses = tuple(map(parse_dial, value))
    for place, address in enumerate(addresses):
        if address in addresses[:place]:
            raise ValueError(f"lists {address} twice. Remove one")
    return addresses


def _path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


PathLike = str | os.PathLike[str]
OptionalPath = Annotated[Annotated[str, Field(min_length=1)] | None, BeforeValidator(_path)]


class CoordinatorSettings(LinkSettings):
    """Where the sites are."""

    workers: Annotated[tuple[Address, ...], PlainValidator(_addresses)] = ()

    @model_validator(mode="after")
    def _can_find_sites(self) -> Self:
        if self.listen is None and len(self.workers) < MIN_SITES:
            raise ValueError(
                f"`workers` lists {len(self.workers)} sites, and a secure sum needs {MIN_SITES} or more. "
                "Add addresses, or set `listen` for sites that dial in"
            )
        return self


class FitSettings(FederationSettings, DataOptions, StrategySettings, Stopping):
    """The keys of a training job, flat, from each part that reads them."""

    rounds: Positive
    seed: Whole = 0
    out: OptionalPath = None
    start_from: OptionalPath = None
    score_every: Whole = 1
    score_train: bool = False
    holdout: Annotated[Any, BeforeValidator(_path)] = None  # a path, or a Dataset
    holdout_scorer: Callable[..., Any] | None = None
    keep_every: Positive | None = None
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] | None = None
    _fold: tuple[int, int] | None = None

    @property
    def fold(self) -> tuple[int, int] | None:
        return self._fold

    def of_fold(self, place: int, changes: dict[str, Any]) -> Self:
        settings = self.model_copy(update={"holdout": None, "keep_every": None, "folds": None, **changes})
        settings._fold = place, self.folds or 0
        return settings

    @property
    def needs_cohort(self) -> bool:
        return self.mode != "relay"  # a relay's sites need not trust each other

    def methods(self) -> dict[str, Any]:
        """The keys that make this job another one, where they differ from their defaults."""
        defaults = default_methods()
        values = self.model_dump(include=defaults.keys() - {"strategy"})
        if self.strategy:
            values["strategy"] = type(self.strategy).__name__
            values["strategy_args"] |= settings_of_strategy(self.strategy)
            if self.strategy.update:
                values["strategy_args"]["update"] = [self.strategy.update, update_args_of(self.strategy)]
        kept = {"keep_best": [self.monitor, self.maximize]} if self.keep_best else {}
        return {key: value for key, value in values.items() if value != defaults[key]} | kept

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.workers_per_round and (
            self.min_workers == "all" or self.min_workers > self.workers_per_round
        ):
            raise ValueError(
                f"`workers_per_round` is {self.workers_per_round}, but `min_workers` is "
                f"{self.min_workers!r}. Raise the first, or lower the second"
            )
        if self.folds and self.is_watching:
            raise ValueError(
                "`folds` would be flattered by choosing a round on each fold's own scores. Remove it, or "
                "`patience`, `stop_at` and `keep_best`"
            )
        if self.keep_every and not self.out:
            raise ValueError("`keep_every` needs a folder to keep the models in. Set `out`")
        if isinstance(self.holdout, str) and not Path(self.holdout).exists():
            raise ValueError(f"`holdout` names {self.holdout}, which does not exist. Check the path")
        if self.holdout_scorer and self.holdout is None:
            raise ValueError("`holdout_scorer` needs rows to score. Set `holdout`")
        sources = {
            "test": self.score_every,
            "holdout": self.holdout is not None,
            "on_train": self.score_train,
        }
        if self.is_watching and not sources.get(self.monitor.partition(".")[0], True):
            raise ValueError(
                f"`monitor` is {self.monitor!r}, which this job never scores. "
                "Name another metric, or set `score_every`, `holdout` or `score_train`"
            )
        return self


def default_methods() -> dict[str, Any]:
    selecting = SelectionKeys().model_dump(exclude={"purpose"})
    return DataOptions().model_dump() | StrategySettings().model_dump() | selecting


class FitKeys(TypedDict, total=False):
    """The optional keys of job.toml as arguments of `fit` and `simulate`. None is a key's default."""

    seed: int | None
    out: PathLike | None
    min_workers: int | Literal["all"] | None
    protocol: Literal[1, 2] | None
    timeout: float | None
    queue_timeout: float | None
    join_timeout: float | None
    rejoin_timeout: float | None
    bits: Literal[16, 32] | None
    mode: Literal["average", "relay"] | None
    start_from: PathLike | None
    strategy: Strategy | type[Strategy] | str | None
    strategy_args: Mapping[str, Any] | None
    weighting: Literal["examples", "equal"] | None
    server_optimizer: str | None
    server_optimizer_args: Mapping[str, Any] | None
    workers_per_round: int | None
    draw: Literal["random", "permutation"] | None
    wait_for_all: bool | None
    amplify_every: int | None
    amplify_by: float | None
    warmup_rounds: int | None
    warmup_lr: float | None
    score_every: int | None
    score_train: bool | None
    holdout: Any
    holdout_scorer: Callable[..., Any] | None
    monitor: str | None
    maximize: bool | None
    patience: int | None
    stop_at: float | None
    keep_best: bool | None
    keep_every: int | None
    folds: int | None
    where: str | None
    derive: Mapping[str, str] | None
    features: Sequence[str] | None
    label: str | None
    missing_inputs: Literal["mean", "indicator", "complete"] | None
    purpose: str | None
    classes: Sequence[Any] | Mapping[Any, Any] | None
    categories: Mapping[str, Sequence[Any]] | None
    scales: Mapping[str, Sequence[float]] | None
    bounds: Mapping[str, Sequence[float]] | None
    candidates: Mapping[str, Sequence[Any]] | None
    picture_size: int | Sequence[int] | None
    picture_mode: Literal["RGB", "L"] | None
    picture_range: Sequence[float] | None
