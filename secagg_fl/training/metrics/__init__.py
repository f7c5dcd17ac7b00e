"""Metrics that cannot be averaged over sites, worked out from counts that can be summed.

A site adds up `Counts` and offers their slots to a secure sum; `read_slots` reads the total. Sites of
different releases meet in one sum, so slots whose meaning changes need a new prefix.
"""

from collections.abc import Mapping
from typing import Any

import torch

from secagg_fl.model.losses import Loss
from secagg_fl.training.metrics import classes, multi_label, overlap, regression, slots

__all__ = ["Counts", "read_counts", "read_slots"]

_AT_ONCE = 20_000  # values; counting a small batch costs more than scoring it


class Counts:
    """Adds up, batch by batch, the counts that suit a loss."""

    def __init__(self, loss: Loss) -> None:
        self.has_masks = self._has_many_labels = False
        self._loss = loss
        self._counts = regression.Errors() if loss.output == "value" else classes.Predictions(loss)
        self._labels = multi_label.Labels(loss) if loss.is_binary else None
        self._waiting: list[tuple[torch.Tensor, torch.Tensor]] = []

    @torch.no_grad()
    def add(
        self,
        output: torch.Tensor,
        target: torch.Tensor,
        loss: Loss | None = None,
        stored: torch.Tensor | None = None,
    ) -> None:
        """Takes one batch, as `Loss.align` returns it. `loss` is the form that suits this output."""
        self._has_many_labels |= (target if stored is None else stored).shape[1:].numel() > 1
        if loss and loss.output != self._loss.output:
            self._loss, self._counts, self._waiting = loss, classes.Predictions(loss), []
        if self._waiting and any(
            a.shape != b.shape for a, b in zip(self._waiting[0], (output, target), strict=True)
        ):
            self._count_waiting()
        self._waiting.append((output.detach().clone(), target.detach()))
        if len(self._waiting) * output.numel() >= _AT_ONCE:
            self._count_waiting()

    def fields(self) -> dict[str, int | float]:
        self._count_waiting()
        return self._counts.fields()

    def slots(self) -> dict[str, float]:
        """The same values, under names that depend on the loss and the stored labels' shape alone."""
        if self._loss.output is None:
            return {}
        kind = regression if isinstance(self._counts, regression.Errors) else classes
        values = list(self.fields().values())
        by_label = self._labels.slots() if self._labels and self._has_many_labels else {}
        masks = {overlap.MASKS: 1} if self.has_masks else {}
        return slots.fill(kind.SLOT, kind.SLOTS, self._counts.width, values) | by_label | masks

    def _count_waiting(self) -> None:
        if self._waiting:
            output, target = map(torch.cat, zip(*self._waiting, strict=True))
            self._counts.add(output, target)
            if self._labels:
                self._labels.add(output, target)
            self._waiting = []


def read_slots(words: Mapping[str, int]) -> tuple[dict[str, float], dict[str, Any]]:
    named = slots.name_totals(words, classes.SLOT, classes.names)
    pooled = read_counts(named or slots.name_totals(words, regression.SLOT, regression.names))
    metrics, details = multi_label.by_label(words, *pooled)
    return metrics | (overlap.read(details) if overlap.MASKS in words else {}), details


def read_counts(words: Mapping[str, int]) -> tuple[dict[str, float], dict[str, Any]]:
    """Returns the metrics that are defined, and details for the report. Impossible totals give neither."""
    return classes.read(words) or (regression.read(words), {})
