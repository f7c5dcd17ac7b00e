"""How rows and images become tensors. It is the same at all sites, and is saved with the model."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
import torch
from pydantic import Field, model_validator
from torch.utils.data import TensorDataset

from secagg_fl.data.differences import Moments, on_other_scales
from secagg_fl.data.images.faults import ImageRows
from secagg_fl.data.names import LABEL, keys_of, quoted, ticked
from secagg_fl.data.options import LONGEST_SIDE, MOST_VOXELS, DataOptions
from secagg_fl.data.readers.images import Images
from secagg_fl.data.schema import (
    MAX_COLUMNS,
    NEWER_KEYS,
    SPOKEN,
    Finite,
    Kind,
    Names,
    Shape,
    Text,
    spoken_target,
)
from secagg_fl.data.tables.columns import Array, Column, Rows
from secagg_fl.text import listed
from secagg_fl.transport.document import Document

MAX_INPUTS = 100_000  # of a table, with one for each category
MAX_CLASSES = 100_000
_MAX_VALUES = 2**31  # 8 GiB of inputs
FAR = 5  # standard deviations
_FARTHEST = 1e6  # standard deviations; keeps every input finite, whatever the preprocessing

Note = Callable[[str], object]
Reason = Literal["needs_recipe", "columns", "classes"]
Scale = tuple[Finite, Annotated[Finite, Field(gt=0)]]  # mean and standard deviation
_Rows = TypeVar("_Rows", bound=Rows)
_Keys = Annotated[tuple[Text, ...], Field(max_length=MAX_INPUTS)]


class SchemaMismatch(Exception):
    """A site's data does not fit the job. `reason` may go to the coordinator; `detail` never does."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return self.detail


class Feature(Document):
    """One input for each category; or else one number, standardised by `scale` or squashed by asinh."""

    name: Annotated[Text, Field(min_length=1)]
    scale: Scale | None = None
    categories: _Keys | None = None

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


class Class(Document):
    """One output of a classifier, and the labels that count as it."""

    name: Text
    labels: _Keys


def listed_classes(options: DataOptions) -> tuple[Class, ...] | None:
    if options.classes is None:
        return None
    merged = options.classes if isinstance(options.classes, dict) else {str(n): [n] for n in options.classes}
    keys = iter(keys_of(label for labels in merged.values() for label in labels))
    return tuple(
        Class(name=name, labels=tuple(next(keys) for _ in labels)) for name, labels in merged.items()
    )


class Preprocessing(Document):
    """A model's inputs and outputs, in terms of the sites' columns, images or tensors."""

    format: Literal[1] = 1
    kind: Kind
    features: Annotated[tuple[Feature, ...], Field(max_length=MAX_COLUMNS)] = ()
    dates: Names = ()  # the columns that are days since 1970
    indicators: Names = ()  # the features that have a further input, after all others: 1 if they are missing
    selection: dict[str, Any] | None = None  # the job's, for new rows and a holdout
    shape: Shape = ()  # of one input, except for a table
    picture_range: tuple[Finite, Finite] | None = None
    label: Text | None = None
    label_names: Names = ()  # of images that have several labels
    has_masks: bool = False  # the labels of `classes` are then the values in a mask
    classes: Annotated[tuple[Class, ...], Field(min_length=2, max_length=MAX_CLASSES)] | None = None
    classes_are_listed: bool = False  # by the job: any other label is then a mistake, not a rarity
    targets: Annotated[int, Field(ge=1, le=MAX_CLASSES)] = 1  # values to predict, without classes
    target_scale: Scale | None = None
    private: bool = False  # each prepared row depends on that row alone, and none is refused or left out

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if self.kind == "table" and not 0 < self.input_shape[0] <= MAX_INPUTS:
            raise ValueError(f"a table must give from 1 to {MAX_INPUTS} inputs, not {self.input_shape[0]}")
        if len({feature.name for feature in self.features}) < len(self.features):
            raise ValueError("a column appears twice")
        if not {feature.name for feature in self.features}.issuperset(self.indicators):
            raise ValueError("an indicator has no column")
        if self.kind == "pictures":
            sides = [side for side in self.shape[1:] if 0 < side <= LONGEST_SIDE]
            if len(self.shape) != len(sides) + 1 or len(sides) not in (2, 3) or self.shape[0] not in (1, 3):
                raise ValueError(f"images have 1 or 3 channels, and sides from 1 to {LONGEST_SIDE}")
            if math.prod(sides) > MOST_VOXELS:
                raise ValueError(f"a volume may have {MOST_VOXELS} voxels: lower `picture_size`")
        elif self.has_masks or self.label_names:
            raise ValueError("only images have masks or several labels")
        if self.picture_range and not 0 < self.picture_range[1] - self.picture_range[0] < math.inf:
            raise ValueError("the range of an image's values must rise")
        if math.prod(self.shape) >= 2**31:
            raise ValueError("one example is too large")
        return self

    def to_plain(self) -> dict[str, Any]:
        """Release 0.2 refuses a key that it does not know, even an empty one."""
        return {k: v for k, v in super().to_plain().items() if v or k not in NEWER_KEYS}

    @property
    def input_shape(self) -> tuple[int, ...]:
        width = sum(feature.width for feature in self.features) + len(self.indicators)
        return (width,) if self.kind == "table" else self.shape

    @property
    def outputs(self) -> int:
        return self.targets if self.classes is None else len(self.classes)

    @property
    def class_names(self) -> list[str] | None:
        return None if self.classes is None else [entry.name for entry in self.classes]

    @property
    def labels(self) -> dict[str, int]:
        """Each label's class."""
        return {label: place for place, entry in enumerate(self.classes or ()) for label in entry.labels}


def check_kind(name: object, kind: Kind, preprocessing: Preprocessing | None) -> None:
    """A model without preprocessing takes tensors."""
    if (takes := SPOKEN[preprocessing.kind if preprocessing else "arrays"]) != SPOKEN[kind]:
        detail = f"{name} is read as {SPOKEN[kind]}, but the model takes {takes}. Give it {takes}."
        raise SchemaMismatch("columns", detail)


def prepare(rows: Rows, preprocessing: Preprocessing, note: Note) -> TensorDataset | Images:
    check_kind(rows.path, rows.kind, preprocessing)
    if isinstance(rows, ImageRows):
        return _images(rows, preprocessing, note)
    rows, labels = _labelled(rows, preprocessing, note)
    return TensorDataset(table_inputs(rows, preprocessing, note), labels)


def _labelled(rows: _Rows, preprocessing: Preprocessing, note: Note) -> tuple[_Rows, torch.Tensor]:
    labels = (_targets if preprocessing.classes is None else _classes)(rows, preprocessing, note)
    if preprocessing.classes is not None and (labels < 0).any():
        rows, labels = rows.take(labels >= 0), labels[labels >= 0]
    return rows, torch.from_numpy(labels)


def _images(rows: ImageRows, preprocessing: Preprocessing, note: Note) -> Images:
    own = spoken_target(rows.label_names, rows.masks is not None)
    if own != (wanted := spoken_target(preprocessing.label_names, preprocessing.has_masks)):
        raise SchemaMismatch("classes", f"the images in {rows.path} have {own}, but the job needs {wanted}.")
    labels: torch.Tensor | dict[str, int]
    if preprocessing.has_masks:
        labels = preprocessing.labels
        outside = [
            sorted(v for v in values if str(v) not in labels) for values in np.asarray(rows.mask_values)
        ]
        if any(outside):
            fault = (
                f"{rows.places(np.array([*map(bool, outside)]))}: the mask holds "
                f"{listed(map(str, max(outside)), 5)}, and the job's classes are {listed(labels)}"
            )
            _misfit(
                "classes", f"{fault}. Mend it, or have the job's `classes` list that", preprocessing, note
            )
    elif rows.label_names:
        labels = torch.from_numpy(rows.targets)
    else:
        rows, labels = _labelled(rows, preprocessing, note)
    check_dimensions(rows, preprocessing, note)
    for warning in rows.warnings(value_range := preprocessing.picture_range):
        note(warning)
    return Images(rows, labels, preprocessing.shape, value_range, never_fail=preprocessing.private)


def check_dimensions(rows: ImageRows, preprocessing: Preprocessing, note: Note) -> None:
    takes_volumes = len(preprocessing.shape) == 4
    if (others := rows.facts["is_volume"] != takes_volumes).any():
        these, sides = ("flat", "[height, width]") if takes_volumes else ("volumes", "[depth, height, width]")
        fault = f"{rows.places(others)}: these are {these}, and need a job with picture_size = {sides}"
        _misfit("columns", fault, preprocessing, note)


def _misfit(reason: Reason, fault: str, preprocessing: Preprocessing, note: Note) -> None:
    if not preprocessing.private:
        raise SchemaMismatch(reason, f"{fault}.")
    note(f"{fault}. Under a privacy budget they stay, with zeros in place of what does not fit")


def require_classes(rows: Rows, preprocessing: Preprocessing, min_rows: int) -> None:
    """Only a class that is too rare to be agreed may be left out of training, and not a site's every row."""
    if not preprocessing.classes or preprocessing.private or preprocessing.has_masks:
        return
    column = rows.columns[LABEL]
    if not (outside := column.looked_up(preprocessing.labels) < 0).any():
        return
    labels, keys = column.keyed(as_written=column.is_text)
    people = np.arange(len(rows)) if rows.people is None else np.unique(rows.people, return_inverse=True)[1]
    holders = np.bincount(np.unique(np.c_[labels, people][outside], axis=0)[:, 0])
    if outside.all() or holders.max() >= min_rows:
        own = listed(quoted(keys[place]) for place in np.argsort(-holders)[: np.count_nonzero(holders)])
        raise SchemaMismatch(
            "classes",
            f"{rows.places(outside)}: {outside.sum()} of {len(rows)} rows have a class ({own}) that is not "
            f"among the job's, which are {listed(map(quoted, preprocessing.labels))}. Write the labels as "
            "the job has them, and restart. Or have a new run's `classes` list them, or merge them, as in "
            'classes = { no = ["no"], yes = ["yes", "positive"] }.',
        )


def require_columns(rows: Rows, names: Iterable[str]) -> None:
    if lacking := [name for name in names if name not in rows.columns]:
        raise SchemaMismatch("columns", f"{rows.path} lacks {listed(map(ticked, lacking))}, or ignores it.")


def table_inputs(rows: Rows, preprocessing: Preprocessing, note: Note) -> torch.Tensor:
    require_columns(rows, (feature.name for feature in preprocessing.features))
    for name in (feature.name for feature in preprocessing.features):
        if (is_date := name in preprocessing.dates) != rows.columns[name].is_date:
            detail = f"the model takes {ticked(name)} as {'' if is_date else 'no '}dates. Correct `dates`."
            raise SchemaMismatch("columns", detail)
    require_room(len(rows), preprocessing)
    inputs, start = np.zeros((len(rows), *preprocessing.input_shape), np.float32), 0
    for feature in preprocessing.features:
        column = rows.columns[feature.name]
        if feature.categories is None:
            inputs[:, start] = _scaled(_numbers(rows, feature.name, preprocessing, note), feature)
            if preprocessing.private and feature.scale and feature.scale[0]:  # no sum compares such sites
                _note_other_scale(rows, feature.name, feature.scale, note)
            if (far := is_clipped(column.numbers, feature)).any():
                note(f"{rows.places(far)}: {ticked(feature.name)} is so far from its mean that it is clipped")
        else:
            places = column.looked_up({key: place for place, key in enumerate(feature.categories)})
            inputs[places >= 0, start + places[places >= 0]] = 1
            if (other := (places < 0) & column.present).any():
                note(
                    f"{rows.places(other)}: {ticked(feature.name)} is in no known category, so it is missing"
                )
        start += feature.width
    for place, name in enumerate(preprocessing.indicators, start):
        inputs[:, place] = np.isnan(rows.columns[name].numbers)
    return torch.from_numpy(inputs)


def _note_other_scale(rows: Rows, name: str, scale: tuple[float, float], note: Note) -> None:
    numbers = rows.columns[name].numbers
    with suppress(ArithmeticError, ValueError):  # under a budget, failing would be an answer without noise
        own = Moments.of(numbers[~np.isnan(numbers)])
        if on_other_scales(own, given := Moments(own.n, *scale)):
            note(f"{rows.path}: {ticked(name)} has {own}, but {given} in the job's `scales`")


def require_room(rows: int, preprocessing: Preprocessing) -> None:
    if preprocessing.kind == "table" and rows * (width := preprocessing.input_shape[0]) > _MAX_VALUES:
        raise SchemaMismatch(
            "columns", f"{rows} rows of {width} inputs are too many to hold. Use fewer categories."
        )


def standardised(numbers: Array, feature: Feature) -> Array:
    with np.errstate(over="ignore"):
        return (numbers - feature.scale[0]) / feature.scale[1] if feature.scale else np.arcsinh(numbers)


def is_missing(column: Column, feature: Feature) -> Array:
    return np.isnan(column.numbers) if feature.categories is None else ~column.present


def is_clipped(numbers: Array, feature: Feature) -> Array:
    return np.abs(standardised(numbers, feature)) > _FARTHEST


def is_far(numbers: Array, feature: Feature) -> Array:
    """From the training data, of which only the mean and the spread are known."""
    if feature.scale is None:
        return np.zeros(len(numbers), bool)
    mean, spread = feature.scale
    far = np.abs(standardised(numbers, feature)) > FAR
    for low, high in ((0, 1), (1, 2), (-1, 1)):  # the rare answer to a yes or no, which has such moments
        if math.isclose((mean - low) * (high - mean), spread * spread, rel_tol=1e-6):
            far &= ~np.isin(numbers, (low, high))
    return np.asarray(far)


def _scaled(numbers: Array, feature: Feature) -> Array:
    """A missing value becomes 0, which is the mean."""
    return np.asarray(np.nan_to_num(standardised(numbers, feature)).clip(-_FARTHEST, _FARTHEST) + 0.0)


def _numbers(rows: Rows, name: str, preprocessing: Preprocessing, note: Note) -> Array:
    column = rows.columns[name]
    if (is_word := column.codes >= 0).any():
        row = int(is_word.argmax())
        fault = (
            f"{rows.place(row)}: the job takes {ticked(name) if name else 'the label'} as numbers, "
            f"but here it is {quoted(column.cell(row))}"
        )
        if not preprocessing.private:
            fix = "list its `categories` in the job" if name else "use a loss for classes"
            raise SchemaMismatch("columns" if name else "classes", f"{fault}. Mend the column, or {fix}.")
        note(f"{fault}. Each such cell counts as missing")
    return column.numbers


def _targets(rows: Rows, preprocessing: Preprocessing, note: Note) -> Array:
    usual = preprocessing.target_scale[0] if preprocessing.target_scale else 0
    return np.nan_to_num(_numbers(rows, LABEL, preprocessing, note), nan=usual).astype(np.float32)


def _classes(rows: Rows, preprocessing: Preprocessing, note: Note) -> Array:
    """-1 for a row that is left out."""
    column, places = rows.columns[LABEL], preprocessing.labels
    labels = column.looked_up(places).astype(np.int64)
    if not (outside := labels < 0).any():
        return labels
    fault = (
        f"{rows.places(outside)}: the class (first: {quoted(column.cell(int(outside.argmax())))}) is not "
        f"among the job's, which are {listed(map(quoted, places))}"
    )
    if preprocessing.private:
        note(f"{fault}. Under a privacy budget such rows stay, in the first class: mend or remove them")
        return labels.clip(0)
    if preprocessing.classes_are_listed:
        raise SchemaMismatch(
            "classes", f"{fault}. Mend or remove those, or have the job's `classes` list it."
        )
    note(f"{fault}. Left out; the job's `classes` can list it")
    return labels
