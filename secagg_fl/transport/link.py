"""A link to one authenticated member, whoever dialled and whatever carries it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from enum import IntEnum
from typing import Any

from secagg_fl.transport.identity import Member

STEP_SECONDS = 300.0  # the most that one message, or one step of a sum, may take
STALLED = f"it stalled for {STEP_SECONDS:g} s"


class CloseReason(IntEnum):
    """Why a link was closed. It travels as the websocket close code."""

    LEAVING = 1001
    TOO_LARGE = 1009
    JOB_ENDED = 4000
    TIMED_OUT = 4001
    REPLACED = 4002
    BAD_MESSAGE = 4003
    NOT_TRUSTED = 4004


_REASONS: dict[int, str] = {
    CloseReason.LEAVING: "it closed the link",
    CloseReason.TOO_LARGE: "a message was over its size limit (max_message_bytes in a site's [policy])",
    CloseReason.JOB_ENDED: "the job ended",
    CloseReason.TIMED_OUT: "it stopped waiting for this member's answer",
    CloseReason.REPLACED: "a newer link of the same run took this one's place",
    CloseReason.BAD_MESSAGE: "it could not read a message from this member",
    CloseReason.NOT_TRUSTED: (
        "it does not accept this member: check its trust/ and a site's `coordinator` key"
    ),
}


class LinkLost(Exception):
    """A link can no longer be used. Its text says why, in words that may follow the peer's name."""

    def __init__(self, close_reason: int | None = None, reason: str = "") -> None:
        super().__init__(reason or _REASONS.get(close_reason or 0, "the link was lost"))
        self.close_reason = close_reason

    @property
    def is_refusal(self) -> bool:
        """A new link would end the same way, until a person acts."""
        return self.close_reason in (CloseReason.NOT_TRUSTED, CloseReason.TOO_LARGE)


class Link(ABC):
    """`send` and `receive` raise LinkLost, also when the peer falls silent."""

    def __init__(self, peer: Member, place: int | None = None) -> None:
        self.peer = peer
        self.place = place  # the position of its address among those that this member was given
        # Done as soon as the link can no longer be used. Never cancel it.
        self.lost: asyncio.Future[LinkLost] = asyncio.get_running_loop().create_future()

    @abstractmethod
    async def send(self, data: bytes | memoryview) -> None:
        """The caller may reuse `data` as soon as this returns."""

    @abstractmethod
    async def receive(self) -> bytes: ...

    @abstractmethod
    def close(self, close_reason: CloseReason = CloseReason.LEAVING) -> None:
        """Returns at once; the link counts as lost from here on."""

    async def ask_to_dial_again(self) -> None:  # noqa: B027
        """Asks a peer that dialled for one more link. It may not hear, and there is no answer."""

    async def unless_lost(self, other: "asyncio.Future[Any]") -> None:
        """Waits until `other` is done or the link is lost, and cancels neither."""
        await asyncio.wait([other, self.lost], return_when=asyncio.FIRST_COMPLETED)

    async def receive_promptly(self) -> bytes:
        """Like `send_promptly`, it raises TimeoutError or LinkLost after STEP_SECONDS."""
        async with asyncio.timeout(STEP_SECONDS):
            return await self.receive()

    async def send_promptly(self, data: bytes | memoryview) -> None:
        async with asyncio.timeout(STEP_SECONDS):
            await self.send(data)


LinkHandler = Callable[[Link], Awaitable[bool]]
"""Uses a link until it is done with it. Returns False if it was refused, so that redialling backs off."""
