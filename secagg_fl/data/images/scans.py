"""NIfTI files, DICOM files and folders of DICOM slices, in the units that their rescale gives."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from secagg_fl.data.images.layout import files_in
from secagg_fl.data.tables.columns import Array
from secagg_fl.extras import require_extra
from secagg_fl.limits import require_memory

NIFTI = (".nii", ".nii.gz")
_UNEVEN = 0.25  # of the distance between slices


class Scan(NamedTuple):
    """A volume runs from feet to head, front to back, and right to left, however it was stored."""

    values: Array  # (depth, height, width) of a volume; else (height, width), or (height, width, 3)
    white: int  # unless the job sets a range
    is_volume: bool = False
    is_inverted: bool = False  # a larger value is darker
    is_stack: bool = False  # of volumes, of which this is the first
    corners: Array | None = None  # where it lies in the patient, in millimetres


def read_scan(path: Path) -> Scan | None:
    """None for a file of another kind."""
    if not is_scan(path):
        return None
    if path.is_dir():
        return _series(path)
    return _nifti(path) if path.name.lower().endswith(NIFTI) else _slice(_dicom(path))


def is_scan(path: Path) -> bool:
    return path.is_dir() or path.name.lower().endswith(NIFTI) or _is_dicom(path)


def _nifti(file: Path) -> Scan:
    require_extra("nifti", "NIfTI")
    import nibabel

    image = nibabel.load(file, mmap=False)
    if (stored := image.get_data_dtype()).kind not in "iuf":
        raise ValueError("it holds colours or complex numbers. Save it in grey")
    require_memory(file, 2 * math.prod(map(int, image.shape[:3])) * stored.itemsize)  # as stored, and upright
    values = np.atleast_3d(image.dataobj[(slice(None),) * min(image.ndim, 3) + (0,) * (image.ndim - 3)])
    white = 1 if stored.kind == "f" else 255 if stored.itemsize == 1 else 65535
    return _upright(values, image.affine, white)._replace(is_stack=np.prod(image.shape) > values.size)


def _upright(values: Array, affine: Array, white: int) -> Scan:
    from nibabel import orientations

    turn = orientations.ornt_transform(orientations.io_orientation(affine), orientations.axcodes2ornt("LPS"))
    affine = affine @ orientations.inv_ornt_aff(turn, values.shape)
    values = orientations.apply_orientation(values, turn)
    corners = affine[:3, 3] + np.vstack([np.zeros(3), (affine[:3, :3] * (np.array(values.shape) - 1)).T])
    values = np.ascontiguousarray(np.atleast_2d(values.T.squeeze()), values.dtype.newbyteorder("="))
    return Scan(values, white, values.ndim == 3, corners=corners)


def _is_dicom(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(132)[128:] == b"DICM"


def _dicom(file: Path) -> Any:
    require_extra("dicom", "DICOM")
    import pydicom

    require_memory(file, file.stat().st_size)
    read = pydicom.dcmread(file)
    require_memory(file, 5 * _pixels(read))  # as stored, and as float32
    return read


def _pixels(file: Any) -> int:
    return int(file.get("Rows") or 0) * int(file.get("Columns") or 0)


def _slice(file: Any) -> Scan:
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    if int(file.get("NumberOfFrames") or 1) > 1 or "SharedFunctionalGroupsSequence" in file:
        raise ValueError("it is multi-frame DICOM. Convert it to NIfTI")
    values = file.pixel_array
    if file.PhotometricInterpretation == "PALETTE COLOR":
        values = apply_color_lut(values, file)[..., :3]
        return Scan((values >> 8 * (values.itemsize - 1)).astype(np.uint8), 255)
    if values.ndim == 3:
        return Scan((values >> max(file.BitsStored - 8, 0)).astype(np.uint8), 255)
    white = 1 if values.dtype.kind == "f" else 2**file.BitsStored - 1
    is_inverted = file.PhotometricInterpretation == "MONOCHROME1"
    return Scan(apply_modality_lut(values, file).astype(np.float32), white, is_inverted=is_inverted)


def _series(folder: Path) -> Scan:
    """Its slices are put in order by where they lie, since neither names nor numbers must follow that."""
    paths = (folder / name for name in files_in(folder) if "/" not in name and name.upper() != "DICOMDIR")
    of_slices = [*filter(_is_dicom, paths)]
    require_memory(folder, sum(path.stat().st_size for path in of_slices))
    files = [*map(_dicom, of_slices)]
    require_memory(folder, 9 * sum(map(_pixels, files)))  # as stored, and twice as float32
    if len(files) < 2 or len({file.get("SeriesInstanceUID") for file in files}) > 1:
        raise ValueError("a folder must hold the slices of one DICOM series. Give each series its own")
    across, down = np.array(files[0].ImageOrientationPatient, float).reshape(2, 3)
    files.sort(key=lambda file: np.cross(across, down) @ np.array(file.ImagePositionPatient, float))
    places = np.array([file.ImagePositionPatient for file in files], float)
    step = (places[-1] - places[0]) / (len(files) - 1)
    if np.linalg.norm(np.diff(places, axis=0) - step, axis=1).max() >= _UNEVEN * np.linalg.norm(step):
        raise ValueError("its slices are not evenly spaced. Add any that is missing, and remove any copy")
    slices = [*map(_slice, files)]
    if slices[0].values.ndim > 2:
        raise ValueError("its slices are in colour. Name each slice instead")
    height, width = map(float, files[0].PixelSpacing)
    affine = np.vstack([np.c_[across * width, down * height, step, places[0]], [0, 0, 0, 1]])
    affine[:2] *= -1  # DICOM counts towards the left and the back, and NIfTI the other way
    volume = _upright(np.stack([each.values for each in slices]).T, affine, slices[0].white)
    return volume._replace(is_inverted=slices[0].is_inverted)
