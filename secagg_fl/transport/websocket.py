"""A link over a websocket, with a heartbeat."""

import asyncio
import logging
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from websockets.asyncio.connection import Connection
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode
from websockets.protocol import Event

from secagg_fl.transport.identity import Member
from secagg_fl.transport.link import STALLED, STEP_SECONDS, CloseReason, Link, LinkHandler, LinkLost

HEARTBEAT_SECONDS = 1.0  # often enough for any firewall that forgets idle links
_CLOSE_SECONDS = 1.0
_DIAL_AGAIN = b"dial again"  # in a heartbeat, since a message could wait unread behind a task

_library_log = logging.getLogger("secagg_fl.websockets")
_library_log.setLevel(logging.CRITICAL)  # failures are reported in our own words, without tracebacks


def options(max_message_bytes: int, open_timeout: float) -> dict[str, Any]:
    return {
        "compression": None,  # masked vectors do not compress, and trying is 17 times slower
        "max_size": max_message_bytes,
        "max_queue": 2,
        "ping_interval": None,  # see WebSocketLink
        "open_timeout": open_timeout,
        "close_timeout": _CLOSE_SECONDS,
        "logger": _library_log,
    }


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(1 << 19))


_scratch = _Scratch()  # links can share it, since websockets copies out of it at once


class Listening(Connection, asyncio.BufferedProtocol):
    """Notes that bytes arrived, even if they do not make a whole message yet.

    Given a buffer, asyncio decrypts straight into it, and does not allocate and join each TLS record.
    """

    heard = False
    dial_again: Callable[[], None] | None = None

    def get_buffer(self, sizehint: int) -> memoryview:
        return _scratch.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(cast(bytes, _scratch.buffer[:nbytes]))

    def data_received(self, data: bytes) -> None:
        self.heard = True
        super().data_received(data)

    def process_event(self, event: Event) -> None:
        is_pong = isinstance(event, Frame) and event.opcode is Opcode.PONG
        if self.dial_again and is_pong and cast(Frame, event).data == _DIAL_AGAIN:
            self.dial_again()
        super().process_event(event)


class WebSocketLink(Link):
    """Each end sends a heartbeat every second, and any byte from the peer counts as a sign of life.

    A ping's answer would queue behind an upload on a slow line, and a healthy site would be dropped.
    """

    def __init__(self, connection: Listening, peer: Member, place: int | None) -> None:
        super().__init__(peer, place)
        self._connection = connection
        self._close_reason = CloseReason.LEAVING
        self._patience = {"send": math.inf, "receive": math.inf}  # a site may do both at once

    async def send(self, data: bytes | memoryview) -> None:
        if self.lost.done():
            raise self._loss()
        try:
            await self._connection.send(data)
        except ConnectionClosed:
            raise self._loss() from None

    async def receive(self) -> bytes:
        try:
            return await self._connection.recv(decode=False)
        except ConnectionClosed:
            raise self._loss() from None

    # A timer for each message would cost more than the message, so the watchdog keeps these deadlines.

    async def send_promptly(self, data: bytes | memoryview) -> None:
        self._patience["send"] = STEP_SECONDS
        try:
            await self.send(data)
        finally:
            self._patience["send"] = math.inf

    async def receive_promptly(self) -> bytes:
        self._patience["receive"] = STEP_SECONDS
        try:
            return await self.receive()
        finally:
            self._patience["receive"] = math.inf

    async def ask_to_dial_again(self) -> None:
        with suppress(ConnectionClosed, TimeoutError):
            async with asyncio.timeout(0.1):  # it is written at once, and the rest is a wait for room
                await self._connection.pong(_DIAL_AGAIN)

    def when_asked_to_dial_again(self, dial_again: Callable[[], None]) -> None:
        self._connection.dial_again = dial_again

    def close(self, close_reason: CloseReason = CloseReason.LEAVING) -> None:
        if not self.lost.done():
            self._close_reason = close_reason
            self.lost.set_result(LinkLost(reason="this member closed the link"))

    async def run(self, handler: LinkHandler, ping_timeout: float) -> bool:
        """Keeps the link alive while the handler uses it."""
        chores = map(asyncio.create_task, (self._beat(), self._watch(ping_timeout), self._notice_close()))
        background, closing = list(chores), asyncio.create_task(self._close_once_lost())
        try:
            return await handler(self)
        finally:
            self.close()
            for task in background:
                task.cancel()
            await asyncio.shield(closing)

    def _loss(self) -> LinkLost:
        if not self.lost.done():
            received, sent = self._connection.protocol.close_rcvd, self._connection.protocol.close_sent
            if received is None and sent is not None and sent.code == CloseReason.TOO_LARGE:
                self.lost.set_result(LinkLost(reason="it sent a message over the size limit"))
            else:
                self.lost.set_result(LinkLost(received.code if received else None))
        first = self.lost.result()
        return LinkLost(first.close_reason, str(first))

    async def _beat(self) -> None:
        with suppress(ConnectionClosed):
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                await self._connection.pong()

    async def _watch(self, ping_timeout: float) -> None:
        silence = 0.0
        while silence < ping_timeout and min(self._patience.values()) > 0:
            # Counting beats, not the clock, keeps a stall in this process from being blamed on the peer.
            await asyncio.sleep(HEARTBEAT_SECONDS)
            silence = 0.0 if self._connection.heard else silence + HEARTBEAT_SECONDS
            self._connection.heard = False
            self._patience = {what: left - HEARTBEAT_SECONDS for what, left in self._patience.items()}
        if not self.lost.done():
            silent = f"nothing came from it for {ping_timeout:g} s"
            self.lost.set_result(LinkLost(reason=silent if min(self._patience.values()) > 0 else STALLED))
        self._connection.transport.abort()

    async def _notice_close(self) -> None:
        await self._connection.wait_closed()
        self._loss()

    async def _close_once_lost(self) -> None:
        await asyncio.shield(self.lost)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._connection.close(self._close_reason)
        self._connection.transport.abort()
