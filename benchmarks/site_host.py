"""Serves one site or many, in a process of its own."""

import asyncio
import gc

import secagg_fl as fl
from benchmarks import process


class SiteHost:
    def __init__(self):
        self._workers, self._stopping = {}, []

    async def start(self, folders, coordinator, settings_for):
        """Returns each site's address by its name."""
        process.forget_peak()
        for folder in folders:
            worker = fl.Worker(
                folder, coordinator=coordinator, listen="127.0.0.1:0", **settings_for(folder.name)
            )
            self._workers[worker.name] = await worker.__aenter__()
        return {folder.name: self._workers[folder.name].address for folder in folders}

    async def stop(self):
        workers, self._workers = self._workers, {}
        await asyncio.gather(*(worker.__aexit__() for worker in workers.values()))
        del workers
        gc.collect()

    def usage(self):
        return {"cpu": process.cpu_seconds(), "peak_mib": process.peak_mib()}
