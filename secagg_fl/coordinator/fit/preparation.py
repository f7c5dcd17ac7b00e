"""What a new run settles with the sites before round 1: the preprocessing, and whether their data agree."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from secagg_fl.coordinator.federation.query_runner import QueryRunner, schemas_of
from secagg_fl.coordinator.fit.noisy_statistics import StatisticsPurchase
from secagg_fl.coordinator.fit.run import KINDS_OF_FILES, Run
from secagg_fl.coordinator.fit.warm_start import WarmStart
from secagg_fl.coordinator.settings import FitSettings
from secagg_fl.data.names import ticked
from secagg_fl.data.preprocessing import Note, Preprocessing
from secagg_fl.data.schema import Schema
from secagg_fl.errors import SetupError
from secagg_fl.model import torch_thread
from secagg_fl.model.config import ModelConfig, output_of, privacy_of
from secagg_fl.model.example import with_output
from secagg_fl.queries.comparison import Agreed


def needs_preprocessing(config: ModelConfig, schemas: Mapping[str, Schema]) -> bool:
    """A job needs none if the model is the user's own, and the sites hold tensors."""
    has_files = any(schema.kind in KINDS_OF_FILES for schema in schemas.values())
    return has_files or not isinstance(config.model, nn.Module)


def statistics_for(
    runner: QueryRunner, config: ModelConfig, settings: FitSettings
) -> StatisticsPurchase | None:
    privacy = privacy_of(config)
    if privacy and privacy.statistics_epsilon:
        return StatisticsPurchase(runner, settings, privacy, settings.out)
    return None


async def fit_preprocessing(
    runner: QueryRunner, config: ModelConfig, settings: FitSettings, warn: Note, *, may_spend: bool = True
) -> Preprocessing:
    selection, changes = runner.federation.selection, dict[str, Any]()
    if selection:
        labels = {schema.label for schema in schemas_of(runner.sites).values()}
        for name in sorted({name for label in labels for name in selection.giveaways(label)}):
            warn(f"the feature {ticked(name)} comes from the same columns as the label, and may give it away")
        inputs = {name for schema in runner.schemas.values() for name in schema.columns}
        bands = {name: those for name, those in selection.categories().items() if name in inputs}
        settings = settings.model_copy(update={"categories": bands | settings.categories})
    fitted = await _fitted(runner, config, settings, warn, may_spend)
    if settings.missing_inputs == "indicator":
        saved = WarmStart(settings.start_from).indicators() if settings.start_from else ()
        numbers = {feature.name for feature in fitted.features if feature.categories is None}
        changes["indicators"] = tuple(
            sorted(numbers & set(saved) if saved else numbers - runner.have_no_gaps())
        )
    if selection:
        # New rows hold the columns that features are derived from, and some of those may be dates.
        dates = {name for schema in schemas_of(runner.sites).values() for name in schema.dates}
        changes["dates"] = tuple(sorted({*fitted.dates, *dates - dict(selection.derive).keys()}))
        changes["selection"] = selection.model_copy(update={"purpose": ""}).to_plain()
    return fitted.model_copy(update=changes)


async def _fitted(
    runner: QueryRunner, config: ModelConfig, settings: FitSettings, warn: Note, may_spend: bool
) -> Preprocessing:
    if (output := output_of(await torch_thread.run(with_output, config))) is None:
        raise SetupError(
            "with this `loss`, it is not known whether the labels are classes or numbers. Set `output` to "
            '"classes" for a score for each class, "logit" for one score of two classes, or "value".'
        )
    regression = output == "value"
    fit = partial(runner.fit_preprocessing, regression=regression, private=bool(config.privacy))
    if statistics := statistics_for(runner, config, settings):
        # With stand-ins first, so that a mistake in the job shows before anything is paid.
        fitted = await fit(statistics.options_with(None, warn), measure=False)
        if not may_spend and not statistics.saved():
            await statistics.willing()
            return fitted
        return await fit(statistics.options_with((await statistics.buy()).estimates, warn), measure=False)
    if settings.start_from is None:
        return await fit(settings)
    runner.leave_out_mismatched()
    columns = set.intersection(*(set(schema.columns) for schema in runner.schemas.values()))
    return await WarmStart(settings.start_from).preprocessing(settings, columns, fit, warn)


async def compare_sites(runner: QueryRunner, run: Run) -> list[str]:
    """Returns notes for the user."""
    if run.config.trainer and any(schema.kind == "other" for schema in runner.schemas.values()):
        return []  # only the trainer knows how to read such a dataset
    agreed = Agreed.of(run.preprocessing, output_of(run.config) in ("value", None))
    return await runner.compare(agreed, private=bool(run.config.privacy))
