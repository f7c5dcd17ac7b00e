"""Writes named arrays as a safetensors file."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.numpy
import safetensors.torch
import torch

from secagg_fl.model.state import BFLOAT16_BITS, Flat
from secagg_fl.tasks.joint_model import JointModel


def shaped(model: JointModel) -> dict[str, Flat]:
    return {spec.name: model.values[spec.name].reshape(spec.shape) for spec in model.blueprint.state}


def write_arrays(path: Path, arrays: Mapping[str, Flat], metadata: dict[str, str] | None = None) -> None:
    if any(array.dtype == BFLOAT16_BITS for array in arrays.values()):
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        tensors |= {name: t.view(torch.bfloat16) for name, t in tensors.items() if t.dtype == torch.uint16}
        safetensors.torch.save_file(tensors, path, metadata)
    else:  # three times as quick for small tensors, but numpy has no bfloat16
        safetensors.numpy.save_file(dict(arrays), path, metadata)
