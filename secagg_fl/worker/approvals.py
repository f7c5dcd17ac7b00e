"""The models and studies that a site's operator has approved, and those that wait: a readable file each."""

from pathlib import Path

from secagg_fl.errors import SetupError
from secagg_fl.files import replacing
from secagg_fl.text import os_reason
from secagg_fl.worker.audit import Audit

SHORT_ID = 16
_FIRST_LINE = "secagg-fl approval request, format 1"
_MAX_PENDING = 50  # a coordinator cannot fill the disk with requests


class Approvals:
    """The approvals/ folder of a site."""

    def __init__(self, folder: Path) -> None:
        self._pending = folder / "approvals" / "pending"
        self._approved = folder / "approvals" / "approved"
        self._audit = Audit(folder)
        self.steps = folder / "approvals" / "steps"  # that each study has taken

    def is_approved(self, model_id: str) -> bool:
        return (self._approved / f"{model_id}.txt").is_file()

    def is_pending(self, model_id: str) -> bool:
        return (self._pending / f"{model_id}.txt").is_file()

    def request(self, model_id: str, summary: str) -> None:
        self._pending.mkdir(parents=True, exist_ok=True)
        for old in self.pending()[: 1 - _MAX_PENDING]:
            old.unlink(missing_ok=True)
        with replacing(self._pending / f"{model_id}.txt") as partial:
            partial.write_text(f"{_FIRST_LINE}\n{summary}\n", encoding="utf-8")

    def pending(self) -> list[Path]:
        return _oldest_first(self._pending)

    def approved(self) -> list[Path]:
        return _oldest_first(self._approved)

    def approve(self, start_of_id: str) -> Path:
        matches = [path for path in (*self.pending(), *self.approved()) if path.stem.startswith(start_of_id)]
        if len(start_of_id) < 8 or len({path.stem for path in matches}) != 1:
            raise SetupError(
                f"{start_of_id!r} does not name exactly one request. "
                "Run `secagg-fl approve` with only the folder to list them, and give a whole id."
            )
        try:
            self._approved.mkdir(exist_ok=True)
            if matches[0].parent == self._pending:
                self._audit.record_command("approve", approval=matches[0].stem[:SHORT_ID])
            return matches[0].replace(self._approved / matches[0].name)
        except OSError as error:
            raise SetupError(
                f"cannot write {self._approved}: {os_reason(error)}. Run as the worker's user."
            ) from None


def _oldest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.txt"), key=lambda path: path.stat().st_mtime_ns)
