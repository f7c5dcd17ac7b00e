"""Shamir's t-of-n sharing of 32-byte secrets. The member at position i holds the value at x = i + 1."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from operator import mul

PRIME = 2**256 + 297  # the least prime above 2^256
SECRET_BYTES = 32
SHARE_BYTES = 33
_DRAW_BYTES = 48  # 128 bits to spare, so that reducing by the prime leaves no usable bias

Randomness = Callable[[int], bytes]


def split(secret: bytes, threshold: int, members: int, randomness: Randomness) -> list[bytes]:
    """Shares f(x) = secret + c1 * C(x, 1) + c2 * C(x, 2) + ..., with t - 1 random coefficients.

    That is as random a polynomial as one in powers of x, and its values take only running sums.
    """
    noise = randomness(_DRAW_BYTES * (threshold - 1))
    highest_first = [
        int.from_bytes(noise[start : start + _DRAW_BYTES]) % PRIME
        for start in range(0, len(noise), _DRAW_BYTES)
    ]
    values = [0] * (members + 1)  # at x = 0, 1, 2, ...
    for coefficient in (*highest_first, int.from_bytes(secret)):
        values = list(accumulate(values[:-1], initial=coefficient))
    return [(value % PRIME).to_bytes(SHARE_BYTES) for value in values[1:]]


def lagrange_weights(positions: Sequence[int]) -> list[int]:
    """The weights that turn the shares held at these positions into the value at x = 0."""
    xs = [position + 1 for position in positions]
    product = prod(xs)
    return [product * pow(x * prod(other - x for other in xs if other != x), -1, PRIME) % PRIME for x in xs]


def combine(weights: Sequence[int], shares: Sequence[bytes]) -> bytes:
    """Wrong shares give a wrong secret and no error, so check the result."""
    value: int = sum(map(mul, weights, map(int.from_bytes, shares))) % PRIME
    return value.to_bytes(SHARE_BYTES)[-SECRET_BYTES:]
