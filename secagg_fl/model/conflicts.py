"""The keys of a ModelConfig that are each valid, but do not go together."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from secagg_fl.model.losses import LOSSES, OWN
from secagg_fl.model.privacy import Privacy

if TYPE_CHECKING:
    from secagg_fl.model.config import ModelConfig

STATEFUL_KEYS = ("keep_local", "keep_optimizer", "scaffold")  # in this order, they are part of approval ids
UNUSUAL_OPTIMIZERS = ("LBFGS", "SparseAdam")  # one evaluates the loss again, and one takes no dense gradient
_SWITCHES = ("sigmoid", "include_background", "squared_pred", "jaccard", "batch")


def conflicts(config: "ModelConfig", privacy: Privacy | None) -> Iterator[str]:
    if config.site_model_args and config.site_model is None:
        yield "`site_model_args` is set but `site_model` is not. Set both, or neither."
    yield from _of_the_loss(config)
    yield from _of_the_steps(config)
    if privacy and privacy.is_in_the_sum:
        yield from _with_noise_in_the_sum(config, privacy)
    if privacy and privacy.unit != "site":
        yield from _with_dp_sgd(config)


def _either(key: str, other: str) -> str:
    return f"{key} cannot be used with {other}. Remove one of them."


def _of_the_loss(config: "ModelConfig") -> Iterator[str]:
    name, loss = config.loss_name, LOSSES[config.loss_name]
    for key, value in config.loss_args.items():
        if key not in loss.arguments:
            takes = f"it takes {' and '.join(loss.arguments)}" if loss.arguments else "it takes none"
            what = "your own loss" if name == OWN else name
            yield f"`loss_args` has {key!r:.80}, which is no argument of {what}; {takes}."
        elif key in _SWITCHES and type(value) is not bool:
            yield f"`loss_args.{key}` should be true or false, not {value!r:.80}."
        elif key == "ignore_index" and (type(value) is not int or config.loss_args.get("sigmoid")):
            yield "`loss_args.ignore_index` takes one class's number, and no `sigmoid`."
    if name == "cox" and config.batch_size == 1:
        yield "the loss cox compares the rows of a batch. Raise `batch_size`, or set it to 0 for all rows."
    if config.class_axis and (config.output or loss.output) == "value":
        yield f"`class_axis` has no meaning with {name}, which has no classes. Remove it."
    output = "classes" if config.output == "next_token" else config.output
    if not loss.takes_output and output not in (None, loss.output):
        yield f"`output` is {config.output!r}, but {name} takes {loss.output!r}. Remove it."


def _of_the_steps(config: "ModelConfig") -> Iterator[str]:
    if config.accumulate > 1 and not config.batch_size:
        yield "`accumulate` has no meaning with `batch_size` = 0, all rows at once. Remove one."
    if config.lr_schedule and config.lr_decay != 1:
        yield _either("`lr_schedule`", "`lr_decay`")
    for key in ("optimizer_groups", "clip_norm"):
        if getattr(config, key) and config.optimizer == "LBFGS":
            yield _either(f"`{key}`", "LBFGS")
    for key in ("scaffold", "keep_optimizer"):
        if getattr(config, key):
            yield from _needs_a_plain_step(key, config)


def _needs_a_plain_step(key: str, config: "ModelConfig") -> Iterator[str]:
    if config.trainer or config.optimizer in UNUSUAL_OPTIMIZERS:
        yield _either(f"`{key}`", "a `trainer`" if config.trainer else config.optimizer)


def _with_noise_in_the_sum(config: "ModelConfig", privacy: Privacy) -> Iterator[str]:
    for key in STATEFUL_KEYS:
        if getattr(config, key):
            yield (
                f'`{key}` cannot be used with `noise_among` or unit = "site", since a site may then keep '
                f"nothing. Remove `{key}`."
            )
    for key, most in {"epochs": 1, "max_batches": 1, "proximal_mu": 0, "clip_norm": 0}.items():
        if privacy.sums_gradients and (getattr(config, key) or 0) > most:
            yield (
                f"`{key}` cannot be used with `noise_among`, where a round is one step of the "
                f"coordinator's optimiser. Remove `{key}`, and raise `rounds`."
            )


def _with_dp_sgd(config: "ModelConfig") -> Iterator[str]:
    yield from _needs_a_plain_step("privacy", config)
    if config.accumulate > 1:
        yield _either("`accumulate`", "`privacy`, which fits any `batch_size` in memory")
    if config.precision == "fp16":  # whether a step overflows would depend on the rows
        yield _either('precision = "fp16"', '`privacy`, which takes "bf16"')
    if config.loss_name == "cox":
        yield _either("the loss cox", "`privacy`, which takes each example by itself")
    if config.loss_args.get("batch"):
        yield _either("`loss_args.batch`", "`privacy`, which takes each example by itself")
