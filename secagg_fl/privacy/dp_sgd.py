"""DP-SGD's gradient: Poisson samples, each example clipped, and noise on their sum.

Once it is set up, nothing in a row can make it raise, since a failure is an answer without noise.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from secagg_fl.data.datasets import Dataset
from secagg_fl.data.tables.columns import Array
from secagg_fl.model.batch import Batch, ModelDataMismatch
from secagg_fl.model.graph.exporting.arguments import map_tensors
from secagg_fl.model.privacy import Privacy
from secagg_fl.model.state import copied_state, run_on
from secagg_fl.privacy.accountant import Steps
from secagg_fl.privacy.made_up_pass import MadeUpPass
from secagg_fl.privacy.models import check_private, made_up
from secagg_fl.privacy.people import Computed, People
from secagg_fl.privacy.per_sample_gradients import PerSampleGradients
from secagg_fl.privacy.randomness import SecretRandom
from secagg_fl.text import printable
from secagg_fl.training.batches import BatchRunner
from secagg_fl.training.task import Cancelled, Task

_ROWS_TRIED_FOR_SHAPES = 100

log = logging.getLogger("secagg_fl")


class PrivateGradients:
    """Making one raises NotPrivate or ModelDataMismatch, from the model and the examples' shapes alone."""

    def __init__(
        self,
        model: nn.Module,
        dataset: Dataset,
        task: Task,
        steps: Steps,
        people: Array | None = None,
        units: int | None = None,
    ) -> None:
        """With `people`, one for each row, it samples and clips by person.

        `units` is their public number, where the dataset holds only a selection. The others count as zero.
        """
        self._task, self._steps, self._rows = task, steps, len(dataset)
        privacy = Privacy.checked(task.config.privacy or {}, "privacy.")
        self._bound, self._people = privacy.max_grad_norm, None if people is None else People(people)
        self._present = self._people.count if self._people else self._rows
        self._units = units or self._present
        if not self._rows:  # a table's selection may be empty, and that must not show
            dataset, self._rows = TensorDataset(*(t.new_zeros(1, *t.shape[1:]) for t in dataset.tensors)), 1
        self._random = SecretRandom()
        self._computed, self._first_fault = 0, ""
        self._runner, self.steps = BatchRunner(model, dataset, task, _Blindfolded(model)), steps.count
        self._like, binding = self._made_up_example(), self._runner.binding
        weights = task.config.loss_args.get("weight")
        self._each = PerSampleGradients(
            model,
            self._runner.loss,
            None if weights is None else torch.tensor(weights).float().to(task.device),
            binding,
            task.config.precision,
        )
        check_private(model, self._like[:-1], binding)
        expected = steps.sample_rate * self._units  # it sets the chunk's size, so it must be public
        try:
            self._chunk = self._each.chunk_size(self._like, math.ceil(expected + 2 * math.sqrt(expected)))
            self._plain = MadeUpPass(model, self._like[:-1], binding, may_branch=bool(task.config.site_model))
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except (RuntimeError, ValueError, TypeError, LookupError, AssertionError) as error:
            shapes = Batch.of(self._like).shapes()
            raise ModelDataMismatch(f"a made-up batch of one example, {shapes}, gave: {error}") from error
        if privacy.is_in_the_sum:
            self._plain.require_plain()
        self.findings = self._runner.findings  # of this made-up example, as the runner only fetches the rows
        if self._like[-1].ndim > 1:
            with suppress(ModelDataMismatch), torch.no_grad():
                self._runner.try_on(Batch.of(self._like))

    def batches(self) -> Iterator[Tensor]:
        for _ in range(self._steps.count):
            with self._plain.advancing(lambda: self._random.reseed_globals(self._task.device)):
                yield self.sample()

    def sample(self) -> Tensor:
        """Of rows, or of people."""
        return self._random.sample(self._present, self._steps.sample_rate)

    def compute(self, rows: Tensor) -> None:
        """Leaves (clipped sum + noise) / expected batch size in each `.grad`. Call it once for each batch."""
        scale = self._bound / (self._steps.sample_rate * self._units)
        for name, total in self.clipped_sum(rows).items():
            self._random.add_noise(total, self._steps.noise_multiplier)
            parameter = self._each.trainable[name]
            parameter.grad = total.mul_(scale).view(parameter.shape).to(parameter)  # rounded only now
        self._plain.remove_needless_noise()

    def clipped_sum(self, sample: Tensor) -> dict[str, Tensor]:
        """Flat, in units of the bound, and as yet without noise."""
        self._computed += 1
        if self._computed > self._steps.count:
            raise RuntimeError("more private steps were asked for than were planned")
        self._stop_if_cancelled()
        self._random.reseed_globals(self._task.device)
        sums = {name: torch.zeros(p.numel(), dtype=torch.float64) for name, p in self._each.trainable.items()}
        shuffled = sample[self._random.permutation(len(sample))]
        if self._people:
            each = self._people.mean_gradients(shuffled, self._chunk or 1, self._gradients)
        else:
            each = (gradients for _, gradients in self._gradients(shuffled))
        for gradients in each:
            self._add_clipped(gradients, list(sums.values()))
        return sums

    def _add_clipped(self, gradients: list[Tensor], sums: list[Tensor]) -> None:
        """In units of the bound, so that no choice of it can underflow or overflow."""
        flat = [g.reshape(len(g), -1).to(torch.promote_types(g.dtype, torch.float32)) for g in gradients]
        norms = torch.stack([g.square().sum(1) for g in flat]).sum(0).sqrt()  # norm() adds up less exactly
        if not (finite := norms.isfinite()).all():
            self._warn("its gradient is not finite, or its label is out of range")
            flat, norms = [g[finite] for g in flat], norms[finite]
        # The 1e-6 outweighs whatever was too small to be squared.
        factors = 1 / (norms.cpu().double() + 1e-6).clamp(min=self._bound)
        for total, gradient in zip(sums, flat, strict=True):
            total += (factors.to(gradient) @ gradient).cpu()

    def _gradients(self, rows: Tensor) -> Iterator[Computed]:
        for part in rows.split(self._chunk or 1) if len(rows) else ():
            self._stop_if_cancelled()
            usual = []
            for read, examples in self._read(part):
                if self._chunk and _forms(examples) == _forms(self._like):
                    usual.append([read, *examples])
                else:
                    yield from self._one_by_one(read, examples)
            if usual:
                # Always a full chunk: kernels round differently by size, which a model could magnify.
                read, *examples = map(torch.cat, zip(*usual, strict=True))
                padded = zip(examples, *[self._like] * (self._chunk - len(read)), strict=True)
                yield read, [g[: len(read)] for g in self._each.together([torch.cat(c) for c in padded])]

    def _one_by_one(self, rows: Tensor, examples: list[Tensor]) -> Iterator[Computed]:
        for row, *example in zip(*(tensor.split(1) for tensor in (rows, *examples)), strict=True):
            self._stop_if_cancelled()
            try:
                yield row, self._each.alone(example)
            except Exception as error:
                self._warn(repr(error))

    def _read(self, rows: Tensor) -> list[tuple[Tensor, list[Tensor]]]:
        """As one batch if they make one, or else each row that can be read."""
        try:
            return [(rows, self._runner.fetch(rows).tensors)]
        except Cancelled:
            raise
        except Exception as error:
            if len(rows) > 1:
                return [example for row in rows.split(1) for example in self._read(row)]
            self._warn(repr(error))
            return []

    def _made_up_example(self) -> list[Tensor]:
        for row in torch.arange(min(self._rows, _ROWS_TRIED_FOR_SHAPES)).split(1):
            for _, (*inputs, labels) in self._read(row):
                return [*(made_up(tensor, 1) for tensor in inputs), torch.zeros_like(labels)]
        raise ModelDataMismatch(f"none of the first rows can be read: {self._first_fault}")

    def _stop_if_cancelled(self) -> None:
        if self._task.cancelled():
            raise Cancelled

    def _warn(self, reason: str) -> None:
        if not self._first_fault:
            self._first_fault = printable(reason, 300)
            log.warning("A row counts as zero in this private round, as may others: %s", self._first_fault)


class _Blindfolded(nn.Module):
    """What a BatchRunner tries its inputs on. The model gets made-up ones, and keeps nothing."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, model.training

    def forward(self, *args: object, **kwargs: object) -> object:
        arguments = map_tensors((args, kwargs), lambda tensor: made_up(tensor, 1))
        return run_on(self.model, copied_state(self.model), *arguments)


def _forms(example: list[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape[1:], tensor.dtype) for tensor in example]
