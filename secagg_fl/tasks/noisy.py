"""The tasks whose noise is added as the site uploads, so that the sites of a sum can share it.

Each contributes a vector whose length one row, person or site can change by at most the sensitivity.
It is never shown, saved or kept, and no exact number goes with it.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import torch

from secagg_fl.data.tables.columns import Array
from secagg_fl.model.privacy import Privacy
from secagg_fl.model.state import trainable, widen
from secagg_fl.privacy.release import Release
from secagg_fl.protocol.contribution import Contribution, Weighted
from secagg_fl.protocol.refusal import Code, require
from secagg_fl.queries.bounded import BoundedQuery
from secagg_fl.strategies.aggregate import UPDATE
from secagg_fl.tasks.base import Answer, TaskContext, TaskHandler
from secagg_fl.tasks.metrics import EXAMPLES
from secagg_fl.tasks.readiness import check_private_training
from secagg_fl.tasks.request import Request
from secagg_fl.tasks.train import run_loop
from secagg_fl.training.changes import change_of
from secagg_fl.training.task import Cancelled

STATISTICS = "statistics"  # the group, and its one tensor


class NoisyTrain(TaskHandler):
    """Contributes the clipped gradients of one secret sample or, with unit = "site", its clipped update."""

    needs_model = trains = True

    def releases(self, request: Request) -> Collection[Release]:
        return [Release.UPDATE, *request.further_releases()]

    def run(self, context: TaskContext) -> Answer:
        privacy = _privacy(context)
        context.model.module.train()
        require(privacy.is_in_the_sum and not context.request.relay, Code.MALFORMED)
        check_private_training(context)  # a model that cannot train is not paid for
        steps = context.charge.pay(context.log)
        if privacy.unit == "site":
            return _noisy(context, UPDATE, _clipped_update(context, privacy.max_grad_norm))
        gradients = context.private_gradients(steps)
        sums = gradients.clipped_sum(gradients.sample())
        return _noisy(context, UPDATE, {name: -total.numpy() for name, total in sums.items()})


class CountUnits(TaskHandler):
    """Contributes its number of rows or people, which a budget treats as public. It sets the sample rate."""

    is_read_only = True

    def releases(self, request: Request) -> Collection[Release]:
        return [Release.TRAINING_TOTALS, Release.READINESS]

    def run(self, context: TaskContext) -> Answer:
        require(_privacy(context).sums_gradients, Code.MALFORMED)
        return Answer(Contribution({EXAMPLES: context.charge.units}))


class NoisyStatistics(TaskHandler):
    """Contributes the counts and moments of a table's training rows, within public bounds and lists."""

    is_read_only = True

    def releases(self, request: Request) -> Collection[Release]:
        return [Release.NOISY_STATISTICS]

    def run(self, context: TaskContext) -> Answer:
        privacy, query = _privacy(context), BoundedQuery.received(context.request.query)
        rows = query.as_table(context.rows.train)
        context.charge.for_statistics().pay(context.log)
        weights = np.full(len(rows), 1 / max(len(rows), 1) if privacy.unit == "site" else 1.0)
        if privacy.unit == "person" and rows.people is not None:
            _, person, counts = np.unique(rows.people, return_inverse=True, return_counts=True)
            weights /= counts[person]
        return _noisy(context, STATISTICS, {STATISTICS: query.vector(rows, weights, context.log.warning)})


def _privacy(context: TaskContext) -> Privacy:
    require(context.task.config.privacy is not None, Code.MALFORMED)
    return Privacy.checked(context.task.config.privacy or {})


def _noisy(context: TaskContext, group: str, vectors: Mapping[str, Array]) -> Answer:
    changes = {name: change_of(torch.from_numpy(values)) for name, values in vectors.items() if len(values)}
    return Answer(Contribution({}, {group: Weighted(1.0, changes)}, noise=context.charge.noise()))


def _clipped_update(context: TaskContext, bound: float) -> dict[str, Array]:
    """In units of the bound. Training that fails counts as zero, since a refusal would have no noise."""
    model = context.model
    zeros = {name: np.zeros(parameter.numel()) for name, parameter in trainable(model.module).items()}
    plain = replace(context.task, config=replace(context.task.config, privacy=None))
    try:
        if context.own_code:
            context.own_code(model.module, context.tensors.train, plain)
        elif len(context.tensors.train):
            run_loop(context, plain, None)
        trained = model.views.read()
        with np.errstate(all="raise", under="ignore"):
            update = {n: widen(trained[n]).astype(np.float64) - widen(model.weights[n]) for n in zeros}
            length = np.sqrt(sum(np.square(values).sum() for values in update.values()))
        if not np.isfinite(length):
            raise FloatingPointError("the update is not finite")
    except Cancelled:
        raise
    except Exception as error:
        context.log.error("training failed, so this site counts as zero in this round", exc_info=error)
        return zeros
    context.log.info("round %d: its update has length %.3g, and is clipped at %g", plain.round, length, bound)
    divisor = max(length * (1 + 1e-9) + 1e-100, bound)  # for rounding, and what was too small to be squared
    return {name: values / divisor for name, values in update.items()}
