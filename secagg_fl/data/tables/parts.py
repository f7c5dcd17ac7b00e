"""One file or sheet of a table: which of its columns are used, and which rows are refused or skipped."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from secagg_fl.data.names import key_of, quoted, ticked
from secagg_fl.data.options import TableKeys
from secagg_fl.data.tables.body import Body
from secagg_fl.data.tables.cells import ColumnParser, Parsed
from secagg_fl.data.tables.columns import Rows
from secagg_fl.data.tables.header import Header, Sheet, find_header
from secagg_fl.data.tables.layout import SheetLayout, refuse_unseen
from secagg_fl.data.tables.pieces import texts
from secagg_fl.data.tables.skipping import ListedRows, named_rows
from secagg_fl.data.tables.stray_rows import StrayRows
from secagg_fl.errors import SetupError
from secagg_fl.limits import require_memory
from secagg_fl.settings import unknown
from secagg_fl.text import listed, printable


class Part(NamedTuple):
    """Its cells are read. Each column's kind is still open, since all parts decide it together."""

    table: Rows  # with no columns yet
    read: Parsed
    names: Sequence[str]  # of all its columns
    layout: SheetLayout
    usual_decimal: str | None
    form: list[str]  # how it was read


def read_part(
    path: Path,
    sheets: Sequence[Sheet],
    keys: TableKeys,
    features: Collection[str] | None,
    prefixes: Sequence[str],
) -> Part:
    """Reads these `features`, or else every column that `keys` leaves. Without a label, keeps the others."""
    skip, keep = ListedRows("skip_rows", keys, prefixes), ListedRows("keep_rows", keys, prefixes)
    header = find_header(path, sheets, [keys.label] if keys.label else features or (), keys.columns, skip)
    names = [name or f"column {place}" for place, name in enumerate(header.names, 1)]
    parsers = {
        name: ColumnParser(keys.missing_in(name), name in keys.categorical, keys.censored.get(name))
        for name in _used(path, names, keys, features)
    }
    unused: dict[str, list[str]] = (
        {} if keys.label or features is None else {n: [] for n in names if n not in parsers}
    )
    unused |= {name: [] for name in (keys.image, keys.mask) if name}  # a path is needed as it is written
    body, strays = Body(path, header, skip), StrayRows(header, keys, skip, keep)
    require_memory(path, 8 * header.sheet.length * len(parsers))
    origins, count = [np.zeros(0, np.int64)], 0
    # `columns` may name fewer than are stored.
    for numbers, piece in body.pieces(strays.add_ragged, typed=not keys.columns):
        origins.append(numbers)
        count += len(numbers)
        require_memory(path, 4 * count * len(parsers))  # as a model's inputs, beside what is held by now
        strays.add(numbers, piece, [name not in parsers for name in names])
        for name, cells in zip(names, piece, strict=True):
            if name in parsers:
                parsers[name].add(cells)
            if name in unused:
                unused[name] += texts(cells)
    table = Rows(path, {}, np.concatenate(origins), header.sheet.unit, keys.label, unused=unused)
    read = {name: parser.finish() for name, parser in parsers.items()}
    if not (keys.label or keys.columns or keys.image or features):
        _require_a_header(path, header, read)
    if partly := {name: like for name in read if (like := header.sheet.partly_labelled.get(name))}:
        examples = listed(f"{ticked(name)} ({like})" for name, like in partly.items())
        raise SetupError(
            f"{path}: only some values have a label in {examples}. To read the numbers, set keep_codes = "
            f"[{', '.join(map(quoted, [*keys.keep_codes, *partly]))}]. Or list such a value in `missing`, or "
            "the column in `categorical`."
        )
    table = replace(table, left_out=body.left_out(table.origins.max(initial=0)))
    used = {place: name for place, name in enumerate(names) if name in read}
    refuse_unseen(table, body.layout, header.line, used, skip, keep)
    strays.refuse(table, read)
    for name in sorted((set(names) - set(header.names) - {*keys.keep, *(features or ())}) & set(read)):
        if read.pop(name)[0].present.any():
            raise SetupError(f"{path}: {name} has no name. Give it one, or set ignore = [{quoted(name)}].")
    missing = sorted({quoted(cell) for parser in parsers.values() for cell in parser.missing_as if cell})
    form = [header.sheet.form, header.note]
    form.append(f"missing values written as {' or '.join(missing)}" if missing else "")
    if shares := [ticked(name) for place, name in used.items() if place in body.layout.percent]:
        form.append(f"55% as 0.55 in {' and '.join(shares)}")
    form.append(f"without {named_rows(table.unit, body.skipped)}" if body.skipped else "")
    return Part(table, read, header.names, body.layout, header.sheet.usual_decimal, form)


def _require_a_header(path: Path, header: Header, read: Parsed) -> None:
    """With no `label` to find it by. Names are public, so a record must never pass for them."""
    for name in header.names:
        is_a_value = name in read and key_of(name) in map(key_of, read[name][0].words)
        if is_a_value or re.fullmatch(r"[-+\d.,:/ ]+", name):
            raise SetupError(
                f"{path}, {header.sheet.unit} {header.line} has {quoted(name)}, which looks like a value "
                "and not like a column's name. If the file has no header, list the names in `columns`."
            )


def _used(path: Path, names: Sequence[str], keys: TableKeys, features: Collection[str] | None) -> list[str]:
    named: dict[str, Sequence[str | None]] = {"label": [keys.label], "group": [keys.group]}
    if features is None:
        named |= {"keep": keys.keep, "categorical": keys.categorical, "dates": keys.dates}
    named["missing"] = [name for entry in keys.missing if isinstance(entry, dict) for name in entry]
    named |= {"censored": [*keys.censored], "keep_codes": keys.keep_codes}
    for key, those in named.items():
        # A test file may lack a column that is ignored.
        require_names(path, key, [n for n in those if n and (n not in keys.ignore or key == "group")], names)
    if features is None:
        return [name for name in names if name not in keys.ignore or name == keys.group]
    if lacking := sorted(set(features) - set(names)):
        raise SetupError(f"{path} lacks {listed(map(ticked, lacking))}. Add or rename columns to match.")
    wanted = {*features, keys.label, keys.group}
    return [name for name in names if name in wanted]


def require_names(path: Path, key: str, given: Collection[str], names: Collection[str]) -> None:
    for name in (name for name in given if name not in names):
        raise SetupError(printable(f"{path}: {unknown(f'column `{name}` in `{key}`', name, names)}"))
