"""The runs that a site serves, and the queue in which their tasks take turns.

Tasks queue, and not whole jobs, so two jobs that reach the sites in different orders never wait for each
other. Only a site's own trainer is kept for a whole job, since it may remember things between rounds.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

from pydantic import BaseModel

from secagg_fl.settings import Name, Positive
from secagg_fl.status import JobStatus, Pace
from secagg_fl.tasks.base import TaskHandler
from secagg_fl.tasks.request import TaskKind
from secagg_fl.transport.blobs import BlobStore
from secagg_fl.transport.link import Link
from secagg_fl.transport.messages import RunTask, Unreadable, unpack
from secagg_fl.worker.site import Site

IDLE = "waiting for the coordinator"
_NEXT_STEP_SECONDS = 3.0  # training waits so long for the next step of a study or a check,
_ALL_STEPS_SECONDS = 300.0  # and so long for all of them
_RELINK_SECONDS = 10.0  # a job keeps the trainer so long without a link
_PHASES: dict[str, str] = {
    TaskKind.TRAIN: "training",
    TaskKind.NOISY_TRAIN: "training",
    TaskKind.SCORE: "scoring",
    TaskKind.DRY_RUN: "trying a batch",
    TaskKind.DELIVER: "saving the model",
    TaskKind.STUDY: "computing a step of a study",
}


class _About(BaseModel):
    """The part of a Request that is read before its turn."""

    dataset: Name
    round: Positive
    config: dict[str, Any]
    question: dict[str, Any] = {}


@dataclass(eq=False)
class ServedRun:
    """A job, a study or a check at a site, from its first link to its last."""

    site: Site  # as it was when the run came, so its data stay as they were
    id: bytes
    link: Link
    is_read_only: bool = False
    job: bytes = b""  # a later run of that job gets the same data
    rounds: int | None = None
    blobs: BlobStore = field(default_factory=BlobStore)
    drop_model: Callable[[], None] = lambda: None
    dataset: str = ""
    round: int | None = None
    phase: str = IDLE
    waits_for: str | None = None
    pace: Pace = field(default_factory=Pace)
    is_brief: bool = False  # a study or a check, between two of its steps
    idle_since: float = -math.inf
    unlinked_since: float = math.inf

    def __str__(self) -> str:
        return f"run {self.id.hex()[:8]} of {self.site.coordinator}"

    def note(self, task: RunTask, handler: TaskHandler | None) -> "Needs":
        """Takes in what a task is about. One that makes no sense is refused in its turn."""
        try:
            about = _About.model_validate(unpack(task.body))
        except (Unreadable, ValueError):
            return Needs()
        self.dataset, self.phase = about.dataset, _PHASES.get(task.kind, "answering a query")
        if task.kind == TaskKind.STUDY:  # with no topic, it only asks for approval
            return Needs(is_brief=bool(about.question.get("topic")))
        if handler is None or self.is_read_only:
            return Needs(model=bool(task.blobs), is_brief=True)
        trains, is_reservation = handler.trains and not handler.is_read_only, task.kind == TaskKind.SELECT
        if trains:
            self.round = about.round
            self.pace.note(about.round - 1)
        has = self.site.resources
        names_trainer = str(about.config.get("trainer")) in has.trainers and about.dataset in has.datasets
        return Needs(bool(task.blobs), names_trainer and (trains or is_reservation), is_reservation)

    def status(self) -> JobStatus:
        return JobStatus(
            run=self.id.hex(),
            coordinator=self.site.coordinator,
            dataset=self.dataset,
            round=self.round,
            rounds=self.rounds,
            phase="no link" if self.link.lost.done() else "queued" if self.waits_for else self.phase,
            ends_at=self.pace.end_of(self.rounds),
            waits_for=self.waits_for,
        )


class Needs(NamedTuple):
    """What a task takes for itself."""

    model: bool = False
    trainer: bool = False
    is_reservation: bool = False  # of the trainer, which it does not call yet
    is_brief: bool = False


class Obstacle(NamedTuple):
    """What a task waits for. With no run, the site is reading its data."""

    run: ServedRun | None
    has_trainer: bool = False
    until: float = math.inf

    def told_to(self, coordinator: str | None) -> str:
        """No coordinator is told of another. None is the site's own operator."""
        if self.run is None:
            return "the site's own work" if coordinator else "the site to read its data again"
        is_own = coordinator in (None, self.run.site.coordinator)
        whose = str(self.run) if is_own else "another coordinator's job"
        return (
            f"the end of {whose}, which uses the site's trainer" if self.has_trainer else f"a task of {whose}"
        )


class TaskQueue:
    """One task runs at a time. Studies and checks go first, and the rest in the order in which they came."""

    def __init__(self) -> None:
        self.runs: list[ServedRun] = []
        self._running: Obstacle | None = None
        self._with_model: ServedRun | None = None
        self._with_trainer: ServedRun | None = None
        self._has_called_trainer = False
        self._changed = asyncio.Event()

    def unlink(self, run: ServedRun, has_ended: bool) -> None:
        run.is_brief, run.unlinked_since = False, monotonic()
        run.drop_model = lambda: None  # which held the session
        if has_ended:
            run.blobs.clear()
            self._with_trainer = None if self._with_trainer is run else self._with_trainer
        if has_ended and not run.job:
            self.remove(run)
        self._wake()

    def remove(self, run: ServedRun) -> None:
        self.runs = [other for other in self.runs if other is not run]
        self._with_trainer = None if self._with_trainer is run else self._with_trainer
        self._with_model = None if self._with_model is run else self._with_model
        self._wake()

    @asynccontextmanager
    async def turn(
        self, run: ServedRun | None, needs: Needs, tell: Callable[[Obstacle], Awaitable[None]] | None = None
    ) -> AsyncIterator[None]:
        """`tell` is awaited with each new thing that it waits for."""
        came, told = monotonic(), None
        if run:
            run.is_brief, run.idle_since = needs.is_brief, math.inf
        try:
            while obstacle := self._obstacle(run, needs, came):
                changed = self._changed
                if tell and told != obstacle[:2]:
                    told = obstacle[:2]
                    await tell(obstacle)
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), min(obstacle.until - monotonic(), 3600))
            self._take(run, needs)
            try:
                yield
            finally:
                self._running = None
        finally:
            if run:
                run.idle_since = monotonic()
            self._wake()

    def _take(self, run: ServedRun | None, needs: Needs) -> None:
        self._running = Obstacle(run)
        if needs.trainer:
            has_called = self._has_called_trainer and self._with_trainer is run
            self._with_trainer, self._has_called_trainer = run, has_called or not needs.is_reservation
        if needs.model:
            if self._with_model and self._with_model is not run:
                self._with_model.drop_model()  # so that a job which fits the device alone still does
            self._with_model = run

    def _obstacle(self, run: ServedRun | None, needs: Needs, came: float) -> Obstacle | None:
        now, owner = monotonic(), self._with_trainer
        # A job that is under way elsewhere may take a trainer that is only reserved, or both would wait.
        is_kept = needs.trainer and owner is not run and (self._has_called_trainer or needs.is_reservation)
        if is_kept and owner and now < (until := owner.unlinked_since + _RELINK_SECONDS):
            return Obstacle(owner, True, until)
        if self._running:
            return self._running
        for other in () if needs.is_brief else self.runs:
            until = min(max(other.idle_since, came) + _NEXT_STEP_SECONDS, came + _ALL_STEPS_SECONDS)
            if other.is_brief and now < until:
                return Obstacle(other, until=until)
            if other.idle_since < now:  # it waits for some other site, so no later task waits for it
                other.is_brief = False
        return None

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
