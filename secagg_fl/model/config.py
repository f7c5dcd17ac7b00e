"""ModelConfig: what to train, and how. All of it but the model travels to the sites as plain data."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import AfterValidator, PlainValidator, create_model
from torch import nn

from secagg_fl.errors import SetupError
from secagg_fl.model import builtin
from secagg_fl.model.conflicts import STATEFUL_KEYS, conflicts
from secagg_fl.model.losses import IGNORED_LABEL, LOSSES, OWN, Loss, Output
from secagg_fl.model.lr_schedule import LrSchedule
from secagg_fl.model.own_loss import OwnLoss
from secagg_fl.model.privacy import Privacy
from secagg_fl.settings import (
    AS_LIST,
    AboveZero,
    Name,
    Positive,
    Settings,
    Whole,
    ZeroOrMore,
    from_numpy,
    unknown,
)

MAX_NESTING = 32
_CPU = torch.device("cpu")
# The built-in loop applies these, and a trainer must do so itself.
RARE_LOOP_KEYS = (
    *("loss_args", "augment", "proximal_mu", "clip_norm", "accumulate", "precision", "optimizer_groups"),
)
LOOP_KEYS = (
    *("optimizer", "optimizer_args", "batch_size", "epochs", "max_batches", "shuffle", "drop_last"),
    *RARE_LOOP_KEYS,
)

OPTIMIZERS: dict[str, Any] = {
    name: getattr(torch.optim, name)
    for name in (
        *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "LBFGS", "Muon"),
        *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"),
    )
}


def _plain(value: object, depth: int = 0) -> Any:
    value = from_numpy(value)
    if depth > 4 * MAX_NESTING:
        raise ValueError("is nested too deeply")
    if (
        value is None
        or type(value) in (bool, float, str)
        or (type(value) is int and -(2**63) <= value < 2**64)
    ):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(type(key) is str for key in value):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    raise ValueError(
        f"takes only numbers, text, booleans, lists and tables with text keys, not {value!r:.80}"
    )


def plain_table(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"should be a table of keys, such as {{ lr = 0.1 }}, not {value!r:.80}")
    return dict(_plain(value))


def _finite(arguments: dict[str, Any]) -> dict[str, Any]:
    for key, value in arguments.items():
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, int | float) and not (
                math.isfinite(number) and (number >= 0 or key in ("eps", "ignore_index"))
            ):
                raise ValueError(f"needs a finite number of 0 or more for `{key}`, not {number}")
    return arguments


def one_of(what: str, known: Mapping[str, object]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in known:
            raise ValueError(f"is an {unknown(f'{what}, {name!r:.80}', name, known)}")
        return name

    return AfterValidator(check)


def _module(value: Any) -> object:
    if isinstance(value, list) or (isinstance(value, str) and builtin.is_builtin(value)):
        builtin.check_layout(value)
    elif not isinstance(value, nn.Module):
        raise ValueError(
            f'should be a torch.nn.Module, such as Net(), or "linear", "mlp", "cnn" or a list of layers, '
            f"not {value!r:.80}"
        )
    return value


def _loss(value: Any) -> object:
    if isinstance(value, type) and issubclass(value, nn.Module):
        raise ValueError(f"is a class. Give one of its objects, as in {value.__name__}()")
    if not callable(value) and value not in [*LOSSES]:
        raise ValueError(f"is an {unknown(f'loss, {value!r:.80}', str(value), LOSSES.keys() - {OWN})}")
    return value


def _example(value: Any) -> object:
    if not isinstance(value, torch.Tensor | np.ndarray | tuple | list | Mapping | None):
        raise ValueError(f"should be one batch: a tensor, a tuple of tensors or a dict, not {value!r:.80}")
    return value


def _name_or_function(value: Any) -> object:
    if not (value is None or callable(value) or (isinstance(value, str) and 0 < len(value) <= 200)):
        raise ValueError(f"should be a name in quotes, not {value!r:.80}")
    return value


def _schedule(value: Any) -> dict[str, Any]:
    try:
        table = {"kind": value} if isinstance(value, str) else plain_table(value)
        return LrSchedule.checked(table).model_dump(exclude_none=True)
    except SetupError as error:
        raise ValueError(f"is wrong: {error}") from None


def _groups(table: dict[str, Any]) -> dict[str, Any]:
    if not all(isinstance(arguments, dict) for arguments in table.values()):
        raise ValueError('should give arguments for each pattern, as in { "*.bias" = { weight_decay = 0 } }')
    return {pattern: _finite(arguments) for pattern, arguments in table.items()}


def _privacy(table: dict[str, Any]) -> dict[str, Any]:
    try:
        return Privacy.checked(table).model_dump(exclude_unset=True, exclude_none=True)
    except SetupError as error:
        raise ValueError(f"is wrong: {error}") from None


Table = Annotated[dict[str, Any], PlainValidator(plain_table)]
Arguments = Annotated[Table, AfterValidator(_finite)]


@dataclass
class ModelConfig:
    """A model with its starting weights, and how each site trains it in a round.

    `batch_size=0` is the whole dataset, and `max_batches=0` is no limit. `site_model`, `trainer` and
    `scorer` name entries in the sites' own settings; `args` is free plain data for those. In `simulate`,
    the last two may be functions. `loss` is a name, or a module or function of (output, target).
    """

    # Only values that differ from these defaults travel, so a default can never change.
    model: Annotated[Any, PlainValidator(_module)] = field(repr=False)  # an nn.Module, or a built-in layout
    _: dataclasses.KW_ONLY
    loss: Annotated[str | Callable[..., Any], PlainValidator(_loss)] = "cross_entropy"
    optimizer: Annotated[str, one_of("optimiser", OPTIMIZERS)] = "SGD"
    optimizer_args: Arguments = field(default_factory=dict)
    batch_size: Whole = 64
    epochs: Positive = 1
    max_batches: Whole = 0
    site_model: Name | None = None
    site_model_args: Table = field(default_factory=dict)
    trainer: Annotated[str | Callable[..., Any] | None, PlainValidator(_name_or_function)] = None
    scorer: Annotated[str | Callable[..., Any] | None, PlainValidator(_name_or_function)] = None
    args: Table = field(default_factory=dict)
    loss_args: Arguments = field(default_factory=dict)
    shuffle: bool = True
    drop_last: bool = False
    augment: Annotated[list[Literal["flip", "crop"]], AS_LIST] = field(default_factory=list)
    lr_decay: AboveZero = 1.0
    proximal_mu: ZeroOrMore = 0.0
    scaffold: bool = False
    keep_local: Annotated[list[Name], AS_LIST] = field(default_factory=list)
    keep_optimizer: bool = False
    privacy: Annotated[Table, AfterValidator(_privacy)] | None = None
    class_axis: Literal[1, -1] | None = None
    example: Annotated[Any, PlainValidator(_example)] = field(default=None, repr=False, compare=False)
    label_key: Name | None = None
    output: Output | None = None
    clip_norm: AboveZero | None = None
    accumulate: Positive = 1
    precision: Literal["bf16", "fp16"] | None = None
    lr_schedule: Annotated[Any, PlainValidator(_schedule)] | None = None
    optimizer_groups: Annotated[Table, AfterValidator(_groups)] = field(default_factory=dict)

    def __post_init__(self) -> None:
        vars(self).update(_Checked.checked(vars(self)))
        if type(ignored := getattr(self.loss, "ignore_index", None)) is int and ignored != IGNORED_LABEL:
            self.loss_args = {"ignore_index": ignored} | self.loss_args  # so that the metrics skip it too
        if conflict := next(conflicts(self, privacy_of(self)), None):
            raise SetupError(conflict)

    @property
    def loss_name(self) -> str:
        return self.loss if isinstance(self.loss, str) else OWN

    @property
    def keeps_state(self) -> bool:
        """Whether a site stores something from one round for the next."""
        return any(getattr(self, key) for key in STATEFUL_KEYS)


def privacy_of(config: ModelConfig) -> Privacy | None:
    return None if config.privacy is None else Privacy.checked(config.privacy, "privacy.")


def loss_of(config: ModelConfig, device: torch.device = _CPU) -> Loss:
    loss = LOSSES[config.loss_name].given(config.loss_args, device, config.class_axis, config.output)
    return loss._replace(function=OwnLoss(config.loss, device)) if callable(config.loss) else loss


def output_of(config: ModelConfig) -> Output | None:
    """What the loss takes the model's output to be."""
    return LOSSES[config.loss_name].given(config.loss_args, _CPU, output=config.output).output


def default_rate(optimizer: str) -> float:
    return float(inspect.signature(OPTIMIZERS[optimizer]).parameters["lr"].default)


def _default(of: "dataclasses.Field[Any]") -> object:
    if of.default_factory is not dataclasses.MISSING:
        return of.default_factory()
    return ... if of.default is dataclasses.MISSING else of.default


_FIELDS: dict[str, Any] = {f.name: (f.type, _default(f)) for f in dataclasses.fields(ModelConfig)}
_Checked: type[Settings] = create_model("Config", __base__=Settings, **_FIELDS)


def config_from(model: object, settings: Mapping[str, Any], prefix: str = "") -> ModelConfig:
    return ModelConfig(**dict(_Checked.checked({**settings, "model": model}, prefix)))


def settings_of(config: ModelConfig) -> dict[str, Any]:
    """The fields that differ from their defaults, so that an older site refuses only what it would ignore."""
    checked = dataclasses.replace(config)  # a field may have been assigned since the last check
    fields = vars(checked) | {"loss": checked.loss_name, "model": ..., "example": None}
    return {name: value for name, value in fields.items() if value != _FIELDS[name][1]}


def check_optimizer(key: str, known: Mapping[str, Any], name: str, arguments: Mapping[str, Any]) -> None:
    try:
        known[name]([nn.Parameter(torch.zeros(2, 2))], **arguments)
    except (TypeError, ValueError, RuntimeError, LookupError) as error:
        where = "torch.optim." if name in OPTIMIZERS else ""
        raise SetupError(f"`{key}_args` {arguments} does not suit {where}{name}: {error}") from None
