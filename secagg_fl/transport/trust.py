"""A member's trust/ folder: one certificate for each member that it trusts, its own included."""

import math
import os
import ssl
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import monotonic

from secagg_fl.errors import SetupError
from secagg_fl.files import explaining_os_errors, replacing
from secagg_fl.text import os_reason
from secagg_fl.transport.identity import KEY_FILE, Identity, Member, key_in, read_key, read_member

Trust = Callable[[], Mapping[str, Member]]
"""The trusted members by name, as of now. It returns the same object until they change."""

_MANY = 50  # members. From here on, each file is looked at only once in a second for each so many.


class TrustFolder:
    """Calling it gives the trusted members by name, read again whenever a file has changed."""

    def __init__(self, member_folder: Path) -> None:
        self.member_folder = member_folder
        self.path = member_folder / "trust"
        self._stamps: list[tuple[str, int, int, int]] | None = None
        self._members: dict[str, Member] = {}
        self._files: dict[str, Path] = {}
        self._listed = (-math.inf, 0)  # when, and the folder's own stamp then

    def __call__(self) -> Mapping[str, Member]:
        if len(self._members) < _MANY:
            return self._read()
        # Adding, removing or renaming a file stamps the folder. Only a file that is written over waits.
        now = (monotonic(), self.path.stat().st_mtime_ns if self.path.is_dir() else 0)
        if now[1] != self._listed[1] or now[0] - self._listed[0] > len(self._members) / _MANY:
            self._read()
            self._listed = now
        return self._members

    def _read(self) -> Mapping[str, Member]:
        stamps = self._list()
        if stamps != self._stamps:
            by_file = {}
            for file in (self.path / name for name, *_ in stamps):
                with _unless_removed(file):
                    by_file[file] = read_member(file)
            _refuse_repeats(by_file)
            self._members = {m.name: m for m in sorted(by_file.values(), key=lambda m: m.name)}
            self._files = {member.name: file for file, member in by_file.items()}
            self._stamps = stamps
        return self._members

    def file_of(self, member: Member) -> Path:
        return self._files[member.name]

    def holder_of(self, key: bytes) -> Member | None:
        return next((member for member in self().values() if member.key == key), None)

    def identity(self) -> Identity:
        key = read_key(self.member_folder)
        member = self.holder_of(key.public_key().public_bytes_raw())
        if member is None:
            raise SetupError(
                f"{self.path} lacks this member's own certificate. "
                f"Run `secagg-fl init {self.member_folder} --name NAME` to write it again; the key is kept."
            )
        return Identity(member, key)

    def add(self, member: Member) -> None:
        self.write(self.changed([member]))

    def changed(self, adding: Iterable[Member], removing: Collection[str] = ()) -> dict[str, Member]:
        """The members after such a change. A key may take a new name, but a name never takes a new key."""
        by_key = {member.key: member for member in self().values() if member.name not in removing}
        by_name = {member.name.casefold(): member for member in by_key.values()}
        for member in adding:
            other = by_name.setdefault(member.name.casefold(), member)
            if other.key != member.key:
                if self().get(other.name) != other:
                    raise SetupError(f"two certificates give {member.name} different keys. Leave one out.")
                raise SetupError(
                    f"{self.file_of(other)} already holds another key ({other.fingerprint}). "
                    f"If {member.name} really has a new key, delete that file first."
                )
            by_key[member.key] = member
        return {member.name: member for member in by_key.values()}

    def write(self, members: Mapping[str, Member]) -> None:
        """Makes the folder hold just these. It is valid after every step, for a reader or a crash."""
        self._listed = (-math.inf, 0)
        now, files = self(), self._files
        going = [files[name] for name in now if members.get(name) != now[name]]
        taken = {file.name.casefold() for file in set(files.values()) - set(going)}
        with explaining_os_errors(f"cannot write in {self.path}", fix=""), ExitStack() as renames:
            self.path.mkdir(exist_ok=True)
            for member in members.values():
                if now.get(member.name) != member:
                    name = f"{member.name}.crt"
                    if name.casefold() in taken:  # somebody saved another member under that name
                        name = f"{member.name}-{member.key.hex()[:16]}.crt"
                    partial = renames.enter_context(replacing(self.path / name, durable=True))
                    partial.write_bytes(member.certificate)
            for file in going:
                file.unlink()
        self._listed = (-math.inf, 0)

    def _list(self) -> list[tuple[str, int, int, int]]:
        stamps = []
        try:
            with os.scandir(self.path) as entries:
                for entry in entries:
                    if is_certificate_name(entry.name):
                        with _unless_removed(entry):
                            stat = entry.stat()
                            stamps.append((entry.name, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size))
        except OSError as error:
            if self.path.exists():
                raise SetupError(f"cannot read {error.filename}: {os_reason(error)}.") from None
        return sorted(stamps)


def is_certificate_name(file_name: str) -> bool:
    return file_name.lower().endswith(".crt") and not file_name.startswith(".")


@contextmanager
def _unless_removed(file: os.PathLike[str]) -> Iterator[None]:
    """A member may be removed while the folder is read."""
    try:
        yield
    except (OSError, SetupError):
        if os.path.lexists(file):
            raise


def _refuse_repeats(by_file: Mapping[Path, Member]) -> None:
    seen: dict[str | bytes, Path] = {}
    for file, member in by_file.items():
        for what, value in (("key", member.key), ("name", member.name.casefold())):
            if seen.setdefault(value, file) != file:
                raise SetupError(f"{seen[value]} and {file} hold the same {what}. Delete one of them.")


class Tls:
    """Mutual TLS 1.3 in which the only acceptable certificates are those in trust/."""

    def __init__(self, trust: TrustFolder) -> None:
        self._trust = trust
        self.own = trust.identity().member
        self._built_for: Mapping[str, Member] | None = None
        self._contexts: dict[bool, ssl.SSLContext] = {}

    def context(self, *, server: bool) -> ssl.SSLContext:
        members = self._trust()
        if members is not self._built_for:
            self._built_for, self._contexts = members, {}
        if members.get(self.own.name) != self.own:
            raise SetupError(f"this member's own certificate in {self._trust.path} changed. Restart it.")
        if server not in self._contexts:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.check_hostname = False  # a member is its key, not its address
            context.verify_mode = ssl.CERT_REQUIRED
            if server:
                context.num_tickets = 0  # a resumed session would skip the check of trust/
            context.load_cert_chain(self._trust.file_of(self.own), self._trust.member_folder / KEY_FILE)
            context.load_verify_locations(cadata=b"".join(m.certificate for m in members.values()).decode())
            self._contexts[server] = context
        return self._contexts[server]

    def peer(self, connection: ssl.SSLObject) -> Member | None:
        """Pins the key itself, so that a certificate which a trusted member merely signed is nobody."""
        member = self._trust.holder_of(key_in(connection.getpeercert(binary_form=True) or b""))
        return None if member == self.own else member
