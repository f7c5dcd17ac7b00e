"""What the start learns of each image, and from that, which ones a model will not see as a person does."""

import math
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from secagg_fl.data.images.decoding import FORMATS, Range, decode, to_tensor
from secagg_fl.data.images.scans import is_scan, read_scan
from secagg_fl.data.tables.columns import Array, Rows
from secagg_fl.limits import TooLarge, require_memory
from secagg_fl.text import printable

MAX_MEGAPIXELS = 128
_SET_RANGE = (
    "Save all sites' images on one scale, if they are not yet. Then set the job's `picture_range` to the "
    "stored values for black and white"
)
FAULTS = {  # what the images do, and what mends it
    "cut_off": ("have values outside the range, which become flat black or white", _SET_RANGE),
    "faint": ("fill only a small part of the range, and lose their contrast", _SET_RANGE),
    "not_finite": ("hold NaN or infinity, which becomes black or white", "Fill those values"),
    "stack": ("have several pages or frames, and only the first is read", "Save each as a file of its own"),
    "invisible": ("show nothing once they are laid on white", "Save them without transparency"),
    "misplaced": ("have names that suggest another class, another split or a mask", "Move or rename them"),
}
_MEASURED = [
    *((name, "f8") for name in ("white", "low", "median", "high")),
    *((name, "?") for name in ("not_finite", "stack", "invisible", "is_volume")),
    ("digest", "u4"),  # of the pixels, to notice that they have changed
]
_FACTS = [*_MEASURED, ("misplaced", "?"), ("folder_low", "f8"), ("folder_high", "f8")]
_CUT = 1 / 20  # of an image's span; less is the ringing that resampling leaves
_SAMPLE = 10_000  # values, for a median
_UNSEEN = 4  # grey levels of 255


def require_usable_size(file: Path, max_megapixels: int | None) -> None:
    """By its header alone. A scan is held against memory as it is read."""
    from PIL import Image

    if is_scan(file):
        return
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # of 90 megapixels already
    with Image.open(file, formats=FORMATS) as image:
        (width, height), bands = image.size, len(image.getbands())
    if width * height > (limit := max_megapixels or MAX_MEGAPIXELS) * 10**6:
        raise TooLarge(
            printable(
                f"{file} is {width:,} by {height:,} pixels, and the limit is {limit} megapixels. Shrink or "
                f"remove it, or set `max_megapixels` to {math.ceil(width * height / 10**6)}."
            )
        )
    require_memory(file, width * height * bands)


def measure(file: Path) -> tuple[Any, ...]:
    """The facts of one image. It raises whatever reading it for a batch would."""
    from PIL import Image

    if scan := read_scan(file):
        spread, digest = _spread(scan.values), zlib.crc32(np.ascontiguousarray(scan.values).data)
        return scan.white, *spread, scan.is_stack, False, scan.is_volume, digest
    with Image.open(file, formats=FORMATS) as image:
        is_stack = getattr(image, "is_animated", False) and _is_stack(file)
        image.verify()  # a PNG's checksums, which decoding passes over
    decoded = decode(file, draft=True)
    to_tensor(decoded._replace(image=decoded.image.crop((0, 0, 1, 1))), (1, 1, 1))  # `values` tries colour
    values, is_invisible = decoded.values(), False
    digest = zlib.crc32(np.ascontiguousarray(values).data)
    if decoded.image.mode == "RGBA" and (pixels := np.asarray(decoded.image))[..., 3].min() < 255:
        ink = (255 - pixels[..., :3].min(-1)).astype(np.uint16) * pixels[..., 3] // 255
        digest = zlib.crc32(ink.data, digest)
        is_invisible = ink.max() <= _UNSEEN < np.ptp(pixels, axis=(0, 1)).max()
        values = np.append(values[pixels[..., 3] > 0], decoded.white)
    return decoded.white, *_spread(values), is_stack, is_invisible, False, digest


def _spread(values: Array) -> tuple[float, float, float, bool]:
    if has_nan := values.dtype.kind == "f" and not np.isfinite(values).all():
        values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    sample = values.ravel()[:: values.size // _SAMPLE | 1]
    median = np.median(sample[sample > low]) if (sample > low).any() else high  # `low` is often a background
    return low, median, high, has_nan


def _is_stack(file: Path) -> bool:
    """A camera's previews, a thumbnail and the levels of a pyramid only repeat the first page."""
    from PIL import Image, ImageSequence

    with suppress(Exception), Image.open(file, formats=FORMATS) as image:
        widths = (page.width for page in ImageSequence.Iterator(image))
        first = next(widths)
        return image.format != "MPO" and any(2 * width > first + 1 for width in widths)
    return True  # a further page that is damaged is a further page


def facts_of(measured: Sequence[tuple[Any, ...]], misplaced: Array | bool = False) -> Array:
    """Adds the range of the folder's images of each depth, so that no split is judged by a few."""
    facts = np.zeros(len(measured), _FACTS)
    facts[[name for name, _ in _MEASURED]], facts["misplaced"] = np.array(measured, _MEASURED), misplaced
    for alike in (facts["white"] == white for white in np.unique(facts["white"])):
        facts["folder_low"][alike] = facts["low"][alike].min()
        facts["folder_high"][alike] = facts["high"][alike].max()
    return facts


@dataclass(frozen=True, eq=False)
class ImageRows(Rows):
    """The images of a folder or a manifest, with their facts. With masks or `targets`, LABEL is empty."""

    facts: Array = field(kw_only=True)
    label_names: tuple[str, ...] = ()  # if it has several labels
    targets: Array | None = None  # a row of those for each image
    masks: Array | None = None  # each one's file within `path`
    mask_values: Array | None = None  # and the values in it

    def take(self, rows: Array) -> Self:
        by_image = {name: getattr(self, name) for name in ("facts", "targets", "masks", "mask_values")}
        return replace(super().take(rows), **{n: a[rows] for n, a in by_image.items() if a is not None})

    def faults(self, value_range: Range | None) -> dict[str, Array]:
        """Which images have each of FAULTS."""
        cut_off = _cut_off(self.facts, value_range)
        found = {"cut_off": cut_off, "faint": _faint(self.facts, value_range) & ~cut_off}
        return {name: found[name] if name in found else self.facts[name] for name in FAULTS}

    def warnings(self, value_range: Range | None, *, can_set_range: bool = True) -> Iterator[str]:
        """For the eyes of whoever has the files. The reader's notes name those that are misplaced."""
        for name, rows in self.faults(value_range).items():
            if name == "misplaced" or not rows.any():
                continue
            (what, fix), facts = FAULTS[name], self.facts[rows]
            if fix == _SET_RANGE:
                black, white = value_range or (0, facts["white"][0])
                what += f": they run from {facts['low'].min():g} to {facts['high'].max():g}, and "
                what += f"{'`picture_range`' if value_range else 'without `picture_range` the range'} is "
                what += f"{black:g} to {white:g}"
                low, high = _outwards(facts["folder_low"].min(), facts["folder_high"].max())
                fix += f", such as picture_range = [{low:.12g}, {high:.12g}]" if low < high else ""
                fix = fix if can_set_range else "Save them on the scale of the training images"
            yield f"{self.places(rows)}: these {what}. {fix}"

    def depths(self) -> Iterator[str]:
        """Such as "16-bit values from 0 to 4095"."""
        for white, low, high in np.unique(self.facts[["white", "folder_low", "folder_high"]]).tolist():
            depth = "float" if white == 1 else f"{int(white).bit_length()}-bit"
            yield f"{depth} values from {low:g} to {high:g}"


def _cut_off(facts: Array, value_range: Range | None) -> Array:
    low, median, high, white = facts["low"], facts["median"], facts["high"], facts["white"]
    if value_range is None:
        return np.asarray(np.maximum(-low, 0) + np.maximum(high - white, 0) > _CUT * (high - low))
    # A range is meant to cut some values off, and most of a scan may be the air below it.
    return np.asarray((median > value_range[1]) | (low < value_range[0]) & (high <= value_range[0]))


def _faint(facts: Array, value_range: Range | None) -> Array:
    is_8_bit = facts["white"] == 255
    black, white = value_range or (0, facts["white"])

    def fills_at_most(share: Array | float, low: Array, high: Array) -> Array:
        # A viewer shows 8 bits just as the model gets them, so only dark ones are suspect.
        span = np.where(is_8_bit & (white - black <= 255), high - black, high - low)
        return np.asarray((low < high) & (span <= share * (white - black)))

    # A quarter is 14 bits in 16. Where the job has set the range, some room is meant.
    share = 1 / 8 if value_range else np.where(is_8_bit, 1 / 8, 1 / 4)
    faint = fills_at_most(share, facts["folder_low"], facts["folder_high"])
    faint |= fills_at_most(1 / 64, facts["low"], facts["high"])
    if value_range:  # meant for other images than those of 8 bits
        return np.asarray(faint | is_8_bit & (white - black > 1.25 * 255))
    is_12_bit = (facts["white"] == 65535) & (facts["low"] < facts["high"]) & (facts["high"] <= 4096)
    return np.asarray(faint | is_12_bit)  # even among others that fill the range


def _outwards(low: float, high: float) -> Range:
    """Rounded to a thousandth of their distance or less, so that both lie within."""
    unit = 10.0 ** math.floor(math.log10((high - low) or 1) - 3)
    return math.floor(round(low / unit, 2)) * unit, math.ceil(round(high / unit, 2)) * unit
