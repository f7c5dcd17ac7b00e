"""The design matrix of a regression: its columns, their pooled moments, and a site's rows of it."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import islice, product
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from secagg_fl.data.names import code_of, key_of, quoted, ticked
from secagg_fl.data.tables.columns import Array
from secagg_fl.queries import union
from secagg_fl.queries.base import batches
from secagg_fl.queries.summary import MOMENTS_WIDTH, decode_moments, limbs_of
from secagg_fl.studies.base import Analysis, AnalysisFailed, Levels, StudySites, StudyStep, StudyView, Survey
from secagg_fl.studies.formula import MAX_TERMS, Terms, Variable
from secagg_fl.text import listed

Factors = tuple[tuple[Variable, int | None], ...]  # each a number, or whether the row has that level


class Regression(Analysis):
    """An analysis of the rows that have every term, and every one of its `outcomes`."""

    terms: Terms

    @property
    @abstractmethod
    def outcomes(self) -> tuple[str, ...]:
        """The columns of numbers beside the terms."""

    def is_invalid(self, outcomes: Array) -> bool:
        return False

    @property
    def predictors(self) -> tuple[Variable, ...]:
        return tuple({variable.column: variable for term in self.terms for variable in term}.values())

    @property
    def variables(self) -> tuple[Variable, ...]:
        every = (*(Variable(name=name) for name in self.outcomes), *self.predictors)
        return tuple({variable.column: variable for variable in every}.values())


def design_columns(terms: Terms, levels: Mapping[str, Sequence[str]]) -> dict[str, Factors]:
    """By statsmodels' names. As in R, a term drops the first level where the rest of it is a term too."""
    present = {frozenset[str](), *(frozenset(variable.column for variable in term) for term in terms)}
    columns: dict[str, Factors] = {}
    for term in terms:
        choices: list[list[tuple[str, Variable, int | None]]] = []
        for variable in term:
            first = frozenset(other.column for other in term) - {variable.column} in present
            named: list[tuple[str, Variable, int | None]] = [
                (f"{variable}[{'T.' * first}{level}]", variable, place)
                for place, level in enumerate(levels.get(variable.column, ()))
            ]
            choices.append(named[first:] if variable.column in levels else [(str(variable), variable, None)])
        for chosen in islice(product(*choices), MAX_TERMS + 1):
            columns[":".join(name for name, *_ in chosen)] = tuple((v, place) for _, v, place in chosen)
    return columns


def design_matrix(columns: Mapping[str, Factors], values: Mapping[str, Array], rows: int) -> Array:
    """A row for each column of the design. `values` has each variable's numbers, or its levels' places."""
    x = np.ones((len(columns), rows))
    for row, factors in zip(x, columns.values(), strict=True):
        for variable, level in factors:
            row *= values[variable.column] if level is None else values[variable.column] == level
    return x


def values_of(view: StudyView, predictors: Sequence[Variable], levels: Levels) -> dict[str, Array]:
    """NaN where a value is missing, or is none of the levels."""
    values = {}
    for variable in predictors:
        if variable.column in levels:
            codes = view.codes(variable, levels[variable.column])
            values[variable.column] = np.where(codes < 0, np.nan, codes)
        else:
            values[variable.column] = view.numbers(variable.name)
    return values


class Complete(NamedTuple):
    """A site's rows that have all that a regression needs."""

    x: Array
    outcomes: Array
    values: dict[str, Array]


def complete_rows(view: StudyView, analysis: Regression, levels: Levels) -> Complete:
    values = values_of(view, analysis.predictors, levels)
    outcomes = np.array([view.numbers(name) for name in analysis.outcomes])
    keep = ~np.any([np.isnan(each) for each in (*outcomes, *values.values())], axis=0)
    view.require(keep)
    if not keep.all():
        values, outcomes = {name: each[keep] for name, each in values.items()}, outcomes[:, keep]
    x = design_matrix(design_columns(analysis.terms, levels), values, int(keep.sum()))
    return Complete(x, outcomes, values)


class Design(NamedTuple):
    """The pooled design. `mean` and `sd` are of its columns, and then of the outcomes."""

    rows: int
    levels: dict[str, tuple[str, ...]]
    names: list[str]
    mean: Array
    sd: Array  # dividing by the rows
    counts: dict[str, list[int]]  # of each level
    is_invalid: bool
    has_unlisted: list[str]  # the columns with a value that is none of their levels

    def warnings(self) -> list[str]:
        return [
            f"rows are left out whose {ticked(column)} is a category that is rare at every site, or is not "
            "listed. To keep them, list every category under `categories`"
            for column in self.has_unlisted
        ]


class DesignStep(StudyStep[Design]):
    """What it takes to centre and scale the design."""

    topic = "design"
    what = "the number of complete rows, each category's count, and each term's and outcome's mean and spread"
    levels: Annotated[Levels, Field(max_length=MAX_TERMS)] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _of_its_predictors(cls, values: dict[str, object]) -> dict[str, object]:
        analysis, levels = values["analysis"], values.get("levels", {})
        assert isinstance(analysis, Regression)
        if isinstance(levels, dict) and not {v.column for v in analysis.predictors}.issuperset(levels):
            raise ValueError("has levels for a column that is not a term")
        return values

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if len(self.names) > MAX_TERMS:
            raise ValueError(f"has more than {MAX_TERMS} coefficients")
        return self

    @property
    def names(self) -> list[str]:
        return list(design_columns(self.analysis.terms, self.levels))

    @property
    def size(self) -> int:
        moments = MOMENTS_WIDTH * (len(self.names) + len(self.analysis.outcomes))
        return 2 + sum(1 + len(levels) for levels in self.levels.values()) + moments

    def at_site(self, view: StudyView) -> list[int]:
        x, outcomes, values = complete_rows(view, self.analysis, self.levels)
        numbers = [x.shape[1], union.blinded_flag(self.analysis.is_invalid(outcomes))]
        variables = {variable.column: variable for variable in self.analysis.predictors}
        for name, levels in self.levels.items():
            unlisted = view.column(name).present & (view.codes(variables[name], levels) < 0)
            numbers.append(union.blinded_flag(bool(unlisted.any())))
            numbers += np.bincount(values[name].astype(int), minlength=len(levels)).tolist()
        for each in (*x, *outcomes):
            numbers += moments_of(each)
        return numbers

    def decode(self, total: Sequence[int]) -> Design:
        rows, invalid, *rest = total
        numbers, counts, unlisted = iter(rest), {}, []
        for name, levels in self.levels.items():
            unlisted += [name] * union.any_flag(next(numbers))
            counts[name] = list(islice(numbers, len(levels)))
        mean, sd = np.array([decode_moments(limbs, rows) for limbs in batches([*numbers], MOMENTS_WIDTH)]).T
        return Design(
            rows, dict(self.levels), self.names, mean, sd, counts, union.any_flag(invalid), unlisted
        )


def moments_of(numbers: Array) -> list[int]:
    """The sum and the sum of squares. They are taken about the first number, so a constant has no spread."""
    first = float(numbers[0]) if len(numbers) else 0.0
    rest, origin = numbers - first, Fraction(first)
    total, squares = Fraction(float(rest.sum())), Fraction(float(rest @ rest))
    squares += 2 * origin * total + len(numbers) * origin**2
    return [*limbs_of(total + len(numbers) * origin), *limbs_of(squares)]


async def measure(sites: StudySites, analysis: Regression, survey: Survey) -> Design:
    """Each reference level comes first, and a level that no complete row has is dropped."""
    levels = {v.column: survey.levels[v.column] for v in analysis.predictors if v.column in survey.levels}
    unlisted = None
    while True:
        for variable in analysis.predictors:
            if variable.column in levels:
                levels[variable.column] = _reference_first(variable, levels[variable.column])
        if len(design_columns(analysis.terms, levels)) > MAX_TERMS:
            raise AnalysisFailed(
                f"it has more than {MAX_TERMS} coefficients. Merge categories, or drop terms."
            )
        design = await sites.sum(DesignStep(analysis=analysis, levels=levels))
        unlisted = design.has_unlisted if unlisted is None else unlisted  # before any is dropped
        if all(map(all, design.counts.values())):
            break
        for name, counts in design.counts.items():
            levels[name] = tuple(level for level, count in zip(levels[name], counts, strict=True) if count)
    for name, mean, sd in zip(design.names, design.mean, design.sd, strict=False):
        if math.isclose(mean + sd, mean, rel_tol=1e-14):
            raise AnalysisFailed(f"the term {ticked(name)} is the same in every complete row. Leave it out.")
    return design._replace(has_unlisted=unlisted)


def _reference_first(variable: Variable, levels: tuple[str, ...]) -> tuple[str, ...]:
    if len(levels) < 2:
        raise AnalysisFailed(f"{ticked(variable.name)} has one category in the complete rows. Leave it out.")
    if (given := variable.reference) is None:
        return levels
    by_code = {code_of(level): level for level in levels}
    if (reference := by_code.get(code_of(given), by_code.get(key_of(given)))) is None:
        raise AnalysisFailed(
            f"the reference {quoted(given)} is not a category of {ticked(variable.name)} in the complete "
            f"rows. Choose one of {listed(map(quoted, levels))}."
        )
    return (reference, *(level for level in levels if level != reference))
