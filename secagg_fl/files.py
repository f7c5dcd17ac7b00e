"""Reading text as people save it, and replacing files so that a crash leaves the old or the new."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from secagg_fl.errors import SetupError
from secagg_fl.text import os_reason


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {os_reason(error)}. Check the path.") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if is_utf16 else ("utf-8-sig", "cp1252"):
        with suppress(UnicodeError):
            return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    raise SetupError(f"{path} is not a text file. Save it as UTF-8.")


@contextmanager
def replacing(path: Path, *, durable: bool = False, scratch: Path | None = None) -> Iterator[Path]:
    """Yields a path to write, then renames it into place. `durable` also outlasts a power cut.

    That path lies beside `path`, or else in `scratch`, a folder on the same disk.
    """
    partial = (scratch or path.parent) / f".{path.name}.partial"
    try:
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        with suppress(OSError):  # Windows cannot open a folder, and needs no such step
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
