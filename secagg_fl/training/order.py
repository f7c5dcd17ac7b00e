"""Which rows go in which batch."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from secagg_fl.model.batch import has_layer
from secagg_fl.model.config import ModelConfig


def in_order(rows: int, batch_size: int) -> tuple[torch.Tensor, ...]:
    return torch.split(torch.arange(rows), batch_size or rows)


class BatchOrder:
    """The rows of each step of a round. They go on from the site's last round, so all rows get used."""

    def __init__(self, rows: int, config: ModelConfig, seed: int, local_round: int) -> None:
        self._rows, self._seed = rows, seed
        self.step_size = config.batch_size * config.accumulate
        self._shuffle = config.shuffle and 0 < self.step_size < rows
        self._batch_size, self._model = config.batch_size, config.model
        self._spans = self._spans_of(rows, self.step_size, config.drop_last)
        self.in_an_epoch = len(self._spans)
        count = config.epochs * self.in_an_epoch
        count = min(count, config.max_batches or count)
        self.steps = range((local_round - 1) * count, local_round * count)

    def __iter__(self) -> Iterator[torch.Tensor]:
        order = torch.arange(self._rows)
        for step in self.steps:
            epoch, place = divmod(step, self.in_an_epoch)
            if self._shuffle and (place == 0 or step == self.steps.start):
                order = torch.from_numpy(np.random.default_rng([self._seed, epoch]).permutation(self._rows))
            yield order[slice(*self._spans[place])]

    def batches_of(self, step: torch.Tensor) -> list[torch.Tensor]:
        """More than one only with `accumulate`."""
        if self.step_size == self._batch_size:
            return [step]
        return [step[start:stop] for start, stop in self._spans_of(len(step), self._batch_size, False)]

    def _spans_of(self, rows: int, size: int, drop_last: bool) -> list[tuple[int, int]]:
        edges = [*range(0, rows, size or rows), rows]
        last = rows - edges[-2]
        if len(edges) > 2 and last < size:  # a site's only batch is never dropped
            if drop_last:
                del edges[-1]
            elif last == 1 and has_layer(self._model, nn.modules.batchnorm._BatchNorm):
                del edges[-2]  # BatchNorm cannot train on a batch of one, so that row joins the batch before
        return list(pairwise(edges))
