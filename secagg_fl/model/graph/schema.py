"""A graph's records, and their bytes. `decode` checks form, references and size, and builds nothing.

An operation takes numbers, short strings, containers and earlier results. msgpack carries None, bool, int,
float and str as they are. Anything else is a list that starts with a tag.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import msgpack
import torch

TRACED, EXPORTED = 1, 2  # the versions: of calls to layers and functions, and of ATen operators

# Operations that take a module or a tensor of the model as their target.
BLOCK = "Module"  # the kind of a module of the user's own class
CALL_LAYER = "layer"
READ_TENSOR = "tensor"
COPY_TENSOR = "copy"  # a tensor that forward makes afresh, and so may write to

# Unpacking can take sixty times the memory of the bytes, so those are capped first.
_BYTES_A_NODE = 64
_SPARE_BYTES = 2**16
_MAX_DIMENSIONS = 64
LONGEST_TEXT = 256


class GraphError(Exception):
    """A graph that is malformed, or that names something not allowed."""


class GraphTooLarge(GraphError):
    """A graph past one of the `Limits`. `limit` is the name of that field."""

    def __init__(self, limit: str, allowed: int) -> None:
        super().__init__(limit, allowed)
        self.limit = limit
        self.allowed = allowed

    def __str__(self) -> str:
        return f"the model is larger than {self.limit} = {self.allowed:,} allows"


@dataclass(frozen=True)
class Limits:
    """How large a received graph may be."""

    max_nodes: int = 100_000  # modules, tensors and the operations of both modes, together
    max_parameters: int = 2_000_000_000  # values in all tensors, buffers and constants included
    max_nesting: int = 32  # of modules in modules, and of lists in lists

    def check(self, limit: str, amount: int) -> None:
        allowed: int = getattr(self, limit)
        if amount > allowed:
            raise GraphTooLarge(limit, allowed)


DEFAULT_LIMITS = Limits()
NO_LIMITS = Limits(2**63, 2**63, 2**63)  # for a graph that was traced here


def require(condition: object, problem: str) -> None:
    if not condition:
        raise GraphError(problem)


def quoted(received: object) -> str:
    """Received text, made short and inert for a message."""
    return ascii(received[:80]) if isinstance(received, str) else f"a {type(received).__name__}"


DTYPES: dict[str, torch.dtype] = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    )
}


@dataclass(frozen=True)
class Ref:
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


def encode_value(value: Any) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Ref(number):
            return ["result", number]
        case Spread(number):
            return ["spread", number]
        case complex():
            return ["complex", value.real, value.imag]
        case tuple():
            return ["tuple", *map(encode_value, value)]
        case list():
            return ["list", *map(encode_value, value)]
        case slice():
            return ["slice", *map(encode_value, members(value))]
        case dict():
            return ["dict", list(value), *map(encode_value, value.values())]
    return ["named", NAMES[value]]


def decode_value(data: Any, results: int, limits: Limits, depth: int = 0) -> Any:
    """The inverse of `encode_value`, for untrusted data that may refer to the first `results` values."""
    if data is None or isinstance(data, int | float):
        return data
    if isinstance(data, str):
        require(len(data) <= LONGEST_TEXT, f"a string is longer than {LONGEST_TEXT} characters")
        return data
    limits.check("max_nesting", depth + 1)

    def each(items: list[Any]) -> list[Any]:
        return [decode_value(item, results, limits, depth + 1) for item in items]

    match data:
        case ["result" | "spread" as tag, int(number)]:
            require(0 <= number < results, "an operation uses a value that does not come before it")
            return Ref(int(number)) if tag == "result" else Spread(int(number))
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
    if isinstance(value, Ref | Spread):
        yield value.number
    for member in members(value):
        yield from results_in(member)


class TensorRecord(NamedTuple):
    """A tensor without its values."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    parameter: bool
    requires_grad: bool


class Slot(NamedTuple):
    """A module's name for a tensor. Tied tensors are several slots with one number."""

    tensor: int
    persistent: bool


class ModuleRecord(NamedTuple):
    """A built-in layer or a container, with the numbers of what it holds."""

    kind: str
    settings: dict[str, Any]
    slots: dict[str, Slot]
    children: dict[str, int]


class Node(NamedTuple):
    """One operation of a forward pass."""

    operation: str
    target: int | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    no_grad: bool = False
    # Only in version 2.
    autocast: torch.dtype | None = None  # within the model's own block; float32 turns it off
    module: int | None = None  # whose forward it came from. Only the summary reads it

    @property
    def name(self) -> str:
        """Without the namespace, or an operator's overload."""
        return self.operation.split(".")[:2][-1]


class Program(NamedTuple):
    """The forward pass in one mode."""

    inputs: tuple[str, ...]
    nodes: list[Node]
    output: Any
    contrary: tuple[int, ...]  # modules that the model's own train() leaves in the other mode


class Graph(NamedTuple):
    """A whole model without its weights."""

    tensors: list[TensorRecord]
    modules: list[ModuleRecord]  # children before their parents, so the root is last
    programs: dict[str, Program]  # by mode; empty if the root is a built-in layer
    version: int = TRACED


# "predict" is eval mode without the labels, for a model that takes them to work out its own loss.
_MODES = {TRACED: ([], ["train", "eval"]), EXPORTED: (["train", "eval"], ["train", "eval", "predict"])}


def encode(graph: Graph) -> bytes:
    packed: bytes = msgpack.packb(
        {
            "version": graph.version,
            "tensors": [(NAMES[spec.dtype], *spec[1:]) for spec in graph.tensors],
            "modules": [(spec.kind, _encode_named(spec.settings), *spec[2:]) for spec in graph.modules],
            "programs": {mode: _encode_program(each, graph.version) for mode, each in graph.programs.items()},
        }
    )
    return packed


def encode_node(node: Node, version: int = TRACED) -> tuple[Any, ...]:
    args = [encode_value(arg) for arg in node.args]
    more = (node.autocast and NAMES[node.autocast], node.module) if version == EXPORTED else ()
    return (node.operation, node.target, args, _encode_named(node.kwargs), node.no_grad, *more)


def _encode_program(program: Program, version: int) -> tuple[Any, ...]:
    nodes = [encode_node(node, version) for node in program.nodes]
    return (program.inputs, nodes, encode_value(program.output), program.contrary)


def _encode_named(named: dict[str, Any]) -> dict[str, Any]:
    return {name: encode_value(value) for name, value in named.items()}


def version_of(own: bytes) -> int:
    """Of a graph that was made here."""
    return int(msgpack.unpackb(own)["version"])


def decode(data: bytes, limits: Limits) -> Graph:
    limits.check("max_nodes", (len(data) - _SPARE_BYTES) // _BYTES_A_NODE)
    try:
        document = msgpack.unpackb(data)
    except (ValueError, msgpack.UnpackException):
        raise GraphError("the graph is not valid msgpack") from None
    match document:
        case {"version": int(version)} if version not in _MODES:
            raise GraphError(f"the graph has format {version}, and this secagg-fl reads up to {max(_MODES)}")
        case {"version": int(v), "tensors": [*tensors], "modules": [*modules], "programs": {**programs}} if (
            modules and len(document) == 4 and list(programs) in _MODES[v]
        ):
            return _Decoder(limits, v, len(tensors), len(modules)).graph(tensors, modules, programs)
    raise GraphError("the graph is malformed")


class _Decoder:
    def __init__(self, limits: Limits, version: int, tensors: int, modules: int) -> None:
        self._limits, self._version = limits, version
        self._targets = {CALL_LAYER: modules, READ_TENSOR: tensors, COPY_TENSOR: tensors}
        self._tensors = tensors
        self._modules = modules
        self._nodes = 0

    def graph(self, tensors: list[Any], modules: list[Any], programs: dict[Any, Any]) -> Graph:
        self._limits.check("max_nodes", max(len(tensors), len(modules)))
        tensor_specs = [self._tensor(entry) for entry in tensors]
        # Zeros are counted as ones, so that an empty tensor cannot hide a huge dimension.
        sizes = (math.prod(size or 1 for size in spec.shape) for spec in tensor_specs)
        self._limits.check("max_parameters", sum(sizes))
        module_specs = [self._module(entry, number) for number, entry in enumerate(modules)]
        self._check_tree(module_specs)
        decoded = {mode: self._program(entry) for mode, entry in programs.items()}
        inputs = {program.inputs for mode, program in decoded.items() if mode != "predict"}
        require(len(inputs) <= 1, "the modes take different inputs")
        return Graph(tensor_specs, module_specs, decoded, self._version)

    def _tensor(self, entry: Any) -> TensorRecord:
        match entry:
            case [str(dtype), [*shape], bool(parameter), bool(requires_grad)]:
                require(dtype in DTYPES, f"the dtype {quoted(dtype)} is not allowed")
                sizes = all(_below(size, 2**63) for size in shape)
                require(sizes and len(shape) <= _MAX_DIMENSIONS, "a tensor's shape is malformed")
                require(parameter or not requires_grad, "a buffer requires a gradient")
                return TensorRecord(DTYPES[dtype], tuple(shape), parameter, requires_grad)
        raise GraphError("a tensor is malformed")

    def _module(self, entry: Any, number: int) -> ModuleRecord:
        match entry:
            case [str(kind), {**settings}, {**slots}, {**children}]:
                earlier = all(_below(child, number) for child in children.values())
                require(earlier, "a module holds one that does not come before it")
                return ModuleRecord(
                    kind,
                    self._named(settings, results=0),
                    {_name(name): self._slot(slot) for name, slot in slots.items()},
                    {_name(name): cast(int, child) for name, child in children.items()},
                )
        raise GraphError("a module is malformed")

    def _slot(self, entry: Any) -> Slot:
        match entry:
            case [tensor, bool(persistent)] if _below(tensor, self._tensors):
                return Slot(tensor, persistent)
        raise GraphError("a module holds a tensor that does not exist")

    def _check_tree(self, modules: list[ModuleRecord]) -> None:
        # A shared module counts once for each path to it, as state_dict() and train() walk every path.
        sizes: list[int] = []
        depths: list[int] = []
        for spec in modules:
            sizes.append(1 + len(spec.slots) + sum(sizes[child] for child in spec.children.values()))
            depths.append(1 + max((depths[child] for child in spec.children.values()), default=0))
            self._limits.check("max_nodes", sizes[-1])
            self._limits.check("max_nesting", depths[-1])
        self._nodes += sizes[-1]
        held = {child for spec in modules for child in spec.children.values()}
        require(len(held) == len(modules) - 1, "a module belongs to no other")
        slotted = {slot.tensor for spec in modules for slot in spec.slots.values()}
        require(len(slotted) == self._tensors, "a tensor belongs to no module")

    def _program(self, entry: Any) -> Program:
        match entry:
            case [[*inputs], [*nodes], output, [*contrary]]:
                self._nodes += len(inputs) + len(nodes)
                self._limits.check("max_nodes", self._nodes)
                require(len(set(map(_name, inputs))) == len(inputs), "two inputs have one name")
                known = all(_below(number, self._modules) for number in contrary)
                require(known, "a mode is set for a module that does not exist")
                return Program(
                    tuple(inputs),
                    [self._node(node, results) for results, node in enumerate(nodes, len(inputs))],
                    decode_value(output, len(inputs) + len(nodes), self._limits),
                    tuple(sorted(set(contrary))),
                )
        raise GraphError("a forward pass is malformed")

    def _node(self, entry: Any, results: int) -> Node:
        match entry:
            case [str(operation), target, [*args], {**kwargs}, bool(no_grad), *more]:
                targets = self._targets.get(operation)
                known = target is None if targets is None else _below(target, targets)
                require(known, "an operation has a target that does not exist")
                decoded = tuple(decode_value(arg, results, self._limits) for arg in args)
                node = Node(operation, target, decoded, self._named(kwargs, results), no_grad)
                match self._version, *more:
                    case [1]:
                        return node
                    case [2, None | "float32" | "float16" | "bfloat16" as autocast, module]:
                        if module is None or _below(module, self._modules):
                            return node._replace(autocast=autocast and DTYPES[autocast], module=module)
        raise GraphError("an operation is malformed")

    def _named(self, named: dict[Any, Any], results: int) -> dict[str, Any]:
        return {_name(name): decode_value(value, results, self._limits) for name, value in named.items()}


def _below(number: Any, end: int) -> bool:
    return type(number) is int and 0 <= number < end


def _name(name: Any) -> str:
    # Python looks up some special methods, such as __deepcopy__, on the instance.
    plain = isinstance(name, str) and name.isprintable() and "." not in name and not name.startswith("__")
    require(plain and 0 < len(name) <= LONGEST_TEXT, f"the name {quoted(name)} is not allowed")
    return str(name)


Path = tuple[str, ...]


def paths(graph: Graph) -> tuple[dict[int, Path], dict[int, Path]]:
    """The first path from the root to each module and to each tensor, in the order of the state dict."""
    modules: dict[int, Path] = {}
    tensors: dict[int, Path] = {}

    def visit(number: int, path: Path) -> None:
        modules[number] = path
        for name, slot in graph.modules[number].slots.items():
            tensors.setdefault(slot.tensor, (*path, name))
        for name, child in graph.modules[number].children.items():
            if child not in modules:
                visit(child, (*path, name))

    visit(len(graph.modules) - 1, ())
    return modules, tensors
