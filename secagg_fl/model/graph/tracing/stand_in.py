"""A copy of the user's model to trace, with proxies for its tensors and recorders for its layers.

Tracing a copy leaves the original alone, and needs no patch to nn.Module that other threads would meet.
"""

import copy
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from secagg_fl.model.graph.layers import LAYERS
from secagg_fl.model.graph.tracing.forbidden import GENERATORS, NOT_TORCHS_RANDOMNESS, Forbidden
from secagg_fl.model.graph.tracing.inventory import Inventory
from secagg_fl.model.graph.tracing.python_state import Snapshot, contents, is_record, reachable
from secagg_fl.model.graph.tracing.recorder import Recorder

_TORCH_ATTRIBUTES = set(vars(nn.Module()))


class StandIn:
    def __init__(self, inventory: Inventory, recorder: Recorder) -> None:
        self._inventory = inventory
        self._recorder = recorder
        self.modules: list[nn.Module] = [object.__new__(type(module)) for module in inventory.modules]
        self._copies: dict[int, Any] = dict(zip(map(id, inventory.modules), self.modules, strict=True))
        self._copies.update((id(tensor), recorder.proxy_for(tensor)) for tensor in inventory.tensors)
        self._replaced = set(self._copies)
        for original, module in zip(inventory.modules, self.modules, strict=True):
            for name, value in vars(original).items():
                # Assigning an attribute can write to torch's registries, so even empty ones are not shared.
                own = copy.copy(value) if name in _TORCH_ATTRIBUTES and not value else self._copy(value)
                vars(module)[name] = own
            vars(module).pop("_compiled_call_impl", None)
        layers = [number for number, spec in enumerate(inventory.specs) if spec.kind in LAYERS]
        for number in layers:
            vars(self.modules[number])["forward"] = _Forward(partial(self._call_layer, number))
            if isinstance(self.modules[number], nn.RNNBase):
                vars(self.modules[number])["flatten_parameters"] = lambda: None  # only an optimisation
        self._settings = {n: Snapshot(self.modules[n], inventory.paths[n]) for n in layers}
        self._modes: list[bool] = []

    def set_modes(self, *modes: bool) -> tuple[int, ...]:
        """Call the model's own train() or eval() for each; return the modules not in the last mode."""
        for mode in modes:
            self.modules[-1].train() if mode else self.modules[-1].eval()
        self._modes = [module.training for module in self.modules]
        return tuple(number for number, training in enumerate(self._modes) if training != modes[-1])

    def _call_layer(self, number: int, /, *args: Any, **kwargs: Any) -> Any:
        if changed := self._settings[number].first_change(ignoring="training"):
            self._recorder.refuse(f"forward or train() changes '{changed}'")
        if self._modes and self.modules[number].training != self._modes[number]:
            self._recorder.refuse(f"forward changes the mode of layer '{self._inventory.paths[number]}'")
        return self._recorder.call_layer(number, args, kwargs)

    def _copy(self, value: Any) -> Any:
        """Copy what leads to a module, a tensor of the model or a generator. The rest keeps its identity."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, GENERATORS):
            return Forbidden(value, self._recorder.refuse, NOT_TORCHS_RANDOMNESS)
        found = (item for _, item in reachable(value))
        if not any(id(item) in self._replaced or issubclass(type(item), GENERATORS) for item in found):
            return value
        if isinstance(value, tuple):
            items = map(self._copy, value)
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self._copy(value.__self__))
        if isinstance(value, partial):
            return partial(self._copy(value.func), *self._copy(value.args), **self._copy(value.keywords))
        if isinstance(value, FunctionType):
            defaults, closure = self._copy(value.__defaults__), self._copy(value.__closure__)
            function = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, closure)
            function.__kwdefaults__ = value.__kwdefaults__
            return function
        return self._copy_mutable(value)

    def _copy_mutable(self, value: Any) -> Any:
        # It is listed before it is filled, as it may lead back to itself.
        twin = self._copies[id(value)] = CellType() if isinstance(value, CellType) else copy.copy(value)
        items = {key: self._copy(item) for key, item in contents(value).items()}
        if isinstance(twin, CellType):
            twin.cell_contents = items["cell_contents"]
        elif isinstance(twin, set):
            twin.clear()
            twin.update(items.values())
        elif is_record(twin) and not isinstance(twin, dict | list):
            vars(twin).update(items)
        else:
            for key, item in items.items():
                twin[key] = item
        return twin


class _Forward:
    """Has no attributes that a Snapshot would follow into the tracer's own state."""

    __slots__ = ("__call__",)

    def __init__(self, call: Callable[..., Any]) -> None:
        self.__call__ = call
