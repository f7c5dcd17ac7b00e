"""The folders in a site's runs/: what each holds, and removing what is not needed. It needs no torch."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from safetensors import SafetensorError, safe_open

from secagg_fl.files import remove_partials
from secagg_fl.runs.checksums import verified

MODEL_FILE = "model.safetensors"
ARCHITECTURE_FILE = "architecture.safetensors"
TRAINED_FILE = "trained.safetensors"
DATA_FILE, JOB_FILE, STATE_FOLDER, CURVES_FOLDER = "data.json", "job.json", "state", "tensorboard"
HEADER = "secagg_fl"  # the key in a safetensors file's metadata whose value is JSON, with a "format"
LOCK_SECONDS = 60.0

OUTPUTS = (MODEL_FILE, ARCHITECTURE_FILE, TRAINED_FILE, CURVES_FOLDER)
TO_GO_ON = (STATE_FOLDER, DATA_FILE, JOB_FILE)
_RUN_NAME = re.compile(r"(.+)-([0-9a-f]{16})")


def lock_of(run_folder: Path) -> FileLock:
    """Held while a run is written to or removed. Those beside it share the file, which is never deleted."""
    runs = run_folder.parent
    return FileLock(runs.with_name(f".{runs.name}.lock"), timeout=LOCK_SECONDS)


def state_file(run_folder: Path, round_number: int) -> Path:
    return run_folder / STATE_FOLDER / f"round-{round_number}.safetensors"


def rounds_held(run_folder: Path) -> list[int]:
    names = (file.name for file in (run_folder / STATE_FOLDER).glob("round-*"))
    return sorted(
        int(found[1]) for name in names if (found := re.fullmatch(r"round-(\d+)\.safetensors", name))
    )


class StoredRun(NamedTuple):
    """One folder, as it was found."""

    path: Path
    dataset: str
    coordinator: str | None  # release 0.2 noted neither this, nor whether a run had finished
    run: str
    round: int | None  # the last that this site saw
    is_finished: bool | None
    has_state: bool
    changed: float
    sizes: dict[str, int]  # in bytes, of each of OUTPUTS and TO_GO_ON that it holds

    @classmethod
    def read(cls, path: Path) -> "StoredRun":
        dataset, _, run = path.name.rpartition("-")
        held, coordinator, is_finished = rounds_held(path), None, None
        last = max([*held, *_trained_round(path)], default=None)
        with suppress(OSError, ValueError, LookupError, TypeError):
            job = verified(json.loads((path / JOB_FILE).read_bytes()))
            # Later state shows that it went on, even if that could not be noted.
            is_finished = job["finished"] is True and all(number <= job["round"] for number in held)
            dataset, coordinator, last = job["dataset"], job["coordinator"], max(job["round"], last or 0)
        found = {
            name: list(_files(path / name)) for name in (*OUTPUTS, *TO_GO_ON) if os.path.lexists(path / name)
        }
        changed = max((file.st_mtime for files in found.values() for file in files), default=0.0)
        sizes = {name: sum(file.st_size for file in files) for name, files in found.items()}
        return cls(path, dataset, coordinator, run, last, is_finished, bool(held), changed, sizes)

    def removable(self, with_state: bool) -> list[str]:
        """A finished run needs its state only to be given more rounds, so that takes `with_state`."""
        if self.has_state:
            is_whole = self.is_finished and with_state
        else:
            is_whole = self.is_finished or not self.sizes.keys() & {DATA_FILE, JOB_FILE}
        return [name for name in self.sizes if is_whole or name in OUTPUTS]

    def remove(self, with_state: bool) -> bool:
        """Only what a worker wrote goes. False, with nothing removed, if the run has moved on meanwhile."""
        with lock_of(self.path):
            if self.read(self.path) != self:
                return False
            _remove_unfinished_files(self.path)
            for path in (self.path / name for name in self.removable(with_state)):
                if _is_own_folder(path):
                    shutil.rmtree(path)
                else:
                    path.unlink()
            if not any(self.path.iterdir()):
                self.path.rmdir()
        return True


def run_folders(runs: Path) -> list[Path]:
    """A further coordinator's lie one level down. A job's `out` may be here too, and is not one."""
    top = _folders_in(runs)
    return [
        folder
        for folder in (*top, *(inner for outer in top for inner in _folders_in(outer)))
        if _RUN_NAME.fullmatch(folder.name) and not (folder / "checkpoint.safetensors").exists()
    ]


def clean_up(member_folder: Path) -> None:
    """Removes what a site that was killed had half written."""
    approvals = member_folder / "approvals"
    for folder in (member_folder, member_folder / "trust", approvals, *_folders_in(approvals)):
        remove_partials(folder)
    for folder in run_folders(member_folder / "runs"):
        with suppress(OSError), lock_of(folder):  # the run that needs this folder will say what is wrong
            _remove_unfinished_files(folder)


def _remove_unfinished_files(run_folder: Path) -> None:
    for folder in filter(_is_own_folder, (run_folder, run_folder / STATE_FOLDER)):
        for file in [*folder.glob(".*.partial"), *folder.glob(".tmp??????")]:  # the second are safetensors's
            file.unlink()


def _folders_in(folder: Path) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # such as lost+found
        return sorted(filter(_is_own_folder, folder.iterdir()))
    return []


def _is_own_folder(path: Path) -> bool:
    """Not a symlink, nor a junction."""
    return path.is_dir() and path.resolve() == path.parent.resolve() / path.name


def _files(path: Path) -> Iterator[os.stat_result]:
    with suppress(FileNotFoundError):  # a worker may be replacing it
        if not _is_own_folder(path):
            yield path.lstat()
            return
        for inner in path.iterdir():
            yield from () if inner.name.startswith(".") else _files(inner)


def _trained_round(run_folder: Path) -> list[int]:
    with (
        suppress(OSError, SafetensorError, ValueError, LookupError, TypeError),
        safe_open(run_folder / TRAINED_FILE, "np") as file,
    ):
        return [int(json.loads(file.metadata()[HEADER])["round"])]
    return []
