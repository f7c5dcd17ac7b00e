"""Decides which links a site serves: its own coordinators', and one link for each run."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.text import listed
from secagg_fl.transport import messages as m
from secagg_fl.transport.link import CloseReason, Link, LinkLost
from secagg_fl.version import __version__
from secagg_fl.worker.queue import ServedRun, TaskQueue
from secagg_fl.worker.session import Session
from secagg_fl.worker.site import Site

_REJOIN_SECONDS = 3600.0  # a run that has lost its link keeps its data so long


class ConnectionHandler:
    """Greets each link, and gives it a session or turns it away."""

    def __init__(self, *sites: Site) -> None:
        self.sites = {site.coordinator: site for site in sites}  # what each coordinator's next run gets
        self.queue = TaskQueue()
        self._log, self._audit = sites[0].log, sites[0].audit
        self._last_warnings: dict[str, str] = {}  # by member

    def warn(self, message: str, member: str = "") -> None:
        """Whoever dials keeps trying, so the same trouble is logged only once in a row."""
        if message != self._last_warnings.get(member):
            self._last_warnings[member] = message
            self._log.warning("%s", message)

    def linked(self) -> list[ServedRun]:
        return [run for run in self.queue.runs if not run.link.lost.done()]

    async def handle(self, link: Link) -> bool:
        peer = link.peer.name
        try:
            if (site := self.sites.get(peer)) is None or site.rules_for(link.peer) is None:
                link.close(CloseReason.NOT_TRUSTED)
                self._turn_away(peer, "NOT_THE_COORDINATOR", f"`coordinator` is {listed(self.sites)}")
                return False
            # A coordinator between jobs greets later; its heartbeat bounds the wait.
            greeting = m.decode(await link.receive(), m.Greeting)
            if not (
                versions := [version for version in site.policy.protocols if version in greeting.versions]
            ):
                await link.send_promptly(
                    m.Incompatible(versions=site.policy.protocols, release=__version__).encode()
                )
                self._turn_away(peer, "INCOMPATIBLE", _incompatible(greeting, site.policy.protocols))
                return False
            self.forget_lost_runs()
            run = self._known(peer, greeting)
            if run in self.linked() and link.place is not None:
                return False  # it dialled for another of that coordinator's processes, and got this one
            others = [other for other in self.linked() if other.site.coordinator == peer and other is not run]
            if len(others) >= site.policy.max_jobs:
                await link.send_promptly(m.Refused(code=Code.BUSY.name).encode())
                self._turn_away(
                    peer, Code.BUSY.name, f"it has {len(others)} here already, as `max_jobs` allows"
                )
                return False
            return await self._serve(self._join(self.sites[peer], run, link, greeting), greeting, versions)
        except Refusal as refusal:
            with suppress(LinkLost, TimeoutError):
                await link.send_promptly(m.Refused(code=refusal.code.name).encode())
            self.warn(f"turned away {peer}: {refusal.detail}", peer)
        except LinkLost as loss:
            if loss.close_reason == CloseReason.NOT_TRUSTED:
                self.warn(f"{peer} turned this site away: {loss}", peer)
        except m.Unreadable as error:
            link.close(CloseReason.BAD_MESSAGE)
            self._turn_away(peer, Code.MALFORMED.name, f"it sent {error}")
        except TimeoutError:
            link.close(CloseReason.TIMED_OUT)
            self.warn(f"gave up on the link to {peer}: a transfer stalled", peer)
        return False

    def _known(self, coordinator: str, greeting: m.Greeting) -> ServedRun | None:
        wanted = (coordinator, greeting.run, greeting.read_only)
        return next(
            (r for r in self.queue.runs if (r.site.coordinator, r.id, r.is_read_only) == wanted), None
        )

    def _join(self, site: Site, run: ServedRun | None, link: Link, greeting: m.Greeting) -> ServedRun:
        names = {"coordinator": site.coordinator, "run": greeting.run.hex()}
        if greeting.read_only:
            site.audit.record("check", **names)
            site.log.info("%s is checking this site, or asking for statistics", site.coordinator)
        else:
            site.audit.record("link", **names, fingerprint=link.peer.fingerprint)
            site.log.info("joined run %s of %s", greeting.run.hex()[:8], site.coordinator)
        if run is None:
            for other in self._unlinked():
                other.blobs.clear()
                if greeting.job and (other.site.coordinator, other.job) == (site.coordinator, greeting.job):
                    site = other.site
                    self.queue.remove(other)
            self.queue.runs.append(
                run := ServedRun(site, greeting.run, link, greeting.read_only, greeting.job)
            )
        else:
            run.link.close(CloseReason.REPLACED)
            # A new store, so that the old session, which may take a moment to end, cannot write to it.
            run.link, run.blobs, run.unlinked_since = link, run.blobs.hand_over(), float("inf")
        run.rounds = greeting.rounds or None
        self._last_warnings.pop(site.coordinator, None)
        return run

    def forget_lost_runs(self) -> None:
        """A coordinator that was killed never says that its job has ended."""
        kept: Counter[str] = Counter()
        for run in reversed(self._unlinked()):
            kept[name := run.site.coordinator] += 1
            if kept[name] > run.site.policy.max_jobs or monotonic() > run.unlinked_since + _REJOIN_SECONDS:
                self.queue.remove(run)

    def _unlinked(self) -> list[ServedRun]:
        return [run for run in self.queue.runs if run.link.lost.done()]

    async def _serve(self, run: ServedRun, greeting: m.Greeting, versions: Sequence[int]) -> bool:
        link, began, has_ended = run.link, monotonic(), run.is_read_only
        try:
            await Session(run, self.queue, versions, greeting.queues).serve()
        except LinkLost as loss:
            if not run.is_read_only:
                self._log.info("left run %s: %s", run.id.hex()[:8], loss)
            has_ended |= loss.close_reason == CloseReason.JOB_ENDED
        finally:
            if run.link is link:
                self.queue.unlink(run, has_ended)
        return has_ended or monotonic() - began > 1  # links that keep breaking at once back off

    def _turn_away(self, peer: str, code: str, why: str) -> None:
        message = f"turned away {peer}: {why}"
        if message != self._last_warnings.get(peer):
            with suppress(Refusal):
                self._audit.record("refusal", coordinator=peer, code=code)
        self.warn(message, peer)


def _incompatible(greeting: m.Greeting, allowed: Sequence[int]) -> str:
    theirs = (
        f"it asks for protocol {(asked := max(greeting.versions, default=0))} (secagg-fl {greeting.release})"
    )
    if asked == 1:
        return f"{theirs}, which this site's [policy] `min_protocol`, `colluders` or `strict` rules out"
    return f"{theirs}, and this site has protocol {max(allowed)} (secagg-fl {__version__}); upgrade the older"
