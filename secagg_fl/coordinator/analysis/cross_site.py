"""Cross-site validation: every site scores the global model, and each model that a site shares."""

from contextlib import ExitStack, aclosing
from typing import Any

from secagg_fl.coordinator.federation.dispatch import TaskSpec
from secagg_fl.coordinator.federation.federation import Federation
from secagg_fl.coordinator.federation.query_runner import QueryRunner
from secagg_fl.coordinator.fit.evaluation import Evaluator
from secagg_fl.coordinator.fit.run import Run, RunOpener
from secagg_fl.coordinator.progress import ProgressDisplay
from secagg_fl.coordinator.server import NetworkServer
from secagg_fl.coordinator.settings import FitSettings
from secagg_fl.errors import JobError, SetupError
from secagg_fl.model.config import ModelConfig, settings_of
from secagg_fl.protocol.thresholds import MODEL
from secagg_fl.tasks.request import TaskKind
from secagg_fl.text import by_reason
from secagg_fl.transport.blobs import Blob


async def validate(server: NetworkServer, config: ModelConfig, settings: FitSettings) -> list[dict[str, Any]]:
    """A row for each model: its `owner` (None for the global one), its `sum`, and what `sites` disclosed."""
    with ExitStack() as stack:
        run = (await RunOpener.open(config, settings, stack)).run
        if run is None or not run.state.history:
            raise SetupError(f"{settings.out} holds no finished round. Train first, with `secagg-fl run`.")
        async with aclosing(server):
            await server.open()
            with server.federation(run.state.run, settings, ProgressDisplay()) as federation:
                await federation.wait_for_start(settings.join_timeout)
                return await _score_each_model(run, federation)


async def _score_each_model(run: Run, federation: Federation) -> list[dict[str, Any]]:
    present = await QueryRunner.of(federation)
    sites, failures = present.sites, present.failures
    request = run.request(len(run.state.history), settings_of(run.config))
    evaluator = Evaluator(run, federation)

    async def row(owner: str | None, tensors: dict[str, Blob]) -> dict[str, Any]:
        summed, disclosed = await evaluator.at_sites(request, run.model.blobs(tensors), sites)
        return {"owner": owner, "sum": summed and summed.metrics, "sites": disclosed}

    rows = [await row(None, {})]
    if not rows[0]["sum"] and not rows[0]["sites"]:
        raise JobError(f"no site could score the model{by_reason(failures)}")
    for site in (site for site in sites if MODEL in site.discloses):
        task = TaskSpec(TaskKind.FETCH_MODEL, request)
        tensors, lost = await federation.dispatcher.fetch(task, site, run.model.shared_bytes())
        failures |= lost
        if tensors:
            rows.append(await row(site.name, tensors))
    if failures:
        federation.progress.warn(f"some sites or their models are left out{by_reason(failures)}")
    return rows
