"""Folders of images. Only their names, and a few facts about each, are held in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from secagg_fl.data.images.decoding import Range, read_image
from secagg_fl.data.images.faults import ImageRows, facts_of, measure, require_usable_size
from secagg_fl.data.images.layout import files_in, misplaced, refuse_other_layouts
from secagg_fl.data.images.masks import read_mask
from secagg_fl.data.images.scans import NIFTI, is_scan
from secagg_fl.data.names import CODE, LABEL, PLAIN_NUMBER, are_codes, keys_of, ticked, tidy
from secagg_fl.data.options import TableKeys
from secagg_fl.data.readers.base import SPLIT_KEYS, Reader, register
from secagg_fl.data.tables.columns import Column, LeftOut, Rows
from secagg_fl.errors import SetupError
from secagg_fl.limits import TooLarge, within_memory
from secagg_fl.text import listed, printable

_MAX_NOTES = 100
_THREADS, _AT_ONCE = 4, 1000
# Any other file that cannot be read may be an image, since DICOM often has no suffix.
_PAPERS = (".txt", ".md", ".csv", ".tsv", ".xlsx", ".json", ".xml", ".yaml", ".toml", ".html", ".log", ".py")
_PAPER_NAMES = ("readme", "license", "licence")
_T = TypeVar("_T")
_Found = TypeVar("_Found")


@register
class ImageReader(Reader[Rows]):
    """Reads a folder of images; for a prediction, also a single image."""

    kind, keys, is_default = "pictures", (*SPLIT_KEYS, "max_megapixels"), True
    suffixes = (
        ".png",
        ".jpg",
        ".jpeg",
        ".bmp",
        ".gif",
        ".tif",
        ".tiff",
        ".webp",
        ".pgm",
        ".ppm",
        ".dcm",
        *NIFTI,
    )

    def claims(self, path: Path) -> bool:
        return path.is_dir() or super().claims(path)

    def read(self, path: Path, keys: TableKeys, features: object, labelled: bool) -> Rows:
        if not path.is_file():
            return read_folder(path, labelled=labelled, max_megapixels=keys.max_megapixels)
        facts = "it is not a folder" if labelled else facts_or_fault(path, keys.max_megapixels)
        if isinstance(facts, str):
            raise SetupError(printable(f"cannot use {path}: {facts}. Name a folder of images."))
        return ImageRows(path.parent, {}, np.array([path.name], object), "image", facts=facts_of([facts]))


def read_folder(folder: Path, *, labelled: bool = True, max_megapixels: int | None = None) -> ImageRows:
    """With `labelled`, an image's class is the subfolder of `folder` that it lies in."""
    entries = sorted(files_in(folder))
    files = [name for name in entries if not name.endswith("/")]
    if labelled:
        refuse_other_layouts(folder, (name for name in files if not _is_paper(name)))
    images, notes = {}, []
    left_out: defaultdict[LeftOut, list[str]] = defaultdict(list)
    each = in_threads(lambda name: facts_or_fault(folder / name, max_megapixels), files)
    found = dict(zip(files, each, strict=True))
    usable = [name for name, facts in found.items() if not isinstance(facts, str)]
    scans = {name for name in usable if is_scan(folder / name)}
    if any("/" in name or not labelled for name in usable if name not in scans):  # they may be copies
        found |= dict.fromkeys(
            scans, "it is DICOM or NIfTI among other images. To use both, list them in a table"
        )
    for name, facts in found.items():
        if isinstance(facts, str):
            left_out["skipped" if _is_paper(name) else "unreadable"].append(name)
            notes.append(printable(f"skipped {folder / name}: {facts}"))
        elif labelled and "/" not in name:
            left_out["no_label"].append(name)
            notes.append(printable(f"skipped {folder / name}: it is in no class's subfolder"))
        else:
            images[name] = facts
    if not (names := list(images)):
        layout = " Give it one subfolder for each class, with the images in it." if labelled else ""
        raise SetupError(f"{folder} has no images to use{f' ({notes[0]})' if notes else ''}.{layout}")
    notes = fewer(notes, folder)
    doubts = list(misplaced(names)) if labelled else []
    notes += [printable(f"in {folder}, {doubt}", 2000) for doubt, _ in doubts]
    if labelled and (empty := sorted(_top_folders(entries) - _top_folders(names))):
        notes.append(printable(f"in {folder}, {listed(map(ticked, empty))} hold no image, and are no class"))
    doubted = {name for _, those in doubts for name in those}
    return ImageRows(
        folder,
        {LABEL: _classes(names)} if labelled else {},
        np.array(names, object),
        "image",
        notes=tuple(notes),
        left_out=dict(left_out),
        facts=facts_of(list(images.values()), np.array([name in doubted for name in names])),
    )


def _top_folders(names: Sequence[str]) -> set[str]:
    return {name.partition("/")[0] for name in names if "/" in name}


def _is_paper(name: str) -> bool:
    return name.lower().endswith(_PAPERS) or Path(name).stem.lower() in _PAPER_NAMES


def _classes(names: Sequence[str]) -> Column:
    folders, codes = np.unique(
        np.array([name.partition("/")[0] for name in names], object), return_inverse=True
    )
    words = [tidy(folder) for folder in folders]
    # 01 is the class 1, unless there is a 1 too. 250.10 may be another code than some site's 250.1.
    has_codes = are_codes(keys_of(words)) or any("." in word and CODE.fullmatch(word) for word in words)
    if all(map(PLAIN_NUMBER.fullmatch, words)) and not has_codes:
        numbers = Column.of_numbers(np.array([float(word) for word in words])[codes])
        return replace(numbers, spelled=codes, spellings=words)
    return Column(np.full(len(names), np.nan), codes.astype(np.int32), words, is_text=True)


def fewer(skipped: list[str], where: Path) -> list[str]:
    more = len(skipped) - _MAX_NOTES
    return skipped[:_MAX_NOTES] + [f"skipped {more} more files in {where}"] * (more > 0)


def in_threads(function: Callable[[_T], _Found], files: Sequence[_T]) -> Iterator[_Found]:
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(files), _AT_ONCE):
            yield from pool.map(function, files[start : start + _AT_ONCE])


def facts_or_fault(file: Path, max_megapixels: int | None) -> tuple[Any, ...] | str:
    from PIL import Image, UnidentifiedImageError

    try:
        if not file.exists():
            return "it does not exist"
        if not (file.is_dir() or (file.is_file() and file.stat().st_size)):
            return "it is empty"
        with within_memory(file):
            require_usable_size(file, max_megapixels)
            return measure(file)
    except TooLarge:
        raise
    except Image.DecompressionBombError:
        return "it has more pixels than Pillow reads, which is 178 million. Shrink it"
    except UnidentifiedImageError:
        return (
            "it is not an image of a known kind. Save it as PNG, or as a TIFF of 16 bits or of float32 grey"
        )
    except Exception as error:  # a damaged file fails anywhere in a decoder, in any way
        return f"it cannot be read ({error})"


class Images(torch.utils.data.Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """A dataset that decodes each image when it is used. With masks, `labels` has the class of each value."""

    def __init__(
        self,
        rows: ImageRows,
        labels: torch.Tensor | Mapping[str, int],
        shape: Sequence[int],
        value_range: Range | None,
        *,
        never_fail: bool = False,
    ) -> None:
        self.labels = labels if isinstance(labels, torch.Tensor) else None
        self._classes = {} if isinstance(labels, torch.Tensor) else labels
        self._rows, self._never_fail = rows, never_fail
        self._shape, self._range = shape, value_range

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        rows, sides = self._rows, self._shape[1:]
        label = torch.zeros(*sides, dtype=torch.int64) if self.labels is None else self.labels[row]
        try:
            if rows.masks is not None:
                label = read_mask(file := rows.path / rows.masks[row], sides, self._classes)
            return read_image(file := rows.path / rows.origins[row], self._shape, self._range), label
        except Exception as error:
            if self._never_fail:
                return torch.zeros(*self._shape), label
            raise SetupError(
                printable(f"cannot read {file}: {error}. Mend or remove it, and start again.")
            ) from None
