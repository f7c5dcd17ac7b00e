"""A site's append-only record of what it was asked, which sums it entered and what it refused.

It holds nothing secret and no figure about the data, so that it can be handed to an auditor.

A line ends with `after`, the hash of the file so far, and `hash`, that of the line itself up to there.
"""

import codecs
import datetime
import errno
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor, unlock_descriptor

from secagg_fl.errors import SetupError
from secagg_fl.protocol.parameters import sha256
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.text import os_reason

AUDIT_FILE = "audit.jsonl"
FORMAT = 1
NO_LINES = "0" * 32  # the hash of an empty file
_ENDING = re.compile(rb', "after": "([0-9a-f]{32})", "hash": "([0-9a-f]{32})"\}')
_ENDING_BYTES = len(f', "after": "{NO_LINES}", "hash": "{NO_LINES}"}}')
_LOCK_SECONDS = 10.0


class Audit:
    """The audit.jsonl of a site. Any number of threads and processes may append to it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / AUDIT_FILE

    def record(self, event: str, **facts: object) -> None:
        """Raises a Refusal if it cannot write: what cannot be recorded is not done."""
        try:
            with self._path.open("ab+") as file, _locked(file):  # opened each time, so that it can be rotated
                after, is_cut = _end_of(file)
                now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
                fields = {"format": FORMAT, "time": now, "event": event, **facts, "after": after}
                start = json.dumps(fields).encode()[:-1]
                line = b'%s%s, "hash": "%s"}\n' % (b"\n" * is_cut, start, _hash(start).encode())
                if os.write(file.fileno(), line) < len(line):  # no buffer, which could outlast the lock
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            raise Refusal(
                Code.NO_AUDIT_LOG, detail=f"Cannot write {self._path}: {os_reason(error)}."
            ) from None

    def record_command(self, event: str, **facts: object) -> None:
        """For what an operator does, where a log that cannot be written is a SetupError."""
        try:
            self.record(event, **facts)
        except Refusal as refusal:
            raise SetupError(f"{refusal.detail} Run as the worker's user.") from None


def hashes_of(line: bytes) -> tuple[str, str] | None:
    """Its `after` and its `hash`. A line of release 0.2 has none, nor has one that was cut short."""
    found = _ENDING.fullmatch(line[-_ENDING_BYTES:])
    return (found[1].decode(), found[2].decode()) if found else None


def own_hash(line: bytes) -> str:
    """What its `hash` should be."""
    return _hash(line.rpartition(b', "hash": ')[0])


def extended(so_far: str, line: bytes) -> str:
    """Takes in a line that has no hashes, so that the next one that has them covers it too."""
    return _hash(so_far.encode() + line)


def _hash(data: bytes) -> str:
    return sha256(data).hex()[: len(NO_LINES)]


def _end_of(file: BinaryIO) -> tuple[str, bool]:
    """The hash of the file so far, and whether a crash or a full disk cut its last line short."""
    size, window = file.seek(0, os.SEEK_END), 2 * _ENDING_BYTES
    while True:
        start, so_far, is_found, raw = file.seek(max(0, size - window)), NO_LINES, False, b"\n"
        if not start and file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise OSError("it was saved as UTF-16. Rename it, and a new one is begun")
        file.seek(start)
        for raw in file:
            if hashes := hashes_of(line := raw.removeprefix(codecs.BOM_UTF8).strip()):
                so_far, is_found = hashes[1], True
            elif line:
                so_far = extended(so_far, line)
        if is_found or not start:
            return so_far, not raw.endswith(b"\n")
        window *= 64


@contextmanager
def _locked(file: BinaryIO) -> Iterator[None]:
    """The log itself is locked: a lock file that an operator's command made might not be the worker's."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while not lock_descriptor(file.fileno(), blocking=False):
        if time.monotonic() > deadline:
            raise OSError("another process keeps it locked")
        time.sleep(0.001)
    try:
        yield
    finally:
        unlock_descriptor(file.fileno())
