"""Refuses models that would not train privately as their authors meant.

The guarantee does not rest on these checks, which a crafted model could pass: in per_sample_gradients.py,
no model ever sees two rows at once or keeps anything.
"""

import torch
from torch import Tensor, nn

from secagg_fl.model.batch import BY_POSITION, Binding
from secagg_fl.model.outputs import scores_in
from secagg_fl.model.state import copied_state, run_on

_PROBE_ROWS = 3


class NotPrivate(ValueError):
    """Its text says what to use instead, and holds nothing about any data."""


def check_private(
    model: nn.Module, example_inputs: list[Tensor] | None, binding: Binding = BY_POSITION
) -> None:
    """Of `example_inputs`, a batch of any size, only the shapes and types are used."""
    for name, layer in model.named_modules():
        if reason := _objection(layer):
            which = f"the layer {name!r:.100}" if name else "the model"
            raise NotPrivate(f"{which} ({type(layer).__name__}) cannot be trained privately: {reason}.")
    if example_inputs is not None:
        device = example_inputs[0].device
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            _probe(model, example_inputs, binding)


def made_up(like: Tensor, rows: int, seed: int = 0) -> Tensor:
    """Values that nearly every model takes: fractions, or else 0 and 1."""
    values = torch.rand((rows, *like.shape[1:]), generator=torch.Generator().manual_seed(seed))
    return (values if like.is_floating_point() else values.round()).to(like)


def _objection(layer: nn.Module) -> str | None:
    if isinstance(layer, torch.jit.ScriptModule | nn.DataParallel):
        return "torch cannot run it on copies of its weights. Use the plain module"
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        return "BatchNorm mixes the examples of a batch. Use GroupNorm or LayerNorm instead"
    if getattr(layer, "track_running_stats", False):
        return "its running statistics get no noise. Set track_running_stats=False, or use GroupNorm instead"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
        return "max_norm rewrites the entries that were looked up. Leave it out, and normalise the output"
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in layer.parameters(recurse=False)):
        return "a hook on its parameter would not run. Do that in forward, as by multiplying with a mask"
    return None


def _probe(model: nn.Module, like: list[Tensor], binding: Binding) -> None:
    """Holds one row still and changes the others: its output must stay, and so must the model's state."""
    inputs = [made_up(tensor, _PROBE_ROWS) for tensor in like]
    if (first := _run(model, inputs, binding)) is None:
        return  # training says why the model does not fit
    output, state = first
    drawn = torch.get_rng_state()
    for held in (0, _PROBE_ROWS - 1):  # both ends, since a recurrent layer mixes in one direction
        changed = [made_up(t, _PROBE_ROWS, 1) if t.is_floating_point() else (t == 0).to(t) for t in inputs]
        for new, old in zip(changed, inputs, strict=True):
            new[held] = old[held]
        second = _run(model, changed, binding)
        if second is None or not torch.equal(drawn, torch.get_rng_state()):
            continue  # RReLU draws by value, so its outputs cannot be compared
        other_output, other_state = second
        if output.shape[:1] != (_PROBE_ROWS,) or not _same(output[held], other_output[held]):
            raise NotPrivate(
                "the model cannot be trained privately: it mixes the examples of a batch. Reduce and "
                "normalise within each example (GroupNorm or LayerNorm, never over axis 0), and give "
                "attention and recurrent layers batch_first=True."
            )
        for name, tensor in state.items():
            if not _same(tensor, other_state[name]):
                raise NotPrivate(
                    f"the model cannot be trained privately: its forward writes data into {name!r:.100}, "
                    "where it gets no noise. Learn a parameter instead, or use GroupNorm or LayerNorm."
                )


def _run(model: nn.Module, inputs: list[Tensor], binding: Binding) -> tuple[Tensor, dict[str, Tensor]] | None:
    device, state = inputs[0].device, copied_state(model)
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(0)  # the same dropout each time
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not parameter.any():  # zeros would hide what comes before them
            state[name].uniform_(-0.1, 0.1)
    try:
        output = scores_in(run_on(model, state, *binding.arguments([tensor.clone() for tensor in inputs])))
    except Exception:
        return None
    return (output, state) if output.ndim else None


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True)
