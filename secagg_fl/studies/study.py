"""A study as it travels: all that a site's operator approves, beside the selection of rows."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from secagg_fl.data.schema import Text
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.settings import Name, Whole
from secagg_fl.studies.base import COMMON_STEPS, MAX_LEVELS, StudyStep, StudyView
from secagg_fl.studies.cox import Cox
from secagg_fl.studies.glm import Glm
from secagg_fl.studies.km import KaplanMeier
from secagg_fl.studies.table1 import Table1
from secagg_fl.text import printable
from secagg_fl.transport.document import Document

MAX_ANALYSES = 50
AnyAnalysis = Annotated[Table1 | Glm | Cox | KaplanMeier, Field(discriminator="kind")]


class ListedCategories(Document):
    """The only categories of a column that the sites count. They count them however rare."""

    column: Name
    levels: Annotated[tuple[Text, ...], Field(min_length=1, max_length=MAX_LEVELS)]


class Study(Document):
    """Its `sites` are part of it, so the same analyses over other sites are another study."""

    format: Literal[1] = 1
    sites: Annotated[tuple[Name, ...], Field(min_length=MIN_SITES, max_length=2000)]
    analyses: Annotated[tuple[AnyAnalysis, ...], Field(min_length=1, max_length=MAX_ANALYSES)]
    categories: Annotated[tuple[ListedCategories, ...], Field(max_length=1000)] = ()
    split: Literal["all", "train"] = "all"
    purpose: Annotated[str, Field(max_length=2000)] = ""

    @property
    def columns(self) -> set[str]:
        return {variable.column for analysis in self.analyses for variable in analysis.variables}

    @property
    def listed(self) -> dict[str, tuple[str, ...]]:
        return {entry.column: entry.levels for entry in self.categories}

    def account(self) -> Iterator[str]:
        """In words that an ethics board can read. No line is cut short, and none can pass for another."""
        lines = [f"Sites in every sum: {', '.join(self.sites)}"]
        lines += ["Only the training rows are analysed."] * (self.split == "train")
        lines += [f"Summed for every analysis: {step.what}" for step in COMMON_STEPS]
        for analysis in self.analyses:
            lines.append(f"Analysis {analysis.name}: {analysis.describe()}")
            lines += [f"  summed: {step.what}" for step in analysis.steps if step not in COMMON_STEPS]
        lines += [f"Categories of {c.column}, however rare: {', '.join(c.levels)}" for c in self.categories]
        for line in (printable(line, len(line)) for line in lines):
            yield from (f"{'    ' * bool(at)}{line[at : at + 2000]}" for at in range(0, len(line), 2000))


class StudyTask(Document):
    """One step of one of a study's analyses. With no `topic`, it only asks whether the site takes part."""

    study: Study
    analysis: Whole = 0
    topic: Text = ""
    parameters: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def of(cls, study: Study, step: StudyStep[Any]) -> "StudyTask":
        place = study.analyses.index(step.analysis)
        return cls(study=study, analysis=place, topic=step.topic, parameters=step.to_plain())

    def step(self) -> StudyStep[Any] | None:
        """At a site. Only the parameters are the coordinator's to choose."""
        if not self.topic:
            return None
        for analysis in self.study.analyses[self.analysis : self.analysis + 1]:
            for kind in (kind for kind in analysis.steps if kind.topic == self.topic):
                return kind.received(self.parameters | {"analysis": analysis})
        raise Refusal(Code.MALFORMED, detail="The study has no such step.")


class AdmittedStep(NamedTuple):
    """A StudyTask that its site has approved, counted and recorded."""

    step: StudyStep[Any] | None
    view: StudyView
    sites: frozenset[str]
