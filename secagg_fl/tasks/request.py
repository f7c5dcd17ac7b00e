"""What the coordinator asks of the sites. Transport carries it as opaque bytes, the same for every site."""

from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import Field

from secagg_fl.model.state import TensorSpec
from secagg_fl.privacy.release import Release
from secagg_fl.settings import Name, Positive, Whole
from secagg_fl.transport.document import Document

MAX_FOLDS = 10
_Count = Annotated[int, Field(ge=0, lt=2**63)]  # Whole calls into Python, which thousands of sites would feel


class TaskKind(StrEnum):
    """The values travel. Release 0.1 knows only the first two."""

    TRAIN = "train"
    SCORE = "score"
    QUERY = "survey"
    RELAY_METRICS = "recall"
    PRECHECK = "quote"
    DRY_RUN = "trial"
    FETCH_MODEL = "show"
    DELIVER = "deliver"
    COUNT_ROWS = "count"
    COUNT_UNITS = "count units"
    NOISY_TRAIN = "noisy train"
    NOISY_STATISTICS = "noisy statistics"
    SELECT = "select"
    STUDY = "study"


class Request(Document):
    """The body of a task."""

    dataset: Name
    round: Positive
    seed: Whole
    config: dict[str, Any]
    # By site: how many rounds counted it, and the last of them. Nothing that a site sums may depend on
    # it unchecked: two tasks that differ for one site alone would show that site's own difference.
    turns: dict[str, tuple[_Count, _Count]]
    after: bytes = b""  # where sites keep state: the digest of the last train task that counted
    weighting: Literal["examples", "equal"] = "examples"
    # Tensors that follow the model's. A built-in strategy sends float32 ones, shaped like these parameters.
    broadcast_like: tuple[str, ...] = Field((), alias="controls")
    relay: bool = False  # the site is to disclose the model that it trains
    split: Literal["test", "train"] = "test"  # to score
    rounds: Whole = 0  # in all, where sites spread a job's epsilon over them, or count rows
    preprocessing: dict[str, Any] | None = Field(None, alias="recipe")
    query: dict[str, Any] | None = Field(None, alias="question")
    # For a strategy that has a LocalUpdate. Release 0.2 lacks these.
    update: Name | None = None
    update_args: dict[str, Any] | None = None
    broadcast: tuple[TensorSpec, ...] = ()
    selection: dict[str, Any] | None = None  # of the rows and columns that any task is about
    fold: tuple[Whole, Annotated[int, Field(ge=2, le=MAX_FOLDS)]] | None = None  # its place, and of how many
    # Where noise is added in the sum. The deviation is each site's, in clipping bounds.
    sample_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    deviation: Annotated[float, Field(ge=0, le=1e12)] = 0.0

    @classmethod
    def for_query(cls, dataset: str, query: dict[str, Any]) -> "Request":
        """Older sites require the fields of a training round, though no query reads them."""
        return cls(dataset=dataset, round=1, seed=0, config={}, turns={}, query=query)

    def further_releases(self) -> list[Release]:
        """What training as asked would release besides the update."""
        return [Release.OWN_MODEL] * self.relay + [Release.CUSTOM_SUMS] * (self.update is not None)
