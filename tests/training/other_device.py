"""A stand-in for a GPU. Its tensors say that they are on the meta device, and hold real values.

Like a real one, it refuses to mix with the CPU's tensors. Like MPS, it has no float64.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
aten = torch.ops.aten
_MAY_MIX = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)


class There(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("this device has no float64")
        form = {"strides": values.stride(), "dtype": values.dtype, "device": DEVICE}
        made = torch.Tensor._make_wrapper_subclass(cls, values.shape, **form)
        made.held = values
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class OtherDevice(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _run(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_there = any(isinstance(tensor, There) for tensor in tensors)
    if is_there and func not in _MAY_MIX and any(t.ndim and t.device == CPU for t in tensors):
        raise RuntimeError(f"{func} got tensors on two devices")
    if kwargs.get("device"):
        is_there, kwargs = kwargs["device"] == DEVICE, kwargs | {"device": CPU}
    plain_args, plain_kwargs = tree_map_only(There, lambda tensor: tensor.held, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if func._schema.name.endswith("_") and result is not None:
        return args[0]
    return tree_map_only(torch.Tensor, There, result) if is_there else result
