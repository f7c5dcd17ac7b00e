"""The trust command: the members in a folder's trust/."""

from collections.abc import Sequence
from pathlib import Path

from secagg_fl.cli.members import changes, changing_members, check_removable, record
from secagg_fl.cli.output import print_table, say
from secagg_fl.errors import SetupError
from secagg_fl.transport.identity import read_member
from secagg_fl.transport.roster import joined_rosters
from secagg_fl.transport.trust import TrustFolder


def change_or_list_trusted(folder: Path, certificates: Sequence[Path], remove: Sequence[str]) -> None:
    trust = TrustFolder(folder)
    own = trust.identity().member
    if not certificates and not remove:
        print_table([(m.name, m.fingerprint, "(this member)" * (m == own)) for m in trust().values()])
        for roster in joined_rosters(folder).values():
            say(f"roster {roster.serial} of {roster.coordinator}: {roster.fingerprint}")
        return
    added = [read_member(path) for path in certificates]
    with changing_members(folder):
        old = trust()
        check_removable(remove, own, old)
        new = trust.changed(added, remove)
        if own.name not in new:
            raise SetupError(f"one of those files is {own.name}'s own key under another name. Leave it out.")
        if new != old:
            changed = changes(old, new)
            again = changed["replaced"]
            record(folder, "trust", added=changed["added"] + again, removed=changed["removed"] + again)
            trust.write(new)
    print_table(
        [
            (name, old[name].fingerprint, "(no longer trusted)")
            for name in remove
            if new.get(name) != old[name]
        ]
        + [(m.name, m.fingerprint, "(this member)" if m == own else "(now trusted)") for m in added]
    )
    if added:
        say("Compare each fingerprint with its owner's by another channel, such as a phone call.")
