"""Receiving one site's masked input. Blocks are added as they come, so memory does not grow with sites."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import IO

from secagg_fl.coordinator.remote import Absence, RemoteSite
from secagg_fl.errors import JobError
from secagg_fl.protocol.tally import Tally
from secagg_fl.text import os_reason
from secagg_fl.transport import messages as m

_IN_MEMORY_BYTES = 1 << 19


class Spools:
    """Copies of the uploads in progress: only a whole one can be unmasked, so a partial one is taken back.

    The temporary files last as long as the job, since writing over a file costs far less than growing one.
    """

    def __init__(self) -> None:
        self._files: list[IO[bytes]] = []
        self._free: list[IO[bytes]] = []

    def close(self) -> None:
        for file in self._files:
            with suppress(OSError):  # what a full disk kept it from writing is not needed any more
                file.close()

    @contextmanager
    def borrow(self, size: int) -> Iterator[IO[bytes]]:
        if size <= _IN_MEMORY_BYTES:
            yield io.BytesIO()
            return
        if not self._free:
            self._files.append(tempfile.TemporaryFile())  # noqa: SIM115
            self._free.append(self._files[-1])
        file = self._free.pop()
        try:
            file.seek(0)
            yield file
        finally:
            self._free.append(file)


async def receive_upload(
    site: RemoteSite, position: int, request: m.AskUpload, tally: Tally, spools: Spools
) -> m.Uploaded:
    if not tally.block_bytes:
        uploaded = await site.ask(request.encode(), m.Uploaded)
        with site.checking():
            tally.finish_upload(position, uploaded.exact_part)
        return uploaded
    await site.ask(request.encode(), m.Uploading)
    try:
        # Where one missing upload ends the sum, as it does among three sites, none is ever taken back.
        with spools.borrow(sum(tally.block_bytes)) if tally.can_spare_a_sender else nullcontext() as spool:
            return await _receive_vector(site, position, tally, spool)
    except OSError as error:
        raise JobError(
            f"cannot write a temporary file: {os_reason(error)}. Free some space, or set TMPDIR "
            "to a disk with room for one model for each site, and run again."
        ) from None


async def _receive_vector(
    site: RemoteSite, position: int, tally: Tally, spool: IO[bytes] | None
) -> m.Uploaded:
    added = 0
    try:
        with site.checking():
            for number in range(len(tally.block_bytes)):
                block = await site.link.receive_promptly()
                tally.add_block(number, block)
                if spool:
                    spool.write(block)
                site.bytes_up += len(block)
                added += 1
                del block  # or every link would hold one while it waits for the next
            uploaded = await site.receive(m.Uploaded)
            tally.finish_upload(position, uploaded.exact_part)
        return uploaded
    except Absence:
        if spool:
            spool.seek(0)
            for number in range(added):
                tally.remove_block(number, spool.read(tally.block_bytes[number]))
        raise
