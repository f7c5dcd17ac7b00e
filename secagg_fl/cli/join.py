"""The join command: a site's operator accepts a roster."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from secagg_fl.cli.members import changes, changing_members, record, show_roster
from secagg_fl.cli.output import say
from secagg_fl.errors import SetupError
from secagg_fl.starter.worker_file import WorkerFile
from secagg_fl.text import listed
from secagg_fl.transport.identity import Member, refuse_confusable
from secagg_fl.transport.roster import Roster, joined_path, joined_rosters, keep_roster, read_roster
from secagg_fl.transport.trust import TrustFolder


@dataclass(frozen=True)
class _Plan:
    own: Member
    is_new: bool
    old: Mapping[str, Member]
    new: Mapping[str, Member]
    file: WorkerFile
    notes: list[str]


def join_roster(
    folder: Path,
    *,
    roster: Path,
    fingerprint: str | None,
    datasets: Sequence[str],
    listen: str | None,
    starting: bool,
    **table: Any,
) -> None:
    """`table` holds keys for the datasets."""
    offered, keys = (
        read_roster(roster),
        {key: value for key, value in table.items() if value not in (None, ())},
    )
    plan = _plan(folder, offered, datasets, keys, listen)
    show_roster(offered, plan.own, plan.old, plan.new)
    if plan.file.edits:
        say(f"In {plan.file.path}:", *(f"  {edit}" for edit in plan.file.edits), "")
    if notes := [*plan.notes, *plan.file.notes]:
        say(*notes, "")
    if plan.is_new or fingerprint is not None:
        _confirm(offered, fingerprint)
    with changing_members(folder):
        if _plan(folder, offered, datasets, keys, listen) != plan:
            raise SetupError(f"{folder} changed while you were deciding. Run this again.")
        if plan.is_new:
            facts = {"coordinator": offered.coordinator, "serial": offered.serial}
            record(folder, "roster", **facts, fingerprint=offered.fingerprint, **changes(plan.old, plan.new))
        # In this order, a second run after a crash finishes the work: the kept roster marks it as done.
        plan.file.write()
        if plan.is_new:
            TrustFolder(folder).write(plan.new)
            keep_roster(folder, offered)
    say(f"{plan.own.name} has {'' if plan.is_new else 'already '}joined roster {offered.serial}.")
    if starting:
        return
    if plan.file.edits:
        say(f"Start the worker, or restart it if it runs: secagg-fl worker {plan.file.path}")
    elif plan.is_new:
        say("A running worker needs no restart.")


def _plan(
    folder: Path, roster: Roster, datasets: Sequence[str], keys: Mapping[str, Any], listen: str | None
) -> _Plan:
    trust, others = TrustFolder(folder), joined_rosters(folder)
    own, old, last = trust.identity().member, trust(), others.pop(roster.coordinator, None)
    if own.name == roster.coordinator or own.name in others:
        raise SetupError(
            f"{folder} is the coordinator {own.name}'s, and only a site's folder joins a roster."
        )
    _check_serial(roster, last)
    _check_own_place(roster, own, trust)
    file = WorkerFile.read(folder / "worker.toml")
    file.serve(roster, last, known={*old, *others}, datasets=datasets, keys=keys, listen=listen)
    if roster == last:  # it must not undo `trust --remove`
        missing = [name for name, member in roster.members.items() if old.get(name) != member]
        note = (
            f"warning: trust/ no longer holds {listed(missing)} as this roster does, and is left so. To undo "
            f"that, delete {joined_path(folder, roster.coordinator)} and join again."
        )
        return _Plan(own, False, old, old, file, [note] if missing else [])
    by_hand = [name for name in file.coordinators if name != roster.coordinator and name not in others]
    for name in by_hand:
        file.keep_sites(name, old)
    needed = _needed_by_others(old, others, by_hand, last)
    _refuse_conflicts(roster, old, needed, folder)
    new = {name: old[name] for name in needed} | dict(roster.members)
    refuse_confusable(new.values())
    return _Plan(own, True, old, new, file, _notes(roster, last, old, needed, by_hand))


def _check_serial(roster: Roster, last: Roster | None) -> None:
    if last is None or roster == last or roster.serial > last.serial:
        return
    how = "is older than" if roster.serial < last.serial else "differs from"
    raise SetupError(
        f"roster {roster.serial} of {roster.coordinator} {how} roster {last.serial}, which this site has "
        "joined. Ask for the newest, and tell the other members if there are two of one number. "
        f"A coordinator that has lost its last roster makes the next with --serial {last.serial + 1}."
    )


def _check_own_place(roster: Roster, own: Member, trust: TrustFolder) -> None:
    named = roster.members.get(own.name)
    if named and named.key == own.key:
        return
    problem = f"this site, {own.name}, is not in the roster."
    if named:
        problem = (
            f"the roster's {own.name} has another key ({named.fingerprint}) than this site "
            f"({own.fingerprint}). If that was never yours, tell the other members not to join."
        )
    for member in roster.members.values():
        if member.key == own.key:
            problem = f"the roster calls this site {member.name}, and its name is {own.name}."
    raise SetupError(f"{problem} Send {trust.file_of(own)} to the coordinator, for a new roster.")


def _needed_by_others(
    old: Mapping[str, Member], others: Mapping[str, Roster], by_hand: Sequence[str], last: Roster | None
) -> dict[str, str]:
    """The trusted members that this roster must leave alone, each with a coordinator that needs it."""
    needed: dict[str, str] = {}
    for coordinator in by_hand:  # with no roster, any member that did not come by this one's may be its own
        needed |= {n: coordinator for n in old if n == coordinator or not (last and n in last.members)}
    for coordinator, other in others.items():
        needed |= {name: coordinator for name, member in other.members.items() if old.get(name) == member}
    return needed


def _refuse_conflicts(
    roster: Roster, old: Mapping[str, Member], needed: Mapping[str, str], folder: Path
) -> None:
    by_key = {member.key: member for member in roster.members.values()}
    for name, coordinator in needed.items():
        member = roster.members.get(name) or by_key.get(old[name].key)
        if member and (member.name, member.key) != (name, old[name].key):
            what = "another key" if member.name == name else f"another name ({member.name})"
            raise SetupError(
                f"this roster gives {name} {what} than it has for {coordinator}. If {name} confirms that "
                f"change, first run: secagg-fl trust {folder} --remove {name}"
            )


def _notes(
    roster: Roster,
    last: Roster | None,
    old: Mapping[str, Member],
    needed: Mapping[str, str],
    by_hand: Sequence[str],
) -> list[str]:
    name, before, notes = roster.coordinator, last.members if last else {}, []
    signer = roster.members[name]
    if (before.get(name) or old.get(name, signer)).key != signer.key:
        notes.append(f"warning: {name} has signed with a NEW KEY. Anyone could have: ask its operator.")
    if last and last.address != roster.address:
        notes.append(f"The address has changed, from {last.address or 'none'} to {roster.address or 'none'}.")
    if back := [n for n, member in before.items() if n not in old and roster.members.get(n) == member]:
        notes.append(f"warning: this brings back {listed(back)}, with the key that was removed from trust/.")
    if staying := [n for n in before if n in needed and n not in roster.members]:
        notes.append(f"No longer in this roster, but kept in trust/ for another: {listed(staying)}.")
    if by_hand:
        notes.append(
            f"warning: {listed(by_hand)} has no roster here, so `sites` in worker.toml keeps its members. A "
            "running worker serves it again only after a restart. If this site no longer serves it, correct "
            "`coordinator` in worker.toml first."
        )
    return notes


def _confirm(roster: Roster, given: str | None) -> None:
    say(
        "Compare this fingerprint with every other member, and not only with the coordinator, by phone or in",
        "a meeting. A name that nobody answers for may be the coordinator's own invention.",
    )
    if given is None:
        if not sys.stdin.isatty():
            raise SetupError(
                "nothing was changed. With no terminal to ask on, add --fingerprint with theirs."
            )
        given = click.prompt("Type the fingerprint that they have", default="", show_default=False)
    typed, real = (re.sub(r"[\W_]", "", text).lower() for text in (given, roster.fingerprint))
    if len(typed) != len(real):
        raise SetupError(
            f"nothing was changed. Give the roster's whole fingerprint: {len(real) // 4} groups of 4."
        )
    if typed != real:
        raise SetupError(
            "that is not this roster's fingerprint, and nothing was changed. Unless it was mistyped, "
            "you and they hold different rosters: tell the other members."
        )
