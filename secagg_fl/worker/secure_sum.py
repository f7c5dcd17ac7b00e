"""A site's side of the secure sums on one link: it feeds messages to the protocol, and audits each sum."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

from secagg_fl.protocol.contribution import Contribution
from secagg_fl.protocol.refusal import Code, Refusal, require
from secagg_fl.protocol.upload import Rules, Upload
from secagg_fl.protocol.v1.client import ClientState
from secagg_fl.protocol.v1.steps import Shares, SumParameters
from secagg_fl.protocol.v2.client import RingClient, RingUpload
from secagg_fl.protocol.v2.pairs import PairSecrets
from secagg_fl.protocol.v2.ring import RingParameters
from secagg_fl.transport import messages as m
from secagg_fl.transport.blobs import send_blocks
from secagg_fl.transport.link import Link
from secagg_fl.worker.site import Site


class SumClient(ABC):
    """One version of the protocol, as a session sees it."""

    requests: ClassVar[tuple[type[m.Message], ...]]
    version: ClassVar[int]
    hello: dict[str, Any]  # its fields of Hello

    def __init__(
        self, site: Site, link: Link, run: bytes, rules: Callable[[], Rules], record: Callable[..., None]
    ) -> None:
        self._site, self._link, self._record = site, link, record
        self._rules = rules  # asked afresh for each sum, since training can take a day
        self._facts: dict[int, Mapping[str, object]] = {}  # of what each stream holds
        self._make_keys(run, tuple(sorted(site.policy.share)))

    @abstractmethod
    def _make_keys(self, run: bytes, discloses: tuple[str, ...]) -> None: ...

    @abstractmethod
    def task_arrived(self, task: m.RunTask) -> None:
        """It forgets what the task replaces."""

    @abstractmethod
    def forget(self) -> None:
        """Lets go of every contribution."""

    def hold(self, task: m.RunTask, contribution: Contribution) -> None:
        self._hold(task, contribution)
        self._facts[task.stream if self.version > 1 else m.TRAINING] = contribution.facts  # 1 holds one input

    @abstractmethod
    def _hold(self, task: m.RunTask, contribution: Contribution) -> None: ...

    @abstractmethod
    def begin_sum(self, task: m.RunTask) -> dict[str, Any]:
        """The fields of Ready that take the first step of the sum that came with the task, if one did."""

    @abstractmethod
    async def answer(self, request: m.Message) -> m.Message: ...

    def _check_size(self, members: int) -> None:
        require(members <= self._site.policy.max_members, Code.OVER_LIMIT, "max_members")

    def _record_sum(
        self, params: SumParameters | RingParameters, sites: Sequence[str], stream: int = m.TRAINING
    ) -> None:
        of_sum = {"number": params.number, "purpose": params.purpose, "protocol": self.version}
        self._record("sum", **of_sum, sites=sites, **self._facts[stream])

    async def _send_vector(self, upload: Upload, stream: int) -> None:
        if upload.layout.size:
            await self._link.send_promptly(m.Uploading(stream=stream).encode())
            await send_blocks(self._link, (block.view("u1").data for block in upload.blocks()))


class _Version1(SumClient):
    version = 1
    requests = (m.AskShares, m.AskUpload, m.AskConfirm, m.AskUnmask)

    def _make_keys(self, run: bytes, discloses: tuple[str, ...]) -> None:
        self._state = ClientState(self._site.name, self._site.identity.key.sign, run, discloses=discloses)
        self._senders: list[str] = []
        self.hello = {"signed_key": self._state.signed_key}

    def task_arrived(self, task: m.RunTask) -> None:
        self.forget()

    def forget(self) -> None:
        self._state.forget()

    def _hold(self, task: m.RunTask, contribution: Contribution) -> None:
        require(contribution.noise is None and contribution.sites is None, Code.OLD_PROTOCOL)
        self._state.hold(task.digest(), contribution)

    def begin_sum(self, task: m.RunTask) -> dict[str, Any]:
        return {"shares": self._share(task.params)} if task.params else {}

    async def answer(self, request: m.Message) -> m.Message:
        match request:
            case m.AskShares(params=params):
                return m.Shared(shares=self._share(params))
            case m.AskUpload():
                return await self._upload(request)
            case m.AskConfirm(survivors=survivors):
                return m.Confirmed(tags=self._state.confirm(survivors))
        assert isinstance(request, m.AskUnmask)
        survivors_by_name, shares = self._state.unmask(request.confirmations)
        if survivors_by_name != self._senders:
            params = self._params
            self._record("survivors", number=params.number, purpose=params.purpose, sites=survivors_by_name)
        return m.Revealed(shares=shares)

    def _share(self, params: SumParameters) -> Shares:
        rules = self._rules()
        self._check_size(len(params.members))
        shares = self._state.share(params, rules)
        self._params = params  # every later step refuses unless this one has passed
        return shares

    async def _upload(self, request: m.AskUpload) -> m.Uploaded:
        upload = self._state.upload(request.delivery)
        tags = self._state.confirm(request.delivery.senders) if request.confirm else b""
        # Recorded now, since the other sites' shares can unmask the sum without another word from this one.
        self._senders = [self._params.members[peer].name for peer in request.delivery.senders]
        try:
            self._record_sum(self._params, self._senders)
        except Refusal:
            self._state.forget()
            raise
        await self._send_vector(upload, request.stream)
        return m.Uploaded(exact_part=upload.exact_part(), tags=tags)


class _Version2(SumClient):
    version = 2
    requests = (m.AskPair, m.AskInput, m.AskOpen)

    def _make_keys(self, run: bytes, discloses: tuple[str, ...]) -> None:
        member, key = self._site.identity.member, self._site.identity.key
        self._state = RingClient(PairSecrets(member.name, member.key, key.sign, run, discloses), run)
        self.hello = {"hybrid_key": self._state.pairs.key}

    def task_arrived(self, task: m.RunTask) -> None:
        self._state.forget(task.stream)
        if task.ring:  # even if the task is then refused, since these are sent only once
            self._take_news(task.ring)

    def forget(self) -> None:
        for stream in self._facts:
            self._state.forget(stream)

    def _hold(self, task: m.RunTask, contribution: Contribution) -> None:
        self._state.hold(task.stream, task.digest(), contribution)

    def begin_sum(self, task: m.RunTask) -> dict[str, Any]:
        # No vector is sent here. One needs a bounds sum first, or with noise the sites that finished.
        return {"masked": self._upload(task.stream, task.ring.params).end()} if task.ring else {}

    async def answer(self, request: m.Message) -> m.Message:
        match request:
            case m.AskPair(keys=keys):
                self._check_size(len(keys))
                rules = self._rules()
                return m.Paired(
                    encapsulations=tuple(self._state.pairs.encapsulate(key, rules) for key in keys)
                )
            case m.AskOpen(number=number):
                opening = self._state.open(request.stream, number)
                self._record("opened", number=number)  # a dropout never leaves an opened sum unfinished
                return m.Opened(opening=opening)
        assert isinstance(request, m.AskInput)
        self._take_news(request.ring)
        upload = self._upload(request.stream, request.ring.params)
        await self._send_vector(upload.masked, request.stream)
        return m.Input(masked=upload.end())

    def _take_news(self, news: m.RingSum) -> None:
        if news.table:
            self._state.take_table(news.table)
        rules = cache(self._rules)  # it lists trust/, which is as long as the member table
        for key, encapsulation in news.pairings[: self._site.policy.max_members]:
            try:
                self._state.pairs.decapsulate(key, encapsulation, rules())
            except Refusal as refusal:  # a sum that needs this peer is refused
                self._site.log.warning("agreed no secret with %s: %s", key.name, refusal)

    def _upload(self, stream: int, params: RingParameters) -> RingUpload:
        rules = self._rules()
        self._check_size(int.from_bytes(params.cohort).bit_count())
        upload = self._state.upload(stream, params, rules)
        # Recorded now, since the neighbours' pads can open the sum without another word from this site.
        self._record_sum(params, sorted(upload.names), stream)
        return upload


SUM_CLIENTS: dict[int, type[SumClient]] = {client.version: client for client in (_Version1, _Version2)}
