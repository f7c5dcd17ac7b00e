"""A site's named datasets, from files, from its own loader or as objects."""

import os
from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import model_validator
from torch.utils.data import DataLoader, TensorDataset

from secagg_fl.data.arrays import read_dataset
from secagg_fl.errors import SetupError
from secagg_fl.references import describe_error, resolve
from secagg_fl.settings import Settings

Dataset = Any  # anything with a length; the built-in loop also indexes it
# These have a length too, but a DataLoader's counts batches, and an (x, y) pair is no (train, test).
_NOT_DATASETS = (str, bytes, DataLoader, torch.Tensor, np.ndarray)


class Splits(NamedTuple):
    train: Dataset
    test: Dataset | None

    def summary(self) -> str:
        test = "no test split" if self.test is None else f"{len(self.test)} to test"
        shape = f", each {list(self.train.tensors[0].shape[1:])}" if type(self.train) is TensorDataset else ""
        return f"{len(self.train)} examples to train, {test}{shape}"

    def faults(self) -> list[str]:
        """What will get this site left out of rounds, as far as it shows without training."""
        found = [] if len(self.train) else ["it has no training examples, so this site will decline to train"]
        for name, split in (("train", self.train), ("test", self.test)):
            for tensor in split.tensors if type(split) is TensorDataset and len(split) else ():
                if tensor.is_floating_point() and not tensor.sum().isfinite():  # a cheap first look
                    rows = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero()
                    if len(rows):
                        where = f"{len(rows)} of its {name} rows (first: row {int(rows[0])}, counting from 0)"
                        found.append(f"NaN or infinity in {where}; fill or remove them")
        return found


class _Source(Settings):
    train: str | None = None
    test: str | None = None
    loader: Any = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.train is None) == (self.loader is None) or (self.loader is not None and self.test):
            raise ValueError("needs either `train` (with an optional `test`) or `loader`, and not both")
        return self


def load(source: object, base: Path, key: str) -> Splits:
    """`source` is a table of keys, a dataset, a (train, test) pair or a function that returns either."""
    if isinstance(source, Mapping):
        paths = {name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in source.items()}
        table = _Source.checked(paths, f"{key}.")
        if table.train is not None:
            test = None if table.test is None else _read(base, table.test, f"{key}.test")
            return _checked_files(_read(base, table.train, f"{key}.train"), test, key)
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
                f"{type(split).__name__}. Wrap arrays in a TensorDataset. "
                'For files, write [datasets.NAME] and under it train = "train.npz".'
            )
    return Splits(train, test if test is not None and len(test) else None)


def _read(base: Path, file: str, key: str) -> TensorDataset:
    try:
        return read_dataset(base / Path(file).expanduser())
    except SetupError as error:
        raise SetupError(f"`{key}`: {error}") from None


def _checked_files(train: TensorDataset, test: TensorDataset | None, key: str) -> Splits:
    if test is None or not len(test):
        return Splits(train, None)
    if len(train) and train.tensors[0].ndim != test.tensors[0].ndim:
        shapes = " and ".join(str(list(split.tensors[0].shape[1:])) for split in (train, test))
        raise SetupError(f"`{key}`: the examples of `train` and `test` are {shapes}. Give them one shape.")
    return Splits(train, test)
