"""The checkpoint's format: a safetensors file that is the whole truth about a run.

Its tensors are "model/NAME" for the weights, and "history": metrics.jsonl, compressed with zlib.
Its metadata holds the header as JSON. Its digest covers itself and the weights; zlib checks the history.
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from secagg_fl.errors import SetupError
from secagg_fl.model.state import Flat, flatten
from secagg_fl.protocol.terms import sha256
from secagg_fl.runs.state import Record, RunState, line_of
from secagg_fl.runs.weights import write_arrays
from secagg_fl.tasks.joint_model import blob_of

FORMAT = 1
_HEADER = "secagg_fl"
_WEIGHTS = "model/"
_HISTORY = "history"


class Damaged(Exception):
    pass


class Saved(NamedTuple):
    state: RunState
    weights: dict[str, Flat]


class History:
    """Compresses each round's line once, so that saving does not slow down as a run grows."""

    def __init__(self) -> None:
        self._stream, self._done, self._lines = zlib.compressobj(), bytearray(), 0

    def compressed(self, records: list[Record]) -> bytearray:
        # The newest record still lacks the time that this save takes, so it is not settled yet.
        for record in records[self._lines : -1]:
            self._done += self._stream.compress(line_of(record))
            self._lines += 1
        end = self._stream.copy()
        return self._done + end.compress(b"".join(map(line_of, records[-1:]))) + end.flush()


def header_of(state: RunState, digests: Mapping[str, bytes]) -> dict[str, Any]:
    header = {
        "format": FORMAT,
        "run": state.run.hex(),
        "round": len(state.history),
        "job": state.job,
        "turns": state.turns,
    }
    return header | {"digest": _digest(header, digests)}


def write(path: Path, header: dict[str, Any], weights: Mapping[str, Flat], history: bytearray) -> None:
    tensors = {_WEIGHTS + name: tensor for name, tensor in weights.items()}
    tensors[_HISTORY] = np.frombuffer(history, np.uint8)
    write_arrays(path, tensors, {_HEADER: json.dumps(header)})


def read(path: Path) -> Saved:
    try:
        with safe_open(path, "pt") as file:
            header = _parse_header(file.metadata()[_HEADER], path)
            lines = zlib.decompress(file.get_tensor(_HISTORY).numpy())
        return _verified(header, _read_weights(path, _WEIGHTS), lines.splitlines())
    except _SIGNS_OF_DAMAGE as error:
        raise _as_damage(error) from None


def read_from_copies(header_file: Path, model_file: Path, metrics_file: Path) -> Saved:
    """The same state, from the files that derive from the checkpoint."""
    try:
        header = _parse_header(header_file.read_text(encoding="utf-8"), header_file)
        lines = metrics_file.read_bytes().splitlines()[: header["round"]]
        return _verified(header, _read_weights(model_file, ""), lines)
    except (OSError, *_SIGNS_OF_DAMAGE) as error:
        raise _as_damage(error) from None


_SIGNS_OF_DAMAGE = (SafetensorError, zlib.error, LookupError, TypeError, ValueError)


def _as_damage(error: Exception) -> Exception:
    return error if isinstance(error, SetupError) else Damaged(str(error))


def _parse_header(text: str, path: Path) -> dict[str, Any]:
    header: dict[str, Any] = json.loads(text)
    if header["format"] > FORMAT:
        raise SetupError(
            f"{path} has format {header['format']}, and this release reads up to {FORMAT}. Upgrade secagg-fl."
        )
    return header


def _read_weights(path: Path, prefix: str) -> dict[str, Flat]:
    with safe_open(path, "pt") as file:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118 (not a dict)
        # Copies, since Windows cannot replace a file that is still mapped.
        return {name.removeprefix(prefix): flatten(file.get_tensor(name)).copy() for name in names}


def _verified(header: dict[str, Any], weights: dict[str, Flat], lines: list[bytes]) -> Saved:
    claimed = header.pop("digest")
    history = [json.loads(line) for line in lines]
    if claimed != _digest(header, {name: blob_of(values).digest for name, values in weights.items()}):
        raise Damaged("it does not match its digest")
    if [record["round"] for record in history] != list(range(1, header["round"] + 1)):
        raise Damaged("its history is not whole")
    turns = {site: (count, last) for site, (count, last) in header["turns"].items()}
    return Saved(RunState(header["job"], bytes.fromhex(header["run"]), history, turns), weights)


def _digest(header: dict[str, Any], digests: Mapping[str, bytes]) -> str:
    tensors = {name: digest.hex() for name, digest in digests.items()}
    return sha256(json.dumps([header, tensors], sort_keys=True).encode()).hex()
