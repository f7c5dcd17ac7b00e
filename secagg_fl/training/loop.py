"""The built-in training loop, and its optimiser."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from secagg_fl.model.config import OPTIMIZERS, ModelConfig
from secagg_fl.model.state import matching, trainable
from secagg_fl.training.batches import BatchResult, BatchRunner, BatchTotals
from secagg_fl.training.order import BatchOrder

_ON_THE_CPU = ("step", "mu_product")  # in an optimiser's state, unless it is fused or capturable
_SPARSE = "sparse "  # before the key of such a tensor, which is stored dense
_FP16_SCALE = 2.0**16  # of the loss, so that small gradients do not vanish
Plot = Callable[[str, int, float], None]  # a curve's name, a step and a value


def new_optimizer(model: nn.Module, config: ModelConfig) -> torch.optim.Optimizer:
    groups = parameter_groups(trainable(model), config.optimizer_groups)
    made: torch.optim.Optimizer = OPTIMIZERS[config.optimizer](groups, **config.optimizer_args)
    return made


def parameter_groups(
    parameters: Mapping[str, torch.Tensor], by_pattern: Mapping[str, Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """A parameter gets the arguments of each pattern that matches it. Of two values, the later holds."""
    groups: dict[tuple[str, ...], dict[str, Any]] = {}
    for name, parameter in parameters.items():
        patterns = tuple(pattern for pattern in by_pattern if matching([name], [pattern]))
        arguments = {key: value for pattern in patterns for key, value in by_pattern[pattern].items()}
        groups.setdefault(patterns, arguments | {"params": []})["params"].append(parameter)
    return list(groups.values())


def optimizer_state(
    optimizer: torch.optim.Optimizer, parameters: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    return {
        f"{_SPARSE * value.is_sparse}{key}/{name}": value.to_dense()
        for name, parameter in parameters.items()
        for key, value in optimizer.state.get(parameter, {}).items()
        if value is not None
    }


def restore_optimizer(
    optimizer: torch.optim.Optimizer,
    parameters: Mapping[str, torch.Tensor],
    saved: Mapping[str, torch.Tensor],
) -> None:
    """Unlike load_state_dict it casts nothing, so a resumed run goes on bit for bit."""
    groups = (group for group in optimizer.param_groups if group.get("fused") or group.get("capturable"))
    all_on_device = {parameter for group in groups for parameter in group["params"]}
    for entry, value in saved.items():
        key, _, name = entry.partition("/")
        parameter = parameters[name]
        if key.startswith(_SPARSE):  # the momentum of an embedding's rows
            key, value = key.removeprefix(_SPARSE), value.to_sparse(1)
        stays = key in _ON_THE_CPU and parameter not in all_on_device
        optimizer.state[parameter][key] = value if stays else value.to(parameter.device)


class Gradients(Protocol):
    """Where each step's gradient comes from: plain backpropagation, or DP-SGD."""

    findings: BatchTotals
    steps: int

    def batches(self) -> Iterable[torch.Tensor]: ...

    def compute(self, rows: torch.Tensor) -> torch.Tensor | None:
        """Leaves the gradient in each `.grad`. Returns the loss, unless that is private."""


class PlainGradients:
    """Backpropagation of each batch's loss. It also plots the loss of each step and each epoch's accuracy."""

    def __init__(self, runner: BatchRunner, order: BatchOrder, plot: Plot | None = None) -> None:
        self.findings, self.steps = runner.findings, len(order.steps)
        self._runner, self._order, self._plot = runner, order, plot
        self._parameters = list(trainable(runner.model).values())
        self._scale = _FP16_SCALE if runner.task.config.precision == "fp16" else 1.0
        self._loss: torch.Tensor | None = None  # the first of this step; LBFGS takes several
        self._hits: list[tuple[int, int]] = []  # of this epoch: how many were right, and of how many
        self._new_hits: list[tuple[int, int]] = []

    def batches(self) -> Iterator[torch.Tensor]:
        order = self._order
        for step, rows in enumerate(order, order.steps.start + 1):
            yield rows
            loss, self._loss = self._loss, None
            if self._plot and loss is not None:
                self._plot("train/loss", step, float(loss))
                if self._hits and (step % order.in_an_epoch == 0 or step == order.steps.stop):
                    right, asked = map(sum, zip(*self._hits, strict=True))
                    self._plot("train/accuracy", step, right / max(asked, 1))
                    self._hits.clear()

    def compute(self, rows: torch.Tensor) -> torch.Tensor:
        results = self._backward(rows)
        # Where torch's GradScaler would skip a step, this repeats it: a round may have only a few.
        while self._scale > 1 and not nn.utils.get_total_norm(self._gradients(), math.inf).isfinite():
            self._scale /= 2
            self._runner.model.zero_grad()
            results = self._backward(rows)
        loss = results[0].objective
        if len(results) > 1 and (total := sum(result.share for result in results)):
            loss = torch.stack([result.objective * (result.share / total) for result in results]).sum()
        if self._loss is None:
            self._loss = loss
            for result in results:
                self.findings.add(result)
            self._hits += self._new_hits
        return loss

    def _backward(self, rows: torch.Tensor) -> list[BatchResult]:
        """Several batches give the gradient that they would as one, however many labels each skips."""
        results, unit, self._new_hits = [], 0.0, []
        for batch in self._order.batches_of(rows):
            result = self._runner.run(batch)
            unit = unit or result.share
            factor = self._scale * (result.share / unit if unit else 1)
            (result.objective if factor == 1 else factor * result.objective).backward()
            if self._plot and (right := self._runner.loss.hits(result.output, result.target)) is not None:
                self._new_hits.append((int(right.sum()), right.numel()))
            results.append(result._replace(objective=result.objective.detach(), output=torch.empty(0)))
        if (divisor := self._scale * (sum(r.share for r in results) / unit if unit else 1)) != 1:
            for gradient in self._gradients():
                gradient /= divisor
        return results

    def _gradients(self) -> list[torch.Tensor]:
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]


def train(
    gradients: Gradients,
    optimizer: torch.optim.Optimizer,
    before_step: Sequence[Callable[[], object]] = (),
    rate_factor: Callable[[int, int], float] | None = None,
) -> tuple[float | None, int]:
    """Returns the pooled loss, each batch's taken before its step, and the number of examples seen."""

    def closure(rows: torch.Tensor) -> Any:  # LBFGS needs one
        optimizer.zero_grad()
        loss = gradients.compute(rows)
        for change_gradients in before_step:
            change_gradients()
        return loss

    seen, rates = 0, [group["lr"] for group in optimizer.param_groups]
    for step, rows in enumerate(gradients.batches()):
        if rate_factor:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * rate_factor(step, gradients.steps)
        optimizer.step(partial(closure, rows))
        seen += len(rows)
    optimizer.zero_grad()
    total, weight = gradients.findings.loss_by_row
    return total / weight if weight else None, seen
