"""Who may read a new private key on Windows, where mode 0600 does nothing."""

import os
import subprocess
from pathlib import Path

# The owner, the system and administrators: what Python itself makes of mode 0700 for a folder.
_ALLOWED = ("*S-1-3-4", "*S-1-5-18", "*S-1-5-32-544")


def restrict_on_windows(file: Path) -> None:
    """Call it before the key is written. It drops the rights that the file has from its folder."""
    icacls = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "icacls.exe")
    command = [str(icacls), str(file.absolute()), "/inheritance:r", "/grant:r", *(f"{s}:F" for s in _ALLOWED)]
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        raise OSError(f"icacls could not keep other users from reading {file.name}") from None
