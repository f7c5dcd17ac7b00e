"""Numbers a model's modules and tensors, and refuses what can be seen without running forward."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from secagg_fl.model.graph import layers, schema
from secagg_fl.model.graph.rebuilding import CONTAINERS, ROOTS
from secagg_fl.model.graph.schema import (
    BLOCK,
    EXPORTED,
    LONGEST_TEXT,
    NAMES,
    TRACED,
    Graph,
    ModuleRecord,
    Program,
    Slot,
    TensorRecord,
)
from secagg_fl.model.graph.tracing.refusal import Untraceable, is_library, join, layer_name
from secagg_fl.model.sharing import overlapping

_KINDS = {layer_class: kind for kind, layer_class in layers.LAYERS.items()}
_HARMLESS_OVERRIDES = {"__init__", "reset_parameters", "_reset_parameters", "extra_repr", "__repr__"}
_CLASS_DETAILS = {"__module__", "__doc__", "__annotations__", "__firstlineno__", "__static_attributes__"}
_STATE_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "get_extra_state")
_HOOK_REGISTRIES = {name for name in vars(nn.Module()) if name.endswith("_hooks")}


class Inventory:
    """Lists in the graph's order: children before their parents, so the root is last."""

    version = TRACED

    def __init__(self, model: nn.Module) -> None:
        self.modules: list[nn.Module] = []
        self.specs: list[ModuleRecord] = []
        self.paths: list[str] = []
        self.tensors: list[torch.Tensor] = []
        self._tensor_paths: list[str] = []
        self._module_numbers: dict[int, int | None] = {}
        self._tensor_numbers: dict[int, int] = {}
        if any(hooks for name, hooks in vars(nn.modules.module).items() if _is_global_hooks(name)):
            raise Untraceable("a hook is registered for all modules")
        self._add_module(model, "")

    def number_of(self, tensor: torch.Tensor) -> int | None:
        return self._tensor_numbers.get(id(tensor))

    def add_constant(self, tensor: torch.Tensor) -> int:
        """Give the root a tensor that forward uses and that no module has a name for."""
        if (number := self.number_of(tensor)) is not None:
            return number
        root = self.specs[-1]
        name = f"_constant{len(self.tensors)}"
        while name in root.slots or name in root.children:
            name += "_"
        root.slots[name] = Slot(self._add_tensor(tensor, name), persistent=False)
        return root.slots[name].tensor

    def graph(self, programs: dict[str, Program]) -> Graph:
        self._check_overlaps()
        tensors = [
            TensorRecord(
                tensor.dtype, tuple(tensor.shape), isinstance(tensor, nn.Parameter), tensor.requires_grad
            )
            for tensor in self.tensors
        ]
        return Graph(tensors, self.specs, programs, self.version)

    def constants(self) -> dict[str, torch.Tensor]:
        state = self._state()
        _, paths = schema.paths(Graph([], self.specs, {}))
        return {".".join(path): self.tensors[n].detach() for n, path in paths.items() if n not in state}

    def _state(self) -> set[int]:
        return {slot.tensor for spec in self.specs for slot in spec.slots.values() if slot.persistent}

    def _add_module(self, module: nn.Module, path: str) -> int:
        if id(module) in self._module_numbers:
            if (number := self._module_numbers[id(module)]) is None:
                raise Untraceable(f"{layer_name(path)} is one of its own parents")
            return number
        self._module_numbers[id(module)] = None
        if problem := _problem_with_any_module(module) or self._problem(module):
            raise Untraceable(f"{layer_name(path)} {problem}")
        slots = {
            name: Slot(self._add_tensor(tensor, join(path, name)), persistent)
            for name, tensor, persistent in self._own_tensors(module)
        }
        children = {
            name: self._add_module(child, join(path, name))
            for name, child in module._modules.items()
            if child is not None
        }
        self._module_numbers[id(module)] = len(self.modules)
        self.modules.append(module)
        self.paths.append(path)
        self.specs.append(ModuleRecord(*self._kind_and_settings(module, path), slots, children))
        if self.specs[-1].kind in layers.LAYERS:
            self._check_parts(self.specs[-1], path)
        return len(self.modules) - 1

    def _problem(self, module: nn.Module) -> str | None:
        return _problem_with_module(module)

    def _kind_and_settings(self, module: nn.Module, path: str) -> tuple[str, dict[str, Any]]:
        kind = _kind(module, is_root=not path)
        return kind, _settings(kind, module, path)

    def _own_tensors(self, module: nn.Module) -> list[tuple[str, torch.Tensor, bool]]:
        loose = [
            (name, value, False) for name, value in vars(module).items() if isinstance(value, torch.Tensor)
        ]
        return [*_registered_tensors(module), *loose]

    def _check_parts(self, spec: ModuleRecord, path: str) -> None:
        for child in spec.children.values():
            if self.specs[child].kind == BLOCK:
                raise Untraceable(
                    f"{layer_name(self.paths[child])} is a {type(self.modules[child]).__name__} inside the "
                    f"built-in {layer_name(path)}, which can hold only built-in layers"
                )
            self._check_parts(self.specs[child], path)

    def _add_tensor(self, tensor: torch.Tensor, path: str) -> int:
        if id(tensor) not in self._tensor_numbers:
            if problem := problem_with_tensor(tensor):
                raise Untraceable(f"tensor '{path}' {problem}")
            self._tensor_numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
            self._tensor_paths.append(path)
        return self._tensor_numbers[id(tensor)]

    def _check_overlaps(self) -> None:
        """A view of a weight follows that weight, and at a site it would be a separate tensor."""
        state = self._state()
        for one, other in overlapping(dict(enumerate(self.tensors))):
            if one in state or other in state:
                raise Untraceable(
                    f"tensors '{self._tensor_paths[one]}' and '{self._tensor_paths[other]}' share memory but "
                    "are not one object (to tie them, assign the Parameter itself; if not, .clone() one)"
                )


class ExportInventory(Inventory):
    """Here a module only holds tensors, under a label. Export records what its forward and its hooks do."""

    version = EXPORTED

    def number_at(self, path: str) -> int:
        owner, _, name = path.rpartition(".")
        number = self._module_numbers[id(self.modules[-1].get_submodule(owner))]
        if number is None or name not in self.specs[number].slots:
            raise Untraceable(f"forward registers '{path}' (do that in __init__)")
        return self.specs[number].slots[name].tensor

    def _problem(self, module: nn.Module) -> str | None:
        if module._backward_hooks or module._backward_pre_hooks:
            return "has backward hooks, which are code (remove them; `clip_norm` clips gradients)"
        return None

    def _kind_and_settings(self, module: nn.Module, path: str) -> tuple[str, dict[str, Any]]:
        is_builtin = is_library(
            type(module).extra_repr.__module__
        )  # another's text may differ from run to run
        label = f"{type(module).__name__}({module.extra_repr() * is_builtin})"
        return BLOCK, {"class": " ".join(label.removesuffix("()").split())[:LONGEST_TEXT]}

    def _own_tensors(self, module: nn.Module) -> list[tuple[str, torch.Tensor, bool]]:
        return _registered_tensors(module)


def _is_global_hooks(name: str) -> bool:
    return name.startswith(("_global_forward", "_global_backward")) and name.endswith("_hooks")


def _registered_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor, bool]]:
    found = [
        *((name, tensor, True) for name, tensor in module._parameters.items()),
        *((n, tensor, n not in module._non_persistent_buffers_set) for n, tensor in module._buffers.items()),
    ]
    return [
        (name, tensor, persistent) for name, tensor, persistent in found if isinstance(tensor, torch.Tensor)
    ]


def _kind(module: nn.Module, is_root: bool) -> str:
    for cls in type(module).__mro__:
        if cls in _KINDS:
            return _KINDS[cls]
        if not vars(cls).keys() <= _HARMLESS_OVERRIDES | _CLASS_DETAILS:
            break  # a subclass with behaviour of its own is traced like any other module
    for kind, cls in CONTAINERS.items():
        same_forward = isinstance(module, cls) and (
            cls is not nn.Sequential or type(module).forward is cls.forward
        )
        if same_forward and (not is_root or kind in ROOTS):
            return kind
    return BLOCK


def _settings(kind: str, module: nn.Module, path: str) -> dict[str, Any]:
    if kind not in layers.LAYERS:
        return {}
    try:
        settings = {name: _plain(value) for name, value in layers.read_settings(kind, module).items()}
    except AttributeError as error:
        raise Untraceable(f"{layer_name(path)} is not as {kind} makes it: {error}") from error
    for name, value in settings.items():
        if not layers.is_setting(name, value):
            raise Untraceable(f"{layer_name(path)} has {name}={value!r}, which is not a plain setting")
    return settings


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _problem_with_any_module(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule) or type(module).__module__.startswith("torch._dynamo"):
        return "is compiled (pass the plain module)"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        return "is lazy and has no shapes yet (run one batch through the model first)"
    return None


def _problem_with_module(module: nn.Module) -> str | None:
    if parametrize.is_parametrized(module):
        return "has a parametrization, such as weight_norm or spectral_norm"
    tracks = vars(module).get("track_running_stats")
    if isinstance(module, nn.modules.batchnorm._NormBase) and bool(tracks) != (
        module.running_mean is not None
    ):
        return (
            "had its running statistics switched after it was made (pass track_running_stats to the "
            "constructor; or, to freeze them, call the layer's eval() in the model's own train())"
        )
    for name, value in vars(module).items():
        if name in _HOOK_REGISTRIES and value:
            return f"has {name.strip('_').replace('_', ' ')} (weight_norm and pruning add them too)"
        if name == "forward":
            return "has a forward that was set on the object, not in its class"
    builtin = next((cls for cls in type(module).__mro__ if cls in _KINDS), None)
    if builtin and not is_library(getattr(builtin.forward, "__globals__", {}).get("__name__")):
        return f"is a {builtin.__name__}, whose forward this program has replaced (write a subclass instead)"
    for name in _STATE_METHODS:
        if getattr(type(module), name) is not getattr(nn.Module, name):
            return f"has its own {name}()"
    return None


def problem_with_tensor(tensor: torch.Tensor) -> str | None:
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return f"is a {type(tensor).__name__}, not a plain tensor"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.dtype not in NAMES:
        return "is sparse, nested, quantised or of a rare dtype"
    if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
        return "has a gradient hook"
    if tensor.requires_grad and not isinstance(tensor, nn.Parameter):
        return "requires a gradient but is not a Parameter"
    return None
