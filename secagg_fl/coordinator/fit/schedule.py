"""Each round's config: the user's function of the round, then its learning rate."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from secagg_fl.coordinator.fit.checks import check_optimizers
from secagg_fl.coordinator.settings import FitSettings
from secagg_fl.data.names import ticked
from secagg_fl.errors import SetupError
from secagg_fl.model.config import ModelConfig, config_from, default_rate, privacy_of, settings_of
from secagg_fl.model.conflicts import STATEFUL_KEYS
from secagg_fl.model.losses import LOSSES
from secagg_fl.model.lr_schedule import LrSchedule
from secagg_fl.strategies.factory import check_change, check_strategy
from secagg_fl.text import listed

ConfigForRound = Callable[[int], ModelConfig | Mapping[str, Any]]
_FIXED = ("site_model", "site_model_args", *STATEFUL_KEYS, "privacy")


def config_of_round(
    number: int,
    config: ModelConfig,
    settings: FitSettings,
    config_for_round: ConfigForRound | None = None,
    warn: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """As it travels. The rate is worked out here, so a site's own trainer finds it in `optimizer_args`."""
    if config_for_round:
        base, config = config, _changed(config, config_for_round(number), f"`config_for_round({number})`")
        for text in _dropped(base, config):
            warn(text)
        check_strategy(settings, config)
    plain = settings_of(config)
    plain.pop("lr_decay", None)
    rate = config.optimizer_args.get("lr", default_rate(config.optimizer))
    if config.lr_schedule:
        plain["lr_schedule"] = {"rounds": settings.rounds} | config.lr_schedule
        privacy = privacy_of(config)
        if not (config.trainer or (privacy and privacy.sums_gradients)):
            return plain  # the built-in loop follows it step by step
        factor = LrSchedule.checked(plain.pop("lr_schedule")).factor(number)
        rate *= factor
    elif number <= settings.warmup_rounds and settings.warmup_lr:
        factor, rate = settings.warmup_lr / (rate or settings.warmup_lr), settings.warmup_lr
    elif config.lr_decay != 1:
        rate *= (factor := config.lr_decay ** (number - 1))
    else:
        return plain
    if groups := config.optimizer_groups:
        plain["optimizer_groups"] = {
            p: g | {"lr": g["lr"] * factor} if "lr" in g else g for p, g in groups.items()
        }
    return plain | {"optimizer_args": config.optimizer_args | {"lr": rate}}


def _changed(config: ModelConfig, returned: object, source: str) -> ModelConfig:
    try:
        if isinstance(returned, Mapping):
            if returned.get("model", config.model) is not config.model:
                raise SetupError("`model` cannot change between rounds. Leave it out.")
            returned = config_from(config.model, {**settings_of(config), "loss": config.loss, **returned})
        if not isinstance(returned, ModelConfig):
            raise SetupError(f"return a ModelConfig or a dict of changes, not a {type(returned).__name__}")
        shares_noise = "noise_among" in (config.privacy or {})
        for key in (*_FIXED, "optimizer") if config.keep_optimizer or shares_noise else _FIXED:
            if getattr(returned, key) != getattr(config, key):
                raise SetupError(f"`{key}` cannot change between rounds. Give it as in `config`.")
        if returned.loss != config.loss and any(LOSSES[c.loss_name].takes_output for c in (config, returned)):
            raise SetupError("only a built-in `loss` can change between rounds. Give it as in `config`.")
        check_change(config, returned)
        check_optimizers(replace(returned, model=config.model))
    except SetupError as error:
        raise SetupError(f"{source}: {error}") from None
    return returned


def _dropped(base: ModelConfig, changed: ModelConfig) -> Iterator[str]:
    """A table that is returned replaces the whole of the job's, which is easily missed."""
    for table, owner in {"optimizer_args": "optimizer", "loss_args": "loss", "args": "trainer"}.items():
        lost = sorted(getattr(base, table).keys() - getattr(changed, table).keys())
        if lost and getattr(base, owner) == getattr(changed, owner):
            yield (
                f"`config_for_round` drops {listed(map(ticked, lost))} from `{table}`. To keep the others, "
                f"return config.{table} | your changes; to turn one off, give it its default"
            )
