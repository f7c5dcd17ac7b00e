"""What the coordinator shows: a line for each round, under a live bar if there is a terminal."""

import re
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from secagg_fl.runs.state import WARNINGS, Record, caveats_of
from secagg_fl.status import Pace
from secagg_fl.text import by_reason, printable

if TYPE_CHECKING:
    from rich.progress import Progress

_IN_THE_REPORT: tuple[str, ...] = (
    "examples",
    "precision",
    "recall",
    "f1",
    "auroc",
    "average_precision",
    "calibration_error",
    "rmse",
    "specificity",
    "npv",
    "brier",
)


class ProgressDisplay:
    """Prints a job's rounds, notes and warnings. With `progress` off it shows only warnings."""

    def __init__(
        self, rounds: int = 0, history: Sequence[Record] = (), progress: bool = False, monitor: str = ""
    ) -> None:
        self.caveats = caveats_of(history)  # of the whole run
        self.shows_caveats = True
        self._unrecorded: list[str] = []
        self._shown: set[str] = set()
        self._monitor = monitor
        self.rounds, self._done, self._progress = rounds, len(history), progress
        self.rounds_done, self.current_phase, self.pace = len(history), "join", Pace()
        self._bar: Progress | None = None
        self.dropped: dict[str, str] = {}
        self._warned: set[str] = set()  # in this round
        self._warned_before: set[str] = set()  # and in the last
        self._began = time.perf_counter()

    def __enter__(self) -> Self:
        if self._progress and sys.stdout.isatty():
            self._bar = _live_bar(self.rounds, self._done)
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def phase(self, name: str) -> None:
        self.current_phase = name
        if self._bar:
            self._bar.update(self._bar.task_ids[0], description=name)

    def note(self, text: str) -> None:
        if self._progress:
            self._print(text)

    def aside(self, text: str) -> None:
        """Why nothing seems to happen. It goes where warnings go, so that `--json` stays clean."""
        self._print(text, is_warning=True)

    def warn(self, text: str) -> None:
        """A warning that comes round after round is shown once."""
        if text not in self._warned and text not in self._warned_before:
            self._print(f"warning: {text}", is_warning=True)
        self._warned.add(text)

    def caveat(self, *texts: str) -> None:
        """A warning about the result itself. It also goes into metrics.jsonl, the report and `check`."""
        for text in texts:
            if self.shows_caveats and text not in self._shown:
                self._shown.add(text)
                self.warn(text)
            if text not in self.caveats:
                self.caveats.append(text)
                self._unrecorded.append(text)

    def take_caveats(self) -> Record:
        """Those that no round's record holds yet, as part of one."""
        texts, self._unrecorded = self._unrecorded, []
        return {WARNINGS: texts} if texts else {}

    def round_done(self, record: Record) -> None:
        number, dropped = record["round"], record["dropped"]
        if news := {name: why for name, why in dropped.items() if self.dropped.get(name) != why}:
            self.warn(f"round {number} went on without{by_reason(news)}")
        for name in sorted(self.dropped.keys() & set(record["workers"])):
            self.note(f"{name} is back")
        self.dropped, self._warned_before, self._warned = dropped, self._warned, set()
        self.rounds_done = number
        self.pace.note(number)
        width = len(str(self.rounds))
        metrics = "".join(f"  {metric}" for metric in _metrics(record, self._monitor))
        sites = len(record["workers"])
        self.note(f"round {number:>{width}}/{self.rounds}  {sites} sites{metrics}  {record['seconds']:.2f} s")
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=number)

    def summary(
        self, history: list[Record], model_file: Path | None, why_stopped: str | None, has_failed: bool
    ) -> None:
        if why_stopped:
            self.note(f"Stopped after round {len(history)}: {why_stopped}")
        seconds, metrics = time.perf_counter() - self._began, ", ".join(_metrics(history[-1], self._monitor))
        ran = len(history) - self._done
        ending = "Ended with no usable model" if has_failed else "Done"
        self.note(f"{ending}: {ran} round{'s' * (ran != 1)} in {seconds:.1f} s. {metrics}".rstrip())
        if model_file:
            self.note(f"The model is {model_file}, with metrics.jsonl and report.html beside it.")
        if count := len(self.caveats):
            where = "report.html lists them all" if model_file else "they are in the history"
            self.note(f"Before you use it, read the run's {count} warning{'s' * (count != 1)}; {where}.")

    def _print(self, text: str, is_warning: bool = False) -> None:
        shown = "\n".join(printable(line, 20_000) for line in text.split("\n"))
        if self._bar:
            self._bar.console.print(shown, style="yellow" if is_warning else None, soft_wrap=True)
        else:
            with suppress(OSError):  # a closed pipe must not stop the training
                print(shown, file=sys.stderr if is_warning else sys.stdout, flush=True)


def _metrics(record: Record, monitor: str) -> list[str]:
    named = {"loss": record["loss"]} if "loss" in record else {}
    named |= record.get("train", {})
    for part in ("on_train", "test", "holdout"):
        scores = record.get(part, {})
        left_out = _IN_THE_REPORT if "loss" in scores else ("examples",)
        left_out += tuple(n for n in scores if "dice" in scores and re.fullmatch(r"(dice|iou)_\d+|iou", n))
        named |= {
            f"{part} {n}": v for n, v in scores.items() if n not in left_out or monitor == f"{part}.{n}"
        }
    return [
        f"{printable(name)} {value:{'.4f' if 1e-3 <= abs(value) < 1e4 else '.4g'}}"
        for name, value in named.items()
    ]


def _live_bar(rounds: int, done: int) -> "Progress":
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description:<7}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(markup=False, emoji=False, highlight=False),
        transient=True,
        refresh_per_second=4,
        speed_estimate_period=86_400,  # a round may take hours
    )
    bar.add_task("join", total=rounds, completed=done)
    bar.start()
    return bar
