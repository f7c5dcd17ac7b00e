"""From the files or sheets of a table to its rows: each column's kind, and the rows that are left out."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from secagg_fl.data.names import LABEL, key_of, quoted, ticked
from secagg_fl.data.options import TableKeys
from secagg_fl.data.tables.cells import Parsed, Place, with_decimal_marks, with_kind
from secagg_fl.data.tables.columns import Array, Column, Rows
from secagg_fl.data.tables.dates import days_in
from secagg_fl.data.tables.doubts import doubts, is_rounded, rounded_codes
from secagg_fl.data.tables.layout import layout_notes
from secagg_fl.data.tables.parts import Part, require_names
from secagg_fl.errors import SetupError
from secagg_fl.text import listed


def table_of(parts: Sequence[Part], keys: TableKeys, features: Collection[str] | None) -> Rows:
    """The same as if the rows of all `parts` were in one file."""
    table, read = _stacked(parts) if parts[1:] else (parts[0].table, dict(parts[0].read))
    names = {name or f"column {n}" for part in parts for n, name in enumerate(part.names, 1)}
    require_names(table.path, "ignore", keys.ignore if features is None else (), names)
    if keys.label:
        table, read = _labelled(table, read, keys.label, keys)
    notes, forms = [], []
    if keys.group in read:
        group = read.pop(keys.group)[0]
        table = replace(table, people=_people(group, keys.group, table.place))
        notes += [rounded_codes(table, keys.group)] * is_rounded(group.numbers)
    columns = _with_kinds(read, keys, table.place)
    for name, column in ((name, column) for name, column in columns.items() if column.is_text):
        notes += _merged_spellings(table, name, column)
        notes += doubts(table, name, column, is_listed=name in keys.categorical)
    for number, part in enumerate(parts):  # each may write its numbers and dates in its own way
        rows = (
            slice(None) if table.part_of is None else slice(*table.part_of.searchsorted([number, number + 1]))
        )
        own = replace(part.table, origins=table.origins[rows], parts=table.parts)
        own = replace(own, part_of=None if table.part_of is None else table.part_of[rows])
        cells = {name: (column.take(rows), read[name][1][rows]) for name, column in columns.items()}
        numbers, marks = _numbers(cells, keys, part.usual_decimal, own.place)
        for name, values in numbers.items():
            columns[name].numbers[rows] = values
        kept = keys.keep if features is None else names
        notes += layout_notes(own, part.layout, part.names, {n: c for n, (c, _) in cells.items()}, kept)
        forms.append(
            ", ".join(filter(None, [part.form[0], "decimal commas" * ("," in marks), *part.form[1:]]))
        )
    for name in columns.keys() & keys.dates:
        columns[name] = replace(Column.of_numbers(columns[name].numbers), is_date=True)
    forms[1:] = [f"{part.table.path.name} ({form})" for part, form in zip(parts[1:], forms[1:], strict=True)]
    return replace(
        table,
        columns={LABEL if name == keys.label else name: column for name, column in columns.items()},
        form=forms[0] + f", followed by {listed(forms[1:])}" * (len(parts) > 1),
        notes=(*notes, *table.notes),
        with_gaps=frozenset(name for entry in keys.missing if isinstance(entry, dict) for name in entry),
    )


def _stacked(parts: Sequence[Part]) -> tuple[Rows, dict[str, tuple[Column, Array]]]:
    tables, names = [part.table for part in parts], dict.fromkeys(n for part in parts for n in part.read)
    files = [table.path for table in tables]
    places = [f"{p.table.path}{f', {p.form[0]}' * (files.count(p.table.path) > 1)}" for p in parts]
    for part, place in zip(parts, places, strict=True):
        if lacking := [name for name in names if name not in part.read]:
            raise SetupError(
                f"{place} lacks {listed(map(ticked, lacking))}, which another file or sheet has. Add or "
                "rename columns to match, or list them in `ignore`."
            )
    read = {}
    for name in names:
        (first, *others), forms = zip(*(part.read[name] for part in parts), strict=True)
        read[name] = first.followed_by(*others), np.concatenate(forms)
    reasons = {reason for table in tables for reason in table.left_out}
    return replace(
        tables[0],
        origins=np.concatenate([table.origins for table in tables]),
        unused={
            name: [c for t in tables for c in t.unused.get(name, [""] * len(t))] for name in tables[0].unused
        },
        left_out={why: [line for table in tables for line in table.left_out.get(why, ())] for why in reasons},
        parts=[(table.path, f"{place}, {table.unit}") for table, place in zip(tables, places, strict=True)],
        part_of=np.repeat(np.arange(len(tables), dtype=np.int32), [*map(len, tables)]),
    ), read


def _people(column: Column, name: str, place: Place) -> Array:
    if not column.present.all():
        raise SetupError(
            f"{place(int(column.present.argmin()))} has no {ticked(name)}, the `group`. Fill it in."
        )
    return column.hashes()


def _with_kinds(read: Parsed, keys: TableKeys, place: Place) -> dict[str, Column]:
    if keys.label and keys.label in map(str.lower, (label := read[keys.label][0]).words):
        row = int((label.looked_up({key_of(keys.label): 0}) == 0).argmax())
        raise SetupError(
            f"{place(row)}: the label is {quoted(keys.label)}, its column's own name. If the row repeats the "
            "header, remove it. If the file has no header, list the names in `columns`."
        )
    kinds = {name: column for name, (column, _) in read.items()}
    return kinds | {
        name: replace(column, is_text=True) if name in keys.categorical else with_kind(name, column, place)
        for name, column in kinds.items()
        if name not in keys.dates
    }


def _numbers(
    read: Parsed, keys: TableKeys, usual: str | None, place: Place
) -> tuple[dict[str, Array], set[str]]:
    """Of one part's columns of numbers and of dates; and its decimal marks."""
    numeric = {name: cells for name, cells in read.items() if not cells[0].is_text and name not in keys.dates}
    settled, marks = with_decimal_marks(numeric, keys.decimal, usual, place)
    days = {name: days_in(name, read[name][0], keys.date_order, place) for name in keys.dates if name in read}
    return {name: column.numbers for name, column in settled.items()} | days, marks


def _merged_spellings(table: Rows, name: str, column: Column) -> Iterator[str]:
    seen: dict[str, str] = {}
    for word in column.words:
        if (other := seen.setdefault(word.lower(), word)) != word:
            both = f"{quoted(other)} and {quoted(word)}"
            yield f"{table.path}: {both} in {ticked(name)} are taken to be the same"
            break


def _labelled(
    table: Rows, read: Parsed, label: str, keys: TableKeys
) -> tuple[Rows, dict[str, tuple[Column, Array]]]:
    """Before any column is judged, so that a row which is left out decides nothing."""
    column = read[label][0]
    has_label = (column if label in keys.categorical else with_kind(label, column, table.place)).present
    if has_label.all():
        return table, dict(read)
    note = f"{table.places(~has_label)}: left out, as {ticked(label)} is empty there"
    if keys.missing_in(label):
        note += ", or in `missing`. To apply that key to one column only, write missing = { COLUMN = [0] }"
    left_out = {**table.left_out, "no_label": table.origins[~has_label].tolist()}
    read = {
        name: (column.take(has_label).without_unused_words(), forms[has_label])
        for name, (column, forms) in read.items()
    }
    return replace(table.take(has_label), notes=(note,), left_out=left_out), read
