import asyncio
import gc
import logging
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.coordinator.fit import job
from secagg_fl.transport import websocket
from secagg_fl.worker import session
from tests.faults.relayed import Relayed
from tests.federation import Federation
from tests.protocol.liar import Liar

CLOCK_RATE = 20

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """Tests that ask for a longer timeout go first, so that no process is left with one at the end."""
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and the tests have imported


@pytest.fixture(params=[2, pytest.param(1, marks=pytest.mark.slow)], ids="protocol {}".format)
def protocol(request):
    """A test that uses it runs on each version of the secure sum: its federation's jobs set that key."""
    return request.param


def _job_keys(request):
    if not request.node.get_closest_marker("compared"):
        request.getfixturevalue("no_comparison")
    return {"protocol": request.getfixturevalue("protocol")} if "protocol" in request.fixturenames else {}


@pytest.fixture
async def federation(request, tmp_path):
    made = Federation(tmp_path, **_job_keys(request))
    yield made
    await made.close()


@pytest.fixture
async def relayed(request, tmp_path):
    made = Relayed(tmp_path, sites_dial=False, **_job_keys(request))
    yield made
    await made.close()


@pytest.fixture(params=["coordinator dials", "sites dial"])
async def either_way(request, tmp_path):
    made = Relayed(tmp_path, sites_dial=request.param == "sites dial", **_job_keys(request))
    yield made
    await made.close()


@pytest.fixture
def no_comparison(monkeypatch):
    """Then a job on tensors has no sum before round 1, so a test can count messages or strike at one."""

    async def nothing(*_):
        return []

    monkeypatch.setattr(job, "compare_sites", nothing)


@pytest.fixture
def quick_heart(monkeypatch):
    """Heartbeats and `ping_timeout` run faster by the factor returned. Load slows both ends alike."""
    run = websocket.WebSocketLink.run
    monkeypatch.setattr(websocket, "HEARTBEAT_SECONDS", websocket.HEARTBEAT_SECONDS / CLOCK_RATE)
    monkeypatch.setattr(
        websocket.WebSocketLink,
        "run",
        lambda link, handler, seconds: run(link, handler, seconds / CLOCK_RATE),
    )
    return CLOCK_RATE


@pytest.fixture
def greeted(monkeypatch):
    """The name of the site at each link that a coordinator has taken on."""
    names, set_up = [], RemoteSite.__init__

    def noting(site, *args):
        set_up(site, *args)
        names.append(site.name)

    monkeypatch.setattr(RemoteSite, "__init__", noting)
    return names


class _SiteLogs(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append((record.name.rpartition(".")[2], self.format(record)))

    def of(self, site=None):
        return "\n".join(line for name, line in self.lines if site in (name, None))


@pytest.fixture
def logs():
    package, handler = logging.getLogger("secagg_fl"), _SiteLogs()
    level = package.level
    package.addHandler(handler)
    package.setLevel(logging.INFO)
    yield handler
    package.removeHandler(handler)
    package.setLevel(level)


@pytest.fixture
async def liar(tmp_path):
    made = Liar(tmp_path)
    yield made
    await made.close()


@pytest.fixture
def own_threads(monkeypatch):
    """Each session works on a thread of its own, so that a task which is held up holds up no other member."""
    threads = defaultdict(lambda: ThreadPoolExecutor(1))

    def run(function, *arguments):
        return asyncio.wrap_future(threads[getattr(function, "__self__", None)].submit(function, *arguments))

    monkeypatch.setattr(session, "torch_thread", SimpleNamespace(run=run, is_held_by_abandoned_work=bool))
    yield
    for thread in threads.values():
        thread.shutdown(wait=False)
