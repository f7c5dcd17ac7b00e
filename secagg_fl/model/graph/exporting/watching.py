"""Runs forward for real, and refuses what torch.export would freeze or get wrong without a word."""

import gc
import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn

from secagg_fl.model.graph.exporting.arguments import Arguments
from secagg_fl.model.graph.tracing.python_state import Snapshot, reachable
from secagg_fl.model.graph.tracing.refusal import Untraceable, is_library, is_ours, users_line
from secagg_fl.model.graph.tracing.shadows import NOT_TORCHS_RANDOMNESS, no_custom_gradients
from secagg_fl.model.graph.tracing.tracer import changes_state, start_of_forward

_OWN_GRADIENT = (
    "forward calls a custom autograd.Function, whose backward is code (use torch's operations and detach(): "
    "`2 * x.detach() - x` reverses a gradient, and `x + (x.round() - x).detach()` passes one through)"
)
_CHECKPOINTING = "forward uses checkpointing, which the sites would not (turn it off, and use `accumulate`)"
_SEEDING = "forward seeds or resets torch's generator"
# By module and function.
_REFUSED = {
    ("torch.utils.checkpoint", "checkpoint"): _CHECKPOINTING,
    ("torch._tensor", "Tensor.register_hook"): "forward calls register_hook, and a hook is code",
    ("torch._tensor", "Tensor.backward"): "forward calls backward()",
    ("torch.autograd", "grad"): "forward calls autograd.grad()",
    ("torch.autograd.grad_mode", "inference_mode.__enter__"): "forward uses inference_mode (use no_grad)",
    ("torch.nn.utils.rnn", "pack_padded_sequence"): "forward packs sequences (leave them padded, and mask)",
    ("torch.random", "manual_seed"): _SEEDING,
    ("torch.random", "set_rng_state"): _SEEDING,
}
_ATOMS = (bool, int, float)


def check_forward(model: nn.Module, arguments: Arguments) -> None:
    """It calls the model twice. The first call may set things up, and the second must change nothing."""
    with _watching() as spaces:
        arguments.call(model)
    in_reach = [*(item for _, item in reachable(model)), *(v for s in spaces.values() for v in s.values())]
    generators = [np.random, *filter(_is_numpys, in_reach)]
    drawn, numbers, before = list(map(_state, generators)), _numbers(spaces, model), Snapshot(model)
    with _watching():
        arguments.call(model)
    if drawn != list(map(_state, generators)):
        raise Untraceable(f"{start_of_forward(model)}{NOT_TORCHS_RANDOMNESS}")
    now = _numbers(spaces, model)
    changed = before.first_change(same=_same_but_for_tensors)
    if changed := changed or next((name for name, value in numbers.items() if now.get(name) != value), None):
        raise changes_state(model, changed)


@contextmanager
def _watching() -> Iterator[dict[str, dict[str, Any]]]:
    """Sees each call that this thread makes. It yields the globals of the user's modules that ran."""
    spaces: dict[str, dict[str, Any]] = {}
    found: list[str] = []

    def see(frame: FrameType, event: str, called: Any) -> None:
        module, why = str(frame.f_globals.get("__name__")), None
        if event == "call":
            why = _REFUSED.get((module, frame.f_code.co_qualname))
            if not is_library(module) and not is_ours(frame):
                spaces[module] = frame.f_globals
        elif event == "c_call":
            is_random = isinstance(getattr(called, "__self__", None), random.Random)
            why = NOT_TORCHS_RANDOMNESS if is_random or module == "random" else None
        if why and not found and not _is_importing(frame):
            found.append(f"{users_line(traceback.walk_stack(frame))}{why}")

    def note_own_gradient(_: str) -> Any:
        found.append(f"{users_line(traceback.walk_stack(sys._getframe()))}{_OWN_GRADIENT}")

    earlier, was_collecting = sys.getprofile(), gc.isenabled()
    gc.disable()  # or its callbacks and other code's finalisers would pass for part of forward
    sys.setprofile(see)
    try:
        with no_custom_gradients(note_own_gradient):
            yield spaces
    finally:
        sys.setprofile(earlier)
        if was_collecting:
            gc.enable()
    if found:
        raise Untraceable(found[0])


def _is_importing(frame: FrameType) -> bool:
    """Whether forward, on its first call, is loading a module."""
    for outer, _ in traceback.walk_stack(frame):
        if is_ours(outer) or outer.f_code.co_name == "<module>":
            return not is_ours(outer)
    return False


def _is_numpys(item: object) -> bool:
    return issubclass(type(item), np.random.Generator | np.random.RandomState)


def _state(generator: Any) -> str:
    state = (
        generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state()
    )
    return repr(torch.utils._pytree.tree_map_only(np.ndarray, np.ndarray.tolist, state))


def _numbers(spaces: dict[str, dict[str, Any]], model: nn.Module) -> dict[str, str]:
    """The global and class variables that could count calls."""
    classes = {cls.__name__: vars(cls) for module in model.modules() for cls in type(module).__mro__}
    return {
        f"{owner}.{name}": repr(value)
        for owner, space in (*spaces.items(), *classes.items())
        for name, value in list(space.items())
        if type(value) in _ATOMS or type(value).__module__ == "itertools"
    }


def _same_but_for_tensors(before: Any, now: Any) -> bool:
    """A tensor that forward stores and reads again shows when the outputs are compared."""
    if isinstance(before, tuple | list) and type(before) is type(now):
        return len(before) == len(now) and all(map(_same_but_for_tensors, before, now))
    if isinstance(before, torch.dtype | torch.device | int | float | str):
        return bool(before == now)
    return before is now or (isinstance(before, torch.Tensor) and isinstance(now, torch.Tensor))
