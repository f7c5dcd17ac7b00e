"""A site's record of every private round that it has begun, on each dataset with a budget.

It is one JSON file. Its first line, of a fixed length, holds the count and the checksum of the charges that
follow, one to a line. A charge is appended under a lock, and counts once that line has been written over.
So a reader needs no lock, and a kill leaves the old ledger or the new.
"""

import json
import logging
import math
import os
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from secagg_fl.errors import SetupError
from secagg_fl.files import flush_to_disk, rename, replacing
from secagg_fl.privacy.accountant import Steps, epsilon, rough_cost
from secagg_fl.privacy.budget import Budget, OverBudget
from secagg_fl.privacy.marks import Marks
from secagg_fl.protocol.parameters import sha256
from secagg_fl.text import listed, os_reason

__all__ = ["Ledger", "LedgerDamaged", "OverBudget"]

FORMAT = 3  # format 2 has no "count", and in format 1 no charge has a "unit" or an "own_noise"
STATISTICS_ROUND = 0
LOCK_SECONDS = 60.0

log = logging.getLogger("secagg_fl")
Charge = dict[str, Any]
_END = b"\n]}\n"
_LOOK_AHEAD = 1 / 32  # of what has been spent


class LedgerDamaged(SetupError):
    """The ledger cannot be believed or cannot be kept, so nothing may be spent."""


class _Charges:
    """A ledger's charges, with running totals, so that one more costs the same however many there are."""

    def __init__(self, charges: Iterable[Charge] = ()) -> None:
        self.all: list[Charge] = []
        self.checksum = bytes(32)
        self.units: dict[str, set[str]] = {}  # by dataset
        # Steps by rate and noise, for a dataset and: True for its own noise alone, False for all, or a run.
        self._totals: dict[tuple[str, bool | str], Counter[tuple[float, float]]] = {}
        for charge in charges:
            self.add(charge)

    def add(self, charge: Charge) -> None:
        self.all.append(charge)
        self.checksum = _chained(self.checksum, charge)
        self.units.setdefault(charge["dataset"], set()).add(charge.get("unit", "row"))
        for view in (True, False, *[charge["run"]] * (charge["round"] != STATISTICS_ROUND)):
            rate, noise, count = _steps(charge, alone=view is True)
            totals = self._totals.setdefault((charge["dataset"], view), Counter())
            totals[rate, noise] = totals.pop((rate, noise), 0) + count  # the latest kind goes last

    def totals(self, dataset: str, view: bool | str) -> list[Steps]:
        return [Steps(*kind, count) for kind, count in self._totals.get((dataset, view), {}).items()]


class Ledger:
    """The spending in one member's folder, which several threads and processes may share."""

    def __init__(self, member_folder: Path) -> None:
        self.path = member_folder / "ledger.json"
        self._afresh = member_folder / "start-afresh"
        self._marks = Marks(member_folder)
        self._threads = threading.RLock()
        self._charges = _Charges()
        # The file's stamp when it was last read or written here, and when it was last written.
        self._known: object = None
        self._written: object = None

    def open(self, datasets: Collection[str]) -> None:
        """At a worker's start, with the names of its datasets that have a budget. With none, does nothing."""
        if not datasets:
            return
        with self._locked():
            if self._afresh.exists():
                self._start_afresh()
            self._write(self._read())
            charged = set(self._charges.units)
        if (gone := charged - set(datasets)) and (new := set(datasets) - charged):
            log.warning(
                "%s has spending under %s, with no budget here now, and none under %s. A renamed dataset "
                "starts from zero though its rows are the same: if one was renamed, change the name back.",
                *(self.path, listed(map(repr, sorted(gone))), listed(map(repr, sorted(new)))),
            )

    def history(self, dataset: str, run: bytes | None = None) -> list[Steps]:
        """One entry for each charge, oldest first; or for each round of one run."""
        charges = [c for c in self._read().all if c["dataset"] == dataset]
        if run is not None:
            charges = [c for c in charges if c["run"] == run.hex() and c["round"] != STATISTICS_ROUND]
        return [_steps(charge) for charge in charges]

    def of_run(self, dataset: str, run: bytes) -> list[Steps]:
        """Its rounds, with like steps added up, and the kind of its latest round last."""
        with self._threads:
            return self._read().totals(dataset, run.hex())

    def counted(self, dataset: str, budget: Budget) -> list[Steps]:
        """Like steps added up, as that budget counts them: without `shared_noise`, only its own noise."""
        with self._threads:
            charges = self._read()
            others = charges.units.get(dataset, set()) - {budget.unit}
            totals = charges.totals(dataset, not budget.shared_noise)
        if others:
            raise LedgerDamaged(
                f'{self.path} has spending on {dataset!r} with unit = "{min(others)}", which says nothing '
                f'about "{budget.unit}". Set that unit again. Or, to forget all spending on purpose, create '
                f"the empty file {self._afresh} and start the worker."
            )
        return totals

    def spent(self, dataset: str, budget: Budget) -> float:
        return epsilon(self.counted(dataset, budget), budget.delta)

    def check(self, dataset: str, budget: Budget, round: int, steps: Steps) -> float:
        """What `charge` would return or raise, with nothing recorded."""
        history = self.counted(dataset, budget)
        for more in and_further(history, steps):
            if (total := epsilon([*history, more], budget.delta)) <= budget.epsilon:
                return total
        raise OverBudget(
            f"Dataset {dataset!r} has spent epsilon {epsilon(history, budget.delta):.3f} of its "
            f"{budget.epsilon:g}. Round {round} would make it {total:.3f}: {steps.count} steps at "
            f"sampling rate {steps.sample_rate:.3g} and noise {steps.noise_multiplier:.3g}."
        )

    def charge(
        self,
        dataset: str,
        budget: Budget,
        run: bytes,
        round: int,
        steps: Steps,
        own_noise: float | None = None,
    ) -> float:
        """Records the steps durably and returns a bound on the new epsilon, or raises and records nothing.

        With shared noise, `own_noise` is the multiplier that is left if every other site colludes.
        """
        self.check(dataset, budget, round, steps)  # the accountant remembers, so the lock is held briefly
        with self._locked():
            total = self.check(dataset, budget, round, steps)
            time = datetime.now(UTC).isoformat(timespec="seconds")
            charge = {"dataset": dataset, "time": time, "run": run.hex(), "round": round, **steps._asdict()}
            charge |= {"unit": budget.unit, **({} if own_noise is None else {"own_noise": own_noise})}
            self._append(charge)
        return total

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with FileLock(self.path.with_suffix(".lock"), timeout=LOCK_SECONDS), self._threads:
                yield
        except Timeout:
            raise LedgerDamaged(
                f"another process has kept the privacy ledger {self.path} locked for {LOCK_SECONDS:g} s. "
                "Stop the other worker that uses this folder."
            ) from None
        except OSError as error:
            raise LedgerDamaged(
                f"cannot write the privacy ledger {self.path}: {os_reason(error)}. "
                "Check the folder's permissions and free space."
            ) from None

    def _read(self) -> _Charges:
        """The file is parsed again only if it has changed."""
        with self._threads:
            try:
                if self._known is None and not self._marks.exist() and not self.path.exists():
                    return self._charges  # in that order, as a first start marks last
                if (stamp := self._stamp()) == self._known:
                    return self._charges
                marked, data = self._marks.count(), self.path.read_bytes()
                # Another process may have been writing over the first line.
                charges = self._parse(data) or self._parse(self.path.read_bytes())
            except FileNotFoundError:
                raise self._damaged("is missing, though this site has had one") from None
            except OSError as error:
                raise self._damaged(f"cannot be read ({os_reason(error)})") from None
            if charges is None:
                raise self._damaged("is damaged")
            if (count := len(charges.all)) < marked:
                raise self._damaged(
                    f"is an older copy, with {count} of {marked} charges",
                    f" To go on from this one and forget the rest, delete {self._marks.outside} and restart.",
                )
            if charges.all[: len(self._charges.all)] != self._charges.all:
                raise self._damaged("has been replaced by an older one")
            self._charges, self._known = charges, stamp
            return charges

    def _parse(self, data: bytes) -> _Charges | None:
        """None if it is damaged."""
        try:
            content = _content(data)
            if (version := content["format"]) == FORMAT:
                charges = _Charges(content["charges"][: content["count"]])
                return charges if content["sha256"] == charges.checksum.hex() else None
            if version in (1, 2) and content["sha256"] == _chained(b"", content["charges"]).hex():
                return _Charges(content["charges"])
        except (ValueError, TypeError, LookupError, RecursionError):
            return None
        if type(version) is int and version > FORMAT:
            raise LedgerDamaged(
                f"the privacy ledger {self.path} has format {version}, from a newer secagg-fl. "
                "Upgrade this one."
            )
        return None

    def _write(self, charges: _Charges) -> None:
        lines = b"".join(_line(charge, place) for place, charge in enumerate(charges.all))
        with replacing(self.path, durable=True) as partial:
            partial.write_bytes(_first_line(len(charges.all), charges.checksum) + lines + _END)
        self._charges = charges
        self._wrote()

    def _append(self, charge: Charge) -> None:
        charges = self._read()
        if self._written is None or self._known != self._written:  # then it is not known where the file ends
            self._write(charges)
        count, checksum = len(charges.all), _chained(charges.checksum, charge)
        self._written = None
        with self.path.open("rb+") as file:
            file.seek(-len(_END), os.SEEK_END)
            for part in (_line(charge, count) + _END, _first_line(count + 1, checksum)):
                file.write(part)
                file.flush()
                flush_to_disk(file.fileno())
                file.seek(0)
        charges.add(charge)
        self._wrote()

    def _wrote(self) -> None:
        self._known = self._written = self._stamp()
        self._marks.leave(len(self._charges.all))

    def _stamp(self) -> object:
        """With the first line, since a file's times are coarse."""
        with self.path.open("rb") as file:
            stat = os.fstat(file.fileno())
            return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, file.readline(200)

    def _start_afresh(self) -> None:
        self._afresh.unlink()  # first: if it cannot be removed, it must not work at every start
        if self.path.exists():
            rename(self.path, self.path.with_name(f"ledger-until-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}.json"))
        self._write(_Charges())
        log.warning("Found %s: every privacy budget here starts again from zero.", self._afresh)

    def _damaged(self, how: str, otherwise: str = "") -> LedgerDamaged:
        return LedgerDamaged(
            f"the privacy ledger {self.path} {how}, so what has been spent is unknown. Restore its latest "
            f"copy.{otherwise} Or, to forget all spending on purpose, create the empty file "
            f"{self._afresh} and start the worker."
        )


def _steps(charge: Charge, alone: bool = False) -> Steps:
    noise = charge["own_noise" if alone and "own_noise" in charge else "noise_multiplier"]
    return Steps(charge["sample_rate"], noise, charge["count"])


def _chained(checksum: bytes, more: object) -> bytes:
    return sha256(checksum + json.dumps(more, sort_keys=True).encode())


def _first_line(count: int, checksum: bytes) -> bytes:
    return f'{{"format": {FORMAT}, "count": {count:12}, "sha256": "{checksum.hex()}", "charges": ['.encode()


def _line(charge: Charge, place: int) -> bytes:
    return f"\n{',' if place else ' '}{json.dumps(charge)}".encode()


def _content(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError:  # a kill may have cut short a charge that does not count yet
        first, *lines = data.splitlines()
        content = json.loads(first + _END)
        return content | {"charges": [json.loads(line[1:]) for line in lines[: content["count"]]]}


def and_further(history: Sequence[Steps], steps: Steps) -> Iterator[Steps]:
    """The steps with ever fewer of their like added, and last of all alone.

    More steps cost no less, so a budget that covers any of these covers `steps`. Each ends on a round number
    of charges, which the next charges share, so the accountant works once for all of them.
    """
    stride, so_far = 1, sum(earlier.count for earlier in history if earlier[:2] == steps[:2])
    with suppress(ArithmeticError):  # settings that make no sense are the accountant's to refuse
        room = _LOOK_AHEAD * sum(map(rough_cost, history)) / rough_cost(steps)
        stride = 2 ** int(math.log2(min(room, 4096))) if room > 1 else 1
    while stride > 1:
        yield steps._replace(count=steps.count + -(so_far + steps.count) % (stride * steps.count))
        stride //= 2
    yield steps
