"""The roster command: the coordinator signs the list of all members."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from secagg_fl.cli.members import changing_members, check_removable, show_roster
from secagg_fl.cli.output import counted, say
from secagg_fl.errors import SetupError
from secagg_fl.files import explaining_os_errors, replacing
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.starter.job_file import listen_in_job_file
from secagg_fl.transport.address import Address, parse_dial
from secagg_fl.transport.identity import Member, read_member, refuse_confusable
from secagg_fl.transport.roster import Roster, joined_path, joined_rosters, keep_roster, read_roster
from secagg_fl.transport.trust import TrustFolder, is_certificate_name


def make_roster(
    folder: Path,
    *,
    certificates: Sequence[Path],
    address: str | None,
    remove: Sequence[str],
    replace: Sequence[str],
    serial: int | None,
    out: Path | None,
) -> None:
    trust, out = TrustFolder(folder), out or folder / "roster.txt"
    identity = trust.identity()
    own = identity.member
    given = _read_certificates(certificates)
    _check_out(out)
    with changing_members(folder):
        last, trusted = _last_roster(folder, own), trust()
        before = last.members if last else trusted
        check_removable([*remove, *replace], own, {*trusted, *before, *given})
        adding = [member for member in given.values() if member.name not in remove]
        _check_new_keys(adding, trusted, replace, own)
        members = trust.changed(adding, {*remove, *replace})
        if len(members) == 1 and not last:
            raise SetupError(f"name the sites' certificates: secagg-fl roster {folder} FILE.crt...")
        dialled = _address(address, last)
        is_same = last is not None and (last.members, last.address) == (members, dialled)
        least = last.serial + (not is_same) if last else 1
        if serial is not None and serial < least:
            raise SetupError(f"--serial must be {least} or more, since sites refuse an older roster.")
        roster = Roster.signed(identity, serial or least, dialled, members.values())
        trust.write(members)
        keep_roster(folder, roster)
        with explaining_os_errors(f"cannot write {out}", fix="Choose another --out."), replacing(out) as file:
            file.write_text(roster.as_text(), encoding="ascii")
    show_roster(roster, own, before, members)
    if roster == last:
        say("Nothing has changed since the last roster.")
    if len(members) <= MIN_SITES:
        say(f"warning: it has {counted(len(members) - 1, 'site')}, and a sum needs {MIN_SITES}.")
    say(
        *listen_in_job_file(folder / "job.toml", dialled),
        f"Send {out} to every site, which runs: secagg-fl join FOLDER {out.name}",
        "Give them the fingerprint by another channel. They compare it with each other too.",
    )


def _read_certificates(paths: Sequence[Path]) -> dict[str, Member]:
    files = []
    for path in paths:
        with explaining_os_errors(f"cannot read {path}", fix=""):
            found = [f for f in path.iterdir() if is_certificate_name(f.name)] if path.is_dir() else [path]
        if not found:
            raise SetupError(f"{path} holds no .crt file. A member's own is in its trust/ folder.")
        files += sorted(found)
    first: dict[str, tuple[Path, Member]] = {}
    for file in files:
        member = read_member(file)
        other_file, other = first.setdefault(member.name, (file, member))
        if other.key != member.key:
            raise SetupError(f"{other_file} and {file} give {member.name} different keys. Leave one out.")
    refuse_confusable(member for _, member in first.values())
    return {name: member for name, (_, member) in first.items()}


def _check_out(out: Path) -> None:
    with explaining_os_errors(f"cannot write {out}", fix="Choose another --out."):
        if not out.parent.is_dir():
            raise SetupError(f"cannot write {out}: {out.parent} is not a folder. Choose another --out.")
        if out.exists():
            try:
                read_roster(out)
            except SetupError:
                raise SetupError(f"{out} is not a roster. Delete it, or choose another --out.") from None


def _last_roster(folder: Path, own: Member) -> Roster | None:
    rosters = joined_rosters(folder)
    if others := sorted(rosters.keys() - {own.name}):
        raise SetupError(
            f"{folder} has joined the roster of {others[0]}, and a coordinator needs a folder of its own. "
            f"If that was this coordinator's former name, delete {joined_path(folder, others[0])}."
        )
    return rosters.get(own.name)


def _check_new_keys(
    adding: Sequence[Member], trusted: Mapping[str, Member], replace: Sequence[str], own: Member
) -> None:
    if missing := sorted(set(replace) - {member.name for member in adding}):
        raise SetupError(f"--replace {missing[0]} needs its new .crt file too.")
    for member in adding:
        if (member.name == own.name) != (member.key == own.key):
            raise SetupError(
                f"the certificate of {member.name} is not {own.name}'s present one. Leave it out."
            )
        if trusted.get(member.name, member).key != member.key and member.name not in replace:
            raise SetupError(
                f"{member.name} has another key in trust/. If its operator confirms the new one "
                f"({member.fingerprint}), add: --replace {member.name}"
            )


def _address(text: str | None, last: Roster | None) -> Address | None:
    if text is None and last is None:
        raise SetupError("add --address HOST:PORT for the sites to dial, or --address none if you dial them.")
    if text is None or text == "none":
        return last.address if last and text is None else None
    try:
        address = parse_dial(text)
    except ValueError as error:
        raise SetupError(f"--address {error}") from None
    if address.host in ("0.0.0.0", "::"):
        raise SetupError(f"no site can dial {address}. For --address, give this host's name as they know it.")
    return address
