"""One site as the coordinator sees it, and asking many of them at once."""

import asyncio
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from time import monotonic
from typing import NamedTuple, TypeVar

from secagg_fl.protocol.contribution import Members
from secagg_fl.protocol.refusal import Code
from secagg_fl.protocol.thresholds import METRICS
from secagg_fl.protocol.total import Malformed
from secagg_fl.tasks.request import TaskKind
from secagg_fl.tasks.site_info import SiteInfo
from secagg_fl.text import printable
from secagg_fl.transport import messages as m
from secagg_fl.transport.blobs import Blob, Raw, lacking, receive_blobs, send_blobs
from secagg_fl.transport.link import STALLED, STEP_SECONDS, CloseReason, Link, LinkLost
from secagg_fl.transport.repeats import RepeatedPart

M = TypeVar("M", bound=m.Message)
T = TypeVar("T")
PlotFor = Callable[[str, Sequence[m.Point]], None]  # takes a site's name and points of its own curves
_MAX_UNREAD = 16


class Exclusion(Exception):
    """Why a site is not in a sum. `code` is set where the site itself said no."""

    def __init__(self, reason: str, code: Code | None = None, about: str = "") -> None:
        super().__init__(reason)
        self.code = code
        self.about = about

    @classmethod
    def of(cls, refused: m.Refused) -> "Exclusion":
        code = Code.__members__.get(refused.code)
        if code is None:
            return cls(f"it refused with the code {printable(refused.code)}; its log says why")
        return cls(code.value.format(about=printable(refused.about)), code, refused.about)


Failures = dict[str, Exclusion]


class Waiting(NamedTuple):
    """How long a task may take and may be queued, and who hears of it meanwhile."""

    timeout: float
    queue_timeout: float
    plot: PlotFor
    queued: Callable[[str, str], None]  # takes a site's name and what it waits for


class RemoteSite:
    """One linked site. Each of its methods raises Exclusion for any fault, the site's or the link's."""

    def __init__(self, link: Link, hello: m.Hello) -> None:
        self.link = link
        self.name = link.peer.name
        self.signed_key, self.hybrid_key = hello.signed_key, hello.hybrid_key
        keys = {version: key for version, key in ((1, self.signed_key), (2, self.hybrid_key)) if key}
        self.protocols, self.discloses = tuple(keys), keys[max(keys)].discloses
        self.identity = (self.name, link.peer.key)
        self._kinds = hello.kinds or (TaskKind.TRAIN, TaskKind.SCORE)  # release 0.1 names none
        self.release = printable(hello.release)
        self.info: SiteInfo | None = None  # a site of release 0.1 does not say
        self.trusts: frozenset[tuple[str, bytes]] = frozenset()
        self.min_workers = self.colluders = 0
        self.has_fresh_status = False
        self.excluded_from: dict[str, Exclusion] = {}  # by kind of task: refusals that last until a restart
        self.hung_up_because: str | None = None
        self.bytes_down = self.bytes_up = 0
        self.working_since: float | None = None
        self.task_seconds = 0.0  # of its latest task, and how that was refused
        self.refusal: Exclusion | None = None
        self.queued_behind: str | None = None
        self._holds, self._repeated = frozenset(hello.holds), RepeatedPart()
        self._sending, self._receiving, self._working = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()
        self._unread: dict[int, deque[m.Message]] = {stream: deque() for stream in m.STREAMS}

    @property
    def smallest_cohort(self) -> int:
        return max(self.min_workers, self.colluders + 2)

    @property
    def is_strict(self) -> bool:
        return bool(self.info and self.info.strict)

    @property
    def team(self) -> Members:
        return self.info.team if self.info and self.info.strict else ()

    @property
    def is_teamless(self) -> bool:
        return self.is_strict and not self.team

    def supports(self, kind: TaskKind) -> bool:
        return kind in self._kinds

    def is_older_than(self, *release: int) -> bool:
        """Such a site refuses the keys and queries that came with that release."""
        return tuple(map(int, re.findall("[0-9]{1,9}", self.release))) < release

    def declines_statistics(self) -> str | None:
        """Why it would not count its rows, or compare them with the others'."""
        if self.info is None or not self.supports(TaskKind.COUNT_ROWS):
            return "runs an older secagg-fl"
        if self.info.budget:
            return "has a privacy budget"
        return None if self.info.statistics else "has statistics = false"

    async def update_status(self, dataset: str = "") -> None:
        self._take_status(await self.ask(m.GetStatus(dataset=dataset).encode(), m.Status))

    async def propose_team(self, dataset: str, members: Members) -> None:
        self._take_status(await self.ask(m.ProposeTeam(dataset=dataset, members=members).encode(), m.Status))

    def _take_status(self, status: m.Status) -> None:
        with self.checking():
            self.info = SiteInfo.decode(status.info) if status.info else None
        self.trusts, self.min_workers, self.colluders = (
            _shared(status.trusts),
            status.min_workers,
            status.colluders,
        )
        self.has_fresh_status = True

    async def run(self, task: m.RunTask, blobs: Sequence[Blob], waiting: Waiting) -> m.Ready:
        following, metrics = lacking(blobs, self._holds), METRICS in self.discloses
        self._holds = frozenset(blob.digest for blob in blobs) or self._holds
        task = task if self.is_older_than(0, 3) else self._repeated.take_out(task)
        request = task.model_copy(update={"following": following, "metrics": metrics}).encode()
        await self._send(request, [blobs[position] for position in following])
        async with self._working:  # its time begins when the site has answered the task before
            try:
                reply = await self._first_answer(task.stream, waiting)
                if isinstance(reply, m.Queued):
                    await self._wait_in_queue(task.stream, printable(reply.behind), waiting)
                    reply = await self._first_answer(task.stream, waiting)
            finally:
                self.working_since = self.queued_behind = None
            self.refusal = Exclusion.of(reply) if isinstance(reply, m.Refused) else None
            with self.checking():
                return _expected(reply, m.Ready)

    async def _first_answer(self, stream: int, waiting: Waiting) -> m.Message:
        self.working_since, self.queued_behind = (began := monotonic()), None
        with self.checking(f"it did not finish within the `timeout` of {waiting.timeout:g} s"):
            async with asyncio.timeout(waiting.timeout):
                while isinstance(reply := await self._next(stream, self.link.receive), m.Progress):
                    if METRICS not in self.discloses:
                        break
                    waiting.plot(self.name, reply.points)
        self.task_seconds = monotonic() - began
        return reply

    async def _wait_in_queue(self, stream: int, behind: str, waiting: Waiting) -> None:
        self.working_since, self.task_seconds, self.queued_behind = None, 0.0, behind
        waiting.queued(self.name, behind)
        with self.checking(f"it waited for {behind} past the `queue_timeout` of {waiting.queue_timeout:g} s"):
            async with asyncio.timeout(waiting.queue_timeout):
                _expected(await self._next(stream, self.link.receive), m.Queued)

    async def receive_tensors(self, listed: m.BlobList, sizes: Mapping[str, int]) -> dict[str, Blob]:
        """The model that the site discloses, whose tensors must have these sizes in bytes."""
        arrived: dict[bytes, Raw] = {}
        with self.checking():
            if [size for _, size in listed] != list(sizes.values()):
                raise m.Unreadable("a model of other tensors than the job's")
            await receive_blobs(self.link, listed, arrived, {})
        self.bytes_up += sum(sizes.values())
        return {name: Blob(d, arrived[d].data) for name, (d, _) in zip(sizes, listed, strict=True)}

    async def ask(self, request: bytes, expected: type[M], stream: int = m.TRAINING) -> M:
        await self._send(request)
        return await self.receive(expected, stream)

    async def receive(self, expected: type[M], stream: int = m.TRAINING) -> M:
        with self.checking():
            # The link keeps a deadline only for the stream that is reading it.
            async with asyncio.timeout(STEP_SECONDS) if self._receiving.locked() else nullcontext():
                return _expected(await self._next(stream, self.link.receive_promptly), expected)

    async def _send(self, request: bytes, blobs: Sequence[Blob] = ()) -> None:
        self.bytes_down += len(request) + sum(len(blob.data) for blob in blobs)
        with self.checking():
            async with self._sending:
                await self.link.send_promptly(request)
                await send_blobs(self.link, blobs)

    async def _next(self, stream: int, receive: Callable[[], Awaitable[bytes]]) -> m.Message:
        """Whichever stream waits reads the link, and sets the other's answers aside."""
        while not self._unread[stream]:
            async with self._receiving:
                if not self._unread[stream]:
                    data = await receive()
                    self.bytes_up += len(data)
                    reply = m.decode(data, *m.ANSWERS)
                    if len(self._unread[reply.stream]) == _MAX_UNREAD:
                        raise m.Unreadable("more answers than were due")
                    self._unread[reply.stream].append(reply)
        return self._unread[stream].popleft()

    @contextmanager
    def checking(self, too_late: str = STALLED) -> Iterator[None]:
        """Turns every fault into an Exclusion. Hanging up is also what cancels the site's work."""
        try:
            yield
        except LinkLost as loss:
            raise Exclusion(self.hung_up_because or str(loss)) from None
        except TimeoutError:
            raise self.hang_up(CloseReason.TIMED_OUT, too_late) from None
        except m.Unreadable as error:
            raise self.hang_up(CloseReason.BAD_MESSAGE, f"it sent {error}") from None
        except Malformed as error:
            raise self.hang_up(CloseReason.BAD_MESSAGE, str(error)) from None

    def hang_up(self, close_reason: CloseReason, reason: str) -> Exclusion:
        self.hung_up_because = reason
        self.link.close(close_reason)
        return Exclusion(reason)


def _expected(reply: m.Message, expected: type[M]) -> M:
    if isinstance(reply, m.Refused):
        raise Exclusion.of(reply)
    if not isinstance(reply, expected):
        raise m.Unreadable("a message of another kind than was due")
    return reply


@lru_cache(maxsize=4)
def _shared(trusts: tuple[tuple[str, bytes], ...]) -> frozenset[tuple[str, bytes]]:
    """Most sites trust the same members, and a copy for each would grow as the square of their number."""
    return frozenset(trusts)


async def outcome_of(step: Awaitable[T]) -> T | Exclusion:
    try:
        return await step
    except Exclusion as exclusion:  # a new one, since its traceback would pin whole vectors
        return Exclusion(str(exclusion), exclusion.code, exclusion.about)


def split(
    sites: Iterable[RemoteSite], outcomes: Iterable[T | Exclusion]
) -> tuple[dict[RemoteSite, T], Failures]:
    pairs = list(zip(sites, outcomes, strict=True))
    results = {site: outcome for site, outcome in pairs if not isinstance(outcome, Exclusion)}
    return results, {site.name: outcome for site, outcome in pairs if isinstance(outcome, Exclusion)}


async def gather(
    sites: Iterable[RemoteSite], step: Callable[[RemoteSite], Awaitable[T]]
) -> tuple[dict[RemoteSite, T], Failures]:
    """Runs a step at every site at once. Returns the results, and why the other sites gave none."""

    async def outcome_at(site: RemoteSite) -> T | Exclusion:
        return await outcome_of(step(site))

    tasks = {site: asyncio.create_task(outcome_at(site)) for site in sites}
    try:
        return split(tasks, await asyncio.gather(*tasks.values()))
    finally:
        for task in tasks.values():
            task.cancel()
