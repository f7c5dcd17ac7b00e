"""A loss that is the user's own module or function. It travels as a graph, as the model does."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from secagg_fl.errors import SetupError
from secagg_fl.model import graph
from secagg_fl.model.graph.exporting.arguments import map_tensors
from secagg_fl.model.graph.rebuilding import only_graph_errors, with_attributes
from secagg_fl.model.graph.schema import require
from secagg_fl.model.state import copied_state, duplicate, run_on, trainable
from secagg_fl.text import listed

_ROWS = 5  # of made-up values


class _Caller(nn.Module):
    def __init__(self, loss: Callable[..., Any]) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, output: Any, target: Tensor) -> Any:
        return self.loss(output, target)

    def train(self, mode: bool = True) -> "_Caller":
        """A network inside a loss only compares, so it stays in eval mode."""
        return super().train(False)


def as_module(loss: Callable[..., Any]) -> nn.Module:
    if not isinstance(loss, nn.Module):
        return _Caller(loss).eval()
    return loss if graph.graph_of(loss) else _Caller(duplicate(loss)).eval()


class OwnLoss:
    """Calls it on copies of its tensors, so that nothing can pass from one example or task to the next."""

    def __init__(self, loss: Callable[..., Any], device: torch.device) -> None:
        self._module, self._device = as_module(loss).to(device), device
        self._has_tensors = bool(copied_state(self._module))

    def __call__(self, output: Any, target: Tensor) -> Tensor:
        output = with_attributes(map_tensors(output))
        target = self.fitted(output, target)
        return self._call(output, target)

    def fitted(self, output: Any, target: Tensor) -> Tensor:
        """Labels are [rows] or [rows, 1] by chance. They get the shape that the loss does not broadcast."""
        if not isinstance(output, Tensor) or {output.shape[1:], target.shape[1:]} != {(), (1,)}:
            return target
        # It is tried anew each time, since a kept answer could carry something from one example to the next.
        return target if self._tells_rows_apart(output, target) else target.reshape(output.shape)

    def _tells_rows_apart(self, output: Tensor, target: Tensor) -> bool:
        scores = torch.linspace(0.1, 0.9, _ROWS, dtype=output.dtype).view(-1, *output.shape[1:])
        labels = torch.tensor([0, 0, 1, 1, 1], dtype=target.dtype).view(-1, *target.shape[1:])
        with suppress(Exception), torch.no_grad():
            losses = [
                self._call(scores.to(self._device), t.to(self._device)) for t in (labels, labels.flip(0))
            ]
            return not torch.allclose(losses[0], losses[1])
        return False

    def _call(self, output: Any, target: Tensor) -> Tensor:
        if self._has_tensors:
            loss = run_on(self._module, copied_state(self._module), (output, target))
        else:
            loss = self._module(output, target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            gave = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ValueError(f"the loss gave {gave}. Have it return one number, the mean over the batch")
        return loss.reshape(())


def takes_classes(loss: Callable[..., Any]) -> bool:
    """Whether, of three scores in a row, it would raise that of the row's class."""
    with suppress(Exception), torch.random.fork_rng([]), torch.enable_grad():
        scores, classes = torch.full((_ROWS, 3), 0.3, requires_grad=True), torch.arange(_ROWS) % 3
        (gradient,) = torch.autograd.grad(OwnLoss(loss, scores.device)(scores, classes), scores)
        return torch.equal(gradient.argmin(1), classes)
    return False


def require_a_mean(loss: Callable[..., Any]) -> None:
    """At a site, this mistake could be told only in its log."""
    scores, labels, shapes = torch.full((_ROWS, 3), 0.3), torch.arange(_ROWS) % 2, []
    one, floats = scores[:, :1], labels.float()
    for trial in (
        (scores, labels),
        (scores, scores),
        (one, floats[:, None]),
        (one[:, 0], floats),
        (one, floats),
    ):
        with suppress(Exception), torch.random.fork_rng([]), torch.no_grad():
            shapes.append(as_module(loss)(*trial).shape[:1])
            if trial[1] is labels and shapes == [(_ROWS,)]:
                break  # it takes classes, so it would take a flat trial for one row's scores
    if set(shapes) == {(_ROWS,)}:
        raise SetupError("`loss` gives a value for each row. Have it return one number, their mean.")


def describe_loss(loss: Callable[..., Any], example: tuple[Any, Tensor] | None) -> tuple[bytes, bytes]:
    """Its graph, and the values of its tensors. `example` is an output and its labels."""
    module, arguments = as_module(loss).cpu(), None
    if type(loss).__module__ == "monai.losses.dice":
        raise SetupError(
            'MONAI\'s Dice losses cannot travel, since they turn a tensor into a list. Set loss = "dice" or '
            '"dice_ce", which equal its DiceLoss and DiceCELoss, and put the arguments in `loss_args`.'
        )
    if learnt := [name.removeprefix("loss.") for name in trainable(module)]:
        raise SetupError(
            f"`loss` has the trainable {listed(learnt)}, and the sites train only the model. Freeze them, or "
            'move the loss into the model and set loss = "model".'
        )
    if example:
        output = map_tensors(example[0], torch.detach)
        target = OwnLoss(loss, torch.device("cpu")).fitted(output, example[1])
        arguments = graph.Arguments({"output": output, "target": target}, 2)
    described = graph.describe(module, arguments, is_loss=True)
    if written := graph.changing_constants(described.graph, or_state=True):
        raise SetupError(
            f"`loss` writes to {listed(written)}, which would be lost after each batch. Move it into the "
            'model, and set loss = "model".'
        )
    tensors = module.state_dict() | described.constants
    return described.graph, safetensors.torch.save({n: t.contiguous().clone() for n, t in tensors.items()})


def rebuild_loss(encoded: bytes, values: bytes, limits: graph.Limits) -> nn.Module:
    """Raises GraphError."""
    module = graph.rebuild(encoded, limits).requires_grad_(False).eval()
    with only_graph_errors():
        require(graph.graph_of(module), "a loss has no forward of its own")
        given = safetensors.torch.load(values)
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            require(
                name in given and given[name].shape == tensor.shape, "a loss's tensors are not its graph's"
            )
            tensor.copy_(given[name])
    return module
