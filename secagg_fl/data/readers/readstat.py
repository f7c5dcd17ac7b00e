"""The files of SPSS, Stata and SAS."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from secagg_fl.data.names import column_name, key_of, quoted
from secagg_fl.data.options import TableKeys
from secagg_fl.data.readers.base import TableReader, in_batches, reading, register, stored_cells, typed_sheet
from secagg_fl.data.tables.columns import Array
from secagg_fl.data.tables.header import Sheet
from secagg_fl.data.tables.pieces import as_text, distinct_texts, texts
from secagg_fl.extras import require_extra
from secagg_fl.limits import require_memory
from secagg_fl.text import listed

_FORMATS = {  # each one's name, and its reader in pyreadstat
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".dta": ("Stata", "read_dta"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS", "read_xport"),
}


@register
class ReadStatReader(TableReader):
    """Gives value labels in place of their codes. The library empties the values declared as missing."""

    suffixes, own_keys = tuple(_FORMATS), ("encoding", "keep_codes")

    @contextmanager
    def sheets(self, path: Path, keys: TableKeys) -> Iterator[list[Sheet]]:
        require_extra("readstat", str(path))
        import pyreadstat

        form, read = _FORMATS[path.suffix.lower()]
        with reading(path):
            if read == "read_xport" and path.stat().st_size % 80:  # the format has no count of its rows
                raise EOFError("its last record is cut short")
            load = partial(getattr(pyreadstat, read), str(path), encoding=keys.encoding, output_format="dict")
            require_memory(path, 16 * _cells(path, load(metadataonly=True)[1]))  # in a list, and in an array
            table, about = load()
        labels = about.value_labels
        catalogs = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
        if form == "SAS" and (catalog := next(filter(Path.is_file, catalogs), None)):
            with reading(catalog):
                labels = pyreadstat.read_sas7bcat(str(catalog), encoding=keys.encoding)[1].value_labels
            form += f" with the labels in {catalog.name}"
        columns, partly = [], {}
        for stored, values in table.items():
            name, cells = column_name(stored), stored_cells(values)
            if about.readstat_variable_types[stored] == "float" and cells.dtype != object:
                # By way of text, its 2.3 is the 2.3 that a CSV file would hold.
                cells = cells.astype(np.float32).astype(str).astype(np.float64)
            if (own := labels.get(about.variable_to_label.get(stored))) and name not in keys.keep_codes:
                cells, partly[name] = _labelled(name, cells, own, keys)
            columns.append(cells)
        yield [typed_sheet(form, list(table), lambda: in_batches(columns))._replace(partly_labelled=partly)]


def _cells(path: Path, about: Any) -> int:
    is_counted = path.suffix.lower() != ".xpt"
    rows = (
        about.number_rows if is_counted else path.stat().st_size // sum(about.variable_storage_width.values())
    )
    return int((rows or 0) * about.number_columns)


def _labelled(name: str, cells: Array, labels: Mapping[Any, str], keys: TableKeys) -> tuple[Array, str]:
    """The cells; and an example, if only some have a label. They could be a scale or categories."""
    which, codes = distinct_texts(np.array(texts(cells), object))
    missing, known = {*map(key_of, keys.missing_in(name))}, {as_text(c): text for c, text in labels.items()}
    codes = ["" if {key_of(code), key_of(known.get(code, code))} & missing else code for code in codes]
    shown = [f"{code} is {quoted(known[code])}" for code in codes if code in known]
    if cells.dtype == object or name in keys.categorical or all(code in known for code in codes if code):
        return np.array([code and known.get(code, code) for code in codes], object)[which], ""
    return np.array(codes, object)[which], listed(shown, 2) if shown else ""
