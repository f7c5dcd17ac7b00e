"""Finds the settings of a job that will have no effect, though the job can run."""

from collections.abc import Iterator, Sequence

from torch import nn

from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.coordinator.fit.loss_caveats import loss_caveats
from secagg_fl.coordinator.fit.run import Run
from secagg_fl.coordinator.fit.warm_start import WarmStart
from secagg_fl.data.options import DataOptions
from secagg_fl.model.builtin import ChannelsFirst
from secagg_fl.model.caveats import model_caveats
from secagg_fl.strategies.factory import unused_keys


def unused_settings(run: Run, sites: Sequence[RemoteSite]) -> Iterator[str]:
    config, settings = run.config, run.settings
    yield from model_caveats(config, run.model.spec.graph, any(site.is_older_than(0, 3) for site in sites))
    if config.args and not (config.trainer or config.scorer or settings.holdout_scorer):
        yield "`args` has no effect, since only a `trainer` or a `scorer` reads it. Name one, or remove it"
    if settings.holdout is not None and config.scorer and not settings.holdout_scorer:
        yield (
            f"`holdout` is scored by the built-in {config.loss_name}, since the `scorer` is only at the "
            "sites. `holdout_scorer` names a function here"
        )
    if settings.holdout is not None and config.keep_local:
        yield "`holdout` is scored with the starting values of `keep_local`, which only the sites train"
    if settings.maximize is not None and not settings.is_watching:
        yield "`maximize` has no effect without `patience`, `stop_at` or `keep_best`"
    if settings.keep_every and settings.keep_every > settings.rounds:
        yield f"`keep_every` keeps no model before round {settings.keep_every}. Lower it, or raise `rounds`"
    yield from settings.guessed_direction()
    yield from loss_caveats(run, sites)
    yield from unused_keys(settings, settings.rounds)
    yield from _unused_under_privacy(run, sites)
    yield from _unused_by_the_data(run)
    yield from _channels_last(run)
    if settings.start_from and not run.state.history:
        yield from WarmStart(settings.start_from).caveats(run.preprocessing)


def _unused_under_privacy(run: Run, sites: Sequence[RemoteSite]) -> Iterator[str]:
    if (privacy := run.config.privacy) is None:
        return
    for key, is_set in {"shuffle": not run.config.shuffle, "drop_last": run.config.drop_last}.items():
        if is_set and privacy.get("unit") != "site":
            yield f"`{key}` has no effect with `privacy`, which draws each batch at random"
    if privacy.get("statistics_epsilon") and not (run.preprocessing and run.preprocessing.kind == "table"):
        yield "`privacy.statistics_epsilon` buys nothing, since the sites hold no tables. Remove it"
    deltas = {site.info.budget[1] for site in sites if site.info and site.info.budget}
    if "delta" in privacy and deltas - {privacy["delta"]}:
        yield "`privacy.delta` has no effect at the sites whose budget has a delta of its own"


def _unused_by_the_data(run: Run) -> Iterator[str]:
    preprocessing, defaults = run.preprocessing, DataOptions()
    for key in DataOptions.model_fields:
        if getattr(run.settings, key) == getattr(defaults, key):
            continue
        if preprocessing is None:
            yield f"`{key}` has no effect: the sites hold tensors, which your own model takes as they are"
        elif key.startswith("picture_") and preprocessing.kind != "pictures":
            yield f"`{key}` has no effect, since the sites' data is not a folder of images"
    if run.settings.missing_inputs == "indicator" and not (preprocessing and preprocessing.kind == "table"):
        yield "`missing_inputs` has no effect, since the sites hold no tables"
    if preprocessing and preprocessing.target_scale is None:
        for name in run.settings.scales.keys() - {feature.name for feature in preprocessing.features}:
            yield f"`scales` has no effect on the label `{name}`, since the loss is not one for regression"


def _channels_last(run: Run) -> Iterator[str]:
    """A built-in model is sized to fit, so it would take an image's rows for channels with no error."""
    shape = run.preprocessing.shape if run.preprocessing and run.preprocessing.kind != "pictures" else ()
    if len(shape) < 3 or min(shape[:-1]) <= 4 or not (shape[-1] <= 4 or shape[0] == shape[1] > 2 * shape[-1]):
        return
    kinds = (ChannelsFirst, nn.Conv2d, nn.Conv3d)
    first = next((layer for layer in run.config.model.modules() if isinstance(layer, kinds)), None)
    if getattr(first, "in_channels", None) == shape[0]:
        yield (
            f"`model` takes examples of the shape {list(shape)} as {shape[0]} channels. If their channels "
            "come last, have the sites save numpy.moveaxis(x, -1, 1)"
        )
