"""Federations for tests: members that trust each other, served in this process over real TLS."""

import shutil
from contextlib import AsyncExitStack

import torch
from torch.utils.data import TensorDataset

import secagg_fl as fl
from secagg_fl.local import make_members
from secagg_fl.transport.trust import TrustFolder

HUB = "hub"


def give_certificate(root, owner, to):
    shutil.copy(root / owner / "trust" / f"{owner}.crt", root / to / "trust")


def make_members_so_that_it_pairs(root, names, site):
    """The site with the highest identity key is never asked to pair, so this one gets another."""
    while True:
        make_members(root, names)
        members = TrustFolder(root / HUB)()
        if max(set(names) - {HUB}, key=lambda name: members[name].key) != site:
            return
        for name in set(names) - {HUB}:
            shutil.rmtree(root / name)


def rows(count, seed=0, features=5, classes=3):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, features, generator=generator)
    return TensorDataset(x, x[:, :classes].argmax(1))


def linear(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Linear(5, 3)


class Federation:
    """Use it through the `federation` fixture. Each site serves one dataset, named "d"."""

    def __init__(self, root, **job_keys):
        self.root, self._job_keys = root, job_keys
        self.workers = {}
        self._stack = AsyncExitStack()

    async def start(self, datasets, **settings):
        """`datasets` is by site name. `settings` go to every worker."""
        make_members(self.root, [HUB, *datasets])
        for name, dataset in datasets.items():
            await self.add(name, dataset, **settings)
        return self

    async def add(self, name, dataset, **settings):
        place = {} if "connect" in settings else {"listen": "127.0.0.1:0"}
        settings = {"coordinator": HUB, "datasets": {"d": dataset}, **place, **settings}
        self.workers[name] = await self._stack.enter_async_context(fl.Worker(self.root / name, **settings))
        return self.workers[name]

    async def stop(self, name):
        await self.workers[name].__aexit__(None, None, None)

    @property
    def addresses(self):
        return [worker.address for worker in self.workers.values() if worker.address]

    async def fit(self, config, coordinator=fl.Coordinator, **settings):
        settings = {"dataset": "d", "rounds": 1, "join_timeout": 20, "rejoin_timeout": 5, **settings}
        async with coordinator(self.root / HUB, workers=self.addresses) as opened:
            return await opened.fit(config, **self._job_keys | settings)

    async def close(self):
        await self._stack.aclose()


def told(result):
    """A run's warnings."""
    return "\n".join(text for record in result.history for text in record.get("warnings", ()))
