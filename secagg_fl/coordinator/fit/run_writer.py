"""All that a job leaves in its folder: the checkpoint first, and then what derives from it."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, Self

from torch import nn

from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.coordinator.fit import noisy_statistics
from secagg_fl.coordinator.fit.run import Run
from secagg_fl.coordinator.progress import ProgressDisplay
from secagg_fl.errors import Error
from secagg_fl.files import rename, replacing
from secagg_fl.model.builtin import Rescale
from secagg_fl.model.state import Flat
from secagg_fl.runs.curves import write_points
from secagg_fl.runs.folder import FilesGone, RunFolder, kept_round
from secagg_fl.runs.job import SHAPES
from secagg_fl.runs.portable import write_architecture
from secagg_fl.runs.report import ReportData, render
from secagg_fl.runs.site_runs import ARCHITECTURE_FILE
from secagg_fl.runs.state import Record
from secagg_fl.runs.weights import SIGNS_OF_DAMAGE, flattened, read_checked, shaped
from secagg_fl.text import os_reason
from secagg_fl.transport.messages import Point

BEST_FILE = "best.safetensors"
REPORT_FILE = "report.html"
UNDELIVERED = ".undelivered"
_ATTEMPTS = 4  # at writing to a folder that is being deleted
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
        # These two are held so that they can be written again, should the folder be deleted.
        self._best: dict[str, Flat] | None = None
        self._statistics = b""
        self._is_delivered = False
        self._pending_report: asyncio.TimerHandle | None = None
        self._report_due = 0.0

    def __enter__(self) -> Self:
        """Also writes again whatever a kill may have cut off after the last checkpoint."""
        if folder := self._folder:
            with suppress(OSError):
                self._statistics = (folder.path / noisy_statistics.FILE).read_bytes()
            self._find_best()
            with suppress(FilesGone):  # the next save mends that
                self._write_derived(folder, anew=True)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        try:
            self._mend()
        except Error as failure:
            if error is None:
                raise
            self._progress.warn(str(failure))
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
        else:
            self._find_best()

    def _mend(self) -> None:
        """The folder may have been deleted since the last round was saved."""
        if (folder := self._folder) and self._history and not folder.is_whole():
            self._persistently(folder, lambda: folder.mend(self._run.state, self._run.model))
            self.note_delivery(self._is_delivered)

    async def save_round(self, sites: Sequence[RemoteSite], details: Record | None) -> None:
        self._note_policies(sites)
        if details:
            self._run.state.report["details"] = details
        settings, record = self._settings, self._history[-1]
        is_scored = record["workers"] and record["round"] % (settings.score_every or 1) == 0
        if is_scored and settings.is_watching and settings.monitored(record) is None:
            self._progress.warn(f"`monitor` is {settings.monitor!r}, but the round has no such metric")
        if self._folder is None:
            self._note_best()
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
        self._is_delivered = is_whole
        if self._folder and self._folder.holds_lock():
            with self._optionally(UNDELIVERED):
                marker = self._folder.path / UNDELIVERED
                if is_whole:
                    marker.unlink(missing_ok=True)
                else:
                    marker.touch()

    def best(self) -> dict[str, Flat] | None:
        return self._best

    def plot_site(self, site: str, points: Sequence[Point]) -> None:
        if self._folder:
            with self._optionally("tensorboard"):
                write_points(self._folder.path / "tensorboard" / "sites" / site, points)

    def _report(self, status: Status, why: str = "") -> None:
        """While rounds are quick, it is written after a pause, with the latest of them."""
        if self._pending_report:
            self._pending_report.cancel()
        if self._folder is None or not self._history or not self._folder.holds_lock():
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
        def save() -> bool:
            folder.claim(self._run.state)
            self.note_delivery(False)
            folder.save(self._run.state, self._run.model)
            return True

        self._note_best()
        self._persistently(folder, save)

    def _persistently(self, folder: RunFolder, save: Callable[[], bool]) -> None:
        """Saves, and then writes what derives from that. Deleting a folder takes a moment."""
        for attempt in range(1, _ATTEMPTS + 1):
            is_gone = attempt > 1 or not (folder.path / ARCHITECTURE_FILE).exists()
            try:
                if not save():
                    self._progress.warn(
                        f"files in {folder.path} were deleted, and cannot be written again in mid-round"
                    )
                    return
                self._write_derived(folder, anew=is_gone or not (folder.path / ARCHITECTURE_FILE).exists())
            except FilesGone:
                if attempt == _ATTEMPTS:
                    raise
                time.sleep(0.1 * attempt)
            else:
                if is_gone:
                    self._progress.warn(f"files in {folder.path} were deleted, and have been written again")
                return

    def _write_derived(self, folder: RunFolder, *, anew: bool) -> None:
        run, number, every = self._run, len(self._history), self._settings.keep_every
        if anew:
            with folder.writing(ARCHITECTURE_FILE, number) as partial:
                model_spec, constants = run.model.spec, run.model.constants
                preprocessing, shapes = run.state.preprocessing, run.state.job.get(SHAPES)
                write_architecture(
                    partial, model_spec, constants, preprocessing, run.config.loss_name, shapes
                )
        if self._statistics and not (folder.path / noisy_statistics.FILE).exists():
            with folder.writing(noisy_statistics.FILE, number) as partial:
                partial.write_bytes(self._statistics)
        if not number:
            return
        if self._best and (self._is_best() or not (folder.path / BEST_FILE).exists()):
            best_round = self._settings.best_round(self._history) or 0
            folder.write_weights(BEST_FILE, shaped(run.model.spec.state, self._best), best_round)
        if every and number % every == 0:
            folder.write_weights(kept_round(number), shaped(run.model.spec.state, run.model.values), number)
        self._plot(folder, self._history if anew else self._history[-1:], anew=anew or number == 1)

    def _note_best(self) -> None:
        if self._is_best():
            self._best = {name: values.copy() for name, values in self._run.model.values.items()}

    def _find_best(self) -> None:
        """On a resume. A file that is damaged, or of a round after a restored checkpoint, is set aside."""
        self._note_best()
        number = self._settings.best_round(self._history) if self._settings.keep_best else None
        if self._folder is None or self._best or number is None:
            return
        path = self._folder.path / BEST_FILE
        with suppress(OSError, *SIGNS_OF_DAMAGE):
            header, tensors = read_checked(path)
            if header.get("round", number) == number:  # release 0.2 noted none
                self._best = flattened(tensors)
                return
        self._progress.warn(
            f"{path} is missing, damaged or of another round, so the best model, of round {number}, is lost"
        )
        with suppress(OSError):
            rename(path, path.with_stem("best-set-aside"))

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
