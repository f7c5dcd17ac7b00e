"""The example that a model is exported on, and other batches made from it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from secagg_fl.model.graph.rebuilding import with_attributes

Place = tuple[str | int, ...]  # the keys and positions that lead to a tensor


class Arguments(NamedTuple):
    """One call of a forward. Each value is a tensor, or holds some in dicts and tuples."""

    values: dict[str, Any]  # by the name of forward's parameter
    positional: int  # how many of them go by position
    label: str | None = None  # the one that is needed only for the model's own loss

    def call(self, forward: Callable[..., Any]) -> Any:
        """On copies, since a forward may write to its inputs."""
        return self.map(lambda tensor: tensor.detach().clone()).pass_to(forward)

    def pass_to(self, forward: Callable[..., Any]) -> Any:
        items = [(name, with_attributes(value)) for name, value in self.values.items()]
        return forward(*(value for _, value in items[: self.positional]), **dict(items[self.positional :]))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Arguments":
        return self._replace(values=map_tensors(self.values, change))

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Arguments":
        """In the order of `tensors_in`."""
        each = iter(tensors)
        return self.map(lambda _: next(each))

    def without_label(self) -> "Arguments":
        values = {name: value for name, value in self.values.items() if name != self.label}
        return Arguments(values, min(self.positional, len(values)))

    def with_rows(self, rows: int) -> "Arguments":
        """The example's rows, repeated. Fractions are varied, since equal values could hide a difference."""
        generator = torch.Generator().manual_seed(rows)

        def resized(tensor: Tensor) -> Tensor:
            if not tensor.ndim:
                return tensor
            tensor = tensor[torch.arange(rows) % len(tensor)]
            if not tensor.is_floating_point() or (tensor.any() and not tensor.frac().any()):
                return tensor
            noise = torch.rand(tensor.shape, generator=generator).to(tensor)
            return tensor * (1 - noise / 4) if tensor.any() or tensor.ndim == 1 else noise

        return self.map(resized)


def map_tensors(value: Any, change: Callable[[Tensor], Any] = lambda tensor: tensor) -> Any:
    """In plain dicts, lists and tuples. Any other object, such as a transformer's cache, is left out."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        items = ((key, map_tensors(item, change)) for key, item in value.items())
        return {key: item for key, item in items if item is not None}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map_tensors(item, change) for item in value)
    return map_tensors(vars(value), change) if hasattr(value, "__dataclass_fields__") else None


def tensors_in(value: Any, place: Place = ()) -> Iterator[tuple[Place, Tensor]]:
    if isinstance(value, Tensor):
        yield place, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, (*place, key))
