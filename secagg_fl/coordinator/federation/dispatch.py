"""Has sites do one task, and sums what they then hold."""

import asyncio
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from secagg_fl.coordinator.federation.cohort import protocol_for, unprotected_sites
from secagg_fl.coordinator.federation.registry import SiteRegistry
from secagg_fl.coordinator.federation.secure_sum import (
    LayoutFor,
    SecureAggregator,
    StartOver,
    SumAttempt,
    SumProtocol,
    SumResult,
)
from secagg_fl.coordinator.federation.sites import (
    Exclusion,
    Failures,
    RemoteSite,
    Waiting,
    gather,
    outcome_of,
    split,
)
from secagg_fl.coordinator.federation.sum_v1 import Version1
from secagg_fl.coordinator.federation.sum_v2 import Version2
from secagg_fl.data.selection import Selection
from secagg_fl.protocol.parameters import Layout, Purpose, pack
from secagg_fl.protocol.refusal import LOST_STATE, MISFITS, Code
from secagg_fl.protocol.thresholds import METRICS, is_metric
from secagg_fl.tasks.metrics import common_fields
from secagg_fl.tasks.request import Request, TaskKind
from secagg_fl.transport import messages as m
from secagg_fl.transport.blobs import Blob, listing
from secagg_fl.transport.link import CloseReason

# A site that refuses so is not asked again until it links anew, as it does after a restart.
_LASTING = (
    *(Code.NO_DATASET, Code.NO_MODEL, Code.NO_TRAINER, Code.NO_SCORER, Code.NO_UPDATE, Code.NO_EXTRA),
    *(Code.NO_EXAMPLES, Code.NO_TEST_SPLIT, Code.NEEDS_RECIPE, Code.COLUMNS, Code.CLASSES),
    *(Code.UNSUPPORTED, Code.MODEL_REFUSED, Code.MODEL_DIFFERS, Code.OVER_LIMIT, Code.NOT_SHARED),
    *(*LOST_STATE, Code.STATE_DIFFERS, Code.TEAM_DIFFERS),
    *(Code.NEEDS_PRIVACY, Code.NOT_PRIVATE, Code.UPDATE_NOT_PRIVATE, Code.WITHHELD, Code.OVER_BUDGET),
    *(Code.OTHER_UNIT, Code.NO_SHARED_NOISE, Code.NOISE_AMONG, Code.NO_GROUP),
    *(Code.COLUMN_TYPE, Code.NO_STUDIES, Code.SMALL_SELECTION),
)
_FOR_TRAINING = (TaskKind.PRECHECK, TaskKind.DRY_RUN, TaskKind.COUNT_UNITS, TaskKind.NOISY_TRAIN)


class TaskSpec(NamedTuple):
    """A task, and what the coordinator expects back."""

    kind: TaskKind
    request: Request
    blobs: Sequence[Blob] = ()
    required: Collection[str] = ()  # fields that every answer must offer
    quantities: Collection[str] = ()  # those that the sums cannot do without
    expected_sum: tuple[Purpose, Layout] | None = None  # its parameters then ride along with the task

    @property
    def subject(self) -> str:
        """What a lasting refusal of it excludes a site from."""
        if self.kind == TaskKind.SCORE:
            return f"{self.kind} {self.request.split}"
        is_for_training = self.kind in _FOR_TRAINING and self.request.query is None
        return TaskKind.TRAIN if is_for_training else self.kind


class TaskResults(NamedTuple):
    """A task that the sites have done. Each holds its contribution for the sums that follow."""

    answers: dict[RemoteSite, m.Ready]
    failures: Failures
    aggregator: SecureAggregator
    begun: SumAttempt | None

    def fields(self, cohort: Sequence[RemoteSite]) -> tuple[str, ...]:
        """Those that all offer, less the metrics where some site's would not be hidden."""
        fields = common_fields(self.answers[site].fields for site in cohort)
        return (
            tuple(f for f in fields if not is_metric(f)) if unprotected_sites(cohort, [METRICS]) else fields
        )

    async def sum(self, purpose: Purpose, layout_for: LayoutFor) -> SumResult:
        """The task's first sum."""
        return await self.aggregator.sum(purpose, self.answers, layout_for, self.begun)

    async def sum_once(self, layout_for: LayoutFor) -> SumResult:
        """Of inputs that get noise."""
        return await self.aggregator.sum("main", self.answers, layout_for, once=True)

    async def sum_fields(self) -> SumResult:
        return await self.sum("main", lambda cohort: Layout(self.fields(cohort)))


class Dispatcher:
    """Sends the tasks of one run, and numbers their sums."""

    def __init__(
        self,
        registry: SiteRegistry,
        waiting: Waiting,
        warn: Callable[[str], None],
        selection: Selection | None = None,
        fold: tuple[int, int] | None = None,
    ) -> None:
        self._in_every_task = {"selection": selection.to_plain() if selection else None, "fold": fold}
        self.waiting, numbers = waiting, itertools.count(1)
        self._version_1 = Version1(registry.run, numbers, warn)
        self._version_2 = Version2(registry.run, numbers, warn, registry.linked)

    def close(self) -> None:
        self._version_1.spools.close()

    async def prepare(
        self, spec: TaskSpec, sites: Sequence[RemoteSite], needed: int, timeout: float | None = None
    ) -> "RemoteTask":
        body = spec.request.model_copy(update=self._in_every_task).encode()
        keep = None
        if spec.request.preprocessing:
            start = body.index(part := pack(spec.request.preprocessing))
            keep = start, start + len(part)
        message = m.RunTask(kind=spec.kind, body=body, blobs=listing(spec.blobs), keep=keep)
        protocol: SumProtocol = self._version_1
        if protocol_for(sites) == 2:
            stream = m.SCORING if spec.kind == TaskKind.SCORE else m.TRAINING
            protocol, message = self._version_2, message.model_copy(update={"protocol": 2, "stream": stream})
        aggregator = SecureAggregator(protocol, message.digest(), needed, spec.quantities, message.stream)
        begun = None
        if spec.expected_sum:
            purpose, layout = spec.expected_sum
            with suppress(StartOver):  # the task goes alone, and its sum finds out who is left
                await (attempt := protocol.attempt(aggregator, purpose, sites, layout)).prepare()
                begun = attempt
        waiting = self.waiting._replace(timeout=timeout or self.waiting.timeout)
        return RemoteTask(spec, message, sites, aggregator, begun, waiting)

    async def run(
        self, spec: TaskSpec, sites: Sequence[RemoteSite], needed: int, timeout: float | None = None
    ) -> TaskResults:
        task = await self.prepare(spec, sites, needed, timeout)
        return task.results(await asyncio.gather(*map(task.run_at, sites)))

    async def run_in_groups(
        self, spec: TaskSpec, groups: Sequence[Sequence[RemoteSite]], needed: int, on_sent: Callable[[], None]
    ) -> list[TaskResults]:
        """Whatever is sent to a site after `on_sent` is called comes after this task."""
        tasks = [await self.prepare(spec, sites, needed) for sites in groups]
        replying = asyncio.gather(*(asyncio.gather(*map(task.run_at, task.sites)) for task in tasks))
        on_sent()
        return [task.results(replies) for task, replies in zip(tasks, await replying, strict=True)]

    async def fetch(
        self, spec: TaskSpec, site: RemoteSite, sizes: Mapping[str, int]
    ) -> tuple[dict[str, Blob], Failures]:
        """The tensors that one site discloses after a task, which must have these sizes in bytes."""
        answers, failures, *_ = await self.run(spec, [site], 1)
        arrived, lost = await gather(answers, lambda _: site.receive_tensors(answers[site].tensors, sizes))
        return arrived.get(site, {}), failures | lost


@dataclass(frozen=True)
class RemoteTask:
    """One task, ready to be sent to each of its sites."""

    spec: TaskSpec
    message: m.RunTask
    sites: Sequence[RemoteSite]
    aggregator: SecureAggregator
    begun: SumAttempt | None
    waiting: Waiting

    @property
    def digest(self) -> bytes:
        return self.aggregator.task_digest

    async def run_at(self, site: RemoteSite) -> m.Ready | Exclusion:
        """The site's answer, or why it gave none."""
        spec, message = self.spec, self.message
        if self.begun:
            message = message.model_copy(update=self.begun.with_task(site))
        reply = await outcome_of(site.run(message, spec.blobs, self.waiting))
        if isinstance(reply, Exclusion):
            if reply.code in _LASTING or (reply.code in MISFITS and site.name not in spec.request.turns):
                site.excluded_from[spec.subject] = reply
            return reply
        wants_tensors = spec.kind == TaskKind.FETCH_MODEL or (
            spec.kind == TaskKind.TRAIN and spec.request.relay
        )
        if not set(spec.required).issubset(reply.fields) or (reply.tensors and not wants_tensors):
            return site.hang_up(CloseReason.BAD_MESSAGE, "its answer lacks the fields of the task")
        return reply

    def results(self, replies: Sequence[m.Ready | Exclusion]) -> TaskResults:
        answers, failures = split(self.sites, replies)
        if self.begun:
            self.begun.take_answers(answers)
        return TaskResults(answers, failures, self.aggregator, self.begun)
