"""A round of Flower 1.42's SecAgg+, with training replaced by one addition.

Flower's workflow runs here and its client mod in a process for each site. Their messages go through
pipes, so Flower pays for no gRPC, TLS or polling. Needs flwr, and Linux or macOS. Prints the median
time of a round as JSON.
"""

import argparse
import json
import logging
import multiprocessing
import os
import resource
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # read as flwr is imported

from flwr import app, client, clientapp, common, server
from flwr.client.mod import secaggplus_mod
from flwr.compat.common.recorddict_compat import parameters_to_arrayrecord
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.workflow import SecAggPlusWorkflow, constant, default_workflows
from flwr.supercore.task_identity import TaskIdentity

TENSORS = 62
CHANGE = np.float32(0.01)
WEIGHT = 500
RUN = SERVER_NODE = 1
FIRST_SITE_NODE = 100


class Adder(client.NumPyClient):
    def fit(self, parameters, config):
        return [values + CHANGE for values in parameters], WEIGHT, {}


def become(node):
    """Does for this process what Flower's runtime would."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = RUN
    TaskIdentity.task_id = 1
    TaskIdentity.node_id = node
    return app.Context(run_id=RUN, node_id=node, state=app.RecordDict(), node_config={}, run_config={})


def site_process(node, connection, mods):
    context = become(node)
    site = clientapp.ClientApp(client_fn=lambda context: Adder().to_client(), mods=mods)
    for request in iter(connection.recv, None):
        connection.send(site(request, context))


class LocalGrid:
    """As much of Flower's Grid as its workflows use."""

    def __init__(self, sites, mods):
        self.run = SimpleNamespace(run_id=RUN)
        self.connections = {}
        for node in range(FIRST_SITE_NODE, FIRST_SITE_NODE + sites):
            ours, theirs = multiprocessing.Pipe()
            multiprocessing.Process(target=site_process, args=(node, theirs, mods), daemon=True).start()
            theirs.close()  # so that a site's death ends the wait for it
            self.connections[node] = ours
        self._callers = ThreadPoolExecutor(sites)

    def send_and_receive(self, messages, *, timeout=None):
        calls = [self._callers.submit(self._call, message) for message in messages]
        return [call.result(timeout) for call in calls]

    def _call(self, message):
        connection = self.connections[message.metadata.dst_node_id]
        connection.send(message)
        return connection.recv()

    def close(self):
        for connection in self.connections.values():
            connection.send(None)


def server_context(grid, options):
    everyone = dict.fromkeys(("min_fit_clients", "min_available_clients"), options.workers)
    context = server.LegacyContext(
        become(SERVER_NODE), server.ServerConfig(options.rounds), server.strategy.FedAvg(**everyone)
    )
    for node in grid.connections:
        context.client_manager.register(GridClientProxy(node, grid, RUN))
    tensors = np.array_split(np.zeros(options.params, np.float32), TENSORS)
    context.state[constant.MAIN_PARAMS_RECORD] = parameters_to_arrayrecord(
        common.ndarrays_to_parameters(tensors), keep_input=True
    )
    return context


def measure(options):
    grid = LocalGrid(options.workers, [] if options.plain else [secaggplus_mod])
    context, shares = server_context(grid, options), options.shares or options.workers
    if options.plain:
        workflow = default_workflows.default_fit_workflow
    else:
        workflow = SecAggPlusWorkflow(num_shares=shares, reconstruction_threshold=1 + shares // 2)

    def timed_round(number):
        context.state[constant.MAIN_CONFIGS_RECORD] = app.ConfigRecord({constant.Key.CURRENT_ROUND: number})
        start = time.perf_counter()
        workflow(grid, context)
        return time.perf_counter() - start

    times = [timed_round(1 + done) for done in range(1 + options.rounds)]
    grid.close()
    tensors = context.state[constant.MAIN_PARAMS_RECORD].to_numpy_ndarrays()
    error = max(float(np.abs(values - len(times) * CHANGE).max()) for values in tensors)
    if not error < CHANGE / 10:
        raise SystemExit(f"Flower's rounds gave a model that is wrong by {error}")
    return {"seconds": statistics.median(times[1:]), "error": error}  # without the warm-up


def peak_mib():
    if sys.platform == "linux":  # getrusage would also count the parent, as it was before exec
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--workers", 10), ("--params", 1_000_000), ("--rounds", 3)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--shares", type=int, help="split each secret among this many sites, not among all")
    parser.add_argument("--plain", action="store_true", help="FedAvg without SecAgg+")
    options = parser.parse_args()
    print(json.dumps(vars(options) | measure(options) | {"server_mib": peak_mib()}))


if __name__ == "__main__":
    main()
