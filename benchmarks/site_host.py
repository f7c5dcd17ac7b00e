"""Serves one site or many, in a process of its own.

Three things have no public hook, so they wrap the package's own functions: making a site vanish at an
exact step, timing the built-in loop, and starting hundreds of sites without each parsing all certificates.
"""

import asyncio
import gc
import ssl
import time
from contextlib import ExitStack
from unittest import mock

import secagg_fl as fl
from benchmarks import process
from benchmarks.workload import HUB
from secagg_fl.tasks import evaluate
from secagg_fl.training import loop
from secagg_fl.transport import messages, trust
from secagg_fl.transport.websocket import WebSocketLink

PATIENT = {"ping_timeout": 900}  # a process that serves hundreds of sites can be silent for minutes
_READY = messages.Ready(fields=()).encode()[:7]  # its tag
_VECTOR_BYTES = 200_000  # of all that a site sends, only a block of its vector is as long


class SiteHost:
    def __init__(self):
        self._workers, self._vanishing, self._computed = {}, [], []
        self._patches = ExitStack()
        _share_start_up_work()

    async def start(self, folders, coordinator, settings_for):
        """Starts those that are not running. Returns each site's address by its name."""
        await self._settle()
        process.forget_peak()
        for folder in folders:
            if folder.name not in self._workers:
                settings = {**PATIENT, **settings_for(folder.name)}
                worker = fl.Worker(folder, coordinator=coordinator, listen="127.0.0.1:0", **settings)
                self._workers[worker.name] = await worker.__aenter__()
        return {name: worker.address for name, worker in self._workers.items()}

    async def stop(self):
        await self._settle()
        await asyncio.gather(*(worker.__aexit__() for worker in self._workers.values()))
        self._workers.clear()
        gc.collect()

    def usage(self):
        return {"cpu": process.cpu_seconds(), "peak_mib": process.peak_mib()}

    def vanish(self, names, when):
        """In place of their answer to the task, or of the first block of their vector."""
        doomed = {worker.address: name for name, worker in self._workers.items() if name in names}
        send = WebSocketLink.send

        async def send_or_vanish(link, data):
            transport = link._connection.transport
            is_due = len(data) >= _VECTOR_BYTES if when == "upload" else data[: len(_READY)] == _READY
            here = transport.get_extra_info("sockname") if is_due else None
            if here and (name := doomed.pop(f"{here[0]}:{here[1]}", None)):
                transport.abort()
                self._vanishing.append(asyncio.create_task(self._workers.pop(name).__aexit__()))
                await asyncio.shield(link.lost)
            await send(link, data)

        self._patches.enter_context(mock.patch.object(WebSocketLink, "send", send_or_vanish))

    def time_computing(self):
        for module, name in ((loop, "train"), (evaluate, "score")):
            self._patches.enter_context(mock.patch.object(module, name, self._timed(getattr(module, name))))

    def computed(self):
        """How long each call of the built-in training and scoring took since this was last asked."""
        calls, self._computed = self._computed, []
        return calls

    def _timed(self, function):
        def timed(*args, **kwargs):
            began = time.perf_counter()
            value = function(*args, **kwargs)
            self._computed.append((function.__name__, time.perf_counter() - began))
            return value

        return timed

    async def _settle(self):
        self._patches.close()
        await asyncio.gather(*self._vanishing)
        self._vanishing, self._computed = [], []


def _share_start_up_work():
    """No round runs either of these. A site's TLS needs only its own and the coordinator's certificate."""
    read, context, members = trust.read_member, trust.Tls.context, {}

    def read_once(file):
        if (data := file.read_bytes()) not in members:
            members[data] = read(file)
        return members[data]

    def narrow_context(tls, *, server):
        with mock.patch.object(ssl.SSLContext, "load_verify_locations"):
            made = context(tls, server=server)
        made.load_verify_locations(cadata=tls._trust()[HUB].certificate.decode())
        return made

    trust.read_member, trust.Tls.context = read_once, narrow_context
