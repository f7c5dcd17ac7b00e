"""One file as a model takes it: its first page, upright, resized, and scaled from 0 to 1."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from secagg_fl.data.images.scans import Scan, read_scan
from secagg_fl.data.tables.columns import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Range = tuple[float, float]  # the stored values that become 0 and 1
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # not EPS, for which Pillow runs a program
_TIFF_TAGS = _BITS, _PHOTOMETRIC, _PLANAR, _SAMPLE_FORMAT = 258, 262, 284, 339
_ORIENTATION = 274
_WHITE_IS_ZERO, _SIGNED = 0, 2
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # as Pillow turns colour into grey
_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
_DEEP_COLOUR = re.compile("[RGBAX]+;16[BLN]")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Decoded(NamedTuple):
    """An image, with what its file says about the values that Pillow gives."""

    file: Path
    image: "Image"  # in the mode F for grey of more than 8 bits, and in RGBA if it has transparency
    white: int  # the stored value that is white, unless the job sets a range
    decoded_white: int  # the same in `image`
    is_inverted: bool  # a larger stored value is darker
    has_low_bytes: bool  # of 16-bit colour, which `image` lacks
    grey: Array | None  # the values behind the mode F, whose 24 bits cannot hold all of 32

    def values(self) -> Array:
        """As stored, in the shape (height, width, 1 or 3)."""
        image = self.image if self.image.mode in ("L", "F", "RGB") else self.image.convert("RGB")
        values = np.atleast_3d(np.asarray(image) if self.grey is None else self.grey)
        if self.has_low_bytes:
            low_bytes = np.asarray(decode(self.file, low_bytes=True).image)[..., :3]
            return np.asarray(values.astype(np.uint16) << 8 | low_bytes)
        if self.white != self.decoded_white:
            return np.asarray(np.rint(values * np.float32(self.white / self.decoded_white)))
        return 255 - values if self.is_inverted and image.mode != "F" else values  # Pillow has inverted these


def read_image(file: Path, shape: Sequence[int], value_range: Range | None = None) -> torch.Tensor:
    """Stretched to `shape`, with the channels first. Training, scoring and prediction all come this way."""
    if (scan := read_scan(file)) is None:
        return to_tensor(decode(file), shape, value_range)
    if scan.is_volume:
        return _of_volume(scan, shape, value_range or (0, scan.white))
    return to_tensor(as_decoded(file, scan), shape, value_range)


def as_decoded(file: Path, scan: Scan) -> Decoded:
    """Of a scan that is no volume."""
    from PIL import Image

    grey = scan.values if scan.values.ndim == 2 else None
    image = Image.fromarray(scan.values if grey is None else grey.astype(np.float32))
    return Decoded(file, image, scan.white, scan.white, scan.is_inverted, False, grey)


def _of_volume(scan: Scan, shape: Sequence[int], value_range: Range) -> torch.Tensor:
    (low, high), (_, depth, height, width) = value_range, shape
    values = torch.from_numpy(
        np.nan_to_num((scan.values.astype(np.float32).clip(low, high) - low) / (high - low))
    )
    # Torch smooths only in two dimensions, so the slices come first, and then the depth.
    resized = partial(torch.nn.functional.interpolate, mode="bilinear", antialias=True)
    values = resized(values[None], (height, width))[0].flatten(1)
    values = resized(values[None, None], (depth, height * width)).view(depth, height, width).clip(0, 1)
    return (1 - values if scan.is_inverted else values).expand(*shape).contiguous()


def decode(file: Path, *, draft: bool = False, low_bytes: bool = False) -> Decoded:
    """With `draft`, a large JPEG comes smaller, and much sooner."""
    from PIL import Image

    with file.open("rb") as stream:  # given a path, Pillow scrambles an uncompressed TIFF that is turned
        image: Any = Image.open(stream, formats=FORMATS)
        tags = {tag: image.tag_v2[tag] for tag in _TIFF_TAGS if tag in getattr(image, "tag_v2", ())}
        if draft:
            image.draft(None, (128, 128))
        _mend_raw_modes(image, tags)
        has_low_bytes = _has_low_bytes(image, tags)
        white = decoded_white = _white(image, tags)
        if has_low_bytes:
            white = 65535
        elif image.format == "PPM" and image.mode != "1" and image.tile[0].codec_name != "raw":
            white = image.tile[0].args[-1]
        if low_bytes:
            _set_raw_modes(image, [_of_low_bytes(mode) for mode in _raw_modes(image)])
        image.load()
        image = _upright(image)
        grey = _deep_grey(image, tags)
        image = _in_plain_mode(image) if grey is None else Image.fromarray(grey.astype(np.float32))
    is_inverted = tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO
    return Decoded(file, image, white, decoded_white, is_inverted, has_low_bytes, grey)


def _raw_modes(image: Any) -> list[str]:
    """Pillow's names for how the bytes of each tile are laid out."""
    return [str(args[0] if isinstance(args, tuple) else args) for *_, args in image.tile]


def _set_raw_modes(image: Any, modes: list[str]) -> None:
    image.tile = [
        tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
        for tile, mode in zip(image.tile, modes, strict=True)
    ]


def _mend_raw_modes(image: Any, tags: dict[int, Any]) -> None:
    """Pillow makes noise of two kinds of TIFF."""
    if getattr(image, "use_load_libtiff", False):  # which has put the bytes in this machine's order already
        _set_raw_modes(image, [_NATIVE_ORDER.get(mode, mode) for mode in _raw_modes(image)])
    elif tags.get(_PLANAR) == 2 and image.mode.startswith("RGB") and tags[_BITS][0] == 16:
        order = "L" if image.tag_v2.prefix == b"II" else "B"
        _set_raw_modes(image, [f"{mode[0]};16{order}" for mode in _raw_modes(image)])


def _has_low_bytes(image: Any, tags: dict[int, Any]) -> bool:
    if tags.get(_PLANAR) == 2 and image.use_load_libtiff:  # Pillow gives the high bytes, whatever it is asked
        return False
    return image.mode.startswith("RGB") and any(map(_DEEP_COLOUR.fullmatch, _raw_modes(image)))


def _of_low_bytes(mode: str) -> str:
    """Read in the other byte order, the byte that Pillow keeps is the low one."""
    return mode[:-1] + _OTHER_ORDER[mode[-1]]


def _white(image: "Image", tags: dict[int, Any]) -> int:
    if image.mode.startswith("I"):
        return 4095 if tags.get(_BITS) == (12,) else 65535
    return 1 if image.mode == "F" else 255


def _upright(image: "Image") -> "Image":
    """Pillow's exif_transpose also writes the tags anew, and fails on any that is mistyped."""
    from PIL.Image import Transpose

    turn = None
    with suppress(Exception):  # a viewer passes over tags that it cannot read
        turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    return image.transpose(Transpose[turn]) if turn else image


def _deep_grey(image: "Image", tags: dict[int, Any]) -> Array | None:
    """Pillow's own conversion would cut these values off at 0 and 255."""
    is_signed = tags.get(_SAMPLE_FORMAT, (1,))[0] == _SIGNED
    if tags and image.mode == ("L" if is_signed else "I"):  # Pillow has the sign of these wrong
        return np.asarray(image).view(np.int8 if is_signed else np.uint32)
    return np.asarray(image) if image.mode.startswith(("I", "F")) else None


def _in_plain_mode(image: "Image") -> "Image":
    if image.has_transparency_data:
        return (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    return image.convert("RGB") if image.mode == "LAB" else image  # which has no direct way to grey


def to_tensor(decoded: Decoded, shape: Sequence[int], value_range: Range | None = None) -> torch.Tensor:
    channels, height, width = shape
    if value_range is None or value_range == (0, decoded.white):
        values = _from_full_range(decoded, channels, (width, height))
    else:
        values = _from_range(decoded, channels, (width, height), value_range)
    return torch.from_numpy(np.atleast_3d(values.clip(0, 1))).permute(2, 0, 1).expand(*shape).contiguous()


def _from_full_range(decoded: Decoded, channels: int, size: tuple[int, int]) -> Array:
    from PIL import Image

    image = decoded.image
    if image.mode == "F":
        values = _resized(np.nan_to_num(np.asarray(image)), size) / decoded.decoded_white
        return 1 - values if decoded.is_inverted else values
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert("RGB" if channels == 3 else "L")
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR), np.float32) / 255


def _from_range(decoded: Decoded, channels: int, size: tuple[int, int], value_range: Range) -> Array:
    """Values are cut off before the image is resized, so that none from outside bleeds into the range."""
    low, high = value_range
    values = np.nan_to_num((decoded.values().astype(np.float64).clip(low, high) - low) / (high - low))
    if decoded.is_inverted:
        values = 1 - values
    if decoded.image.mode == "RGBA":
        values = 1 - (1 - values) * (np.asarray(decoded.image)[..., 3:] / 255)
    if values.shape[-1] > channels:
        values = values @ _LUMA
    return np.dstack([_resized(band, size) for band in np.moveaxis(values, -1, 0)])


def _resized(values: Array, size: tuple[int, int]) -> Array:
    from PIL import Image

    return np.asarray(Image.fromarray(values.astype(np.float32)).resize(size, Image.Resampling.BILINEAR))
