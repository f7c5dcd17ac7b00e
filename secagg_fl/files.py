"""Reading text as people save it, and replacing files so that a crash leaves the old or the new."""

import errno
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from secagg_fl.errors import SetupError
from secagg_fl.limits import read_small
from secagg_fl.text import os_reason


def read_text(path: Path) -> str:
    try:
        data = read_small(path)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {os_reason(error)}. Check the path.") from None
    return decoded(data, path, None)[0]


def decoded(data: bytes, path: Path, encoding: str | None) -> tuple[str, str]:
    from charset_normalizer import from_bytes  # here, so that --help does not wait for it

    if encoding is None:
        # Unicode in the form that JSON's rule gives, with a BOM or without, or else Windows-1252. No sample
        # is scored, so only what decodes counts: scores take a table's "€5" in UTF-8 for Windows-1252.
        known = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
        match = from_bytes(data, steps=1, chunk_size=0, cp_isolation=known, preemptive_behaviour=False).best()
        encoding = match.encoding.replace("_", "-") if match else "utf-8"
        if encoding == "cp1252" and b"\0" not in data:
            _refuse_damaged_utf8(data, path)
    with suppress(UnicodeError):
        if "\0" not in (text := data.decode(encoding)):
            text = text.lstrip("\ufeff").removesuffix("\x1a")  # DOS ends a file with Ctrl-Z
            return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text, encoding
    raise SetupError(f"{path} is not a text file. Save it as UTF-8.")


def _refuse_damaged_utf8(data: bytes, path: Path) -> None:
    """Read as Windows-1252, one stray byte would garble every other accent in the file."""
    text = data.decode(errors="replace")
    bad = text.count("\ufffd")
    if len(text) - len(text.encode("ascii", "ignore")) >= 2 * bad:
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise SetupError(f"{path}, line {line} is not UTF-8, though other lines are. Save it all as UTF-8.")


@contextmanager
def explaining_os_errors(problem: str, fix: str = "Choose another folder.") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"{problem}: {os_reason(error)}. {fix}".rstrip()) from None


RENAME_SECONDS = 5.0
_ABANDONED_SECONDS = 60.0
_HELD_OPEN = (5, 32)  # Windows's "access denied" and "sharing violation"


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
                flush_to_disk(file.fileno())
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        with suppress(OSError):  # Windows cannot open a folder, and needs no such step
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                flush_to_disk(folder)
            finally:
                os.close(folder)


def rename(source: Path, target: Path) -> None:
    """Windows refuses while a reader, such as a backup or a virus scanner, holds either file."""
    deadline = time.monotonic() + RENAME_SECONDS
    while True:
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _HELD_OPEN:
                raise
            if time.monotonic() > deadline:
                reason = f"another program keeps {target.name} open, or it is read-only"
                raise PermissionError(errno.EACCES, reason) from None
            time.sleep(0.02)


def flush_to_disk(descriptor: int) -> None:
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # as on a network share
                raise
    os.fsync(descriptor)


def remove_partials(folder: Path) -> None:
    """Those that a killed `replacing` left there. A new one stays, as another process may be writing it."""
    for partial in folder.glob(".*.partial"):
        with suppress(OSError):
            if time.time() - partial.lstat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()
