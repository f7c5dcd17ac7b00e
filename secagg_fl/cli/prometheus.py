"""A member's status as Prometheus metrics. It is a process of its own, so it also shows that nothing runs."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path

import click
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.metrics_core import GaugeMetricFamily
from prometheus_client.registry import Collector

from secagg_fl.cli.status import HEALTHY, health_of, processes_of
from secagg_fl.errors import SetupError
from secagg_fl.files import explaining_os_errors
from secagg_fl.status import ProcessStatus
from secagg_fl.transport.address import parse_listen

_OF_JOB = ("coordinator", "run", "dataset")
_GAUGES = {  # each one's labels and meaning
    "processes": ((), "Workers and jobs of this member that are running."),
    "healthy": ((), "1 where `secagg-fl status` would exit 0."),
    "linked": (("member",), "1 for each member that is linked."),
    "approvals_waiting": ((), "Models and studies that wait for approval."),
    "budget_epsilon": (("of",), "The budget of a dataset, or at the coordinator of a site."),
    "budget_epsilon_spent": (("of",), "What a site has spent of it."),
    "job_round": (_OF_JOB, "The round at hand."),
    "job_rounds": (_OF_JOB, "The rounds in all."),
    "job_seconds_left": (_OF_JOB, "At the pace of the latest rounds."),
    "job_phase": ((*_OF_JOB, "phase"), "1 for the phase at hand."),
    "job_site": ((*_OF_JOB, "site", "state"), "1 for each site that is slow, queued or missing."),
}


class _Status(Collector):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauges = {
            name: GaugeMetricFamily(f"secagg_fl_{name}", meaning, labels=labels)
            for name, (labels, meaning) in _GAUGES.items()
        }
        # By their labels, since two jobs may be linked to one site, and a sample may not come twice.
        samples = {
            (name, labels): value for name, labels, value in _samples([*processes_of(self._folder).values()])
        }
        for (name, labels), value in samples.items():
            if value is not None:
                gauges[name].add_metric(labels, value)
        yield from gauges.values()


def _samples(processes: list[ProcessStatus]) -> Iterator[tuple[str, tuple[str, ...], float | None]]:
    yield "processes", (), len(processes)
    yield "healthy", (), health_of(processes) == HEALTHY
    yield "approvals_waiting", (), len({asked for process in processes for asked in process.approvals})
    for process in processes:
        yield from (("linked", (name,), 1) for name in process.linked)
        for name, budget in process.budgets.items():
            yield "budget_epsilon", (name,), budget.epsilon
            yield "budget_epsilon_spent", (name,), budget.spent
        for job in process.jobs:
            labels = (job.coordinator, job.run[:8], job.dataset)
            yield "job_round", labels, job.round
            yield "job_rounds", labels, job.rounds
            yield "job_seconds_left", labels, job.ends_at and max(job.ends_at - time.time(), 0)
            yield "job_phase", (*labels, job.phase), 1
            for state in ("slow", "queued", "missing"):
                yield from (("job_site", (*labels, site, state), 1) for site in getattr(job, state))


async def serve_metrics(folder: Path, where: str) -> None:
    processes_of(folder)  # says so if this is not a member's folder
    try:
        address = parse_listen(f"127.0.0.1:{where}" if where.isdecimal() else where)
    except ValueError:
        raise SetupError(f'--prometheus should be a port, or "host:port", not {where!r}.') from None
    (registry := CollectorRegistry()).register(_Status(folder))
    with explaining_os_errors(f"cannot listen on {address}", "Choose another address."):
        server, _ = start_http_server(address.port, address.host, registry)
    click.echo(f"Serving http://{address._replace(port=server.server_port)}/metrics until stopped.")
    if not address.is_loopback:
        click.echo("warning: whoever reaches that address can read it, with no password and no TLS", err=True)
    await asyncio.Event().wait()
