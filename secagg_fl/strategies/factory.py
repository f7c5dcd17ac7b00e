"""Turns a job's keys into its strategy at the coordinator, and into its local updates at a site."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from secagg_fl.errors import SetupError
from secagg_fl.model.config import ModelConfig, check_optimizer, default_rate, privacy_of
from secagg_fl.model.global_model import GlobalModel
from secagg_fl.model.losses import unequal_weights
from secagg_fl.strategies import scaffold
from secagg_fl.strategies.aggregate import UPDATE, Aggregate
from secagg_fl.strategies.amplified import Amplified
from secagg_fl.strategies.base import LocalUpdate, State, Strategy, Weights, Wrapper
from secagg_fl.strategies.custom import CustomStrategy, check_methods, overrides
from secagg_fl.strategies.fedopt import SERVER_OPTIMIZERS, FedOpt
from secagg_fl.strategies.fedprox import ProximalUpdate
from secagg_fl.strategies.sampling import Sampling
from secagg_fl.strategies.settings import StrategySettings
from secagg_fl.strategies.wait_for_all import WaitForAll


def build_strategy(
    keys: StrategySettings, config: ModelConfig, model: GlobalModel, seed: int, warn: Callable[[str], None]
) -> Wrapper:
    """The keys combine freely, so each method wraps those before it."""
    step = FedOpt(keys.server_optimizer, keys.server_optimizer_args) if keys.server_optimizer else Strategy()
    strategy: Wrapper = _AveragedBuffers(
        CustomStrategy(keys.strategy, step, model, seed, warn) if keys.strategy else step, model
    )
    if keys.wait_for_all or keys.workers_per_round:
        sampling = WaitForAll if keys.wait_for_all else Sampling
        strategy = sampling(strategy, keys.workers_per_round, seed, keys.draw == "permutation")
    if config.scaffold:
        strategy = scaffold.Scaffold(strategy)
    if keys.amplify_every and keys.amplify_by:
        strategy = Amplified(strategy, keys.amplify_every, keys.amplify_by, keys.warmup_rounds)
    return strategy


def build_local_updates(config: ModelConfig, own: Mapping[str, LocalUpdate]) -> dict[str, LocalUpdate]:
    """In the order in which they change the gradients, each under the prefix of its stored state."""
    updates = {
        scaffold.SAVED: scaffold.ScaffoldUpdate() if config.scaffold else None,
        **{f"update/{name!r}/": update for name, update in own.items()},
        "proximal/": ProximalUpdate(config.proximal_mu) if config.proximal_mu else None,
    }
    return {prefix: update for prefix, update in updates.items() if update is not None}


def takes_an_update(config: ModelConfig) -> bool:
    """A trainer would pass a user's local update over, and SCAFFOLD would take its broadcast."""
    return not (config.trainer or config.scaffold)


def check_strategy(keys: StrategySettings, config: ModelConfig) -> None:
    """Refuses keys that would be ignored, or that would undo each other."""
    if name := keys.server_optimizer:
        check_optimizer("server_optimizer", SERVER_OPTIMIZERS, name, keys.server_optimizer_args)
    if config.lr_schedule and keys.warmup_lr:
        raise SetupError("`warmup_lr` cannot be used with `lr_schedule`, which has a `warmup`. Remove one.")
    is_relay = keys.mode == "relay"
    if config.scaffold and is_relay:
        raise SetupError('`scaffold` has no meaning with mode = "relay", which sums no updates. Remove one.')
    if (privacy := privacy_of(config)) and privacy.sums_gradients:
        _check_pooled_step(keys)
    if (own := keys.strategy) is None:
        return
    check_methods(type(own), Strategy, "the strategy")
    if not (own.update is None or (isinstance(own.update, str) and 0 < len(own.update) <= 200)):
        raise SetupError(
            f"the strategy's `update` should be a name in the sites' [updates], not {own.update!r:.80}"
        )
    for method in ("broadcast", "groups"):
        if overrides(own, method) and own.update is None:
            raise SetupError(
                f"the strategy has `{method}`, which is for a LocalUpdate. Name one in `update`."
            )
    given = {**vars(config), **vars(keys), 'mode = "relay"': is_relay}
    conflicts = {
        "step": ("server_optimizer", 'mode = "relay"'),
        "select": ("workers_per_round", "wait_for_all"),
        "update": ("trainer", "privacy", "scaffold", "wait_for_all", 'mode = "relay"'),
    }
    for part, others in conflicts.items():
        for key in others if (own.update if part == "update" else overrides(own, part)) else ():
            if given[key]:
                raise SetupError(
                    f"`{key}` cannot be used with a strategy that has its own `{part}`. Remove one."
                )


def pooled_step(config: Mapping[str, Any]) -> Strategy:
    """Where the sites sum gradients, the coordinator takes the step of the round's own optimiser."""
    name = config.get("optimizer", ModelConfig.optimizer)
    return FedOpt(
        name, {"lr": default_rate(name), **config.get("optimizer_args", {})}, config.get("optimizer_groups")
    )


def _check_pooled_step(keys: StrategySettings) -> None:
    conflicts = {
        'weighting = "equal"': keys.weighting == "equal",
        "`server_optimizer`": keys.server_optimizer,
        "`wait_for_all`": keys.wait_for_all,
        "a strategy with its own `step`": keys.strategy and overrides(keys.strategy, "step"),
    }
    for key in (key for key, is_set in conflicts.items() if is_set):
        raise SetupError(
            f"{key} cannot be used with `noise_among`, where a round is one step of `optimizer` on the "
            "pooled rows. Remove one."
        )


def unused_keys(keys: StrategySettings, rounds: int) -> Iterator[str]:
    if keys.warmup_rounds and not (keys.warmup_lr or keys.amplify_every):
        yield "`warmup_rounds` has no effect without `warmup_lr` or `amplify_every`"
    if keys.amplify_every and (first := keys.warmup_rounds + keys.amplify_every) > rounds:
        yield f"`amplify_every` has no effect before round {first}. Lower it, or raise `rounds`"


class _AveragedBuffers(Wrapper):
    """Buffers get the plain mean whatever the step: momentum could take a running variance below zero."""

    def __init__(self, inner: Strategy, model: GlobalModel) -> None:
        super().__init__(inner)
        self._model = model

    def step(self, model: Weights, total: Aggregate, state: State) -> None:
        buffers = self._model.tensors(total.sums[UPDATE].keys() - model.keys())
        total.add_mean_to(buffers)
        self._model.changed(buffers)
        super().step(model, total, state)


def check_change(config: ModelConfig, changed: ModelConfig) -> None:
    """Of a config between rounds."""
    if config.scaffold and unequal_weights(changed.loss_args) != unequal_weights(config.loss_args):
        raise SetupError("with `scaffold`, the class `weight` cannot change between rounds. Keep it.")
