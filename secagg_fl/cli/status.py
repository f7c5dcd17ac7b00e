"""The status and reload commands, which stand beside a member's running processes."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import click

from secagg_fl.cli.output import counted
from secagg_fl.errors import JobError, SetupError
from secagg_fl.files import explaining_os_errors
from secagg_fl.status import RELOAD_SUFFIX, TICK_SECONDS, JobStatus, ProcessStatus, running
from secagg_fl.text import listed, printable
from secagg_fl.transport.identity import KEY_FILE, read_key
from secagg_fl.worker.approvals import SHORT_ID, Approvals

HEALTHY, IN_TROUBLE, NOT_RUNNING = 0, 1, 3
_RELOAD_SECONDS = 600.0


def processes_of(folder: Path) -> dict[Path, ProcessStatus]:
    if not (folder / KEY_FILE).exists():  # whoever watches need not be able to read the key
        read_key(folder)
    with explaining_os_errors(f"cannot read the status of {folder}", "Run as the member's user."):
        for file in (folder / "status").iterdir() if (folder / "status").exists() else ():
            if file.suffix == ".json":
                with suppress(FileNotFoundError):
                    file.open("rb").close()  # or one that may not be read would pass for one that has ended
        processes, waiting = running(folder), Approvals(folder).pending()
    for process in processes.values():
        if process.role == "site":
            process.approvals = {path.stem[:SHORT_ID]: "see `secagg-fl approve`" for path in waiting}
    return processes


def health_of(processes: Sequence[ProcessStatus]) -> int:
    return NOT_RUNNING if not processes else IN_TROUBLE if any(p.problems for p in processes) else HEALTHY


def show_status(folder: Path, as_json: bool) -> int:
    processes = list(processes_of(folder).values())
    health = health_of(processes)
    if as_json:
        listing = [process.model_dump(mode="json") for process in processes]
        click.echo(json.dumps({"healthy": health == HEALTHY, "processes": listing}))
    elif processes:
        click.echo("\n\n".join("\n".join(map(printable, _lines(process))) for process in processes))
    else:
        click.echo(printable(f"No worker and no job of {folder} is running."))
    return health


def _lines(process: ProcessStatus) -> Iterator[str]:
    since = datetime.fromtimestamp(process.started_at)
    yield f"{process.name}: a {process.role}, secagg-fl {process.release}, since {since:%Y-%m-%d %H:%M:%S}"
    routes = [f"listens on {process.listen}"] * bool(process.listen) + [f"dials {a}" for a in process.connect]
    yield f"  linked: {listed(process.linked, 30)}" + f" ({', '.join(routes)})" * bool(routes)
    for job in process.jobs:
        yield from _lines_of_job(job)
    if not process.jobs:
        is_starting = process.role == "site" and process.data_read_at is None
        yield "  reading its data" if is_starting else "  no job"
    yield from (f"  waits for approval: {asked}, {where}" for asked, where in process.approvals.items())
    for name, budget in process.budgets.items():
        spent = "" if budget.spent is None else f", of which {budget.spent:.3f} is spent"
        yield f"  budget of {name}: epsilon {budget.epsilon:g}{spent}"
    yield from (f"  problem: {problem}" for problem in process.problems)


def _lines_of_job(job: JobStatus) -> Iterator[str]:
    facts = [f"dataset {job.dataset}"] * bool(job.dataset)
    facts += [f"round {job.round}" + f" of {job.rounds}" * bool(job.rounds)] * bool(job.round)
    facts += [job.phase] + ([f"about {_duration(job.ends_at - time.time())} left"] if job.ends_at else [])
    yield f"  run {job.run[:8]} of {job.coordinator}: {', '.join(facts)}"
    if job.waits_for:
        yield f"    waits for {job.waits_for}"
    if job.slow:
        yield f"    slow: {listed(job.slow, 30)}"
    for what, reasons in (("queued", job.queued), ("missing", job.missing)):
        for reason in dict.fromkeys(reasons.values()):
            names = listed((name for name in reasons if reasons[name] == reason), 30)
            yield f"    {what}: {names} ({'behind ' * (what == 'queued')}{reason})"


def _duration(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(max(round(seconds), 1), "second")


def reload_data(folder: Path) -> None:
    asked_at, deadline = time.time(), time.monotonic() + _RELOAD_SECONDS
    workers = [file for file, process in processes_of(folder).items() if process.role == "site"]
    if not workers:
        raise JobError(f"no worker of {folder} is running. One that starts reads its data anyway.")
    with explaining_os_errors(f"cannot write in {workers[0].parent}", "Run as the worker's user."):
        for file in workers:
            file.with_suffix(RELOAD_SUFFIX).touch()
    click.echo("The worker reads its data again once the task at hand has ended.")
    for file in workers:
        while (worker := running(folder).get(file)) and (worker.data_read_at or 0) < asked_at:
            if time.monotonic() > deadline:
                raise JobError(
                    "the worker has not read it yet, but will. `secagg-fl status` shows any error."
                )
            time.sleep(TICK_SECONDS / 4)
        if worker is None:
            raise JobError("the worker has stopped. It reads its data as it starts again.")
        if worker.unread:
            reasons = "".join(f"\n  {name}: {why}" for name, why in worker.unread.items())
            raise SetupError(f"these datasets could not be read, and stay as they were:{reasons}")
        kept = listed(f"run {job.run[:8]}" for job in worker.jobs)
        click.echo(
            "Done. New jobs get the new data" + f"; the old stay with {kept}" * bool(worker.jobs) + "."
        )
