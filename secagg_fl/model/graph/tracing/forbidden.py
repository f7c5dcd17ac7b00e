"""Calls that would leave no node behind, and so be dropped or frozen unless they were refused."""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch

Refuse = Callable[[str], NoReturn]

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
NOT_TORCHS_RANDOMNESS = "forward draws random numbers from Python or numpy (use torch's, such as torch.rand)"

_SEEDING = "forward seeds or resets torch's generator"
_FUNCTIONS = [
    ("numpy.random", "default_rng", NOT_TORCHS_RANDOMNESS),
    *(
        (module, name, _SEEDING)
        for module in ("torch", "torch.random")
        for name in ("manual_seed", "seed", "set_rng_state")
    ),
    ("torch.utils.checkpoint", "checkpoint", "forward uses activation checkpointing"),
]


class Forbidden:
    """Refuses any use from the thread that made it, and is the original to every other thread."""

    __slots__ = ("_original", "_reason", "_refuse", "_thread")

    def __init__(self, original: Any, refuse: Refuse, reason: str) -> None:
        self._original = original
        self._refuse = refuse
        self._reason = reason
        self._thread = threading.get_ident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._use()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original if name.startswith("__") else self._use(), name)

    def _use(self) -> Any:
        if threading.get_ident() == self._thread:
            self._refuse(self._reason)
        return self._original


def forbidden_functions(refuse: Refuse) -> list[tuple[Any, str, Forbidden]]:
    """Each function's module and name, and what to put in its place."""
    loaded = [(sys.modules[home], name, reason) for home, name, reason in _FUNCTIONS if home in sys.modules]
    return [(owner, name, Forbidden(getattr(owner, name), refuse, reason)) for owner, name, reason in loaded]


@contextmanager
def no_custom_gradients(refuse: Refuse) -> Iterator[None]:
    # Function.apply ends in a call to its base, even where the user's code has bound it beforehand.
    base: Any = torch.autograd.Function.__mro__[1]
    apply = Forbidden(
        lambda cls, *args, **kwargs: super(base, cls).apply(*args, **kwargs),
        refuse,
        "forward calls a custom autograd.Function, whose backward is code",
    )
    base.apply = classmethod(lambda cls, /, *args, **kwargs: apply(cls, *args, **kwargs))
    try:
        yield
    finally:
        del base.apply
