"""A segmentation's mask: a class for each pixel or voxel of its image."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from secagg_fl.data.images.decoding import decode
from secagg_fl.data.images.scans import Scan, read_scan

_MOST_VALUES = 1000
_APART = 0.1  # millimetres


def measure_mask(file: Path, image: Path) -> tuple[tuple[int, ...], int]:
    """Its values and their digest. It raises if the mask does not lie on the image."""
    mask, scan = _stored(file), read_scan(image)
    size = scan.values.shape[: 2 + scan.is_volume] if scan else decode(image).image.size[::-1]
    if mask.values.shape != size:
        raise ValueError(f"it is {list(mask.values.shape)}, and its image {list(size)}. Give them one size")
    own, other = mask.corners, scan.corners if scan else None
    if own is None or other is None:
        if own is not other:
            raise ValueError("it and its image may be turned differently. Save both as NIfTI, or neither")
    elif np.abs(own - other).max() > _APART:
        raise ValueError("it lies elsewhere in the patient than its image. Save it with the image's affine")
    values = np.unique(mask.values)
    if len(values) > _MOST_VALUES or (values % 1 != 0).any():
        raise ValueError("it should hold a whole number for each class. Save it without smoothing")
    return tuple(map(int, values)), zlib.crc32(np.ascontiguousarray(mask.values).data)


def read_mask(file: Path, sides: Sequence[int], classes: Mapping[str, int]) -> torch.Tensor:
    """Each place takes the class of the nearest stored one. A value that is in no class gets the first."""
    values = _stored(file).values
    nearest = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(values.shape, sides, strict=True)
    )
    distinct, which = np.unique(values[np.ix_(*nearest)], return_inverse=True)
    places = np.array([classes.get(str(int(value)), 0) for value in distinct], np.int64)
    return torch.from_numpy(places[which].reshape(*sides))


def _stored(file: Path) -> Scan:
    if (scan := read_scan(file)) is None:
        decoded = decode(file)
        # Of a palette, the places are the classes, whatever their colours.
        is_indexed = decoded.image.mode in ("P", "1")
        scan = Scan(np.asarray(decoded.image).astype(np.uint8) if is_indexed else decoded.values(), 0)
    if scan.is_volume or scan.values.ndim == 2:
        return scan
    if (scan.values != scan.values[..., :1]).any():
        raise ValueError("it is in colour. Save it in grey or with a palette, with a number for each class")
    return scan._replace(values=scan.values[..., 0])
