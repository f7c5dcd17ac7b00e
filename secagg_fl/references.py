"""Finds the function that one of this host's own files names as "file.py:name" or "package.module:name".

References come only from local files, never from another member.
"""

import difflib
import importlib
import importlib.util
import sys
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from secagg_fl.errors import SetupError


def resolve(reference: str, base: Path, key: str) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise SetupError(
            f'`{key}` should look like "file.py:name" or "package.module:name", not {reference!r}'
        )
    path = (base / Path(source).expanduser()).resolve()
    if source.endswith(".py") and not path.is_file():
        raise SetupError(f"`{key}` names {path}, which does not exist. Check the path.")
    try:
        if source.endswith(".py"):
            module = _import_file(path)
        else:
            _allow_imports_from(base.resolve())
            module = importlib.import_module(source)
    except Exception as error:
        raise SetupError(f"`{key}`: importing {source} raised {describe_error(error)}") from error
    except SystemExit:
        raise SetupError(
            f'`{key}`: {source} exits when it is imported. Put that code under `if __name__ == "__main__":`.'
        ) from None
    found: object = getattr(module, name, None)
    if not callable(found):
        near = difflib.get_close_matches(name, [n for n, value in vars(module).items() if callable(value)], 1)
        fix = f"Did you mean {near[0]}?" if near else "Check the name."
        raise SetupError(f"`{key}`: {source} has no function or class named {name}. {fix}")
    return found


def result_of(reference: str, base: Path, key: str) -> Any:
    function = resolve(reference, base, key)
    try:
        return function()
    except Exception as error:
        raise SetupError(f"`{key}`: calling {reference}() raised {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    """One line for an error in the user's own code, with the last place in that code."""
    installed = ("site-packages", "<frozen", str(Path(__file__).parent), str(Path(traceback.__file__).parent))
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not any(i in f.filename for i in installed)
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _import_file(path: Path) -> ModuleType:
    # Named after the path, so that two sites in one process each get their own local.py.
    name = f"{path.stem}_{zlib.crc32(bytes(path)):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader  # always so for a .py file
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        _allow_imports_from(path.parent)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _allow_imports_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a user's file never hides a library
