"""A roster: all members' certificates, with the coordinator's name and address, under its signature.

The signature only shows that a roster is whole and whose it is. A site trusts it because its operator has
compared the fingerprint with the other members. No roster is ever read from a link.
"""

import base64
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import Field

from secagg_fl.errors import SetupError
from secagg_fl.files import explaining_os_errors, replacing
from secagg_fl.protocol.parameters import sha256
from secagg_fl.settings import Settings, blaming
from secagg_fl.transport.address import Address, DialAddress
from secagg_fl.transport.identity import (
    NOT_A_CERTIFICATE,
    Identity,
    Member,
    parse_certificate,
    read_regular_file,
    refuse_confusable,
)

MAX_MEMBERS, MAX_SERIAL = 10_000, 10**9
_FORMAT = 1
_BEGIN, _END = "BEGIN SECAGG-FL ROSTER", "END SECAGG-FL ROSTER"


class _Fields(Settings):
    format: int
    serial: Annotated[int, Field(ge=1, le=MAX_SERIAL)]
    coordinator: str
    address: DialAddress | None
    certificates: Annotated[list[str], Field(max_length=MAX_MEMBERS)]
    signature: str


@dataclass(frozen=True)
class Roster:
    """One issue of a coordinator's list of members. With no address, the coordinator dials the sites."""

    serial: int
    coordinator: str
    address: Address | None
    members: Mapping[str, Member]
    signature: bytes = b""

    @classmethod
    def signed(cls, by: Identity, serial: int, address: Address | None, members: Iterable[Member]) -> Self:
        ordered = sorted(members, key=lambda member: member.name)
        if len(ordered) > MAX_MEMBERS:
            raise SetupError(f"a roster holds up to {MAX_MEMBERS:,} members, not {len(ordered):,}.")
        if not 1 <= serial <= MAX_SERIAL:
            raise SetupError(f"a roster's serial runs from 1 to {MAX_SERIAL:,}, and cannot be {serial}.")
        refuse_confusable(ordered)
        roster = cls(serial, by.member.name, address, {member.name: member for member in ordered})
        return replace(roster, signature=by.key.sign(roster._content()))

    @property
    def fingerprint(self) -> str:
        # Longer than a member's: a coordinator could search for two rosters that share one.
        return sha256(self._content())[:24].hex(":", 2)

    def as_json(self) -> bytes:
        return json.dumps(self._fields() | {"signature": self.signature.hex()}, indent=1).encode()

    def as_text(self) -> str:
        """For mail. It leaves out the fingerprint, which must come by another way."""
        return (
            "The members of a federation. A site runs: secagg-fl join FOLDER THIS-FILE\n\n"
            f"-----{_BEGIN}-----\n{base64.encodebytes(self.as_json()).decode()}-----{_END}-----\n"
        )

    def _fields(self) -> dict[str, object]:
        return {
            "format": _FORMAT,
            "serial": self.serial,
            "coordinator": self.coordinator,
            "address": self.address and str(self.address),
            "certificates": [self.members[name].certificate.decode() for name in sorted(self.members)],
        }

    def _content(self) -> bytes:
        fields = json.dumps(self._fields(), sort_keys=True, separators=(",", ":"))
        return b"secagg-fl roster\0" + fields.encode()


def read_roster(path: Path) -> Roster:
    """The message around it, its line breaks and any marks of quoting do not count."""
    text = read_regular_file(path, "a roster")
    parts = re.split(_BEGIN.replace(" ", r"[\s>]+"), text)[1:]
    end = re.compile(_END.replace(" ", r"[\s>]+"))
    blocks = {re.sub(r"[^A-Za-z0-9+/]", "", end.split(part, 1)[0]) for part in parts}
    if not blocks:
        raise SetupError(
            f"{path} is not a roster. Use the file that `secagg-fl roster` wrote, as plain text."
        )
    if len(blocks) > 1:
        raise SetupError(f"{path} holds more than one roster. Save the newest in a file of its own.")
    block = blocks.pop()
    data = b"" if len(block) % 4 == 1 else base64.b64decode(f"{block}==")
    return _parse(data, path, "Ask the coordinator to send it again, as an attachment.")


def _parse(data: bytes | str, path: Path, fix: str) -> Roster:
    try:
        values = json.loads(data)
        is_later = values["format"] > _FORMAT
        if not is_later:
            fields = _Fields.model_validate(values)
            members = [parse_certificate(pem) for pem in fields.certificates]
            by_name, signature = {m.name: m for m in members}, bytes.fromhex(fields.signature)
            roster = Roster(fields.serial, fields.coordinator, fields.address, by_name, signature)
            signer = Ed25519PublicKey.from_public_bytes(by_name[fields.coordinator].key)
            signer.verify(signature, roster._content())
    except (*NOT_A_CERTIFICATE, InvalidSignature, KeyError, RecursionError):
        raise SetupError(f"{path} is cut short, or was changed after it was signed. {fix}") from None
    if is_later:
        raise SetupError(f"{path} is from a later release. Upgrade secagg-fl here.")
    with blaming(path):
        refuse_confusable(members)
    return roster


def joined_path(member_folder: Path, coordinator: str) -> Path:
    return member_folder / "rosters" / f"{coordinator}.json"


def keep_roster(member_folder: Path, roster: Roster) -> None:
    path = joined_path(member_folder, roster.coordinator)
    with explaining_os_errors(f"cannot write {path}", fix="Run this again once it can be written."):
        path.parent.mkdir(exist_ok=True)
        with replacing(path, durable=True) as partial:
            partial.write_bytes(roster.as_json())


def joined_rosters(member_folder: Path) -> dict[str, Roster]:
    """The latest of each coordinator, by its name. A file is read again only when it has changed."""
    folder, rosters = member_folder / "rosters", {}
    with explaining_os_errors(f"cannot read {folder}", fix="Run as the user who owns it."):
        for file in sorted(folder.iterdir()) if folder.exists() else ():
            if file.suffix == ".json" and not file.name.startswith("."):
                stat = file.stat()
                roster = _read_joined(file, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size))
                rosters[roster.coordinator] = roster
    return rosters


def joined_members(member_folder: Path) -> Mapping[str, frozenset[str]]:
    """The names in each coordinator's joined roster, its own included."""
    return {name: frozenset(roster.members) for name, roster in joined_rosters(member_folder).items()}


@lru_cache(maxsize=64)
def _read_joined(file: Path, _stamp: object) -> Roster:
    text = read_regular_file(file, "a roster")
    roster = _parse(text, file, "Delete it, and run `secagg-fl join` or `secagg-fl roster` again.")
    if unicodedata.normalize("NFC", file.stem) != unicodedata.normalize("NFC", roster.coordinator):
        raise SetupError(f"{file} is a copy of a roster of {roster.coordinator}. Move it out of that folder.")
    return roster
