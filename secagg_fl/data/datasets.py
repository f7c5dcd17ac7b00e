"""A site's named datasets, from files, from its own loader or as objects."""

import os
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from secagg_fl.data import array_faults, differences, flow
from secagg_fl.data.harmonising import as_in_the_file, harmonised
from secagg_fl.data.images.faults import ImageRows
from secagg_fl.data.names import LABEL, ticked
from secagg_fl.data.options import Source, TableKeys
from secagg_fl.data.preprocessing import Preprocessing, SchemaMismatch, check_kind, prepare, require_classes
from secagg_fl.data.readers.base import TableReader, unused_keys
from secagg_fl.data.readers.choice import choose
from secagg_fl.data.schema import SPOKEN, Schema
from secagg_fl.data.tables.columns import Array, Rows
from secagg_fl.errors import SetupError
from secagg_fl.limits import within_memory
from secagg_fl.references import describe_error, resolve
from secagg_fl.text import listed

Dataset = Any  # anything with a length; the built-in loop also indexes it

# These have a length too, but a DataLoader's counts batches, and an (x, y) pair is no (train, test).
_NOT_DATASETS = (str, bytes, DataLoader, torch.Tensor, np.ndarray)
_HARMONISING = ("rename", "recode", "derive")
_AS_BITS = {1: torch.uint8, 2: torch.int16}  # NumPy lacks some floats of these sizes


@dataclass(frozen=True)
class Splits:
    """A site's dataset: what it trains on, and what it tests on."""

    train: Dataset
    test: Dataset | None
    notes: tuple[str, ...] = ()
    left_out: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # in reading, by split and reason
    has_empty_test: bool = False  # though it was meant to have one
    flags: set[str] = field(default_factory=set)  # of arrays: their faults and their magnitude
    # Once rows are prepared: their counts by split, and the classes that it has to train on.
    counts: Mapping[str, Counter[flow.Key]] = field(default_factory=dict)
    classes: tuple[str, ...] = ()
    people: Array | None = None  # and with `group`, the person of each training example
    _last: list[tuple[Preprocessing, "Splits"]] = field(
        default_factory=list, init=False, compare=False, repr=False
    )

    def __iter__(self) -> Iterator[Dataset | None]:
        return iter((self.train, self.test))

    def schema(self) -> Schema:
        train, has_test = self.train, self.test is not None
        if isinstance(train, ImageRows):
            return Schema(
                kind=train.kind,
                label=train.label_name,
                label_shape=(len(train.label_names),) if train.label_names else None,
                has_test=has_test,
                label_names=train.label_names,
                has_masks=train.masks is not None,
            )
        if isinstance(train, Rows):
            return Schema(
                kind=train.kind,
                columns=tuple(train.features),
                label=train.label_name,
                has_test=has_test,
                dates=train.dates,
            )
        if type(train) is TensorDataset and len(train.tensors) == 2:
            x, y = (tuple(tensor.shape[1:]) for tensor in train.tensors)
            return Schema(kind="arrays", shape=x, label_shape=y, has_test=has_test)
        return Schema(kind="other", has_test=has_test)

    def prepared(self, preprocessing: Preprocessing | None, min_rows: int | None = None) -> "Splits":
        """Datasets of (input, label). Their `faults()` name the rows that did not quite fit.

        With `min_rows`, a site's own, it refuses a class that so many rows hold and the job lacks.
        """
        if not isinstance(self.train, Rows):
            check_kind("this dataset", "other", preprocessing)
            return self
        if preprocessing is None:
            raise SchemaMismatch(
                "needs_recipe", f"{self.train.path} needs the preprocessing, and the job sent none."
            )
        for known, made in self._last:
            if known == preprocessing:
                return made
        self._last.clear()
        notes: list[str] = []
        train = prepare(self.train, preprocessing, notes.append)
        if min_rows is not None:
            require_classes(self.train, preprocessing, min_rows)
        test = None if self.test is None else prepare(self.test, preprocessing, notes.append)
        if test is not None and not len(test):
            test = None
            notes.append("no row is left to test on")
        names = preprocessing.class_names or ()
        held = np.unique(self.train.columns[LABEL].looked_up(preprocessing.labels)) if names else ()
        classes = tuple(names[place] for place in held if place >= 0)
        people = self.train.people
        if people is not None and len(train) < len(people):
            people = people[self.train.columns[LABEL].looked_up(preprocessing.labels) >= 0]
        counts = self.count(preprocessing)
        made = Splits(train, test, tuple(notes), counts=counts, classes=classes, people=people)
        self._last.append((preprocessing, made))
        return made

    def count(
        self, preprocessing: Preprocessing | None, only: Callable[[str], Collection[str]] | None = None
    ) -> dict[str, Counter[flow.Key]]:
        return {
            split: flow.count(rows, self.left_out.get(split, {}), preprocessing, only)
            for split, rows in (("train", self.train), ("test", self.test))
        }

    @cached_property
    def people_count(self) -> int | None:
        """Among the training rows as they were read, if they have a `group`."""
        people = self.train.people if isinstance(self.train, Rows) else None
        return None if people is None else len(np.unique(people))

    @cached_property
    def checksums(self) -> list[int]:
        """Of tensors or images, in any order. They show a change of the data, and never leave the site."""
        return [_checksum(split, range(len(split))) for split in self if split is not None]

    def summary(self) -> str:
        """For the site's own eyes, as are the faults."""
        test = "no test split" if self.test is None else f"{len(self.test)} to test"
        counts = f"{len(self.train)} examples to train, {test}"
        if isinstance(self.train, Rows):
            return "; ".join([counts, *_description(self.train, self.test)])
        shape = f", each {list(self.train.tensors[0].shape[1:])}" if type(self.train) is TensorDataset else ""
        size = array_faults.typical_size(self.train)
        return counts + shape + (f"; inputs of about {size:.3g} (root mean square)" if size else "")

    def faults(self) -> list[str]:
        """What was left out, and what will get this site left out of rounds, as far as it shows yet."""
        found = [] if len(self.train) else ["it has no training examples, so this site will decline to train"]
        for name, split in (("train", self.train), ("test", self.test)):
            found += split.warnings(None) if isinstance(split, ImageRows) else ()
            found += array_faults.not_finite(split, f"its {name}")
        if isinstance(self.train, Rows) and not self.train.are_images:
            found += differences.likely_codes(self.train)
        return [*found, *self.notes]


def _checksum(split: Dataset, rows: Sequence[int]) -> int:
    """A dataset of the site's own may be slow or random to read, so only its length counts."""
    if type(split) is Subset:
        return _checksum(split.dataset, [int(split.indices[row]) for row in rows])
    arrays: list[Array] = []
    if isinstance(split, ImageRows):
        arrays = [split.facts["digest"], split.columns[LABEL].hashes()]
        arrays += [] if split.targets is None else [split.targets]
    elif type(split) is TensorDataset:
        dense = (t.detach() for t in split.tensors if t.layout == torch.strided)
        arrays = [t.view(_AS_BITS.get(t.element_size(), t.dtype)).numpy(force=True) for t in dense]
    sums = [1] * len(rows)
    for array in arrays:
        sums = [zlib.crc32(array[row].tobytes(), so_far) for row, so_far in zip(rows, sums, strict=True)]
    return sum(sums)


def _description(train: Rows, test: Rows | None) -> Iterator[str]:
    label = train.columns[LABEL]
    if isinstance(train, ImageRows):
        what = "volumes" if len(train) and train.facts["is_volume"].all() else "images"
        if train.masks is not None:
            values = sorted({*chain(*np.asarray(train.mask_values))})
            yield f"{what} with masks of the values {listed(map(str, values), 30)}"
        elif train.label_names:
            yield f"{what} with the labels {listed(map(ticked, train.label_names), 30)}"
        else:
            yield f"{what} of the classes {listed(map(ticked, label.keyed(label.is_text)[1]), 30)}"
        yield from train.depths()
        return
    yield from (
        f"{rows.path.name} read as {rows.form}" for rows in (train, test) if rows is not None and rows.form
    )
    if train.label_name:
        yield f"label {ticked(train.label_name)} ({'text' if label.is_text else 'numbers'})"
    else:
        yield "no label, so each job names one"
    kinds: dict[str, list[str]] = {"numbers": [], "categories": [], "dates": [], "empty": []}
    for name in train.features:
        column = train.columns[name]
        kind = "categories" if column.is_text else "dates" if column.is_date else "numbers"
        kinds[kind if column.present.any() else "empty"].append(ticked(name))
    yield from (f"{kind}: {listed(names, 30)}" for kind, names in kinds.items() if names)


def load(source: object, base: Path, key: str) -> Splits:
    """`source` is a table of keys, a dataset, a (train, test) pair or a function that returns either."""
    if isinstance(source, Mapping):
        table = Source.checked(
            {name: _plain(value) for name, value in source.items() if value is not None}, f"{key}."
        )
        if table.loader is None:
            return _from_files(table, base, key)
        key = f"{key}.loader"
        source = resolve(table.loader, base, key) if isinstance(table.loader, str) else table.loader
    if callable(source):
        try:
            source = source()
        except Exception as error:
            raise SetupError(f"`{key}` raised {describe_error(error)}") from error
    train, test = source if isinstance(source, tuple) and len(source) == 2 else (source, None)
    for split in (train,) if test is None else (train, test):
        if not isinstance(split, Sized) or isinstance(split, _NOT_DATASETS):
            raise SetupError(
                f"`{key}` should give a torch Dataset with a length, or a (train, test) pair of them, not a "
                f"{type(split).__name__}. Wrap arrays in a TensorDataset; of a DataLoader, give `.dataset`. "
                'For files, write [datasets.NAME] and under it train = "train.npz".'
            )
    return _splits(train, test, "its loader", flags=array_faults.magnitude(train))


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _splits(train: Dataset, test: Dataset | None, key: str, notes: Sequence[str] = (), **more: Any) -> Splits:
    if test is not None and not len(test):
        return Splits(train, None, (*notes, f"{key} left no row to test on"), has_empty_test=True, **more)
    return Splits(train, test, tuple(notes), **more)


@contextmanager
def _under(key: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"`{key}`: {error}") from None


def _from_files(given: Source, base: Path, key: str) -> Splits:
    source = as_in_the_file(given)
    is_table = any(getattr(given, name) for name in (*TableKeys.model_fields, *_HARMONISING))
    with _under(origin := f"{key}.{'query' if source.url else 'train'}"):
        reader, path = choose(
            source.train or None, base, "table" if is_table else "arrays", lists_images=bool(source.image)
        )
    stray = [name for name in TableReader.keys if getattr(source, name) and name not in reader.keys]
    stray += [name for name in _HARMONISING if getattr(source, name) and reader.kind != "table"]
    if stray and (reader.claims(path) or source.image):
        raise SetupError(f"`{key}.{stray[0]}` does not apply to {SPOKEN[reader.kind]}. Remove it.")
    if source.image and not (source.label or source.labels or source.mask):
        raise SetupError(f"`{key}.label` is missing: name the column of {path.name} that is to be predicted.")
    with _under(origin), within_memory(path):
        train, test = reader.read(path, source, None, labelled=True), None
    readers, files = dict(reader.files(path)), {path: train}
    if source.test:
        with _under(f"{key}.test"):
            reader, path = choose(
                source.test, base, reader.kind, lists_images=bool(source.image), strict=True
            )
            with within_memory(path):
                files[path] = test = reader.read_test(path, source, train)
        readers |= reader.files(path)
    if reader.kind == "table":
        with _under(key):
            train, test = (
                harmonised(train, given),
                None if test is None else harmonised(test, given, is_test=True),
            )
    faults = [] if isinstance(train, Rows) else list(array_faults.in_files(files))
    notes = list(train.notes) if isinstance(train, Rows) else [line for _, line in faults]
    notes += unused_keys((k for k in TableKeys.model_fields if getattr(source, k)), readers)
    if "split_seed" in source.model_fields_set and not source.test_fraction:
        notes.append("`split_seed` has no effect without `test_fraction`. Remove it")
    if source.max_megapixels and reader.kind == "table":
        notes.append("`max_megapixels` has no effect without `image`. Remove it")
    if source.date_order and not source.dates:
        notes.append("`date_order` has no effect without `dates`. List the columns of dates there")
    left_out = {"train": left_out_of(train), "test": left_out_of(test)}
    if isinstance(test, Rows):
        notes += [*test.notes, *_people_in_both(train, test)]
    elif source.test_fraction:
        train, test = train.split(source.test_fraction, source.split_seed)
    flags = {name for name, _ in faults} | array_faults.magnitude(train)
    return _splits(
        train, test, "`test`" if source.test else "`test_fraction`", notes, left_out=left_out, flags=flags
    )


def left_out_of(data: Dataset | None) -> dict[str, int]:
    return {why: len(those) for why, those in data.left_out.items()} if isinstance(data, Rows) else {}


def _people_in_both(train: Rows, test: Rows) -> list[str]:
    if train.people is None or test.people is None or not (both := np.isin(test.people, train.people)).any():
        return []
    return [f"{test.places(both)}: the same `group` is in `train`, which flatters the scores"]
