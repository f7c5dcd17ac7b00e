"""What `trust`, `roster` and `join` share: how a list of members changes, shown and recorded."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from secagg_fl.cli.output import counted, say, table_lines
from secagg_fl.errors import SetupError
from secagg_fl.files import explaining_os_errors
from secagg_fl.protocol.refusal import Refusal
from secagg_fl.settings import unknown
from secagg_fl.transport.identity import Member
from secagg_fl.transport.roster import Roster
from secagg_fl.worker.audit import Audit

_LOCK_SECONDS = 30


def changes(old: Mapping[str, Member], new: Mapping[str, Member]) -> dict[str, list[str]]:
    return {
        "added": sorted(new.keys() - old.keys()),
        "removed": sorted(old.keys() - new.keys()),
        "replaced": sorted(name for name in old.keys() & new.keys() if old[name].key != new[name].key),
    }


def show_roster(roster: Roster, own: Member, old: Mapping[str, Member], new: Mapping[str, Member]) -> None:
    """Its members, each with what becomes of it when `old` gives way to `new`."""
    words = {"added": "added", "removed": "REMOVED", "replaced": "KEY REPLACED"}
    changed = {name: words[kind] for kind, names in changes(old, new).items() for name in names}
    roles = {own.name: "this site", roster.coordinator: "coordinator"}
    shown = [*roster.members.values(), *(old[name] for name in changed if name not in new)]
    rows = [
        (m.name, m.fingerprint, ", ".join(filter(None, [roles.get(m.name), changed.get(m.name)])))
        for m in shown
    ]
    link = f"which the sites dial at {roster.address}" if roster.address else "which dials the sites"
    say(f"Roster {roster.serial} of {roster.coordinator}, {link}: {counted(len(roster.members), 'member')}")
    say("", *(f"  {line}" for line in table_lines(rows)), "", f"fingerprint  {roster.fingerprint}", "")


def check_removable(names: Iterable[str], own: Member, known: Collection[str]) -> None:
    for name in names:
        if name == own.name:
            raise SetupError(f"{name} is this member itself, which needs its own certificate.")
        if name not in known:
            raise SetupError(unknown(f"member {name!r}", name, known))


@contextmanager
def changing_members(folder: Path) -> Iterator[None]:
    """One such command at a time."""
    lock = FileLock(folder / ".members.lock", timeout=_LOCK_SECONDS)
    with explaining_os_errors(f"cannot write in {folder}", fix="Run as the user who owns it."):
        try:
            lock.acquire()
        except Timeout:
            raise SetupError(f"another command is changing the members of {folder}. Try again.") from None
    try:
        yield
    finally:
        lock.release()


def record(folder: Path, event: str, **facts: object) -> None:
    try:
        Audit(folder).record(event, **facts)
    except Refusal as refusal:
        raise SetupError(f"{refusal.detail} Nothing was changed. Run as the worker's user.") from None
