"""The evidence that a member has had a ledger, kept where clearing out or restoring its files leaves it."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from secagg_fl.files import replacing
from secagg_fl.protocol.parameters import sha256

_ATTRIBUTE = "user.secagg-fl.budget"
_TEXT = "This site keeps a privacy ledger. This file tells a lost ledger from a first start: leave it here.\n"


class Marks:
    """Any one is enough.

    One is a hidden file in trust/. Another, where the system has them, is an extended attribute of the key
    file, whose bytes stay as they are. A third lies outside the member's folder, if SECAGG_FL_MARKS names a
    place. No restore of the folder touches that one, so it also counts the charges.
    """

    def __init__(self, member_folder: Path) -> None:
        self._folder = member_folder
        self._key = member_folder / "identity.key"

    @property
    def outside(self) -> Path | None:
        return Path(folder, self._name()) if (folder := os.environ.get("SECAGG_FL_MARKS")) else None

    def exist(self) -> bool:
        return any(file and file.exists() for file in (*self._files(), self.outside)) or self._key_is_marked()

    def leave(self, count: int) -> None:
        *in_trust, beside_it = self._files()
        for file in in_trust:
            with suppress(OSError):  # trust/ may be read-only
                _write(file)
                break
        else:
            _write(beside_it)
        if sys.platform == "linux" and not self._key_is_marked():
            with suppress(OSError):
                os.setxattr(self._key, _ATTRIBUTE, b"1")
        if outside := self.outside:
            outside.parent.mkdir(parents=True, exist_ok=True)
            with replacing(outside) as partial:
                partial.write_text(f"{count}\n", encoding="ascii")

    def count(self) -> int:
        """The ledger has had at least so many charges."""
        with suppress(FileNotFoundError, ValueError):  # a power cut may leave it empty
            return int(file.read_bytes()) if (file := self.outside) else 0
        return 0

    def _files(self) -> tuple[Path, ...]:
        """The systemd unit makes trust/.marks, as the one part of trust/ that a worker can write in."""
        name = self._name()
        return tuple(self._folder / place / name for place in ("trust", "trust/.marks", "."))

    def _name(self) -> str:
        # Named for the member, since people copy a whole trust/ to a new site.
        key = b"".join(self._key.read_bytes().split()) if self._key.exists() else b""
        return f".budget-{sha256(b'budget mark' + key)[:8].hex()}"

    def _key_is_marked(self) -> bool:
        if sys.platform == "linux":
            with suppress(OSError):
                return _ATTRIBUTE in os.listxattr(self._key)
        return False


def _write(path: Path) -> None:
    if not path.exists():
        with replacing(path, durable=True) as partial:
            partial.write_text(_TEXT, encoding="utf-8")
