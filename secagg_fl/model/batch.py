"""A batch, and how a model is called with it: which tensor goes to which parameter, and in what type."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from secagg_fl.model.graph import graph_of
from secagg_fl.text import listed

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_INPUT_KEYS = ("image", "pixel_values", "input", "features", "x")
_WHOLE = "batch"  # a parameter of this name is given the dict itself
_FORMS = "(input, label), (input, input, ..., label) or a dict, in numbers"


class ModelDataMismatch(Exception):
    """The model or the loss cannot take this site's data."""


class Batch(NamedTuple):
    """All that a model is given, and the target that its output is held against."""

    inputs: list[Tensor]
    target: Tensor

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "Batch":
        return cls(list(tensors[:-1]), tensors[-1])

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, self.target]

    def shapes(self) -> str:
        return " and ".join(f"{t.dtype} {list(t.shape)}".removeprefix("torch.") for t in self.tensors)


def collate(examples: Sequence[Any]) -> Any:
    """Of a dict it keeps the numbers, and drops text such as a file's name."""
    try:
        if isinstance(examples[0], Mapping):
            keys = [key for key, value in examples[0].items() if _is_numbers(value)]
            return {key: torch.stack([_as_tensor(example[key]) for example in examples]) for key in keys}
        return default_collate(list(examples))
    except (RuntimeError, KeyError) as error:
        raise ModelDataMismatch(
            f"its examples do not make a batch ({error}). Give them the same keys, and pad them to one size"
        ) from error


def _is_numbers(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and _is_numbers(value[0])
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Tensor | int | float)


def _as_tensor(value: Any) -> Tensor:
    return torch.as_tensor(value).as_subclass(Tensor)  # MONAI's subclass is slow, and cannot be exported


class Parameters(NamedTuple):
    """Those of a model's forward."""

    required: list[str]
    optional: list[str]
    takes_any: bool  # keyword

    @classmethod
    def of(cls, model: nn.Module) -> "Parameters":
        if graph := graph_of(model):
            return cls(list(graph.programs["train"].inputs), [], False)
        every = inspect.signature(model.forward).parameters.values()
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        required = [p.name for p in named if p.default is p.empty]
        takes_any = not required and any(p.kind == p.VAR_KEYWORD for p in every)
        return cls(required, [p.name for p in named if p.name not in required], takes_any)

    @property
    def names(self) -> list[str]:
        return [*self.required, *self.optional]

    def for_label(self, key: str = "") -> str | None:
        return next((n for n in (key, *LABEL_KEYS) if n in self.names), "labels" if self.takes_any else None)


@dataclass(frozen=True)
class Binding:
    """Which part of an example goes where. It follows from the keys and the forward, and from no value."""

    sources: tuple[Any, ...] = ()  # the key or position of each input, which may include the label's
    label: str | int | None = None
    keywords: tuple[str, ...] = ()  # for the last so many inputs
    is_whole: bool = False  # the inputs go in one dict
    unused: tuple[str, ...] = ()  # keys

    @classmethod
    def of(cls, model: nn.Module, collated: Any, label_key: str | None, gives_loss: bool) -> "Binding":
        """A model that `gives_loss` gets the label too, if it takes one, and then a batch needs none."""
        parameters = Parameters.of(model)
        if isinstance(collated, Mapping):
            return cls._of_dict(parameters, list(collated), label_key, gives_loss)
        parts = [collated] if isinstance(collated, Tensor) else collated
        is_usable = isinstance(parts, list | tuple) and all(map(torch.is_tensor, parts))
        if not is_usable or len(parts) < 2 - gives_loss:
            raise ModelDataMismatch(f"the built-in loop needs each example as {_FORMS}; or use a trainer")
        places = tuple(range(len(parts)))
        if gives_loss and len(parts) <= max(len(parameters.required), 1):
            return cls(places, places[-1] or None)
        name = parameters.for_label() if gives_loss else None
        return cls(places, places[-1], (name,)) if name else cls(places[:-1], places[-1])

    @classmethod
    def _of_dict(
        cls, parameters: Parameters, keys: list[str], label: str | None, gives_loss: bool
    ) -> "Binding":
        label = label or next((key for key in LABEL_KEYS if key in keys), None)
        if label not in keys and (label or not gives_loss):
            raise ModelDataMismatch(
                f"the examples have the keys {listed(keys)}. Name the label's in `label_key`"
            )
        others = [key for key in keys if key != label]
        if parameters.required[:1] == [_WHOLE] and _WHOLE not in keys:
            return cls((*others, *[label] * bool(gives_loss and label)), label, is_whole=True)
        given = {name: name for name in parameters.names if name in others}
        first = parameters.names[0] if parameters.names else None
        if first and first not in given and (parameters.required or not given):
            spare = [key for key in others if key not in given]
            usual = spare if len(spare) == 1 else [key for key in _INPUT_KEYS if key in spare]
            given = dict(zip([first], usual, strict=False)) | given
        if parameters.takes_any:
            given |= {key: key for key in others if key not in given.values()}
        lacking = [name for name in parameters.required if name not in given]
        if label and (gives_loss or label in lacking):
            name = parameters.for_label(label) or (lacking[-1] if lacking and given else None)
            given |= {name: label} if name else {}
        if not given or set(lacking) - set(given):
            raise ModelDataMismatch(
                f"the model takes ({listed(parameters.required or parameters.names)}), and the examples have "
                f"the keys {listed(keys)}. Name them alike; a parameter called `{_WHOLE}` gets the whole dict"
            )
        unused = tuple(key for key in others if key not in given.values())
        return cls(tuple(given.values()), label, tuple(given), unused=unused)

    @property
    def gives_label(self) -> bool:
        return self.label in self.sources

    def split(self, collated: Any) -> Batch:
        """Without a label, the target is a zero for each row."""
        parts: Any = [collated] if isinstance(collated, Tensor) else collated
        try:
            inputs = [parts[source] for source in self.sources]
            return Batch(inputs, torch.zeros(len(inputs[0])) if self.label is None else parts[self.label])
        except LookupError as error:
            raise ModelDataMismatch(f"an example lacks what the first ones have: {error!r}") from error

    def arguments(self, inputs: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Tensor]]:
        if self.is_whole:
            return (dict(zip(self.sources, inputs, strict=True)),), {}
        count = len(inputs) - len(self.keywords)
        return tuple(inputs[:count]), dict(zip(self.keywords, inputs[count:], strict=True))

    def call(self, model: nn.Module, inputs: Sequence[Tensor]) -> Any:
        args, kwargs = self.arguments(inputs)
        return model(*args, **kwargs)


BY_POSITION = Binding()


class InputTypes:
    """Casts inputs to the types that a model takes."""

    def __init__(self, model: nn.Module, binding: Binding = BY_POSITION) -> None:
        self._model, self._binding = model, binding
        self._float_type = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
        self._whole_type: torch.dtype | None = None

    def cast(self, inputs: list[Tensor]) -> list[Tensor]:
        self._whole_type = self._whole_type or self._choose_whole_type(inputs)
        return self._cast(inputs, self._whole_type)

    def _cast(self, inputs: list[Tensor], whole_type: torch.dtype) -> list[Tensor]:
        def cast(tensor: Tensor, whole: torch.dtype) -> Tensor:
            is_mask = whole == torch.int64 and tensor.dtype == torch.bool  # as it is beside indices
            return tensor if is_mask else tensor.to(self._float_type if tensor.is_floating_point() else whole)

        types = [whole_type] * (len(inputs) - 1) + [torch.int64 if self._binding.gives_label else whole_type]
        return list(map(cast, inputs, types))

    def _choose_whole_type(self, inputs: list[Tensor]) -> torch.dtype:
        """Whole numbers are indices to some models and quantities to others. One trial tells which."""
        if all(t.is_floating_point() for t in inputs) or has_layer(
            self._model, nn.Embedding, nn.EmbeddingBag
        ):
            return torch.int64
        was_training = self._model.training
        try:
            with suppress(Exception), torch.no_grad():
                self._binding.call(self._model.eval(), self._cast(inputs, torch.int64))
                return torch.int64
            return self._float_type
        finally:
            self._model.train(was_training)


_OPERATOR_OF = {nn.Embedding: "embedding", nn.modules.batchnorm._BatchNorm: "batch_norm"}


def has_layer(model: nn.Module, *kinds: type[nn.Module]) -> bool:
    """An exported model has only such a layer's operator."""
    names = {f"aten.{_OPERATOR_OF.get(kind)}.default" for kind in kinds}
    graphs = filter(None, map(graph_of, model.modules()))
    return any(isinstance(layer, kinds) for layer in model.modules()) or any(
        node.operation in names for graph in graphs for node in graph.programs["train"].nodes
    )
