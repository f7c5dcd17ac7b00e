"""The plain Python objects that a model holds. A graph cannot carry changes to them."""

import operator
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from torch import nn

from secagg_fl.model.graph.tracing.proxy import Proxy
from secagg_fl.model.graph.tracing.refusal import is_library, join

_ATOMS = (type(None), bool, int, float, str)
_REGISTRIES = ("_modules", "_parameters", "_buffers")


def is_record(value: Any) -> bool:
    """Whether this is an object of the user's whose attributes are worth looking into."""
    cls = type(value)
    if issubclass(cls, Proxy | type) or not cls.__dictoffset__:
        return False
    return issubclass(cls, nn.Module | SimpleNamespace) or not is_library(cls.__module__)


def contents(value: Any) -> dict[Any, Any]:
    """What an object holds directly, by key, position or name."""
    cls = type(value)
    if issubclass(cls, dict):
        return dict(value.items())
    if issubclass(cls, list | tuple | set | deque):
        return dict(enumerate(value))
    if cls is MethodType:
        return {"__self__": value.__self__}
    if cls is partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if cls is FunctionType:
        return {"closure": value.__closure__, "defaults": value.__defaults__}
    if cls is CellType:
        with suppress(ValueError):  # not assigned yet
            return {"cell_contents": value.cell_contents}
    return dict(vars(value)) if is_record(value) else {}


def reachable(start: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each object that can be reached from `start`, once, with a path to it."""
    pending, seen = deque([(path, start)]), {id(start)}
    while pending:
        path, value = pending.popleft()
        yield path, value
        for key, item in contents(value).items():
            if type(item) not in _ATOMS and id(item) not in seen:
                seen.add(id(item))
                pending.append((_path_to(path, key), item))


def _path_to(path: str, key: object) -> str:
    if type(key) not in (str, int):
        return path
    return path if key in _REGISTRIES else join(path, str(key))


class Snapshot:
    """Notices changes to anything reachable from an object, and can undo them."""

    def __init__(self, start: Any, path: str = "") -> None:
        found = list(reachable(start, path))
        self._objects = [(path, value, contents(value)) for path, value in found]
        self._arrays = [
            (path, value, value.copy()) for path, value in found if issubclass(type(value), np.ndarray)
        ]

    def first_change(self, ignoring: str = "", same: Callable[[Any, Any], bool] = operator.is_) -> str | None:
        for path, value, before in self._objects:
            now = contents(value)
            for key in _changed_keys(before, now):
                if key != ignoring and not (key in before and key in now and same(before[key], now[key])):
                    return _path_to(path, key)
        return next((path for path, now, before in self._arrays if now.tobytes() != before.tobytes()), None)

    def restore(self) -> None:
        for _, value, before in self._objects:
            if _changed_keys(before, contents(value)):
                _refill(value, before)
        for _, array, old in self._arrays:
            if array.tobytes() != old.tobytes():
                array[...] = old


def _changed_keys(before: dict[Any, Any], now: dict[Any, Any]) -> list[Any]:
    return [
        key for key in before | now if key not in before or key not in now or _differ(before[key], now[key])
    ]


def _differ(before: Any, now: Any) -> bool:
    return before is not now and not (type(before) is type(now) and type(now) in _ATOMS and before == now)


def _refill(value: Any, before: dict[Any, Any]) -> None:
    if isinstance(value, CellType):
        value.cell_contents = before.get("cell_contents")
    elif isinstance(value, list | deque):
        value.clear()
        value.extend(before.values())
    elif isinstance(value, set):
        value.clear()
        value.update(before.values())
    elif isinstance(value, dict) or is_record(value):
        mapping = value if isinstance(value, dict) else vars(value)
        mapping.clear()
        for key, item in before.items():
            mapping[key] = item
