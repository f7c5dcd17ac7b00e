"""What a site's labels weigh in all, and what their shape leaves in doubt."""

import random
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from secagg_fl.data.datasets import Dataset
from secagg_fl.data.readers.images import Images
from secagg_fl.model.losses import IGNORED_LABEL, Loss, whole_labels
from secagg_fl.training.augmentation import image_size, sides_in
from secagg_fl.training.task import Cancelled, Task, seed_everything

_AT_ONCE = 2**20  # labels
_ENOUGH_TOKENS = 8  # fewer can be equal by chance, as where a masked model is left a word
_means: WeakKeyDictionary[Dataset, tuple[object, float]] = WeakKeyDictionary()  # each, and what it is of


class Doubt(Enum):
    """The name travels, as a field of a secure sum; the value is what the coordinator's user reads."""

    AXIS = (
        "the shapes do not show which axis of the output holds the classes or labels, so axis 1 was taken. "
        "Set `class_axis` to -1 if they come last, as a sequence model's do, or else to 1"
    )
    SOFT_LABELS = (
        "the labels have the output's shape, but do not sum to 1 over the class axis, so they are no "
        "probabilities of classes. If the classes come last, set `class_axis` to -1. If an example can have "
        'several labels, set `loss` to "binary_cross_entropy_with_logits"'
    )
    UNMOVED = (
        "`augment` moved the images but not their labels, which lack the images' height and width. If those "
        "are points, boxes or a mask of another shape, remove `augment`"
    )
    UNSHIFTED = (
        "the labels are the input's own tokens, so the model learns, or is scored on, copying them. For a "
        'language model, set `loss` to "model", or `output` to "next_token"'
    )
    UNUSED_KEYS = (
        "the examples have numbers under a key that the model is not given. If it needs them, as it does an "
        "`attention_mask`, add that key to `example`. If not, leave it out of the dataset"
    )

    @property
    def field(self) -> str:
        return f"doubt/{self.name}"


def doubts_about(loss: Loss, output: Tensor, stored: Tensor, aligned: Tensor) -> Iterator[Doubt]:
    """`output` is as the model gave it."""
    if loss.output == "classes" and aligned.is_floating_point():
        sums = aligned.float().sum(1)
        if ((sums != 0) & ((sums - 1).abs() > 0.05)).any():
            yield Doubt.SOFT_LABELS
    elif loss.output == "classes" and loss.class_axis is None:
        fits_either_axis = stored.shape[1:] == output.shape[1:-1] == output.shape[2:]
        if output.ndim > 2 and fits_either_axis:
            yield Doubt.AXIS


def repeats_the_input(loss: Loss, tokens: Tensor, labels: Tensor) -> bool:
    if loss.output != "classes" or loss.shifts or tokens.shape != labels.shape or tokens.is_floating_point():
        return False
    kept = (loss.labels(labels) != IGNORED_LABEL).cpu()
    return int(kept.sum()) >= _ENOUGH_TOKENS and torch.equal(tokens.cpu()[kept], labels.cpu().long()[kept])


def stays_behind(loss: Loss, images: Tensor, labels: Tensor) -> bool:
    """Whether labels that `augment` cannot move look like points, boxes or a mask."""
    values = labels.shape[1:].numel()
    if values == 1 or sides_in(labels, images):
        return False
    return labels.squeeze(1).ndim > 2 or loss.output == "value" or values % image_size(images).numel() == 0


def held_labels(dataset: Dataset) -> Tensor | None:
    """All of them, where no example must be loaded for that."""
    if type(dataset) is TensorDataset:
        return dataset.tensors[-1]
    return dataset.labels if isinstance(dataset, Images) else None


def mean_weight(dataset: Dataset, key: str | int | None, loss: Loss, classes: int, task: Task) -> float:
    """Of a site's class labels: each weighs what its class does, and a skipped one nothing."""

    def summed(labels: Tensor) -> float:
        """Each row counts as one, however long it is."""
        loss.check(labels := whole_labels(loss.labels(labels)), classes)
        weight, positions = loss.denominator(labels)
        return weight * len(labels) / max(positions, 1)

    def loaded(row: int) -> Tensor:
        if task.cancelled():
            raise Cancelled
        return torch.as_tensor(dataset[row][key])[None]

    if (held := held_labels(dataset)) is not None:
        return sum(map(summed, held.split(max(1, _AT_ONCE // held[0].numel())))) / len(held)
    of = (len(dataset), key, loss.class_weights, loss.ignored, loss.shifts)
    with suppress(TypeError, KeyError):  # a list cannot be a key
        if _means[dataset][0] == of:
            return _means[dataset][1]
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):  # a loader may draw, and a round must not depend on the cache
        seed_everything(0, torch.device("cpu"))
        mean = sum(summed(loaded(row)) for row in range(len(dataset))) / len(dataset)
    random.setstate(states[0])
    np.random.set_state(states[1])
    with suppress(TypeError):
        _means[dataset] = of, mean
    return mean
