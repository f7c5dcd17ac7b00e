"""Finds what was summed twice with different sites, so that one sum could be taken from the other."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

from secagg_fl.text import listed
from secagg_fl.worker.audit_report import words
from secagg_fl.worker.audit_report.outgoing import Outgoing

_MOST_CASES = 6  # that one finding names


class _Sum(NamedTuple):
    round_key: str  # the same for each attempt at a round of a run
    task_key: str  # the same wherever the very same task is asked
    place: int
    time: float
    asker: str
    dataset: str
    what: str
    round: str
    sites: str
    is_opened: bool | None  # by this site; None where the log cannot say


class _Verdict(Enum):
    """Why an honest coordinator might have done it, and whether it is flagged all the same."""

    OTHER_RUN = "An honest coordinator does this when it runs a job or statistics again with other sites."
    OPENED = (
        "This site helped to unmask the first sum. An honest coordinator repeats such a sum only if it then "
        "failed, or the job stopped before the round was saved."
    )
    UNOPENED = (
        "It may be an innocent retry after a site dropped out, since this site did not help to unmask the "
        "first sum. But the other sites can have done so without it: only their logs show that."
    )
    UNTOLD = "It may be an innocent retry after a site dropped out; the log does not say what was unmasked."
    BOUNDS = "That is usual whenever a site drops out, and would show no more than the size of its update."
    SCORES = (
        "That is usual when a site drops out between rounds. This site did not help to unmask the first sum, "
        "though the other sites can have."
    )


@dataclass
class _Finding:
    cases: Counter[str] = field(default_factory=Counter)
    count: int = 0
    differing: set[str] = field(default_factory=set)


class RepeatFinder:
    """Keeps the sums in a temporary database on disk, since a year's would not fit in little memory."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("")
        self._table.execute(f"CREATE TABLE sums ({', '.join(_Sum._fields)})")

    def close(self) -> None:
        self._table.close()

    def add(self, sent: Outgoing) -> None:
        line = sent.line
        if line.event != "sum" or line.kind in ("", "count units"):  # a budget treats that count as public
            return
        # Queries have no round, and an old line does not say which rows it scored.
        has_round = line.kind in words.HAVE_ROUNDS and (line.kind != "score" or line.split)
        of_round = f"{line.kind} {line.round} {line.split}" if has_round else line.task
        row = _Sum(
            round_key=ascii((line.run, line.dataset, line.purpose, of_round)),
            task_key=ascii((line.purpose, line.task)),
            place=sent.order,
            time=line.time.timestamp(),
            asker=words.plain(words.asker(line, sent.is_check)),
            dataset=words.plain(line.dataset),
            what=words.BOUNDS if line.purpose == "bounds" else words.SUMMED.get(line.kind, "results"),
            round=f"round {line.round}, " if line.kind in words.HAVE_ROUNDS else "",
            sites=json.dumps(sorted(line.sites)),
            is_opened=sent.is_opened or (False if line.protocol == 2 else None),
        )
        self._table.execute(f"INSERT INTO sums VALUES ({', '.join('?' * len(row))})", row)

    def findings(self, since: datetime) -> tuple[list[str], list[str]]:
        """The flags, and notes on the retries that every dropout brings."""
        found: dict[tuple[_Verdict, str], _Finding] = {}
        for first, second in self._pairs():
            if second.time >= since.timestamp():
                before, after = set(json.loads(first.sites)), set(json.loads(second.sites))
                verdict = _verdict(first, second, after < before)
                finding = found.setdefault((verdict, _subject(first, second)), _Finding())
                finding.count += 1
                finding.differing |= before ^ after
                if (case := _case(second, before, after)) in finding.cases or len(
                    finding.cases
                ) < _MOST_CASES:
                    finding.cases[case] += 1
        flags, notes = list[str](), list[str]()
        for (verdict, subject), finding in found.items():
            more = finding.count - finding.cases.total()
            text = f"{subject} ({'; '.join(finding.cases)}{f'; and {more:,} more' * bool(more)})."
            if verdict in (_Verdict.BOUNDS, _Verdict.SCORES):
                notes.append(f"{text} {verdict.value}")
            else:
                exposed = listed(sorted(finding.differing))
                flags.append(f"{text} One sum less the other can show the part of {exposed}. {verdict.value}")
        return flags, notes

    def _pairs(self) -> Iterator[tuple[_Sum, _Sum]]:
        for key in ("round_key", "task_key"):
            varied = f"SELECT {key} FROM sums GROUP BY {key} HAVING MIN(sites) <> MAX(sites)"
            rows = self._table.execute(f"SELECT * FROM sums WHERE {key} IN ({varied}) ORDER BY {key}, place")
            for _, same in groupby(map(_Sum._make, rows), attrgetter(key)):
                for (_, first), (second, _) in pairwise(_by_sites(same)):
                    if key == "round_key" or first.round_key != second.round_key:
                        yield first, second


def _by_sites(sums: Iterator[_Sum]) -> Iterator[tuple[_Sum, _Sum]]:
    """The first and the last of each stretch with the same sites. The last counts as opened if any was."""
    for _, stretch in groupby(sums, attrgetter("sites")):
        same = list(stretch)
        yield same[0], same[-1]._replace(is_opened=any(each.is_opened for each in same) or same[-1].is_opened)


def _verdict(first: _Sum, second: _Sum, has_only_lost: bool) -> _Verdict:
    if first.what == words.BOUNDS:
        return _Verdict.BOUNDS
    if first.round_key != second.round_key:
        return _Verdict.OTHER_RUN
    if first.is_opened or first.is_opened is None:
        return _Verdict.OPENED if first.is_opened else _Verdict.UNTOLD
    # A sum of scores is begun along with its task, before the coordinator can know who will answer.
    return _Verdict.SCORES if first.what == words.SUMMED["score"] and has_only_lost else _Verdict.UNOPENED


def _subject(first: _Sum, second: _Sum) -> str:
    askers = " and ".join(dict.fromkeys([first.asker, second.asker]))
    what = f"{first.what} from the dataset {first.dataset}"
    return f"In {askers}, {what} were summed twice with different sites"


def _case(second: _Sum, before: set[str], after: set[str]) -> str:
    changes = {"without": sorted(before - after), "with": sorted(after - before)}
    change = " and ".join(f"{how} {listed(sites)}" for how, sites in changes.items() if sites)
    return f"{second.round}again {change} at {words.when(datetime.fromtimestamp(second.time, UTC))}"
