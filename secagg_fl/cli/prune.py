"""The prune command: lists a site's runs, and removes old ones."""

import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from secagg_fl.cli.output import counted, print_table, say
from secagg_fl.errors import SetupError
from secagg_fl.files import explaining_os_errors
from secagg_fl.protocol.refusal import Refusal
from secagg_fl.runs.site_runs import StoredRun, run_folders
from secagg_fl.text import listed, printable
from secagg_fl.worker.audit import Audit

_AS_THE_WORKER = "Run as the worker's user."
_FINISHED = {True: "yes", False: "no", None: "unknown"}


def prune_runs(
    folder: Path, names: Sequence[str], older_than: float | None, with_state: bool, dry_run: bool
) -> None:
    if not (folder / "trust").is_dir():
        raise SetupError(
            f"{folder} has no trust/, so it is not a site's folder. Name the one with worker.toml."
        )
    with explaining_os_errors(f"cannot read {folder / 'runs'}", _AS_THE_WORKER):
        found = sorted(map(StoredRun.read, run_folders(folder / "runs")), key=lambda run: run.changed)
    runs = {run.path.relative_to(folder / "runs").as_posix(): run for run in found if run.sizes}
    if not names and older_than is None:
        _list(runs)
        return
    chosen = dict(_named(runs, name) for name in names) if names else runs
    if older_than is not None:
        chosen = {name: run for name, run in chosen.items() if time.time() - run.changed > older_than * 86400}
    going = [name for name, run in chosen.items() if run.removable(with_state)]
    if going and not dry_run:
        try:
            Audit(folder).record("prune", runs=going)
        except Refusal as refusal:
            raise SetupError(f"{refusal.detail} Nothing was removed. {_AS_THE_WORKER}") from None
    for name, run in chosen.items():
        with explaining_os_errors(f"cannot remove {run.path}", _AS_THE_WORKER):
            is_done = dry_run or name not in going or run.remove(with_state)
        outcome = (
            _outcome(run, with_state, dry_run) if is_done else "left alone, as a job has just written to it"
        )
        say(printable(f"{name}: {outcome}"))
    if not chosen:
        say("No run is that old.")


def _list(runs: dict[str, StoredRun]) -> None:
    if not runs:
        say("This site holds no runs.")
        return
    rows: list[list[object]] = [
        ["folder", "dataset", "coordinator", "run", "round", "finished", "state", "date", "size"]
    ]
    for name, run in runs.items():
        job = [run.dataset, run.coordinator or "unknown", run.run[:8], run.round or "unknown"]
        date, size = f"{datetime.fromtimestamp(run.changed):%Y-%m-%d %H:%M}", _size(sum(run.sizes.values()))
        rows.append([name, *job, _FINISHED[run.is_finished], "yes" if run.has_state else "no", date, size])
    print_table(rows)
    total = _size(sum(size for run in runs.values() for size in run.sizes.values()))
    say("", f"{counted(len(runs), 'run')}, {total}. To remove some, name them or give --older-than DAYS.")


def _named(runs: dict[str, StoredRun], name: str) -> tuple[str, StoredRun]:
    """By its folder, or by its id as the list and the worker's log show it."""
    found = [key for key in runs if key == Path(name).as_posix()] or [
        key
        for key, run in runs.items()
        if name in (run.run[:8], run.run) or run.path.resolve() == Path(name).resolve()
    ]
    if len(found) != 1:
        raise SetupError(
            printable(f"{name!r} does not name one run. These are here: {listed(found or runs)}.")
        )
    return found[0], runs[found[0]]


def _outcome(run: StoredRun, with_state: bool, dry_run: bool) -> str:
    parts = run.removable(with_state)
    removed = f"{'would remove' if dry_run else 'removed'} {_size(sum(run.sizes[name] for name in parts))}"
    if len(parts) == len(run.sizes):
        return removed
    if run.is_finished:
        return f"{removed}. Its state stays, so that it can be given more rounds; --with-state removes that"
    why = "it may not have finished" if run.is_finished is None else "it has not finished"
    return f"{removed}. What it needs to go on stays, as {why}"


def _size(size: int) -> str:
    unit, name = next((unit for unit in ((1e9, "GB"), (1e6, "MB")) if size >= unit[0]), (1e3, "kB"))
    return f"{size / unit:.1f} {name}"
