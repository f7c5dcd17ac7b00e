"""Why a model cannot travel, and where in the user's code."""

import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

_NOT_THE_USERS = {"torch", "numpy", *sys.stdlib_module_names}
_THIS_PACKAGE = __name__.removesuffix(".tracing.refusal")


class Untraceable(BaseException):
    """Not an Exception, so that an `except Exception` in the user's forward does not swallow it."""


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_THIS_PACKAGE)


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _NOT_THE_USERS


def is_library_file(name: str) -> bool:
    return any(
        Path(name).is_relative_to(Path(file).parents[up]) for file, up in ((torch.__file__, 0), (__file__, 1))
    )


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of these frames that runs the user's code, as "file, line n: "."""
    for frame, line in frames:
        if frame.f_code.co_name in ("_run_forward", "pass_to") and is_ours(frame):
            break  # further out is only whoever called describe()
        if not is_ours(frame) and not is_library(frame.f_globals.get("__name__")):
            return f"{frame.f_code.co_filename}, line {line}: "
    return ""


def layer_name(path: str) -> str:
    return f"layer '{path}'" if path else "the model"


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
