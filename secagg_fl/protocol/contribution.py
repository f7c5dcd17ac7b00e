"""What a site holds after a task, for the sums that follow it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from secagg_fl.protocol import exact
from secagg_fl.protocol.parameters import bound_field

Members = tuple[tuple[str, bytes], ...]  # names with their identity keys, sorted


class Team(NamedTuple):
    """The sites that must be in every sum with a strict site's input, that site among them."""

    members: Members
    lineage: bytes = b""  # of the kept state that the input came from


class Noise(NamedTuple):
    """Gaussian noise that a site adds to each value as it uploads."""

    deviation: float
    among: int  # the fewest sites in the sum, where the site counts on their noise too
    add: Callable[[NDArray[np.float64], float], None]  # fresh and secret, of that deviation, in place


class Change(Protocol):
    """One tensor's values, read a stretch at a time so that they are never held whole."""

    size: int
    largest: float  # at least the largest absolute value, and 0 only if all are 0

    def write(self, start: int, out: NDArray[np.float64]) -> None: ...


class Weighted(NamedTuple):
    """A group of tensors, and the site's weight that multiplies them."""

    weight: float
    changes: Mapping[str, Change]


@dataclass(frozen=True)
class Contribution:
    """A site's input: named numbers that are summed exactly, and groups of tensors."""

    scalars: Mapping[str, float]
    groups: Mapping[str, Weighted] = field(default_factory=dict)
    rounding_seed: int = 0  # makes 16-bit rounding repeatable; it hides nothing
    team: Team | None = None
    noise: Noise | None = None
    sites: frozenset[str] | None = None  # it enters only a sum of exactly these
    facts: Mapping[str, object] = field(default_factory=dict)  # for the audit log's line of each such sum

    def bounds(self) -> dict[str, float]:
        return {
            bound_field(name, tensor): abs(group.weight) * change.largest
            for name, group in self.groups.items()
            for tensor, change in group.changes.items()
        }

    def is_finite(self) -> bool:
        return all(map(exact.is_finite, [*self.scalars.values(), *self.bounds().values()]))
