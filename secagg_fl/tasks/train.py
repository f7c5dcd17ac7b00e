"""The train task: a site offers its weighted change to every tensor, and the coordinator adds the mean."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from secagg_fl.learning import batches, local
from secagg_fl.learning.changes import changes_between
from secagg_fl.learning.server import add_mean
from secagg_fl.learning.task import derive_seed
from secagg_fl.protocol import exact
from secagg_fl.protocol.encoding import Sizes
from secagg_fl.protocol.offer import Change, Offer, Weighted
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.protocol.tally import Total
from secagg_fl.tasks.assignment import EXAMPLES, Assignment, metric_fields, own_metrics, read_metrics, show
from secagg_fl.tasks.joint_model import JointModel

KIND = "train"
_WEIGHT = "weight"
_GROUP = "update"
_OWN = "train/"
REQUIRED_FIELDS = frozenset({_WEIGHT, EXAMPLES})


def perform(work: Assignment) -> Offer:
    """A site's part."""
    task, dataset = work.task, work.splits.train
    examples, began = len(dataset), time.perf_counter()
    work.model.train()
    if work.own_code is None:
        order = batches.shuffled(examples, task.config, derive_seed(work.request.seed, task.site), task.round)
        loss, seen = local.train(work.model, dataset, task, order)
        metrics, prefix = {"loss": (loss * examples, float(examples))}, ""
    else:
        metrics, prefix = own_metrics(work.own_code(work.model, dataset, task), examples), _OWN
        seen = examples  # how often the site's own loop went through them is not known
    seconds = max(time.perf_counter() - began, 1e-9)
    fields = {_WEIGHT: examples, EXAMPLES: examples, **metric_fields(prefix, metrics, work.log)}
    update = Weighted(examples, _finite_changes(work, examples))
    work.log.info(
        "round %d: trained on %d examples in %.2f s (%.0f examples/s)%s",
        *(task.round, seen, seconds, seen / seconds, show(metrics)),
    )
    return Offer(fields, {_GROUP: update}, rounding_seed=task.seed)


def _finite_changes(work: Assignment, weight: float) -> dict[str, Change]:
    changes = changes_between(work.state.read(), work.received)
    for name, change in changes.items():
        if not exact.is_finite(weight * change.largest):
            fix = "Look for NaN or infinity in the data, or lower the learning rate."
            raise Refusal(Code.NOT_FINITE, detail=f"The update of {name} is not finite. {fix}")
    return changes


def sizes(model: JointModel) -> Sizes:
    return {_GROUP: model.sizes}


def is_plausible(total: Total) -> bool:
    return total[_WEIGHT] > 0


def apply(total: Total, model: JointModel, each: Callable[..., Iterable[None]] = map) -> None:
    """The coordinator's step. `each` may spread the tensors over threads."""
    moved = total.tensors(_GROUP)

    def step(name: str) -> None:
        summed, unit = moved[name]
        add_mean(name, model.values[name], summed, unit / total[_WEIGHT])
        model.changed([name])  # hashed while it is still in the CPU's cache

    list(each(step, moved))


def read(total: Total) -> dict[str, Any]:
    own = read_metrics(_OWN, total)
    return {EXAMPLES: round(total[EXAMPLES]), **read_metrics("", total), **({"train": own} if own else {})}
