"""Makes a member's folder: its key, its certificate and starter files."""

import os
import shutil
import sys
from importlib import resources
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secagg_fl.files import explaining_os_errors, replacing
from secagg_fl.starter.access import restrict_on_windows
from secagg_fl.transport.identity import KEY_FILE, Member, certify, check_name, read_key
from secagg_fl.transport.trust import TrustFolder

STARTER_FILES = ("worker.toml", "job.toml")


def init(folder: str | os.PathLike[str], name: str | None = None) -> Member:
    """Makes a member, and returns its `name` and `fingerprint`. The name defaults to the folder's.

    On an existing member it keeps the key and every file, and a `name` renames the member.
    """
    path = Path(folder)
    trust = TrustFolder(path)
    with explaining_os_errors(f"cannot make a member in {path}"):
        key = read_key(path) if (path / KEY_FILE).exists() else None
        known = key and trust.holder_of(key.public_key().public_bytes_raw())
        if name is None:
            name = known.name if known else Path(os.path.normpath(path.absolute())).name
        check_name(name)
        path.mkdir(parents=True, exist_ok=True)
        member = certify(key or _create_key(path / KEY_FILE), name)
        trust.add(member)
        if not any((path / file).exists() for file in STARTER_FILES):
            for file in STARTER_FILES:
                (path / file).write_bytes(resources.files(__package__).joinpath(file).read_bytes())
    return member


def starter_text(file: str) -> str:
    return resources.files(__package__).joinpath(file).read_text("utf-8")


def save_settings(path: Path, text: str) -> None:
    """Keeps the file's mode, since a proxy's password may be in it."""
    with (
        explaining_os_errors(f"cannot write {path}", fix=""),
        replacing(path.resolve(), durable=True) as file,
    ):
        file.touch()
        if path.exists():
            shutil.copymode(path, file)
        file.write_text(text, encoding="utf-8")


def _create_key(path: Path) -> Ed25519PrivateKey:
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    # Created for the owner alone from the first moment, and never over an existing key.
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if sys.platform == "win32":
            try:
                restrict_on_windows(path)
            except OSError:
                file.close()
                path.unlink()
                raise
        file.write(pem)
        file.flush()
        os.fsync(file.fileno())
    return key
