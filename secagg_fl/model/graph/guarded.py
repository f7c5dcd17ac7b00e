"""Python's own operations, cut down to what a forward pass needs.

Unguarded, `[0] * 10**12`, `10**10**10` or `"%9999999999d" % 1` would stall a site or exhaust its memory.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from secagg_fl.model.graph.schema import GraphError, require

_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)  # symbols in an export to ONNX
_OPERANDS = (Tensor, *_NUMBERS)
_SEQUENCES = (tuple, list)
_MAX_BITS = 128
_LONGEST_SEQUENCE = 4096

Binary = Callable[[Any, Any], Any]


class OtherSizes(ValueError):
    """Inputs of sizes that an exported graph does not hold for."""

    def __str__(self) -> str:
        return f"{super().__str__()}. If the original takes them, give the job an `example` of those sizes"


def binary(on_tensors: Binary, on_others: Binary) -> Binary:
    """An operator. The two differ for `+=` and its like, which change only tensors in place."""

    def apply(left: Any, right: Any, /) -> Any:
        if isinstance(left, Tensor):
            if isinstance(right, _OPERANDS):
                return on_tensors(left, right)
        elif isinstance(left, _NUMBERS):
            if isinstance(right, Tensor):
                return on_tensors(left, right)
            if isinstance(right, _NUMBERS):
                return _on_numbers(on_others, left, right)
        return _on_shapes(on_others, left, right)

    return apply


def _on_numbers(apply: Binary, left: Any, right: Any) -> Any:
    if apply in (operator.pow, operator.lshift) and isinstance(left, int) and isinstance(right, int):
        require(right <= _MAX_BITS, "an integer is too large")
    result = apply(left, right)
    require(not isinstance(result, int) or result.bit_length() <= _MAX_BITS, "an integer is too large")
    return result


def _on_shapes(apply: Binary, left: Any, right: Any) -> Any:
    if apply in (operator.eq, operator.ne):
        return apply(left, right)
    if apply is operator.add and isinstance(left, _SEQUENCES) and isinstance(right, _SEQUENCES):
        length = len(left) + len(right)
    elif apply is operator.mul and isinstance(left, _SEQUENCES) and isinstance(right, int):
        length = len(left) * right
    elif apply is operator.mul and isinstance(left, int) and isinstance(right, _SEQUENCES):
        length = left * len(right)
    else:
        raise GraphError(
            f"{apply.__name__} is not allowed on {type(left).__name__} and {type(right).__name__}"
        )
    require(length <= _LONGEST_SEQUENCE, "a sequence is too long")
    return apply(left, right)


def set_item(tensor: Any, index: Any, value: Any, /) -> None:
    require(isinstance(tensor, Tensor), "only a tensor's items can be assigned")
    tensor[index] = value


def product(numbers: Any, /) -> Any:
    result = 1
    for number in numbers:
        require(isinstance(number, _NUMBERS), "math.prod is only allowed on numbers")
        result = _on_numbers(operator.mul, result, number)
    return result


def numel(value: Any, /) -> Any:
    return math.prod(value) if isinstance(value, torch.Size) else Tensor.numel(value)


def attribute(name: str) -> Callable[[Any], Any]:
    def read(value: Any, /) -> Any:
        result = getattr(value, name)
        # `values` is a field of what max() returns, but a method of a tensor or a dict.
        require(not callable(result), f"{name} is a method here")
        return result

    return read


def to(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    require(not (args and isinstance(args[0], str | int)), "a device may not be chosen by name")
    return Tensor.to(tensor, *args, **kwargs)


def attention(
    kernel: Callable[..., Any], /, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """The CPU's kernel takes the values' length from the keys."""
    fits = key.shape[-2] == value.shape[-2] and all(0 not in t.shape[-3:] for t in (query, key, value))
    require(fits, "the keys and values of an attention differ in length, or are empty")
    return kernel(query, key, value, *args, **kwargs)


def expect(holds: Any, /) -> None:
    if not holds:
        raise AssertionError("an assertion in the model's forward failed")


def expect_tensor(value: Any, /) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"the model's forward was traced for a tensor here, and got a {type(value).__name__}")


def expect_length(value: Any, length: Any, /) -> None:
    if len(value) != length:
        raise ValueError(f"the model's forward unpacks {length} values here, and got {len(value)}")


def expect_keys(value: Any, keys: Any, /) -> None:
    if not isinstance(value, dict) or set(value) != set(keys):
        got = f"has {sorted(value)}" if isinstance(value, dict) else "is no dict"
        raise ValueError(f"the job's `example` has a dict with the keys {sorted(keys)}, and this {got}")


def expect_input(value: Any, name: Any, dtype: Any, shape: Any, free: Any, /) -> Tensor:
    """An input in the example's type. It must have the example's `shape`, but for the `free` axes."""
    require(isinstance(name, str) and isinstance(dtype, torch.dtype), "an input is malformed")
    if not isinstance(value, Tensor):
        raise TypeError(f"{name!r} should be a tensor, not a {type(value).__name__}")
    # Export takes it for granted that a free size is not 0 or 1. Only a batch of one has been compared.
    if value.ndim != len(shape) or any(
        size < 1 + (axis > 0) if axis in free else size != shape[axis]
        for axis, size in enumerate(value.shape)
    ):
        takes = ", ".join("any" if axis in free else f"{size:d}" for axis, size in enumerate(shape))
        raise OtherSizes(f"{name!r} is {list(value.shape)}, and the model takes [{takes}]")
    if value.dtype == dtype:
        return value
    if not dtype.is_floating_point and not torch.equal(value.to(dtype).to(value.dtype), value):
        raise ValueError(f"{name!r} holds values that {dtype}, its type in the job's `example`, cannot hold")
    return value.to(dtype)


def expect_sizes(holds: Any, /) -> None:
    if not holds:
        raise OtherSizes("the model was not exported for inputs of these sizes")


def on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*numbers: Any) -> Any:
        require(all(isinstance(n, _NUMBERS) for n in numbers), "a function of numbers got something else")
        return function(*numbers)

    return apply
