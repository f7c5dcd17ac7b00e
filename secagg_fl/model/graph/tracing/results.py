"""What can be told about an operation's result without running it.

A wrong guess here cannot change what a model computes: code that relies on one gets an `expect` node.
"""

from typing import Any

from torch import nn

from secagg_fl.model.graph.tracing.proxy import Proxy

_NOT_TENSORS = """
    shape dtype device ndim size dim ndimension numel nelement item len equal allclose
    chunk split tensor_split unbind meshgrid broadcast_tensors max min aminmax median kthvalue sort topk
    cummax cummin std_mean var_mean unique
"""
_NOT_TENSOR_NAMES = frozenset(_NOT_TENSORS.split())


def is_tensor(operation: str, args: tuple[Any, ...]) -> bool:
    family, _, name = operation.partition(".")
    if name in _NOT_TENSOR_NAMES or name.endswith("_with_indices") or family in ("math", "finfo"):
        return False
    if family == "python":
        operands = args[:1] if name == "getitem" else args
        return any(isinstance(operand, Proxy) and operand._is_tensor for operand in operands)
    return True


def length(operation: str, args: tuple[Any, ...]) -> int | None:
    """How many pieces there are, for code that loops over them."""
    if len(args) < 2:
        return None
    if operation in ("torch.chunk", "Tensor.chunk") and type(args[1]) is int:
        return args[1]
    if operation in ("torch.split", "Tensor.split") and type(args[1]) in (list, tuple):
        return len(args[1])
    return None


def returns_several(layer: nn.Module) -> bool:
    several = isinstance(layer, nn.RNNBase | nn.LSTMCell | nn.MultiheadAttention)
    return several or bool(vars(layer).get("return_indices"))
