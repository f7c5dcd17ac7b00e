"""What training did to a tensor: trained minus received, worked out a stretch at a time."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secagg_fl.model.state import Flat, is_integer, widen

STRETCH = 32_768  # values that are worked on while they are in the CPU's cache
_ROUNDING_ALLOWANCE = 1 + 2.0**-22  # the bound is found in float32, and must hold for float64


class Difference:
    def __init__(self, trained: Flat, received: Flat) -> None:
        self.size = len(trained)
        self._trained, self._received = trained, received
        self._is_integer = is_integer(trained)
        self._has_infinities = False
        self.largest = self._find_largest()
        if not math.isfinite(self.largest):  # a causal mask holds -inf, and -inf minus -inf is NaN
            self._has_infinities = True
            self.largest = self._find_largest()

    def write(self, start: int, out: NDArray[Any]) -> None:
        trained, received = self._trained[start : start + len(out)], self._received[start : start + len(out)]
        if self._is_integer:
            out[:] = np.subtract(trained, received, dtype=np.int64)
        elif self._has_infinities:
            bits = f"u{trained.itemsize}"
            out[:] = 0
            differs = trained.view(bits) != received.view(bits)
            with np.errstate(all="ignore"):
                np.subtract(widen(trained), widen(received), out=out, dtype=out.dtype, where=differs)
        else:
            np.subtract(widen(trained), widen(received), out=out, dtype=out.dtype)

    def _find_largest(self) -> float:
        scratch = np.empty(min(STRETCH, self.size), np.float64 if self._trained.itemsize == 8 else np.float32)
        largest = 0.0
        with np.errstate(all="ignore"):
            for start in range(0, self.size, STRETCH):
                stretch = scratch[: self.size - start]
                self.write(start, stretch)
                here = float(np.maximum.reduce(np.abs(stretch, out=stretch)))
                if not math.isfinite(here):
                    return math.inf
                largest = max(largest, here)
        return largest * _ROUNDING_ALLOWANCE
