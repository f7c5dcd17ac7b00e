"""Who is linked to one run, who is missing and why, and waiting for enough of them."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Literal

from secagg_fl.coordinator.crowd import form_crowd
from secagg_fl.coordinator.remote import Absence, Absences, RemoteSite, gather
from secagg_fl.errors import SetupError
from secagg_fl.protocol.terms import FEWEST_SITES, VERSION
from secagg_fl.tasks import train
from secagg_fl.text import listed, printable
from secagg_fl.transport import messages as m
from secagg_fl.transport.dial import Trouble
from secagg_fl.transport.link import Farewell, Link, LinkLost
from secagg_fl.transport.trust import Trust
from secagg_fl.version import __version__

_POLL_SECONDS = 1.0
_GRACE_SECONDS = 2.0  # for a site to link again after the coordinator itself hung up on it
_REFUSALS = (Farewell.NOT_TRUSTED, Farewell.TOO_LARGE)

Announce = Callable[[str], None]


class Roster:
    def __init__(
        self,
        run: bytes,
        own_name: str,
        trust: Trust,
        addresses: Sequence[str],
        *,
        listening: bool,
        min_workers: int | Literal["all"],
    ) -> None:
        self._run, self._own_name, self._trust = run, own_name, trust
        self._listening, self._min_workers = listening, min_workers
        self._trusted = trust()
        self._labels = list(addresses)  # each becomes a name once its site has answered
        self._addresses = tuple(addresses)
        self._links: set[Link] = set()
        self._sites: dict[str, RemoteSite] = {}
        self._troubles: dict[str, Trouble] = {}
        self._grace: dict[str, float] = {}
        self._once_linked: set[str] = set()
        self._changed = asyncio.Event()
        self._clock = asyncio.get_running_loop().time

    async def serve(self, link: Link) -> bool:
        """Greets a site, and keeps it on the roster for as long as its link lasts."""
        name = link.peer.name
        if twin := self._twin_of(link):
            self._note(self._addresses[link.place or 0], Trouble(twin, refused=True))
            return False
        if link.place is not None:
            self._labels[link.place] = name
        self._links.add(link)
        try:
            site = await self._greet(link)
            if isinstance(site, Trouble):
                self._note(name, site)
                return False
            if old := self._sites.get(name):
                old.link.close(Farewell.REPLACED)
            self._sites[name] = site
            self._once_linked.add(name)
            self._troubles.pop(name, None)
            self._changed.set()
            loss = await asyncio.shield(link.lost)
            if self._sites.get(name) is site:
                del self._sites[name]
                if site.hung_up_because:
                    self._grace[name] = self._clock() + _GRACE_SECONDS
                self._note(name, Trouble(site.hung_up_because or str(loss), loss.farewell in _REFUSALS))
            return loss.farewell not in _REFUSALS
        finally:
            self._links.discard(link)

    def dial_failed(self, place: int, trouble: Trouble) -> None:
        label, address = self._labels[place], self._addresses[place]
        self._note(
            label, trouble if label == address else trouble._replace(reason=f"{address}: {trouble.reason}")
        )

    def close(self, farewell: Farewell) -> None:
        for link in self._links:
            link.close(farewell)

    def needed(self) -> int:
        return max(len(self._expected()), FEWEST_SITES) if self._min_workers == "all" else self._min_workers

    async def wait_for_all(self, seconds: float, announce: Announce) -> None:
        """At the start: waits for every site that has not refused."""
        deadline = self._clock() + seconds
        await self._wait_until(lambda: not self._awaited(), min(deadline, self._clock() + _POLL_SECONDS))
        if self._awaited() and self._clock() < deadline:
            announce(f"waiting up to {seconds:g} s (`join_timeout`) for {self._describe(self._awaited())}")
            await self._wait_until(lambda: not self._awaited(), deadline)

    async def choose(
        self, patience: float, announce: Announce, failing: Collection[str] = ()
    ) -> tuple[list[RemoteSite], Absences]:
        """Returns a round's sites, and why the others are out. It waits only while that can help.

        With `failing`, it also waits for lost sites that could stand in for those.
        """
        await asyncio.sleep(0)  # links that were just closed leave the roster
        grace, self._grace = self._grace, {}
        await self._wait_until(
            lambda: grace.keys().isdisjoint(self._awaited()), max(grace.values(), default=0)
        )
        deadline, announced = self._clock() + patience, None
        while True:
            self._changed.clear()
            crowd, absent = await self._survey()
            awaited = [name for name in self._awaited() if not failing or name in self._once_linked]
            sound = [site for site in crowd if site.name not in failing]
            hopeful = [s for s in self._linked() if train.KIND not in s.barred and s.name not in failing]
            can_improve = (awaited or self._changed.is_set()) and len(hopeful) + len(awaited) >= self.needed()
            if len(sound) >= self.needed() or not can_improve or self._clock() >= deadline:
                return crowd, absent
            if awaited and awaited != announced:
                announced = awaited
                left = f"{deadline - self._clock():.0f} s (`rejoin_timeout`)"
                announce(f"too few sites for a round; waiting up to {left} for {self._describe(awaited)}")
            await self._wait_until(self._changed.is_set, min(deadline, self._clock() + _POLL_SECONDS))

    def could_reach_enough(self) -> bool:
        willing = [site for site in self._linked() if train.KIND not in site.barred]
        return len(willing) + len(self._awaited()) >= self.needed()

    def expire_standings(self) -> None:
        for site in self._sites.values():
            site.has_fresh_standing = False

    async def _survey(self) -> tuple[list[RemoteSite], Absences]:
        self._check_trust()
        absent: Absences = {}
        sites = []
        for site in self._linked():
            if barred := site.barred.get(train.KIND):
                absent[site.name] = barred
            else:
                sites.append(site)
        await gather([s for s in sites if not s.has_fresh_standing], RemoteSite.update_standing, absent)
        sites = [site for site in sites if site.name not in absent and not site.link.lost.done()]
        crowd = form_crowd(sites, absent)
        if len(crowd) < len(sites):  # someone may copy the missing certificate at any time
            self.expire_standings()
        present = {site.name for site in crowd}
        for name in self._expected():
            if name not in present and name not in absent:
                absent[name] = Absence(self._reason(name))
        return crowd, absent

    def _check_trust(self) -> None:
        try:
            self._trusted = self._trust()
        except SetupError as error:  # perhaps a file that is half copied: trust nobody until it is whole
            raise TrustUnreadable(str(error)) from None
        for site in self._linked():
            if self._trusted.get(site.name) != site.link.peer:
                site.link.close(Farewell.NOT_TRUSTED)
                del self._sites[site.name]
                self._note(site.name, Trouble("it is no longer in the coordinator's trust/", refused=True))

    async def _greet(self, link: Link) -> RemoteSite | Trouble:
        try:
            with suppress(LinkLost):  # why it closed may be waiting to be read
                await link.send_promptly(
                    m.Greeting(versions=(VERSION,), release=__version__, run=self._run).encode()
                )
            reply = m.decode(await link.receive_promptly(), m.Hello, m.Incompatible, m.Refused)
        except LinkLost as loss:
            return Trouble(str(loss), loss.farewell in _REFUSALS)
        except TimeoutError:
            return Trouble("it did not answer the greeting")
        except m.Unreadable as error:
            return Trouble(f"it sent {error}", refused=True)
        match reply:
            case m.Refused():
                return Trouble(str(Absence.of(reply)), refused=True)
            case m.Incompatible(versions=versions, release=release):
                return _incompatible(max(versions, default=0), release)
        assert isinstance(reply, m.Hello)
        if reply.version != VERSION:
            return _incompatible(reply.version, reply.release)
        if reply.card.name != link.peer.name or not reply.card.is_signed_by(link.peer.key, self._run):
            return Trouble("its channel key is not signed by its identity, under its name", refused=True)
        return RemoteSite(link, reply)

    def _twin_of(self, link: Link) -> str | None:
        for other in self._links:
            if other.peer == link.peer and not other.lost.done() and None not in (link.place, other.place):
                where = self._addresses[other.place or 0]
                return f"it is {link.peer.name} again, as at {where}; list each site once"
        return None

    def _linked(self) -> list[RemoteSite]:
        return [site for site in self._sites.values() if not site.link.lost.done()]

    def _expected(self) -> list[str]:
        dialling_in = [name for name in self._trusted if name != self._own_name] if self._listening else []
        return list(dict.fromkeys([*self._labels, *dialling_in]))

    def _awaited(self) -> list[str]:
        linked = {site.name for site in self._linked()}
        refusing = {name for name, trouble in self._troubles.items() if trouble.refused}
        return [name for name in self._expected() if name not in linked and name not in refusing]

    def _reason(self, name: str) -> str:
        if name in self._troubles:
            return self._troubles[name].reason
        if name in self._once_linked:
            return "its link was lost as the round began"
        return "it has not answered yet" if name in self._labels else "it has not dialled in"

    def _describe(self, names: Sequence[str]) -> str:
        return listed(f"{name} ({self._reason(name)})" for name in names)

    def _note(self, name: str, trouble: Trouble) -> None:
        self._troubles[name] = trouble
        self._changed.set()

    async def _wait_until(self, condition: Callable[[], bool], deadline: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()


class TrustUnreadable(Exception):
    pass


def _incompatible(version: int, release: str) -> Trouble:
    return Trouble(
        f"it speaks protocol {version} (secagg-fl {printable(release)}) and the coordinator "
        f"protocol {VERSION} (secagg-fl {__version__}); upgrade the older",
        refused=True,
    )
