"""The coordinator's side of comparing the sites: it learns which columns some site disagrees on."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple, Self, get_args

from secagg_fl.data import differences, samples
from secagg_fl.data.differences import Moments
from secagg_fl.data.names import LABEL, code_of, ticked
from secagg_fl.data.preprocessing import Class, Preprocessing
from secagg_fl.data.samples import TENSOR_LABEL
from secagg_fl.data.schema import Schema
from secagg_fl.queries.base import MAX_COLUMNS_ASKED, MAX_FIELDS, Cohort, batches
from secagg_fl.queries.flags import (
    TOP_CLASS,
    TOP_CODE,
    DisagreementsQuery,
    FlagsQuery,
    PairsQuery,
    Pooled,
    Trait,
    TraitsQuery,
    spoken,
)
from secagg_fl.queries.summary import MomentsQuery, TableSummary
from secagg_fl.text import listed

_CHANCE = 1e-3  # that some column seems to rise with the label at one site and to fall at another
_KINDS_OF_FILES = ("table", "pictures")


class Agreed(NamedTuple):
    """What the job, or the sums so far, have settled."""

    categories: Mapping[str, Iterable[str]]
    classes: Sequence[Class] | None
    regression: bool
    scales: Mapping[str, tuple[float, float]] = {}

    @classmethod
    def of(cls, preprocessing: Preprocessing | None, regression: bool) -> Self:
        if preprocessing is None or preprocessing.kind not in _KINDS_OF_FILES:
            return cls({}, None, regression)
        features, target = preprocessing.features, preprocessing.target_scale
        categories = {f.name: f.categories for f in features if f.categories is not None}
        scales = {f.name: f.scale for f in features if f.scale} | ({LABEL: target} if target else {})
        return cls(categories, preprocessing.classes, regression, scales)

    def to_measure(self, shared: Schema) -> list[str]:
        if shared.kind not in _KINDS_OF_FILES:
            return samples.names_for(shared)
        return [name for name in shared.columns if name not in self.categories] + [LABEL] * (not self.classes)


async def compare(
    cohort: Cohort, sites: int, shared: Schema, agreed: Agreed, pool: TableSummary
) -> list[str]:
    """The warnings. What is in `pool` is not summed again, since fewer sites might be in that sum."""
    if shared.kind == "pictures" and not shared.has_one_label:
        return []  # there is no column to compare
    label, regression = LABEL if shared.kind in _KINDS_OF_FILES else TENSOR_LABEL, agreed.regression
    measured = agreed.to_measure(shared)
    for batch in batches([name for name in measured if name not in pool.columns]):
        more = await cohort.sum(MomentsQuery(columns=batch))
        pool = more._replace(columns=pool.columns | more.columns)

    columns = {}
    for name, those in agreed.categories.items():
        count = pool.columns[name].present if name in pool.columns else 0
        columns[name] = Pooled(count=count, values=tuple(Class(name=v, labels=(code_of(v),)) for v in those))
    for name in (name for name in measured if not pool.columns[name].has_text):
        count, *_, mean, std = pool.columns[name]
        top = _top_code(mean, std, name == label and not regression)
        columns[name] = Pooled(count=count, mean=mean, std=std, top_code=top)
    if label not in columns:
        columns[label] = Pooled(values=tuple(agreed.classes or ()))
    about: dict[str, Any] = {"label": label, "classes": columns[label].values}

    # Of several classes, none is more than another.
    is_ordered = regression or (len(agreed.classes) == 2 if agreed.classes else columns[label].std <= 1)
    least = max(2, -NormalDist().inv_cdf(math.sqrt(_CHANCE / len(columns)) / sites))
    first = TraitsQuery(least=least if is_ordered else None, **about)
    for name, flags in (await _ask(cohort, first, columns)).items():
        traits = tuple(trait for trait, flag in zip(get_args(Trait), flags, strict=False) if flag)
        codes = [str(code) for code, flag in enumerate(flags[len(get_args(Trait)) :], -1) if flag]
        found = () if "quantity" in traits else tuple(Class(name=code, labels=(code,)) for code in codes)
        column = columns[name].but(traits=traits, values=columns[name].values or found)
        columns[name] = column.but(pairs=tuple(differences.pairs_to_ask(column.names)))
    together = await _ask(cohort, PairsQuery(), {name: c for name, c in columns.items() if c.pairs})
    for name, column in columns.items():
        apart = [pair for pair, met in zip(column.pairs, together.get(name, ()), strict=True) if not met]
        rivals = differences.rivals(column.names, apart, "one_only" in column.traits)
        rivals |= differences.synonyms(column.names)
        columns[name] = column.but(pairs=(), rivals=tuple(sorted(rivals)))
    if not regression:
        about["classes"] = columns[label].values

    has_order = regression or len(columns[label].values) == 2
    query = DisagreementsQuery(rows=pool.rows, least=first.least if has_order else None, **about)
    raised = await _ask(cohort, query, columns)
    second = {name: columns[name] for name, (is_sure, is_mixed) in raised.items() if is_mixed and not is_sure}
    await _ask(cohort, query.model_copy(update={"is_second": True}), second)
    flagged = [name for name in columns if any(raised[name])]
    opposed = [name for name, column in columns.items() if has_order and column.is_opposed]
    return [*_warnings(columns, flagged, opposed, label, agreed)]


def _top_code(mean: float, std: float, are_classes: bool) -> int:
    if are_classes:
        return min(max(TOP_CODE + 1, int(mean + 5 * std)), TOP_CLASS)
    return TOP_CODE if abs(mean) <= TOP_CODE and std <= TOP_CODE else -2


async def _ask(cohort: Cohort, query: FlagsQuery, columns: Mapping[str, Pooled]) -> dict[str, list[bool]]:
    flags: dict[str, list[bool]] = {}
    batch: dict[str, Pooled] = {}
    size, widest = 0, TOP_CLASS + 10
    for number, (name, pooled) in enumerate(columns.items(), 1):
        batch[name], size = pooled, size + query.width(pooled)
        if number == len(columns) or len(batch) == MAX_COLUMNS_ASKED or size + widest > MAX_FIELDS:
            asked = {"columns": tuple(batch), "pooled": tuple(batch.values())}
            flags |= await cohort.sum(query.model_copy(update=asked))
            batch, size = {}, 0
    return flags


def _warnings(
    columns: Mapping[str, Pooled], flagged: Sequence[str], opposed: Sequence[str], label: str, agreed: Agreed
) -> Iterator[str]:
    again = "Then restart that site, and begin again with a new `out`"
    for name in (name for name in flagged if columns[name].rivals):
        names = columns[name].quoted(columns[name].rivals)
        merge = ', or merge them in the job, as in classes = { no = ["no", "n"], yes = ["yes", "y"] }'
        yield (
            f"the sites disagree on {spoken(name, label)}: they seem to write one thing in different ways "
            f"({names}). Their logs say how. Have all sites write it alike"
            f"{merge * (name == LABEL and any(map(str.isalpha, names)))}. {again}"
        )
    if others := [spoken(name, label) for name in flagged if not columns[name].rivals]:
        yield (
            f"the sites disagree on {listed(others, 30)}: some site seems to have another unit, a code for "
            f'"missing" or no real values there. Its log says how. Mend it, unless that is real. {again}'
        )
    if opposed:
        suspect = "the label" if len(opposed) > 1 else "that, or the label,"
        yield (
            f"the sites disagree on {listed(map(ticked, opposed), 30)}, rising with the label at one site "
            f"and falling at another. Some site seems to code {suspect} the other way round. Each site's log "
            f"says which way it goes there: mend the one that cannot be right. {again}"
        )
    for name, (mean, std) in agreed.scales.items():
        found = Moments(c.count, c.mean, c.std) if (c := columns.get(name)) else Moments(0, 0, 0)
        # A mean of 0 is how a job leaves a column as it is.
        if mean and name not in flagged and differences.on_other_scales(found, Moments(found.n, mean, std)):
            yield (
                f"{spoken(name, label)} has {found} at the sites, but {Moments(0, mean, std)} in `scales` or "
                "`start_from`. Have the sites use that unit, or give the job `scales` in theirs"
            )
