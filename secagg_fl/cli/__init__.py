"""The secagg-fl command: each command's arguments. Its work is in the file of its name.

That file is imported only when it is needed, so that `--help` and `init` are quick, a missing or malformed
file is found before torch loads, and a signal is handled while it does.
"""

import asyncio
from collections.abc import Callable, Coroutine
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from secagg_fl.errors import SetupError
from secagg_fl.exits import reporting_errors, run_until_stopped, stop_when_stdin_closes
from secagg_fl.extras import require_extra
from secagg_fl.version import __version__

_PATH = click.Path(path_type=Path)
_JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_MODEL = click.option("--model", metavar="FILE.py:NAME", help="What builds the model, for a `site_model`.")
_SITE_KEYS, _JOB_KEYS, _STUDY_KEYS = {"coordinator", "datasets"}, {"rounds", "config"}, {"analyses"}
_RESUMES = "stopped: every finished round is saved, and the same command resumes"

_AsyncCommand = Callable[..., Coroutine[Any, Any, None]]


def _file(name: str, metavar: str = "") -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The argument `file`, for which a folder stands for its file of that name."""
    return click.argument(
        "file",
        type=_PATH,
        metavar=metavar or f"FOLDER/{name}",
        callback=lambda _context, _argument, path: path / name if path.is_dir() else path,
    )


def _stoppable(message: str = "stopped", status: int = 1) -> Callable[[_AsyncCommand], Callable[..., None]]:
    def decorate(command: _AsyncCommand) -> Callable[..., None]:
        return wraps(command)(lambda **given: run_until_stopped(lambda: command(**given), message, status))

    return decorate


def _read(file: Path) -> dict[str, Any]:
    from secagg_fl.settings import read_toml

    return read_toml(file)


def _refuse_file_of(other_command: str, file: Path, its_keys: set[str], own_keys: set[str]) -> None:
    keys = _read(file).keys()
    if keys >= its_keys and not keys & own_keys:
        raise SetupError(f"{file} belongs to another command. Use: secagg-fl {other_command} {file}")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with reporting_errors():
            return super().invoke(ctx)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="secagg-fl")
def main() -> None:
    """Train one PyTorch model across sites. Only the sum of their updates is ever unmasked."""


@main.command("demo")
@click.option("--out", type=_PATH, metavar="DIR", help="Keep the model and metrics in this folder.")
@_stoppable("stopped: no worker is left running")
async def _demo(out: Path | None) -> None:
    """Train across real worker processes on this machine."""
    from secagg_fl.cli.demo import run_demo

    await run_demo(out)


@main.command("init")
@click.argument("folder", type=_PATH)
@click.option("--name", help="The member's name. Default: the folder's. On an existing member it renames.")
def _init(folder: Path, name: str | None) -> None:
    """Make a member's key, certificate and starter files."""
    from secagg_fl.cli.init import make_member

    make_member(folder, name)


@main.command("roster")
@click.argument("folder", type=_PATH)
@click.argument("certificates", type=_PATH, nargs=-1, metavar="[FILE.crt | FOLDER_OF_THEM]...")
@click.option("--address", metavar="HOST:PORT", help="What the sites dial, or `none`. Default: as before.")
@click.option("--remove", multiple=True, metavar="NAME", help="Take this member out.")
@click.option("--replace", multiple=True, metavar="NAME", help="Accept this member's new key.")
@click.option("--serial", type=int, metavar="N", help="Its number, if the last roster was lost.")
@click.option("--out", type=_PATH, metavar="FILE", help="Default: FOLDER/roster.txt.")
def _roster(folder: Path, **options: Any) -> None:
    """At the coordinator: sign the list of all members, for the sites to join."""
    from secagg_fl.cli.roster import make_roster

    make_roster(folder, **options)


@main.command("join")
@click.argument("folder", type=_PATH)
@click.argument("roster", type=_PATH)
@click.option("--fingerprint", help="The roster's, as the other members gave it to you. Default: it asks.")
@click.option("--dataset", "datasets", multiple=True, metavar="NAME[=FILE]", help="Serve this data.")
@click.option("--label", metavar="COLUMN", help="The column to predict.")
@click.option("--ignore", multiple=True, metavar="COLUMN", help="A column to leave out.")
@click.option("--test-fraction", type=float, metavar="SHARE", help="The share of rows to test on.")
@click.option("--listen", metavar="HOST:PORT", help="Let the coordinator dial this site.")
@click.option("--start", is_flag=True, help="Then serve, as `secagg-fl worker` does.")
@click.pass_context
def _join(context: click.Context, /, folder: Path, start: bool, **options: Any) -> None:
    """At a site: trust a roster's members, and write worker.toml."""
    from secagg_fl.cli.join import join_roster

    join_roster(folder, starting=start, **options)
    if start:
        context.invoke(_worker, file=folder / "worker.toml")


@main.command("trust")
@click.argument("folder", type=_PATH)
@click.argument("certificates", type=_PATH, nargs=-1, metavar="[FILE.crt]...")
@click.option("--remove", multiple=True, metavar="NAME", help="Stop trusting this member.")
def _trust(folder: Path, certificates: tuple[Path, ...], remove: tuple[str, ...]) -> None:
    """List the members that FOLDER trusts, or add or remove some."""
    from secagg_fl.cli.trust import change_or_list_trusted

    change_or_list_trusted(folder, certificates, remove)


@main.command("worker")
@_file("worker.toml")
@click.option("--until-stdin-closes", is_flag=True, hidden=True)  # for the local launcher
@_stoppable(status=0)
async def _worker(file: Path, until_stdin_closes: bool) -> None:
    """Serve as a site, job after job, until stopped."""
    if until_stdin_closes:
        stop_when_stdin_closes()
        # In a thread, so that it follows its launcher at once even while torch loads.
        await asyncio.to_thread(import_module, "secagg_fl.cli.worker")
    _refuse_file_of("run", file, _JOB_KEYS, _SITE_KEYS)
    from secagg_fl.cli.worker import serve_worker

    await serve_worker(file)


@main.command("check")
@click.argument("file", type=_PATH)
@_stoppable()
async def _check(file: Path) -> None:
    """Say whether a worker.toml or a job.toml would work."""
    if file.is_dir():
        found = [file / name for name in ("worker.toml", "job.toml") if (file / name).exists()]
        if len(found) != 1:
            raise SetupError(f"name the file to check: {file / 'worker.toml'} or {file / 'job.toml'}")
        file = found[0]
    _refuse_file_of("study", file, _STUDY_KEYS, _JOB_KEYS)
    keys = _read(file).keys()
    from secagg_fl.cli.check import check_job, check_site

    if not await (check_site if keys & _SITE_KEYS and not keys & _JOB_KEYS else check_job)(file):
        raise click.exceptions.Exit(1)


@main.command("stats")
@_file("job.toml")
@_JSON
@_stoppable()
async def _stats(file: Path, as_json: bool) -> None:
    """Describe the sites' pooled rows, by secure sums."""
    if _read(file).keys() >= _SITE_KEYS:
        raise SetupError(f"{file} is a site's file. Name a job.toml, or use: secagg-fl check {file}")
    from secagg_fl.cli.stats import show_statistics

    await show_statistics(file, as_json)


@main.command("study")
@_file("study.toml")
@_JSON
@_stoppable()
async def _study(file: Path, as_json: bool) -> None:
    """Get Table 1, regressions and survival curves, by secure sums."""
    _refuse_file_of("run", file, _JOB_KEYS, _STUDY_KEYS)
    _refuse_file_of("worker", file, _SITE_KEYS, _STUDY_KEYS)
    from secagg_fl.cli.study import show_study

    await show_study(file, as_json)


@main.command("run")
@_file("job.toml")
@_stoppable(_RESUMES)
async def _run(file: Path) -> None:
    """Coordinate one job. Run it again to resume."""
    _refuse_file_of("worker", file, _SITE_KEYS, _JOB_KEYS)
    _refuse_file_of("study", file, _STUDY_KEYS, _JOB_KEYS)
    from secagg_fl.cli.run import run_job

    await run_job(file)


@main.command("simulate")
@_file("job.toml", metavar="job.toml")
@_stoppable(_RESUMES)
async def _simulate(file: Path) -> None:
    """Run a job over many sites cut from one dataset."""
    if not isinstance(_read(file).get("simulation"), dict):
        raise SetupError(
            f"{file} has no [simulation] table. Add one at its end, with sites = 100 and "
            'train = "train.npz" under it, or use: secagg-fl run'
        )
    from secagg_fl.cli.simulate import simulate_job

    await simulate_job(file)


@main.command("validate")
@_file("job.toml")
@click.option("--metric", help="The metric to print. Default: accuracy, or else the first.")
@click.option("--json", "as_json", is_flag=True, help="Print every metric, as JSON.")
@_stoppable()
async def _validate(file: Path, metric: str | None, as_json: bool) -> None:
    """Score a run's model, and each shared local model, at every site."""
    from secagg_fl.cli.validate import show_validation

    await show_validation(file, metric, as_json)


@main.command("predict")
@click.argument("run", type=_PATH)
@click.argument("file", type=_PATH)
@click.option("--out", type=_PATH, metavar="FILE.csv", help="Write to this file. Default: stdout.")
@click.option("--columns", metavar="A,B,...", help="The names of all columns, for a table with no header.")
@click.option("--missing", multiple=True, metavar="[COLUMN=]VALUE", help="A value that means missing.")
@click.option("--skip-rows", metavar="2,7-9,...", help="Lines to leave out, such as units or totals.")
@click.option(
    "--keep-rows", metavar="2,7-9,...", help="Lines that are records, though they look like totals."
)
@click.option("--decimal", metavar="MARK", help='"." or ",", where the table does not show which it uses.')
@click.option("--sheet", metavar="NAME", help="The worksheet, where several hold such a table.")
@click.option("--encoding", metavar="NAME", help="For text in an unusual encoding, such as cp1250.")
@click.option("--keep-codes", multiple=True, metavar="COLUMN", help="Read its codes, not its value labels.")
@click.option("--date-order", metavar="ORDER", help="dmy or mdy, where the dates do not show it.")
@click.option("--censored", multiple=True, metavar="COLUMN=HOW", help="<5 as limit, half or missing.")
@click.option("--image", metavar="COLUMN", help="FILE lists images, with their paths in this column.")
@click.option("--max-megapixels", type=int, metavar="N", help="The largest image to read. Default: 128.")
@click.option("--url", metavar="URL", help="A database. FILE then holds the SQL query.")
@click.option("--password-env", metavar="NAME", help="The environment variable with its password.")
@click.option("--query-timeout", type=float, metavar="SECONDS", help="How long to wait for it. Default: 600.")
@_MODEL
def _predict(run: Path, file: Path, out: Path | None, model: str | None, **keys: Any) -> None:
    """Apply a run's model to new rows or images, offline.

    RUN is a run's folder, a site's copy of it, a .safetensors file in either, or a study's .model.json file.
    FILE is a table, an image, a folder or manifest of images, a query, or a .npz file.
    """
    from secagg_fl.cli.predict import run_prediction

    keys |= {key: keys[key] and keys[key].split(",") for key in ("columns", "skip_rows", "keep_rows")}
    keys["censored"] = dict(entry.rpartition("=")[::2] for entry in keys["censored"])
    run_prediction(run, file, out, {key: value for key, value in keys.items() if value}, model)


@main.command("export")
@click.argument("run", type=_PATH)
@click.argument("file", type=_PATH, metavar="FILE.onnx")
@_MODEL
@click.option(
    "--example", metavar="FILE.py:NAME", help="A function that gives a batch, if the run lacks shapes."
)
def _export(run: Path, file: Path, model: str | None, example: str | None) -> None:
    """Write a run's model as ONNX, checked against onnxruntime."""
    from secagg_fl.cli.export import export_model

    export_model(run, file, model, example)


@main.command("status")
@click.argument("folder", type=_PATH)
@_JSON
@click.option("--prometheus", metavar="[HOST:]PORT", help="Serve it as metrics, by default on loopback.")
def _status(folder: Path, as_json: bool, prometheus: str | None) -> None:
    """Show what a running site or coordinator is doing.

    It exits 0 if all is well, 1 if something is wrong, and 3 if nothing runs.
    """
    folder = folder.parent if folder.is_file() else folder
    if prometheus is not None:
        if as_json:
            raise SetupError("--json prints the status once, and --prometheus serves it. Choose one.")
        require_extra("prometheus", "--prometheus")
        from secagg_fl.cli.prometheus import serve_metrics

        return run_until_stopped(lambda: serve_metrics(folder, prometheus))
    from secagg_fl.cli.status import show_status

    raise click.exceptions.Exit(show_status(folder, as_json))


@main.command("reload")
@click.argument("folder", type=_PATH)
def _reload(folder: Path) -> None:
    """Have a running site read its data again, for the jobs to come."""
    from secagg_fl.cli.status import reload_data

    reload_data(folder.parent if folder.is_file() else folder)


@main.command("budget")
@_file("worker.toml")
@_JSON
def _budget(file: Path, as_json: bool) -> None:
    """Show what is spent and left of a site's privacy budgets."""
    from secagg_fl.cli.budget import show_budgets

    show_budgets(file, as_json)


@main.command("approve")
@click.argument("folder", type=_PATH)
@click.argument("model_id", required=False, metavar="[ID]")
def _approve(folder: Path, model_id: str | None) -> None:
    """Show the models and studies that wait at a site, or approve one."""
    from secagg_fl.cli.approve import approve_or_list_models

    approve_or_list_models(folder.parent if folder.is_file() else folder, model_id)


@main.command("audit")
@click.argument("paths", type=_PATH, nargs=-1, required=True, metavar="FOLDER | FILE...")
@click.option("--since", type=click.DateTime(["%Y-%m-%d"]), metavar="YYYY-MM-DD", help="From this day (UTC).")
@click.option("--hash", "noted", multiple=True, metavar="HASH", help="Check a last hash that you noted.")
@click.option("--html", type=_PATH, metavar="FILE", help="Also write a page for a privacy officer.")
@_JSON
def _audit(paths: tuple[Path, ...], **options: Any) -> None:
    """Say what left a site, when, for whom and under which approval."""
    from secagg_fl.cli.audit import show_audit

    if not show_audit(paths, **options):
        raise click.exceptions.Exit(1)


@main.command("prune")
@click.argument("folder", type=_PATH)
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@click.option("--older-than", type=click.FloatRange(0), metavar="DAYS", help="Remove runs idle for so long.")
@click.option("--with-state", is_flag=True, help="Also a finished run's state. It then takes no more rounds.")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
def _prune(
    folder: Path, runs: tuple[str, ...], older_than: float | None, with_state: bool, dry_run: bool
) -> None:
    """List a site's runs, or remove old or named ones."""
    from secagg_fl.cli.prune import prune_runs

    prune_runs(folder.parent if folder.is_file() else folder, runs, older_than, with_state, dry_run)


@main.command("team")
@click.argument("folder", type=_PATH, default=".")
@click.argument("dataset", required=False)
@click.option("--forget", is_flag=True, help="Allow a new team, at a cost in privacy.")
def _team(folder: Path, dataset: str | None, forget: bool) -> None:
    """Show the team that a strict site enters its sums with."""
    from secagg_fl.cli.team import show_or_forget_teams

    show_or_forget_teams(folder.parent if folder.is_file() else folder, dataset, forget)
