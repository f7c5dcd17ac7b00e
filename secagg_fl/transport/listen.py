"""Accepting links. A stranger's connections are few, short-lived and the first to go."""

import asyncio
import errno
import os
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, cast

from websockets.asyncio.server import Server, ServerConnection, serve

from secagg_fl.errors import SetupError
from secagg_fl.text import os_reason
from secagg_fl.transport import websocket
from secagg_fl.transport.address import Address
from secagg_fl.transport.trust import Tls
from secagg_fl.transport.websocket import Listening, WebSocketLink

HANDSHAKE_SECONDS = 30.0
_ACCEPTED_AT_ONCE = 16  # each takes a file descriptor before any can be evicted
_BACKLOG = 1024


class _EarlyData(asyncio.Protocol):
    """Holds what arrives between the end of the TLS handshake and the websocket's start."""

    def __init__(self) -> None:
        self.data = b""

    def data_received(self, data: bytes) -> None:
        self.data += data


class _Accepted(Listening, ServerConnection):
    """Starts TLS itself, so that each connection meets today's trust/ and each failure can be logged."""

    listener: "Listener"
    host = ""
    started = False
    before_tls = b""  # uvloop reads once even from a connection that was paused as it was made

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._plain = cast(asyncio.Transport, transport)
        self.listener.admit(self, self._plain)

    def data_received(self, data: bytes) -> None:
        if self.started:
            return super().data_received(data)
        self.before_tls += data
        self._plain.pause_reading()

    def hand_to_tls(self) -> None:
        data, tls = memoryview(self.before_tls), cast(asyncio.BufferedProtocol, self._plain.get_protocol())
        while data and not self._plain.is_closing():
            room = memoryview(tls.get_buffer(len(data)))[: len(data)]
            room[:], data = data[: len(room)], data[len(room) :]
            tls.buffer_updated(len(room))

    def start(self, secured: asyncio.Transport, early: bytes) -> None:
        self.started = True
        secured.set_protocol(self)
        super().connection_made(secured)
        if early:
            self.data_received(early)

    def eof_received(self) -> None:
        if self.started:
            super().eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.started:
            super().connection_lost(exc)


class Listener:
    """Hands each link from a trusted member to `use`, and tells `turned_away` of the others."""

    def __init__(
        self,
        tls: Tls,
        use: Callable[[WebSocketLink], Awaitable[object]],
        turned_away: Callable[[str, str], None],
        max_pending: int,
    ) -> None:
        self._tls, self._use, self._turned_away, self._max_pending = tls, use, turned_away, max_pending
        self._pending: dict[asyncio.Task[None], tuple[str, asyncio.Transport]] = {}  # oldest first
        self._server: Server | None = None
        self._is_wanted = False

    async def open(self, address: Address, max_message: int) -> Address:
        def accepted(*args: Any, **kwargs: Any) -> _Accepted:
            connection = _Accepted(*args, **kwargs)
            connection.listener = self
            return connection

        try:
            self._server = await serve(
                self._serve,
                *address,
                create_connection=cast(type[ServerConnection], accepted),
                server_header=None,
                backlog=_ACCEPTED_AT_ONCE,
                **websocket.options(max_message, HANDSHAKE_SECONDS),
            )
        except OSError as error:
            raise SetupError(f"cannot listen on {address}: {_why_not(error)}") from None
        self._is_wanted = True
        for listening in self._server.sockets:  # asyncio has one number for the batch and for the queue
            with listening.dup() as same:
                same.listen(_BACKLOG)
        return address._replace(port=self._server.sockets[0].getsockname()[1])

    @property
    def is_open(self) -> bool:
        """On Windows, one failed accept closes the socket behind asyncio's back."""
        return (
            self._server is not None
            and all(s.fileno() >= 0 for s in self._server.sockets)
            and self._is_wanted
        )

    def stop_accepting(self) -> None:
        """Frees the port. The links stay."""
        if self._server is not None and self._is_wanted:
            self._is_wanted = False
            self._server.server.close()  # at once, where the next line would take a turn of the loop
            self._server.close(close_connections=False)
            for task in list(self._pending):
                self._evict(task)

    async def close(self) -> None:
        if self._server is not None:
            self.stop_accepting()
            await asyncio.wait([asyncio.ensure_future(self._server.wait_closed())], timeout=3)

    def admit(self, connection: _Accepted, plain: asyncio.Transport) -> None:
        plain.pause_reading()
        connection.host = str((plain.get_extra_info("peername") or ["?"])[0])
        if len(self._pending) >= self._max_pending:
            # The oldest of the busiest host goes, so that one host's flood costs only that host.
            ((busiest, _),) = Counter(host for host, _ in self._pending.values()).most_common(1)
            self._evict(next(task for task, (host, _) in self._pending.items() if host == busiest))
        task = asyncio.create_task(self._secure(connection, plain))
        self._pending[task] = (connection.host, plain)
        task.add_done_callback(lambda done: self._pending.pop(done, None))

    def _evict(self, task: "asyncio.Task[None]") -> None:
        _, plain = self._pending.pop(task)
        if task.cancel():
            plain.abort()

    async def _secure(self, connection: _Accepted, plain: asyncio.Transport) -> None:
        early, loop = _EarlyData(), asyncio.get_running_loop()
        try:
            context = self._tls.context(server=True)
            loop.call_soon(connection.hand_to_tls)  # by then start_tls has taken the connection over
            secured = await loop.start_tls(
                plain,
                early,
                context,
                server_side=True,
                ssl_handshake_timeout=HANDSHAKE_SECONDS,
            )
        except ssl.SSLCertVerificationError:
            self._turned_away(
                connection.host,
                "its key is not in trust/; use a roster that has it, or add its .crt with `secagg-fl trust`",
            )
        except SetupError as error:
            self._turned_away(connection.host, str(error))
        except OSError:
            pass  # a port scan, or a dialler that does not trust this member and says so in its own log
        else:
            if secured is not None and not secured.is_closing():
                connection.start(secured, early.data)
                return
        plain.abort()

    async def _serve(self, connection: ServerConnection) -> None:
        assert isinstance(connection, _Accepted)
        peer = self._tls.peer(connection.transport.get_extra_info("ssl_object"))
        if peer is None:
            self._turned_away(connection.host, "its key is not that of another member in trust/")
        else:
            await self._use(WebSocketLink(connection, peer, None))


def _why_not(error: OSError) -> str:
    match error.errno:
        case errno.EADDRINUSE:
            return "the port is in use. Stop the program that has it, or choose another port in `listen`."
        case errno.EACCES:
            return "ports below 1024 need special rights. Grant them, or choose a higher port in `listen`."
    reason = os.strerror(error.errno) if error.errno and error.errno > 0 else os_reason(error)
    return f"{reason}. `listen` takes an address of this host, or 0.0.0.0 for all of them."


def is_port_in_use(error: SetupError) -> bool:
    return isinstance(cause := error.__context__, OSError) and cause.errno == errno.EADDRINUSE
