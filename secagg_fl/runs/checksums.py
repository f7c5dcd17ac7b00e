"""Checksums by which a stored file shows that it has been damaged. Releases 0.1 and 0.2 wrote none."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

CHECKSUM = "crc32"
Arrays = Mapping[str, NDArray[Any]]


def with_checksum(content: Mapping[str, Any], arrays: Arrays | None = None) -> dict[str, Any]:
    return {**content, CHECKSUM: _checksum(content, arrays or {})}


def verified(content: Mapping[str, Any], arrays: Arrays | None = None) -> dict[str, Any]:
    """The content without its checksum. Raises ValueError if it has one that does not match."""
    rest = dict(content)
    if CHECKSUM in rest and rest.pop(CHECKSUM) != _checksum(rest, arrays or {}):
        raise ValueError("it does not match its checksum")
    return rest


def _checksum(content: Mapping[str, Any], arrays: Arrays) -> int:
    # A CRC, since a model is saved every round, and this guards against accidents only.
    each = {name: (a.dtype.str, a.shape, zlib.crc32(a.ravel().view("u1").data)) for name, a in arrays.items()}
    as_read = json.loads(json.dumps(content))
    return zlib.crc32(json.dumps([as_read, each], sort_keys=True).encode())
