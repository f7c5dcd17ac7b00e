"""Folds the lines of an audit log into an account of each job. It grows with the jobs, not their rounds."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from secagg_fl.text import listed
from secagg_fl.worker.audit_report import words
from secagg_fl.worker.audit_report.lines import LogFile, LogLine
from secagg_fl.worker.audit_report.outgoing import Outgoing, RunFollower, RunLink
from secagg_fl.worker.audit_report.repeats import RepeatFinder

_MOST = 6  # sets of sites, and stretches of rounds for each, that are named
_OF_A_RUN = ("link", "check", "task", "release", "sum", "opened", "survivors", "shown", "refusal")
_ASK_READINESS = ("quote", "trial")


@dataclass
class _Span:
    first: datetime
    last: datetime

    def include(self, time: datetime) -> None:
        self.first, self.last = min(self.first, time), max(self.last, time)


@dataclass
class _Rounds:
    stretches: list[list[int]] = field(default_factory=list)
    last: int = 0
    has_more: bool = False

    def add(self, number: int) -> None:
        self.last = max(self.last, number)
        if near := next((each for each in self.stretches if each[0] <= number <= each[1] + 1), None):
            near[1] = max(near[1], number)
        elif len(self.stretches) < _MOST:
            self.stretches.append([number, number])
        else:
            self.has_more = True

    def __str__(self) -> str:
        text = ", ".join(f"{low}-{high}" if low < high else str(low) for low, high in self.stretches)
        more = f" and others up to {self.last}" * self.has_more
        return f" in round{'s' * (not text.isdigit())} {text}{more}" if text else ""


@dataclass
class _Sent:
    """One kind of thing that left under one set of terms."""

    count: int = 0
    by_sites: dict[tuple[str, ...], _Rounds] = field(default_factory=dict)
    everyone: set[str] = field(default_factory=set)
    sizes: set[int] = field(default_factory=set)
    rounds: _Rounds = field(default_factory=_Rounds)

    def add(self, line: LogLine) -> None:
        self.count += 1
        self.everyone.update(sites := tuple(sorted(line.sites)))
        self.sizes.add(len(sites))
        has_room = sites in self.by_sites or len(self.by_sites) <= _MOST
        rounds = self.by_sites.setdefault(sites, _Rounds()) if has_room else _Rounds()
        if line.kind in words.HAVE_ROUNDS:
            rounds.add(line.round)
            self.rounds.add(line.round)

    def with_whom(self) -> tuple[str, ...]:
        if not self.everyone:
            return (f"This site alone{self.rounds}",)
        if len(self.by_sites) <= _MOST:
            return tuple(f"{listed(sites, 50)}{rounds}" for sites, rounds in self.by_sites.items())
        sizes = " to ".join(map(str, sorted({min(self.sizes), max(self.sizes)})))
        return (f"{sizes} at a time of {listed(sorted(self.everyone), 50)}{self.rounds}",)


@dataclass
class _Job:
    """A run on one dataset and selection. All the checks of one coordinator count as one."""

    span: _Span
    selection: list[str]
    kinds: set[str] = field(default_factory=set)
    sent: dict[tuple[str, str, str], _Sent] = field(default_factory=lambda: defaultdict(_Sent))
    refusals: Counter[str] = field(default_factory=Counter)
    readiness: int = 0
    is_fold: bool = False

    def _beside(self, how: str, approval: str, what: str) -> _Sent:
        """Sizes are told with their updates, if their rounds are the same. A retry gets a note."""
        own = self.sent[how, approval, what]
        for (*terms, name), other in self.sent.items() if what == words.SIZES else ():
            is_alike = (other.rounds, other.everyone) == (own.rounds, own.everyone)
            if terms == [how, approval] and name.startswith(words.SUMMED["train"]) and is_alike:
                return other
        return own

    def to_plain(self, coordinator: str, run: str, dataset: str) -> dict[str, Any]:
        """What left with the same sites and on the same terms is told together."""
        groups = defaultdict(list)
        for (how, approval, what), sent in self.sent.items():
            count = words.times(sent.count, "sum" if sent.everyone else "time")
            groups[how, approval, self._beside(how, approval, what).with_whom()].append(f"{what} ({count})")
        released = [
            {"how": how, "what": what, "sites": list(sites), "approval": approval}
            for (how, approval, sites), what in groups.items()
        ]
        kind = "Study" if "study" in self.kinds else "Cross-validation job" if self.is_fold else "Job"
        return {
            "title": f"{kind} {run[:8]}" if run else "Checks and statistics",
            **{"coordinator": coordinator, "run": run or None, "dataset": dataset or None},
            "when": words.when(self.span.first, self.span.last),
            "selection": self.selection,
            "released": released,
            "answers": [f"whether the job could train here ({words.times(self.readiness)})"]
            * bool(self.readiness),
            "refusals": [f"{why} ({words.times(count)})" for why, count in self.refusals.items()],
        }


class _Account:
    def __init__(self, since: datetime, repeats: RepeatFinder) -> None:
        self._since, self._repeats, self._follower = since, repeats, RunFollower(self._take_outgoing)
        self._jobs: dict[tuple[str, str, str, str], _Job] = {}
        self._events: dict[tuple[int, str], tuple[_Span, int]] = {}
        self._changes = 0  # an event is counted with its like only while nothing has changed at the site
        self._settings: dict[str, object] | None = None

    def take(self, line: LogLine) -> None:
        link = self._follower.follow(line)
        if line.event == "start":
            before, self._settings = self._settings, words.settings_of(line)
            self._note(line, words.start(self._settings, before), before != self._settings)
        elif line.event not in _OF_A_RUN:
            self._note(line, words.event(line), line.event in ("team", "team forgotten", "roster", "trust"))
        elif line.event == "refusal" and not link.task:
            self._note(line, f"Turned away {line.coordinator}: {words.refusal(line)}", False)
        elif line.time >= self._since and (
            line.event == "refusal" or (line.event == "task" and link.is_whole)
        ):
            self._take_asked(line, link)

    def end(self) -> dict[str, Any]:
        self._follower.end()
        flags, notes = self._repeats.findings(self._since)
        jobs = sorted(self._jobs.items(), key=lambda item: item[1].span.first)
        events = [
            {"when": words.when(span.first, span.last), "what": what + f" ({count:,} times)" * (count > 1)}
            for (_, what), (span, count) in self._events.items()
        ]
        return {
            "flags": flags,
            "notes": notes,
            "jobs": [job.to_plain(*key[:3]) for key, job in jobs],
            "events": events,
        }

    def _note(self, line: LogLine, what: str, is_a_change: bool) -> None:
        self._changes += is_a_change
        if line.time >= self._since:
            span, count = self._events.get((self._changes, what), (_Span(line.time, line.time), 0))
            span.include(line.time)
            self._events[self._changes, what] = span, count + 1

    def _job(self, line: LogLine, dataset: str, is_check: bool, selection: Any) -> _Job:
        key = (
            line.coordinator,
            "" if is_check else line.run,
            dataset,
            json.dumps(selection) if selection else "",
        )
        if key not in self._jobs:
            self._jobs[key] = _Job(_Span(line.time, line.time), words.selection(selection))
        self._jobs[key].span.include(line.time)
        return self._jobs[key]

    def _take_asked(self, line: LogLine, link: RunLink) -> None:
        task = link.task or line
        job = self._job(line, task.dataset, link.is_check, link.known_selection)
        job.kinds.add(task.kind)
        job.is_fold |= "fold" in task.others
        if line.event == "refusal":
            job.refusals[words.refusal(line)] += 1
        elif line.kind in _ASK_READINESS:
            job.readiness += 1

    def _take_outgoing(self, sent: Outgoing) -> None:
        self._repeats.add(sent)
        if (line := sent.line).time >= self._since:
            job = self._job(line, line.dataset, sent.is_check, sent.selection)
            job.kinds.add(line.kind)
            job.sent[words.how_it_left(line), words.approval(sent), words.what_left(sent)].add(line)
            if (
                sent.step
                and sent.step.purpose
                and (stated := words.purpose(sent.step.purpose)) not in job.selection
            ):
                job.selection.append(stated)


def read_account(files: Sequence[LogFile], since: datetime | None, noted: Sequence[str]) -> dict[str, Any]:
    """All that the command prints, as plain data. The whole chain is checked, whatever `since` is."""
    with closing(RepeatFinder()) as repeats:
        account = _Account(since or datetime.min.replace(tzinfo=UTC), repeats)
        for file in files:
            for line in file.lines(noted):
                account.take(line)
        found = account.end()
    vouched = {its_hash: (file, line) for file in files for its_hash, line in file.vouched.items()}
    lost = [
        f"No unbroken chain in these files leads to the hash {its_hash}. The log was cut off or rewritten, "
        "or that file is missing, or the hash is mistyped."
        for its_hash in noted
        if its_hash not in vouched
    ]
    confirmed = [
        f"Up to line {line:,}, {file.path.name} is as it was when the hash {its_hash} was noted."
        for its_hash, (file, line) in vouched.items()
    ]
    return {
        "format": 1,
        "since": since and since.date().isoformat(),
        **found,
        "flags": [*(flag for file in files for flag in file.flags()), *lost, *found["flags"]],
        "notes": [*confirmed, *(note for file in files for note in file.notes()), *found["notes"]],
        "files": [
            {"name": file.path.name, "lines": file.count, "chain": file.chain, "last_hash": file.last_hash}
            for file in files
        ],
    }
