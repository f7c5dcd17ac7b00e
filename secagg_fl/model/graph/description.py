"""From the user's model to bytes."""

import re
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from secagg_fl.errors import SetupError
from secagg_fl.model.graph import layers, schema
from secagg_fl.model.graph.exporting.arguments import Arguments
from secagg_fl.model.graph.exporting.comparison import compare
from secagg_fl.model.graph.exporting.exporter import export, undisturbed
from secagg_fl.model.graph.rebuilding import assemble, only_graph_errors, rebuild
from secagg_fl.model.graph.schema import NO_LIMITS, GraphError
from secagg_fl.model.graph.tracing.inventory import ExportInventory, Inventory
from secagg_fl.model.graph.tracing.refusal import Untraceable, layer_name
from secagg_fl.model.graph.tracing.self_test import check_guards
from secagg_fl.model.graph.tracing.tracer import required_arguments, trace

_NOT_COMPARED = {
    *vars(nn.Module()),
    *("_flat_weights", "_flat_weight_refs"),  # a recurrent layer's second references to its parameters
    "enable_nested_tensor",  # what was asked for; `use_nested_tensor` is what counts
}
_MISSING = object()


class Description(NamedTuple):
    """What `describe` makes of a model."""

    graph: bytes
    constants: dict[str, torch.Tensor]  # what the state dict lacks, by the name of the rebuilt model's buffer


class NeedsExample(SetupError):
    """The tracer refuses a model that torch.export may take."""


def describe(model: nn.Module, example: Arguments | None = None, *, is_loss: bool = False) -> Description:
    """Write a model's architecture as plain data, or raise SetupError if it would not arrive unchanged.

    The tracer goes first: it needs no example, keeps the built-in layers whole, and release 0.2 reads it.
    """
    refusal = f"{'the loss' if is_loss else type(model).__name__} cannot travel to the sites as data"
    own_code = (
        "list a `trainer`" if is_loss else "build the model from its own [models] and name it in `site_model`"
    )
    try:
        try:
            return _traced(model, example)
        except (Untraceable, GraphError) as reason:
            inventory = ExportInventory(model)
            if example is None:
                raise NeedsExample(
                    f"{refusal} without an `example`: {reason}. Set `example` to one small made-up batch, as "
                    f"a site's dataset gives it, or have each site {own_code}."
                ) from reason.__cause__
        return _exported(inventory, example)
    except (Untraceable, GraphError) as reason:
        library = re.search(r"(?:site|dist)-packages[/\\](\w+)", str(reason))
        change = (
            f"That code is {library[1]}'s, so change the setting that leads to it"
            if library
            else "Change that"
        )
        raise SetupError(
            f"{refusal}: {reason}. {change}, or have each site {own_code}."
        ) from reason.__cause__


def _traced(model: nn.Module, example: Arguments | None) -> Description:
    inventory = Inventory(model)
    check_guards()
    if example and list(example.values) != [argument.name for argument in required_arguments(model)]:
        raise Untraceable("the example has optional arguments")
    programs = {} if inventory.specs[-1].kind in layers.LAYERS else trace(inventory)
    return _checked(inventory, programs)


def _exported(inventory: ExportInventory, example: Arguments) -> Description:
    with undisturbed():
        programs = export(inventory, example)
        description = _checked(inventory, programs)
        rebuilt = rebuild(description.graph, NO_LIMITS)
        for name, constant in description.constants.items():
            rebuilt.get_buffer(name).copy_(constant)
        compare(inventory.modules[-1], rebuilt, inventory.graph(programs), example)
    return description


def _checked(inventory: Inventory, programs: dict[str, schema.Program]) -> Description:
    with only_graph_errors():
        graph = schema.encode(inventory.graph(programs))
        rebuilt = assemble(schema.decode(graph, NO_LIMITS))[-1]
    _compare(inventory.modules[-1], rebuilt)
    return Description(graph, inventory.constants())


def _compare(original: nn.Module, rebuilt: nn.Module) -> None:
    """The last check: the model that a site would build has the original's state and settings."""
    ours, theirs = _state(original), _state(rebuilt)
    if ours != theirs:
        name = min(entry[1] for entry in set(ours) ^ set(theirs))
        raise Untraceable(f"the state dict's entry '{name}' would not be rebuilt as it is")
    for path, layer in rebuilt.named_modules():
        if type(layer) in layers.LAYERS.values():
            _compare_settings(original.get_submodule(path), layer, path)


def _state(model: nn.Module) -> list[tuple[Any, ...]]:
    first_names: dict[int, str] = {}
    return [
        (place, name, t.shape, t.dtype, t.requires_grad, first_names.setdefault(id(t), name))
        for place, (name, t) in enumerate(model.state_dict(keep_vars=True).items())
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
            raise Untraceable(f"{layer_name(path)} has {name}={ours!r}, but would be rebuilt with {theirs!r}")


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, tuple | list) and isinstance(theirs, tuple | list):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    return ours is theirs or (isinstance(ours, int | float | str | np.generic) and bool(ours == theirs))
