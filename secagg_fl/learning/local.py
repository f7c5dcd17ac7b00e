"""The built-in training loop and scoring."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import nn

from secagg_fl.data.datasets import Dataset
from secagg_fl.learning.batches import Feeder, in_order
from secagg_fl.learning.task import Task
from secagg_fl.model.config import OPTIMIZERS


def train(
    model: nn.Module, dataset: Dataset, task: Task, batches: Iterable[torch.Tensor]
) -> tuple[float, int]:
    """Returns the mean loss, each batch's taken before its step, and the number of examples seen."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = OPTIMIZERS[task.config.optimizer](trainable, **task.config.optimizer_args)
    feeder = Feeder(model, dataset, task)

    def gradient(rows: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss, _, _ = feeder.run(rows)
        loss.backward()
        return loss.detach()

    total, seen = 0.0, 0
    for rows in batches:
        total += len(rows) * optimizer.step(partial(gradient, rows)).item()  # LBFGS needs the closure
        seen += len(rows)
    optimizer.zero_grad()
    return total / seen, seen


@torch.no_grad()
def score(model: nn.Module, dataset: Dataset, task: Task) -> dict[str, tuple[float, float]]:
    """Returns each metric as (sum, count)."""
    feeder = Feeder(model, dataset, task)
    total, right, asked = 0.0, 0, 0
    for rows in in_order(len(dataset), task.config.batch_size):
        loss, output, target = feeder.run(rows)
        total += len(rows) * loss.item()
        if (hits := feeder.loss.hits(output, target)) is not None:
            right, asked = right + int(hits.sum()), asked + hits.numel()
    accuracy = {} if feeder.loss.output == "value" else {"accuracy": (right, asked)}
    return {"loss": (total, len(dataset)), **accuracy}
