"""What left the site, one sum or disclosure at a time, with what older lines lack filled in."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from secagg_fl.worker.approvals import SHORT_ID
from secagg_fl.worker.audit_report.lines import LogLine

UNKNOWN = "unknown"  # a selection that only an earlier file has
_MOST_LINKS = 1000  # far more than can be open at once
_WAITING = 8  # sums of a run, to which an `opened` or `survivors` line may yet come
_HAVE_NOISE = ("train", "noisy train", "noisy statistics")


@dataclass
class RunLink:
    """What one link's lines have said so far. A task has `config` and `selection` only if they change."""

    is_check: bool = False
    is_whole: bool = True  # its first line is in these files
    config: Any = None
    selection: Any = None
    task: LogLine | None = None
    scoring: LogLine | None = None  # a task whose sum may come after the next task has begun
    step: LogLine | None = None  # of a study
    shown: LogLine | None = None  # release 0.2 wrote this before its task
    overlaps: bool = False
    waiting: deque["Outgoing"] = field(default_factory=deque)

    @property
    def known_selection(self) -> Any:
        return self.selection or (None if self.is_whole else UNKNOWN)


@dataclass
class Outgoing:
    """A `sum` or a `shown` line. Its `approvals` are None where the log does not say."""

    line: LogLine
    order: int
    is_check: bool
    selection: Any  # as it travelled, None for all rows, or UNKNOWN
    step: LogLine | None
    approved: dict[str, datetime]  # when each of its approvals was given, if the log says
    is_opened: bool = False


class RunFollower:
    """Follows each run through lines that interleave, and hands on all that left."""

    def __init__(self, take: Callable[[Outgoing], None]) -> None:
        self._take, self._order = take, 0  # of the latest line
        self._links: dict[tuple[str, str], RunLink] = {}
        self._selections: dict[str, Any] = {}
        self._approved: dict[str, datetime] = {}
        self._policy: Any = None

    def follow(self, line: LogLine) -> RunLink:
        self._order += 1
        if line.event == "start":
            self._policy = line.others.get("policy")
        elif line.event == "approve":
            self._approved[str(line.others.get("approval"))] = line.time
        link = self._link_of(line) if line.run else RunLink()
        if line.event == "task":
            self._follow_task(line, link)
        elif line.event == "release":
            link.step = line
        elif line.event == "refusal" and link.scoring is link.task:
            link.scoring = None
        elif line.event == "shown" and line.others.get("what") == "metrics" and not line.kind:
            link.shown = line
        elif line.event in ("sum", "shown"):
            link.waiting.append(self._outgoing(line, link))
            self._hand_on(link, _WAITING if line.run else 0)
        elif line.event in ("opened", "survivors"):
            self._follow_opening(line, link)
        return link

    def end(self) -> None:
        for link in self._links.values():
            self._hand_on(link)

    def _link_of(self, line: LogLine) -> RunLink:
        link = self._links.pop((line.coordinator, line.run), None) or RunLink(is_whole=False)
        if line.event in ("link", "check"):
            self._hand_on(link)
            link = RunLink(is_check=line.event == "check")
        self._links[line.coordinator, line.run] = link  # so the first is the one longest silent
        if len(self._links) > _MOST_LINKS:
            self._hand_on(self._links.pop(next(iter(self._links))))
        return link

    def _hand_on(self, link: RunLink, keep: int = 0) -> None:
        while len(link.waiting) > keep:
            self._take(link.waiting.popleft())

    def _follow_task(self, line: LogLine, link: RunLink) -> None:
        link.config = line.others.get("config", link.config)
        link.selection = line.others.get("selection", link.selection)
        if line.selection_id:
            self._selections[line.selection_id] = link.selection
        link.task, line.task = line, f"line {self._order}"  # in place of a digest, for sums that lack one
        if line.kind == "score" or not link.overlaps:
            link.scoring = line if line.kind == "score" else None
        if link.shown and line.kind in ("train", "score"):
            link.shown.others["what"] = "offered metrics"
            link.waiting.append(self._outgoing(link.shown, link))
            self._hand_on(link, _WAITING)
        link.shown = None

    def _follow_opening(self, line: LogLine, link: RunLink) -> None:
        link.overlaps |= line.event == "opened"
        for sent in link.waiting:
            if sent.line.event == "sum" and sent.line.number == line.number:
                sent.is_opened, sent.line.sites = True, line.sites or sent.line.sites
                if link.scoring and sent.line.task == link.scoring.task:
                    link.scoring = None

    def _outgoing(self, line: LogLine, link: RunLink) -> Outgoing:
        if line.kind:
            selection = self._selections.get(line.selection_id, UNKNOWN) if line.selection_id else None
        else:
            line, selection = self._completed(line, link), link.known_selection
        approved = {
            id_: self._approved[id_] for id_ in (line.approvals or {}).values() if id_ in self._approved
        }
        step = link.step if line.kind == "study" else None
        return Outgoing(line, self._order, link.is_check, selection, step, approved)

    def _completed(self, line: LogLine, link: RunLink) -> LogLine:
        """A line that does not name its task, as in releases 0.1 and 0.2."""
        task = link.scoring if link.scoring and line.purpose == "main" else link.task
        if task is None:
            return line
        privacy = link.config.get("privacy") if isinstance(link.config, dict) else None
        facts = {
            **{key: getattr(task, key) for key in ("kind", "dataset", "round", "task")},
            "privacy": privacy if isinstance(privacy, dict) and task.kind in _HAVE_NOISE else None,
            "approvals": self._approvals(task, link),
        }
        return line.model_copy(update=facts)

    def _approvals(self, task: LogLine, link: RunLink) -> dict[str, str] | None:
        if not isinstance(policy := self._policy, dict):
            return None
        found = {}
        if policy.get("require_approval") and task.others.get("model"):
            found["model"] = str(task.others["model"])[:SHORT_ID]
        if policy.get("studies") == "approved" and task.kind == "study" and link.step:
            found["study"] = str(link.step.others.get("study"))
        elif policy.get("studies") == "approved" and link.selection:
            return None
        return found
