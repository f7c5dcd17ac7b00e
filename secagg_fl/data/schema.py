"""The public facts about a site's dataset, and which sites do not fit the others."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from secagg_fl.data.names import ticked
from secagg_fl.data.options import DataOptions
from secagg_fl.errors import JobError, SetupError
from secagg_fl.settings import unknown
from secagg_fl.text import by_reason, listed, printable
from secagg_fl.transport.document import Document

MAX_COLUMNS = 50_000
Text = Annotated[str, Field(max_length=200)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Shape = Annotated[tuple[Annotated[int, Field(ge=0, lt=2**31)], ...], Field(max_length=16)]
Names = Annotated[tuple[Text, ...], Field(max_length=MAX_COLUMNS)]
# They travel only where they are used.
NEWER_KEYS = ("picture_range", "dates", "label_names", "has_masks", "indicators", "selection")
Kind = Literal["arrays", "table", "pictures", "other"]
_T = TypeVar("_T", str, tuple[int, ...])
SPOKEN = {"arrays": "tensors", "other": "tensors", "table": "a table", "pictures": "a folder of images"}


class Schema(Document):
    """Nothing here depends on how many rows there are, or on what they hold."""

    kind: Kind
    columns: Annotated[tuple[Annotated[Text, Field(min_length=1)], ...], Field(max_length=MAX_COLUMNS)] = ()
    label: Text | None = None
    shape: Shape | None = None  # of one input, where no preprocessing decides it
    label_shape: Shape | None = None
    has_test: bool = False
    dates: Names = ()  # the columns that the site's keys declare as dates
    label_names: Names = ()  # of images that have several labels
    has_masks: bool = False

    @property
    def has_one_label(self) -> bool:
        is_labelled = self.kind != "table" or self.label is not None
        return is_labelled and not self.has_masks and math.prod(self.label_shape or ()) == 1

    @property
    def target(self) -> str:
        return spoken_target(self.label_names, self.has_masks)

    def to_plain(self) -> dict[str, Any]:
        """Release 0.2 refuses a key that it does not know, even an empty one."""
        return {key: value for key, value in super().to_plain().items() if value or key not in NEWER_KEYS}


def spoken_target(label_names: Sequence[str], has_masks: bool) -> str:
    several = f"the labels {', '.join(map(ticked, label_names))}"
    return "masks" if has_masks else several if label_names else "one label"


def _commonest(values: Iterable[_T | None]) -> _T | None:
    counts = Counter(value for value in values if value is not None)
    return max(sorted(counts), key=counts.__getitem__, default=None)


def odd_ones(schemas: Mapping[str, Schema]) -> dict[str, str]:
    """A column is needed if half of the sites have it. A site with further columns still fits."""
    usual = _commonest(SPOKEN[schema.kind] for schema in schemas.values())
    odd = {
        site: f"its dataset is {SPOKEN[schema.kind]}, where the others have {usual}; check its `train`"
        for site, schema in schemas.items()
        if SPOKEN[schema.kind] != usual
    }
    alike = {site: schema for site, schema in schemas.items() if site not in odd}
    holders = Counter(name for schema in alike.values() for name in set(schema.columns))
    needed = {name for name, count in holders.items() if 2 * count >= len(alike)}
    shape = _commonest(schema.shape for schema in alike.values())
    target = _commonest(schema.target for schema in alike.values())
    dates = {name for schema in alike.values() for name in schema.dates}
    for site, schema in alike.items():
        if lacking := sorted(needed.difference(schema.columns)):
            own = sorted(set(schema.columns) - needed)
            odd[site] = (
                f"its table lacks the column{'s' * (len(lacking) > 1)} {listed(map(ticked, lacking))}"
                + (f" (and has {listed(map(ticked, own))})" if own else "")
                + "; add or rename there, or add to `ignore` at the other sites, or list the job's `features`"
            )
        elif schema.kind == "table" and schema.label is None and any(s.label for s in alike.values()):
            odd[site] = "its table has no `label`, and the others' have; set one there, or in the job"
        elif schema.target != target:
            odd[site] = f"its images have {schema.target}, and the others' have {target}; give them the same"
        elif plain := sorted(dates.intersection(schema.columns).difference(schema.dates)):
            odd[site] = f"other sites read {listed(map(ticked, plain))} as dates; list that in `dates` there"
        elif shape is not None and schema.shape not in (None, shape):
            odd[site] = (
                f"its examples have the shape {list(schema.shape or ())}, and those of the others "
                f"{list(shape)}; save them in that shape"
            )
    return odd | label_clashes(alike)


def label_clashes(schemas: Mapping[str, Schema]) -> dict[str, str]:
    """The sites whose label is an input elsewhere, or that have the usual label as an input."""
    usual = _commonest(schema.label for schema in schemas.values())
    inputs = {name for schema in schemas.values() if schema.label == usual for name in schema.columns}
    return {
        site: f"its `label` is {ticked(schema.label)}, where others have {ticked(usual)}, and "
        f"{ticked(usual if usual in schema.columns else schema.label)} is an input at some site; "
        "give every site the same `label`"
        for site, schema in schemas.items()
        if usual and schema.label and schema.label != usual
        if schema.label in inputs or usual in schema.columns
    }


def other_labels(schemas: Mapping[str, Schema]) -> list[str]:
    """A warning, if the sites' labels have different names."""
    labels = {site: ticked(schema.label) for site, schema in schemas.items() if schema.label}
    sites = {label: listed((s for s in sorted(labels) if labels[s] == label), 5) for label in labels.values()}
    text = (
        f"the sites disagree on `label`: it is {'; '.join(f'{n} at {sites[n]}' for n in sorted(sites))}. "
        "If these are different outcomes, correct `label` there. If they are one, name the column alike"
    )
    return [text] * (len(sites) > 1)


def shared_schema(schemas: Mapping[str, Schema], options: DataOptions) -> Schema:
    """What all the sites have, checked against the job's keys."""
    if not schemas:
        raise JobError("no site has described its dataset. Check that the sites are up and have it.")
    if odd := odd_ones(schemas):
        raise SetupError(f"the sites' datasets do not fit together:{by_reason(odd)}")
    each = list(schemas.values())
    shared = Schema(
        kind=min(schema.kind for schema in each),
        columns=tuple(sorted(set(each[0].columns).intersection(*(schema.columns for schema in each)))),
        label=_commonest(schema.label for schema in each),
        shape=_commonest(schema.shape for schema in each),
        label_shape=_commonest(schema.label_shape for schema in each),
        dates=tuple(sorted(set(each[0].dates).intersection(*(schema.dates for schema in each)))),
        label_names=each[0].label_names,
        has_masks=each[0].has_masks,
    )
    if shared.kind == "table" and not shared.columns:
        raise SetupError("the sites' tables have no column in common. Give them the same header.")
    inputs, numbers = shared.columns, (*shared.columns, shared.label or "label")
    known = {"categories": inputs, "scales": numbers, "bounds": numbers, "candidates": inputs}
    for key, names in known.items():
        for name in getattr(options, key):
            if name not in names:
                what = f"column `{name}` in `{key}`"
                raise SetupError(printable(unknown(what, name, names) if names else f"no site has a {what}"))
    for one, other in combinations(known, 2):
        if both := sorted(getattr(options, one).keys() & getattr(options, other).keys()):
            raise SetupError(f"{ticked(both[0])} is in both `{one}` and `{other}`. Remove one.")
    return shared
