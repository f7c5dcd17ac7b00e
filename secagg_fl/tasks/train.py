"""The train task: a site contributes its weighted change to every tensor."""

import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from secagg_fl.model.config import privacy_of
from secagg_fl.model.global_model import blob_of
from secagg_fl.model.lr_schedule import LrSchedule
from secagg_fl.model.state import matching, prefixed, trainable, under
from secagg_fl.privacy.release import Release
from secagg_fl.protocol import exact
from secagg_fl.protocol.contribution import Change, Contribution, Weighted
from secagg_fl.protocol.refusal import Code, Refusal, require
from secagg_fl.protocol.total import Total
from secagg_fl.runs.curves import Plotter
from secagg_fl.runs.weights import shaped
from secagg_fl.strategies.aggregate import UPDATE
from secagg_fl.strategies.base import LocalUpdate
from secagg_fl.strategies.factory import build_local_updates
from secagg_fl.tasks import rows
from secagg_fl.tasks.base import LOCAL, Answer, TaskContext, TaskHandler
from secagg_fl.tasks.metrics import (
    EXAMPLES,
    Metrics,
    describe,
    finding_fields,
    means_of,
    metric_fields,
    own_metrics,
)
from secagg_fl.tasks.readiness import check_private_training
from secagg_fl.tasks.request import Request
from secagg_fl.tasks.trainer import Trainer
from secagg_fl.training import loop
from secagg_fl.training.batches import BatchRunner, BatchTotals
from secagg_fl.training.changes import change_of, changes_between
from secagg_fl.training.order import BatchOrder
from secagg_fl.training.task import Task, derive_seed

WEIGHT = "weight"
REQUIRED_FIELDS = frozenset({WEIGHT, EXAMPLES})
_OWN = "train/"  # before a trainer's metrics
_OPTIMIZER = "optimizer/"  # in the local state

Groups = dict[str, dict[str, Change]]


class Train(TaskHandler):
    """Trains the received model. In a relay the model itself is the answer, and nothing is summed yet."""

    needs_model = trains = True
    may_release = (Release.OWN_METRICS, Release.OWN_MODEL, Release.PREPROCESSING)

    def releases(self, request: Request) -> Collection[Release]:
        return [Release.UPDATE, *request.further_releases()]

    def run(self, context: TaskContext) -> Answer:
        request, model, folder = context.request, context.model, context.folder
        privacy = privacy_of(context.task.config)
        require(not (privacy and privacy.is_in_the_sum), Code.MALFORMED)
        names = [spec.name for spec in model.spec.state]
        local = set(matching(names, context.task.config.keep_local))
        with Plotter(folder.write_curves if folder else None, context.outbox) as plot:
            contribution = _contribution(context, plot, local)
        if local:
            state = model.module.state_dict()
            context.local_state.update({LOCAL + name: state[name] for name in local})

        shared = [spec.name for spec in model.spec.state if spec.size and spec.name not in local]
        trained = model.views.read() if folder or request.relay else {}

        def save() -> None:
            if folder:
                disclosed = shared if Release.OWN_MODEL in context.allowed else None
                folder.write_trained(shaped(model.spec.state, trained), request.round, disclosed)

        if not request.relay:
            return Answer(contribution, local_state=context.local_state, save=save if folder else None)
        save()
        context.relayed.clear()
        context.relayed[request.round] = Contribution(contribution.scalars)
        return Answer(tensors=[blob_of(trained[name]) for name in shared], local_state=context.local_state)


class RelayMetrics(TaskHandler):
    """Contributes the loss and the count of the relay round that it has just trained, once."""

    def releases(self, request: Request) -> Collection[Release]:
        return [Release.TRAINING_TOTALS]

    def run(self, context: TaskContext) -> Answer:
        contribution = context.relayed.get(context.request.round)
        context.relayed.clear()
        if contribution is None:
            raise Refusal(Code.NOTHING_HELD)
        return Answer(contribution)


def read(total: Total) -> dict[str, Any]:
    """The coordinator's part: the round's pooled metrics."""
    own = means_of(total.words, _OWN)
    return {EXAMPLES: round(total[EXAMPLES]), **means_of(total.words), **({"train": own} if own else {})}


def _contribution(context: TaskContext, plot: loop.Plot | None, local: Collection[str]) -> Contribution:
    task, model, dataset = context.task, context.model, context.tensors.train
    first_data, examples, began = rows.FirstData(context), len(dataset), time.perf_counter()
    # The number of rows would show how many one person has, or how many are selected.
    if context.people is not None or context.charge.budget:
        examples = context.charge.units
    model.module.train()
    context.restore_local_tensors()
    metrics: Metrics
    trainer = Trainer(context)
    if context.own_code is None:
        findings, seen, groups = run_loop(context, task, plot)
        total, count = (part / (findings.rows or 1) * examples for part in findings.loss_by_row)
        metrics, prefix = {"loss": (total, count)} if findings.rows else {}, ""
    else:
        findings = BatchTotals()
        metrics, prefix = own_metrics(trainer.run(), examples), _OWN
        seen, groups = examples, {}  # how often the site's own loop went through them is not known
        for name, (total, count) in metrics.items():
            if plot and count:
                plot(_OWN + name, task.round, total / count)
    seconds = max(time.perf_counter() - began, 1e-9)

    weight = _weight(context, examples, findings)
    fields = {WEIGHT: weight, EXAMPLES: examples, **metric_fields(prefix, metrics, context.log)}
    update = changes_between(model.views.read(), model.weights) | groups.pop(UPDATE, {})
    fields |= trainer.flags(update) if context.own_code else finding_fields(findings, examples)
    groups = {UPDATE: update, **groups}
    weighted = {group: _weighted(group, changes, weight, local) for group, changes in groups.items()}
    context.log.info(
        "round %d: trained on %d examples in %.2f s (%.0f examples/s)%s",
        *(task.round, seen, seconds, seen / seconds, describe(metrics)),
    )
    first_data.keep()
    return Contribution(fields | first_data.flags(), weighted, rounding_seed=task.seed)


def _weight(context: TaskContext, examples: int, findings: BatchTotals) -> float:
    """With each row weighing what its labels do, one full batch at every site gives the pooled step."""
    if context.request.weighting == "equal":
        return 1
    return (
        examples if context.request.relay or findings.mean_weight is None else examples * findings.mean_weight
    )


def _weighted(group: str, changes: Mapping[str, Change], weight: float, local: Collection[str]) -> Weighted:
    for name, change in changes.items():
        if not exact.is_finite(weight * change.largest):
            fix = "Look for NaN or infinity in the data, or lower the learning rate."
            raise Refusal(Code.NOT_FINITE, detail=f"The {group} of {name} is not finite. {fix}")
    return Weighted(weight, {name: change for name, change in changes.items() if name not in local})


def run_loop(context: TaskContext, task: Task, plot: loop.Plot | None) -> tuple[BatchTotals, int, Groups]:
    """The built-in loop with the job's local updates around it. It advances the local state."""
    config, module, state = task.config, context.model.module, context.local_state
    gradients, optimizer = _gradients(context, task, plot), loop.new_optimizer(module, config)
    if config.keep_optimizer:
        loop.restore_optimizer(optimizer, trainable(module), under(_OPTIMIZER, state))
    updates = build_local_updates(config, context.own_updates())
    states = {prefix: {n: state.pop(prefix + n) for n in under(prefix, state)} for prefix in updates}
    for prefix, update in updates.items():
        update.begin(module, context.model.broadcast, states[prefix])

    before_step: list[Callable[[], object]] = [update.before_step for update in updates.values()]
    if config.clip_norm:  # first, so that no method's correction is cut short
        before_step.insert(0, partial(clip_grad_norm_, list(trainable(module).values()), config.clip_norm))
    rate_factor = config.lr_schedule and partial(LrSchedule.checked(config.lr_schedule).factor, task.round)
    _, seen = loop.train(gradients, optimizer, before_step, rate_factor)

    groups: Groups = {}
    for prefix, update in updates.items():
        groups |= _finish(update, states[prefix], trainable(module))
        state.update(prefixed(prefix, states[prefix]))
    if config.keep_optimizer:
        state.update(prefixed(_OPTIMIZER, loop.optimizer_state(optimizer, trainable(module))))
    return gradients.findings, seen, groups


def _gradients(context: TaskContext, task: Task, plot: loop.Plot | None) -> loop.Gradients:
    module, dataset = context.model.module, context.tensors.train
    if task.config.privacy:
        check_private_training(context)  # a model that cannot train is not paid for
        return context.private_gradients(context.charge.pay(context.log))
    order = BatchOrder(
        len(dataset), task.config, derive_seed(context.request.seed, task.site), context.local_round
    )
    return loop.PlainGradients(BatchRunner(module, dataset, task), order, plot)


def _finish(update: LocalUpdate, state: Mapping[str, object], parameters: Mapping[str, Tensor]) -> Groups:
    groups, name = update.finish() or {}, type(update).__name__
    if not all(isinstance(tensors, Mapping) for tensors in groups.values()):
        raise TypeError(f"{name}.finish should return {{group: {{name: tensor}}}}")
    for key, change in groups.get(UPDATE, {}).items():
        if key not in parameters or change.shape != parameters[key].shape:
            raise TypeError(f"{name}.finish gives an {UPDATE!r} for {key}, but trains nothing of that shape")
    if state and not type(update).keeps_state:
        raise TypeError(f"{name} wrote to `state`, which would be lost; give its class keeps_state = True")
    if not all(isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items()):
        raise TypeError(f"{name} may keep only tensors in `state`, each under a name")
    return {
        group: {n: change_of(tensor) for n, tensor in tensors.items()} for group, tensors in groups.items()
    }
