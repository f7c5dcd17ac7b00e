"""The keys about data: a site's [datasets.NAME], and what a job sets in place of what would be agreed."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from secagg_fl.data.expressions import parse
from secagg_fl.data.names import code_of, column_name, key_of, quoted, ticked
from secagg_fl.settings import Positive, Seconds, Settings, Whole, from_numpy

LONGEST_SIDE, MOST_VOXELS = 1024, 512**3  # of an image
MOST_DERIVED = 100  # columns
_PASSWORD = re.compile(r"://[^/:]*:.*@|(?:pass(?:word|wd)|pwd)(?:=|%3d)", re.IGNORECASE | re.DOTALL)
ROWS = re.compile(r"(.+:)?(?:(hidden|struck)|([0-9]{1,12})(?:-([0-9]{1,12}))?)")  # in `skip_rows`


def _as_tuple(value: object) -> object:
    return tuple(value) if isinstance(value, list) else (value,) if isinstance(value, str) else value


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f'should be an encoding such as "cp1250" or "shift_jis", not {name!r}') from None
    return name


def _missing(given: object) -> object:
    """Each entry is a value, or a table of values by column."""
    entries = _as_tuple([given] if isinstance(given, Mapping) else given)
    if not isinstance(entries, tuple):
        return given
    return tuple(_by_column(e, "{ chol = [0] }") if isinstance(e, Mapping) else e for e in entries)


def _rows(given: object) -> object:
    entries = tuple(map(from_numpy, given if isinstance(given, list | tuple | range) else [given]))
    for entry in entries:
        match = ROWS.fullmatch(str(entry))
        if not match or (match[4] and int(match[4]) < int(match[3])):
            raise ValueError(
                f'should list lines, as in [2, "122-125", "hidden", "test:41"], not {entry!r:.80}'
            )
    return entries


def _without_password(url: str) -> str:
    if _PASSWORD.search(url):
        raise ValueError(
            "holds a password. Put it in an environment variable, and name that in `password_env`"
        )
    return url


def _parsable(text: str) -> str:
    parse(text)
    return text


def _by_name(given: object) -> object:
    if not isinstance(given, Mapping):
        return given
    _each_once(names := [column_name(str(name)) for name in given])
    if not all(0 < len(name) <= 200 for name in names):
        raise ValueError("has a name that is empty, or longer than 200 letters")
    return dict(zip(names, given.values(), strict=True))


def _codes(given: object) -> object:
    if not isinstance(given, Mapping):
        raise ValueError(f'should be like {{ M = "male", W = "female" }}, not {given!r:.80}')
    _each_once(map(key_of, given))
    return {str(old): from_numpy(new) for old, new in given.items()}


def _distinct_values(table: dict[str, str]) -> dict[str, str]:
    _each_once(table.values())
    if not all(0 < len(name) <= 200 for name in table.values()):
        raise ValueError("has a name that is empty, or longer than 200 letters")
    return table


Parsable = Annotated[str, AfterValidator(_parsable)]
Derive = Annotated[dict[str, Parsable], BeforeValidator(_by_name), Field(max_length=MOST_DERIVED)]
_Rows = Annotated[tuple[int | str, ...], BeforeValidator(_rows)]
_Cell = str | int | float
ColumnName = Annotated[str, AfterValidator(column_name)]
ColumnNames = Annotated[tuple[ColumnName, ...], BeforeValidator(_as_tuple)]
Names = Annotated[tuple[str, ...], BeforeValidator(_as_tuple)]  # of files or of sheets: one, or a list


class TableKeys(Settings):
    """How to read a table."""

    label: ColumnName | None = None
    group: ColumnName | None = None
    ignore: ColumnNames = ()
    columns: ColumnNames = ()
    categorical: ColumnNames = ()
    keep: ColumnNames = ()
    missing: Annotated[tuple[_Cell | dict[str, list[_Cell]], ...], BeforeValidator(_missing)] = ()
    skip_rows: _Rows = ()
    keep_rows: _Rows = ()
    decimal: Literal[".", ","] | None = None
    sheet: Names = ()
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    keep_codes: ColumnNames = ()
    dates: ColumnNames = ()
    date_order: Literal["dmy", "mdy"] | None = None
    censored: dict[ColumnName, Literal["limit", "half", "missing"]] = Field(default_factory=dict)
    image: ColumnName | None = None
    mask: ColumnName | None = None
    labels: ColumnNames = ()
    max_megapixels: Positive | None = None
    url: Annotated[str, AfterValidator(_without_password)] | None = None
    query: str | None = None
    password_env: str | None = None
    query_timeout: Annotated[Seconds, Field(le=86400)] | None = None

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        if bool(self.url) != bool(self.query):
            raise ValueError("needs both `url` and `query`, or neither")
        if (self.mask or self.labels) and not self.image:
            raise ValueError("has `mask` or `labels`, which are for images: name their column in `image`")
        if bool(self.label) + bool(self.labels) + bool(self.mask) > 1:
            raise ValueError("may have only one of `label`, `labels` and `mask`: remove the others")
        if self.labels and not 1 < len(set(self.labels)) == len(self.labels):
            raise ValueError("needs two or more different columns in `labels`: for one, use `label`")
        if both := [
            n for n in self.dates if n in (self.label, self.group, *self.categorical, *self.censored)
        ]:
            raise ValueError(
                f"has {ticked(both[0])} in `dates`, and as another kind of column too: remove one"
            )
        return self

    def missing_in(self, column: str) -> list[_Cell]:
        each = (entry.get(column, []) if isinstance(entry, dict) else [entry] for entry in self.missing)
        return [value for values in each for value in values]


class Source(TableKeys):
    """Where a site's dataset comes from, and how it is split."""

    train: Names = ()
    test: Names = ()
    loader: Any = None
    test_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    split_seed: Whole = 0
    rename: Annotated[dict[str, ColumnName], BeforeValidator(_by_name), AfterValidator(_distinct_values)] = (
        Field(default_factory=dict)
    )
    recode: Annotated[
        dict[str, Annotated[dict[str, _Cell | bool], BeforeValidator(_codes)]], BeforeValidator(_by_name)
    ] = Field(default_factory=dict)
    derive: Derive = Field(default_factory=dict)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = bool(self.train) + bool(self.url) + (self.loader is not None)
        if sources != 1 or (self.loader is not None and self.test):
            raise ValueError(
                "needs either `train` (with an optional `test`), `url` or `loader`, and only one"
            )
        if self.test and self.test_fraction:
            raise ValueError("has both `test` and `test_fraction`: remove one")
        if self.loader is not None and (
            others := sorted(self.model_fields_set - {"loader", "train", "test"})
        ):
            raise ValueError(f"has `{others[0]}`, which does nothing beside `loader`: remove it")
        if not self.test and any(str(row).startswith("test:") for row in (*self.skip_rows, *self.keep_rows)):
            raise ValueError("names rows of a `test` file, and has none: remove them")
        if self.label is not None and self.label in (self.group, *self.ignore):
            raise ValueError(f"has the label `{self.label}` in `group` or `ignore` too: take it out there")
        return self


def _values(given: object, example: str) -> list[Any]:
    values = [from_numpy(value) for value in given] if isinstance(given, list | tuple | range) else []
    if not values or not all(isinstance(value, str | int | float) for value in values):
        raise ValueError(f"should be like {example}, not {given!r:.80}")
    if any(not 0 < len(str(value).strip()) <= 200 for value in values):
        raise ValueError("has a value that is empty, or longer than 200 letters")
    return values


def _each_once(keys: Iterable[str]) -> None:
    if twice := [key for key, count in Counter(keys).items() if count > 1]:
        raise ValueError(f"has {quoted(twice[0])} twice (letter case does not count): remove one")


def _classes(given: object) -> object:
    if given is None:
        return None
    example = '["cat", "dog"] or { healthy = [0], disease = [1, 2] }'
    classes: list[Any] | dict[str, list[Any]]
    if isinstance(given, Mapping):
        lists = (v if isinstance(v, list | tuple | range) else [v] for v in given.values())
        classes = {
            str(n): _values(v, example) for n, v in zip(_values([*given], example), lists, strict=True)
        }
        _each_once(code_of(label) for labels in classes.values() for label in labels)
    else:
        classes = _values(given, example)
        _each_once(map(code_of, classes))
    if len(classes) < 2:
        raise ValueError("needs two classes or more")
    return classes


def _by_column(given: object, example: str) -> dict[str, list[Any]]:
    if not isinstance(given, Mapping):
        raise ValueError(f"should be like {example}, not {given!r:.80}")
    _each_once(column_name(str(name)) for name in given)
    return {column_name(str(name)): _values(values, example) for name, values in given.items()}


def _categories(given: object) -> object:
    categories = _by_column(given, '{ ward = ["east", "west"] }')
    for values in categories.values():
        _each_once(map(code_of, values))
    return categories


def _scales(given: object) -> object:
    scales = _by_column(given, "{ age = [55, 10] }")
    for name, pair in scales.items():
        are_numbers = all(type(value) in (int, float) and math.isfinite(value) for value in pair)
        if len(pair) != 2 or not are_numbers or pair[1] <= 0:
            raise ValueError(f"needs [mean, standard deviation above 0] for {ticked(name)}, not {pair!r:.80}")
    return {name: [float(value) for value in pair] for name, pair in scales.items()}


def _bounds(given: object) -> object:
    bounds = _by_column(given, "{ age = [0, 110] }")
    for name, pair in bounds.items():
        are_numbers = all(type(value) in (int, float) and abs(value) <= 1e18 for value in pair)
        if len(pair) != 2 or not are_numbers or pair[0] >= pair[1]:
            raise ValueError(f"needs [lowest, highest] for {ticked(name)}, not {pair!r:.80}")
    return {name: [float(value) for value in pair] for name, pair in bounds.items()}


def _image_size(given: object) -> object:
    if given is None:
        return None
    sides = [from_numpy(side) for side in (given if isinstance(given, list | tuple) else (given, given))]
    if len(sides) not in (2, 3) or not all(type(side) is int and 0 < side <= LONGEST_SIDE for side in sides):
        raise ValueError(
            f"should be a side, [height, width] or [depth, height, width], from 1 to {LONGEST_SIDE}, not "
            f"{given!r:.80}"
        )
    return sides


def _image_range(given: object) -> object:
    if given is None:
        return None
    ends: list[Any] = [*map(from_numpy, given)] if isinstance(given, list | tuple) else []
    are_numbers = all(type(end) in (int, float) and abs(end) < 1e38 for end in ends)
    if len(ends) != 2 or not are_numbers or ends[0] >= ends[1]:
        raise ValueError(f"should be [black, white] in rising order, such as [0, 4095], not {given!r:.80}")
    return [float(end) for end in ends]


class DataOptions(Settings):
    """A job's classes, categories and scales, and the form of its images."""

    classes: Annotated[list[Any] | dict[str, list[Any]] | None, BeforeValidator(_classes)] = None
    categories: Annotated[dict[str, list[Any]], BeforeValidator(_categories)] = Field(default_factory=dict)
    scales: Annotated[dict[str, list[float]], BeforeValidator(_scales)] = Field(default_factory=dict)
    bounds: Annotated[dict[str, list[float]], BeforeValidator(_bounds)] = Field(default_factory=dict)
    candidates: Annotated[dict[str, list[Any]], BeforeValidator(_categories)] = Field(default_factory=dict)
    picture_size: Annotated[int | list[int] | None, BeforeValidator(_image_size)] = None
    picture_mode: Literal["RGB", "L"] | None = None
    picture_range: Annotated[list[float] | None, BeforeValidator(_image_range)] = None

    @property
    def image_shape(self) -> tuple[int, ...]:
        sides = self.picture_size if isinstance(self.picture_size, list) else [64, 64]
        return (1 if self.picture_mode == "L" or (len(sides) == 3 and not self.picture_mode) else 3, *sides)
