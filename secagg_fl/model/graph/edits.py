"""Notices what a site's code does to a rebuilt model that its programs cannot follow.

They call only the built-in layers. The forward of every module between those and the root is written out.
"""

import warnings
from typing import Any

from torch import nn

from secagg_fl.model.graph import layers
from secagg_fl.model.graph.schema import BLOCK, Graph, Path

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_WAY_OUT = "or have each site build the model itself, by `site_model`"


class EditWatch:
    """Raises where an edit would be lost, and warns where it may be. It holds paths, so it serves a copy."""

    def __init__(self, graph: Graph, classes: dict[str, type[nn.Module]]) -> None:
        self.doubts: set[str] = set()
        self.graph, self._classes = graph, classes
        train, evaluate = graph.programs["train"], graph.programs["eval"]
        self._tests_mode = (train.nodes, train.output) != (evaluate.nodes, evaluate.output)
        self._contrary = {True: set(train.contrary), False: set(evaluate.contrary)}

    def __deepcopy__(self, memo: object) -> "EditWatch":
        return self

    def check(self, root: nn.Module, mode: bool) -> None:
        self._visit(root, len(self.graph.modules) - 1, (), mode, {})

    def _visit(self, module: Any, number: int, path: Path, mode: bool, seen: dict[int, nn.Module]) -> None:
        spec = self.graph.modules[number]
        if number in seen:
            if seen[number] is not module:
                raise _lost(path, "was replaced in only one of the places that share it", "Replace it in all")
            return
        seen[number] = module
        if spec.kind in layers.LAYERS:
            return
        own, is_users = vars(module) if module is not None else {}, spec.kind == BLOCK
        if path and (type(module) is not self._classes[spec.kind] or "forward" in own):
            raise _lost(path, "was replaced", "Replace only built-in layers")
        if path and any(own[hooks] for hooks in HOOKS):
            raise _lost(path, "has a hook", "Put the hook on a built-in layer or on the whole model")
        if not is_users and list(module._modules) != list(spec.children):
            raise _lost(path, "has gained or lost a layer", "Do that before the model is sent")
        if is_users and self._tests_mode and module.training != (mode != (number in self._contrary[mode])):
            self._doubt(
                f"{_name(path)} has a mode of its own, but tests of self.training follow the whole model's. "
                "Set it in the model's own train()"
            )
        for name, value in own.items():
            if type(value) in (bool, int, float, str) and name != "training" and not name.startswith("_"):
                self._doubt(f"{_name((*path, name))} was assigned, which forward cannot see. Use a buffer")
        for name, child in spec.children.items():
            self._visit(module._modules.get(name), child, (*path, name), mode, seen)

    def _doubt(self, text: str) -> None:
        if (text := f"{text}, {_WAY_OUT}") not in self.doubts:
            self.doubts.add(text)
            warnings.warn(text, stacklevel=1)


def _lost(path: Path, what: str, fix: str) -> RuntimeError:
    return RuntimeError(
        f"{_name(path)} {what}, which a model that was sent as data cannot follow. {fix}, {_WAY_OUT}"
    )


def _name(path: Path) -> str:
    return ascii(".".join(("model", *path)))
