"""The keys of [simulation]. Those of `SimulationOptions` are also arguments of `simulate`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from secagg_fl.coordinator.settings import FitKeys
from secagg_fl.data.options import Names, TableKeys
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.settings import AboveZero, Name, Positive, Settings, Whole, from_numpy

_SPLIT_OF = {"shards_per_site": "shards", "alpha": "dirichlet", "main_share": "main_label"}
_NUMBER = BeforeValidator(from_numpy)


def _seeds(value: object) -> object:
    if not isinstance(value, list) or not value or any(value.count(seed) > 1 for seed in value):
        raise ValueError(f"should be a list of different seeds, such as [0, 1, 2], not {value!r:.80}")
    return value


class SimulationOptions(Settings):
    """Where the sites run, what code they have, and when they are there."""

    engine: Literal["local", "ray"] = "local"
    processes: Positive | None = None
    device: str = "cpu"
    dropouts: Annotated[float, Field(ge=0, lt=1), _NUMBER] = 0.0
    rounds_on: Positive | None = None
    groups: Positive = 5
    models: dict[Name, Any] = Field(default_factory=dict)
    trainers: dict[Name, Any] = Field(default_factory=dict)
    scorers: dict[Name, Any] = Field(default_factory=dict)
    updates: dict[Name, Any] = Field(default_factory=dict)
    policy: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _groups_take_turns(self) -> Self:
        if "groups" in self.model_fields_set and self.rounds_on is None:
            raise ValueError("`groups` needs `rounds_on`, the rounds for which each group is on. Add it")
        return self


class SimulationSettings(SimulationOptions, TableKeys):
    """The whole table, which also names one dataset and how to cut it."""

    sites: Annotated[int, Field(ge=MIN_SITES)]
    train: Names = ()
    test: Names = ()
    loader: str | None = None
    test_fraction: float | None = None
    split_seed: Whole = 0
    split: Literal["iid", "shards", "dirichlet", "main_label"] = "iid"
    shards_per_site: Positive = 2
    alpha: AboveZero = 0.5
    main_share: Annotated[float, Field(gt=0, le=1)] = 0.95
    seeds: Annotated[list[Whole], BeforeValidator(_seeds)] | None = None

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        for key, split in _SPLIT_OF.items():
            if key in self.model_fields_set and self.split != split:
                raise ValueError(f'`{key}` belongs to split = "{split}". Set that, or remove the key')
        return self


class SimulateKeys(FitKeys, total=False):
    """The optional arguments of `simulate`: those of `fit`, and those of [simulation] that need no file."""

    dataset: str | None
    engine: Literal["local", "ray"] | None
    processes: int | None
    device: str | None
    dropouts: float | None
    rounds_on: int | None
    groups: int | None
    models: dict[str, Any] | None
    trainers: dict[str, Any] | None
    scorers: dict[str, Any] | None
    updates: dict[str, Any] | None
    policy: dict[str, Any] | None
