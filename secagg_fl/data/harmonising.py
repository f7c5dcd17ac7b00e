"""A site's own `rename`, `recode` and `derive`, which bring its table to the consortium's names and codes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from secagg_fl.data.expression_values import absent_values, evaluate, of_another_type
from secagg_fl.data.expressions import Types, columns_in, parse
from secagg_fl.data.names import LABEL, PLAIN_NUMBER, key_of, quoted, ticked
from secagg_fl.data.options import Source
from secagg_fl.data.selection import no_label
from secagg_fl.data.tables.columns import Column, Rows
from secagg_fl.data.tables.parts import require_names
from secagg_fl.errors import SetupError
from secagg_fl.text import listed

_LISTS = ("ignore", "categorical", "keep", "keep_codes", "dates")


def as_in_the_file(source: Source) -> Source:
    """The keys to read by. They may call a column by either of its names."""
    old_names = {new: old for old, new in source.rename.items() if new not in source.rename}

    def old(name: Any) -> Any:
        return old_names.get(name, name)

    keys: dict[str, Any] = {key: tuple(map(old, getattr(source, key))) for key in _LISTS}
    used = {old(name) for text in source.derive.values() for name in columns_in(parse(text))}
    keys["keep"] += tuple(name for name in keys["ignore"] if name in used)  # dropped once they have served
    keys["ignore"] = tuple(name for name in keys["ignore"] if name not in used)
    keys["censored"] = {old(name): how for name, how in source.censored.items()}
    keys["missing"] = tuple(
        {old(n): v for n, v in e.items()} if isinstance(e, dict) else e for e in source.missing
    )
    label = None if source.label in source.derive else old(source.label)
    return source.model_copy(update=keys | {"label": label, "group": old(source.group)})


def harmonised(rows: Rows, source: Source, is_test: bool = False) -> Rows:
    """Before the split, so that a row's side does not depend on how its site wrote it."""
    read = rows.by_name
    unread = {source.rename.get(name, name) for name in (*source.ignore, source.group or "")}
    require_names(rows.path, "rename", [old for old, new in source.rename.items() if new not in unread], read)
    columns = {source.rename.get(name, name): column for name, column in read.items()}
    if len(columns) < len(read):
        twice = next(new for old, new in source.rename.items() if new in read.keys() - source.rename.keys())
        raise SetupError(f"`rename` makes a second {ticked(twice)} in {rows.path}. Choose another name.")
    notes: list[str] = []
    for given, table in source.recode.items():
        require_names(
            rows.path,
            "recode",
            [name := given if given in columns else source.rename.get(given, given)],
            columns,
        )
        if absent := [quoted(old) for old in table if key_of(old) not in columns[name].keyed()[1]]:
            notes.append(f"{rows.path}: `recode` lists {listed(absent)}, which {ticked(name)} never holds")
        columns[name] = _recoded(rows, name, columns[name], table)
    for name, text in source.derive.items():
        notes += absent_values(parse(text), columns)
        columns[name] = _derived(rows, name, text, columns)
    label = (
        source.label
        if source.label in source.derive
        else source.rename.get(own := rows.label_name or "", own)
    )
    target = columns.pop(label) if label else no_label(len(rows))
    kept = {name: column for name, column in columns.items() if name not in unread} | {LABEL: target}
    gaps = frozenset(source.rename.get(name, name) for name in rows.with_gaps)
    notes = [*rows.notes, *notes * (not is_test)]
    rows = replace(
        rows, columns=kept, label_name=label or None, with_gaps=gaps, unused={}, notes=tuple(notes)
    )
    if not label or target.present.all():
        return rows
    lost = [*rows.left_out.get("no_label", ()), *rows.origins[~target.present].tolist()]
    notes.append(f"{rows.places(~target.present)}: left out, as {ticked(label)} has no value there")
    return replace(
        rows.take(target.present), left_out={**rows.left_out, "no_label": lost}, notes=tuple(notes)
    )


def _recoded(rows: Rows, name: str, column: Column, table: Mapping[str, str | float]) -> Column:
    """A value that is not listed stays, and "" is a missing one."""
    news = {
        key_of(old): str(new).lower() if isinstance(new, bool) else str(new).strip()
        for old, new in table.items()
    }
    places, keys = column.keyed()
    is_listed = np.array([*(key in news for key in keys), False])[places]
    values = [*(news.get(key, "") for key in keys), ""]
    numbers = np.array([float(value) if PLAIN_NUMBER.fullmatch(value) else np.nan for value in values])
    words = [value for value in dict.fromkeys(news.values()) if value and not PLAIN_NUMBER.fullmatch(value)]
    codes = np.array([words.index(value) if value in words else -1 for value in values], np.int32)
    new = Column(numbers[places], codes[places], words)
    mixed = (
        column.followed_by(new).take(np.arange(len(column)) + len(column) * is_listed).without_unused_words()
    )
    is_word = mixed.codes >= 0
    # Most likely a code was forgotten, and it would become a category of its own.
    odd = (mixed.present & ~is_word & ~is_listed) if words else is_word
    if odd.any() and any(news.values()):
        row = int(odd.argmax())
        raise SetupError(
            f"{rows.place(row)}: {ticked(name)} is {quoted(column.cell(row))}, which its `recode` "
            'does not list. Add it there, with "" for a missing value.'
        )
    return replace(mixed, is_text=bool(words or mixed.words))


def _derived(rows: Rows, name: str, text: str, columns: Mapping[str, Column]) -> Column:
    expression, types = parse(text), Types(tuple(name for name, column in columns.items() if column.is_date))
    require_names(rows.path, f"derive.{name}", list(columns_in(expression)), columns)
    try:
        types.of(expression)
    except ValueError as error:
        raise SetupError(f"`derive.{name}` {error}.") from None
    if odd := of_another_type(types.needed, columns):
        holds = "text" if columns[odd].is_text else "numbers"
        raise SetupError(
            f"`derive.{name}` needs a {types.needed[odd]}, but {ticked(odd)} holds {holds}. Use `recode`."
        )
    return evaluate(expression, columns, len(rows))
