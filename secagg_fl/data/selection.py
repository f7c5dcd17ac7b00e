"""The rows and columns of a table that a job chooses: its keys, the form that travels, and applying it."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, Field, PlainValidator

from secagg_fl.data import expressions
from secagg_fl.data.expression_values import evaluate
from secagg_fl.data.expressions import Expression, Type, Types, columns_in, in_words
from secagg_fl.data.names import LABEL, ticked
from secagg_fl.data.options import MOST_DERIVED, ColumnName, ColumnNames, Derive, Parsable
from secagg_fl.data.schema import SPOKEN, Names, Schema, Text
from secagg_fl.data.tables.columns import Array, Column, LeftOut, Rows
from secagg_fl.errors import SetupError
from secagg_fl.settings import Settings, unknown
from secagg_fl.text import printable
from secagg_fl.transport.document import Document

_Checked = Annotated[Any, PlainValidator(expressions.checked)]
_Name = Annotated[Text, Field(min_length=1)]
_Purpose = Annotated[str, Field(max_length=2000)]
SELECTS_ALL = (
    "`where` leaves out no row at any site. If it should, check that its text is written as the sites write "
    "it; their logs name each text that no row has"
)
_IF_NO_COLUMN = ". Put text in 'quotes', and test for a missing value with missing(x)"


class Selection(Document):
    """As it travels. A site trusts none of it, and writes its own account of it for approval."""

    format: Literal[1] = 1
    where: _Checked | None = None
    derive: Annotated[tuple[tuple[_Name, _Checked], ...], Field(max_length=MOST_DERIVED)] = ()
    features: Names = ()  # or else all that do not give the label away
    label: _Name | None = None
    complete: bool = False  # rows that lack a feature are left out
    purpose: _Purpose = ""

    def is_a_study(self, own_label: str | None) -> bool:
        """Whether it needs approval: with these, it could single a person out."""
        return bool(self.where or self.derive or self.label not in (None, own_label))

    def sources(self, names: Collection[str]) -> set[str]:
        """The table's own columns that these come from."""
        needed = set(names)
        for name, expression in reversed(self.derive):
            needed = (needed - {name}) | set(columns_in(expression)) if name in needed else needed
        return needed

    def inputs(self, schema: Schema) -> tuple[str, ...]:
        if self.features:
            return tuple(sorted(set(self.features)))
        label = self.label or schema.label or LABEL
        told = self.sources([label]) | {schema.label or LABEL}
        names = {*schema.columns, *dict(self.derive)} - {label}
        return tuple(sorted(name for name in names if not self.sources([name]) & told))

    def giveaways(self, own_label: str | None) -> list[str]:
        """The listed features that have in them all that the label comes from."""
        told = self.sources([self.label or own_label or LABEL])
        return [name for name in self.features if told and self.sources([name]) >= told]

    def check(self, schema: Schema) -> dict[str, Type]:
        """Returns what its columns must hold, and raises SetupError for what a schema shows to be wrong."""
        if schema.kind != "table":
            raise SetupError(f"its dataset is {SPOKEN[schema.kind]}, and only a table's rows can be selected")
        known, types = {*schema.columns, *filter(None, [schema.label])}, Types(schema.dates)

        def require(key: str, names: Collection[str]) -> None:
            for name in (name for name in names if name not in known):
                said = printable(unknown(f"column {ticked(name)} in `{key}`", name, known), 2000)
                is_expression = key not in ("features", "label") and "did you mean" not in said
                raise SetupError(said.removesuffix(".") + _IF_NO_COLUMN if is_expression else said)

        for key, name, expression in self._expressions():
            require(key, list(columns_in(expression)))
            try:
                types.define(name, expression) if name else types.require(expression, "condition")
            except ValueError as error:
                raise SetupError(printable(f"`{key}` {error}", 2000)) from None
            known |= {name} - {""}
        require("features", self.features)
        require("label", [self.label] if self.label else [])
        if (label := self.label or schema.label) in self.features:
            raise SetupError(f"`features` has the label {ticked(label or '')}. Take it out")
        return types.needed

    def needed_types(self, dates: tuple[str, ...]) -> dict[str, Type]:
        """Of new rows, which may lack some columns."""
        types = Types(dates)
        for _, name, expression in self._expressions():
            with suppress(ValueError):
                types.define(name, expression)
        return types.needed

    def _expressions(self) -> Iterator[tuple[str, str, Expression]]:
        yield from ((f"derive.{name}", name, expression) for name, expression in self.derive)
        yield from [("where", "", self.where)] if self.where else []

    def applied_to(self, schema: Schema) -> Schema:
        """Of the table that it leaves."""
        dates = set(schema.dates)
        for name, (sign, first, *_) in self.derive:
            is_date = sign == "date" or (sign == "column" and first in dates)
            dates = dates | {name} if is_date else dates - {name}
        columns, label = self.inputs(schema), self.label or schema.label
        changes = {"columns": columns, "label": label, "dates": tuple(sorted(dates.intersection(columns)))}
        return schema.model_copy(update=changes) if schema.kind == "table" else schema

    def with_derived(self, rows: Rows) -> dict[str, Column]:
        """All columns by name, the label's too. New rows to predict may lack what only the label needs."""
        columns = rows.by_name
        for name, expression in self.derive:
            if columns.keys() >= set(columns_in(expression)):
                columns[name] = evaluate(expression, columns, len(rows))
        return columns

    def apply(self, rows: Rows, inputs: Collection[str]) -> Rows:
        """Each row is kept or left out by its own cells."""
        columns, label = self.with_derived(rows), self.label or rows.label_name
        kept = {name: columns[name] for name in inputs}
        kept[LABEL] = columns[label] if label else no_label(len(rows))
        tests: dict[LeftOut, Array] = {}
        if self.where:
            tests["not_selected"] = evaluate(self.where, columns, len(rows)).numbers == 1
        if label:
            tests["no_label"] = kept[LABEL].present
        if self.complete and inputs:
            tests["incomplete"] = np.all([kept[name].present for name in inputs], 0)
        stays, left_out = np.ones(len(rows), bool), {}
        for reason, passes in tests.items():
            left_out[reason] = rows.origins[stays & ~passes].tolist()
            stays &= passes
        chosen = replace(rows, columns=kept, label_name=label, left_out=left_out)
        if stays.all():
            return chosen
        chosen = chosen.take(stays)
        return replace(chosen, columns={n: c.without_unused_words() for n, c in chosen.columns.items()})

    def passed_over(self, rows: Rows) -> Rows:
        """Those that `where` leaves out."""
        if self.where is None:
            return rows.take(np.arange(0))
        return replace(rows, columns={}).take(
            evaluate(self.where, self.with_derived(rows), len(rows)).numbers != 1
        )

    def categories(self) -> dict[str, list[str]]:
        """Those of its bands, which need not be asked for."""
        return {name: expressions.band_names(e) for name, e in dict(self.derive).items() if e[0] == "bands"}

    def account(self, schema: Schema) -> Iterator[str]:
        """In words that an ethics board can read."""

        def names(columns: Collection[str]) -> str:
            return ", ".join(in_words(("column", name)) for name in columns) or "none"

        label, inputs = self.label or schema.label, self.inputs(schema)
        yield f"Purpose, as the coordinator states it: {printable(self.purpose, 2000) or 'none is stated'}"
        rows = f"those where {in_words(self.where)}" if self.where else "all"
        yield f"Rows: {rows}{'; but none that lacks an input' * self.complete}"
        yield f"Outcome: {names([label] if label else [])}"
        yield f"Inputs: {names(inputs)}"
        yield from (f"Worked out: {names([name])} is {in_words(e)}" for name, e in self.derive)
        used = self.sources(
            [*inputs, *filter(None, [label]), *(columns_in(self.where) if self.where else ())]
        )
        yield f"So it reads these columns: {names(sorted(used))}"


def no_label(rows: int) -> Column:
    return Column.of_numbers(np.full(rows, np.nan))


def _each_once(names: tuple[str, ...]) -> tuple[str, ...]:
    if twice := [name for place, name in enumerate(names) if name in names[:place]]:
        raise ValueError(f"has {ticked(twice[0])} twice. Remove one")
    return names


class SelectionKeys(Settings):
    """The keys by which a job chooses among the rows and columns of the sites' tables."""

    where: Parsable | None = None
    derive: Derive = Field(default_factory=dict)
    features: Annotated[ColumnNames, AfterValidator(_each_once)] = ()
    label: ColumnName | None = None
    missing_inputs: Literal["mean", "indicator", "complete"] = "mean"
    purpose: _Purpose = ""

    @property
    def selection(self) -> Selection | None:
        is_complete = self.missing_inputs == "complete"
        if not (self.where or self.derive or self.features or self.label or is_complete):
            return None
        return Selection.checked(
            {
                "where": expressions.parse(self.where) if self.where else None,
                "derive": tuple((name, expressions.parse(text)) for name, text in self.derive.items()),
                **{"features": self.features, "label": self.label, "complete": is_complete},
                "purpose": self.purpose,
            }
        )
