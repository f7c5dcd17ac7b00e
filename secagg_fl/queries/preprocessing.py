"""The coordinator's side of agreeing on the preprocessing, from the job's keys and from secure sums."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from secagg_fl.data.names import LABEL, are_codes, code_of, key_of, keys_of, quoted, ticked
from secagg_fl.data.options import DataOptions
from secagg_fl.data.preprocessing import MAX_CLASSES, Class, Feature, Note, Preprocessing, listed_classes
from secagg_fl.data.schema import Schema, shared_schema
from secagg_fl.errors import SetupError
from secagg_fl.queries.base import Ask, Cohort
from secagg_fl.queries.categories import common_values, example_shapes
from secagg_fl.queries.summary import ColumnSummary, TableSummary, summarise
from secagg_fl.text import listed


async def agree(
    schemas: Mapping[str, Schema], options: DataOptions, *, regression: bool, ask: Ask | None, warn: Note
) -> Preprocessing:
    """Without `ask` the data is under a privacy budget, and the preprocessing comes from the job alone."""
    shared, cohort = shared_schema(schemas, options), None if ask is None else Cohort(ask)
    if shared.kind == "table" and shared.label is None:
        raise SetupError(
            "the sites' tables have no label of their own. Name the outcome's column in `label`."
        )
    if regression and options.classes is not None:
        raise SetupError("`classes` is set, but the loss is one for regression. Change one of them.")
    for site, schema in sorted(schemas.items()):
        if extra := sorted(set(schema.columns) - set(shared.columns)):
            warn(f"{site} also has {listed(map(ticked, extra))}, which others lack, so it is not used")
    are_tensors = shared.kind in ("arrays", "other")
    if are_tensors:
        shared = await _with_shapes(shared, options, cohort)
    targets = math.prod(shared.label_shape or ())
    scales = {LABEL if name not in shared.columns else name: tuple(s) for name, s in options.scales.items()}
    classes = listed_classes(options)
    if shared.has_masks:
        classes = _of_masks(classes)
    elif shared.label_names and classes:
        raise SetupError("`classes` is set, but the sites' images have several `labels`. Remove it.")
    find_classes = not regression and classes is None and targets == 1
    if find_classes and cohort is None:
        raise SetupError(
            "the data is under a privacy budget, so its classes cannot be asked for. "
            "List them in the job, such as classes = [0, 1]."
        )
    open_columns = [name for name in shared.columns if name not in (*options.categories, *scales)]
    measured = [*open_columns, *([LABEL] if regression and targets == 1 and LABEL not in scales else [])]

    pool, values = TableSummary(0, 0, {}), {}
    if cohort is not None:
        if measured or (find_classes and not are_tensors):
            pool = await summarise(cohort, measured, options)
        text = [name for name in open_columns if pool.columns[name].has_text]
        values = await common_values(cohort, [*text, *([LABEL] if find_classes else [])])
        scales |= {
            name: _scale(name, facts, warn) for name, facts in pool.columns.items() if name not in text
        }
    elif measured:
        warn(
            f"a privacy budget forbids measuring, so {listed(ticked(n or 'label') for n in measured)} "
            "cannot be standardised, and inputs are squashed by asinh. Public `scales` will train better, "
            "or `bounds` with `statistics_epsilon`, and a column of text needs its `categories`"
        )
    if find_classes:
        classes = _numbered(values[LABEL]) if are_tensors else _named(values[LABEL], pool, warn)
    for name in (name for name, those in values.items() if are_codes(map(code_of, those))):
        warn(_about_codes(name, values[name]))
    categories = {**values, **options.categories}
    preprocessing: dict[str, Any] = {
        "kind": shared.kind,
        "features": [_feature(name, scales.get(name), categories.get(name), warn) for name in shared.columns],
        "dates": shared.dates,
        "shape": options.image_shape if shared.kind == "pictures" else shared.shape or (),
        "picture_range": options.picture_range if shared.kind == "pictures" else None,
        "label": shared.label,
        "label_names": shared.label_names,
        "has_masks": shared.has_masks,
        "classes": classes,
        "classes_are_listed": options.classes is not None,
        "targets": targets,
        "target_scale": scales.get(LABEL) if regression else None,
        "private": cohort is None,
    }
    return Preprocessing.checked(preprocessing)


async def _with_shapes(shared: Schema, options: DataOptions, cohort: Cohort | None) -> Schema:
    """Tensors are used as they are, so `classes` can only give names to their labels."""
    if isinstance(options.classes, dict) and any(
        [*map(key_of, labels)] != [str(place)] for place, labels in enumerate(options.classes.values())
    ):
        raise SetupError("`classes` can merge labels only in tables and images. List a name for each.")
    if shared.shape is not None:
        return shared
    if cohort is None:
        raise SetupError(
            "the sites' loaders are under a privacy budget, so their shape cannot be asked for. "
            'Name a model of your own, such as model = "net.py:Net".'
        )
    inputs, labels = await example_shapes(cohort)
    if len(inputs) != 1 or len({math.prod(shape) for shape in labels}) != 1:
        shapes = listed(str(list(shape)) for shape in sorted(inputs if len(inputs) != 1 else labels))
        raise SetupError(f"the sites' loaders give examples of the shapes {shapes}. Give them one shape.")
    return Schema.checked({"kind": shared.kind, "shape": min(inputs), "label_shape": min(labels)})


def _scale(name: str, facts: ColumnSummary, warn: Note) -> tuple[float, ...]:
    if facts.has_text:
        raise SetupError(
            "the label holds text at some site, but the loss is one for regression. "
            'Mend the labels, or use loss = "cross_entropy".'
        )
    if not facts.present:
        warn(f"{ticked(name or 'label')} is empty at every site")
    return facts.mean, facts.std or 1.0


def _feature(name: str, scale: Any, categories: Sequence[Any] | None, warn: Note) -> Feature:
    if categories is None:
        return Feature(name=name, scale=scale)
    if not categories:
        warn(f"no value of {ticked(name)} is common at any site, so it is not used. List its `categories`")
    return Feature(name=name, categories=tuple(keys_of(categories)))


def _about_codes(name: str, values: Sequence[str]) -> str:
    first, second = next((a, b) for a, b in pairwise(values) if key_of(a) == key_of(b))
    return (
        f"{ticked(name) if name else 'the label'} has the codes {quoted(first)} and {quoted(second)}, which "
        "are kept apart, except at a site on release 0.2. List both in the job's "
        f"`{'categories' if name else 'classes'}` if that is right, or only one if they mean the same"
    )


def _of_masks(classes: tuple[Class, ...] | None) -> tuple[Class, ...]:
    """Plain names stand for the values from 0 up, as they do for tensors."""
    are_values = [label.removeprefix("-").isdecimal() for entry in classes or () for label in entry.labels]
    if classes is None or not (all(are_values) or (not any(are_values) and len(are_values) == len(classes))):
        raise SetupError(
            "the sites' images have masks, so the job needs a loss for classes, and must list the masks' "
            "values, as in classes = [0, 255] or classes = { background = [0], liver = [1, 2] }."
        )
    if all(are_values):
        return classes
    return tuple(Class(name=entry.name, labels=(str(value),)) for value, entry in enumerate(classes))


def _numbered(labels: Sequence[str]) -> tuple[Class, ...]:
    if not labels or not all(label.isdecimal() and int(label) < MAX_CLASSES for label in labels):
        raise SetupError(
            "the sites' labels are not whole numbers from 0 up, and the loss needs classes. "
            'Mend them, or for regression use loss = "mse_loss".'
        )
    count = max(2, max(map(int, labels)) + 1)
    return tuple(Class(name=str(n), labels=(str(n),)) for n in range(count))


def _named(labels: Sequence[str], pool: TableSummary, warn: Note) -> tuple[Class, ...]:
    agreed = listed(map(quoted, labels))
    rare = f"{pool.rare_labels} of {pool.rows} rows have a class that is too rare at their site to be named"
    if len(labels) < 2 or 2 * pool.rare_labels > pool.rows:
        raise SetupError(
            f"the sites could not agree on their classes (found: {agreed}; {rare}). List them in the job, "
            'such as classes = ["cat", "dog"]. If the label is a quantity, use loss = "mse_loss".'
        )
    if pool.rare_labels:
        warn(
            f"{rare}. Unless it is one of {agreed}, they are left out. To keep them, set `classes` in the job"
        )
    return tuple(Class(name=label, labels=(code_of(label),)) for label in labels)
