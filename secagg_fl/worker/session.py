"""A site's side of one link: it answers the coordinator's requests, and runs each task in its turn."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from secagg_fl.model import torch_thread
from secagg_fl.protocol.refusal import Code, Refusal, require
from secagg_fl.protocol.thresholds import METRICS
from secagg_fl.protocol.upload import Rules
from secagg_fl.runs.curves import FLUSH_SECONDS
from secagg_fl.tasks.base import Answer
from secagg_fl.transport import messages as m
from secagg_fl.transport.blobs import Raw, listing, send_blobs
from secagg_fl.transport.link import CloseReason, LinkLost
from secagg_fl.transport.repeats import RepeatedPart
from secagg_fl.version import __version__
from secagg_fl.worker.executor import Executor
from secagg_fl.worker.queue import IDLE, Obstacle, ServedRun, TaskQueue
from secagg_fl.worker.secure_sum import SUM_CLIENTS

_REQUESTS = (m.RunTask, m.GetStatus, m.ProposeTeam)
_WIDEST_VALUE_BYTES = 8
_STUCK_SECONDS = 10.0
_POINTS_A_MESSAGE = 10_000


class Session:
    """Every secret and the held update die with it."""

    def __init__(
        self, run: ServedRun, queue: TaskQueue, versions: Sequence[int], tells_of_queue: bool
    ) -> None:
        self._served, self._queue, self._tells_of_queue = run, queue, tells_of_queue
        self._site, self._link, self._blobs = run.site, run.link, run.blobs
        self._record = partial(run.site.audit.record, coordinator=run.site.coordinator, run=run.id.hex())
        self._sums = {
            v: SUM_CLIENTS[v](run.site, run.link, run.id, self._check_coordinator, self._record)
            for v in versions
        }
        self._sum_for = {request: sums for sums in self._sums.values() for request in sums.requests}
        self._executor = Executor(run.site, run.id, self._record)
        run.drop_model = self._executor.drop_model
        self._logged_waits: set[str] = set()
        self._running: asyncio.Task[None] | None = None  # the latest task
        self._running_on = m.TRAINING
        self._repeated = RepeatedPart()
        self._saving: asyncio.Future[None] | None = None

    async def serve(self) -> None:
        """Returns only by raising LinkLost, Unreadable or TimeoutError."""
        keys = {field: key for sums in self._sums.values() for field, key in sums.hello.items()}
        holds, kinds = self._blobs.digests(), tuple(self._executor.handlers)
        hello = m.Hello(version=max(self._sums), release=__version__, holds=holds, kinds=kinds, **keys)
        await self._link.send_promptly(hello.encode())
        try:
            while True:
                # The coordinator may be waiting for slower sites, so only its heartbeat bounds this wait.
                await self._take(m.decode(await self._link.receive(), *_REQUESTS, *self._sum_for))
        finally:
            # A session is in cycles, and with torch loaded a full collection is rare.
            self._executor.drop_model()
            for sums in self._sums.values():
                sums.forget()
            if self._running:
                self._running.cancel()
                with suppress(asyncio.CancelledError):
                    await self._running  # raises what ended it, if that is what ended the link

    async def _take(self, request: m.Message) -> None:
        """Tasks take turns. While one runs, only the other stream's requests are answered."""
        if self._running and (isinstance(request, m.RunTask) or request.stream == self._running_on):
            await self._link.unless_lost(self._running)  # a task in the queue does not watch the link
            if not self._running.done():
                raise self._link.lost.result()
            await self._running
        try:
            if isinstance(request, m.RunTask):
                request = self._repeated.put_back(request)
                for sums in self._sums.values():
                    sums.task_arrived(request)
                blobs = await self._receive_blobs(request)
                self._running, self._running_on = (
                    asyncio.create_task(self._run(request, blobs)),
                    request.stream,
                )
            elif isinstance(request, m.GetStatus):
                await self._reply(request, self._status(request.dataset))
            elif isinstance(request, m.ProposeTeam):
                rules = self._check_coordinator()
                await asyncio.to_thread(self._site.pin_team, request.dataset, request.members, rules)
                await self._reply(request, self._status(request.dataset))
            else:
                reply = await self._sum_for[type(request)].answer(request)
                is_upload = isinstance(reply, m.Input | m.Uploaded) and request.stream == m.TRAINING
                if is_upload and self._saving and not self._saving.done():
                    await self._link.unless_lost(self._saving)  # with this answer, the round may count
                await self._reply(request, reply)
        except Refusal as refusal:
            await self._reply(request, self._refuse(refusal))

    async def _reply(self, request: m.Message, reply: m.Message) -> None:
        reply = reply.model_copy(update={"stream": request.stream}) if request.stream else reply
        await self._link.send_promptly(reply.encode())

    def _status(self, dataset: str) -> m.Status:
        sites, min_workers, colluders, _ = self._check_coordinator()
        info = self._site.info(dataset).encode() if dataset else b""
        return m.Status(trusts=tuple(sites.items()), min_workers=min_workers, info=info, colluders=colluders)

    async def _run(self, task: m.RunTask, blobs: list[Raw]) -> None:
        try:
            try:
                async with self._turn(task):  # until its saving has a place on the torch thread
                    answer = await self._execute(task, blobs)
                    await self._reply(task, self._ready(task, answer))
                    self._saving = answer.save and torch_thread.run(answer.save)
                await send_blobs(self._link, answer.tensors)
            except Refusal as refusal:
                self._served.is_brief = False  # it may go on asking for an hour, as for an approval
                self._site.after_refusal()
                await self._reply(task, self._refuse(refusal))
        except Exception:
            self._link.close()
            raise

    @asynccontextmanager
    async def _turn(self, task: m.RunTask) -> AsyncIterator[None]:
        run, handler = self._served, self._executor.handlers.get(task.kind)
        require(not run.is_read_only or bool(handler and handler.is_read_only), Code.BUSY)
        try:
            async with self._queue.turn(run, run.note(task, handler), partial(self._tell_of_wait, task)):
                if run.waits_for and self._tells_of_queue:
                    await self._reply(task, m.Queued())
                run.waits_for = None
                yield
        finally:
            run.waits_for, run.phase = None, IDLE

    async def _tell_of_wait(self, task: m.RunTask, obstacle: Obstacle) -> None:
        run, what = self._served, obstacle.told_to(None)
        if what not in self._logged_waits:  # jobs that take turns wait in every round
            self._logged_waits.add(what)
            self._site.log.info("%s waits for %s", run, what)
        is_first, run.waits_for = run.waits_for is None, what
        if is_first and self._tells_of_queue:
            await self._reply(task, m.Queued(behind=obstacle.told_to(self._site.coordinator)))

    def _ready(self, task: m.RunTask, answer: Answer) -> m.Ready:
        metrics = tuple((name, float(value)) for name, value in answer.metrics.items())
        if answer.contribution is None:
            return m.Ready(fields=(), metrics=metrics, tensors=listing(answer.tensors))
        if (sums := self._sums.get(task.protocol or 1)) is None:
            raise Refusal(Code.OLD_PROTOCOL)
        sums.hold(task, answer.contribution)
        begun = {}
        try:
            begun = sums.begin_sum(task)
        except Refusal as refusal:  # these parameters were a guess; the real ones get a real answer
            self._record_refusal(refusal)
        return m.Ready(fields=tuple(answer.contribution.scalars), metrics=metrics, **begun)

    async def _receive_blobs(self, task: m.RunTask) -> list[Raw]:
        policy = self._site.policy
        most = _WIDEST_VALUE_BYTES * policy.max_parameters + policy.max_message_bytes
        if sum(size for _, size in task.blobs) > most:
            await self._blobs.skip(self._link, task)
            raise Refusal(Code.OVER_LIMIT, "max_parameters")
        try:
            return await self._blobs.receive(self._link, task)
        except MemoryError:
            raise m.Unreadable("a model that does not fit in this site's memory") from None

    async def _execute(self, task: m.RunTask, blobs: list[Raw]) -> Answer:
        rules, cancelled = self._check_coordinator(), threading.Event()
        outbox: deque[m.Point] | None = None
        if task.metrics and METRICS in self._site.policy.share:
            outbox = deque()
        work = torch_thread.run(self._executor.execute, task, blobs, cancelled.is_set, outbox, rules)
        warning = asyncio.get_running_loop().call_later(_STUCK_SECONDS, self._warn_if_stuck)
        try:
            # The coordinator ends the link when its `timeout` passes.
            await (self._link.unless_lost(work) if outbox is None else self._send_points(task, outbox, work))
        finally:
            warning.cancel()
            if work.cancel():
                cancelled.set()
                self._site.log.info("cancelled the %s task", task.kind)
        if work.cancelled():
            raise self._link.lost.result()
        try:
            return work.result()
        except Refusal:
            raise
        except Exception as error:
            self._site.log.error("the %s task failed", task.kind, exc_info=error)
            raise Refusal(Code.FAILED) from None

    async def _send_points(
        self, task: m.RunTask, outbox: deque[m.Point], work: "asyncio.Future[Any]"
    ) -> None:
        while outbox or not work.done():
            await asyncio.wait(
                [work, self._link.lost], timeout=FLUSH_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if self._link.lost.done():
                return
            while points := tuple(outbox.popleft() for _ in range(min(len(outbox), _POINTS_A_MESSAGE))):
                await self._reply(task, m.Progress(points=points))

    def _warn_if_stuck(self) -> None:
        if torch_thread.is_held_by_abandoned_work():
            self._site.log.warning(
                "this task waits for a cancelled one that has not returned. A trainer or scorer should "
                "check task.cancelled(); restart this worker if it never returns"
            )

    def _check_coordinator(self) -> Rules:
        """Returns the site's rules, as they are now."""
        rules = self._site.rules_for(self._link.peer)
        if rules is None:
            self._link.close(CloseReason.NOT_TRUSTED)
            raise LinkLost(reason="its certificate is no longer in trust/")
        return rules

    def _refuse(self, refusal: Refusal) -> m.Refused:
        if refusal.code not in (Code.NO_TEST_SPLIT, Code.WITHHELD):
            self._site.log.warning('told the coordinator: "%s". %s', refusal, refusal.detail)
        self._record_refusal(refusal)
        return m.Refused(code=refusal.code.name, about=refusal.about[:200])

    def _record_refusal(self, refusal: Refusal) -> None:
        with suppress(Refusal):
            self._record("refusal", code=refusal.code.name, about=refusal.about[:200])
