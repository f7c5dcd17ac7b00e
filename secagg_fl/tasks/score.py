"""The score task: a site offers each metric on its test split as a sum and a count."""

from typing import Any

from secagg_fl.learning import local
from secagg_fl.protocol.offer import Offer
from secagg_fl.protocol.tally import Total
from secagg_fl.tasks.assignment import EXAMPLES, Assignment, metric_fields, own_metrics, read_metrics, show

KIND = "score"
REQUIRED_FIELDS = frozenset({EXAMPLES})


def perform(work: Assignment) -> Offer:
    """A site's part."""
    dataset = work.splits.test
    assert dataset is not None  # a site without one declines before it gets here
    work.model.eval()
    if work.own_code is None:
        metrics = local.score(work.model, dataset, work.task)
    else:
        metrics = own_metrics(work.own_code(work.model, dataset, work.task), len(dataset))
    fields = {EXAMPLES: len(dataset), **metric_fields("", metrics, work.log)}
    work.log.info(
        "round %d: scored the new model on %d examples%s", work.task.round, len(dataset), show(metrics)
    )
    return Offer(fields)


def read(total: Total) -> dict[str, Any]:
    return {**read_metrics("", total), EXAMPLES: round(total[EXAMPLES])}
