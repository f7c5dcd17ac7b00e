"""The files of an audit log, read a line at a time while their chain of hashes is checked."""

import gzip
import io
import json
import zlib
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from secagg_fl.errors import SetupError
from secagg_fl.text import os_reason
from secagg_fl.worker.audit import AUDIT_FILE, FORMAT, NO_LINES, extended, hashes_of, own_hash

_OPENING = b'{"format": '
_NOTHING = ("~", b"")  # the first line of an empty file, which sorts after every time
_MOST_PLACES = 10  # that are named for one kind of fault in one file
_FLAGS = {
    "edited": "changed after it was written",
    "moved": "does not follow from the line before it, so lines were removed, inserted or reordered there",
    "uncovered": "no longer what the next line's hash covers, so a line was changed, removed or inserted",
    "restarted": "begins a new chain, so two files were joined there, or lines were inserted",
    "foreign": "not a line of an audit log",
}
_NOTES = {
    "cut": "cut short, as by a crash or a full disk. The site does nothing that it could not record",
    "unchained": "without a hash, as from an older release. The hash of the next line covers that text",
    "unchecked": "without a hash, as from an older release, and no later hash, so a change cannot show",
    "unknown": "in a form that this release cannot read, and left out. Upgrade secagg-fl",
}

_Number = Annotated[int, Field(ge=0, lt=2**64)]


class LogLine(BaseModel):
    """The fields that the reader goes by. Any others are kept in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    format: Annotated[int, Field(le=FORMAT)]
    time: Annotated[
        AwareDatetime, Field(gt=datetime(1900, 1, 1, tzinfo=UTC), lt=datetime(3000, 1, 1, tzinfo=UTC))
    ]
    event: str
    coordinator: str = ""
    run: str = ""
    kind: str = ""
    dataset: str = ""
    round: _Number = 0
    split: str = ""
    task: str = ""
    number: _Number = 0
    purpose: str = ""
    protocol: int | None = None
    sites: tuple[str, ...] = ()
    releases: tuple[str, ...] = ()
    approvals: dict[str, str] | None = None
    selection_id: str | None = None
    privacy: dict[str, Any] | None = None
    budget: dict[str, Any] | None = None

    @property
    def others(self) -> dict[str, Any]:
        return self.model_extra or {}


class LogFile:
    """One file, which has a chain of its own. What is wrong with it is known once `lines` has ended."""

    def __init__(self, path: Path) -> None:
        self.path, self.count, self.last_hash = path, 0, NO_LINES
        self.vouched: dict[str, int] = {}  # for a noted hash, the line up to which nothing has changed
        self._places: dict[str, list[str]] = {}
        self._more: dict[str, int] = {}
        self._unchained = 0  # the first line since the last one with a hash
        self._is_old = False  # some of those are whole

    def lines(self, noted: Collection[str]) -> Iterator[LogLine]:
        for number, raw in _numbered(self.path):
            self.count, fields = number, _parsed(raw)
            self._follow(raw, fields)
            if self.last_hash in noted and not self._places.keys() & _FLAGS.keys():
                self.vouched[self.last_hash] = self.count
            if fields is not None:
                try:
                    yield LogLine.model_validate(fields)
                except ValidationError:
                    self._found("unknown" if "format" in fields else "foreign")
        if self._is_old:
            self._found("unchecked", self._unchained)

    @property
    def chain(self) -> str:
        if self.flags():
            return "broken"
        if self._is_old:
            return f"unbroken before line {self._unchained:,}" if self._unchained > 1 else "none"
        return "unbroken"

    def flags(self) -> list[str]:
        return self._worded(_FLAGS)

    def notes(self) -> list[str]:
        return self._worded(_NOTES)

    def _follow(self, raw: bytes, fields: dict[str, Any] | None) -> None:
        hashes, is_whole = hashes_of(raw), fields is not None
        if hashes is None and fields and fields.keys() & {"after", "hash"}:  # written anew, as by jq
            hashes = "", str(fields.get("hash"))
        if hashes is None:
            self.last_hash, self._unchained = extended(self.last_hash, raw), self._unchained or self.count
            self._is_old |= is_whole
            if not is_whole:  # after a power cut, the end of a file may be zeros
                self._found("cut" if _OPENING.startswith(raw.strip(b"\0")[: len(_OPENING)]) else "foreign")
            return
        after, own = hashes
        if own_hash(raw) != own:
            self._found("edited")
        elif after == self.last_hash:
            if self._is_old:
                self._found("unchained", self._unchained, self.count - 1)
        elif self._unchained:
            self._found("uncovered", self._unchained, self.count - 1)
        elif self._places.get("edited", [""])[-1] != str(self.count - 1):  # whose hash may be what changed
            self._found("restarted" if after == NO_LINES else "moved")
        self.last_hash, self._unchained, self._is_old = own, 0, False

    def _found(self, what: str, first: int = 0, last: int = 0) -> None:
        first, last, places = first or self.count, last or self.count, self._places.setdefault(what, [])
        if len(places) < _MOST_PLACES:
            places.append(f"{first}-{last}" if first < last else str(first))
        else:
            self._more[what] = self._more.get(what, 0) + 1

    def _worded(self, words: dict[str, str]) -> list[str]:
        said = []
        for what, places in self._places.items():
            if what in words:
                where = ", ".join(places) + (f" and {self._more[what]:,} more" if what in self._more else "")
                said.append(f"{self.path.name}, line{'s' * (not where.isdigit())} {where}: {words[what]}.")
        return said


def find_files(paths: Sequence[Path]) -> list[LogFile]:
    """Oldest first. A folder, or a settings file in it, stands for its log and those rotated beside it."""
    found: list[Path] = []
    for path in (path.parent if path.suffix == ".toml" and path.is_file() else path for path in paths):
        if not (within := sorted(path.glob("audit*.jsonl*")) if path.is_dir() else [path]):
            raise SetupError(f"{path} has no {AUDIT_FILE}. Name a site's folder, or a copy of its log.")
        found += within
    firsts = sorted((_first_line(path), path) for path in found)
    for (line, one), (same, other) in pairwise(firsts):
        if line == same != _NOTHING:
            raise SetupError(f"{one} and {other} begin alike, so one is a copy. Name only the files to read.")
    return [LogFile(path) for _, path in firsts]


def _first_line(path: Path) -> tuple[str, bytes]:
    """With its time."""
    is_foreign = False
    with closing(_numbered(path)) as lines:
        for _, raw in lines:
            if (fields := _parsed(raw) or {}).keys() >= {"time", "event"}:
                return str(fields["time"]), raw
            is_foreign |= not _OPENING.startswith(raw[: len(_OPENING)])
    if is_foreign:
        raise SetupError(f"{path} is not an audit log. Name a site's folder, or only the files to read.")
    return _NOTHING


def _numbered(path: Path) -> Generator[tuple[int, bytes], None, None]:
    """The lines as they were written, whatever an editor has since done to their ends and their encoding."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            start = file.read(4)
            file.seek(0)
            encoding = json.detect_encoding(start) if start.strip(b"\0") else "utf-8"
            with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
                for number, line in enumerate(text, 1):
                    if raw := line.encode(errors="surrogateescape").strip():
                        yield number, raw
    except OSError as error:
        raise SetupError(f"cannot read {path}: {os_reason(error)}. Check the path.") from None
    except (EOFError, zlib.error, UnicodeError):
        raise SetupError(f"{path} is a damaged copy. Copy the log again.") from None


def _parsed(raw: bytes) -> dict[str, Any] | None:
    try:
        fields = json.loads(raw.decode())
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None
