"""A run's folder. The checkpoint is renamed into place first, and the other files derive from it."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from secagg_fl.errors import JobError, SetupError
from secagg_fl.files import remove_partials, replacing
from secagg_fl.model.global_model import GlobalModel
from secagg_fl.model.state import Flat
from secagg_fl.runs import checkpoint
from secagg_fl.runs.job import require_same_job
from secagg_fl.runs.site_runs import MODEL_FILE
from secagg_fl.runs.state import RunState, line_of
from secagg_fl.runs.weights import SIGNS_OF_DAMAGE, read_header, shaped, write_checked
from secagg_fl.text import os_reason

SIMULATION_FILE = "simulation.json"


class FilesGone(JobError):
    """The folder was deleted or emptied while it was being written to."""


class RunFolder:
    """`with` holds the folder's lock, which the operating system frees if the process dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_file = path / MODEL_FILE
        self._checkpoint = path / "checkpoint.safetensors"
        self._metrics = path / "metrics.jsonl"
        self._header = path / "run.json"
        self._scratch = path / ".partial"  # safetensors picks random names, which a kill would leave behind
        self._lock = FileLock(path / ".lock", blocking=False, thread_local=False)
        self._history = checkpoint.History()
        self._locked_file: os.stat_result | None = None
        self._saved = ""  # the digest of the latest round
        self._logged_bytes = 0
        self.later_model: Path | None = None  # set aside, where an older checkpoint has been restored

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._locked_file = Path(self._lock.lock_file).stat()
        except Timeout:
            raise SetupError(
                f"another coordinator is using {self.path}. Stop it, or choose another `out`."
            ) from None
        except OSError as error:
            raise SetupError(
                f"cannot use {self.path} as `out`: {os_reason(error)}. Choose another folder."
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        if self.holds_lock():
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._lock.release()

    def peek(self) -> RunState | None:
        return saved.state if (saved := self._read()) else None

    def resume(self, fresh: RunState, model: GlobalModel, default_methods: Mapping[str, Any]) -> RunState:
        """Goes on from the saved run, loading its weights into `model`, or else starts the `fresh` one."""
        saved, job, state = self._read(), fresh.job, fresh
        if saved and not saved.state.history:  # nothing to lose; the same id lets it replace its old links
            state.run = saved.state.run
        elif saved:
            require_same_job(self.path, saved.state.job, job, default_methods)
            state = saved.state
            state.job |= job  # after an upgrade, later resumes compare with this release's graph
            model.load(saved.weights)
            self._recover_save_time(state)
        with self._writing(len(state.history)):
            shutil.rmtree(self._scratch, ignore_errors=True)
            remove_partials(self.path)
            self._keep_later_model(state)
            self._write_all(state, model)
        return state

    def holds_lock(self) -> bool:
        with suppress(OSError):
            return bool(
                self._locked_file and os.path.samestat(self._locked_file, Path(self._lock.lock_file).stat())
            )
        return False

    def claim(self, state: RunState) -> None:
        """The lock goes with a folder that is deleted, and another job may have begun there since."""
        if self.holds_lock():
            return
        self._lock.release()
        self._locked_file = None
        try:
            self.__enter__()
        except SetupError as error:
            raise JobError(f"{self.path} was deleted during the job, and now {error}") from None
        with suppress(OSError, *SIGNS_OF_DAMAGE):
            if read_header(self._checkpoint, checkpoint.FORMAT)["run"] != state.run.hex():
                self._locked_file = None
                raise JobError(f"{self.path} was deleted during the job, and now holds another run.")

    def is_whole(self) -> bool:
        files = (self._checkpoint, self.model_file, self._metrics, self._header)
        return self.holds_lock() and all(file.exists() for file in files)

    def mend(self, state: RunState, model: GlobalModel) -> bool:
        """Writes the saved round again from memory. False if part of the next has changed it there."""
        model.changed(list(model.values))
        if checkpoint.header_of(state, model.digests())["digest"] != self._saved:
            return False
        self.claim(state)
        with self._writing(len(state.history)):
            self._write_all(state, model)
        return True

    def save(self, state: RunState, model: GlobalModel) -> None:
        """Saves the newest round, and adds the time that this took to its record."""
        began, record = time.perf_counter(), state.history[-1]
        with self._writing(record["round"]), ExitStack() as in_place:
            with self._writing(record["round"] - 1), ThreadPoolExecutor(1) as beside:
                # The copy is written while the checkpoint waits for the disk, and renamed after it.
                partial = in_place.enter_context(self._replacing(self.model_file))
                copied = beside.submit(write_checked, partial, _weights(model))
                header = self._write_checkpoint(state, model)
            copied.result()
        with self._writing(record["round"]):
            record["phases"]["save"] = round(time.perf_counter() - began, 6)
            record["seconds"] = round(record["seconds"] + record["phases"]["save"], 6)
            if self._metrics.exists() and self._metrics.stat().st_size == self._logged_bytes:
                with self._metrics.open("ab") as file:
                    self._logged_bytes += file.write(line_of(record))
            else:
                self._write_metrics(state)
            self._write_header(header)

    def write_weights(self, name: str, weights: Mapping[str, Flat], round_number: int) -> None:
        with self.writing(name, round_number) as partial:
            write_checked(partial, weights, {"round": round_number})

    @contextmanager
    def writing(self, name: str, safe_rounds: int) -> Iterator[Path]:
        """Yields a path to write, which then becomes the file of that name."""
        with self._writing(safe_rounds):
            (self.path / name).parent.mkdir(exist_ok=True)
            with self._replacing(self.path / name) as partial:
                yield partial

    def _keep_later_model(self, state: RunState) -> None:
        """Restoring an older checkpoint must not cost the newest model."""
        last = 0
        with suppress(OSError, ValueError, LookupError, TypeError):
            last = int(json.loads(self._header.read_bytes())["round"])
        if last > len(state.history) and self.model_file.exists():
            with self.writing(kept_round(last), 0) as partial:
                shutil.copyfile(self.model_file, partial)
            self.later_model = self.path / kept_round(last)

    def _write_all(self, state: RunState, model: GlobalModel) -> None:
        if not state.history or not self._checkpoint.exists():
            self._write_checkpoint(state, model)
        if state.history:
            with self._replacing(self.model_file) as partial:
                write_checked(partial, _weights(model))
            self._write_metrics(state)
            self._write_header(checkpoint.header_of(state, model.digests()))

    def _write_metrics(self, state: RunState) -> None:
        with self._replacing(self._metrics) as partial:
            self._logged_bytes = partial.write_bytes(b"".join(map(line_of, state.history)))

    def _read(self) -> checkpoint.Saved | None:
        if not self._checkpoint.exists():
            if not self.model_file.exists() and not self._metrics.exists():
                return None
            if saved := self._read_copies():
                return saved
            raise SetupError(
                f"{self.path} holds a model or metrics but no {self._checkpoint.name} to go on from. "
                "Restore that file, or choose another `out`."
            )
        try:
            return checkpoint.read(self._checkpoint)
        except OSError as error:
            raise JobError(f"cannot read {self._checkpoint}: {os_reason(error)}.") from None
        except checkpoint.Damaged as damage:
            fix = "Restore it from a backup, or choose another `out`. Nothing was changed."
            if saved := self._read_copies():
                rounds = len(saved.state.history)
                fix = f"The files beside it hold round {rounds} whole: delete it, and run again to go on."
            raise JobError(f"{self._checkpoint} is damaged ({damage}). {fix}") from None

    def _read_copies(self) -> checkpoint.Saved | None:
        with suppress(checkpoint.Damaged):
            return checkpoint.read_from_copies(self._header, self.model_file, self._metrics)
        return None

    def _recover_save_time(self, state: RunState) -> None:
        """A checkpoint cannot hold the time that it took to write. The line in metrics.jsonl does."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            record = state.history[-1]
            logged = json.loads(self._metrics.read_bytes().splitlines()[record["round"] - 1])
            timed = record | {"seconds": logged["seconds"], "phases": record["phases"] | logged["phases"]}
            if timed == logged:
                state.history[-1] = logged

    def _write_checkpoint(self, state: RunState, model: GlobalModel) -> dict[str, Any]:
        header = checkpoint.header_of(state, model.digests())
        with self._replacing(self._checkpoint, durable=True) as partial:
            checkpoint.write(partial, header, _weights(model), state, self._history)
        return header

    def _write_header(self, header: dict[str, Any]) -> None:
        self._saved = header["digest"]
        with self._replacing(self._header) as partial:
            partial.write_text(json.dumps(header) + "\n", encoding="utf-8")

    @contextmanager
    def _replacing(self, path: Path, *, durable: bool = False) -> Iterator[Path]:
        self._scratch.mkdir(exist_ok=True)
        with replacing(path, durable=durable, scratch=self._scratch) as partial:
            partial.touch()
            usual_mode = partial.stat().st_mode
            yield partial
            with suppress(OSError):  # some disks have no modes
                partial.chmod(usual_mode)  # safetensors makes files that only their owner can read

    @contextmanager
    def _writing(self, safe_rounds: int) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            reason = os_reason(error) if isinstance(error, OSError) else error
            if isinstance(error, FileNotFoundError) or re.search(r"\(os error [23]\)", str(error)):
                raise FilesGone(
                    f"something keeps deleting the files in {self.path}. Choose another `out`."
                ) from None
            is_safe = safe_rounds and self._checkpoint.exists()
            kept = f" Round {safe_rounds} is safe in the checkpoint." if is_safe else ""
            raise JobError(
                f"cannot write to {self.path}: {reason}.{kept} "
                "Free some disk space, or mend that, and run again."
            ) from None


def kept_round(number: int) -> str:
    return f"checkpoints/round-{number:04}.safetensors"


def _weights(model: GlobalModel) -> dict[str, Flat]:
    return shaped(model.spec.state, model.values)
