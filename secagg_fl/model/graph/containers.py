"""The modules that hold a rebuilt model's layers and tensors, in place of the user's own classes."""

from collections import OrderedDict
from typing import Any, Self

from torch import nn

from secagg_fl.model.graph.interpreter import Interpreter


class Block(nn.Module):
    """Stands where a module of the user's own class was. Its forward is part of the root's program."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "this part of a rebuilt model cannot be called alone: call the whole model or a built-in layer, "
            "or use `site_model`"
        )


class RebuiltModel(nn.Module):
    """The root, which runs the program of its current mode."""

    def __init__(self, train: Interpreter, evaluate: Interpreter) -> None:
        super().__init__()
        self._interpreters = {True: train, False: evaluate}
        self._trains = True  # `training` may be contrary, like any other module's

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._interpreters[self._trains].run(self, args, kwargs)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._trains = mode
        self._interpreters[mode].set_contrary_modes(self, mode)
        return self


class RebuiltSequential(RebuiltModel, nn.Sequential):
    """A root that can be indexed, as the original could."""

    def __getitem__(self, index: slice | int) -> Any:
        if isinstance(index, slice):
            return nn.Sequential(OrderedDict(list(self._modules.items())[index]))
        return super().__getitem__(index)


BLOCK = "Module"
CONTAINERS: dict[str, type[nn.Module]] = {
    BLOCK: Block,
    "Sequential": nn.Sequential,
    "ModuleList": nn.ModuleList,
    "ModuleDict": nn.ModuleDict,
    "ParameterList": nn.ParameterList,
    "ParameterDict": nn.ParameterDict,
}
ROOTS: dict[str, type[RebuiltModel]] = {BLOCK: RebuiltModel, "Sequential": RebuiltSequential}
