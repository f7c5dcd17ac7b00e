"""The sender's last check: the model that a site would build has the original's state and settings."""

from typing import Any

import numpy as np
from torch import nn

from secagg_fl.model.graph import layers
from secagg_fl.model.graph.tracing.refusal import Refusal, layer_name

_NOT_COMPARED = {
    *vars(nn.Module()),
    *("_flat_weights", "_flat_weight_refs"),  # a recurrent layer's second references to its parameters
    "enable_nested_tensor",  # what was asked for; `use_nested_tensor` is what counts
}
_MISSING = object()


def compare(original: nn.Module, rebuilt: nn.Module) -> None:
    ours, theirs = _state(original), _state(rebuilt)
    if ours != theirs:
        name = min(entry[1] for entry in set(ours) ^ set(theirs))
        raise Refusal(f"the state dict's entry '{name}' would not be rebuilt as it is")
    for path, layer in rebuilt.named_modules():
        if type(layer) in layers.LAYERS.values():
            _compare_settings(original.get_submodule(path), layer, path)


def _state(model: nn.Module) -> list[tuple[Any, ...]]:
    first_names: dict[int, str] = {}
    return [
        (
            place,
            name,
            tensor.shape,
            tensor.dtype,
            tensor.requires_grad,
            first_names.setdefault(id(tensor), name),
        )
        for place, (name, tensor) in enumerate(model.state_dict(keep_vars=True).items())
    ]


def _compare_settings(original: nn.Module, rebuilt: nn.Module, path: str) -> None:
    # An attribute that the class knows nothing of is the user's own label, and changes nothing.
    overrides = [
        name for name in vars(original) if hasattr(type(rebuilt), name) and name != "_compiled_call_impl"
    ]
    for name in [*vars(rebuilt), *overrides]:
        if name in _NOT_COMPARED:
            continue
        if name == "_reversed_padding_repeated_twice" and rebuilt.padding_mode == "zeros":
            continue  # not used, and stale if the padding was changed later
        ours, theirs = getattr(original, name, _MISSING), getattr(rebuilt, name)
        if not _same(ours, theirs):
            raise Refusal(f"{layer_name(path)} has {name}={ours!r}, but would be rebuilt with {theirs!r}")


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, tuple | list) and isinstance(theirs, tuple | list):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    return ours is theirs or (isinstance(ours, int | float | str | np.generic) and bool(ours == theirs))
