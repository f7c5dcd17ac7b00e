"""Runs the original and the model that a site would build side by side, on batches that export never saw."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from secagg_fl.model.graph.exporting.arguments import Arguments, map_tensors, tensors_in
from secagg_fl.model.graph.exporting.exporter import explaining
from secagg_fl.model.graph.guarded import OtherSizes
from secagg_fl.model.graph.schema import Graph
from secagg_fl.model.graph.tracing.refusal import Untraceable
from secagg_fl.model.graph.tracing.tracer import start_of_forward
from secagg_fl.model.state import duplicate

Observed = dict[str, dict[str, Tensor]]
_TOLERANCE = 1e-4  # of the largest value; kernels round differently


def compare(model: nn.Module, rebuilt: nn.Module, graph: Graph, example: Arguments) -> None:
    """The calls follow each other, so whatever the original remembers from one to the next shows too."""
    original = duplicate(model).cpu()
    torch.manual_seed(0)
    for parameter in original.parameters():
        if parameter.is_floating_point() and not parameter.any():  # as in LoRA, it would hide gradients
            parameter.detach().normal_(0, 0.02)
    rebuilt.load_state_dict(original.state_dict())
    for mode in graph.programs:
        original.train(mode == "train")
        rebuilt.train(mode == "train")
        for trial in _trials(example.without_label() if mode == "predict" else example, graph, mode):
            where = f"in {'train' if mode == 'train' else 'eval'} mode, on {trial.name},"
            with torch.set_grad_enabled(trial.has_gradients), explaining(f"{where} it failed"):
                difference = _difference(original, rebuilt, trial)
            if difference:
                raise Untraceable(
                    f"{start_of_forward(original)}{where} the exported forward {difference}. Most likely "
                    f"{trial.likely_cause}"
                )


class _Trial(NamedTuple):
    name: str
    batch: Arguments
    likely_cause: str
    has_gradients: bool
    must_run: bool = True


def _trials(example: Arguments, graph: Graph, mode: str) -> Iterator[_Trial]:
    trains = mode == "train"
    yield _Trial("a batch of three", example.with_rows(3), "it depends on Python state or the clock", True)
    if not trains:
        yield _Trial("a batch of two", example.with_rows(2), "it tests whether gradients are on", False)
    yield _Trial("a batch of one", example.with_rows(1), "a batch of one takes another branch", trains, False)
    free = [node.args[4] for node in graph.programs[mode].nodes if node.operation == "expect.input"]
    if any(axis for axes in free for axis in axes):
        each = iter(free)
        larger = example.with_rows(2).map(lambda tensor: _enlarged(tensor, next(each)))
        yield _Trial("other sizes", larger, "it turns a size into a plain number", trains, False)


def _difference(original: nn.Module, rebuilt: nn.Module, trial: _Trial) -> str | None:
    try:
        expected = _observe(original, trial.batch)
    except Exception:
        if trial.must_run:
            raise
    else:
        try:
            return _first_difference(expected, _observe(rebuilt, trial.batch))
        except Exception as error:
            if trial.name != "other sizes" or not isinstance(error, OtherSizes):
                return f"fails ({error!r:.200})"
    # The original cannot, as BatchNorm on one row, or a site would refuse these sizes in so many words.
    rebuilt.load_state_dict(original.state_dict())
    return None


def _enlarged(tensor: Tensor, free: tuple[int, ...]) -> Tensor:
    """By half, but for an axis of a few values, which is more likely one of channels."""
    for axis in (axis for axis in free if axis and tensor.shape[axis] > 4):
        tensor = torch.cat([tensor, tensor.narrow(axis, 0, tensor.shape[axis] // 2)], axis)
    return tensor


def _observe(model: nn.Module, batch: Arguments) -> Observed:
    model.zero_grad()
    torch.manual_seed(1)
    outputs = {".".join(map(str, place)): t for place, t in tensors_in(map_tensors(batch.call(model)))}
    ramps = [
        t.real * torch.linspace(-1, 2, t.numel()).view(t.shape) for t in outputs.values() if t.requires_grad
    ]
    with suppress(IndexError):  # nothing needs a gradient
        sum((ramp.sum() for ramp in ramps[1:]), ramps[0].sum()).backward()
    gradients = {
        name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    state = model.state_dict(keep_vars=True)
    buffers = {name: tensor for name, tensor in state.items() if not isinstance(tensor, nn.Parameter)}
    return {"output": outputs, "gradient of": gradients, "buffer": buffers}


def _first_difference(expected: Observed, actual: Observed) -> str | None:
    for kind, tensors in expected.items():
        if tensors.keys() != actual[kind].keys():
            return f"gives the outputs {list(actual[kind])} for {list(tensors)}"
        # A gradient that is zero in theory is all rounding, so the others set its scale.
        floor = max(map(_largest, tensors.values()), default=0) / 100 if kind == "gradient of" else 0
        for name, tensor in tensors.items():
            other = actual[kind][name]
            rounding = 8 * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
            allowed = max(_TOLERANCE, rounding) * max(_largest(tensor), floor)
            is_alike = (other.shape, other.dtype) == (tensor.shape, tensor.dtype)
            if not is_alike or not torch.allclose(other, tensor, rtol=0, atol=allowed, equal_nan=True):
                return f"gives another {kind} {name!r}".removesuffix(" ''")
    return None


def _largest(tensor: Tensor) -> float:
    if not tensor.numel() or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    sizes = tensor.detach().abs()
    return float(sizes.where(sizes < 1e30, 0).max())  # without NaN, and a mask's stand-in for infinity
