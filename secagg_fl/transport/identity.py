"""A member's Ed25519 key, and the certificate that gives it a name."""

import datetime
import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from secagg_fl.errors import SetupError
from secagg_fl.files import read_text
from secagg_fl.limits import read_small
from secagg_fl.protocol.parameters import sha256
from secagg_fl.text import os_reason

KEY_FILE = "identity.key"
NOT_A_CERTIFICATE = (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion)
# Valid for all time, so that neither expiry nor a wrong clock ever stops a federation.
_VALID_FROM = datetime.datetime(1970, 1, 2, tzinfo=datetime.UTC)
_VALID_UNTIL = datetime.datetime(9999, 12, 31, 23, 59, 59, tzinfo=datetime.UTC)
_UNFIT_FOR_A_FILE_NAME = re.compile(r'[/\\:*?"<>|]|^[-.\s]|[.\s]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.I)
# Cyrillic and Greek letters, digits and signs that pass for a Latin letter or a dash.
_LOOK_ALIKE = str.maketrans(
    "аеорсухіјѕԁһАВЕКМНОРСТХУІЈЅοινΑΒΕΖΗΙΚΜΝΟΡΤΥΧı01I‐‒–—−_ ",  # noqa: RUF001
    "aeopcyxijsdhABEKMHOPCTXYlJSoivABEZHlKMNOPTYXiOll-------",
)


@dataclass(frozen=True)
class Member:
    """A site or a coordinator, as the others know it."""

    name: str
    key: bytes
    certificate: bytes  # PEM

    @property
    def fingerprint(self) -> str:
        return sha256(self.key)[:20].hex(":", 2)


@dataclass(frozen=True)
class Identity:
    """A member with its private key."""

    member: Member
    key: Ed25519PrivateKey


def check_name(name: str) -> None:
    if not (0 < len(name.encode(errors="replace")) <= 64 and name.isprintable()) or (
        _UNFIT_FOR_A_FILE_NAME.search(name)
    ):
        raise SetupError(
            f"{name!r} cannot be a member's name, which is also a file name. "
            "Use up to 64 letters, digits, dashes and dots, starting with a letter or digit."
        )


def refuse_confusable(members: Iterable[Member]) -> None:
    """People check a list of members by eye, so no two may pass for each other."""
    seen: dict[tuple[str, object], Member] = {}
    for member in members:
        bare = "".join(c for c in unicodedata.normalize("NFKD", member.name) if not unicodedata.combining(c))
        for trait in (("key", member.key), ("case", bare.casefold()), ("look", bare.translate(_LOOK_ALIKE))):
            other = seen.setdefault(trait, member)
            if other is member:
                continue
            if other.key == member.key:
                raise SetupError(
                    f"{other.name} and {member.name} have the same key. "
                    "Each member makes its own with `secagg-fl init`; leave out a former name."
                )
            raise SetupError(
                f"the names {other.name!a} and {member.name!a} look alike. "
                "One member takes another name, with `secagg-fl init FOLDER --name NAME`."
            )


def certify(key: Ed25519PrivateKey, name: str) -> Member:
    """The same key and name always give the same bytes."""
    check_name(name)
    public = key.public_key()
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    serial = int.from_bytes(public.public_bytes_raw()[:16]) | 1
    certificate = (
        x509.CertificateBuilder(subject, subject, public, serial, _VALID_FROM, _VALID_UNTIL)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, None)
    )
    return Member(name, public.public_bytes_raw(), certificate.public_bytes(serialization.Encoding.PEM))


def read_regular_file(path: Path, what: str) -> str:
    """Never a pipe, which could keep a worker waiting for ever."""
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110 (it never raises)
        raise SetupError(f"cannot read {path}: it is not a file. Name the file of {what}.")
    return read_text(path)


def read_member(path: Path) -> Member:
    try:
        return parse_certificate(read_regular_file(path, "a certificate"))
    except NOT_A_CERTIFICATE as error:
        if not path.is_file():
            raise
        why = f" ({error})" if isinstance(error, SetupError) else ""
        raise SetupError(
            f"{path} is not a member's certificate{why}. Copy the .crt file from that member's trust/ again."
        ) from None


@lru_cache(maxsize=4096)
def parse_certificate(pem: str) -> Member:
    (certificate,) = x509.load_pem_x509_certificates(pem.encode())
    (name,) = (str(a.value) for a in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME))
    key = certificate.public_key()
    if not isinstance(key, Ed25519PublicKey):
        raise ValueError("not an Ed25519 key")
    certificate.verify_directly_issued_by(certificate)  # the name is the key holder's own choice
    check_name(name)
    return Member(name, key.public_bytes_raw(), certificate.public_bytes(serialization.Encoding.PEM))


def key_in(certificate_der: bytes) -> bytes:
    key = x509.load_der_x509_certificate(certificate_der).public_key()
    return key.public_bytes_raw() if isinstance(key, Ed25519PublicKey) else b""


def read_key(folder: Path) -> Ed25519PrivateKey:
    path = folder / KEY_FILE
    try:
        key = serialization.load_pem_private_key(read_small(path), password=None)
    except (FileNotFoundError, NotADirectoryError):
        raise SetupError(
            f"{folder} is not a member's folder: it has no {KEY_FILE}. "
            f"Make one with `secagg-fl init {folder}`."
        ) from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {os_reason(error)}. Run as the user who owns it.") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise SetupError(
            f"{path} is damaged. Restore it from a backup, or delete it and run `secagg-fl init`."
        )
    return key
