"""One gradient for each person: the mean over their rows, which is then clipped like a single row's."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from secagg_fl.data.tables.columns import Array
from secagg_fl.training.devices import widened

Computed = tuple[Tensor, list[Tensor]]  # some rows, and for each parameter their gradients


class People:
    """The rows of each person. What it gives for one depends on no other person's rows."""

    def __init__(self, people: Array) -> None:
        _, person, counts = np.unique(people, return_inverse=True, return_counts=True)
        self._person, self.count = torch.from_numpy(person), len(counts)
        self._rows = self._person.argsort(stable=True).split(counts.tolist())

    def mean_gradients(
        self, sample: Tensor, chunk: int, gradients_of: Callable[[Tensor], Iterator[Computed]]
    ) -> Iterator[list[Tensor]]:
        """Each under a batch axis of one. Only those of one chunk's people are held at a time."""
        rows = torch.cat([torch.zeros(0, dtype=torch.long), *(self._rows[person] for person in sample)])
        sums: dict[int, list[Tensor]] = {}
        for start in range(0, len(rows), chunk):
            for read, gradients in gradients_of(rows[start : start + chunk]):
                for place, person in enumerate(self._person[read].tolist()):
                    own = [widened(gradient[place, None]) / len(self._rows[person]) for gradient in gradients]
                    before = sums.get(person)
                    sums[person] = [a + b for a, b in zip(before, own, strict=True)] if before else own
            unfinished = self._person[rows[start + chunk :][:1]].tolist()
            for person in [person for person in sums if person not in unfinished]:
                yield sums.pop(person)
