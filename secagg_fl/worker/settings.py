"""The keys of worker.toml, which are also the arguments of Worker."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from secagg_fl.model.config import MAX_NESTING
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.settings import AS_LIST, MinWorkers, Name, Positive, Settings, Whole, unknown
from secagg_fl.text import listed
from secagg_fl.transport.address import DialAddress
from secagg_fl.transport.blobs import BLOCK_BYTES
from secagg_fl.transport.messages import MAX_MESSAGE_BYTES
from secagg_fl.transport.network import MAX_PENDING_HANDSHAKES, LinkSettings

_FOR_ALL_LINKS = {"max_message_bytes", "max_pending_handshakes"}


class Policy(Settings):
    """The keys of [policy], which no coordinator can override."""

    strict: bool = False
    min_workers: MinWorkers = MIN_SITES
    min_protocol: Annotated[int, Field(ge=1, le=2)] = 1
    colluders: Whole = 0
    require_approval: bool = False
    share: Annotated[list[Literal["metrics", "model"]], AS_LIST] = Field(default_factory=list)
    statistics: bool = True
    studies: Literal["approved", "any", "none"] = "approved"
    min_rows: Positive = 10
    min_category_rows: Positive = 5
    max_message_bytes: Annotated[int, Field(ge=BLOCK_BYTES, lt=2**32)] = MAX_MESSAGE_BYTES
    max_nesting: Annotated[int, Field(ge=1, le=4 * MAX_NESTING)] = MAX_NESTING
    max_graph_nodes: Positive = 100_000
    max_parameters: Positive = 2_000_000_000
    max_members: Annotated[int, Field(ge=MIN_SITES)] = 2_000
    max_jobs: Positive = 8
    max_epochs: Positive = 10_000
    max_study_steps: Positive = 60
    max_pending_handshakes: Positive = MAX_PENDING_HANDSHAKES

    @property
    def protocols(self) -> tuple[int, ...]:
        return (2,) if self.min_protocol == 2 or self.colluders else (1, 2)

    @model_validator(mode="before")
    @classmethod
    def _with_what_strict_implies(cls, keys: object) -> object:
        if isinstance(keys, Mapping) and keys.get("strict"):
            return {"require_approval": True, "min_protocol": 2, **keys}
        return keys

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        undoing = {"require_approval": not self.require_approval, "min_protocol": self.min_protocol < 2}
        for key, undoes in (undoing | {"share": bool(self.share), "studies": self.studies == "any"}).items():
            if self.strict and undoes:
                raise ValueError(f"`{key}` undoes what `strict` is for. Remove one of them")
        if self.colluders and self.min_protocol == 1 and "min_protocol" in self.model_fields_set:
            raise ValueError("`colluders` needs protocol 2, and `min_protocol` is 1. Remove one of them")
        return self


class CoordinatorTerms(Settings):
    """The keys of [coordinators.NAME]: what one of several coordinators is served."""

    datasets: Annotated[list[Name], AS_LIST]
    connect: DialAddress | None = None
    sites: Annotated[list[Name], AS_LIST] | None = None
    policy: Policy = Policy()


class WorkerSettings(LinkSettings):
    """A site's link, datasets, own code and policy."""

    coordinator: Name
    connect: DialAddress | None = None
    device: str = "auto"
    threads: Annotated[int, Field(ge=1, le=4096)] | None = None
    datasets: dict[Name, Any] = Field(default_factory=dict)
    models: dict[Name, Any] = Field(default_factory=dict)
    trainers: dict[Name, Any] = Field(default_factory=dict)
    scorers: dict[Name, Any] = Field(default_factory=dict)
    updates: dict[Name, Any] = Field(default_factory=dict)
    policy: Policy = Policy()
    coordinators: dict[Name, CoordinatorTerms] = Field(default_factory=dict)

    @property
    def served(self) -> dict[str, CoordinatorTerms]:
        """By name, with `coordinator` first."""
        alone = CoordinatorTerms(datasets=list(self.datasets), policy=self.policy)
        first = self.coordinators.get(self.coordinator, alone)
        first = first.model_copy(update={"connect": first.connect or self.connect})
        return {self.coordinator: first} | {
            n: t for n, t in self.coordinators.items() if n != self.coordinator
        }

    @model_validator(mode="before")
    @classmethod
    def _with_the_common_policy(cls, keys: dict[str, Any]) -> dict[str, Any]:
        common, tables = keys.get("policy", {}), keys.get("coordinators")
        if not (isinstance(common, Mapping) and isinstance(tables, Mapping)):
            return keys
        merged = dict(tables)
        for name, table in tables.items():
            if isinstance(table, Mapping) and isinstance(own := table.get("policy", {}), Mapping):
                for key in own.keys() & _FOR_ALL_LINKS:
                    raise ValueError(f"`{key}` holds for all coordinators. Move it under [policy]")
                merged[name] = {**table, "policy": {**common, **own}}
        return keys | {"coordinators": merged}

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        dialling_in = [name for name, terms in self.served.items() if terms.connect is None]
        if bool(self.listen) != bool(dialling_in):
            whose = f", for {listed(dialling_in or self.served)}" * bool(self.coordinators)
            raise ValueError(
                f"set one of `listen` (the coordinator dials in) and `connect` (this site dials out){whose}"
            )
        if not self.datasets:
            raise ValueError('`datasets` is empty: add [datasets.NAME], and under it train = "train.npz"')
        return self

    @model_validator(mode="after")
    def _gives_each_its_own(self) -> Self:
        if self.coordinators and self.coordinator not in self.coordinators:
            raise ValueError(
                f"with several coordinators, each needs its own list of datasets. Add [coordinators."
                f'{json.dumps(self.coordinator, ensure_ascii=False)}], and under it datasets = ["NAME"]'
            )
        if self.connect and self.served[self.coordinator].connect != self.connect:
            raise ValueError(f"`connect` is set twice for {self.coordinator}. Remove one")
        shared: dict[str, set[str]] = {}
        for name, terms in self.coordinators.items():
            for dataset in terms.datasets:
                if dataset not in self.datasets:
                    what = f"dataset {dataset!r} in `coordinators.{name}.datasets`"
                    raise ValueError(unknown(what, dataset, self.datasets))
                if shared.setdefault(dataset, set(terms.policy.share)) != set(terms.policy.share):
                    raise ValueError(
                        f"`share` differs among the coordinators of the dataset {dataset!r}. "
                        "Make it the same: the other sites count on what this one withholds, to hide theirs"
                    )
        return self
