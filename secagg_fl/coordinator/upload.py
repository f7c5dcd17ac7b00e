"""Receiving one site's masked input. Blocks are added as they come, so memory does not grow with sites."""

import tempfile

from secagg_fl.coordinator.remote import Absence, RemoteSite
from secagg_fl.errors import JobError
from secagg_fl.protocol.tally import Tally
from secagg_fl.text import os_reason
from secagg_fl.transport import messages as m

_IN_MEMORY_BYTES = 1 << 19


async def receive_upload(site: RemoteSite, position: int, request: m.AskUpload, tally: Tally) -> m.Uploaded:
    if not tally.block_bytes:
        uploaded = await site.ask(request.encode(), m.Uploaded)
        with site.checking():
            tally.finish_upload(position, uploaded.exact_part)
        return uploaded
    await site.ask(request.encode(), m.Uploading)
    added = 0
    try:
        # Only a whole upload can be unmasked. The spool lets a partial one be subtracted again.
        with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as spool:
            if sum(tally.block_bytes) > _IN_MEMORY_BYTES:
                spool.rollover()
            try:
                with site.checking():
                    for number in range(len(tally.block_bytes)):
                        block = await site.link.receive_promptly()
                        tally.add_block(number, block)
                        spool.write(block)
                        site.bytes_up += len(block)
                        added += 1
                    uploaded = await site.receive(m.Uploaded)
                    tally.finish_upload(position, uploaded.exact_part)
                return uploaded
            except Absence:
                spool.seek(0)
                for number in range(added):
                    tally.remove_block(number, spool.read(tally.block_bytes[number]))
                raise
    except OSError as error:
        raise JobError(
            f"cannot write a temporary file: {os_reason(error)}. Free some space, or set TMPDIR "
            "to a disk with room for one model for each site, and run again."
        ) from None
