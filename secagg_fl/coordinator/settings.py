"""The keys of job.toml: the addresses, which Coordinator takes, and the rest, which `fit` takes."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from secagg_fl.errors import SetupError
from secagg_fl.protocol.terms import FEWEST_SITES, Bits
from secagg_fl.settings import MinWorkers, Name, Positive, Seconds, Settings, Whole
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


class CoordinatorSettings(LinkSettings):
    workers: Annotated[tuple[Address, ...], PlainValidator(_addresses)] = ()

    @model_validator(mode="after")
    def _can_find_sites(self) -> Self:
        if self.listen is None and len(self.workers) < FEWEST_SITES:
            raise ValueError(
                f"`workers` lists {len(self.workers)} sites, and a secure sum needs {FEWEST_SITES} or more. "
                "Add addresses, or set `listen` for sites that dial in"
            )
        return self


class FitSettings(Settings):
    dataset: Name
    rounds: Positive
    seed: Whole = 0
    out: Annotated[Annotated[str, Field(min_length=1)] | None, BeforeValidator(_path)] = None
    min_workers: MinWorkers = FEWEST_SITES
    timeout: Seconds = 86_400.0
    join_timeout: Seconds = 60.0
    rejoin_timeout: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 3_600.0
    bits: Bits = 32
