"""From untrusted bytes to a module: check, assemble on the meta device, and only then allocate."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import nn

from secagg_fl.model.graph import layers, schema
from secagg_fl.model.graph.edits import EditWatch
from secagg_fl.model.graph.interpreter import Interpreter
from secagg_fl.model.graph.schema import (
    BLOCK,
    CALL_LAYER,
    DEFAULT_LIMITS,
    EXPORTED,
    Graph,
    GraphError,
    Limits,
    ModuleRecord,
    TensorRecord,
    quoted,
    require,
)


class Block(nn.Module):
    """Stands where a module of the user's own class was. Its forward is part of the root's program."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "this part of a rebuilt model cannot be called alone: call the whole model or a built-in layer, "
            "or use `site_model`"
        )


class RebuiltModel(nn.Module):
    """The root, which runs the program of its current mode."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        paths = schema.paths(graph)
        self._interpreters = {
            mode: Interpreter(p, graph.version, *paths) for mode, p in graph.programs.items()
        }
        self._edit_watch = EditWatch(graph, CONTAINERS)
        self._trains = True  # `training` may be contrary, like any other module's

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self._edit_watch.check(self, self._trains)
        interpreter = self._interpreters["train" if self._trains else "eval"]
        if not self._trains and len(args) + len(kwargs) < len(interpreter.inputs):
            interpreter = self._interpreters.get("predict", interpreter)
        output = interpreter.run(self, args, kwargs)
        return with_attributes(output) if self._edit_watch.graph.version == EXPORTED else output

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._trains = mode
        self._interpreters["train" if mode else "eval"].set_contrary_modes(self, mode)
        return self


class RebuiltSequential(RebuiltModel, nn.Sequential):
    """A root that can be indexed, as the original could."""

    def __getitem__(self, index: slice | int) -> Any:
        if isinstance(index, slice):
            return nn.Sequential(OrderedDict(list(self._modules.items())[index]))
        return super().__getitem__(index)


CONTAINERS: dict[str, type[nn.Module]] = {
    BLOCK: Block,
    "Sequential": nn.Sequential,
    "ModuleList": nn.ModuleList,
    "ModuleDict": nn.ModuleDict,
    "ParameterList": nn.ParameterList,
    "ParameterDict": nn.ParameterDict,
}
ROOTS: dict[str, type[RebuiltModel]] = {BLOCK: RebuiltModel, "Sequential": RebuiltSequential}


def rebuild(graph: bytes, limits: Limits = DEFAULT_LIMITS) -> nn.Module:
    """Build a described model on the CPU, in train mode. The caller must fill in its state and constants."""
    with only_graph_errors():
        decoded = schema.decode(graph, limits)
        modules = assemble(decoded)
        tensors = [_allocate(spec, "cpu") for spec in decoded.tensors]
        for module, spec in zip(modules, decoded.modules, strict=True):
            for name, slot in spec.slots.items():
                setattr(module, name, tensors[slot.tensor])  # a recurrent layer watches for this
        return modules[-1]


def graph_of(model: nn.Module) -> Graph | None:
    """That of a rebuilt model, unless it is one built-in layer."""
    return model._edit_watch.graph if isinstance(model, RebuiltModel) else None


def with_attributes(output: Any) -> Any:
    """Lets a dict be read as `output.logits` too, as a Hugging Face model's can."""
    if not isinstance(output, dict):
        return output
    output = OrderedDict(output)
    vars(output).update({k: v for k, v in output.items() if isinstance(k, str) and not hasattr(output, k)})
    return output


def doubtful_edits(model: nn.Module) -> list[str]:
    """What was done to a rebuilt model that its forward may have passed over."""
    return sorted(model._edit_watch.doubts) if isinstance(model, RebuiltModel) else []


@contextmanager
def only_graph_errors(where: str = "") -> Iterator[None]:
    """torch's constructors refuse bad arguments with every kind of exception."""
    try:
        yield
    except GraphError as error:
        if where:
            raise GraphError(f"{where}{error}") from None
        raise
    except Exception as error:
        raise GraphError(
            f"{where}the graph cannot be built: {type(error).__name__}: {str(error)[:200]!a}"
        ) from error


def assemble(graph: Graph) -> list[nn.Module]:
    """Every module of a decoded graph, on the meta device; the root is last."""
    _check_calls(graph)
    module_paths, _ = schema.paths(graph)
    tensors = [_allocate(spec, "meta") for spec in graph.tensors]
    modules: list[nn.Module] = []
    runnable: set[int] = set()  # modules that work without a program
    for number, spec in enumerate(graph.modules):
        children = {name: modules[child] for name, child in spec.children.items()}
        if graph.version == EXPORTED:
            require(spec.kind == BLOCK and _is_label(spec.settings), "an exported module is malformed")
            module: nn.Module = RebuiltModel(graph) if spec is graph.modules[-1] else Block()
        elif spec.kind in layers.LAYERS:
            with only_graph_errors(f"layer {quoted('.'.join(module_paths[number]))}: "):
                module = layers.construct(spec, children)
                _empty_layer(module, spec, graph.tensors, runnable)
        else:
            require(spec.kind in CONTAINERS, f"the layer {quoted(spec.kind)} is not allowed")
            require(not spec.settings, f"a {spec.kind} has no settings")
            module = _root(graph) if spec is graph.modules[-1] else CONTAINERS[spec.kind]()
        if spec.kind in layers.LAYERS or (spec.kind != BLOCK and runnable.issuperset(spec.children.values())):
            runnable.add(number)
        _fill(module, spec, tensors, children)
        modules.append(module)
    modules[-1].train()
    return modules


def _check_calls(graph: Graph) -> None:
    bare_layer = graph.modules[-1].kind in layers.LAYERS
    require(bare_layer != bool(graph.programs), "the root needs either a built-in forward or programs")
    for program in graph.programs.values():
        for node in program.nodes:
            if node.operation == CALL_LAYER and node.target is not None:
                require(
                    graph.modules[node.target].kind in layers.LAYERS, "only built-in layers can be called"
                )


def _root(graph: Graph) -> nn.Module:
    kind = graph.modules[-1].kind
    require(kind in ROOTS, f"a {kind} cannot be the root")
    return ROOTS[kind](graph)


def _is_label(settings: dict[str, Any]) -> bool:
    return settings.keys() == {"class"} and isinstance(settings["class"], str)


def _allocate(spec: TensorRecord, device: str) -> torch.Tensor:
    tensor = torch.empty(spec.shape, dtype=spec.dtype, device=device)
    return nn.Parameter(tensor, spec.requires_grad) if spec.parameter else tensor


def _empty_layer(
    layer: nn.Module, spec: ModuleRecord, tensors: list[TensorRecord], runnable: set[int]
) -> None:
    """Take out what the constructor made, having checked that the graph has a fit replacement for each."""
    for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
        fits = name in spec.slots and tensors[spec.slots[name].tensor].shape == tensor.shape
        require(fits, f"the {name} of a {spec.kind} is missing or does not fit its settings")
        delattr(layer, name)
    for name in list(layer._modules):
        require(spec.children.get(name) in runnable, f"the {name} of a {spec.kind} is not a built-in layer")
        delattr(layer, name)


def _fill(
    module: nn.Module, spec: ModuleRecord, tensors: list[torch.Tensor], children: dict[str, nn.Module]
) -> None:
    require(spec.slots.keys().isdisjoint(children), "a tensor and a module have one name")
    for name in (*spec.slots, *children):
        require(not hasattr(module, name), f"the name {quoted(name)} is taken in a {spec.kind}")
    for name, slot in spec.slots.items():
        tensor = tensors[slot.tensor]
        if not isinstance(tensor, nn.Parameter):
            module.register_buffer(name, tensor, slot.persistent)
            continue
        require(slot.persistent, "a parameter is not persistent")
        if isinstance(module, nn.ParameterList):
            require(name == str(len(module)), "a ParameterList is out of order")
            module.append(tensor)
        elif isinstance(module, nn.ParameterDict):
            module[name] = tensor
        else:
            module.register_parameter(name, tensor)
    for name, child in children.items():
        module.add_module(name, child)
