"""A member's links. It listens, dials or both, and hands every link to one handler."""

import asyncio
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated

from pydantic import Field

from secagg_fl.errors import SetupError
from secagg_fl.settings import Settings
from secagg_fl.transport.address import Address, ListenAddress
from secagg_fl.transport.dial import ConnectFailure, DialFailed, ProxySetting, dial, proxy_for
from secagg_fl.transport.link import LinkHandler
from secagg_fl.transport.listen import Listener
from secagg_fl.transport.messages import MAX_MESSAGE_BYTES
from secagg_fl.transport.trust import Tls, TrustFolder
from secagg_fl.transport.websocket import HEARTBEAT_SECONDS, WebSocketLink

MAX_PENDING_HANDSHAKES = 256
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 3.0
_ATTEMPT_SPACING = 5.0

_log = logging.getLogger(__name__)
_jitter = random.Random()  # its own generator: training seeds the global one


class LinkSettings(Settings):
    """The keys that worker.toml and job.toml have in common."""

    listen: ListenAddress | None = None
    proxy: ProxySetting = None
    ping_timeout: Annotated[float, Field(ge=2 * HEARTBEAT_SECONDS, allow_inf_nan=False)] = 40.0


class Network:
    """Redials each address for as long as it is open, and accepts links where `listen` is set."""

    def __init__(
        self,
        trust: TrustFolder,
        settings: LinkSettings,
        addresses: Sequence[Address],
        *,
        handler: LinkHandler,
        dial_failed: Callable[[int, ConnectFailure], None],
        turned_away: Callable[[str], None],
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        max_pending_handshakes: int = MAX_PENDING_HANDSHAKES,
        further_links: int = 0,  # the most that it dials to one address on request, beside the first
    ) -> None:
        self.address: Address | None = None  # where it listens, once open
        self._tls, self._settings, self._max_message = Tls(trust), settings, max_message_bytes
        self._routes = [(address, proxy_for(address, settings.proxy)) for address in addresses]
        self._handler, self._dial_failed, self._turned_away = handler, dial_failed, turned_away
        self._listener = Listener(self._tls, self._use, self._note_stranger, max_pending_handshakes)
        self._strangers: set[tuple[str, str]] = set()
        self._chores: set[asyncio.Task[None]] = set()
        self._watching: asyncio.Task[None] | None = None
        self._dialling_again: set[int] = set()
        self._further_links = further_links
        self._further: defaultdict[int, set[asyncio.Task[None]]] = defaultdict(set)  # links, by place
        self._in_use: set[asyncio.Task[bool]] = set()
        self._hurry = asyncio.Event()
        self._closed = False

    async def open(self, *, listen: bool = True) -> None:
        if listen and self._settings.listen:
            await self.listen()
        for place in range(len(self._routes)):
            self._start(self._keep_dialling(place))

    @property
    def is_listening(self) -> bool:
        return self._listener.is_open

    async def listen(self) -> None:
        assert self._settings.listen
        self.stop_listening()
        self.address = await self._listener.open(self.address or self._settings.listen, self._max_message)
        self._watching = self._start(self._keep_listening())

    def stop_listening(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._listener.stop_accepting()

    def _dial_once_more(self, place: int) -> None:
        """One more link to an address that has one, since several processes may take turns behind it."""
        has_room = len(self._further[place]) < self._further_links
        if has_room and place not in self._dialling_again and not self._closed:
            self._dialling_again.add(place)
            self._further[place].add(task := self._start(self._dial_again(place)))
            task.add_done_callback(self._further[place].discard)

    def dial_now(self) -> None:
        """Cuts every pause between dials short."""
        self._hurry.set()
        self._hurry = asyncio.Event()

    async def close(self) -> None:
        self._closed = True
        tasks = [*self._chores, *self._in_use]
        for task in tasks:
            task.cancel()
        await asyncio.gather(self._listener.close(), *tasks, return_exceptions=True)

    def _start(self, chore: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)
        return task

    async def _keep_listening(self) -> None:
        while True:
            await asyncio.sleep(_LONGEST_PAUSE)
            if self.address and not self._listener.is_open:
                self._listener.stop_accepting()
                try:
                    await self._listener.open(self.address, self._max_message)
                except SetupError as error:
                    self._turned_away(str(error))

    async def _dial_again(self, place: int) -> None:
        address, proxy = self._routes[place]
        try:
            link = await dial(address, place, self._tls, proxy, self._max_message)
        except (DialFailed, SetupError):  # whoever asked will ask again
            return
        finally:
            self._dialling_again.discard(place)
        await self._use(link)

    async def _use(self, link: WebSocketLink) -> bool:
        if self._closed:
            return False
        if link.place is not None:
            link.when_asked_to_dial_again(partial(self._dial_once_more, link.place))
        task = asyncio.create_task(link.run(self._handler, self._settings.ping_timeout))
        self._in_use.add(task)
        task.add_done_callback(self._in_use.discard)
        await asyncio.wait([task])
        if task.cancelled():
            return False
        if error := task.exception():  # one link's surprise must not stop the member
            _log.error("the link to %s failed", link.peer.name, exc_info=error)
            return False
        return task.result()

    async def _keep_dialling(self, place: int) -> None:
        address, proxy = self._routes[place]
        clock = asyncio.get_running_loop().time
        pause, last = _FIRST_PAUSE, None
        while True:
            if pause > 2 * _FIRST_PAUSE and self._further.get(place):  # over those it is told when to dial
                await asyncio.wait(self._further[place])
                pause = _FIRST_PAUSE
            began = clock()
            try:
                link = await dial(address, place, self._tls, proxy, self._max_message)
            except Exception as error:  # whatever went wrong, a dialler that ends never links again
                refused = isinstance(error, DialFailed) and error.refused
                failure = ConnectFailure(str(error) or repr(error), refused)
                # A member that dies mid-handshake looks like one that refuses, but only once.
                if not failure.refused or failure == last:
                    self._dial_failed(place, failure)
                elif last is None or not last.refused:
                    pause = _FIRST_PAUSE
                last = failure
                wait = min(pause, max(_FIRST_PAUSE, began + _ATTEMPT_SPACING - clock()))
            else:
                last = None
                if await self._use(link):
                    pause = _FIRST_PAUSE
                wait = pause
            with suppress(TimeoutError):
                async with asyncio.timeout(wait * _jitter.uniform(0.7, 1)):
                    await self._hurry.wait()
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _note_stranger(self, host: str, why: str) -> None:
        if len(self._strangers) < 1000 and (host, why) not in self._strangers:  # a flood cannot fill the log
            self._strangers.add((host, why))
            self._turned_away(f"turned away a connection from {host}: {why}")
