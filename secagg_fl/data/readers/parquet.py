"""Parquet files, and folders of them as Spark, Arrow and pandas partition a table."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from secagg_fl.data.names import ticked
from secagg_fl.data.options import TableKeys
from secagg_fl.data.readers.base import ROWS_AT_ONCE, TableReader, reading, register, typed_sheet
from secagg_fl.data.tables.columns import Array
from secagg_fl.data.tables.header import Sheet
from secagg_fl.data.tables.pieces import as_text
from secagg_fl.errors import SetupError
from secagg_fl.extras import require_extra
from secagg_fl.limits import require_memory


@register
class ParquetReader(TableReader):
    """Offers typed columns, so that stored numbers are not parsed again."""

    suffixes = (".parquet", ".pq")

    def claims(self, path: Path) -> bool:
        return any(map(super().claims, path.rglob("*") if path.is_dir() else [path]))

    @contextmanager
    def sheets(self, path: Path, keys: TableKeys) -> Iterator[list[Sheet]]:
        require_extra("parquet", str(path))
        with reading(path):
            table = _dataset(path)
            names = [name for name in table.schema.names if not name.startswith("__index_level_")]

            def batches() -> Iterator[list[Array]]:
                stored = table.to_batches(
                    names, batch_size=ROWS_AT_ONCE, batch_readahead=0, use_threads=False
                )
                return ([*map(_cells, batch)] for batch in stored)

            groups = [group for part in table.get_fragments() for group in part.row_groups]
            for group in groups:  # as much of it as one batch unpacks
                require_memory(
                    path, group.total_byte_size * ROWS_AT_ONCE // max(group.num_rows, ROWS_AT_ONCE)
                )
            yield [typed_sheet("Parquet", names, batches)._replace(length=sum(g.num_rows for g in groups))]


def _dataset(path: Path) -> Any:
    import pyarrow as pa
    from pyarrow.dataset import dataset

    if not path.is_dir():
        return dataset(path)
    found = dataset(path, partitioning="hive")
    schemas = {part.path: part.physical_schema for part in found.get_fragments()}
    stored = pa.unify_schemas([*schemas.values()], promote_options="permissive")
    for file, schema in schemas.items():  # Arrow would fill such a column with missing values
        if lacking := [n for n in stored.names if n not in schema.names and not n.startswith("__index")]:
            raise SetupError(f"{file} lacks {ticked(lacking[0])}. Give all files in {path} the same columns.")
    # As text, so that ward=042 stays a code.
    named = [(name, pa.string()) for name in found.schema.names if name not in stored.names]
    return dataset(path, pa.schema([*stored, *named]), partitioning="hive")


def _cells(column: Any) -> Array:
    import pyarrow as pa

    if column.type == pa.float32():  # by way of text, its 2.3 is the 2.3 that a CSV file would hold
        column = column.cast(pa.string()).cast(pa.float64())
    if column.type == pa.float64() or pa.types.is_integer(column.type):
        return np.ma.array(np.asarray(column.fill_null(0)), mask=np.asarray(column.is_null()))
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return np.array([*map(as_text, column.to_pylist())], object)
    coded = column.dictionary_encode()
    words = np.array([*map(as_text, coded.dictionary.to_pylist()), ""], object)
    return np.asarray(words[np.asarray(coded.indices.cast(pa.int64()).fill_null(-1))])
