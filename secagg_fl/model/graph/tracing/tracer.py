"""Runs forward on proxies, twice in each mode, and keeps the result only if the two runs agree."""

import copy
import inspect
import random
import traceback
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import msgpack
import numpy as np
import torch
from torch import nn

from secagg_fl.model.graph import schema
from secagg_fl.model.graph.layers import LAYERS
from secagg_fl.model.graph.schema import COPY_TENSOR, Program, encode_value
from secagg_fl.model.graph.tracing.inventory import Inventory
from secagg_fl.model.graph.tracing.python_state import Snapshot, contents, is_record, reachable
from secagg_fl.model.graph.tracing.recorder import Recorder
from secagg_fl.model.graph.tracing.refusal import Untraceable, users_line
from secagg_fl.model.graph.tracing.shadows import GENERATORS, NOT_TORCHS_RANDOMNESS, Forbidden, shadowed

_TORCH_ATTRIBUTES = set(vars(nn.Module()))


class StandIn:
    """A copy of the user's model to trace, with proxies for its tensors and recorders for its layers.

    Tracing a copy leaves the original alone, and needs no patch to nn.Module that other threads would meet.
    """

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


class _Run(NamedTuple):
    program: Program
    lines: list[str]
    loose: dict[int, torch.Tensor]
    drew_random_numbers: bool


def trace(inventory: Inventory) -> dict[str, Program]:
    """The programs of both modes. Tensors that only forward knows of are added to the inventory."""
    runs = {}
    for name, mode in (("train", True), ("eval", False)):
        # The second run differs in everything that a graph must not depend on.
        first = _run(inventory, (mode,), grad=True)
        second = _run(inventory, (not mode, mode), grad=False)
        _check_agreement(inventory.modules[-1], first, second)
        runs[name] = first, second
    return {name: _with_constants(inventory, *pair) for name, pair in runs.items()}


def required_arguments(model: nn.Module) -> list[inspect.Parameter]:
    if type(model).forward is nn.Module.forward:
        raise Untraceable("it has no forward")
    parameters = [p for p in inspect.signature(model.forward).parameters.values() if p.kind != p.VAR_KEYWORD]
    named = [p for p in parameters if p.default is p.empty and p.kind != p.VAR_POSITIONAL]
    if not named and parameters:
        raise Untraceable(
            f"{start_of_forward(model)}forward has no required argument, so its inputs are not known"
        )
    return named


def _run(inventory: Inventory, modes: tuple[bool, ...], grad: bool) -> _Run:
    model = inventory.modules[-1]
    arguments = required_arguments(model)
    recorder = Recorder(inventory, len(arguments))
    stand_in = StandIn(inventory, recorder)
    root = stand_in.modules[-1]
    shared = Snapshot(root)  # the copy shares lists, dicts and the like with the user's model
    random_state = _random_state()
    try:
        with shadowed(inventory.modules, recorder.refuse), torch.inference_mode(False):
            with recorder:
                contrary = stand_in.set_modes(*modes)
            if recorder.nodes:
                raise Untraceable(f"{recorder.lines[0]}train() or eval() computes with tensors")
            before = Snapshot(root)
            with torch.set_grad_enabled(grad), recorder:
                output = _run_forward(root, arguments, recorder)
        recorder.check()
        if changed := before.first_change():
            raise changes_state(model, changed)
    except Exception as error:
        recorder.check()
        line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        raise Untraceable(f"{line}tracing failed with {type(error).__name__}: {error}") from error
    finally:
        recorder.is_open = False
        shared.restore()
    program = Program(tuple(argument.name for argument in arguments), recorder.nodes, output, contrary)
    return _Run(program, recorder.lines, recorder.loose, _random_state() != random_state)


def _run_forward(root: nn.Module, arguments: list[inspect.Parameter], recorder: Recorder) -> Any:
    pairs = list(zip(arguments, recorder.inputs, strict=True))
    args = [proxy for argument, proxy in pairs if argument.kind != argument.KEYWORD_ONLY]
    kwargs = {argument.name: proxy for argument, proxy in pairs if argument.kind == argument.KEYWORD_ONLY}
    output = root(*args, **kwargs)
    try:
        return recorder.plain(output)
    except Untraceable as refusal:  # forward has returned, so no frame names it
        raise Untraceable(f"{start_of_forward(root)}{refusal}") from None


def _random_state() -> tuple[Any, str]:
    state: Any = np.random.get_state(legacy=False)
    return random.getstate(), repr(state)


def _check_agreement(model: nn.Module, first: _Run, second: _Run) -> None:
    # Both, because another thread may have drawn a number during one.
    if first.drew_random_numbers and second.drew_random_numbers:
        raise Untraceable(
            f"{start_of_forward(model)}forward, or something that it calls, draws random numbers from "
            "Python or numpy (use torch's, such as torch.rand)"
        )
    if first.program.contrary != second.program.contrary:
        raise Untraceable("train() leaves some layers in a mode that depends on earlier calls")
    for position, (one, other) in enumerate(zip_longest(_fingerprints(first), _fingerprints(second))):
        if one != other:
            line = first.lines[position] if position < len(first.lines) else start_of_forward(model)
            raise Untraceable(
                f"{line}forward does not do the same on every call: it depends on Python state, the clock, "
                "random numbers or whether gradients are on"
            )


def _fingerprints(run: _Run) -> list[object]:
    """One for each node and one for the output. They are bytes, so that NaN equals NaN."""
    prints: list[object] = [
        msgpack.packb(schema.encode_node(node._replace(no_grad=False))) for node in run.program.nodes
    ]
    for position, tensor in run.loose.items():
        if not tensor.is_meta:
            data = tensor.cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
            prints[position] = (tensor.dtype, tensor.shape, data.view(torch.uint8).numpy().tobytes())
    return [*prints, msgpack.packb(encode_value(run.program.output))]


def _with_constants(inventory: Inventory, first: _Run, second: _Run) -> Program:
    nodes = list(first.program.nodes)
    for position, tensor in first.loose.items():
        nodes[position] = nodes[position]._replace(target=inventory.add_constant(tensor))
        if second.loose[position] is not tensor:
            nodes[position] = nodes[position]._replace(operation=COPY_TENSOR)
    return first.program._replace(nodes=nodes)


def changes_state(model: nn.Module, path: str) -> Untraceable:
    """It points to the innermost module along the attribute's path that has a forward of the user's."""
    owner: Any = model
    for name in path.split("."):
        if (owner := owner._modules.get(name)) is None:
            break
        if not type(owner).forward.__module__.startswith("torch."):
            model = owner
    return Untraceable(
        f"{start_of_forward(model)}forward changes '{path}', and Python state does not travel "
        "(update a buffer in place, as with .copy_())"
    )


def start_of_forward(module: nn.Module) -> str:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}: " if code else ""
