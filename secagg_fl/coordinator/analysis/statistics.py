"""Pooled statistics for a job.toml, of which only the addresses and the keys about data are read."""

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from pydantic import Field

from secagg_fl.coordinator.analysis.preflight import TOO_OLD
from secagg_fl.coordinator.analysis.probe import Probe
from secagg_fl.coordinator.federation.federation import FederationSettings
from secagg_fl.coordinator.federation.query_runner import QueryRunner
from secagg_fl.coordinator.federation.selecting import propose_selection
from secagg_fl.coordinator.federation.sites import Exclusion, RemoteSite
from secagg_fl.coordinator.fit.noise import with_enough_sites
from secagg_fl.coordinator.fit.noisy_statistics import StatisticsPurchase
from secagg_fl.coordinator.fit.rows import at_sites, count_rows, warnings_about, warnings_about_where
from secagg_fl.coordinator.settings import CoordinatorSettings, FitSettings
from secagg_fl.data.flow import total_of
from secagg_fl.data.names import LABEL, code_of
from secagg_fl.data.options import DataOptions
from secagg_fl.data.preprocessing import Class, listed_classes
from secagg_fl.data.schema import shared_schema
from secagg_fl.errors import JobError
from secagg_fl.model.losses import LOSSES
from secagg_fl.model.privacy import Privacy
from secagg_fl.protocol.refusal import Code
from secagg_fl.queries.base import Query
from secagg_fl.queries.comparison import Agreed
from secagg_fl.queries.statistics import pooled_statistics
from secagg_fl.settings import blaming, read_coordinator_file
from secagg_fl.tasks.request import TaskKind
from secagg_fl.text import by_reason


class _Keys(CoordinatorSettings, FederationSettings, DataOptions):
    config: dict[str, Any] = Field(default_factory=dict)


async def describe_data(file: Path) -> dict[str, Any]:
    """The statistics, with the `sites` that are in them, and why the others are `left_out`."""
    about_training = FitSettings.model_fields.keys() - _Keys.model_fields.keys()
    given = read_coordinator_file(file)
    values = {key: value for key, value in given.items() if key not in about_training}
    with blaming(file):
        keys = _Keys.checked(values)
        table = keys.config.get("privacy")
        is_private = isinstance(table, Mapping) and "statistics_epsilon" in table
        privacy = Privacy.checked(keys.config["privacy"], "config.privacy.") if is_private else None
        loss, probe = LOSSES.get(str(keys.config.get("loss"))), Probe(file.parent, keys)
        keys = with_enough_sites(keys, privacy, probe.count_sites())
    async with probe.look(keys) as federation:
        if probe.port_problem:
            federation.progress.warn(probe.port_problem)
        runner = await QueryRunner.of(federation)
        declining = {site.name: _declines(site, is_private) for site in runner.sites}
        runner.leave_out({name: Exclusion(why) for name, why in declining.items() if why})
        await propose_selection(runner)
        if privacy:
            out = str(given["out"] or file.parent / "runs" / file.stem)  # what is paid for must be kept
            with blaming(file):
                return await _noisy(runner, StatisticsPurchase(runner, keys, privacy, out), privacy)
        runner.leave_out_mismatched()
        counted: list[str] = []

        async def ask(query: Query[Any]) -> Mapping[str, Fraction]:
            totals = await runner.ask(query)
            names = [site.name for site in runner.sites]
            if left := {name: runner.failures.get(name) for name in counted if name not in names}:
                raise JobError(f"a site left midway, so the sums do not agree. Ask again.{by_reason(left)}")
            counted[:] = names
            return totals

        regression = None if loss is None else loss.output == "value"
        statistics = await pooled_statistics(runner.schemas, keys, ask, regression=regression)
        for note in await runner.compare(_agreed(statistics, keys), all_rows=True):
            federation.progress.warn(note)
        if flows := at_sites(await count_rows(federation, runner.sites)).values():
            statistics["rows_left_out"] = dict(total_of(flows, "left_out"))
            federation.progress.caveat(
                *warnings_about(flows), *warnings_about_where(federation.selection, flows)
            )
    left_out = {name: str(why) for name, why in sorted(runner.failures.items())}
    return statistics | {"sites": counted, "left_out": left_out}


async def _noisy(runner: QueryRunner, statistics: StatisticsPurchase, privacy: Privacy) -> dict[str, Any]:
    """In the same form. Counts are rounded, and never below zero."""
    found, sites = await statistics.buy()
    label = shared_schema(runner.schemas, DataOptions()).label

    def whole(count: float) -> int:
        return max(round(count), 0)

    result: dict[str, Any] = {"rows": whole(found.rows), "label": label, "columns": {}}
    for name, (present, mean, std, error) in found.numbers.items():
        entry = {"mean": mean, "std": std, "mean_error": error, "missing": whole(found.rows - present)}
        result["columns"][name or label] = entry
    for name, counts in found.counts.items():
        shown, other = {value: whole(count) for value, count in counts.items()}, found.others[name]
        if name == LABEL:
            result |= {"classes": shown, "other": whole(other)}
        else:
            missing = whole(found.rows - sum(counts.values()) - other)
            result["columns"][name] = {"missing": missing, "categories": shown, "other": whole(other)}
    noise = {"epsilon": privacy.statistics_epsilon, "unit": privacy.unit, "count_error": found.error}
    left_out = {name: str(why) for name, why in sorted(runner.failures.items()) if name not in sites}
    return result | {"noise": noise, "sites": sites, "left_out": left_out}


def _agreed(statistics: Mapping[str, Any], keys: DataOptions) -> Agreed:
    categories = {name: c["categories"] for name, c in statistics["columns"].items() if "categories" in c}
    found = [Class(name=name, labels=(code_of(name),)) for name in statistics.get("classes", ())]
    return Agreed(categories, listed_classes(keys) or found, regression="classes" not in statistics)


def _declines(site: RemoteSite, is_private: bool) -> str | None:
    if site.info is None or not site.supports(TaskKind.QUERY):
        return TOO_OLD
    if site.info.budget and not is_private:
        return f"{Code.WITHHELD.value}, unless the job pays with `statistics_epsilon` under [config.privacy]"
    if not site.info.statistics:
        return Code.NO_STATISTICS.value
    return Code.BUSY.value if site.info.is_busy else None
