"""Runs a program. Everything that can be decided once is decided in `Interpreter.__init__`."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import nn

from secagg_fl.model.graph import aten, operations
from secagg_fl.model.graph.schema import (
    CALL_LAYER,
    EXPORTED,
    READ_TENSOR,
    GraphError,
    Node,
    Path,
    Program,
    Ref,
    SiteDevice,
    Spread,
    members,
    quoted,
    require,
    results_in,
)

# A run keeps its values in one list: the inputs, the nodes' results, then these two.
_DEVICE, _ROOT = -2, -1

Getter = Callable[[list[Any]], Any]


class Interpreter:
    """Holds paths and no modules, so it serves any copy of the model, and sees a layer that was replaced."""

    def __init__(
        self, program: Program, version: int, modules: dict[int, Path], tensors: dict[int, Path]
    ) -> None:
        self.inputs = program.inputs
        self._contrary = [modules[number] for number in program.contrary]
        self._a_tensor = next(iter(tensors.values()), None)
        self._output = _getter(program.output, flat=False)
        self._steps = [
            (number, _step(node, version, modules, tensors), finished)
            for number, (node, finished) in enumerate(
                zip(program.nodes, _last_uses(program), strict=True), len(program.inputs)
            )
        ]

    def __deepcopy__(self, memo: object) -> "Interpreter":
        return self

    def set_contrary_modes(self, root: nn.Module, mode: bool) -> None:
        for path in self._contrary:
            _module_at(root, path).training = not mode

    def run(self, root: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != len(self.inputs):
            args = self._bind(args, kwargs)
        values = [*args, *[None] * len(self._steps), self._device(root, args), root]
        for number, step, finished in self._steps:
            values[number] = step(values)
            for old in finished:
                values[old] = None
        return self._output(values)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        by_name = self.inputs[len(args) :]
        if len(args) > len(self.inputs) or set(by_name) != set(kwargs):
            raise TypeError(
                f"the model takes exactly ({', '.join(self.inputs)}); optional arguments of its forward "
                "stay at their defaults when it travels, unless the job's `example` has them"
            )
        return (*args, *(kwargs[name] for name in by_name))

    def _device(self, root: nn.Module, args: tuple[Any, ...]) -> torch.device:
        if self._a_tensor:
            return _read_tensor(self._a_tensor, root).device
        return next((arg.device for arg in args if isinstance(arg, torch.Tensor)), torch.device("cpu"))


def _last_uses(program: Program) -> list[list[int]]:
    """For each node, the values that nothing needs once it has run."""
    last: dict[int, int] = {}
    for position, node in enumerate(program.nodes):
        last[len(program.inputs) + position] = position
        last.update(dict.fromkeys(results_in((node.args, node.kwargs)), position))
    for number in results_in(program.output):
        last.pop(number, None)
    finished: list[list[int]] = [[] for _ in program.nodes]
    for number, position in last.items():
        finished[position].append(number)
    return finished


def _module_at(module: Any, path: Path) -> Any:
    for name in path:
        module = module._modules[name]
    return module


def _call_layer(path: Path, root: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _module_at(root, path)(*args, **kwargs)


def _read_tensor(path: Path, root: nn.Module, /) -> torch.Tensor:
    # Rebuilding has checked that this name is a tensor's, and hides no attribute of the module.
    tensor: torch.Tensor = getattr(_module_at(root, path[:-1]), path[-1])
    return tensor


def _copy_tensor(path: Path, root: nn.Module, /) -> torch.Tensor:
    return _read_tensor(path, root).clone()


def _step(node: Node, version: int, modules: dict[int, Path], tensors: dict[int, Path]) -> Getter:
    args, kwargs = node.args, node.kwargs
    function: Callable[..., Any]
    if node.target is None:
        if node.operation.startswith(("python.", "math.", "Tensor.", "attribute.")):
            # Python worked out anything else while the model was traced.
            require(list(results_in(args)), f"{quoted(node.operation)} is applied to constants only")
        function, args, kwargs = (aten if version == EXPORTED else operations).allowed_call(node)
    elif node.operation == CALL_LAYER:
        kwargs = operations.checked_keywords(node)
        function, args = partial(_call_layer, modules[node.target]), (Ref(_ROOT), *args)
    else:
        require(not args and not kwargs, "reading a tensor takes no arguments")
        read = _read_tensor if node.operation == READ_TENSOR else _copy_tensor
        function, args = partial(read, tensors[node.target]), (Ref(_ROOT),)
    step = _call(torch.no_grad()(function) if node.no_grad else function, args, kwargs)
    return step if node.autocast is None else partial(_with_autocast, node.autocast, step)


def _with_autocast(dtype: torch.dtype, step: Getter, values: list[Any]) -> Any:
    device, is_on = values[_DEVICE].type, dtype != torch.float32
    if not torch.amp.is_autocast_available(device) or not (is_on or torch.is_autocast_enabled(device)):
        return step(values)
    with torch.autocast(device, dtype if is_on else None, enabled=is_on):
        return step(values)


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Getter:
    get_args = _arguments(args)
    fixed = {name: value for name, value in kwargs.items() if _is_fixed(value)}
    varying = [(name, _getter(value)) for name, value in kwargs.items() if name not in fixed]
    if varying:
        return lambda values: function(*get_args(values), **fixed, **{n: get(values) for n, get in varying})
    if fixed:
        return lambda values: function(*get_args(values), **fixed)
    return lambda values: function(*get_args(values))


def _arguments(args: tuple[Any, ...]) -> Getter:
    if len(args) > 1 and all(isinstance(arg, Ref) for arg in args):
        return itemgetter(*(arg.number for arg in args))
    if args and isinstance(args[0], Ref) and _is_fixed(args[1:]):
        first, rest = args[0].number, args[1:]
        return lambda values: (values[first], *rest)
    if any(isinstance(arg, Spread) for arg in args):
        runs = [itemgetter(arg.number) if isinstance(arg, Spread) else _getter((arg,)) for arg in args]
        return lambda values: chain.from_iterable(_as_sequence(run(values)) for run in runs)
    getters = [_getter(arg) for arg in args]
    return lambda values: [get(values) for get in getters]


def _is_fixed(value: Any) -> bool:
    """Whether one object can serve every run. A list or a dict cannot: its receiver may change it."""
    varies = isinstance(value, Ref | Spread | SiteDevice | list | dict)
    return not varies and all(map(_is_fixed, members(value)))


def _getter(value: Any, flat: bool = True) -> Getter:
    if _is_fixed(value):
        return lambda values: value
    if isinstance(value, Ref):
        return itemgetter(value.number)
    if isinstance(value, SiteDevice):
        return itemgetter(_DEVICE)
    require(not isinstance(value, Spread), "only a call's arguments can be spread")
    parts = [
        _flat_result(part.number) if flat and isinstance(part, Ref) else _getter(part, flat)
        for part in members(value)
    ]
    if isinstance(value, dict):
        return lambda values: {key: get(values) for key, get in zip(value, parts, strict=True)}
    if isinstance(value, slice):
        return lambda values: slice(*[get(values) for get in parts])
    container = type(value)
    return lambda values: container([get(values) for get in parts])


def _flat_result(number: int) -> Getter:
    """Without this, each node could pair the last result with itself, and so double its size."""

    def get(values: list[Any]) -> Any:
        value = values[number]
        if type(value) in (tuple, list, dict, slice):
            raise GraphError("a computed sequence may not be put inside another")
        return value

    return get


def _as_sequence(value: Any) -> Any:
    require(isinstance(value, tuple | list), "only a shape or a sequence can be spread")
    return value
