"""How large a file may be: a fixed size for settings, and for data what this process's memory can hold."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from secagg_fl.errors import SetupError
from secagg_fl.text import printable

MAX_TEXT_BYTES = 16 << 20  # of any text file but a table, and of one line of a table
_ALWAYS_FITS = 16 << 20  # so that a folder of small images does not ask the system for each
_OWN_CGROUP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_FIX = "Check that it is the right file, and use a part of it or more memory."


class TooLarge(SetupError):
    """A file is beyond a limit. Unlike a damaged image, it is never just skipped."""


def read_small(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        limit = f"{MAX_TEXT_BYTES >> 20} MiB, the limit for such a file"
        raise TooLarge(f"{path} is larger than {limit}. Check that it is the right one.")
    return data


def require_memory(file: Path, needed: int) -> None:
    """Give the least that is `needed`, in bytes, so that nothing is refused which would have fitted."""
    if needed > _ALWAYS_FITS and needed > (room := memory_left()):
        sizes = f"at least {needed / 2**30:,.2f} GiB of memory, and {room / 2**30:,.2f} GiB are left"
        raise TooLarge(printable(f"{file} is too large: it needs {sizes}. {_FIX}"))


@contextmanager
def within_memory(file: Path) -> Iterator[None]:
    """For what could not be foreseen."""
    try:
        yield
    except MemoryError:
        raise TooLarge(printable(f"{file} is too large: memory ran out while it was read. {_FIX}")) from None


def memory_left() -> int:
    """Linux grants more than it has, and then kills the process, so a MemoryError is not to be relied on."""
    import psutil

    process, swap = psutil.Process(), psutil.swap_memory().total
    held = process.memory_info()
    own = held.rss - getattr(held, "shared", 0)  # mapped files can be dropped
    rooms = [total + swap - own for total in (psutil.virtual_memory().total, *_cgroup_limits())]
    if hasattr(psutil, "RLIMIT_AS"):
        for kind, used in ((psutil.RLIMIT_AS, held.vms), (psutil.RLIMIT_DATA, held.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                rooms.append(limit - used)
    return max(0, int(min(rooms)))


def _cgroup_limits() -> Iterator[int]:
    """A container's limit, or systemd's MemoryMax."""
    with suppress(OSError):
        own = Path(_OWN_CGROUP.read_text().rpartition("0::/")[2].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # it is "max" where there is none
                yield int((_CGROUPS / group / "memory.max").read_text())
