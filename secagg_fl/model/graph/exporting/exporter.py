"""Exports a model in each mode, with as many sizes left free as it allows."""

import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from secagg_fl.model.graph.exporting.arguments import Arguments, map_tensors, tensors_in
from secagg_fl.model.graph.exporting.translation import Translation, is_free
from secagg_fl.model.graph.exporting.watching import check_forward
from secagg_fl.model.graph.schema import Program
from secagg_fl.model.graph.tracing.inventory import ExportInventory
from secagg_fl.model.graph.tracing.refusal import Untraceable, users_line
from secagg_fl.model.state import duplicate

_MOST_TERMS = 150  # in the formula of one size. Past that, torch takes minutes to simplify them
_DEPENDS_ON_VALUES = (
    "forward branches on the values in a tensor, or takes a size from them (use torch.where or a mask, and "
    "pad sequences in place of packing them)"
)


def export(inventory: ExportInventory, example: Arguments) -> dict[str, Program]:
    """Tensors that only forward knows of are added to the inventory."""
    model, example = duplicate(inventory.modules[-1]).cpu(), example.with_rows(2)
    modes = {"train": example, "eval": example}
    for mode in modes:
        model.train(mode == "train")
        with explaining("it failed on the `example`"):
            check_forward(model, example)
    if example.label:
        with suppress(Exception):  # a model that cannot do without its labels
            example.without_label().call(model)
            modes["predict"] = example.without_label()
    programs, free = {}, True
    for mode, arguments in modes.items():
        model.train(mode == "train")
        if free:
            with suppress(Exception):
                programs[mode] = _program(inventory, model, arguments, free_sizes=True)
        if mode not in programs:
            with explaining("torch.export failed"):
                programs[mode], free = _program(inventory, model, arguments, free_sizes=False), False
    return programs


def _program(inventory: ExportInventory, model: nn.Module, arguments: Arguments, free_sizes: bool) -> Program:
    outputs: list[Any] = []
    flat, dim = _Flat(model, arguments, outputs.append), torch.export.Dim
    tensors = tuple(tensor.clone() for _, tensor in tensors_in(arguments.values))
    shapes = [dict.fromkeys(range(t.ndim if free_sizes else min(t.ndim, 1)), dim.AUTO) for t in tensors]
    exported = torch.export.export(flat, tensors, dynamic_shapes=(tuple(shapes),), strict=False)

    def number_of(name: str, constant: Tensor | None) -> int:
        if constant is not None:
            return inventory.add_constant(constant)
        return inventory.number_at(name.removeprefix("model."))

    modules = {path: number for number, path in enumerate(inventory.paths)}
    return Translation(number_of, modules).program(exported, arguments, outputs[-1])


class _Flat(nn.Module):
    """Takes and gives a flat row of tensors, so that export need not know the classes around them."""

    def __init__(self, model: nn.Module, arguments: Arguments, note_output: Callable[[Any], None]) -> None:
        super().__init__()
        # As functions, since export takes any tensor that it finds for a constant, and undoes assignments.
        self.model, self._with_tensors, self._note_output = model, arguments.with_tensors, note_output

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        with _ShortFormulas():
            output = map_tensors(self._with_tensors(tensors).pass_to(self.model))
        if not (results := [tensor for _, tensor in tensors_in(output)]):
            raise Untraceable("forward returns no tensor")
        if any(len(tensor.shape) and not is_free(tensor.shape[0]) for tensor in tensors):
            raise Untraceable(f"{_fixed_at(tensors)}forward works for only one batch size")
        self._note_output(output)
        return results


class _ShortFormulas(TorchFunctionMode):
    """Gives up on free sizes by a count, and not by the clock, so that a model always gets one graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for size in result.shape if isinstance(result, Tensor) else ():
            if isinstance(size, torch.SymInt) and _terms(size.node._expr) > _MOST_TERMS:
                raise ValueError("its sizes are too intricate to be left free")
        return result


def _terms(expression: Any) -> int:
    return 1 + sum(map(_terms, expression.args))


def _fixed_at(tensors: tuple[Any, ...]) -> str:
    for size in (tensor.shape[0] for tensor in tensors if tensor.ndim):
        if isinstance(size, torch.SymInt) and not is_free(size):
            frame = size.node.shape_env.replacements_slocs[size.node._expr].framework_loc
            return f"{frame.filename}, line {frame.lineno}: "
    return ""


@contextmanager
def explaining(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        why = f"{what} with {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        raise Untraceable(line + (_DEPENDS_ON_VALUES if "DataDependent" in why else why)) from error


@contextmanager
def undisturbed() -> Iterator[None]:
    """Quiet, on one path through torch's layers, and leaving the generator as it was."""
    with ExitStack() as stack:
        for block in (torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(block)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stderr(io.StringIO()))  # a failed export prints its graph
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # A distribution checks its arguments by a branch on their values.
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        Distribution.set_default_validate_args(False)
        yield
