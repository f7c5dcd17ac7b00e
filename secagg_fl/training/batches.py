"""A batch's way through the model and the loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import TensorDataset

from secagg_fl.data.datasets import Dataset
from secagg_fl.model.batch import Batch, Binding, InputTypes, ModelDataMismatch, collate
from secagg_fl.model.config import loss_of
from secagg_fl.model.graph.exporting.arguments import map_tensors
from secagg_fl.model.losses import BadLabels, whole_labels
from secagg_fl.model.outputs import scores_in
from secagg_fl.training.augmentation import augment_together
from secagg_fl.training.devices import on_device
from secagg_fl.training.labels import (
    Doubt,
    doubts_about,
    held_labels,
    mean_weight,
    repeats_the_input,
    stays_behind,
)
from secagg_fl.training.task import Cancelled, Task

_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


class LabelMismatch(ModelDataMismatch):
    """A label is none that the loss takes."""


def in_precision(forward: Callable[[], Any], precision: str | None, device: torch.device) -> Any:
    """The loss is worked out in 32 bits."""
    if precision is None:
        return forward()
    with torch.autocast(device.type, dtype := _PRECISIONS[precision]):
        return map_tensors(forward(), lambda tensor: tensor.float() if tensor.dtype == dtype else tensor)


class BatchResult(NamedTuple):
    """A batch that has been through the model and the loss."""

    objective: torch.Tensor  # what training descends
    output: torch.Tensor
    target: torch.Tensor  # aligned, but with the values that the site stored
    positions: int
    loss_per_position: float
    weight_per_position: float  # 1, but for class weights and skipped labels
    stored: torch.Tensor  # the labels, not aligned
    share: float  # what the objective weighs, among the batches of one step

    @property
    def classes(self) -> int:
        return self.output.shape[1:2].numel()


@dataclass
class BatchTotals:
    """What a task's batches showed. A loss is torch's numerator and denominator, so that it can be pooled."""

    rows: int = 0
    loss_by_row: tuple[float, float] = (0.0, 0.0)  # a row counts as one however long it is, as in release 0.2
    loss_by_label: tuple[float, float] = (0.0, 0.0)
    mean_weight: float | None = None  # of all the site's labels, once training has met one that is not 1
    has_long_labels: bool = False  # with an axis besides the batch's
    has_keys: bool = False  # the examples are dicts
    doubts: set[Doubt] = field(default_factory=set)

    def add(self, batch: BatchResult) -> None:
        def plus(sums: tuple[float, float], size: int) -> tuple[float, float]:
            return sums[0] + size * batch.loss_per_position, sums[1] + size * batch.weight_per_position

        self.rows += len(batch.target)
        self.loss_by_row = plus(self.loss_by_row, len(batch.target))
        self.loss_by_label = plus(self.loss_by_label, batch.positions)


class BatchRunner:
    """Takes rows of one dataset through the model and the loss."""

    def __init__(
        self, model: nn.Module, dataset: Dataset, task: Task, stand_in: nn.Module | None = None
    ) -> None:
        """`stand_in` is called in place of the model."""
        self.model, self._called, self._dataset, self.task = model, stand_in or model, dataset, task
        self.loss = loss_of(task.config, task.device)
        self.findings = BatchTotals()
        self.binding = Binding()  # as of the first batch
        self._types: InputTypes | None = None

    def run(self, rows: torch.Tensor) -> BatchResult:
        return self._run(self._load(rows))

    def try_on(self, batch: Batch) -> BatchResult:
        """Unlike training, it never goes through all the labels to weigh them."""
        self.findings.mean_weight = 1
        return self._run(batch)

    def _run(self, batch: Batch) -> BatchResult:
        precision = self.task.config.precision if self.model.training else None
        with _fitting(batch):
            given = in_precision(
                lambda: self.binding.call(self._called, batch.inputs), precision, self.task.device
            )
            if self.loss.output is None:
                rows, objective = len(batch.target), self._whole_loss(given, batch)
                return BatchResult(
                    objective, objective, batch.target, rows, objective.item(), 1, batch.target, rows
                )
            self.loss = self.loss.for_scores(scores := scores_in(given))
            output, target = self._aligned(scores, batch)
            self.loss.check(target, output.shape[1:2].numel())
            return self._result(given, batch, output, target)

    def _whole_loss(self, given: object, batch: Batch) -> torch.Tensor:
        return self.loss.of_output(given, on_device(batch.target, self.task.device))

    def check_labels(self, dataset: Dataset, like: BatchResult) -> None:
        """All that are held in memory, against an output like this one."""
        if (labels := held_labels(dataset)) is None or self.loss.output in ("value", None):
            return
        with _fitting(Batch([], labels)):
            if self.loss.is_binary or like.target.is_floating_point():
                self.loss.check(labels.float(), like.classes)
            else:
                self.loss.check(whole_labels(self.loss.labels(labels)), like.classes)

    def fetch(self, rows: torch.Tensor) -> Batch:
        """On the model's device, in its types, and augmented while it trains."""
        batch = self._load(rows)
        return Batch(batch.inputs, on_device(batch.target, self.task.device))

    def _load(self, rows: torch.Tensor) -> Batch:
        """The labels stay off the device, since they are not checked yet."""
        if self.task.cancelled():
            raise Cancelled
        collated = self._collate(rows)
        self._types = self._types or self._bind(collated)
        batch = self.binding.split(collated)
        batch = Batch(
            self._types.cast([on_device(tensor, self.task.device) for tensor in batch.inputs]), batch.target
        )
        if self.task.config.augment and self.model.training:
            with _fitting(batch):
                return Batch.of(augment_together(batch.tensors, self.task.config.augment))
        return batch

    def _bind(self, collated: object) -> InputTypes:
        config = self.task.config
        self.binding = Binding.of(self.model, collated, config.label_key, config.loss == "model")
        self.findings.has_keys = isinstance(collated, dict)
        if self.binding.unused:
            self.findings.doubts.add(Doubt.UNUSED_KEYS)
        if self.binding.label is None:
            self.loss = self.loss._replace(output=None)
        return InputTypes(self._called, self.binding)

    def _collate(self, rows: torch.Tensor) -> object:
        if type(self._dataset) is TensorDataset:
            return [tensor.index_select(0, rows.to(tensor.device)) for tensor in self._dataset.tensors]
        return collate([self._dataset[row] for row in rows.tolist()])

    def _aligned(self, given: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        loss, images = self.loss, batch.inputs[0]
        output, target = loss.align(given, batch.target)
        if batch.target.ndim == 1:
            return output, target
        self.findings.has_long_labels = True
        self.findings.doubts.update(doubts_about(loss, given, batch.target, target))
        if repeats_the_input(loss, images, batch.target):
            self.findings.doubts.add(Doubt.UNSHIFTED)
        if self.task.config.augment and self.model.training and stays_behind(loss, images, batch.target):
            self.findings.doubts.add(Doubt.UNMOVED)
        if loss.is_binary and loss.class_axis is None and target.ndim > 2:
            if 1 not in (target.shape[1], target.shape[-1]) and target.shape[-2:] != images.shape[-2:]:
                self.findings.doubts.add(Doubt.AXIS)
            elif target.ndim == 3:  # a mask or a signal, of one label
                return output.unsqueeze(1), target.unsqueeze(1)
        return output, target

    def _result(self, given: object, batch: Batch, output: torch.Tensor, target: torch.Tensor) -> BatchResult:
        loss, is_training = self.loss, self.model.training
        weight, positions = loss.denominator(target)
        is_weighted = bool(loss.class_weights) and not target.is_floating_point()
        if is_training and self.findings.mean_weight is None and (is_weighted or weight != positions):
            classes, key = output.shape[1], self.binding.label
            self.findings.mean_weight = mean_weight(self._dataset, key, loss, classes, self.task)
        if loss.takes_output:
            objective = self._whole_loss(given, batch) if weight else 0 * output.sum()  # and not 0 / 0
            value = objective.item() * (weight / max(positions, 1))
        elif is_weighted or not weight:
            # Torch divides by the batch's own weight, which cancels the weights in a batch of one class.
            each = loss.of(_wide_enough(output, target, is_training), target, "sum") / max(positions, 1)
            objective, value = each / (self.findings.mean_weight or 1), each.item()
        else:
            wide = _wide_enough(output, target, is_training)
            objective = loss.of(output if is_training else wide, target)
            exact = loss.of(wide.detach(), target) if is_training and wide is not output else objective
            value = exact.item() * (weight / positions)
        share = positions if is_weighted else weight
        return BatchResult(
            objective, output, target, positions, value, weight / max(positions, 1), batch.target, share
        )


def _wide_enough(output: torch.Tensor, target: torch.Tensor, is_training: bool) -> torch.Tensor:
    """In a type that rounds neither a sum, as 16 bits do, nor a scored label."""
    if not is_training and target.itemsize > 2 and target.dtype != torch.float32:
        stored = target.cpu().double()
        if (stored.float() != stored).any():
            return output.cpu().double()
    return output.float() if output.itemsize < 4 else output


@contextmanager
def _fitting(batch: Batch) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except BadLabels as error:
        raise LabelMismatch(str(error)) from error
    except (RuntimeError, ValueError, TypeError, LookupError, AssertionError) as error:
        fault = f"a batch's inputs and labels are {batch.shapes()}, which gave: {error}"
        raise ModelDataMismatch(fault) from error
