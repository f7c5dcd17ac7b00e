"""From a dataset's keys to the reader that they call for."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from secagg_fl.data.readers.base import Reader, Stack, TableReader, reader_for
from secagg_fl.data.readers.database import QUERY, DatabaseReader
from secagg_fl.data.readers.manifest import ManifestReader
from secagg_fl.data.schema import Kind
from secagg_fl.errors import SetupError

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def choose(
    given: Paths | None, base: Path, kind: Kind, *, lists_images: bool, strict: bool = False
) -> tuple[Reader[Any], Path]:
    """The reader and the first file. With no path `given`, the rows come from a database."""
    if lists_images:
        tables, path = choose(given, base, "table", lists_images=False)
        if not isinstance(tables, TableReader):
            raise SetupError(
                f"`image` names a column, but {path} is no table. Name one that lists the images."
            )
        return ManifestReader(tables, base if given is None else path.parent), path
    if given is None:
        return DatabaseReader(base), QUERY
    names = [given] if isinstance(given, str | os.PathLike) else given
    first, *others = files = [file for name in names for file in _matching(base, Path(name).expanduser())]
    return Stack(files) if others else reader_for(first, kind, strict=strict), first


def _matching(base: Path, name: Path) -> list[Path]:
    if "*" not in str(name) or (base / name).exists():
        return [base / name]
    pattern = "*".join(map(glob.escape, str(name).split("*")))
    found = sorted(base / match for match in glob.glob(pattern, root_dir=base))  # noqa: PTH207
    if not (files := [file for file in found if not file.name.startswith("~$")]):  # of an open workbook
        raise SetupError(f"no file matches {base / name}. Check the path.")
    return files
