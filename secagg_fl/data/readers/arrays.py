"""Datasets held as two arrays: .npz files, and idx files as MNIST uses."""

import gzip
import math
import re
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from secagg_fl.data.options import TableKeys
from secagg_fl.data.readers.base import Reader, register
from secagg_fl.data.tables.columns import Array
from secagg_fl.errors import SetupError
from secagg_fl.limits import require_memory
from secagg_fl.text import listed, os_reason

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IDX_IMAGES = re.compile(r"images([-._])idx\d")


@register
class ArrayReader(Reader[TensorDataset]):
    """Reads x and y as they are. Without labels, x stands in for y."""

    kind, suffixes, is_default = "arrays", (".npz",), True

    def claims(self, path: Path) -> bool:
        return super().claims(path) or (bool(_IDX_IMAGES.search(path.name)) and not path.is_dir())

    def read(self, path: Path, keys: TableKeys, features: object, labelled: bool) -> TensorDataset:
        x, y = read_arrays(path, labelled=labelled)
        return TensorDataset(inputs := _as_tensor(x), _as_tensor(y) if labelled else inputs)

    def read_test(self, path: Path, keys: TableKeys, train: TensorDataset) -> TensorDataset:
        test = super().read_test(path, keys, train)
        if len(train) and len(test) and train.tensors[0].ndim != test.tensors[0].ndim:
            shapes = " and ".join(str(list(split.tensors[0].shape[1:])) for split in (train, test))
            raise SetupError(f"the examples of `train` and `test` are {shapes}. Give them one shape.")
        return test


def read_arrays(path: Path, *, labelled: bool = True) -> tuple[Array, Array]:
    if not path.exists():
        raise SetupError(f"{path} does not exist. Check the path.")
    try:
        if path.suffix.lower() == ".npz":
            x, y = _read_npz(path, "y" if labelled else "x")
        elif _IDX_IMAGES.search(path.name):
            x, y = _read_idx_pair(path) if labelled else (_read_idx_images(path),) * 2
        elif path.suffix.lower() == ".npy":
            raise SetupError(f"{path} holds one array. Save x and y with numpy.savez(path, x=x, y=y).")
        else:
            raise SetupError(
                f"{path} is of no known kind. Name a .npz file, an idx file such as "
                "train-images-idx3-ubyte.gz, a folder of images, or a table and its `label`; "
                "read anything else with a `loader`."
            )
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        reason = os_reason(error) if isinstance(error, OSError) else error
        raise SetupError(
            f"cannot read {path}: {reason}. Check that the file is whole and readable."
        ) from None
    for name, array in (("x", x), ("y", y)):
        if array.dtype.kind not in "biuf" or array.itemsize > 8 or array.ndim == 0:
            raise SetupError(
                f"{name} in {path} is {array.dtype} of shape {array.shape}. "
                "It must be numbers, with a row for each example."
                + " Number the classes from 0, alike at all sites."
                * (name == "y" and array.dtype.kind in "SU")
            )
        if array.dtype.kind == "u" and array.itemsize == 8 and array.max(initial=0) >= 2**63:
            raise SetupError(f"{name} in {path} holds numbers beyond int64. Save it as floats.")
    if len(x) != len(y):
        raise SetupError(f"{path} has {len(x)} rows of x but {len(y)} of y. Give each example one label.")
    return x, y


def _read_npz(path: Path, y: str) -> tuple[Array, Array]:
    if not zipfile.is_zipfile(path):
        path.open("rb").close()  # says why, if it cannot be opened at all
        raise SetupError(
            f"{path} is not a .npz file, or is cut short. Save it with numpy.savez(path, x=x, y=y)."
        )
    with np.load(path, allow_pickle=False) as archive:
        if not {"x", y} <= set(archive.files):
            raise SetupError(
                f"{path} must hold arrays named x and y, but holds {listed(archive.files)}. "
                "Save it with numpy.savez(path, x=x, y=y)."
            )
        require_room_for(path, {"x", y})
        try:
            x = archive["x"]
            return x, x if y == "x" else archive[y]
        except ValueError:
            raise SetupError(
                f"{path} holds Python objects, or is damaged. Save plain arrays of numbers."
            ) from None


def require_room_for(path: Path, names: Collection[str]) -> None:
    """For these arrays of a .npz file, once they are unpacked."""
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.removesuffix(".npy") in names]
    require_memory(path, sum(part.file_size for part in parts))


def _read_idx_pair(images: Path) -> tuple[Array, Array]:
    labels = images.with_name(_IDX_IMAGES.sub(r"labels\1idx1", images.name))
    if not labels.exists():
        raise SetupError(
            f"{labels} does not exist. The labels must lie beside {images.name}, under that name."
        )
    y = _read_idx(labels)
    return _read_idx_images(images), y if (y % 1).any() else y.astype(np.int64)


def _read_idx_images(images: Path) -> Array:
    """Grey images get a channel axis, and bytes become floats from 0 to 1."""
    x = _read_idx(images)
    if x.dtype == np.uint8:
        x = x / np.float32(255)
    return x[:, None] if x.ndim == 3 else x


def _read_idx(path: Path) -> Array:
    with path.open("rb") as stored:
        # Browsers often unpack a download but keep its name.
        file = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored
        head = file.read(4)
        if len(head) == 4 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES and 0 < head[3] <= 32:
            dtype, sides = np.dtype(_IDX_TYPES[head[2]]), file.read(4 * head[3])
            shape = [int.from_bytes(sides[at : at + 4]) for at in range(0, 4 * head[3], 4)]
            size = math.prod(shape) * dtype.itemsize
            if len(sides) == 4 * head[3] and (file is not stored or size < path.stat().st_size):
                require_memory(path, size * (5 if dtype == np.uint8 else 2))  # with the tensor made of it
                if len(data := file.read(size)) == size and not file.read(1):
                    return np.frombuffer(data, dtype).reshape(shape)
    raise SetupError(f"{path} is not an idx file, or is cut short. Fetch it again.")


def _as_tensor(array: Array) -> torch.Tensor:
    """Torch computes little with unsigned types wider than a byte, and nothing in a foreign byte order."""
    wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
    return torch.from_numpy(
        np.require(array, np.int64 if wide_unsigned else array.dtype.newbyteorder("="), ["C", "W"])
    )
