"""Hosts as processes of this machine. They map one file that holds all the sites' data.

This module is also a host's program, which ends when its stdin does, whatever it is doing. So that it can
watch for that from the start, nothing here imports torch until `_host` does.
"""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Queue
from typing import IO, TYPE_CHECKING, NoReturn, TypeVar

import msgpack
import numpy as np

from secagg_fl.errors import JobError
from secagg_fl.exits import take_stdin
from secagg_fl.local.workers import ONE_THREAD
from secagg_fl.simulation.multiplexer import HostGone, Pipe
from secagg_fl.text import os_reason

if TYPE_CHECKING:
    from secagg_fl.simulation.serialization import Serialized

T = TypeVar("T")

_ALIGNMENT = 64  # as torch's own tensors, since the rounding of some kernels depends on it
_STOP_SECONDS = 5
_SIZE_BYTES = 8
_PIECES_FILE = "pieces"


class StreamPipe:
    """A pipe over a process's standard streams. Threads do the waiting, which works on every system."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], why_gone: Callable[[], str] = str) -> None:
        self._incoming, self._outgoing, self._why_gone = incoming, outgoing, why_gone
        self._threads = ThreadPoolExecutor(2, "secagg-fl pipe")

    async def send(self, data: bytes) -> None:
        await self._in_thread(lambda: self.write(data))

    async def receive(self) -> bytes:
        return await self._in_thread(self.read)

    def write(self, data: bytes) -> None:
        self._outgoing.write(len(data).to_bytes(_SIZE_BYTES))
        self._outgoing.write(data)
        self._outgoing.flush()

    def read(self) -> bytes:
        return self._read(int.from_bytes(self._read(_SIZE_BYTES)))

    def close(self) -> None:
        """Call it once the other process has ended, which frees the threads."""

        def close_streams() -> None:
            for stream in (self._outgoing, self._incoming):
                with suppress(OSError):
                    stream.close()

        # Without waiting: on some systems, a process that the host has started can hold the pipe open.
        self._threads.submit(close_streams)
        self._threads.shutdown(wait=False)

    def _read(self, size: int) -> bytes:
        data = self._incoming.read(size)
        if len(data) < size:
            raise EOFError
        return data

    async def _in_thread(self, work: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return work()
            except (EOFError, OSError, ValueError):
                raise HostGone(self._why_gone()) from None

        return await asyncio.get_running_loop().run_in_executor(self._threads, attempt)


class LocalEngine:
    """Starts each host as a process, and kills them all at the end."""

    def __init__(self) -> None:
        self._scratch: Path | None = None
        self._hosts: list[tuple[subprocess.Popen[bytes], StreamPipe]] = []

    def cores(self) -> int:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    async def start(self, packed: "Serialized") -> Sequence[Pipe]:
        try:
            self._scratch = Path(tempfile.mkdtemp(prefix="secagg-fl-"))
            for _ in packed.positions:  # first, so that someone removes the file if this process is killed
                self._spawn(self._scratch)
            spans = _write(self._scratch / _PIECES_FILE, packed)
        except OSError as error:
            raise JobError(
                f"cannot start the sites: {os_reason(error)}. Lower `processes`, "
                "or set TMPDIR to a disk with room for the dataset."
            ) from None
        for (_, pipe), own in zip(self._hosts, packed.positions, strict=True):
            await pipe.send(msgpack.packb([spans[piece] for piece in own]))
        return [pipe for _, pipe in self._hosts]

    def close(self) -> None:
        for process, _ in self._hosts:
            _kill(process)  # a host holds nothing that is not on disk already
        for process, pipe in self._hosts:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            pipe.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _spawn(self, scratch: Path) -> None:
        # Not multiprocessing, which would run the user's script again. The host can import all that we can.
        paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(scratch)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | ONE_THREAD | {"PYTHONPATH": paths},
            start_new_session=True,  # so that it is still there to clean up if our whole group is killed
        )
        assert process.stdin and process.stdout
        self._hosts.append((process, StreamPipe(process.stdout, process.stdin, partial(_why_gone, process))))


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None and hasattr(os, "killpg"):
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever its trainers have started
    process.kill()


def _write(path: Path, packed: "Serialized") -> list[tuple[int, int]]:
    spans = []
    with path.open("wb") as file:
        for piece in packed.pieces:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            spans.append((file.tell(), file.tell() + len(piece)))
            file.write(piece.data)
    return spans


def _why_gone(process: subprocess.Popen[bytes]) -> str:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    status = process.returncode
    if status is not None and status < 0:
        return f"signal {-status} ended it. If memory ran out, lower `processes`, `sites` or `batch_size`"
    return f"it exited with status {status}"


class _WatchedPipe(StreamPipe):
    """Reads from the start, so that the end of the simulation is noticed even while torch loads."""

    def __init__(self, scratch: Path) -> None:
        # The user's code must be unable to read from the pipe, or print into it.
        super().__init__(os.fdopen(take_stdin(), "rb"), os.fdopen(os.dup(1), "wb"))
        os.dup2(2, 1)
        self._scratch = scratch
        self._arrived: Queue[bytes] = Queue()
        threading.Thread(target=self._watch, daemon=True).start()

    def read(self) -> bytes:
        return self._arrived.get()

    def _watch(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._arrived.put(super().read())
        _leave(self._scratch)


def _leave(scratch: Path) -> NoReturn:
    shutil.rmtree(scratch, ignore_errors=True)  # a simulation that was killed could not
    if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)  # with whatever its trainers have started
    os._exit(0)  # a trainer may still be inside torch


def _host(scratch: Path) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the simulation, which then ends its hosts
    pipe = _WatchedPipe(scratch)
    try:
        from secagg_fl.simulation.host import serve

        spans = msgpack.unpackb(pipe.read())
        mapped = np.asarray(np.memmap(scratch / _PIECES_FILE, mode="c"))  # shared, until it is written to
        pieces = [mapped[start:stop] for start, stop in spans]
        asyncio.new_event_loop().run_until_complete(serve(pipe, pieces, scratch))
    except HostGone:
        _leave(scratch)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    _host(Path(sys.argv[1]))
