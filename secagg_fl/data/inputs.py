"""New rows or images under a saved model's preprocessing: for predictions, or as a held-out test set."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from secagg_fl.data import array_faults
from secagg_fl.data.datasets import Dataset, Splits, left_out_of, load
from secagg_fl.data.expression_values import evaluate, of_another_type
from secagg_fl.data.expressions import columns_in, in_words
from secagg_fl.data.flow import Flow, flow_of
from secagg_fl.data.images.faults import ImageRows
from secagg_fl.data.names import ticked
from secagg_fl.data.options import TableKeys
from secagg_fl.data.preprocessing import (
    FAR,
    Note,
    Preprocessing,
    SchemaMismatch,
    check_dimensions,
    check_kind,
    is_far,
    is_missing,
    table_inputs,
)
from secagg_fl.data.readers.base import unused_keys
from secagg_fl.data.readers.choice import Paths, choose
from secagg_fl.data.readers.images import Images
from secagg_fl.data.selection import Selection
from secagg_fl.data.tables.columns import Rows
from secagg_fl.errors import SetupError
from secagg_fl.files import read_text
from secagg_fl.limits import TooLarge, within_memory
from secagg_fl.text import listed


@dataclass(frozen=True)
class Inputs:
    """A model's inputs for new examples."""

    labels_of_rows: Mapping[str, Sequence[str | int]]  # by line, row or file, then by the columns not used
    notes: tuple[str, ...]  # skipped images, unknown categories
    _fetch: Callable[[slice], torch.Tensor]
    doubts: Mapping[str, Sequence[int]] = field(
        default_factory=dict
    )  # counts of each row's inputs, in a table

    def __len__(self) -> int:
        return len(next(iter(self.labels_of_rows.values())))

    def batches(self, size: int) -> Iterator[torch.Tensor]:
        return (self._fetch(slice(start, start + size)) for start in range(0, len(self), size))


def read_inputs(preprocessing: Preprocessing | None, path: str | os.PathLike[str], **keys: Any) -> Inputs:
    """`keys` are those of a site's table. With a `url`, the file at `path` holds the query."""
    keys |= {"label": None} | ({"query": read_text(Path(path))} if keys.get("url") else {})
    with as_mistake():
        notes: list[str] = []
        rows = read_new_rows(
            preprocessing, None if keys.get("url") else path, keys, notes.append, labelled=False
        )
        if isinstance(rows, TensorDataset):
            return Inputs({"row": range(len(rows))}, tuple(notes), rows.tensors[0].__getitem__)
        assert preprocessing is not None  # or `read_new_rows` had refused rows
        notes += rows.notes
        if isinstance(rows, ImageRows):
            check_dimensions(rows, preprocessing.model_copy(update={"private": False}), notes.append)
            notes += rows.warnings(preprocessing.picture_range, can_set_range=False)
            batches = _image_batches(rows, preprocessing)
            return Inputs(labels_of_rows(rows, "file"), tuple(notes), batches)
        x = table_inputs(rows, preprocessing, notes.append)
    doubts = _doubts(rows, preprocessing, notes.append)
    return Inputs(labels_of_rows(rows, rows.unit), tuple(notes), x.__getitem__, doubts)


def labels_of_rows(rows: Rows, first: str) -> dict[str, Sequence[str | int]]:
    while first in rows.unused:
        first = f"_{first}"
    return {
        first: rows.origins.tolist(),
        **{name: cells for name, cells in rows.unused.items() if any(cells)},
    }


def _doubts(rows: Rows, preprocessing: Preprocessing, note: Note) -> dict[str, list[int]]:
    filled, far = np.zeros((2, len(rows)), int)
    for feature in preprocessing.features:
        column = rows.columns[feature.name]
        if feature.categories is not None:
            filled += column.looked_up(dict.fromkeys(feature.categories, 0)) < 0
            continue
        filled += is_missing(column, feature)
        far += (outside := is_far(column.numbers, feature))
        if outside.any():
            note(
                f"{rows.places(outside)}: {ticked(feature.name)} is over {FAR} standard deviations from the "
                f"training data's mean (first: {column.cell(int(outside.argmax()))}). Check its unit. If it "
                "stands for a missing value, name it in --missing"
            )
    if (has_none := filled == len(preprocessing.features)).any():
        note(f"{rows.places(has_none)}: every input is filled in, so the prediction says nothing of that row")
    if empty := rows.left_out.get("empty"):
        note(f"{rows.path}, {rows.unit} {listed(map(str, empty), 5)}: empty, so there is no prediction")
    return {"inputs_filled_in": filled.tolist(), "inputs_far_outside": far.tolist()}


def read_labelled(
    preprocessing: Preprocessing | None,
    source: object,
    note: Note = print,
    flow: Flow | None = None,
    warn: Note = print,
) -> Dataset:
    """`source` is a path, a dataset, or a table's keys with its `url`, or its paths under `test`.

    It fills in `flow`, and `note` names the rows behind it. `warn` gets what is in no count.
    """
    keys = dict(source) if isinstance(source, Mapping) else {"test": source}
    path: Any = keys.pop("test", None)
    paths = path if isinstance(path, list | tuple) and path else [path]
    if not (all(isinstance(each, str | os.PathLike) for each in paths) or (path is None and "url" in keys)):
        return load(path, Path(), "test").train
    preprocessing = preprocessing and preprocessing.model_copy(update={"private": False})
    with as_mistake():
        rows = read_new_rows(preprocessing, path, keys, warn, labelled=True)
        if isinstance(rows, TensorDataset):
            return rows
        prepared = Splits(rows, None, left_out={"train": left_out_of(rows)}).prepared(preprocessing)
    if not len(prepared.train):
        raise SetupError(f"{rows.path} has no example of the model's classes. Check its labels.")
    for line in (*rows.notes, *prepared.notes):
        note(line)
    if flow is not None:
        flow |= flow_of(prepared.counts["train"])
    return prepared.train


@contextmanager
def as_mistake() -> Iterator[None]:
    try:
        yield
    except SchemaMismatch as mismatch:
        raise SetupError(mismatch.detail) from None


def read_new_rows(
    preprocessing: Preprocessing | None,
    given: Paths | None,
    keys: Mapping[str, Any],
    warn: Note,
    *,
    labelled: bool,
) -> Rows | TensorDataset:
    kind = preprocessing.kind if preprocessing and preprocessing.kind != "other" else "arrays"
    features = preprocessing.features if preprocessing else ()
    table_keys = TableKeys.checked({"max_megapixels": keys.get("max_megapixels")})
    selection = Selection.from_plain(preprocessing.selection or {} if preprocessing else {})
    names = inputs = [feature.name for feature in features]
    reader, path = choose(given, Path(), kind, lists_images=bool(keys.get("image")))
    if given is not None and not path.exists():
        raise SetupError(f"{path} does not exist. Check the path.")
    if (kind, reader.kind) == ("pictures", "table"):
        raise SetupError(
            f"{path} is read as a table, but the model takes images. If it lists them, set `image`."
        )
    check_kind(path, reader.kind, preprocessing)
    if preprocessing and "label" in reader.keys:
        text = [f.name for f in features if f.categories is not None and f.name not in dict(selection.derive)]
        kinds = {"categorical": text, "dates": preprocessing.dates}
        target = {"label": preprocessing.label, "labels": preprocessing.label_names} if labelled else {}
        if labelled and preprocessing.label in dict(selection.derive):
            target, names = {}, [*names, preprocessing.label or ""]
        table_keys = TableKeys.checked({**target, **keys, **kinds})
        if labelled and target and not (table_keys.label or table_keys.labels or table_keys.mask):
            key = "mask" if preprocessing.has_masks else "label"
            raise SetupError(f"`{key}` is missing: name that column of {path}.")
    needed = sorted(selection.sources(names))
    wanted = sorted(selection.sources([*names, *(columns_in(selection.where) if selection.where else ())]))
    try:
        with within_memory(path):
            data: Rows | TensorDataset = reader.read(path, table_keys, wanted, labelled)
    except (SetupError, SchemaMismatch) as error:
        if labelled or wanted == needed or isinstance(error, TooLarge):
            raise
        data = reader.read(path, table_keys, needed, labelled)  # new rows may lack what only `where` takes
    if isinstance(data, Rows) and preprocessing and preprocessing.selection:
        data = _chosen(data, selection, inputs) if labelled else _with_derived(data, selection, inputs, warn)
    warnings = list(unused_keys((key for key, value in keys.items() if value), reader.files(path)))
    if isinstance(data, TensorDataset):
        warnings += [line for _, line in array_faults.in_files({path: data})]
        warnings += array_faults.not_finite(data, "its")
    for warning in dict.fromkeys(warnings):
        warn(warning)
    if isinstance(data, Rows):
        if not len(data):
            raise SetupError(f"{path} has no rows to use below its header. Check the file.")
    elif preprocessing and (shape := data.tensors[0].shape[1:]) != preprocessing.input_shape:
        takes = list(preprocessing.input_shape)
        raise SetupError(f"the examples in {path} are {list(shape)}, and the model takes {takes}.")
    return data


def _with_derived(rows: Rows, selection: Selection, inputs: list[str], warn: Note) -> Rows:
    """Every new row gets a prediction, so none is left out."""
    columns = selection.with_derived(_of_right_types(rows, selection))
    if selection.where and not columns.keys() >= set(columns_in(selection.where)):
        warn(f"the model was trained only on rows where {in_words(selection.where)}")
    elif selection.where and (outside := evaluate(selection.where, columns, len(rows)).numbers != 1).any():
        warn(f"{rows.places(outside)}: the model was trained only on rows where {in_words(selection.where)}")
    return replace(rows, columns={name: columns[name] for name in inputs})


def _chosen(rows: Rows, selection: Selection, inputs: list[str]) -> Rows:
    """A holdout gets the selection that the sites' rows do."""
    label = selection.label if selection.label in dict(selection.derive) else None
    chosen = selection.model_copy(update={"label": label}).apply(_of_right_types(rows, selection), inputs)
    more = {why: [*rows.left_out.get(why, ()), *those] for why, those in chosen.left_out.items() if those}
    return replace(chosen, left_out={**rows.left_out, **more})


def _of_right_types(rows: Rows, selection: Selection) -> Rows:
    columns = rows.by_name
    needed = {name: kind for name, kind in selection.needed_types(rows.dates).items() if name in columns}
    if odd := of_another_type(needed, columns):
        raise SetupError(
            f"{rows.path}: the job takes {ticked(odd)} as {needed[odd]}. Write it as the sites do."
        )
    return rows


def _image_batches(rows: ImageRows, preprocessing: Preprocessing) -> Callable[[slice], torch.Tensor]:
    dataset = Images(rows, torch.zeros(len(rows)), preprocessing.shape, preprocessing.picture_range)
    return lambda span: torch.stack([dataset[row][0] for row in range(len(rows))[span]])
