"""Both sides share this process, so a leak on either shows here."""

import asyncio
import gc
from collections import Counter

import psutil
import pytest
import torch

import secagg_fl as fl
from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.protocol.contribution import Contribution
from secagg_fl.transport.blobs import BlobStore
from secagg_fl.transport.websocket import Listening, WebSocketLink
from secagg_fl.worker.model_cache import LocalModel
from secagg_fl.worker.secure_sum import SumClient
from secagg_fl.worker.session import Session
from tests.faults.processes import until
from tests.faults.relayed import full_batch, network
from tests.federation import rows

pytestmark = pytest.mark.usefixtures("protocol")

# The history grows by 0.2 MB, and the allocator may keep one more model. With the smaller model,
# a leak of 60 kB a round fails.
SLACK = 2_000_000


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("model_bytes", [2_000_000, 20_000_000])
async def test_memory_in_round_100_is_that_of_round_10(federation, model_bytes):
    def trainer(model, dataset, task):  # an unchanged tensor would not travel
        model.weight.data += 1

    await federation.start({site: rows(1) for site in "abc"}, trainers={"t": trainer})
    config, resident = fl.ModelConfig(model=torch.nn.Linear(model_bytes // 4, 1), trainer="t"), []

    result = await federation.fit(
        config, rounds=100, on_round=lambda _: resident.append(psutil.Process().memory_info().rss)
    )

    torch.testing.assert_close(result.model.weight, config.model.weight + 100)
    assert min(resident[90:]) < max(resident[9:20]) + model_bytes + SLACK


def reachable():
    gc.collect()
    kinds = (RemoteSite, Session, BlobStore, WebSocketLink, Listening, asyncio.Task)
    types = Counter(map(type, gc.get_objects()))
    return {kind: sum(count for found, count in types.items() if issubclass(found, kind)) for kind in kinds}


async def test_lost_links_leave_nothing_reachable(either_way, greeted, monkeypatch):
    monkeypatch.setattr("secagg_fl.transport.network._LONGEST_PAUSE", 0.1)  # between dials
    await either_way.start("abcd")
    counts, relay = {}, either_way.relays["d"]

    async def relink(record):
        if record["round"] in (1, 9):
            counts[record["round"]] = reachable()
        relay.cut()
        await until(lambda: greeted.count("d") > record["round"])

    await either_way.fit(full_batch(network()), rounds=9, on_round=relink)

    assert counts[1][Session] >= 4
    assert all(counts[9][kind] <= counts[1][kind] + 2 for kind in counts[1]), counts


async def test_a_lost_link_frees_its_model_and_update_with_no_collection(relayed, greeted, monkeypatch):
    """With torch loaded, a full collection may not come for hundreds of rounds."""
    monkeypatch.setattr("secagg_fl.transport.network._LONGEST_PAUSE", 0.1)
    await relayed.start("abcd")
    counts, hold = {}, SumClient.hold

    def hold_and_cut(sums, task, contribution):
        hold(sums, task, contribution)
        if sums._site.name == "d" and contribution.groups:
            relayed.relays["d"].cut()

    monkeypatch.setattr(SumClient, "hold", hold_and_cut)

    async def relink(record):
        await until(lambda: greeted.count("d") > record["round"])
        types = Counter(map(type, gc.get_objects()))
        counts[record["round"]] = types[LocalModel], types[Contribution]

    gc.collect()
    gc.disable()
    try:
        await relayed.fit(full_batch(network()), rounds=5, on_round=relink)
    finally:
        gc.enable()

    assert counts[1][0] >= 3
    assert counts[5] == counts[1]
