"""The losses that a job can name, and what each expects of a model's output and of the labels."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from secagg_fl.model import segmentation, survival
from secagg_fl.model.outputs import loss_in, scores_in

IGNORED_LABEL = -100  # torch's default ignore_index
Output = Literal["classes", "next_token", "logit", "probability", "value"]
OWN = "own"  # the name under which a user's module or function travels


class BadLabels(ValueError):
    """A label is none that the loss takes."""


class Loss(NamedTuple):
    """A loss function, and what it takes a model's output to be. Metrics and predictions follow from that."""

    function: Callable[..., Tensor]
    output: Output | None  # None if it is not known, so that the loss is the only metric
    arguments: tuple[str, ...] = ()  # those that `loss_args` may set
    class_axis: int | None = None
    class_weights: tuple[float, ...] = ()  # only if they differ
    is_by_row: bool = False  # a mean over rows, and not over their positions
    takes_output: bool = False  # as the model gave it, with the labels as they are stored
    ignored: int = IGNORED_LABEL
    shifts: bool = False  # each position predicts the next one's label

    @property
    def is_binary(self) -> bool:
        return self.output in ("logit", "probability")

    @property
    def has_sigmoid(self) -> bool:
        """Whether it has a form for channels that do not exclude each other."""
        return "sigmoid" in self.arguments

    def given(
        self,
        arguments: Mapping[str, Any],
        device: torch.device,
        axis: int | None = None,
        output: Output | None = None,
    ) -> "Loss":
        passed = {name: value for name, value in arguments.items() if name != "ignore_index"}
        if self.function is segmentation.focal and "ignore_index" in arguments:
            passed["by_position"] = True
        shifts = output == "next_token"
        return self._replace(
            function=partial(_with_arguments, self.function, passed, device, axis, {})
            if passed
            else self.function,
            output="classes" if shifts else "logit" if passed.get("sigmoid") else output or self.output,
            class_axis=-1 if shifts else axis or self.class_axis,
            class_weights=unequal_weights(arguments),
            ignored=arguments.get("ignore_index", IGNORED_LABEL),
            shifts=shifts,
        )

    def for_scores(self, scores: Tensor) -> "Loss":
        """One channel can have no softmax."""
        is_one = scores.ndim < 2 or scores.shape[self.class_axis or 1] == 1
        if not (self.has_sigmoid and self.output == "classes" and is_one):
            return self
        return self._replace(function=partial(self.function, sigmoid=True), output="logit")

    def labels(self, stored: Tensor) -> Tensor:
        """Those that are predicted, with IGNORED_LABEL for each to skip."""
        if self.ignored != IGNORED_LABEL:
            stored = stored if stored.is_floating_point() else stored.long()
            stored = stored.where(stored != self.ignored, IGNORED_LABEL)
        return stored[:, 1:] if self.shifts else stored

    def align(self, output: object, target: Tensor) -> tuple[Tensor, Tensor]:
        """Brings both to the shapes that the function takes. Nothing is broadcast, and no label rounded."""
        scores = scores_in(output)
        if self.output == "classes":
            is_soft = target.shape == scores.shape and not self.shifts
            scores = scores[:, :-1] if self.shifts else scores
            return _align_classes(scores, target if is_soft else self.labels(target), self.class_axis)
        if scores.squeeze().shape != target.squeeze().shape:
            raise ValueError(f"the output is {list(scores.shape)}, but the labels are {list(target.shape)}")
        if self.is_by_row and not self.takes_output:  # Dice goes by channel
            scores, target = (
                t.reshape(scores.shape if scores.ndim > 1 else (-1, 1)) for t in (scores, target)
            )
            return scores.movedim(self.class_axis or 1, 1), target.movedim(self.class_axis or 1, 1)
        shape = scores.shape if scores.ndim > target.ndim > 2 else target.shape  # a mask's one channel stays
        return scores.reshape(shape), target.reshape(shape)

    def of(self, output: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
        """The loss of an aligned batch, in the output's type and on its device."""
        target = target.to(output.device, target.dtype if self._are_indices(target) else output.dtype)
        return self.function(output, target, **({} if self.is_by_row else {"reduction": reduction}))

    def of_output(self, output: object, stored: Tensor) -> Tensor:
        """For a loss that `takes_output`."""
        return self.function(output, self.as_taken(stored))

    def as_taken(self, stored: Tensor) -> Tensor:
        is_whole = not stored.is_floating_point() and self.output in (None, "classes")
        return stored.long() if is_whole else stored.float()

    def check(self, target: Tensor, classes: int) -> None:
        """Torch takes some such labels in silence, and a GPU does not recover from others."""
        if self.output in ("value", None) or not target.numel():
            return
        if len(self.class_weights) not in (0, classes):
            raise ValueError(f"`weight` has {len(self.class_weights)} values for {classes} classes")
        highest = classes - 1 if self._are_indices(target) else 1
        low, high = (end.item() for end in torch.aminmax(target))
        if low >= 0 and high <= highest:
            return
        wrong = ~((target >= 0) & (target <= highest))
        if not self._are_indices(target):
            raise BadLabels(
                f"a label is {target[wrong][0].item():g}, and this loss takes labels from 0 to 1. Recode them"
            )
        if (wrong := wrong & (target != IGNORED_LABEL)).any():
            raise BadLabels(
                f"a label is {target[wrong][0].item()}, and the model's outputs are the classes 0 to "
                f"{highest}. Recode the labels, give it more outputs, or skip that one by `ignore_index`"
            )

    def denominator(self, target: Tensor) -> tuple[float, int]:
        """What torch divides the summed loss by, and the number of positions, skipped ones included."""
        if self.is_by_row:
            return len(target), len(target)
        if not self._are_indices(target):
            positions = target.numel() // (target.shape[1] if self.output == "classes" else 1)
            return positions, positions
        kept = target != IGNORED_LABEL
        if not self.class_weights:
            return int(kept.sum()), target.numel()
        weights = torch.tensor(self.class_weights, dtype=torch.float64)
        return float(weights[target[kept].cpu()].sum()), target.numel()

    def hits(self, output: Tensor, target: Tensor) -> Tensor | None:
        """Whether each aligned prediction is right, or None where that has no meaning."""
        if self.output in ("value", None):
            return None
        if self.output == "classes":
            labels = class_labels(target).to(output.device)
            return (output.argmax(1) == labels)[labels != IGNORED_LABEL]
        return (output > (0 if self.output == "logit" else 0.5)) == (target > 0.5).to(output.device)

    def _are_indices(self, target: Tensor) -> bool:
        return self.output == "classes" and not target.is_floating_point()


def whole_labels(labels: Tensor) -> Tensor:
    if labels.is_floating_point() and (odd := labels.frac() != 0).any():
        raise BadLabels(f"a label is {labels[odd][0].item():g}, and this loss needs classes in whole numbers")
    return labels.long()


def class_labels(target: Tensor) -> Tensor:
    """A soft label counts as its likeliest class, and one of only zeros is padding."""
    return target.argmax(1).where(target.any(1), IGNORED_LABEL) if target.is_floating_point() else target


def unequal_weights(arguments: Mapping[str, Any]) -> tuple[float, ...]:
    weights = arguments.get("weight")
    return tuple(weights) if isinstance(weights, list) and any(w != weights[0] for w in weights) else ()


def _with_arguments(
    function: Callable[..., Tensor],
    arguments: Mapping[str, Any],
    device: torch.device,
    axis: int | None,
    by_type: dict[torch.dtype, dict[str, Any]],
    output: Tensor,
    target: Tensor,
    **more: Any,
) -> Tensor:
    if output.dtype not in by_type:  # torch wants weights of the output's own type
        by_type[output.dtype] = {
            name: torch.tensor(value, dtype=output.dtype, device=device) if name.endswith("weight") else value
            for name, value in arguments.items()
        }
    given = by_type[output.dtype] | more
    if "pos_weight" in given:
        given["pos_weight"] = _along_labels(given["pos_weight"].to(output.device), output.shape, axis)
    elif "weight" in given:
        given["weight"] = given["weight"].to(output.device)
    return function(output, target, **given)


def _along_labels(weights: Tensor, shape: torch.Size, axis: int | None) -> Tensor:
    """Torch lays a flat list along the last axis, even if that is the batch's or an image's width."""
    if weights.numel() == 1:
        return weights.reshape(())
    if shape[1:].numel() == 1:
        raise ValueError(f"`pos_weight` has {weights.numel()} values for one label; give one number")
    is_first = axis == 1 or (axis is None and len(shape) > 3)
    return weights.view(-1, *[1] * (len(shape) - 2)) if is_first and weights.shape == shape[1:2] else weights


def _align_classes(output: Tensor, target: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    if len(target) == 1 and output.ndim and len(output) > 1:
        output = output[None]  # a bare squeeze() takes the axis of a batch of one
    if output.ndim < 2 or output.shape[1:].numel() == 1:
        raise ValueError(
            f"the output is {list(output.shape)}, and this loss needs a score for each of two or more "
            "classes; for a single score use binary_cross_entropy_with_logits"
        )
    if axis == -1:
        output, target = (
            output.movedim(-1, 1),
            target.movedim(-1, 1) if target.ndim == output.ndim else target,
        )
    if target.shape == output.shape:  # a probability for each class
        return output, target if target.is_floating_point() else target.float()
    if target.ndim == output.ndim and target.shape[1] == 1:
        target = target.squeeze(1)
    if (
        axis is None
        and target.shape != (len(output), *output.shape[2:])
        and target.shape == output.shape[:-1]
    ):
        output = output.movedim(-1, 1)  # sequence models put the classes last
    if output.shape[1] == 1:
        raise ValueError("the output has one channel; for that use binary_cross_entropy_with_logits")
    return output, whole_labels(target)


_BY_TORCH_NAME = {
    "cross_entropy": Loss(functional.cross_entropy, "classes", ("weight", "label_smoothing", "ignore_index")),
    "nll_loss": Loss(functional.nll_loss, "classes", ("weight", "ignore_index")),
    "binary_cross_entropy": Loss(functional.binary_cross_entropy, "probability"),
    "binary_cross_entropy_with_logits": Loss(
        functional.binary_cross_entropy_with_logits, "logit", ("pos_weight",)
    ),
    "mse_loss": Loss(functional.mse_loss, "value"),
    "l1_loss": Loss(functional.l1_loss, "value"),
    "smooth_l1_loss": Loss(functional.smooth_l1_loss, "value", ("beta",)),
    "huber_loss": Loss(functional.huber_loss, "value", ("delta",)),
}
_OF_DICE = (
    *("sigmoid", "include_background", "squared_pred", "jaccard", "batch", "smooth_nr", "smooth_dr"),
    "ignore_index",
)
LOSSES = {
    **_BY_TORCH_NAME,
    **{name.removesuffix("_loss"): loss for name, loss in _BY_TORCH_NAME.items()},
    "dice": Loss(segmentation.dice, "classes", _OF_DICE, class_axis=1, is_by_row=True),
    "dice_ce": Loss(
        segmentation.dice_ce, "classes", (*_OF_DICE, "lambda_dice", "lambda_ce"), class_axis=1, is_by_row=True
    ),
    "focal": Loss(segmentation.focal, "classes", ("sigmoid", "gamma", "alpha", "ignore_index")),
    "cox": Loss(survival.cox, "value", is_by_row=True),
    "model": Loss(loss_in, None, ("ignore_index",), takes_output=True),
    OWN: Loss(loss_in, None, ("ignore_index",), is_by_row=True, takes_output=True),  # its function is put in
}
