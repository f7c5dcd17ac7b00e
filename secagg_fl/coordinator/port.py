"""The `listen` port, with which the processes of one coordinator take turns.

A link outlasts the listener that took it. So a process needs the port only while it lacks a site, and the
others then ask that site to dial once more. They learn of each other from their status files.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from time import monotonic

from secagg_fl.errors import SetupError
from secagg_fl.status import ProcessStatus, StatusFile
from secagg_fl.transport.address import Address, parse_listen
from secagg_fl.transport.listen import is_port_in_use
from secagg_fl.transport.network import Network

_ALONE_SECONDS, _SHARED_SECONDS = 0.5, 0.2  # between two looks at the others
_TURN_SECONDS = 4.0  # longer than any pause between two dials


class SharedPort:
    """Holds the port unless another process of this member needs it more."""

    def __init__(self, address: Address, network: Network, status: StatusFile) -> None:
        self._address, self._network, self._status = address, network, status
        self.others: list[ProcessStatus] = []
        self._since = 0.0  # it last took the port, or gave it up

    async def open(self) -> None:
        self._look()
        try:
            await self._take()
        except SetupError as error:
            self._look()  # another may have begun at the same moment
            if not (is_port_in_use(error) and self.others):
                raise

    async def share(
        self,
        is_lacking: Callable[[], bool],
        ask: Callable[[Collection[str]], Awaitable[None]],
        gave_up: Callable[[], None],
    ) -> None:
        """Runs until it is cancelled. `ask` has those of its sites dial again."""
        while True:
            await asyncio.sleep(_SHARED_SECONDS if self.others else _ALONE_SECONDS)
            self._look()
            is_wanted = any(other.awaited and not other.is_listening for other in self.others)
            has_had_time = monotonic() > self._since + _TURN_SECONDS
            if self._network.is_listening:
                if is_wanted and (has_had_time or not is_lacking()):
                    self._network.stop_listening()
                    self._since = monotonic()
                    gave_up()
            elif holders := [other for other in self.others if other.is_listening]:
                await ask({name for holder in holders for name in holder.awaited})
            elif not is_wanted or (is_lacking() and self._is_next()):
                with suppress(SetupError):
                    await self._take()
            if self.others:
                self._status.write()

    def _is_next(self) -> bool:
        """Whoever gave the port up last waits longest for it, so that each of three gets it."""
        return monotonic() > self._since + _TURN_SECONDS * (len(self.others) - 0.5)

    def _look(self) -> None:
        listening = (other for other in self._status.others() if other.role == "coordinator" and other.listen)
        self.others = [o for o in listening if parse_listen(o.listen).port == self._address.port != 0]

    async def _take(self) -> None:
        await self._network.listen()
        self._since = monotonic()
        self._status.write()
