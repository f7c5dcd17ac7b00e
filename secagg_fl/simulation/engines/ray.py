"""Hosts as the actors of a Ray cluster. Each node's object store holds all the sites' data once."""

import asyncio
import logging
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from secagg_fl.errors import JobError, SetupError
from secagg_fl.simulation import host
from secagg_fl.simulation.multiplexer import HostGone, Pipe
from secagg_fl.simulation.serialization import Serialized
from secagg_fl.transport.blobs import Raw

_QUIET_SECONDS, _START_SECONDS, _STOP_SECONDS = 15, 600, 5


class RayEngine:
    """It joins a cluster and never starts one: a Ray head looks for cloud metadata services as it starts."""

    def __init__(self) -> None:
        self._actors: list[Any] = []
        self._has_joined = not ray.is_initialized()
        if self._has_joined:
            try:
                ray.init(address="auto", logging_level=logging.ERROR)
            except (ConnectionError, ValueError, RayError) as error:
                raise SetupError(
                    '`engine` is "ray", but no Ray cluster answers. Start one with `ray start --head`, '
                    f"or name one in RAY_ADDRESS. Ray says: {error}"
                ) from None

    def cores(self) -> int:
        return int(ray.cluster_resources().get("CPU", 1))

    async def start(self, packed: Serialized) -> Sequence[Pipe]:
        if len(packed.positions) > self.cores():
            raise SetupError(f"`processes` is more than the Ray cluster's {self.cores()} CPUs. Lower it.")
        actor: Any = ray.remote(_Actor)
        actor, pieces = actor.options(num_cpus=1, scheduling_strategy="SPREAD"), ray.put(packed.pieces)
        for own in packed.positions:
            self._actors.append(actor.remote(pieces, own))
        await self._wait_for_actors()
        return [_ActorPipe(actor) for actor in self._actors]

    async def _wait_for_actors(self) -> None:
        """Ray holds an actor back, without a word, until a CPU is free for it."""
        starting = [asyncio.create_task(_answer(actor.__ray_ready__.remote())) for actor in self._actors]

        def progress() -> str:
            free = int(ray.available_resources().get("CPU", 0))
            started = f"{sum(task.done() for task in starting)} of {len(starting)} processes have started"
            return f"{started}, and {free} of the cluster's {self.cores()} CPUs are free"

        try:
            if (await asyncio.wait(starting, timeout=_QUIET_SECONDS))[1]:
                print(f"waiting up to {_START_SECONDS} s for Ray: {progress()}", file=sys.stderr, flush=True)
                if (await asyncio.wait(starting, timeout=_START_SECONDS))[1]:
                    raise JobError(
                        f"the Ray cluster is busy: after {_START_SECONDS} s, {progress()}. "
                        "Lower `processes`, or run again once `ray status` shows free CPUs."
                    )
            await asyncio.gather(*starting)
        finally:
            for task in starting:
                task.cancel()

    def close(self) -> None:
        with suppress(RayError):
            if closing := [actor.close.remote() for actor in self._actors]:
                ray.wait(closing, num_returns=len(closing), timeout=_STOP_SECONDS)
            for actor in self._actors:
                ray.kill(actor)
        if self._has_joined:
            ray.shutdown()


class _ActorPipe:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def send(self, data: bytes) -> None:
        await _answer(self._actor.put.remote(data))

    async def receive(self) -> bytes:
        return bytes(await _answer(self._actor.take.remote()))


async def _answer(call: Any) -> Any:
    try:
        return await call
    except RayError as error:
        raise HostGone(f"Ray says: {error}".rstrip(". \n")) from None


class _QueuePipe:
    def __init__(self) -> None:
        self.incoming: asyncio.Queue[bytes] = asyncio.Queue()
        self.outgoing: asyncio.Queue[bytes] = asyncio.Queue(1)

    async def send(self, data: bytes) -> None:
        await self.outgoing.put(data)

    async def receive(self) -> bytes:
        return await self.incoming.get()


class _Actor:
    def __init__(self, pieces: list[Raw], own: list[int]) -> None:
        self._pipe, self._pieces = _QueuePipe(), [pieces[position] for position in own]
        # Among Ray's own files, since an actor gets no last word when its driver is killed.
        self._scratch = Path(
            tempfile.mkdtemp(prefix="secagg-fl-", dir=ray.get_runtime_context().get_temp_dir())
        )
        self._serving: asyncio.Task[None] | None = None

    async def put(self, data: bytes) -> None:
        self._pipe.incoming.put_nowait(data)

    async def take(self) -> bytes:
        self._serving = self._serving or asyncio.create_task(
            host.serve(self._pipe, self._pieces, self._scratch)
        )
        taking = asyncio.create_task(self._pipe.outgoing.get())
        await asyncio.wait([taking, self._serving], return_when=asyncio.FIRST_COMPLETED)
        if self._serving.done():
            self._serving.result()  # raises what ended the host
        return await taking

    async def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
