"""The built-in scores of a model on one dataset."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from secagg_fl.data.datasets import Dataset
from secagg_fl.model.losses import IGNORED_LABEL
from secagg_fl.training.batches import BatchResult, BatchRunner, BatchTotals
from secagg_fl.training.metrics import Counts
from secagg_fl.training.metrics.concordance import count_pairs
from secagg_fl.training.order import in_order
from secagg_fl.training.task import Task

LOG_PERPLEXITY = "log perplexity"
_MOST_SURPRISE = 1e9


class Scored(NamedTuple):
    """A model's scores on one dataset."""

    metrics: dict[str, tuple[float, float]]  # each as (sum, count)
    counts: Counts  # that other metrics come from
    findings: BatchTotals


@torch.no_grad()
def score(model: nn.Module, dataset: Dataset, task: Task) -> Scored:
    """The metrics' names follow from the job and the labels' shape, and never from the model's output."""
    runner = BatchRunner(model, dataset, task)
    named, sums = runner.loss, dict[str, tuple[float, float]]()
    is_survival, risks = task.config.loss_name == "cox", list[torch.Tensor]()
    counts = Counts(named._replace(output=None) if is_survival else named)

    def add(name: str, total: float, count: int) -> None:
        so_far = sums.get(name, (0, 0))
        sums[name] = so_far[0] + total, so_far[1] + count

    for rows in in_order(len(dataset), task.config.batch_size):
        runner.findings.add(result := runner.run(rows))
        if runner.loss.output is None:
            continue
        if is_survival:
            risks.append(torch.cat([result.output.cpu().double(), result.target.cpu().double()], 1))
            continue
        counts.add(result.output, result.target, runner.loss, result.stored)
        if (hits := runner.loss.hits(result.output, result.target)) is not None:
            add("accuracy", int(hits.sum()), hits.numel())
            is_dice = named.is_by_row and named.has_sigmoid
            counts.has_masks |= is_dice or result.stored.ndim > 2
            if named.output == "classes" and not counts.has_masks and result.stored.shape[1:].numel() > 1:
                add(LOG_PERPLEXITY, *_surprise(result))
    if risks:
        risk, label = torch.cat(risks).numpy().T
        pairs, in_order_twice = count_pairs(abs(label), label > 0, risk)
        sums["c_index"] = in_order_twice / 2, pairs
    return Scored({"loss": runner.findings.loss_by_row, **sums}, counts, runner.findings)


def _surprise(batch: BatchResult) -> tuple[float, int]:
    """The tokens' cross entropy and their number, whatever the loss adds to that."""
    if batch.target.is_floating_point():
        return 0, 0
    labels = batch.target.to(batch.output.device)
    each = functional.cross_entropy(batch.output.float(), labels, reduction="none").cpu().double()
    total = each.nan_to_num(_MOST_SURPRISE).clamp(max=_MOST_SURPRISE).sum()  # or its name would go missing
    return float(total), int((labels != IGNORED_LABEL).sum())
