"""Who is linked to one run, and who is missing and why."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from secagg_fl.coordinator.federation.sites import Exclusion, RemoteSite
from secagg_fl.errors import SetupError
from secagg_fl.text import printable
from secagg_fl.transport import messages as m
from secagg_fl.transport.dial import ConnectFailure
from secagg_fl.transport.link import CloseReason, Link, LinkLost
from secagg_fl.transport.trust import Trust
from secagg_fl.version import __version__


class TrustUnreadable(Exception):
    """The coordinator's trust/ cannot be read just now."""


class OtherProcesses(NamedTuple):
    """Those of this coordinator with which it shares its port."""

    linked: frozenset[str] = frozenset()
    has_earlier_job: bool = False


class SiteRegistry:
    """Greets each link of a run, and keeps its site for as long as the link lasts."""

    def __init__(
        self,
        run: bytes,
        own_name: str,
        trust: Trust,
        addresses: Sequence[str],
        protocol: int | None,
        *,
        listening: bool,
        read_only: bool = False,
        rounds: int = 0,
        job: bytes = b"",
        other_processes: Callable[[], OtherProcesses] = OtherProcesses,
    ) -> None:
        self.changed = asyncio.Event()  # set when a site comes, goes or fails; whoever waits clears it
        self.run, self._own_name, self._trust, self._listening = run, own_name, trust, listening
        self._other_processes = other_processes
        versions = (protocol,) if protocol else (1, 2)
        self._greeting = m.Greeting(
            versions=versions,
            release=__version__,
            run=run,
            read_only=read_only,
            queues=True,
            rounds=rounds,
            job=job,
        )
        self._trusted = trust()
        self._labels = list(addresses)  # each becomes a name once its site has answered
        self._addresses = tuple(addresses)
        self._links: set[Link] = set()
        self._sites: dict[str, RemoteSite] = {}
        self._failures: dict[str, ConnectFailure] = {}
        self._once_linked: set[str] = set()

    async def serve(self, link: Link) -> bool:
        name = link.peer.name
        if twin := self._twin_of(link):
            self._note(self._addresses[link.place or 0], ConnectFailure(twin, refused=True))
            return False
        if link.place is not None:
            self._labels[link.place] = name
        self._links.add(link)
        try:
            site = await _greet(link, self._greeting)
            if isinstance(site, ConnectFailure):
                self._note(name, site)
                return False
            if link.place is None and site.is_older_than(0, 3) and self._other_processes().has_earlier_job:
                self._note(name, ConnectFailure("it takes one job at a time, and an earlier one is running"))
                return False
            self._enrol(site)
            loss = await asyncio.shield(link.lost)
            if self._sites.get(name) is site:
                del self._sites[name]
                self._note(name, ConnectFailure(site.hung_up_because or str(loss), loss.is_refusal))
            return not loss.is_refusal
        finally:
            self._links.discard(link)

    def dial_failed(self, place: int, failure: ConnectFailure) -> None:
        label, address = self._labels[place], self._addresses[place]
        self._note(
            label, failure if label == address else failure._replace(reason=f"{address}: {failure.reason}")
        )

    def drop_untrusted(self) -> None:
        try:
            self._trusted = self._trust()
        except SetupError as error:  # perhaps a file that is half copied: trust nobody until it is whole
            raise TrustUnreadable(str(error)) from None
        for site in self.linked():
            if self._trusted.get(site.name) != site.link.peer:
                site.link.close(CloseReason.NOT_TRUSTED)
                del self._sites[site.name]
                self._note(
                    site.name, ConnectFailure("it is no longer in the coordinator's trust/", refused=True)
                )

    def close(self, close_reason: CloseReason) -> None:
        for link in self._links:
            link.close(close_reason)

    def linked(self) -> list[RemoteSite]:
        return [site for site in self._sites.values() if not site.link.lost.done()]

    def expected(self) -> list[str]:
        """Every site of the job: by name, or by address until it has answered."""
        dialling_in = [name for name in self._trusted if name != self._own_name] if self._listening else []
        return list(dict.fromkeys([*self._labels, *dialling_in]))

    def awaited(self) -> list[str]:
        """The missing sites that may come with no person's help."""
        linked = {site.name for site in self.linked()}
        refusing = {name for name, failure in self._failures.items() if failure.refused}
        return [name for name in self.expected() if name not in linked and name not in refusing]

    def awaited_to_dial_in(self) -> list[str]:
        """A site that has refused may be mended and dial again, so these are not left out."""
        dialled, linked = set(self._labels), {site.name for site in self.linked()}
        return [name for name in self.expected() if name not in dialled and name not in linked]

    def linked_elsewhere(self) -> frozenset[str]:
        return self._other_processes().linked

    def has_linked(self, name: str) -> bool:
        return name in self._once_linked

    def why_missing(self, name: str) -> str:
        if name in self._failures:
            return self._failures[name].reason
        if name in self.linked_elsewhere():
            return "it is linked to another job of this coordinator, and has not dialled again"
        if name in self._once_linked:
            return "it was between two links as the round began"
        return "it has not answered yet" if name in self._labels else "it has not dialled in"

    def _enrol(self, site: RemoteSite) -> None:
        if old := self._sites.get(site.name):
            old.link.close(CloseReason.REPLACED)
        self._sites[site.name] = site
        self._once_linked.add(site.name)
        self._failures.pop(site.name, None)
        self.changed.set()

    def _twin_of(self, link: Link) -> str | None:
        for other in self._links:
            if other.peer == link.peer and not other.lost.done() and None not in (link.place, other.place):
                where = self._addresses[other.place or 0]
                return f"it is {link.peer.name} again, as at {where}; list each site once"
        return None

    def _note(self, name: str, failure: ConnectFailure) -> None:
        self._failures[name] = failure
        self.changed.set()


async def _greet(link: Link, greeting: m.Greeting) -> RemoteSite | ConnectFailure:
    """Agrees on the protocol and the run, and checks the site's signed key."""
    run, versions = greeting.run, greeting.versions
    try:
        with suppress(LinkLost):  # why it closed may be waiting to be read
            await link.send_promptly(greeting.encode())
        reply = m.decode(await link.receive_promptly(), m.Hello, m.Incompatible, m.Refused)
    except LinkLost as loss:
        return ConnectFailure(str(loss), loss.is_refusal)
    except TimeoutError:
        return ConnectFailure("it did not answer the greeting")
    except m.Unreadable as error:
        return ConnectFailure(f"it sent {error}", refused=True)
    match reply:
        case m.Refused():
            return ConnectFailure(str(Exclusion.of(reply)), refused=True)
        case m.Incompatible():
            return _incompatible(max(reply.versions, default=0), reply.release, versions)
    assert isinstance(reply, m.Hello)
    keys = {version: key for version, key in ((1, reply.signed_key), (2, reply.hybrid_key)) if key}
    if reply.version not in keys or not keys.keys() <= set(versions):
        return _incompatible(reply.version, reply.release, versions)
    said = (link.peer.name, keys[reply.version].discloses)
    if not all(
        (key.name, key.discloses) == said and key.is_signed_by(link.peer.key, run) for key in keys.values()
    ):
        return ConnectFailure("its channel key is not signed by its identity, under its name", refused=True)
    return RemoteSite(link, reply)


def _incompatible(theirs: int, release: str, ours: tuple[int, ...]) -> ConnectFailure:
    speaks = f"it speaks protocol {theirs} (secagg-fl {printable(release)})"
    if (theirs, ours) == (1, (2,)):
        why = f"{speaks}, and the job has `protocol` = 2; upgrade it, or remove that key"
    elif (theirs, ours) == (2, (1,)):
        why = "its [policy] asks for protocol 2, and the job has `protocol` = 1; remove that key"
    else:
        why = (
            f"{speaks} and the coordinator protocol {max(ours)} (secagg-fl {__version__}); upgrade the older"
        )
    return ConnectFailure(why, refused=True)
