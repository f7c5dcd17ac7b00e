"""The simulate command: a job.toml that has a [simulation] table, once or for each of its seeds."""

import json
import sys
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from secagg_fl.coordinator.job_file import read_job
from secagg_fl.coordinator.settings import FitSettings
from secagg_fl.data import datasets
from secagg_fl.data.options import Source
from secagg_fl.errors import SetupError
from secagg_fl.files import explaining_os_errors, read_text, replacing
from secagg_fl.model.config import ModelConfig
from secagg_fl.runs.folder import SIMULATION_FILE
from secagg_fl.runs.state import Record
from secagg_fl.settings import blaming
from secagg_fl.simulation.partitions import cut
from secagg_fl.simulation.settings import SimulationSettings
from secagg_fl.simulation.simulate import Simulation, numbered
from secagg_fl.text import printable

_FORMAT = 1
# The keys that decide which rows a site holds, and when it is there.
_LASTING = {"sites", "split", "shards_per_site", "alpha", "main_share", "dropouts", "rounds_on", "groups"}
_NOT_SCORES = {"dropped", "phases", "bytes", "noise"}


async def simulate_job(file: Path) -> None:
    job = read_job(file, simulated=True)
    with blaming(file):
        settings = _checked(job.simulation or {})
        fit = FitSettings.checked(job.fit)
    if settings.seeds is None:
        await _run(file, settings, job.config, fit)
        return
    out, histories = Path(job.fit["out"]), {}
    for place, seed in enumerate(settings.seeds, 1):
        print(f"Seed {seed} ({place} of {len(settings.seeds)})", flush=True)
        fit = FitSettings.checked(job.fit | {"seed": seed, "out": out / f"seed-{seed}"})
        histories[seed] = await _run(file, settings, job.config_for_seed(seed), fit)
    summary = _over_seeds(histories)
    _write(out / "seeds.json", summary)
    print(f"{_table(summary)}\nThese and each round's metrics are in {out / 'seeds.json'}.")


def _checked(table: dict[str, Any]) -> SimulationSettings:
    for key in table.keys() & FitSettings.model_fields.keys() - SimulationSettings.model_fields.keys():
        raise SetupError(f"`simulation.{key}` is in the wrong place: move it above the first [heading]")
    return SimulationSettings.checked(table, "simulation.")


async def _run(
    file: Path, settings: SimulationSettings, config: ModelConfig, fit: FitSettings
) -> list[Record]:
    with blaming(file):
        source = settings.model_dump(include=set(Source.model_fields), exclude_unset=True)
        data = cut(_load(source, file.parent), settings, fit.seed)
        simulation = Simulation(numbered(settings.sites), settings, config, fit, file.parent)
    assert fit.out is not None  # a file's job always has one
    _claim(Path(fit.out), settings.model_dump(include=_LASTING))
    return (await simulation.fit(data, has_one_source=True)).history


def _load(source: dict[str, Any], base: Path) -> datasets.Splits:
    whole = datasets.load(source, base, "simulation")
    for fault in whole.faults() if len(whole.train) else ():
        print(f"warning: in the dataset, {printable(fault)}", file=sys.stderr, flush=True)
    return whole


def _claim(out: Path, asked: dict[str, Any]) -> None:
    """A run goes on only over the same sites, just as it does only with the same job."""
    file = out / SIMULATION_FILE
    if not (file.exists() and (out / "model.safetensors").exists()):
        _write(file, asked)
        return
    try:
        saved = dict(json.loads(read_text(file)))
    except (ValueError, TypeError, RecursionError):
        saved = {}
    if saved.get("format") != _FORMAT:
        raise SetupError(f"{file} is damaged, or from a later release. Delete it to go on without its check.")
    changed = [
        f"`simulation.{key}` was {json.dumps(saved.get(key))} and is now {json.dumps(value)}"
        for key, value in asked.items()
        if saved.get(key) != value
    ]
    if changed:
        raise SetupError(
            f"{out} holds another simulation: {'; '.join(changed)}. Choose another `out`, or undo the change."
        )


def _write(file: Path, values: dict[str, Any]) -> None:
    with explaining_os_errors(f"cannot write {file}", "Choose another `out`."):
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial:
            partial.write_text(json.dumps({"format": _FORMAT, **values}, indent=1) + "\n", encoding="utf-8")


def _over_seeds(histories: Mapping[int, list[Record]]) -> dict[str, Any]:
    """`final` has each run's last value of a metric. A round counts only the runs that got so far."""
    runs = [[_metrics(record) for record in history] for history in histories.values()]
    last = [{"rounds": len(run)} | {k: v for metrics in run for k, v in metrics.items()} for run in runs]
    return {
        "seeds": list(histories),
        "final": _spread(last),
        "rounds": [
            {"round": number, **_spread(filter(None, alike))}
            for number, alike in enumerate(zip_longest(*runs), 1)
        ],
    }


def _table(summary: Mapping[str, Any]) -> str:
    rows = {printable(name): metric for name, metric in summary["final"].items()}
    lines = [f"Mean and standard deviation over the seeds {', '.join(map(str, summary['seeds']))}:"]
    for name, metric in rows.items():
        spread = "" if metric["std"] is None else f" +/- {metric['std']:.2g}"
        lines.append(f"  {name:<{max(map(len, rows))}}  {metric['mean']:.4g}{spread}")
    return "\n".join(lines)


def _metrics(record: Record) -> dict[str, float]:
    metrics = {"loss": record["loss"]} if "loss" in record else {}
    for part, scores in record.items():
        if isinstance(scores, dict) and part not in _NOT_SCORES:
            metrics |= {f"{part}.{name}": value for name, value in scores.items() if name != "examples"}
    return {name: value for name, value in metrics.items() if type(value) in (int, float)}


def _spread(runs: Iterable[Mapping[str, float]]) -> dict[str, Any]:
    by_name: dict[str, list[float]] = {}
    for metrics in runs:
        for name, value in metrics.items():
            by_name.setdefault(name, []).append(value)
    return {
        name: {
            "mean": float(np.mean(values)),
            "std": float(np.std(values, ddof=1)) if len(values) > 1 else None,
            "values": values,
        }
        for name, values in by_name.items()
    }
