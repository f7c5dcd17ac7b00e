"""The keys of study.toml, and the analyses that they describe."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import Field, model_validator

from secagg_fl.coordinator.federation.federation import FederationSettings
from secagg_fl.coordinator.settings import CoordinatorSettings, OptionalPath, PathLike
from secagg_fl.data.names import column_name, keys_of, tidy
from secagg_fl.data.options import DataOptions
from secagg_fl.errors import SetupError
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.settings import (
    AS_LIST,
    AboveZero,
    Name,
    Settings,
    ZeroOrMore,
    blaming,
    read_coordinator_file,
    unknown,
)
from secagg_fl.studies.cox import Cox
from secagg_fl.studies.formula import parse_formula, parse_variable
from secagg_fl.studies.glm import Glm
from secagg_fl.studies.km import KaplanMeier
from secagg_fl.studies.study import MAX_ANALYSES, AnyAnalysis, ListedCategories, Study
from secagg_fl.studies.table1 import Table1

# It names files, so it is none that Windows reserves, nor that of the study's own.
_NAME = re.compile(r"(?!(study|con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][a-z0-9_-]{0,39}", re.I | re.ASCII)
NOT_FOR_STUDIES = ("features", "label", "missing_inputs", "min_workers", "protocol")
_Formula = Annotated[str, Field(max_length=20_000)]


class Table1Keys(Settings):
    """kind = "table1"."""

    columns: Annotated[list[Name], AS_LIST]
    by: Name | None = None

    def values(self, others: Sequence[str]) -> dict[str, Any]:
        return {"columns": [parse_variable(column) for column in self.columns], "by": self.by}


class GlmKeys(Settings):
    """kind = "glm"."""

    family: Literal["gaussian", "binomial", "poisson"]
    formula: _Formula

    def values(self, others: Sequence[str]) -> dict[str, Any]:
        if (formula := parse_formula(self.formula, others)).outcome is None:
            raise SetupError('`formula` needs an outcome, as in "disease ~ age + sex"')
        return {"family": self.family, **formula._asdict()}


class CoxKeys(Settings):
    """kind = "cox"."""

    time: Name
    event: Name
    formula: _Formula
    ridge: ZeroOrMore = 0.0

    def values(self, others: Sequence[str]) -> dict[str, Any]:
        outcomes = {column_name(self.time), column_name(self.event)}
        formula = parse_formula(self.formula, [name for name in others if name not in outcomes])
        if formula.outcome or formula.offset or any(v.column in outcomes for t in formula.terms for v in t):
            raise SetupError('`formula` takes only the predictors, as in "age + stage"')
        return self.model_dump(exclude={"formula"}) | {"terms": formula.terms}


class KmKeys(Settings):
    """kind = "km"."""

    time: Name
    event: Name
    step: AboveZero
    by: Name | None = None

    def values(self, others: Sequence[str]) -> dict[str, Any]:
        return self.model_dump()


KINDS: dict[str, tuple[type[Table1Keys | GlmKeys | CoxKeys | KmKeys], type[AnyAnalysis]]] = {
    "table1": (Table1Keys, Table1),
    "glm": (GlmKeys, Glm),
    "cox": (CoxKeys, Cox),
    "km": (KmKeys, KaplanMeier),
}


class StudySettings(FederationSettings):
    """The keys of a study, apart from the addresses."""

    analyses: Annotated[dict[str, dict[str, Any]], Field(min_length=1, max_length=MAX_ANALYSES)]
    out: OptionalPath = None
    sites: Annotated[list[Name], AS_LIST] = Field(default_factory=list)
    split: Literal["all", "train"] = "all"
    categories: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_a_study(self) -> Self:
        for key in self.model_fields_set.intersection(NOT_FOR_STUDIES):
            raise ValueError(f"`{key}` is a key of a job, and not of a study. Remove it")
        if self.sites and len(set(self.sites)) < MIN_SITES:
            raise ValueError(f"`sites` needs {MIN_SITES} names or more, for a secure sum")
        if len({name.lower() for name in self.analyses}) < len(self.analyses):
            raise ValueError("two analyses' names differ only in capitals. Rename one")
        self.study(["a", "b", "c"], ["\N{HORIZONTAL ELLIPSIS}"])  # so that mistakes show before any dial
        return self

    def study(self, sites: Sequence[str], columns: Sequence[str]) -> Study:
        """A dot in a formula stands for `columns`."""
        listed = DataOptions.checked({"categories": self.categories}).categories
        categories = [
            ListedCategories.checked({"column": name, "levels": _spelled(levels)}, "categories.")
            for name, levels in listed.items()
        ]
        analyses = [_analysis(name, keys, columns) for name, keys in self.analyses.items()]
        given = {"sites": sorted(sites), "analyses": analyses, "categories": categories}
        return Study.checked(given | {"split": self.split, "purpose": self.purpose})


def _analysis(name: str, given: Mapping[str, Any], columns: Sequence[str]) -> AnyAnalysis:
    if not _NAME.fullmatch(name):
        raise SetupError(
            f"an analysis cannot be called {name!r:.60}, since that names its files. Use up to 40 letters, "
            'digits, - and _, and not "study"'
        )
    keys = dict(given)
    if (kind := str(keys.pop("kind", ""))) not in KINDS:
        raise SetupError(unknown(f"`analyses.{name}.kind` {kind!r:.40}", kind, KINDS))
    checked = KINDS[kind][0].checked(keys, f"analyses.{name}.")
    try:
        return KINDS[kind][1].checked({"name": name, **checked.values(columns)})
    except SetupError as error:
        raise SetupError(f"`analyses.{name}`: {error}") from None


class StudyKeys(TypedDict, total=False):
    """The optional keys of study.toml as arguments of `study`. None is a key's default."""

    out: PathLike | None
    purpose: str | None
    where: str | None
    derive: Mapping[str, str] | None
    sites: Sequence[str] | None
    split: Literal["all", "train"] | None
    categories: Mapping[str, Sequence[Any]] | None
    timeout: float | None
    queue_timeout: float | None
    join_timeout: float | None
    rejoin_timeout: float | None


class StudyFile(CoordinatorSettings, StudySettings):
    """All of a study.toml."""


def read_study(path: Path) -> StudyFile:
    values = read_coordinator_file(path)
    with blaming(path):
        return StudyFile.checked(values)


def _spelled(levels: Sequence[Any]) -> list[str]:
    """Their keys, with the capitals that the study gives them."""
    texts = (tidy(level) if isinstance(level, str) else "" for level in levels)
    return [text if text.lower() == key else key for text, key in zip(texts, keys_of(levels), strict=True)]
