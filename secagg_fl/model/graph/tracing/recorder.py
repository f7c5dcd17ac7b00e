"""Collects the nodes of one run of forward."""

import sys
import traceback
from collections import OrderedDict
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from secagg_fl.model.graph import operations
from secagg_fl.model.graph.schema import (
    CALL_LAYER,
    NAMES,
    READ_TENSOR,
    Node,
    Ref,
    SiteDevice,
    Spread,
    members,
)
from secagg_fl.model.graph.tracing import bytecode
from secagg_fl.model.graph.tracing.inventory import Inventory, problem_with_tensor
from secagg_fl.model.graph.tracing.proxy import Proxy, Starred, TensorProxy
from secagg_fl.model.graph.tracing.refusal import Untraceable, users_line

_FUNCTION_NAMES = {function: name for name, function in reversed(operations.FUNCTIONS.items())}
_NOT_OPERATIONS = (torch.device, torch._C._set_grad_enabled)
_PYTHON_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool}
_NOT_TENSORS = """
    shape dtype device ndim size dim ndimension numel nelement item len equal allclose
    chunk split tensor_split unbind meshgrid broadcast_tensors max min aminmax median kthvalue sort topk
    cummax cummin std_mean var_mean unique
"""
_NOT_TENSOR_NAMES = frozenset(_NOT_TENSORS.split())


class Recorder(TorchFunctionMode):
    """While it is entered, no torch function in this thread computes anything: each becomes a node."""

    def __init__(self, inventory: Inventory, inputs: int) -> None:
        super().__init__()
        self.inputs = [Proxy(self, number, is_tensor=True) for number in range(inputs)]
        self.nodes: list[Node] = []
        self.lines: list[str] = []
        self.loose: dict[int, torch.Tensor] = {}  # by the position of the node that reads it
        self.is_open = True
        self._inventory = inventory
        self._proxies: dict[int, TensorProxy] = {}
        self._starred: list[Starred] = []
        self._refusal: Untraceable | None = None
        self._autocast_state = _autocast_state()

    def line(self) -> str:
        return users_line(traceback.walk_stack(sys._getframe()))

    def refuse(self, reason: str) -> NoReturn:
        refusal = Untraceable(self.line() + reason)
        self._refusal = self._refusal or refusal  # remembered, in case a bare `except:` swallows it
        raise refusal

    def check(self) -> None:
        if self._refusal:
            raise self._refusal
        if self._starred:
            raise Untraceable(f"{self._starred[0].line}forward spreads a shape with * into Python code")

    def proxy_for(self, tensor: torch.Tensor) -> TensorProxy:
        if id(tensor) not in self._proxies:
            self._proxies[id(tensor)] = TensorProxy(self, tensor)
        return self._proxies[id(tensor)]

    def is_device(self, proxy: Proxy) -> bool:
        if proxy._is_tensor:
            return False
        return self.nodes[self._number(proxy) - len(self.inputs)].operation == "attribute.device"

    def spread(self, sequence: Proxy, frame: FrameType, call: int) -> object:
        self._starred.append(Starred(sequence, frame, call, self.line()))
        return self._starred[-1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if func in _NOT_OPERATIONS:
            return func(*args, **kwargs)
        if func in _FUNCTION_NAMES:
            return self.record(_FUNCTION_NAMES[func], *args, **kwargs)
        if func is torch._assert:
            return self.record("expect.true", args[0])
        if args and isinstance(args[0], torch.Tensor):
            proxy = self.proxy_for(args[0])
            if name == "__get__":
                return getattr(proxy, func.__self__.__name__)
            if "Tensor" in func.__qualname__:
                return getattr(proxy, name)(*args[1:], **kwargs)
        self.refuse(f"forward calls {name}, which is not among the allowed operations")

    def record(self, operation: str, /, *args: Any, **kwargs: Any) -> Proxy:
        kwargs = {name: value for name, value in kwargs.items() if name != "out" or value is not None}
        if forbidden := operations.FORBIDDEN_KEYWORDS & kwargs.keys():
            self.refuse(f"forward passes {min(forbidden)}=, which is not allowed")
        if "device" in kwargs:
            kwargs["device"] = SiteDevice()
        if operations.is_factory(operation, args, kwargs):
            if kwargs.get("dtype") is None and torch.get_default_dtype() != torch.float32:
                self.refuse("forward makes a tensor of the default dtype, which is float32 at the sites")
            if args and isinstance(args[0], np.ndarray):
                args = (torch.from_numpy(args[0].copy()), *args[1:])
                operation = "torch.as_tensor"
        number = self._add(operation, None, args, kwargs)
        return Proxy(self, number, _gives_tensor(operation, args), _pieces_in_result(operation, args))

    def call_layer(self, number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer = self._inventory.modules[number]
        if isinstance(layer, nn.Identity) and len(args) == 1 and not getattr(args[0], "_is_tensor", False):
            return args[0]  # it may be None, a tuple or a dict, and forward may look into it
        output = Proxy(self, self._add(CALL_LAYER, number, args, kwargs), is_tensor=True)
        if not _returns_several(layer):
            return output
        first, second = output[0], output[1]
        if isinstance(layer, nn.LSTM):
            return first, (second[0], second[1])
        if isinstance(layer, nn.MultiheadAttention):
            return first, second if kwargs.get("need_weights", args[4] if len(args) > 4 else True) else None
        return first, second

    def _add(self, operation: str, target: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        if not self.is_open:
            raise Untraceable(f"{self.line()}forward keeps a tensor from one call to the next")
        if _autocast_state() != self._autocast_state or torch.is_inference_mode_enabled():
            self.refuse("forward has an autocast or inference_mode block")
        plain_args = tuple(self._spread(arg) if type(arg) is Starred else self.plain(arg) for arg in args)
        plain_kwargs = {name: self.plain(value) for name, value in kwargs.items()}
        return self._append(Node(operation, target, plain_args, plain_kwargs, not torch.is_grad_enabled()))

    def _append(self, node: Node) -> int:
        self.nodes.append(node)
        self.lines.append(self.line())
        return len(self.inputs) + len(self.nodes) - 1

    def _spread(self, starred: Starred) -> Spread:
        frame = bytecode.calling_frame()
        if frame is not starred.frame or frame.f_lasti != starred.call:
            self.refuse("forward spreads a shape with * into Python code")
        self._starred.remove(starred)
        return Spread(self._number(starred.sequence))

    def plain(self, value: Any) -> Any:
        """A value of the user's code, as the graph holds it."""
        if isinstance(value, Proxy):
            return Ref(self._number(value))
        if isinstance(value, torch.Tensor):
            return self.plain(self.proxy_for(value))
        if isinstance(value, np.generic):
            value = value.item()
        kind = type(value)
        if value is None or kind in (bool, float, complex, str, SiteDevice):
            return value
        if kind is int and -(2**63) <= value < 2**63:
            return value
        if kind in (tuple, torch.Size):
            return tuple(map(self.plain, value))
        if kind in (list, range):
            return list(map(self.plain, value))
        if kind is slice:
            return slice(*map(self.plain, members(value)))
        if kind in (dict, OrderedDict) and all(type(key) in (str, int) for key in value):
            return {key: self.plain(item) for key, item in value.items()}
        if kind is torch.device:
            return SiteDevice()
        if kind is type and value in _PYTHON_DTYPES:
            return _PYTHON_DTYPES[value]
        if (value is ... or kind in (torch.dtype, torch.memory_format)) and value in NAMES:
            return value
        if kind is Starred:
            self.refuse("forward spreads a shape with * into a tuple or a list")
        self.refuse(f"forward passes or returns a {kind.__name__}, which is not plain data")

    def _number(self, proxy: Proxy) -> int:
        if proxy._recorder is not self:
            self.refuse("forward keeps a tensor from one call to the next")
        if proxy._number is not None:
            return proxy._number
        tensor = proxy._tensor
        target = self._inventory.number_of(tensor)
        if target is None:
            with torch._C.DisableTorchFunction():
                problem = problem_with_tensor(tensor)
            if isinstance(tensor, nn.Parameter):
                problem = "is a Parameter that the model has not registered (use nn.ModuleList for a list)"
            if problem:
                self.refuse(f"forward uses a tensor that {problem}")
            self.loose[len(self.nodes)] = tensor
        number = vars(proxy)["_number"] = self._append(Node(READ_TENSOR, target, (), {}, no_grad=False))
        return number


def _autocast_state() -> tuple[int, bool, bool]:
    """Counts a block for a device that this machine lacks, too, which torch would quietly switch off."""
    torch.autocast_increment_nesting()
    return (
        torch.autocast_decrement_nesting(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
    )


def _gives_tensor(operation: str, args: tuple[Any, ...]) -> bool:
    """A wrong guess cannot change what a model computes: code that relies on one gets an `expect` node."""
    family, _, name = operation.partition(".")
    if name in _NOT_TENSOR_NAMES or name.endswith("_with_indices") or family in ("math", "finfo"):
        return False
    if family == "python":
        operands = args[:1] if name == "getitem" else args
        return any(isinstance(operand, Proxy) and operand._is_tensor for operand in operands)
    return True


def _pieces_in_result(operation: str, args: tuple[Any, ...]) -> int | None:
    """How many pieces there are, for code that loops over them."""
    if len(args) < 2:
        return None
    if operation in ("torch.chunk", "Tensor.chunk") and type(args[1]) is int:
        return args[1]
    if operation in ("torch.split", "Tensor.split") and type(args[1]) in (list, tuple):
        return len(args[1])
    return None


def _returns_several(layer: nn.Module) -> bool:
    several = isinstance(layer, nn.RNNBase | nn.LSTMCell | nn.MultiheadAttention)
    return several or bool(vars(layer).get("return_indices"))
