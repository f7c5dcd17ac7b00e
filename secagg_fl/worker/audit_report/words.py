"""The words for the fields of an audit log, for a reader who knows nothing of secure sums."""

import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from secagg_fl.data import expressions
from secagg_fl.protocol.refusal import Code
from secagg_fl.text import listed, printable
from secagg_fl.worker.audit_report.lines import LogLine
from secagg_fl.worker.audit_report.outgoing import UNKNOWN, Outgoing

LIMIT = (
    "A file cannot show that its end was cut off, or that all its hashes were worked out anew. So note its "
    "last hash somewhere else, and check it next time with --hash."
)
HAVE_ROUNDS = ("train", "noisy train", "score", "recall")
BOUNDS = "sizes of model updates"
SIZES = "the size of each model update, which sets the scale of its sum"
SUMMED = {  # by the kind of task
    "train": "model updates",
    "noisy train": "model updates",
    "score": "scores",
    "recall": "training totals",
    "survey": "statistics",
    "noisy statistics": "statistics",
    "count": "counts of rows",
    "count units": "counts of rows or people",
    "study": "steps of a study",
}
_IN_FULL = {
    "train": "model updates, with the training loss and the number of examples",
    "score": "a model's scores, and the number of examples scored",
    "recall": "the training loss and the number of examples",
    "survey": "statistics of the columns",
    "noisy statistics": "counts, means and spreads of the columns",
    "count": "counts of the rows that were used and left out",
    "count units": "the number of rows or people",
}
_BESIDES = {  # by the kind of task and a release
    ("train", "custom_sums"): "what this site's own local update returns",
    ("score", "score_counts"): "the counts behind a confusion matrix and curves",
}
_SHOWN = {
    "model": "the model as this site trained it",
    "metrics": "this site's own scores and curves",
    "offered metrics": "this site's own scores and curves, unless it refused the task",
}
_TURNED_AWAY = {
    "NOT_THE_COORDINATOR": "it does not serve that member as a coordinator",
    "INCOMPATIBLE": "the two have no version of the protocol in common",
}
_EVENTS = {
    "approve": "Approved",
    "team": "Pinned a team",
    "team forgotten": "Forgot a team",
    "roster": "Took a roster",
    "trust": "Changed whom it trusts",
    "reload": "Read its data again",
    "prune": "Removed its copies of old runs",
}


def plain(value: object) -> str:
    """Any field, on one line."""
    if isinstance(value, Mapping):
        return listed((f"{plain(key)} = {plain(_shallow(item))}" for key, item in value.items()), 50)
    if isinstance(value, list | tuple):
        return listed((plain(item if isinstance(item, str) else json.dumps(item)) for item in value), 50)
    return printable(value if isinstance(value, str) else json.dumps(value))


def _shallow(value: object) -> object:
    return json.dumps(value) if isinstance(value, Mapping) else value


def when(first: datetime, last: datetime | None = None) -> str:
    start, end = (f"{time.astimezone(UTC):%Y-%m-%d %H:%M}" for time in (first, last or first))
    return start if start == end else f"{start} to {end.removeprefix(start[:11])}"


def times(count: int, noun: str = "time") -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def asker(line: LogLine, is_check: bool) -> str:
    return f"{'the statistics' if is_check else f'run {line.run[:8]}'} for {line.coordinator}"


def what_left(sent: Outgoing) -> str:
    line = sent.line
    if line.event == "shown":
        return _SHOWN.get(what := str(line.others.get("what")), what)
    if line.purpose == "bounds":
        return SIZES
    if sent.step:
        described = str(sent.step.others.get("words")).partition(": this site offers")[0]
        return f"steps of the analysis {sent.step.others.get('analysis')}: {described}"
    if line.kind == "survey" and line.releases == ("preprocessing",):
        return "what training needs to know of the columns, such as means, classes and categories"
    if line.kind == "train" and line.privacy:
        return "model updates, and without noise the number of examples"
    unknown = f"the result of a task of the kind {line.kind}" if line.kind else "something that no line names"
    what = _IN_FULL.get(line.kind) or SUMMED.get(line.kind, unknown)
    besides = [_BESIDES[line.kind, release] for release in line.releases if (line.kind, release) in _BESIDES]
    return "; ".join(
        [what.replace("scored", "scored in training rows") if line.split == "train" else what, *besides]
    )


def how_it_left(line: LogLine) -> str:
    how = "Masked, in secure sums" if line.event == "sum" else "In the clear, outside any sum"
    budget = f", under the dataset's budget ({plain(line.budget)})" if line.budget else ""
    if line.privacy and line.others.get("what") in (None, "model"):
        return f"{how}, with noise ({plain({'unit': 'row', **line.privacy})}){budget}"
    return f"{how}, without noise" if line.kind not in ("", "show") else how


def approval(sent: Outgoing) -> str:
    if (approvals := sent.line.approvals) is None:
        return "the log does not say"
    given = {its_id: f"approved {when(time)}" for its_id, time in sent.approved.items()}
    untold = "approved at a time that these files do not hold"
    each = (f"{what} {its_id}, {given.get(its_id, untold)}" for what, its_id in approvals.items())
    return "; ".join(each) or "the policy needed none"


def selection(chosen: Any) -> list[str]:
    if chosen == UNKNOWN:
        return ["Rows: any selection of them is in an earlier file of the log"]
    try:
        return list(_selection(chosen or {}))
    except (ValueError, TypeError, AttributeError):
        return [f"Selection: {plain(chosen)}"]


def _selection(chosen: Mapping[str, Any]) -> Iterator[str]:
    def in_words(expression: object) -> str:
        return expressions.in_words(expressions.checked(expression))

    rows = f"those where {in_words(chosen['where'])}" if chosen.get("where") else "all"
    yield f"Rows: {rows}{', but none that lacks an input' * bool(chosen.get('complete'))}"
    for key, name in {"features": "Inputs", "label": "Outcome"}.items():
        if chosen.get(key):
            yield f"{name}: {plain(chosen[key])}"
    yield from (f"Worked out: {name} is {in_words(part)}" for name, part in chosen.get("derive", ()))
    if chosen.get("purpose"):
        yield purpose(chosen["purpose"])


def purpose(stated: object) -> str:
    return f"Purpose, as the coordinator states it: {plain(stated)}"


def refusal(line: LogLine) -> str:
    """What the site told the coordinator, without the advice that follows."""
    code, about = str(line.others.get("code")), plain(line.others.get("about", ""))
    if code not in Code.__members__:
        return _TURNED_AWAY.get(code, code)
    reason = Code[code].value.partition(";")[0].replace(": `secagg-fl approve FOLDER {about}`", ", {about}")
    return reason.format(about=about)


def event(line: LogLine) -> str:
    fields = {"coordinator": line.coordinator, "dataset": line.dataset, "sites": line.sites} | line.others
    said = (
        f"{key} {plain(value)}" for key, value in fields.items() if value and key not in ("after", "hash")
    )
    name = _EVENTS.get(line.event, f"An event that this release does not know, {line.event}")
    return f"{name}: {'; '.join(said) or 'no details'}".replace(": approval ", " ", 1)


def settings_of(start: LogLine) -> dict[str, object]:
    """What a `start` line says, by the name to show for each."""
    return dict(
        _flat("", {key: value for key, value in start.others.items() if key not in ("after", "hash")})
    )


def _flat(prefix: str, values: Mapping[str, object], depth: int = 4) -> Iterator[tuple[str, object]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and depth:
            yield from _flat(f"{prefix}{key}.", value, depth - 1)
        else:
            yield f"{prefix}{key}".removeprefix("policy."), value


def start(now: Mapping[str, object], before: Mapping[str, object] | None) -> str:
    if before is None:  # the limits on sizes would bury what bears on privacy
        shown = {key: value for key, value in now.items() if not key.rpartition(".")[2].startswith("max_")}
        return f"Started with {plain(shown)}"
    changes = [
        f"{key} from {plain(before.get(key, 'unset'))} to {plain(now.get(key, 'unset'))}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]
    return f"Started with a change: {'; '.join(changes)}" if changes else "Started with no change"
