"""Rows that the coordinator has itself, and a model's scores on them."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Subset

from secagg_fl.coordinator.fit.run import Run
from secagg_fl.data.datasets import Dataset
from secagg_fl.data.flow import Flow
from secagg_fl.data.inputs import read_labelled
from secagg_fl.data.preprocessing import Note
from secagg_fl.errors import SetupError
from secagg_fl.model.batch import ModelDataMismatch
from secagg_fl.model.state import duplicate
from secagg_fl.protocol import exact
from secagg_fl.protocol.refusal import Refusal
from secagg_fl.references import describe_error
from secagg_fl.tasks import evaluate
from secagg_fl.tasks.metrics import finding_fields, means_of, own_metrics
from secagg_fl.training.batches import BatchRunner
from secagg_fl.training.scoring import score
from secagg_fl.training.task import Task, derive_seed, seed_everything


def read_holdout(run: Run, flow: Flow, warn: Note) -> Dataset:
    source = run.settings.holdout
    try:
        dataset = read_labelled(
            run.preprocessing, Path(source) if isinstance(source, str) else source, flow=flow, warn=warn
        )
        if not len(dataset):
            raise SetupError("it has no examples")
        _try(run, dataset)
    except (SetupError, ModelDataMismatch) as error:
        has_advice = isinstance(source, str) and " = " in str(error)
        where = ' Its keys go in a table: holdout = { test = "FILE", KEY = ... }.' * has_advice
        raise SetupError(f"`holdout` cannot be scored: {error}{where}") from None
    return dataset


def _try(run: Run, dataset: Dataset) -> None:
    """On two rows, with the labels of all. A user's function may need every class, so it gets all rows."""
    if run.settings.holdout_scorer:
        score_holdout(run, dataset, 0)
        return
    (model, task), rows = _model_and_task(run, 0), min(2, len(dataset))
    score(model, Subset(dataset, range(rows)), task)
    runner = BatchRunner(model, dataset, task)
    runner.check_labels(dataset, runner.run(torch.arange(rows)))


def score_holdout(run: Run, dataset: Dataset, number: int) -> evaluate.Scores:
    model, task = _model_and_task(run, number)
    fields: dict[str, float] = {}
    if scorer := run.settings.holdout_scorer:
        seed_everything(task.seed, task.device)
        try:
            with torch.no_grad():
                metrics = own_metrics(scorer(model, dataset, task), len(dataset))
        except Refusal as refusal:
            raise ModelDataMismatch(f"`holdout_scorer`: {refusal.detail}") from None
        except Exception as error:
            raise ModelDataMismatch(f"`holdout_scorer` raised {describe_error(error)}") from error
    else:
        metrics, counts, findings = score(model, dataset, task)
        fields = finding_fields(findings, len(dataset)) | counts.slots()
    unusable = [name for name, pair in metrics.items() if not all(map(exact.is_finite, pair))]
    for name, (total, count) in metrics.items():
        fields |= {} if name in unusable else {f"sum/{name}": total, f"count/{name}": count}
    words = {name: exact.encode(value) for name, value in fields.items() if exact.is_finite(value)}
    scores = evaluate.combined(means_of(fields), words, len(dataset))
    for name in unusable[:1]:
        scores.caveats.append(f"the {name} on `holdout` is not finite. Look for NaN or infinity in its rows")
    return scores


def _model_and_task(run: Run, number: int) -> tuple[nn.Module, Task]:
    model = duplicate(run.model.module())  # a forward may write to its weights, as with max_norm
    model.eval()
    device = next((tensor.device for tensor in model.state_dict().values()), torch.device("cpu"))
    seed, folder = derive_seed(run.settings.seed, number), Path(run.settings.out or ".")
    return model, Task(number, run.config, "", device, seed, folder, lambda: False)
