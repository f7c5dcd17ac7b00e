"""What a member's running processes are doing: a file each in its status/, for any other process to read."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel

from secagg_fl.files import replacing
from secagg_fl.version import __version__

RELOAD_SUFFIX = ".reload"  # of the empty file by which `secagg-fl reload` asks a worker
TICK_SECONDS = 1.0
_FRESH_SECONDS = 5.0  # a file is written this often even with no news
_SILENT_SECONDS = 60.0


class JobStatus(BaseModel):
    """One job, study or check, as one member sees it."""

    run: str
    coordinator: str
    dataset: str = ""
    round: int | None = None
    rounds: int | None = None
    phase: str
    ends_at: float | None = None  # at the pace of the latest rounds
    waits_for: str | None = None  # at a site. The rest is the coordinator's, by site.
    missing: dict[str, str] = {}
    queued: dict[str, str] = {}
    slow: list[str] = []


class BudgetStatus(BaseModel):
    """Only the site itself knows what it has spent."""

    epsilon: float
    spent: float | None = None


class ProcessStatus(BaseModel):
    """A worker, or a coordinator that is open. Times are in seconds since 1970."""

    format: int = 1
    role: Literal["site", "coordinator"]
    name: str
    release: str = __version__
    started_at: float
    listen: str | None = None
    is_listening: bool = False  # the processes of one coordinator take turns with its port
    awaited: list[str] = []  # the sites for which it needs the port
    connect: list[str] = []
    linked: list[str] = []
    jobs: list[JobStatus] = []
    approvals: dict[str, str] = {}  # what waits, by its id
    budgets: dict[str, BudgetStatus] = {}  # by dataset at a site, and by site at the coordinator
    problems: list[str] = []
    is_silent: bool = False  # set by the reader
    data_read_at: float | None = None  # when the latest reading began, once it has ended
    unread: dict[str, str] = {}  # why it failed, by dataset


class Pace:
    """When a job will end, going by its latest rounds."""

    def __init__(self) -> None:
        self._seen: deque[tuple[int, float]] = deque(maxlen=20)

    def note(self, rounds_done: int) -> None:
        if not self._seen or rounds_done > self._seen[-1][0]:
            self._seen.append((rounds_done, time.time()))

    def end_of(self, rounds: int | None) -> float | None:
        if not rounds or len(self._seen) < 2:
            return None
        (first, began), (last, latest) = self._seen[0], self._seen[-1]
        return latest + (rounds - last) * (latest - began) / (last - first)


class StatusFile:
    """One process's file. Its lock, which the operating system frees, shows that the process lives."""

    def __init__(self, member_folder: Path, describe: Callable[[], ProcessStatus]) -> None:
        self._member_folder, self._describe = member_folder, describe
        self.path = member_folder / "status" / f"{secrets.token_hex(8)}.json"
        self._lock = _lock_of(self.path)
        self._written = ("", 0.0)
        self._ticking: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        """No job fails for the sake of its status, so a folder that cannot be written just has none."""
        with suppress(OSError):
            self.path.parent.mkdir(exist_ok=True)
            for file in self.path.parent.glob("*.json"):
                if not _lives(file):
                    _remove(file)
            self._lock.acquire()
            self.write()
            self._ticking = asyncio.create_task(self._keep_writing())
        return self

    def __exit__(self, *_: object) -> None:
        if self._ticking:
            self._ticking.cancel()
        if self._lock.is_locked:
            self._lock.release()
            _remove(self.path)

    def others(self) -> list[ProcessStatus]:
        return [
            other for other in running(self._member_folder, but=self.path).values() if not other.is_silent
        ]

    def write(self) -> None:
        text, now = self._describe().model_dump_json(), time.monotonic()
        if self._lock.is_locked and (text != self._written[0] or now > self._written[1] + _FRESH_SECONDS):
            with suppress(OSError), replacing(self.path) as partial:
                partial.write_text(text, encoding="utf-8")
            self._written = text, now

    async def _keep_writing(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.write()


def running(member_folder: Path, but: Path | None = None) -> dict[Path, ProcessStatus]:
    """Oldest first, by file."""
    found = {}
    for file in (member_folder / "status").glob("*.json"):
        with suppress(OSError, ValueError):  # it has just ended, or a power cut emptied its file
            if file != but and _lives(file):
                found[file] = status = ProcessStatus.model_validate_json(file.read_bytes())
                if (silence := time.time() - file.stat().st_mtime) > _SILENT_SECONDS:
                    status.is_silent = True
                    status.problems.append(
                        f"it has not written its status for {silence:.0f} s: it hangs, or the disk is full"
                    )
    return dict(sorted(found.items(), key=lambda item: item[1].started_at))


def _lock_of(file: Path) -> FileLock:
    return FileLock(file.with_suffix(".lock"), blocking=False, thread_local=False)


def _lives(file: Path) -> bool:
    try:
        with _lock_of(file):
            return False
    except (Timeout, OSError):  # a reader who may not try the lock goes by the file's age
        return True


def _remove(file: Path) -> None:
    for suffix in (".json", RELOAD_SUFFIX, ".lock"):
        with suppress(OSError):
            file.with_suffix(suffix).unlink()
