"""The score task: a site contributes each metric as a sum and a count, and the counts behind the curves."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from secagg_fl.privacy.release import Release
from secagg_fl.protocol.contribution import Contribution
from secagg_fl.protocol.total import Total
from secagg_fl.tasks.base import Answer, TaskContext, TaskHandler
from secagg_fl.tasks.metrics import (
    EXAMPLES,
    describe,
    doubts_in,
    finding_fields,
    means_of,
    metric_fields,
    own_metrics,
)
from secagg_fl.tasks.request import Request
from secagg_fl.training.metrics import read_slots
from secagg_fl.training.metrics.multi_label import MAX_LABELS
from secagg_fl.training.scoring import score

REQUIRED_FIELDS = frozenset({EXAMPLES})
_NOT_BY_LABEL = (
    f"the labels are more than {MAX_LABELS}, or not equally many in all rows, so AUROC, precision and recall "
    "are of all values together, which flatters a multi-label model. For each label's own, name a `scorer`. "
    "If they are positions of one label, store them with a further axis, as [rows, 1, length]"
)


class Scores(NamedTuple):
    """A model's metrics on one set of rows."""

    metrics: dict[str, Any]
    details: dict[str, Any]  # the confusion matrix and curves, for the report
    caveats: list[str]


class Evaluate(TaskHandler):
    """Scores the received model on one split."""

    needs_model = scores = True
    may_release = (Release.SCORE_COUNTS, Release.OWN_METRICS)

    def releases(self, request: Request) -> Collection[Release]:
        return [Release.SCORES]

    def run(self, context: TaskContext) -> Answer:
        split, task, module = context.request.split, context.task, context.model.module.eval()
        dataset = getattr(context.tensors, split)
        context.restore_local_tensors()
        if context.own_code is None:
            metrics, counts, findings = score(module, dataset, task)
            counted = finding_fields(findings, len(dataset))
            counted |= counts.slots() if Release.SCORE_COUNTS in context.allowed else {}
        else:
            with torch.no_grad():
                metrics, counted = own_metrics(context.own_code(module, dataset, task), len(dataset)), {}
        fields = {EXAMPLES: len(dataset), **metric_fields("", metrics, context.log), **counted}
        context.log.info(
            "round %d: scored the new model on %d %sexamples%s",
            *(task.round, len(dataset), "training " * (split == "train"), describe(metrics)),
        )
        return Answer(Contribution(fields), {} if context.outbox is None else means_of(fields))


def read(total: Total) -> Scores:
    """The coordinator's part: the pooled scores."""
    return combined(means_of(total.words), total.words, round(total[EXAMPLES]))


def combined(means: Mapping[str, float], words: Mapping[str, int], examples: int) -> Scores:
    derived, details = read_slots(words)
    caveats = doubts_in(words) + [_NOT_BY_LABEL] * (details.get("labels") == 0)
    return Scores({**means, **derived, EXAMPLES: examples}, details, caveats)
