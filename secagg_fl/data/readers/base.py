"""What a reader of one format provides, and which reader a path gets."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from torch.utils.data import TensorDataset

from secagg_fl.data.names import column_name, quoted, ticked
from secagg_fl.data.options import TableKeys
from secagg_fl.data.schema import Kind
from secagg_fl.data.tables.columns import Array, Rows
from secagg_fl.data.tables.header import Lines, Sheet
from secagg_fl.data.tables.identifiers import refuse_identifiers
from secagg_fl.data.tables.parts import read_part
from secagg_fl.data.tables.pieces import as_text
from secagg_fl.data.tables.skipping import require_prefixes
from secagg_fl.data.tables.table import table_of
from secagg_fl.errors import SetupError
from secagg_fl.text import printable

SPLIT_KEYS = ("test_fraction", "split_seed")
ROWS_AT_ONCE = 2**15
_Data = TypeVar("_Data", bound=Rows | TensorDataset)


class Reader(ABC, Generic[_Data]):
    """Reads one format into rows, which need preprocessing, or into tensors, which do not."""

    kind: ClassVar[Kind]
    suffixes: ClassVar[tuple[str, ...]]
    keys: ClassVar[tuple[str, ...]] = ()  # those of [datasets.NAME] that apply, beside the paths
    own_keys: ClassVar[tuple[str, ...]] = ()  # those that no other format of its kind has a use for
    is_default: ClassVar[bool] = False  # of its kind: it gets the paths that no reader claims

    def claims(self, path: Path) -> bool:
        return path.name.lower().endswith(self.suffixes) and not path.is_dir()

    def files(self, path: Path) -> Mapping[Path, "Reader[Any]"]:
        """All that are read along with `path`, each with the reader of its format."""
        return {path: self}

    @abstractmethod
    def read(self, path: Path, keys: TableKeys, features: Collection[str] | None, labelled: bool) -> _Data:
        """`features` are the columns that a model takes, or None while that is still open."""

    def read_test(self, path: Path, keys: TableKeys, train: _Data) -> _Data:
        return self.read(path, keys, None, labelled=True)


class TableReader(Reader[Rows]):
    """Supplies only a table's cells, so that all formats pass the same rules."""

    kind, keys = "table", (*TableKeys.model_fields, *SPLIT_KEYS)

    @abstractmethod
    def sheets(self, path: Path, keys: TableKeys) -> AbstractContextManager[list[Sheet]]:
        """The ways to read the file. The header's names decide among them."""

    def check(self, path: Path) -> None:
        if not (path.is_file() or (path.is_dir() and self.claims(path))):
            raise SetupError(
                f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path."
            )

    def read(self, path: Path, keys: TableKeys, features: Collection[str] | None, labelled: bool) -> Rows:
        table = self.table(path, keys, features)
        if features is None:
            refuse_identifiers(table, keys)
        return table

    def table(self, path: Path, keys: TableKeys, features: Collection[str] | None, split: str = "") -> Rows:
        """All files and sheets, stacked. `split` is what their lines begin with in `skip_rows`."""
        files, parts = self.files(path), []
        if len({*map(column_name, keys.sheet)}) < len(keys.sheet):
            raise SetupError("`sheet` lists a sheet twice. Remove one.")
        folder = os.path.commonpath([file.absolute().parent for file in files])
        each = {}
        for file, reader in files.items():
            name = f"{file.absolute().relative_to(folder).as_posix()}:" * (len(files) > 1)
            for sheet in keys.sheet if keys.sheet[1:] and "sheet" in reader.own_keys else [""]:
                each[split + name + f"{sheet}:" * bool(sheet)] = file, reader, sheet
        require_prefixes(keys, split, each)
        for prefix, (file, reader, sheet) in each.items():
            assert isinstance(reader, TableReader)
            reader.check(file)
            try:
                with reader.sheets(
                    file, keys.model_copy(update={"sheet": (sheet,)}) if sheet else keys
                ) as sheets:
                    parts.append(read_part(file, sheets, keys, features, (split, prefix)))
            except SetupError as error:
                raise SetupError(f"in the sheet {quoted(sheet)}: " * bool(sheet) + str(error)) from None
        return table_of(parts, keys, features)

    def read_test(self, path: Path, keys: TableKeys, train: Rows) -> Rows:
        text = tuple(name or keys.label for name, column in train.columns.items() if column.is_text)
        test = self.table(path, keys.model_copy(update={"categorical": text}), train.features, "test:")
        for name, column in test.columns.items():
            if column.is_text and not train.columns[name].is_text and train.columns[name].present.any():
                raise SetupError(
                    f"{test.place(int((column.codes >= 0).argmax()))}: {ticked(name or keys.label or '')} "
                    "holds text here, but numbers in `train`. Write both alike."
                )
        return test


class Stack(TableReader):
    """Several files of any formats, read as one table."""

    suffixes = ()

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = {file: reader_for(file, "table") for file in files}
        if len({file.resolve() for file in files}) < len(files):
            raise SetupError("it names a file twice, whose rows would count twice. Remove one.")
        if others := [file for file, reader in self._files.items() if reader.kind != "table"]:
            raise SetupError(f"{others[0]} is no table, and only tables can be stacked. Name just one.")

    def files(self, path: Path) -> Mapping[Path, Reader[Any]]:
        return self._files

    def sheets(self, path: Path, keys: TableKeys) -> AbstractContextManager[list[Sheet]]:
        raise NotImplementedError  # each file's own reader is asked


READERS: list[Reader[Any]] = []


def register(reader: type[Reader[Any]]) -> type[Reader[Any]]:
    READERS.append(reader())
    return reader


def reader_for(path: Path, kind: Kind, *, strict: bool = False) -> Reader[Any]:
    """The first reader to claim `path`, or else the default of `kind`. `strict` allows no other kind."""
    of_kind = [reader for reader in READERS if reader.kind == kind]
    claiming = (reader for reader in (of_kind if strict else [*of_kind, *READERS]) if reader.claims(path))
    return next(claiming, None) or next(reader for reader in of_kind if reader.is_default)


def unused_keys(given: Iterable[str], files: Mapping[Path, Reader[Any]]) -> Iterator[str]:
    """A line for each key that none of these files is read by."""
    of_formats = {key for reader in READERS for key in reader.own_keys}
    used = {key for r in files.values() for key in r.keys if key in r.own_keys or key not in of_formats}
    for key in sorted(set(given) - (used - set(SPLIT_KEYS))):
        yield f"`{key}` has no effect on {printable(' or '.join(map(str, files)))}. Remove it"


def typed_sheet(form: str, names: list[str], batches: Callable[[], Iterator[list[Array]]]) -> Sheet:
    """Of a format that stores the names of its columns, and their values with a type."""

    def lines() -> Lines:
        yield 0, names
        rows = (row for batch in batches() for row in zip(*(c.tolist() for c in batch), strict=True))
        yield from enumerate(([*map(as_text, row)] for row in rows), 1)

    return Sheet(form, lines, "row", batches=batches)


def stored_cells(values: Sequence[Any]) -> Array:
    """Python's values, with None for a missing one, as a batch holds them."""
    cells = np.fromiter(values, object, len(values))
    if {*map(type, values)} - {type(None)} in ({int}, {float}):
        is_empty = np.array([value is None for value in values])
        if (numbers := np.array(np.where(is_empty, 0, cells).tolist())).dtype != object:
            return np.ma.array(numbers, mask=is_empty)
    return np.array([*map(as_text, values)], object)


def in_batches(columns: Sequence[Array]) -> Iterator[list[Array]]:
    for start in range(0, max(map(len, columns), default=0), ROWS_AT_ONCE):
        yield [cells[start : start + ROWS_AT_ONCE] for cells in columns]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SetupError, MemoryError):
        raise
    except Exception as error:  # a damaged file fails anywhere in a library, in any way
        raise SetupError(
            f"cannot read {path}: {printable(str(error), 200)}. Check that the file is whole, has no "
            f"password and really is a {path.suffix} file."
        ) from None
