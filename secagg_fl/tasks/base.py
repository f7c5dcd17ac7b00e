"""What every kind of task declares, is given and answers at a site."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from secagg_fl.data.datasets import Splits
from secagg_fl.data.preprocessing import Preprocessing, require_room
from secagg_fl.data.tables.columns import Array
from secagg_fl.model.global_model import ModelSpec
from secagg_fl.model.state import Flat, under
from secagg_fl.model.views import StateViews
from secagg_fl.privacy.accountant import Steps
from secagg_fl.privacy.charge import BudgetCharge
from secagg_fl.privacy.dp_sgd import PrivateGradients
from secagg_fl.privacy.release import Release
from secagg_fl.protocol.contribution import Contribution
from secagg_fl.protocol.parameters import pack
from secagg_fl.runs.site_folder import RunStore
from secagg_fl.strategies.base import LocalUpdate
from secagg_fl.studies.study import AdmittedStep
from secagg_fl.tasks.request import Request
from secagg_fl.training.task import Task
from secagg_fl.transport.blobs import Blob
from secagg_fl.transport.messages import Point

LOCAL = "local/"  # in a site's local state: the tensors of `keep_local`
_parsed = lru_cache(maxsize=4)(Preprocessing.received)  # every task repeats it, and a wide table's is slow


class ReceivedModel(NamedTuple):
    """A task's model at the site, holding the weights that came with the task."""

    spec: ModelSpec
    module: nn.Module
    views: StateViews  # of the module's tensors as they are now
    weights: Mapping[str, Flat]  # as they were received
    broadcast: Mapping[str, Tensor]
    loss: nn.Module | None = None  # the job's own


@dataclass
class TaskContext:
    """All that a site has for one task that its policy has admitted."""

    request: Request
    task: Task  # as the site's own code sees it
    allowed: Collection[Release]  # what may leave the site
    rows: Splits  # as they were read, and then selected
    whole: Splits  # before any selection
    min_category_rows: int
    charge: BudgetCharge
    store: RunStore
    folder: RunStore | None  # the same, where the site also keeps models and curves
    outbox: deque[Point] | None  # for curves that the coordinator may see
    log: logging.Logger
    relayed: dict[int, Contribution]  # by round; it lasts as long as the session
    study_step: AdmittedStep | None = None
    # These are set only for a task that needs a model.
    own_code: Callable[..., Any] | None = None  # the trainer or scorer that the job names
    own_update: type[LocalUpdate] | None = None
    model: ReceivedModel = field(init=False)
    local_round: int = field(init=False)  # from 1: how often this site has trained, this time included
    local_state: dict[str, Tensor] = field(init=False)  # as its last round left it

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        given = self.request.preprocessing
        preprocessing = None if given is None else _parsed(pack(given))
        if preprocessing and self.charge.budget:  # no row may be refused or left out
            preprocessing = preprocessing.model_copy(update={"private": True})
        return preprocessing

    @cached_property
    def tensors(self) -> Splits:
        """The rows, preprocessed as the job says."""
        if self.preprocessing and self.charge.budget:  # or the refusal would tell how many are selected
            require_room(max(len(rows) for rows in self.whole if rows is not None), self.preprocessing)
        return self.rows.prepared(self.preprocessing, self.min_category_rows)

    @property
    def people(self) -> Array | None:
        """The person of each training example, where the job's unit is one."""
        return self.tensors.people if (self.task.config.privacy or {}).get("unit") == "person" else None

    def private_gradients(self, steps: Steps) -> PrivateGradients:
        module, dataset = self.model.module, self.tensors.train
        units = self.charge.units if self.charge.budget and self.rows is not self.whole else None
        return PrivateGradients(module, dataset, self.task, steps, self.people, units)

    def own_updates(self) -> dict[str, LocalUpdate]:
        """The local update that the job names, if any, made anew."""
        name, made = self.request.update, self.own_update
        return {name: made(**self.request.update_args or {})} if name and made else {}

    def restore_local_tensors(self) -> None:
        if own := under(LOCAL, self.local_state):
            self.model.module.load_state_dict(own, strict=False)


@dataclass(frozen=True)
class Answer:
    """What a task leaves. The policy holds it against what the task declared."""

    contribution: Contribution | None = None  # leaves only inside a secure sum
    metrics: Mapping[str, float] = field(default_factory=dict)  # these two leave in the clear
    tensors: Sequence[Blob] = ()
    local_state: dict[str, Tensor] | None = None  # stays, for the site's next round
    save: Callable[[], None] | None = None  # runs while the sum is under way, and ends before the upload does


class TaskHandler(ABC):
    """A site's part in one kind of task."""

    needs_model: ClassVar[bool] = False
    needs_folder: ClassVar[bool] = False  # a site that keeps no models does not offer such a task
    trains: ClassVar[bool] = False  # or says whether it could, so it needs all that training needs
    scores: ClassVar[bool] = False  # so it needs the split and the scorer that the job names
    is_read_only: ClassVar[bool] = False  # it keeps nothing, so `check` or `stats` may ask for it
    may_release: ClassVar[Collection[Release]] = ()  # besides `releases`, where the policy allows

    @abstractmethod
    def releases(self, request: Request) -> Collection[Release]:
        """What must be allowed to leave the site, or the task is refused."""

    @abstractmethod
    def run(self, context: TaskContext) -> Answer: ...
