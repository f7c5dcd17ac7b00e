"""All that a job leaves in its folder: the checkpoint first, and then what derives from it."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, Self

from torch import nn

from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.coordinator.fit.run import Run
from secagg_fl.coordinator.progress import ProgressDisplay
from secagg_fl.errors import Error
from secagg_fl.files import replacing
from secagg_fl.model.builtin import Rescale
from secagg_fl.model.state import Flat
from secagg_fl.runs.curves import write_points
from secagg_fl.runs.folder import RunFolder
from secagg_fl.runs.job import SHAPES
from secagg_fl.runs.portable import ARCHITECTURE_FILE, write_architecture
from secagg_fl.runs.report import ReportData, render
from secagg_fl.runs.state import Record
from secagg_fl.runs.weights import read_arrays
from secagg_fl.text import os_reason
from secagg_fl.transport.messages import Point

BEST_FILE = "best.safetensors"
REPORT_FILE = "report.html"
UNDELIVERED = ".undelivered"
_REPORT_SECONDS = 2.0  # at least this long between two writes of the report
Status = Literal["running", "done", "stopped", "failed"]


class RunWriter:
    """Saves each round. When `with` ends, the report says how the job did."""

    def __init__(self, run: Run, folder: RunFolder | None, progress: ProgressDisplay) -> None:
        self.why: str | None = None  # it stopped early
        self.failure: str | None = None  # why its model is of no use, though all went through
        self.folds: Record | None = None  # the scores of its cross-validation
        self._run, self._folder, self._progress = run, folder, progress
        self._history, self._settings = run.state.history, run.settings
        self._best: dict[str, Flat] | None = None  # held here only where there is no folder
        self._pending_report: asyncio.TimerHandle | None = None
        self._report_due = 0.0

    def __enter__(self) -> Self:
        """Also writes again whatever a kill may have cut off after the last checkpoint."""
        if folder := self._folder:
            run = self._run
            with folder.writing(ARCHITECTURE_FILE, len(self._history)) as partial:
                model_spec, constants = run.model.spec, run.model.constants
                preprocessing, shapes = run.state.preprocessing, run.state.job.get(SHAPES)
                write_architecture(
                    partial, model_spec, constants, preprocessing, run.config.loss_name, shapes
                )
            if self._history:
                self._keep_models(folder)
                self._plot(folder, self._history, anew=True)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error is None and self.failure:
            self._report("failed", self.failure)
        elif error is None:
            self._report("stopped" if self.why else "done", self.why or "")
        else:
            self._report("failed", str(error) if isinstance(error, Error) else "it was interrupted")

    def restore(self, why: str | None) -> None:
        """For a job that is over: a backup, or a run of an earlier release, lacks the derived files."""
        folder = self._folder
        if folder and not all((folder.path / name).exists() for name in (ARCHITECTURE_FILE, REPORT_FILE)):
            with self:
                self.why = why

    async def save_round(self, sites: Sequence[RemoteSite], details: Record | None) -> None:
        self._note_policies(sites)
        if details:
            self._run.state.report["details"] = details
        settings, record = self._settings, self._history[-1]
        is_scored = record["workers"] and record["round"] % (settings.score_every or 1) == 0
        if is_scored and settings.is_watching and settings.monitored(record) is None:
            self._progress.warn(f"`monitor` is {settings.monitor!r}, but the round has no such metric")
        if self._folder is None:
            if self._is_best():
                self._best = {name: values.copy() for name, values in self._run.model.values.items()}
            return
        self._progress.phase("save")
        saving = asyncio.ensure_future(asyncio.to_thread(self._save, self._folder))
        try:
            await asyncio.shield(saving)
        finally:  # even when cancelled, the folder stays locked until the writing ends
            await asyncio.wait([saving])
        self._report("running")

    def note_delivery(self, is_whole: bool) -> None:
        """Whether every site that trained holds the latest model. If not, a rerun offers it again."""
        if self._folder:
            with self._optionally(UNDELIVERED):
                marker = self._folder.path / UNDELIVERED
                if is_whole:
                    marker.unlink(missing_ok=True)
                else:
                    marker.touch()

    def best(self) -> dict[str, Flat] | None:
        if self._folder and self._settings.keep_best and (self._folder.path / BEST_FILE).exists():
            return read_arrays(self._folder.path / BEST_FILE)
        return self._best

    def plot_site(self, site: str, points: Sequence[Point]) -> None:
        if self._folder:
            with self._optionally("tensorboard"):
                write_points(self._folder.path / "tensorboard" / "sites" / site, points)

    def _report(self, status: Status, why: str = "") -> None:
        """While rounds are quick, it is written after a pause, with the latest of them."""
        if self._pending_report:
            self._pending_report.cancel()
        if self._folder is None or not self._history:
            return
        path, data = self._folder.path / REPORT_FILE, self._report_data(status, why)

        def write() -> None:
            began = time.monotonic()
            with self._optionally(REPORT_FILE), replacing(path) as partial:
                partial.write_text(render(data), encoding="utf-8", errors="replace")
            self._report_due = time.monotonic() + max(_REPORT_SECONDS, 50 * (time.monotonic() - began))

        pause = self._report_due - time.monotonic()
        if status == "running" and pause > 0:
            self._pending_report = asyncio.get_running_loop().call_later(pause, write)
        else:
            write()

    def _save(self, folder: RunFolder) -> None:
        self.note_delivery(False)
        folder.save(self._run.state, self._run.model)
        self._keep_models(folder)
        self._plot(folder, self._history[-1:], anew=len(self._history) == 1)

    def _keep_models(self, folder: RunFolder) -> None:
        number, every = len(self._history), self._settings.keep_every
        if self._is_best():
            folder.write_weights(BEST_FILE, self._run.model, number)
        if every and number % every == 0:
            folder.write_weights(f"checkpoints/round-{number:04}.safetensors", self._run.model, number)

    def _is_best(self) -> bool:
        return self._settings.keep_best and self._settings.best_round(self._history) == len(self._history)

    def _plot(self, folder: RunFolder, records: Sequence[Record], *, anew: bool) -> None:
        with self._optionally("tensorboard"):
            write_points(folder.path / "tensorboard", (p for r in records for p in _points(r)), anew=anew)

    def _note_policies(self, sites: Sequence[RemoteSite]) -> None:
        report = self._run.state.report
        for site in sites:
            if site.discloses:
                report["shares"] = report.get("shares", {}) | {site.name: list(site.discloses)}
            if site.info and site.info.budget:
                report["budgets"] = report.get("budgets", {}) | {site.name: list(site.info.budget)}

    @property
    def _is_linear(self) -> bool:
        layers = [layer for layer in self._run.config.model.modules() if not [*layer.children()]]
        return [type(layer) for layer in layers] in ([nn.Linear], [nn.Linear, Rescale])

    def _report_data(self, status: Status, why: str) -> ReportData:
        state, preprocessing = self._run.state, self._run.preprocessing
        latest = state.report.get("details", {})
        return ReportData(
            job=state.job,
            rounds=self._settings.rounds,
            history=list(self._history),
            details=latest.get("details"),
            details_round=latest.get("round"),
            class_names=preprocessing.class_names if preprocessing else None,
            status=status,
            why=why,
            shares=state.report.get("shares", {}),
            budgets={name: tuple(budget) for name, budget in state.report.get("budgets", {}).items()},
            has_preprocessing=preprocessing is not None and not preprocessing.private,
            outcome=preprocessing.label if preprocessing else None,
            predictors=[feature.name for feature in preprocessing.features] if preprocessing else (),
            is_linear=self._is_linear,
            folds=self.folds,
        )

    @contextmanager
    def _optionally(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._progress.warn(f"cannot write {name}: {os_reason(error)}")


def _points(record: Record) -> Iterator[Point]:
    if "loss" in record:
        yield "train/loss", record["round"], record["loss"]
    for part in ("train", "test", "on_train", "holdout"):
        for name, value in record.get(part, {}).items():
            if name != "examples":
                yield f"{part}/{name}", record["round"], value
    yield "round/sites", record["round"], len(record["workers"])
    yield "round/seconds", record["round"], record["seconds"]
