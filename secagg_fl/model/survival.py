"""The loss `cox`. A label is the time to the event, or minus the time to censoring."""

import torch
from torch import Tensor


def cox(output: Tensor, target: Tensor) -> Tensor:
    """Minus the partial log-likelihood of a batch for each row, with Breslow's ties."""
    if output.numel() != len(output):
        raise ValueError(f"the output is {list(output.shape)}, and cox takes one risk score for each row")
    times, order = (-target.flatten().abs()).sort()
    risk, is_event = output.flatten()[order], target.flatten()[order] > 0
    at_risk = risk.logcumsumexp(0)[torch.searchsorted(times, times, right=True) - 1]
    return ((at_risk - risk) * is_event).mean()
