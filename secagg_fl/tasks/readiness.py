"""The tasks that ask whether a site could train. They step, keep, spend and sum nothing."""

from collections.abc import Collection

from secagg_fl.privacy.accountant import Steps
from secagg_fl.privacy.models import NotPrivate
from secagg_fl.privacy.release import Release
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.tasks.base import Answer, TaskContext, TaskHandler
from secagg_fl.tasks.request import Request
from secagg_fl.training.batches import BatchRunner, BatchTotals
from secagg_fl.training.order import BatchOrder

AFFORDABLE_ROUNDS = "affordable rounds"
_MAX_ROWS = 256


class Select(TaskHandler):
    """Does the site take the job's selection? It has been applied by the time that any task runs."""

    is_read_only = True

    def releases(self, request: Request) -> Collection[Release]:
        return []

    def run(self, context: TaskContext) -> Answer:
        return Answer()


class Precheck(TaskHandler):
    """Do the data and the budget allow this round? It is asked of all before any site trains."""

    trains = is_read_only = True
    may_release = (Release.UNAPPROVED_FIT,)

    def releases(self, request: Request) -> Collection[Release]:
        statistics = [Release.NOISY_STATISTICS] * (request.query is not None)
        return [Release.READINESS, *statistics, *request.further_releases()]

    def run(self, context: TaskContext) -> Answer:
        if context.request.query is not None:
            context.charge.for_statistics().check()
            return Answer()
        if Release.UNAPPROVED_FIT in context.allowed:
            _ = context.tensors  # raises if the rows do not fit
        context.charge.check()
        return Answer()


class DryRun(TaskHandler):
    """Would one batch run? A site's own trainer cannot be tried, so for it only the model is built."""

    needs_model = trains = is_read_only = True

    def releases(self, request: Request) -> Collection[Release]:
        return [Release.READINESS, *request.further_releases()]

    def run(self, context: TaskContext) -> Answer:
        task, module, dataset = context.task, context.model.module.train(), context.tensors.train
        findings = BatchTotals()
        if task.config.privacy:
            findings = check_private_training(context)
        elif context.own_code is None:
            order = BatchOrder(len(dataset), task.config, 0, 1)
            rows = order.batches_of(next(iter(order)))[0][:_MAX_ROWS]
            runner = BatchRunner(module, dataset, task)
            result, findings = runner.try_on(runner.fetch(rows)), runner.findings
            result.objective.backward()
            for split in [dataset] if task.config.scorer else context.tensors:
                runner.check_labels(split, result)
        context.own_updates()  # raises if `update_args` does not suit it
        request, rounds = context.request, None
        if request.rounds:  # a request with a query has yet to buy its statistics
            rounds = context.charge.affordable_rounds(after_statistics=request.query is not None)
        doubts: dict[str, float] = {doubt.field: 1 for doubt in findings.doubts}
        return Answer(metrics=doubts if rounds is None else doubts | {AFFORDABLE_ROUNDS: rounds})


def check_private_training(context: TaskContext) -> BatchTotals:
    """It tries the model on made-up inputs, so the verdict says nothing about any row."""
    if context.own_code or not context.charge.units:  # with unit = "site"
        return BatchTotals()
    try:
        return context.private_gradients(Steps(1 / context.charge.units, 1.0, 0)).findings
    except NotPrivate as error:
        raise Refusal(Code.NOT_PRIVATE, detail=str(error)) from None
