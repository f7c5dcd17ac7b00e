"""Settings from TOML files or Python arguments, checked with errors that name the key."""

import difflib
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError
from pydantic_core import ErrorDetails

from secagg_fl.errors import SetupError
from secagg_fl.files import read_text
from secagg_fl.protocol.terms import FEWEST_SITES


def from_numpy(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _min_workers(value: object) -> object:
    value = from_numpy(value)
    if value != "all" and (type(value) is not int or value < FEWEST_SITES):
        raise ValueError(f'must be "all" or a whole number of {FEWEST_SITES} or more, not {value!r}')
    return value


Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(from_numpy)]
Positive = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(from_numpy)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
MinWorkers = Annotated[int | Literal["all"], PlainValidator(_min_workers)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, arbitrary_types_allowed=True)

    @classmethod
    def checked(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise SetupError("; ".join(_explain(cls, prefix, e) for e in error.errors())) from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        hint = "Text needs quotes, and a path with backslashes needs 'single' ones."
        raise SetupError(f"{path} is not valid TOML: {error}. {hint}") from None


@contextmanager
def blaming(file: Path | None) -> Iterator[None]:
    """Names the file in any mistake that is found inside."""
    try:
        yield
    except SetupError as error:
        if file is None:
            raise
        raise SetupError(f"{file}: {error}") from error.__cause__


def unknown(what: str, name: str, known: Collection[str]) -> str:
    """A message for a name that is not among the known ones, with the nearest of them."""
    by_lower = {option.lower(): option for option in known}
    near = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.7)
    fix = f"did you mean `{by_lower[near[0]]}`?" if near else f"use one of: {', '.join(sorted(known))}"
    return f"unknown {what}; {fix}"


def _explain(root: type[BaseModel], prefix: str, error: ErrorDetails) -> str:
    path = (prefix + ".".join(map(str, error["loc"]))).rstrip(".")
    key = f"`{path}`"
    match error["type"]:
        case "missing":
            return f"{key} is missing: add it"
        case "extra_forbidden":
            return unknown(f"key {key}", str(error["loc"][-1]), _keys_beside(root, error["loc"]))
        case "value_error":
            return f"{key} {error['ctx']['error']}" if path else str(error["ctx"]["error"])
        case "model_type" | "dict_type":
            return f"{key} should be a table of keys, not {error['input']!r:.80}"
    return f"{key} {error['msg'].removeprefix('Input ').removeprefix('String ')}, not {error['input']!r:.80}"


def _keys_beside(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    for part in location[:-1]:
        if field := model.model_fields.get(str(part)):
            kinds = (field.annotation, *get_args(field.annotation))
            model = next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), model)
    return list(model.model_fields)
