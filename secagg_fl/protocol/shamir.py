"""Shamir's t-of-n sharing of 32-byte secrets. The member at position i holds the value at x = i + 1."""

from collections.abc import Callable, Sequence
from math import prod
from operator import mul

PRIME = 2**256 + 297  # the least prime above 2^256
SECRET_BYTES = 32
SHARE_BYTES = 33
_DRAW_BYTES = 48  # 128 bits to spare, so that reducing by the prime leaves no usable bias

Randomness = Callable[[int], bytes]


def split(secret: bytes, threshold: int, members: int, randomness: Randomness) -> list[bytes]:
    noise = randomness(_DRAW_BYTES * (threshold - 1))
    coefficients = [
        int.from_bytes(noise[start : start + _DRAW_BYTES]) % PRIME
        for start in range(0, len(noise), _DRAW_BYTES)
    ]
    coefficients.append(int.from_bytes(secret))
    shares = []
    for x in range(1, members + 1):
        value = 0
        for coefficient in coefficients:  # x is small, so one reduction at the end is cheapest
            value = value * x + coefficient
        shares.append((value % PRIME).to_bytes(SHARE_BYTES))
    return shares


def lagrange_weights(positions: Sequence[int]) -> list[int]:
    """The weights that turn the shares held at these positions into the value at x = 0."""
    xs = [position + 1 for position in positions]
    product = prod(xs)
    return [product * pow(x * prod(other - x for other in xs if other != x), -1, PRIME) % PRIME for x in xs]


def combine(weights: Sequence[int], shares: Sequence[bytes]) -> bytes:
    """Wrong shares give a wrong secret and no error, so check the result."""
    value: int = sum(map(mul, weights, map(int.from_bytes, shares))) % PRIME
    return value.to_bytes(SHARE_BYTES)[-SECRET_BYTES:]
