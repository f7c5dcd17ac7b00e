"""The made-up batch that a model or a loss is exported on: the job's own, or one of the sites' shapes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from secagg_fl.errors import SetupError
from secagg_fl.model.batch import Batch, Binding, InputTypes, ModelDataMismatch, Parameters, collate
from secagg_fl.model.config import ModelConfig, loss_of
from secagg_fl.model.graph import Arguments
from secagg_fl.model.graph.exporting.exporter import undisturbed
from secagg_fl.model.losses import LOSSES, Output
from secagg_fl.model.outputs import loss_in, scores_in
from secagg_fl.model.own_loss import require_a_mean, takes_classes
from secagg_fl.model.state import duplicate
from secagg_fl.references import describe_error

# Each kind of output, and the loss that a model most likely works out from it.
_USUAL_LOSSES: dict[Output, str] = {
    "classes": "cross_entropy",
    "next_token": "cross_entropy",
    "logit": "binary_cross_entropy_with_logits",
    "value": "mse",
}


class Example(NamedTuple):
    """As a site would pass it to the model."""

    arguments: Arguments
    target: Tensor | None
    output: Any  # in eval mode

    @classmethod
    def of(cls, config: ModelConfig) -> "Example | None":
        if config.example is None:
            return None
        with undisturbed(), torch.no_grad(), _blaming_the_example():
            model = duplicate(config.model).cpu().eval()
            binding, batch = _bound(config)
            args, kwargs = binding.arguments(InputTypes(model, binding).cast([t.cpu() for t in batch.inputs]))
            names = [*Parameters.of(model).names, *(f"input{place}" for place in range(len(args)))]
            values = dict(zip(names, args, strict=False)) | kwargs
            label = list(values)[-1] if binding.gives_label and not binding.is_whole else None
            arguments = Arguments(values, len(args), label)
            return cls(
                arguments, None if binding.label is None else batch.target.cpu(), arguments.call(model)
            )


def _bound(config: ModelConfig) -> tuple[Binding, Batch]:
    """Unlike a site's batch, an example may lack its label."""
    given, gives_loss = config.example, config.loss == "model"
    if isinstance(given, Mapping):
        given = {key: value[0] for key, value in collate([given]).items()}
        with suppress(ModelDataMismatch):
            binding = Binding.of(config.model, given, config.label_key, gives_loss)
            return binding, binding.split(given)
        gives_loss = True
    else:
        given = [torch.as_tensor(part) for part in (given if isinstance(given, list | tuple) else [given])]
        if not gives_loss and len(given) <= max(len(Parameters.of(config.model).required), 1):
            return (binding := Binding(tuple(range(len(given))))), binding.split(given)
    binding = Binding.of(config.model, given, config.label_key, gives_loss)
    return binding, binding.split(given)


@contextmanager
def _blaming_the_example() -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        why = error if isinstance(error, ModelDataMismatch) else describe_error(error)
        raise SetupError(
            f"the model cannot take the `example`: {why}. Give one small batch, with its batch axis, as a "
            "site's dataset gives it. The last part of a tuple is the label."
        ) from error


def of_shapes(config: ModelConfig, shapes: Sequence[Sequence[int]]) -> ModelConfig | None:
    """With an example of an input's and a label's shape, if the model and the loss take one."""
    generator, label_types = torch.Generator().manual_seed(0), [torch.int64, torch.float32]
    inputs, labels = (torch.rand((2, *shape), generator=generator) for shape in shapes)
    for x, kind in product((inputs, inputs.round().long()), label_types):
        with suppress(Exception):
            candidate = replace(config, example=(x, labels.round().to(kind)))
            example = Example.of(candidate)
            if example and example.target is not None and (loss := loss_of(candidate)).takes_output:
                loss.of_output(example.output, example.target)
            return candidate
    return None


def with_output(config: ModelConfig) -> ModelConfig:
    """Sets `output` for a loss that is not built in, where a trial shows it."""
    if callable(config.loss):
        require_a_mean(config.loss)
    if config.output or not LOSSES[config.loss_name].takes_output:
        return config
    example = Example.of(config) if isinstance(config.model, torch.nn.Module) else None
    if example and config.loss == "model":
        with _blaming_the_example():
            loss = loss_in(example.output)
        found = (kind for kind in _USUAL_LOSSES if _is_close(_usual_loss(example, kind), loss))
        return replace(config, output=next(found, None))
    if example and example.target is not None:
        is_classes = not example.target.is_floating_point() and _usual_loss(example, "classes") is not None
    else:
        is_classes = callable(config.loss) and takes_classes(config.loss)
    return replace(config, output="classes") if is_classes else config


def _usual_loss(example: Example, kind: Output) -> Tensor | None:
    loss = LOSSES[_USUAL_LOSSES[kind]].given({}, torch.device("cpu"), output=kind)
    with suppress(Exception):
        assert example.target is not None
        return loss.of(*loss.align(scores_in(example.output).float(), example.target))
    return None


def _is_close(one: Tensor | None, other: Tensor) -> bool:
    return one is not None and torch.allclose(
        one, other.float(), rtol=8 * torch.finfo(other.dtype).eps, atol=1e-6
    )
