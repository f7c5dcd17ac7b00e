"""A model's state as flat numpy arrays, and back. Each tensor keeps its type; tied ones appear once."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.func import functional_call

from secagg_fl.errors import SetupError
from secagg_fl.model.sharing import first_names

T = TypeVar("T")
Flat = NDArray[Any]
BRIEF_VALUES = 2_000_000  # milliseconds of arithmetic, which need no thread
BFLOAT16_BITS = np.dtype("<u2")  # numpy has no bfloat16, and no other tensor is held as uint16

STORAGE: dict[str, np.dtype[Any]] = {
    "bfloat16": BFLOAT16_BITS,
    **{
        name: np.dtype(name)
        for name in ("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool")
    },
}
_TYPE_NAMES = {getattr(torch, name): name for name in STORAGE}


class TensorSpec(NamedTuple):
    """A tensor without its values."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def spec_of(name: str, tensor: object) -> TensorSpec:
    if not isinstance(tensor, torch.Tensor):
        raise SetupError(
            f"the model's state {name} is not a tensor, so it cannot be averaged. Make it a buffer."
        )
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise SetupError(
            f"the model's tensor {name} has no values yet. Run one batch through the model first."
        )
    if tensor.dtype not in _TYPE_NAMES or tensor.layout != torch.strided:
        kind = tensor.dtype if tensor.layout == torch.strided else tensor.layout
        raise SetupError(
            f"the model's tensor {name} is {kind}, which cannot be averaged. "
            f"Hold it as a dense tensor of one of: {', '.join(STORAGE)}."
        )
    return TensorSpec(name, _TYPE_NAMES[tensor.dtype], tuple(tensor.shape))


def state_specs(model: nn.Module) -> tuple[TensorSpec, ...]:
    """The entries of the state dict, with each set of tied tensors under its first name."""
    tensors = model.state_dict(keep_vars=True)
    specs = [spec_of(name, tensor) for name, tensor in tensors.items()]
    first = first_names(tensors)
    return tuple(spec for spec in specs if first[spec.name] == spec.name)


def check_state_dict(model: nn.Module) -> None:
    """Weights are read and written through the state dict, which a class or a hook can alter."""
    tensors, again = model.state_dict(keep_vars=True), model.state_dict(keep_vars=True)
    for name, tensor in (again | trainable(model)).items():
        if name not in tensors or tensors[name].data_ptr() != tensor.data_ptr():
            raise SetupError(
                f"the model's state_dict() leaves out, renames or copies {name}, so the sites cannot share "
                "it. Remove that method or hook; `keep_local` keeps a tensor at the sites."
            )


def flatten(tensor: torch.Tensor) -> Flat:
    """A view where the tensor is on the CPU and contiguous, and otherwise a copy."""
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.detach().view(torch.uint16)
    return tensor.numpy(force=True).ravel()


def unflatten(values: Flat, spec: TensorSpec) -> torch.Tensor:
    tensor = torch.from_numpy(values.reshape(spec.shape))
    return tensor.view(torch.bfloat16) if spec.dtype == "bfloat16" else tensor


def widen(values: Flat) -> Flat:
    """Numbers that numpy can compute with."""
    return (values.astype(np.uint32) << 16).view(np.float32) if values.dtype == BFLOAT16_BITS else values


def is_integer(values: Flat) -> bool:
    return values.dtype.kind != "f" and values.dtype != BFLOAT16_BITS


def assign(
    targets: Mapping[str, torch.Tensor], specs: tuple[TensorSpec, ...], values: Mapping[str, Flat]
) -> None:
    for spec in specs:
        overwrite(targets[spec.name], unflatten(values[spec.name], spec))


def overwrite(target: torch.Tensor, values: torch.Tensor) -> None:
    if 0 in target.stride():  # made by expand(), so it has no room for all its values
        target.data = target.data.contiguous()
    target.detach().copy_(values)


def duplicate(model: nn.Module) -> nn.Module:
    # weight_norm and its kin leave computed tensors as attributes, which deepcopy refuses.
    computed: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        twin = copy.deepcopy(model, computed)
    except Exception as error:
        raise SetupError(
            f"the model cannot be copied ({error}). Remove what copy.deepcopy refuses."
        ) from error
    parameters = dict(twin.named_parameters())
    for name, first in first_names(dict(model.named_parameters())).items():
        if name != first:
            parameters[name].data = parameters[first].data  # deepcopy undoes `a.data = b.data`
    return twin


def copied_state(model: nn.Module) -> dict[str, Tensor]:
    return {name: t.detach().clone() for name, t in (*model.named_parameters(), *model.named_buffers())}


def run_on(model: nn.Module, state: dict[str, Tensor], args: tuple[Any, ...], kwargs: Any = None) -> Any:
    """The output with `state` in place of the model's tensors. It gets any that forward assigns.

    Left to tie weights itself, torch swaps a layer that has two names twice, and the copies stay in it.
    """
    first = {id(t): name for name, t in (*model.named_buffers(), *model.named_parameters())}
    placed = {
        name: state[first[id(tensor)]]
        for path, layer in model.named_modules()
        for own in (layer.named_parameters, layer.named_buffers)
        for name, tensor in own(path, recurse=False, remove_duplicate=False)
    }
    output = functional_call(model, placed, args, kwargs, tie_weights=False)
    state.update({name: placed[name] for name in state})
    return output


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """A pattern names a tensor or a whole layer, and may hold * and ?."""
    return [n for n in names if any(fnmatchcase(n, p) or fnmatchcase(n, f"{p}.*") for p in patterns)]


def kept_local(model: nn.Module, patterns: Sequence[str]) -> set[str]:
    """The first name of each tensor that the patterns match under any of its names."""
    first = first_names(model.state_dict(keep_vars=True))
    return {first[name] for name in matching(first, patterns)}


def under(prefix: str, named: Mapping[str, T]) -> dict[str, T]:
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}


def prefixed(prefix: str, named: Mapping[str, T]) -> dict[str, T]:
    return {prefix + name: value for name, value in named.items()}


def for_each(arrays: Mapping[str, Flat], work: Callable[[str, Flat], T]) -> list[T]:
    """Spreads the arrays over threads, where they are large enough to gain from that."""
    if sum(map(len, arrays.values())) < BRIEF_VALUES:
        return list(map(work, arrays, arrays.values()))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        return list(threads.map(work, arrays, arrays.values()))
