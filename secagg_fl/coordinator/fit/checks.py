"""Finds at the coordinator what would stop a job at every site, before any site is asked."""

from torch import nn

from secagg_fl.coordinator.settings import FitSettings
from secagg_fl.errors import SetupError
from secagg_fl.model.config import OPTIMIZERS, ModelConfig, check_optimizer, privacy_of
from secagg_fl.model.losses import OWN
from secagg_fl.model.privacy import Privacy
from secagg_fl.model.sharing import overlapping
from secagg_fl.model.state import kept_local, matching, state_specs, trainable
from secagg_fl.privacy.models import NotPrivate, check_private
from secagg_fl.protocol.encoding import MAX_SITES_AT_16_BITS
from secagg_fl.strategies.factory import check_strategy
from secagg_fl.strategies.settings import StrategySettings
from secagg_fl.text import listed


def check_job(config: ModelConfig, settings: FitSettings) -> None:
    _check_privacy(privacy_of(config), settings)
    for key in (key for key in ("trainer", "scorer") if callable(getattr(config, key))):
        raise SetupError(
            f"`{key}` is a function, which only `simulate` takes, since no code travels to a real site. List "
            f"it under [{key}s] in each worker.toml, and give that name."
        )
    if config.loss == OWN:
        raise SetupError('`loss` should be the module or function itself; in job.toml, "file.py:name".')
    if config.example is not None and not isinstance(config.model, nn.Module):
        raise SetupError("`example` has no meaning with a built-in `model`, which fits the data. Remove it.")
    check_optimizers(config)
    check_strategy(settings, config)
    if isinstance(config.model, nn.Module):
        check_model(config)
    elif config.site_model:
        raise SetupError('with `site_model`, `model` must be your own class, such as "net.py:Net".')


def check_optimizers(config: ModelConfig) -> None:
    if config.trainer:
        return
    check_optimizer("optimizer", OPTIMIZERS, config.optimizer, config.optimizer_args)
    for pattern, arguments in config.optimizer_groups.items():
        try:
            check_optimizer("optimizer", OPTIMIZERS, config.optimizer, config.optimizer_args | arguments)
        except SetupError as error:
            raise SetupError(f"`optimizer_groups`, for {pattern!r}: {error}") from None
        if isinstance(config.model, nn.Module) and not matching(names := trainable(config.model), [pattern]):
            raise SetupError(
                f"`optimizer_groups` has {pattern!r}, which matches none of: {listed(names, 40)}."
            )


def check_model(config: ModelConfig) -> None:
    if not (config.trainer or config.site_model or any(p.requires_grad for p in config.model.parameters())):
        raise SetupError("the model has no parameter to train. Leave at least one with requires_grad=True.")
    if config.keep_local:
        _check_keep_local(config.model, config.keep_local)
    if config.privacy:
        try:
            check_private(config.model, None)
        except NotPrivate as error:
            raise SetupError(f"the model cannot be trained privately: {error}") from None


def check_bits(settings: StrategySettings, sites: int) -> None:
    sites = min(sites, settings.workers_per_round or sites)
    if settings.bits == 16 and sites > MAX_SITES_AT_16_BITS:
        raise SetupError(
            f"`bits` = 16 leaves too little precision for {sites} sites; it serves up to "
            f"{MAX_SITES_AT_16_BITS}. Remove the key to use 32 bits."
        )


def _check_privacy(privacy: Privacy | None, settings: FitSettings) -> None:
    buys = bool(privacy and privacy.statistics_epsilon)
    for key in ("bounds", "candidates"):
        if getattr(settings, key) and not buys:
            raise SetupError(
                f"`{key}` needs a `statistics_epsilon` under [config.privacy] to pay with. Set one."
            )
    if privacy is None:
        return
    in_the_sum = "`noise_among`" if privacy.noise_among else 'unit = "site"' * privacy.is_in_the_sum
    statistics = "`statistics_epsilon`" * buys
    conflicts = {
        "`protocol` = 1": settings.protocol == 1 and (in_the_sum or statistics),
        "`bits` = 16": settings.bits == 16 and in_the_sum,
        'mode = "relay"': settings.mode == "relay" and in_the_sum,
        "`start_from`, which brings its own scales,": settings.start_from and statistics,
    }
    for key, other in conflicts.items():
        if other:
            raise SetupError(f"{key} cannot be used with {other} in [config.privacy]. Remove one.")
    if (sampled := settings.workers_per_round) and sampled < (privacy.noise_among or 0):
        raise SetupError(
            f"`workers_per_round` is {sampled}, but `privacy.noise_among` is {privacy.noise_among}. "
            "Raise the first, or lower the second."
        )


def _check_keep_local(model: nn.Module, patterns: list[str]) -> None:
    stored, tensors = [spec.name for spec in state_specs(model) if spec.size], model.state_dict()
    names, local = [name for name in tensors if tensors[name].numel()], kept_local(model, patterns)
    for pattern in patterns:
        if not matching(names, [pattern]):
            raise SetupError(f"`keep_local` has {pattern!r}, which matches none of: {listed(names, 40)}.")
    for one, other in overlapping({name: tensors[name] for name in stored}):
        if (one in local) != (other in local):
            raise SetupError(f"{one} and {other} share memory, so `keep_local` must name both or neither.")
    if local.issuperset(stored):
        raise SetupError(
            "`keep_local` matches every tensor, so nothing would be trained together. Narrow it."
        )
