"""When a simulated site is there: its group's turn to be on, and the rounds in which its link breaks."""

import asyncio
from collections.abc import Callable, Sequence

import msgpack

from secagg_fl.errors import SetupError
from secagg_fl.protocol.parameters import pack
from secagg_fl.simulation.multiplexer import MultiplexedLink, Multiplexer
from secagg_fl.simulation.settings import SimulationOptions
from secagg_fl.tasks.request import TaskKind
from secagg_fl.training.task import derive_seed
from secagg_fl.transport import messages as m
from secagg_fl.transport.identity import Member
from secagg_fl.transport.link import CloseReason, LinkLost

STEPS = ("train", "share", "upload", "confirm", "unmask")
# The requests that begin a step, in either version of the protocol.
_Requests = dict[str, tuple[type[m.Message], ...]]
_BEFORE_UPLOAD: _Requests = {"train": (m.RunTask,), "share": (m.AskShares, m.AskInput)}
_AFTER_UPLOAD: _Requests = {"confirm": (m.AskConfirm, m.AskOpen), "unmask": (m.AskUnmask, m.AskOpen)}


def availability(names: Sequence[str], options: SimulationOptions, needed: int) -> Callable[[int, str], bool]:
    """Neighbours in `names` form a group, and the groups are on in turn."""
    groups, rounds_on = options.groups, options.rounds_on
    if rounds_on is None:
        return lambda _round, _site: True
    if len(names) // groups < needed:
        raise SetupError(
            f"{len(names)} sites in {groups} `groups` leave {len(names) // groups} on in a round, and "
            f"`min_workers` asks for {needed}. Use more sites or fewer groups."
        )
    group_of = {name: place * groups // len(names) for place, name in enumerate(names)}
    return lambda number, site: group_of[site] == (number - 1) // rounds_on % groups


class Dropouts:
    """Who drops out, and at which step, depends only on the seed, the round and the site's name."""

    def __init__(self, chance: float, seed: int, mode: str) -> None:
        self._chance, self._seed = chance, seed
        self._steps = STEPS[:1] if mode == "relay" else STEPS
        self._last_round: dict[str, int] = {}

    def step_for(self, number: int, site: str) -> str | None:
        is_tried_again, self._last_round[site] = self._last_round.get(site) == number, number
        if is_tried_again or derive_seed("dropout", self._seed, number, site) >= self._chance * 2**32:
            return None
        return self._steps[derive_seed("dropout step", self._seed, number, site) % len(self._steps)]


class SiteLink(MultiplexedLink):
    """The coordinator's end of a link to a simulated site.

    A link that leaves falls silent, and is lost only when the site's next link takes its place. So the
    site is back at the very moment that it is missed, and no outcome depends on timing.
    """

    def __init__(self, peer: Member, multiplexer: Multiplexer, number: int, dropouts: Dropouts) -> None:
        super().__init__(peer, multiplexer, number)
        self.leaving: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # gives the reason
        self.last_round = self.model_bytes = 0  # of the latest task on this link
        self._dropouts = dropouts
        self._drop_at: str | None = None
        self._blocks_up: int | None = None  # of the update, once its upload has begun

    def leave(self, reason: str) -> None:
        if not self.leaving.done():
            self.leaving.set_result(reason)
            self.place = None  # or the next link would be taken for a site that is listed twice
            self.close_other_end(CloseReason.LEAVING)
            while not self.lost.done() and not self.inbox.empty():
                self.inbox.get_nowait()

    async def send(self, data: bytes | memoryview) -> None:
        if _is(m.RunTask, data):
            self._note_task(bytes(data))
        if self._drop_at and self._begins(self._drop_at, data):
            self._drop_out()
        if not self.leaving.done():
            await super().send(data)

    async def receive(self) -> bytes:
        if self._drop_at == "upload" and self._blocks_up:  # so part of it is in the sum
            self._drop_out()
        data = await super().receive()
        if self._blocks_up is not None:
            self._blocks_up += 1
        elif _is(m.Uploading, data):
            self._blocks_up = 0
        return data

    def end(self, loss: LinkLost) -> None:
        super().end(LinkLost(reason=self.leaving.result()) if self.leaving.done() else loss)

    def _note_task(self, data: bytes) -> None:
        task = msgpack.unpackb(data)[1]  # our own coordinator's, so it needs no checking
        (body := msgpack.Unpacker(max_buffer_size=0)).feed(task["body"])
        body.read_map_header()  # only its start is read, since a repeated part further on may be left out
        while body.unpack() != "round":
            body.skip()
        self.last_round = body.unpack()
        self.model_bytes = sum(size for _, size in task["blobs"])
        self._drop_at = self._blocks_up = None
        if task["kind"] == TaskKind.TRAIN:
            self._drop_at = self._dropouts.step_for(self.last_round, self.peer.name)

    def _begins(self, step: str, data: bytes | memoryview) -> bool:
        steps = _BEFORE_UPLOAD if self._blocks_up is None else _AFTER_UPLOAD
        return any(_is(kind, data) for kind in steps.get(step, ()))

    def _drop_out(self) -> None:
        self.leave(f"a simulated dropout at the {self._drop_at} step")


def _is(kind: type[m.Message], data: bytes | memoryview) -> bool:
    start = pack((kind.tag, None))[:-1]
    return data[: len(start)] == start
