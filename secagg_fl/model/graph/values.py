"""The values that an operation takes: numbers, short strings, containers and earlier results.

msgpack carries None, bool, int, float and str as they are. Anything else is a list that starts with a tag.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from secagg_fl.model.graph.limits import GraphError, Limits, quoted, require

LONGEST_TEXT = 256

DTYPES: dict[str, torch.dtype] = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    )
}


@dataclass(frozen=True)
class Result:
    """An earlier value. The inputs are numbered first, then the nodes."""

    number: int


@dataclass(frozen=True)
class Spread:
    """An earlier value that is a sequence, spread with `*` among a call's arguments."""

    number: int


@dataclass(frozen=True)
class SiteDevice:
    """Whichever device the rebuilt model is on."""


NAMED_VALUES: dict[str, object] = {
    **DTYPES,
    "contiguous_format": torch.contiguous_format,
    "preserve_format": torch.preserve_format,
    "channels_last": torch.channels_last,
    "channels_last_3d": torch.channels_last_3d,
    "...": ...,
    "device": SiteDevice(),
}
NAMES = {value: name for name, value in NAMED_VALUES.items()}


def encode(value: Any) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Result(number):
            return ["result", number]
        case Spread(number):
            return ["spread", number]
        case complex():
            return ["complex", value.real, value.imag]
        case tuple():
            return ["tuple", *map(encode, value)]
        case list():
            return ["list", *map(encode, value)]
        case slice():
            return ["slice", *map(encode, members(value))]
        case dict():
            return ["dict", list(value), *map(encode, value.values())]
    return ["named", NAMES[value]]


def decode(data: Any, results: int, limits: Limits, depth: int = 0) -> Any:
    """The inverse of `encode`, for untrusted data that may refer to the first `results` values."""
    if data is None or isinstance(data, int | float):
        return data
    if isinstance(data, str):
        require(len(data) <= LONGEST_TEXT, f"a string is longer than {LONGEST_TEXT} characters")
        return data
    limits.check("max_nesting", depth + 1)

    def each(items: list[Any]) -> list[Any]:
        return [decode(item, results, limits, depth + 1) for item in items]

    match data:
        case ["result" | "spread" as tag, int(number)]:
            require(0 <= number < results, "an operation uses a value that does not come before it")
            return Result(int(number)) if tag == "result" else Spread(int(number))
        case ["named", str(name)]:
            require(name in NAMED_VALUES, f"the value {quoted(name)} is not allowed")
            return NAMED_VALUES[name]
        case ["complex", float(real), float(imaginary)]:
            return complex(real, imaginary)
        case ["tuple", *items]:
            return tuple(each(items))
        case ["list", *items]:
            return each(items)
        case ["slice", start, stop, step]:
            return slice(*each([start, stop, step]))
        case ["dict", [*keys], *items] if len(keys) == len(items):
            require(all(isinstance(key, str | int) for key in keys), "a key is not a string or an integer")
            return dict(zip(each(keys), each(items), strict=True))
    raise GraphError("a value is malformed")


def members(value: Any) -> tuple[Any, ...]:
    """What a container holds directly; nothing for any other value."""
    match value:
        case tuple() | list():
            return tuple(value)
        case dict():
            return tuple(value.values())
        case slice():
            return (value.start, value.stop, value.step)
    return ()


def results_in(value: Any) -> Iterator[int]:
    if isinstance(value, Result | Spread):
        yield value.number
    for member in members(value):
        yield from results_in(member)
