"""A table that lists images, with a label, several labels or a mask for each."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from secagg_fl.data.images.faults import ImageRows, facts_of, require_usable_size
from secagg_fl.data.images.masks import measure_mask
from secagg_fl.data.names import LABEL, quoted, ticked
from secagg_fl.data.options import TableKeys
from secagg_fl.data.readers.base import Reader, TableReader
from secagg_fl.data.readers.images import facts_or_fault, fewer, in_threads
from secagg_fl.data.tables.columns import Array, Column, Rows
from secagg_fl.errors import SetupError
from secagg_fl.limits import TooLarge, within_memory
from secagg_fl.text import printable

_ANSWERS = {"false": 0, "no": 0, "true": 1, "yes": 1}


class ManifestReader(Reader[Rows]):
    """The table is of any format, and passes the rules of all tables."""

    kind, suffixes, keys = "pictures", (), TableReader.keys

    def __init__(self, tables: TableReader, folder: Path) -> None:
        self._tables, self._folder = tables, folder  # paths begin there, except in a stack's other files

    def files(self, path: Path) -> Mapping[Path, Reader[Any]]:
        return self._tables.files(path)

    def read(self, path: Path, keys: TableKeys, features: object, labelled: bool) -> Rows:
        return self._images(path, keys, "")

    def read_test(self, path: Path, keys: TableKeys, train: Rows) -> Rows:
        text = (keys.label,) if train.columns[LABEL].is_text else ()
        return self._images(path, keys.model_copy(update={"categorical": text}), "test:")

    def _images(self, path: Path, keys: TableKeys, split: str) -> ImageRows:
        of_paths, labels = [name for name in (keys.image, keys.mask) if name], sorted(keys.labels)
        keys = keys.model_copy(update={"categorical": (*keys.categorical, *of_paths)})
        table = self._tables.table(path, keys, [*of_paths, *labels], split)
        targets = np.array([_numbers(table, name) for name in labels]).reshape(len(labels), len(table)).T
        has_labels = ~np.isnan(targets).any(1)
        if keys.mask:
            has_labels &= table.columns[keys.mask].present
        notes, left_out = [*table.notes], {why: [*those] for why, those in table.left_out.items()}
        if not has_labels.all():
            notes.append(f"{table.places(~has_labels)}: left out, as a label or the mask is empty there")
            left_out.setdefault("no_label", []).extend(table.origins[~has_labels].tolist())
            table, targets = table.take(has_labels), targets[has_labels]
        names, *masks = (self._paths(table, name) for name in of_paths)
        _refuse_repeats(table, names)
        found = list(in_threads(partial(self._measured, keys), list(zip(names, *masks, strict=True))))
        faults = [
            printable(f"skipped {table.place(r)}: {f}") for r, f in enumerate(found) if isinstance(f, str)
        ]
        if not (measured := [each for each in found if not isinstance(each, str)]):
            raise SetupError(f"{path} lists no image to use{f' ({faults[0]})' if faults else ''}.")
        is_used = np.array([not isinstance(each, str) for each in found])
        left_out |= {"unreadable": table.origins[~is_used].tolist()} if faults else {}
        table = table.take(is_used)
        return ImageRows(
            self._folder,
            {LABEL: table.columns.get(LABEL) or Column.of_numbers(np.full(len(table), np.nan))},
            names[is_used],
            "image",
            keys.label,
            table.people,
            notes=(*notes, *fewer(faults, path)),
            unused={name: cells for name, cells in table.unused.items() if name not in of_paths},
            left_out=left_out,
            facts=facts_of([facts for facts, _ in measured]),
            label_names=tuple(labels),
            targets=targets[is_used].astype(np.float32),
            masks=masks[0][is_used] if masks else None,
            mask_values=np.fromiter((values for _, values in measured), object),
        )

    def _paths(self, table: Rows, name: str) -> Array:
        """In one spelling, which is that of a folder's images, since the test split follows from it."""
        paths = []
        for row, cell in enumerate(table.unused[name]):
            if not (cell := cell.strip().replace("\\", "/")):
                raise SetupError(f"{table.place(row)} has no {ticked(name)}. Fill it in, or remove the row.")
            folder = self._folder if table.part_of is None else table.parts[table.part_of[row]][0].parent
            start = "" if folder == self._folder else os.path.relpath(folder, self._folder)
            paths.append(Path(start, cell).as_posix())
        return np.array(paths, object)

    def _measured(
        self, keys: TableKeys, names: tuple[str, ...]
    ) -> tuple[tuple[Any, ...], tuple[int, ...]] | str:
        """An image's facts and its mask's values, or why they cannot be used."""
        image, *masks = (self._folder / name for name in names)
        if isinstance(facts := facts_or_fault(image, keys.max_megapixels), str):
            return f"{image}: {facts}"
        if not masks:
            return facts, ()
        try:
            with within_memory(masks[0]):
                require_usable_size(masks[0], keys.max_megapixels)
                values, digest = measure_mask(masks[0], image)
        except TooLarge:
            raise
        except Exception as error:  # a damaged file fails anywhere in a decoder, in any way
            return f"the mask {masks[0]}: {error}"
        return (*facts[:-1], facts[-1] ^ digest), values


def _numbers(table: Rows, name: str) -> Array:
    column = table.columns[name]
    answers = column.looked_up(_ANSWERS)
    if (is_word := (column.codes >= 0) & (answers < 0)).any():
        row = int(is_word.argmax())
        raise SetupError(
            f"{table.place(row)}: {ticked(name)} is one of several `labels`, but holds "
            f"{quoted(column.cell(row))}. Write numbers, such as 0 and 1."
        )
    return np.where(answers < 0, column.numbers, answers)


def _refuse_repeats(table: Rows, names: Array) -> None:
    first: dict[str, int] = {}
    for row, name in enumerate(names):
        if first.setdefault(name, row) != row:
            raise SetupError(
                f"{table.place(row)} lists {quoted(name)} again, after {table.place(first[name])}. Give each "
                "image one row; for several findings, give each a column and list those in `labels`."
            )
