"""The Dice and focal losses, as MONAI defines them. The classes are on axis 1.

None branches on a label or indexes by one, so DP-SGD can run them on many examples at once.
"""

import torch
from torch import Tensor
from torch.nn import functional


def dice(
    output: Tensor,
    target: Tensor,
    *,
    sigmoid: bool = False,
    include_background: bool = True,
    squared_pred: bool = False,
    jaccard: bool = False,
    batch: bool = False,
    smooth_nr: float = 1e-5,
    smooth_dr: float = 1e-5,
) -> Tensor:
    truth, kept = _by_class(output, target)
    chances = (output.sigmoid() if sigmoid else output.softmax(1)) * kept
    first = int(not include_background and output.shape[1] > 1)
    chances, truth = (t.reshape(*output.shape[:2], -1)[:, first:] for t in (chances, truth))
    axes, power = (0, 2) if batch else (2,), 2 if squared_pred else 1
    overlap, sizes = (chances * truth).sum(axes), chances.pow(power).sum(axes) + truth.pow(power).sum(axes)
    return (
        1 - (2 * overlap + smooth_nr) / ((2 * (sizes - overlap) if jaccard else sizes) + smooth_dr)
    ).mean()


def dice_ce(
    output: Tensor, target: Tensor, *, lambda_dice: float = 1.0, lambda_ce: float = 1.0, **keys: bool
) -> Tensor:
    if output.shape[1] == 1:
        entropy = functional.binary_cross_entropy_with_logits(output, target)
    else:
        truth, kept = _by_class(output, target)
        entropy = -(output.log_softmax(1) * truth).sum() / kept.sum().clamp(min=1)
    return lambda_dice * dice(output, target, **keys) + lambda_ce * entropy


def focal(
    output: Tensor,
    target: Tensor,
    reduction: str = "mean",
    *,
    sigmoid: bool = False,
    gamma: float = 2.0,
    alpha: float | None = None,
    by_position: bool = False,
) -> Tensor:
    """The mean is over classes too, unless `by_position`, which is how MONAI takes it with `ignore_index`."""
    if sigmoid:
        entropy = functional.binary_cross_entropy_with_logits(output, target, reduction="none")
        each = (gamma * functional.logsigmoid(output * (1 - 2 * target))).exp() * entropy
        each = each if alpha is None else each * (alpha * target + (1 - alpha) * (1 - target))
        return each.mean() if reduction == "mean" else each.sum()
    (truth, kept), logs = _by_class(output, target), output.log_softmax(1)
    # Below a gamma of 1, the power has no gradient at 0.
    each = -(1 - logs.exp()).clamp(min=torch.finfo(logs.dtype).tiny).pow(gamma) * logs * truth
    total = each.sum() if alpha is None else (1 - alpha) * each[:, 0].sum() + alpha * each[:, 1:].sum()
    total = total if by_position else total / output.shape[1]
    return total / kept.sum().clamp(min=1) if reduction == "mean" else total


def _by_class(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The labels in the output's shape, and whether each position counts. A skipped label is negative."""
    if target.is_floating_point():
        return target, torch.ones_like(target[:, :1])
    classes = torch.arange(output.shape[1], device=output.device).view(-1, *[1] * (output.ndim - 2))
    return (target.unsqueeze(1) == classes).to(output), target.unsqueeze(1) >= 0
