"""A site's folder for each run: what it keeps between rounds, its models and its curves."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError

from secagg_fl.files import replacing
from secagg_fl.model.global_model import ModelSpec
from secagg_fl.model.state import Flat, flatten
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.runs import weights
from secagg_fl.runs.checksums import verified, with_checksum
from secagg_fl.runs.curves import write_points
from secagg_fl.runs.portable import write_architecture
from secagg_fl.runs.site_runs import (
    ARCHITECTURE_FILE,
    CURVES_FOLDER,
    DATA_FILE,
    JOB_FILE,
    MODEL_FILE,
    TRAINED_FILE,
    lock_of,
    rounds_held,
    state_file,
)
from secagg_fl.transport.messages import Point

_FORMAT = 1


@dataclass(frozen=True)
class SiteStore:
    """A site's runs/ folder."""

    folder: Path
    outputs: bool = True  # models and curves, besides the state that a method needs

    def of_run(self, dataset: str, run: bytes, log: logging.Logger) -> "RunStore":
        name = re.sub(r"[^\w-]", "_", dataset)[:40]
        return RunStore(self.folder / f"{name}-{run.hex()[:16]}", log)


class LocalState(NamedTuple):
    """What a site keeps from one of its rounds for the next."""

    tensors: dict[str, torch.Tensor]
    task_digest: bytes  # of the task that made them
    lineage: bytes  # a digest of that task and of all that led to it


class DataRecord(NamedTuple):
    """What a site's data were when it first trained in a run."""

    checksums: list[int]
    classes: list[str]
    preprocessing: str  # a digest of it


class RunStore:
    """A site's folder for one run."""

    def __init__(self, path: Path, log: logging.Logger) -> None:
        self.path, self._log = path, log

    def write_job(self, dataset: str, coordinator: str, round_number: int, *, is_finished: bool) -> None:
        """What `prune` lists, and goes by."""
        job = {"dataset": dataset, "coordinator": coordinator, "round": round_number, "finished": is_finished}
        self._write_json(JOB_FILE, job)

    def read_state(self, round_number: int) -> LocalState:
        path = state_file(self.path, round_number)
        try:
            header, tensors = weights.read_checked(path, _FORMAT)
            digests = header["task"], header.get("lineage", header["task"])  # release 0.2 kept none
            return LocalState(tensors, *map(bytes.fromhex, digests))
        except OSError as error:
            if (held := rounds_held(self.path)) and round_number not in held:
                about = f"round {' and '.join(map(str, held[-4:]))}, and not from round {round_number}"
                raise Refusal(Code.OTHER_ROUNDS, about, detail=f"See {path.parent}.") from None
            raise Refusal(Code.NO_STATE, detail=f"Cannot read {path}: {error}.") from None
        except weights.SIGNS_OF_DAMAGE as error:
            raise Refusal(Code.DAMAGED_STATE, detail=f"{path} is damaged: {error}.") from None

    def write_state(self, round_number: int, state: LocalState, started_from: int) -> None:
        """The state that it started from stays too, since this round may never count.

        So does that of later rounds: the coordinator may have restored an old checkpoint by mistake.
        """
        path = state_file(self.path, round_number)
        arrays = {name: weights.as_array(tensor) for name, tensor in state.tensors.items()}
        with _refusing(Code.CANNOT_STORE, f"Cannot write {path}"), lock_of(self.path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, durable=True) as partial:
                digests = {"task": state.task_digest.hex(), "lineage": state.lineage.hex()}
                weights.write_checked(partial, arrays, {"format": _FORMAT, **digests})
            for old in rounds_held(self.path):
                if started_from != old < round_number:
                    with suppress(PermissionError):  # on Windows a backup may hold it, until the next round
                        state_file(self.path, old).unlink()

    def read_first_data(self) -> DataRecord | None:
        try:
            saved = verified(json.loads((path := self.path / DATA_FILE).read_bytes()))
            return DataRecord(list(saved["checksums"]), list(saved["classes"]), saved["preprocessing"])
        except OSError:
            return None
        except (ValueError, LookupError, TypeError):
            self._log.warning("%s is damaged, so a change in the data up to now goes unnoticed", path)
            return None

    def write_first_data(self, record: DataRecord) -> None:
        self._write_json(DATA_FILE, record._asdict())

    def write_trained(self, arrays: Mapping[str, Flat], round_number: int, shown: list[str] | None) -> None:
        """`shown` names the tensors that this site shares as it trains, if it shares its model."""
        with self._optionally(TRAINED_FILE) as path, lock_of(self.path), self._replacing(path) as partial:
            weights.write_checked(partial, arrays, {"format": _FORMAT, "round": round_number, "shown": shown})

    def read_disclosed(self) -> list[Flat]:
        """Never a model from before the site shared: in those sums the others counted on it to hide them."""
        path = self.path / TRAINED_FILE
        with _refusing(Code.NO_LOCAL_MODEL, f"Cannot show {path}"):
            header, tensors = weights.read_checked(path, _FORMAT)
            if header["shown"] is None:
                raise ValueError("it was trained while this site withheld its model")
            return [flatten(tensors[name]) for name in header["shown"]]

    def write_global(
        self,
        model_spec: ModelSpec,
        tensors: Mapping[str, Flat],
        preprocessing: dict[str, Any] | None,
        loss: str,
    ) -> None:
        with _refusing(Code.CANNOT_STORE, f"Cannot write to {self.path}"), lock_of(self.path):
            with self._replacing(self.path / ARCHITECTURE_FILE) as partial:
                write_architecture(partial, model_spec, tensors, preprocessing, loss)
            with replacing(self.path / MODEL_FILE, durable=True) as partial:
                weights.write_checked(partial, weights.shaped(model_spec.state, tensors))

    def write_curves(self, points: Iterable[Point]) -> None:
        with self._optionally(CURVES_FOLDER) as path, lock_of(self.path):
            write_points(path, points)

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        with self._optionally(name) as path, lock_of(self.path), self._replacing(path) as partial:
            partial.write_text(json.dumps(with_checksum({"format": _FORMAT, **content})), encoding="ascii")

    def _replacing(self, path: Path) -> AbstractContextManager[Path]:
        self.path.mkdir(parents=True, exist_ok=True)
        return replacing(path)

    @contextmanager
    def _optionally(self, name: str) -> Iterator[Path]:
        """A full disk costs the site its own copy, and not the round."""
        try:
            yield self.path / name
        except (OSError, SafetensorError) as error:
            self._log.warning("cannot write %s: %s", self.path / name, error)


@contextmanager
def _refusing(code: Code, what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, *weights.SIGNS_OF_DAMAGE) as error:
        raise Refusal(code, detail=f"{what}: {error}.") from None
