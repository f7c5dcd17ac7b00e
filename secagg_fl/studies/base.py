"""What an analysis is, what one of its steps may see at a site, and how it learns what the columns hold."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import Field, model_validator

from secagg_fl.data.datasets import Splits
from secagg_fl.data.names import LABEL, code_of, column_name, ticked
from secagg_fl.data.schema import Text
from secagg_fl.data.tables.columns import Array, Column
from secagg_fl.errors import JobError
from secagg_fl.privacy.release import Release
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.queries import union
from secagg_fl.queries.base import Query, TableView, batches
from secagg_fl.queries.categories import ValuesQuery, in_key_order
from secagg_fl.studies.formula import Variable
from secagg_fl.transport.document import Document

MAX_LEVELS = 100
SMALL = 5  # no count from 1 to one less than this is published
BINARY: tuple[str, ...] = ("0", "1")
Levels = dict[Text, Annotated[tuple[Text, ...], Field(max_length=MAX_LEVELS)]]  # by column
Groups = Annotated[tuple[Text, ...], Field(min_length=1, max_length=MAX_LEVELS)]  # the categories of `by`
Findings = dict[str, Any]
_T = TypeVar("_T")


class AnalysisFailed(JobError):
    """The rows do not bear this analysis. The study goes on with its others."""


class StudyView(TableView):
    """A site's rows, in which the label goes by its own name."""

    def __init__(self, splits: Splits, all_rows: bool, min_rows: int, fewest: int, listed: Levels) -> None:
        super().__init__(splits, all_rows, min_rows)
        self.splits, self._fewest, self._listed = splits, fewest, listed
        self.split_names = ("train", "test") if all_rows else ("train",)
        self._kept: tuple[Hashable, Any] = None, None

    def column(self, name: str) -> Column:
        name = column_name(name)
        is_label = name not in self.train.columns and name == column_name(self.train.label_name or "")
        return super().column(LABEL if is_label else name)

    def numbers(self, name: str) -> Array:
        """NaN where it is missing. A number among text enters no sum."""
        column = self.column(name)
        return np.full(len(column), np.nan) if column.is_text else column.numbers

    def codes(self, variable: Variable, levels: Sequence[str]) -> Array:
        """Each row's place among `levels`, or -1. A quantity has none, whatever the coordinator lists."""
        column = self.column(variable.name)
        if not (variable.categorical or column.is_text):
            return np.full(len(column), -1)
        approved = self._listed.get(variable.column, levels)  # so that no other can be guessed
        return column.looked_up({code_of(v): n if v in approved else -1 for n, v in enumerate(levels)})

    def of(self, splits: Splits) -> "StudyView":
        return StudyView(splits, False, self.min_rows, self._fewest, self._listed)

    def require(self, used: Array) -> None:
        """A site with next to no rows, or people, would look like a member of the sum and hide nobody."""
        rows = int(used.sum()) if self._people is None else len(np.unique(self._people[used]))
        if rows < self._fewest:
            raise Refusal(Code.FEW_COMPLETE_ROWS, detail=f"It has {rows}, and `min_rows` is {self._fewest}.")

    def kept(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """The steps of one fit share their design matrix."""
        if self._kept[0] != key:
            self._kept = None, None  # so that two are never held at once
            self._kept = key, make()
        return self._kept[1]  # type: ignore[no-any-return]


class Analysis(Document):
    """One table under [analyses], as the sites' operators approve it."""

    steps: ClassVar[tuple[type["StudyStep[Any]"], ...]]  # all that a coordinator may ask for it
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,39}$")]

    @property
    @abstractmethod
    def variables(self) -> tuple[Variable, ...]:
        """Every column that it reads."""

    @abstractmethod
    def describe(self) -> str:
        """In words, for an ethics board and the audit log."""

    @abstractmethod
    async def run(self, sites: "StudySites") -> Findings:
        """The coordinator's part. Raises AnalysisFailed."""


class StudyStep(Query[_T]):
    """One sum of an analysis. Its site takes `analysis` and `all_rows` from the study that it approved."""

    what: ClassVar[str]  # that it releases, for the audit log
    analysis: Any = Field(exclude=True)

    @property
    def releases(self) -> Release:
        return Release.STUDY

    @abstractmethod
    def at_site(self, view: StudyView) -> Sequence[int]: ...

    def compute(self, view: TableView) -> Sequence[int]:
        assert isinstance(view, StudyView)  # which only an approved study gets
        return self.at_site(view)

    def to_plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"all_rows"}, exclude_defaults=True)

    @classmethod
    def checked(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        return super(Query, cls).checked(values, prefix)

    @model_validator(mode="before")
    @classmethod
    def _levels_as_tuples(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(levels := values.get("levels"), dict):
            return values | {"levels": {k: tuple(v) if isinstance(v, list) else v for k, v in levels.items()}}
        return values


class Content(NamedTuple):
    """What a column holds, at some site."""

    has_text: bool
    has_numbers: bool
    is_binary: bool  # no number but 0 and 1


class ContentStep(StudyStep[tuple[int, dict[str, Content]]]):
    """The rows, and flags whose sums show neither which sites raised them nor how many did."""

    topic = "content"
    what = "the number of rows, and whether each column holds text, only 0 and 1, or other numbers"

    @property
    def size(self) -> int:
        return 1 + 3 * len(self.analysis.variables)

    def at_site(self, view: StudyView) -> list[int]:
        view.require(np.ones(view.rows, bool))
        flags = []
        for column in (view.column(variable.name) for variable in self.analysis.variables):
            has_any, numbers = bool(column.present.any()), column.numbers
            has_others = not column.is_text and (column.present & (numbers != 0) & (numbers != 1)).any()
            flags += [has_any and column.is_text, has_any and not column.is_text, bool(has_others)]
        return [view.rows, *map(union.blinded_flag, flags)]

    def decode(self, total: Sequence[int]) -> tuple[int, dict[str, Content]]:
        flags = batches([*map(union.any_flag, total[1:])], 3)
        each = zip(self.analysis.variables, flags, strict=True)
        return total[0], {v.column: Content(text, numbers, not other) for v, (text, numbers, other) in each}


class LevelsStep(StudyStep[list[tuple[int, str]] | None]):
    """The categories that are common at some site, by the place of their variable."""

    topic = "levels"
    what = "the names of the categories that enough of its rows hold"
    cells: Annotated[int, Field(ge=union.PLACES, multiple_of=union.PLACES)] = 64

    @property
    def size(self) -> int:
        return self.cells * union.WIDTH

    def at_site(self, view: StudyView) -> list[int]:
        entries = (
            place.to_bytes(2) + value.encode()
            for place, variable in enumerate(self.analysis.variables)
            if variable.categorical or view.column(variable.name).is_text
            for value in view.common_values(variable.column, spelled=True)
        )
        return union.encode(entries, self.cells)

    def decode(self, total: Sequence[int]) -> list[tuple[int, str]] | None:
        return ValuesQuery().decode(total)


class FlowStep(StudyStep[tuple[int, bool]]):
    """The rows that `where` passes over, and whether some site left others out as it read them."""

    topic = "flow"
    what = "the number of rows that are not selected, and whether others were left out on reading"

    @property
    def size(self) -> int:
        return 2

    def at_site(self, view: StudyView) -> list[int]:
        parts = (view.splits.left_out.get(split, {}) for split in view.split_names)
        left_out = sum(map(Counter, parts), Counter[str]())
        return [left_out.pop("not_selected", 0), union.blinded_flag(bool(left_out))]

    def decode(self, total: Sequence[int]) -> tuple[int, bool]:
        return total[0], union.any_flag(total[1])


COMMON_STEPS = (FlowStep, ContentStep, LevelsStep)


class Survey(NamedTuple):
    """What an analysis knows of its columns before it begins."""

    rows: int
    content: dict[str, Content]
    levels: dict[str, tuple[str, ...]]  # of the categorical ones

    def groups(self, by: str | None) -> tuple[str, ...]:
        return self.levels[column_name(by)] if by else ("all",)

    def require_numbers(self, name: str, *, binary: bool = False) -> None:
        content = self.content[column_name(name)]
        if content.has_text or (binary and not content.is_binary):
            raise AnalysisFailed(
                f"{ticked(name)} must hold {'only 0 and 1' if binary else 'numbers'}, and does not. "
                'Make such a column with `derive`, as in derive = { case = "grade > 0" }.'
            )


class StudySites(NamedTuple):
    """The sites of a study, as an analysis asks them."""

    ask: Callable[[StudyStep[Any]], Awaitable[Sequence[int]]]
    categories: Mapping[str, tuple[str, ...]]  # that the study lists, by column
    has_test_rows: bool  # that the study keeps apart

    async def sum(self, step: StudyStep[_T]) -> _T:
        return step.decode(await self.ask(step))

    async def survey(self, analysis: Analysis) -> Survey:
        rows, content = await self.sum(ContentStep(analysis=analysis))
        for variable in analysis.variables:
            has_text, has_numbers, _ = content[variable.column]
            if not (has_text or has_numbers):
                raise AnalysisFailed(f"{ticked(variable.name)} is missing in every row. Leave it out.")
            if has_text and has_numbers and not variable.categorical:
                raise AnalysisFailed(
                    f"{ticked(variable.name)} holds text at some sites and numbers at others. Have all "
                    f"sites write it alike, or use {ticked(f'C({variable.name})')} if all are categories."
                )
        wanted = [v.column for v in analysis.variables if v.categorical or content[v.column].has_text]
        levels = {c: BINARY for c in wanted if content[c].is_binary and not content[c].has_text}
        levels |= {column: self.categories[column] for column in wanted if column in self.categories}
        if unlisted := [column for column in wanted if column not in levels]:
            levels |= await self._levels(analysis, unlisted)
        return Survey(rows, content, levels)

    async def _levels(self, analysis: Analysis, columns: list[str]) -> dict[str, tuple[str, ...]]:
        for cells in (64, 400, 2000):
            if (entries := await self.sum(LevelsStep(analysis=analysis, cells=cells))) is not None:
                break
        else:
            raise AnalysisFailed("its columns have too many categories. List them under `categories`.")
        levels = {}
        for place, variable in enumerate(analysis.variables):
            found = in_key_order(
                {code_of(value): value for at, value in sorted(entries)[::-1] if at == place}
            )
            if variable.column in columns:
                if not 0 < len(found) <= MAX_LEVELS:
                    raise AnalysisFailed(
                        f"{ticked(variable.name)} has {len(found)} categories that are common at some site, "
                        f"and needs from 1 to {MAX_LEVELS}. List them under `categories`, or leave it out."
                    )
                levels[variable.column] = tuple(found)
        return levels


def groups_of(view: StudyView, by: str | None, groups: Sequence[str]) -> Array:
    """Each row's group, or -1. Without `by`, all are in one."""
    return view.codes(Variable(name=by, categorical=True), groups) if by else np.zeros(view.rows, int)


def large_groups(
    by: str | None, groups: Sequence[str], sizes: Array, has_ungrouped: bool
) -> tuple[list[str], list[int], list[str]]:
    """The names to publish, with "all" first; those groups' places; and warnings of rows left out."""
    if not (kept := np.flatnonzero(sizes >= SMALL).tolist()):
        raise AnalysisFailed(f"no group has {SMALL} rows. Choose another `by`.")
    if by is None:
        return ["all"], kept, []
    names = [f"{by} = {name}" if name.lower() == "all" else name for name in (groups[n] for n in kept)]
    small = f"a group of {ticked(by)} has fewer than {SMALL} rows, and is left out of every figure"
    ungrouped = (
        f"rows are left out of every figure whose {ticked(by)} is missing, is rare at every site, or is not "
        "listed. To keep a rare group, list every category under `categories`"
    )
    has_small = bool(sizes.sum() > sizes[kept].sum())
    return ["all", *names], kept, [ungrouped] * has_ungrouped + [small] * has_small
