"""Each example's own gradient, such that no model can let one row change another's.

- An example runs as a batch of one, on copies of all tensors that the model could write to.
- Many run at once under `vmap` only if no value can make the forward pass raise. A row that could fail
  its neighbours, or send them down a path that rounds differently, would move more than its own share.
- That choice, and the size of a chunk, come from made-up inputs and never from the data.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import grad, vmap

from secagg_fl.model.batch import BY_POSITION, Binding
from secagg_fl.model.graph import graph_of, read_only_tensors
from secagg_fl.model.losses import IGNORED_LABEL, Loss
from secagg_fl.model.outputs import scores_in
from secagg_fl.model.state import run_on, trainable
from secagg_fl.privacy.inspection import Inspection
from secagg_fl.training.batches import in_precision

_MAX_VALUES = 1 << 25  # in a chunk's gradients and activations
_LARGEST_CHUNK, _SMALLEST_CHUNK = 64, 4

Example = Sequence[Tensor]  # the inputs, then the labels; each with a batch axis


class PerSampleGradients:
    """Gives each example's gradient, alone or for a chunk of them at once."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        class_weights: Tensor | None,
        binding: Binding = BY_POSITION,
        precision: str | None = None,
    ) -> None:
        self._binding, self._precision = binding, precision
        self._model, self._loss, self._class_weights = model, loss, class_weights
        self.trainable = trainable(model)
        named = (*model.named_parameters(), *model.named_buffers())
        self._fixed = {name: tensor for name, tensor in named if name not in self.trainable}
        # Under adapters, copying the frozen weights would take longer than training.
        self._needs_no_copy = (
            read_only_tensors(graph) & self._fixed.keys() if (graph := graph_of(model)) else set()
        )
        self._kernel_format = torch.preserve_format

    def chunk_size(self, made_up: Example, wanted: int) -> int:
        """How many examples `together` should take, or 0. Raises if the model cannot take this one."""
        self.alone(made_up)
        state, (*inputs, labels) = self._copies(self.trainable), (tensor.clone() for tensor in made_up)
        with Inspection() as seen:
            output = self._output(state, inputs)
            if self._loss.takes_output:  # unlike the built-in ones, such a loss may raise on a label
                self._loss.of_output(output, labels)
        values = seen.values + sum(parameter.numel() for parameter in self.trainable.values())
        size = min(wanted, _LARGEST_CHUNK, _MAX_VALUES // values)
        if seen.may_raise or size < _SMALLEST_CHUNK:
            return 0
        # Channels-last kernels make convolution and pooling faster, but a view() may not take their output.
        for kernel_format in (torch.channels_last, torch.preserve_format):
            self._kernel_format = kernel_format
            with suppress(Exception):  # nor does vmap take every operation
                self.together([torch.cat([tensor] * size) for tensor in made_up])
                return size
        return 0

    def alone(self, example: Example) -> list[Tensor]:
        """For each trainable parameter its gradient, under a batch axis of one."""
        leaves = {name: parameter.detach().requires_grad_() for name, parameter in self.trainable.items()}
        with torch.enable_grad():
            loss = self._loss_of(leaves, *example)
        if not loss.requires_grad:
            return [torch.zeros_like(leaf)[None] for leaf in leaves.values()]
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        return [gradient.to_dense()[None] for gradient in gradients]

    def together(self, examples: Example) -> list[Tensor]:
        values = {
            name: p.detach().to(memory_format=self._kernel_format) if p.ndim == 4 else p.detach()
            for name, p in self.trainable.items()
        }
        each = vmap(grad(self._loss_of), (None, *[0] * len(examples)), randomness="different")
        with warnings.catch_warnings(action="ignore"):  # about operations that vmap runs in a loop
            return list(each(values, *(tensor.unsqueeze(1) for tensor in examples)).values())

    def _copies(self, trainable: dict[str, Tensor] | dict[str, nn.Parameter]) -> dict[str, Tensor]:
        return {
            n: t if n in self._needs_no_copy else t.clone() for n, t in {**trainable, **self._fixed}.items()
        }

    def _output(self, state: dict[str, Tensor], inputs: Sequence[Tensor]) -> object:
        forward = partial(run_on, self._model, state, *self._binding.arguments(inputs))
        return in_precision(forward, self._precision, inputs[0].device)

    def _loss_of(self, trainable: dict[str, Tensor], *example: Tensor) -> Tensor:
        """Not a number where the loss function would have raised."""
        *inputs, labels = (tensor.clone() for tensor in example)
        given = self._output(self._copies(trainable), inputs)
        if self._loss.takes_output:
            return self._loss.of_output(given, labels)
        kind = self._loss.for_scores(output := scores_in(given))
        if kind.output == "classes":
            output = torch.atleast_2d(output)  # a bare squeeze() takes the batch axis too
            if labels.shape != output.shape:
                return self._class_loss(output, labels)
        output, target = kind.align(output, labels)
        if kind.output == "value":
            return kind.of(output, target)
        fits = (target >= 0) & (target <= 1)
        if kind.output == "probability":
            fits = fits & (output >= 0) & (output <= 1)
        loss = kind.of(output.where(fits, 0.5), target.to(output.dtype).where(fits, 0.5))
        loss = loss + 0 * output.sum()  # so that the NaN reaches the gradient, and the site's log says so
        return _only_if(fits, loss if self._class_weights is None else loss / self._class_weights.mean())

    def _class_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        whole = (labels.long() == labels).all()
        output, target = self._loss.align(output, labels.long())
        known, ignored = (target >= 0) & (target < output.shape[1]), target == IGNORED_LABEL
        loss = self._loss.function(output, target.where(known, IGNORED_LABEL))
        if (weights := self._class_weights) is not None:
            # The loss divides by the weights of the batch's labels, which for one example undoes them.
            own = weights[target.where(known, 0)] * known
            loss = loss * own.sum() / known.sum() / weights.mean()
        return _only_if(whole & (known | ignored), loss)


def _only_if(holds: Tensor, loss: Tensor) -> Tensor:
    return loss * torch.where(holds.all(), 1.0, torch.nan)
