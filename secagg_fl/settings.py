"""Settings from TOML files or Python arguments, checked with errors that name the key."""

import difflib
import re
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
from secagg_fl.protocol.parameters import MIN_SITES

_BACKSLASH_HINT = "A path with backslashes needs 'single' quotes."
_MAY_SPAN_LINES = ("query", "where", "purpose")
_MAX_DEPTH = 150  # of tables and lists in one another
_DEEP_KEY = re.compile(  # for which tomllib takes time and memory as the square of its parts
    rf"""(?:^|[{{,\[])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){{{_MAX_DEPTH}}}""", re.M
)
_KINDS = {
    "bool_type": "true or false, without quotes",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text in quotes",
    "dict_type": "a table of keys",
    "model_type": "a table of keys",
}


def from_numpy(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _min_workers(value: object) -> object:
    value = from_numpy(value)
    if value != "all" and (type(value) is not int or value < MIN_SITES):
        raise ValueError(f'must be "all" or a whole number of {MIN_SITES} or more, not {value!r}')
    return value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else list(value) if isinstance(value, tuple) else value


AS_LIST = BeforeValidator(_as_list)
Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(from_numpy)]
Positive = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(from_numpy)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
AboveZero = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(from_numpy)]
ZeroOrMore = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(from_numpy)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
MinWorkers = Annotated[int | Literal["all"], PlainValidator(_min_workers)]


class Settings(BaseModel):
    """Keys that are frozen, never converted, and refused if unknown."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, arbitrary_types_allowed=True)

    @classmethod
    def checked(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise SetupError("; ".join(_explain(cls, prefix, e) for e in error.errors())) from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    too_deep = SetupError(f"{path} nests tables or lists more than {_MAX_DEPTH} deep. Flatten them.")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip() if place else ""
        line = re.sub(r"(//|= *).*@", r"\1***@", line)[:200]  # a proxy's password
        shown = f"\n  {line}\n" if line else " "
        hint = f'Set each key once, and put text in "straight" quotes. {_BACKSLASH_HINT}'
        if "\u00a0" in line:
            hint = "That line holds a no-break space, as text from a web page does. Type its spaces again."
        elif key := _unquoted_key(line):
            hint = f'A key with letters other than a to z needs quotes, as in "{key}".'
        raise SetupError(f"{path} is not valid TOML: {error}.{shown}{hint}") from None
    except ValueError:
        raise SetupError(f"{path} holds a number of thousands of digits. Shorten it.") from None
    if _depth(values) > _MAX_DEPTH:
        raise too_deep
    with blaming(path):
        _refuse_escapes(values, "")
    return values


def _unquoted_key(line: str) -> str | None:
    bare = re.sub(r"""#.*|"[^"]*"|'[^']*'""", "", line)
    keys = bare if bare.startswith("[") else " ".join(re.findall(r"[^=,{]*(?==)", bare))
    return next((key for key in re.findall(r"[\w-]+", keys) if not key.isascii()), None)


def _depth(table: dict[str, Any]) -> int:
    depth, level = 0, list[Any]([table])
    while level:
        inside = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        depth, level = depth + 1, [value for value in inside if isinstance(value, dict | list)]
    return depth


def read_coordinator_file(path: Path) -> dict[str, Any]:
    """A job's or a study's keys, with `out` filled in and each path taken from the file's folder."""
    values = {"out": f"runs/{path.stem}"} | read_toml(path)
    for key in ("workers", "out", "start_from", "holdout"):
        if isinstance(values.get(key), str) and values[key]:
            values[key] = str(path.parent / Path(values[key]).expanduser())
    return values


def _refuse_escapes(table: Mapping[str, Any], prefix: str) -> None:
    """A Windows path in double quotes can be valid TOML that holds a tab or a line break."""
    for key, value in table.items():
        if isinstance(value, str) and key not in _MAY_SPAN_LINES and re.search(r"[\b\t\n\f\r]", value):
            raise SetupError(f"`{prefix}{key}` holds a control character: {value!r:.80}. {_BACKSLASH_HINT}")
        if (
            isinstance(value, dict) and not key.endswith("args") and key != "derive"
        ):  # those hold the user's own data
            _refuse_escapes(value, f"{prefix}{key}.")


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
            return _explain_unknown(root, key, error["loc"])
        case "value_error":
            return f"{key} {error['ctx']['error']}" if path else str(error["ctx"]["error"])
        case "string_too_short":
            return f"{key} is empty: fill it in"
    given = error["input"]
    shown = str(given).lower() if isinstance(given, bool) else f"{given!r:.80}"
    if error["type"] in _KINDS:
        return f"{key} should be {_KINDS[error['type']]}, not {shown}"
    return f"{key} {error['msg'].removeprefix('Input ').removeprefix('String ')}, not {shown}"


def _explain_unknown(root: type[BaseModel], key: str, location: tuple[int | str, ...]) -> str:
    *tables, name = map(str, location)
    if tables and name in root.model_fields:
        return f"{key} is in the wrong place: move it above the first [heading]"
    for table, model in _tables_of(root).items():
        if name in model.model_fields:
            return f"{key} is in the wrong place: move it under [{table}]"
    for table in tables:
        root = _tables_of(root).get(table, root)
    return unknown(f"key {key}", name, root.model_fields)


def _tables_of(model: type[BaseModel]) -> dict[str, type[BaseModel]]:
    return {
        name: kind
        for name, field in model.model_fields.items()
        for kind in (field.annotation, *get_args(field.annotation))
        if isinstance(kind, type) and issubclass(kind, BaseModel)
    }
