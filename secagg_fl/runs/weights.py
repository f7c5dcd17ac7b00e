"""Named arrays as safetensors files."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch

from secagg_fl.errors import SetupError
from secagg_fl.model.state import BFLOAT16_BITS, Flat, TensorSpec, flatten
from secagg_fl.runs.checksums import verified, with_checksum
from secagg_fl.runs.site_runs import HEADER

_FORMAT = 1
SIGNS_OF_DAMAGE = (safetensors.SafetensorError, LookupError, TypeError, ValueError, RecursionError)


def shaped(specs: Iterable[TensorSpec], values: Mapping[str, Flat]) -> dict[str, Flat]:
    return {spec.name: values[spec.name].reshape(spec.shape) for spec in specs}


def read_arrays(path: Path, prefix: str = "") -> dict[str, Flat]:
    return flattened(read_tensors(path, prefix))


def read_tensors(path: Path, prefix: str = "") -> dict[str, torch.Tensor]:
    with safetensors.safe_open(path, "pt") as file:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118 (not a dict)
        # Copies, since Windows cannot replace a file that is still mapped.
        return {name.removeprefix(prefix): file.get_tensor(name).clone() for name in names}


def read_header(path: Path, newest_format: int) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        return parse_header(file.metadata()[HEADER], path, newest_format)


def parse_header(text: str, path: Path, newest_format: int) -> dict[str, Any]:
    header: dict[str, Any] = json.loads(text)
    if header["format"] > newest_format:
        raise SetupError(
            f"{path} has format {header['format']}, and this release reads up to {newest_format}. "
            "Upgrade secagg-fl."
        )
    return header


def as_array(tensor: torch.Tensor) -> Flat:
    return flatten(tensor).reshape(tensor.shape)


def read_checked(path: Path, newest_format: int = _FORMAT) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """A file's header and tensors, held against its checksum. A model from elsewhere has no header."""
    with safetensors.safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get(HEADER)
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
    header = {} if text is None else parse_header(text, path, newest_format)
    return verified(header, {name: as_array(tensor) for name, tensor in tensors.items()}), tensors


def flattened(tensors: Mapping[str, torch.Tensor]) -> dict[str, Flat]:
    return {name: flatten(tensor) for name, tensor in tensors.items()}


def write_checked(path: Path, arrays: Mapping[str, Flat], header: Mapping[str, Any] | None = None) -> None:
    write_arrays(path, arrays, with_checksum({"format": _FORMAT, **(header or {})}, arrays))


def write_arrays(path: Path, arrays: Mapping[str, Flat], header: Mapping[str, Any]) -> None:
    metadata = {HEADER: json.dumps(header)}
    if any(array.dtype == BFLOAT16_BITS for array in arrays.values()):
        # A site holds equal tensors in one place, and safetensors refuses those that share memory.
        places = Counter(array.ctypes.data for array in arrays.values())
        tensors = {
            n: torch.from_numpy(a.copy() if places[a.ctypes.data] > 1 else a) for n, a in arrays.items()
        }
        tensors |= {name: t.view(torch.bfloat16) for name, t in tensors.items() if t.dtype == torch.uint16}
        safetensors.torch.save_file(tensors, path, metadata)
    else:  # three times as quick for small tensors, but numpy has no bfloat16
        safetensors.numpy.save_file(dict(arrays), path, metadata)
