"""A graph as text, for a site's operator who must decide whether to approve it."""

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch

from secagg_fl.model.graph import schema
from secagg_fl.model.graph.rebuilding import assemble, only_graph_errors
from secagg_fl.model.graph.schema import (
    CALL_LAYER,
    DEFAULT_LIMITS,
    EXPORTED,
    NAMES,
    READ_TENSOR,
    Graph,
    Limits,
    Node,
    Path,
    Program,
    Ref,
    Slot,
    Spread,
    TensorRecord,
    members,
)
from secagg_fl.protocol.parameters import sha256


def summarise(graph: bytes, limits: Limits = DEFAULT_LIMITS) -> str:
    """The layers, the tensors and both forward passes. It refuses what `rebuild` would refuse."""
    with only_graph_errors():
        decoded = schema.decode(graph, limits)
        assemble(decoded)
        text = (_ExportedText if decoded.version == EXPORTED else _Text)(decoded)
        return "\n".join([f"Architecture (SHA-256): {sha256(graph).hex()}", *text.lines()])


class _Text:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._modules, self._tensors = schema.paths(graph)

    def lines(self) -> Iterator[str]:
        tensors = self._graph.tensors
        parameters = _count([spec for spec in tensors if spec.parameter])
        trainable = _count([spec for spec in tensors if spec.requires_grad])
        yield f"Parameters: {parameters:,} ({trainable:,} trainable)"
        yield f"Values in buffers and constants: {_count(tensors) - parameters:,}"
        yield ""
        yield from self._architecture()

    def _architecture(self) -> Iterator[str]:
        yield "Layers:"
        yield from self._module(len(self._graph.modules) - 1, ())
        if not self._graph.programs:
            yield ""
            yield "Forward pass in train and eval modes: that of the built-in layer above"
        for mode, program in self._graph.programs.items():
            yield ""
            yield f"Forward pass in {mode} mode:"
            yield from (f"  {line}" for line in self._program(program))

    def _module(self, number: int, path: Path) -> Iterator[str]:
        spec, indent = self._graph.modules[number], "  " * (len(path) + 1)
        label = f"{indent}{_name(path[-1]) if path else 'model'}"
        if self._modules[number] != path:
            yield f"{label}: the same as {_path(self._modules[number])}"
            return
        yield f"{label}: {self._heading(number)}"
        for name, slot in spec.slots.items():
            yield f"{indent}  {_name(name)}: {self._tensor(slot, (*path, name))}"
        yield from self._children(spec.children, path)

    def _heading(self, number: int) -> str:
        spec = self._graph.modules[number]
        return f"{spec.kind}({_arguments((), spec.settings)})"

    def _children(self, children: dict[str, int], path: Path) -> Iterator[str]:
        for name, child in children.items():
            yield from self._module(child, (*path, name))

    def _tensor(self, slot: Slot, path: Path) -> str:
        if self._tensors[slot.tensor] != path:
            return f"the same as {_path(self._tensors[slot.tensor])}"
        spec = self._graph.tensors[slot.tensor]
        if spec.parameter:
            role = "parameter" if spec.requires_grad else "frozen parameter"
        else:
            role = "buffer" if slot.persistent else "constant"
        return f"{role}, {NAMES[spec.dtype]} {list(spec.shape)}"

    def _program(self, program: Program) -> Iterator[str]:
        for number in program.contrary:
            yield f"{_path(self._modules[number])} stays in the other mode"
        for number, name in enumerate(program.inputs):
            yield f"v{number} = input {_name(name)}"
        for number, node in enumerate(program.nodes, len(program.inputs)):
            yield f"v{number} = {self._node(node)}{'  (no gradient)' if node.no_grad else ''}"
        yield f"return {_value(program.output)}"

    def _node(self, node: Node) -> str:
        arguments = _arguments(node.args, node.kwargs)
        if node.target is None:
            return f"{node.operation}({arguments})"
        if node.operation == CALL_LAYER:
            return f"{_path(self._modules[node.target])}({arguments})"
        return _path(self._tensors[node.target]) + ("" if node.operation == READ_TENSOR else ".clone()")


class _ExportedText(_Text):
    """Thousands of operators are not read one by one, so they are counted, in all and for each module."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._operators: dict[int | None, list[Node]] = defaultdict(list)
        for node in graph.programs["train"].nodes:
            self._operators[node.module].append(node)

    def _architecture(self) -> Iterator[str]:
        yield "Inputs:"
        for node in self._graph.programs["train"].nodes:
            match node.operation, *node.args[1:]:
                case "expect.input", str(name), torch.dtype() as dtype, tuple(shape), tuple(free):
                    sizes = ("any" if axis in free else _value(size) for axis, size in enumerate(shape))
                    yield f"  {_name(name)}: {NAMES[dtype]} [{', '.join(sizes)}]"
        yield ""
        yield "Modules, as the coordinator names them, with what each is said to compute in training:"
        yield from self._module(len(self._graph.modules) - 1, ())
        for mode, program in self._graph.programs.items():
            yield ""
            yield f"All the operators that run in {mode} mode:"
            yield from textwrap.wrap(_tally(program.nodes), 100, initial_indent="  ", subsequent_indent="  ")

    def _heading(self, number: int) -> str:
        label, tally = ascii(self._graph.modules[number].settings["class"]), _tally(self._operators[number])
        return label[1:-1] + f"  -> {tally}" * bool(tally)

    def _children(self, children: dict[str, int], path: Path) -> Iterator[str]:
        """A run of alike layers is shown once."""
        shown = [(name, list(self._module(child, (*path, name)))) for name, child in children.items()]
        for _, run in groupby(shown, lambda each: [each[1][0].partition(": ")[2], *each[1][1:]]):
            (first, lines), *others = run
            yield from lines
            if others:
                names = ", ".join(_name(name) for name, _ in others)
                yield f"{'  ' * (len(path) + 2)}{names}: like {_name(first)}, with tensors of their own"


def _tally(nodes: list[Node]) -> str:
    counts = Counter(node.name for node in nodes if node.operation.startswith("aten."))
    return ", ".join(name + f" x{count}" * (count > 1) for name, count in counts.items())


def _count(tensors: list[TensorRecord]) -> int:
    return sum(math.prod(spec.shape) for spec in tensors)


def _name(name: str) -> str:
    """Anything but a plain word is quoted, so that a name cannot pass for part of the summary."""
    return name if name.isascii() and name.replace("_", "a").isalnum() else ascii(name)


def _path(path: Path) -> str:
    return ".".join(["model", *map(_name, path)])


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return ", ".join(
        [*map(_value, args), *(f"{_name(name)}={_value(value)}" for name, value in kwargs.items())]
    )


def _value(value: Any) -> str:
    parts = [_value(member) for member in members(value)]
    match value:
        case None | int() | float() | complex() | str():
            return ascii(value)
        case Ref(number):
            return f"v{number}"
        case Spread(number):
            return f"*v{number}"
        case tuple():
            return f"({', '.join(parts)}{',' if len(parts) == 1 else ''})"
        case list():
            return f"[{', '.join(parts)}]"
        case slice():
            return ":".join("" if part == "None" else part for part in parts).removesuffix(":")
        case dict():
            return "{" + ", ".join(f"{key!a}: {part}" for key, part in zip(value, parts, strict=True)) + "}"
    return NAMES[value]
