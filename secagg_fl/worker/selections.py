"""A job's selection at a site: whether it is allowed and approved, and the rows that it leaves."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from secagg_fl.data.datasets import Splits
from secagg_fl.data.expression_values import absent_values, of_another_type
from secagg_fl.data.expressions import Type
from secagg_fl.data.schema import Schema
from secagg_fl.data.selection import Selection
from secagg_fl.data.tables.columns import Array, Rows
from secagg_fl.errors import SetupError
from secagg_fl.protocol.parameters import pack, sha256
from secagg_fl.protocol.refusal import Code, Refusal, require
from secagg_fl.tasks.request import Request
from secagg_fl.worker.approvals import SHORT_ID
from secagg_fl.worker.folds import fold_of
from secagg_fl.worker.site import Site


class Selections:
    """Keeps the latest one's rows for the session. Its approval is looked up anew for every task."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._latest: tuple[Splits, Selection, Splits] | None = None
        self._fold: tuple[object, Splits] | None = None

    def rows_for(self, request: Request) -> tuple[Splits, str | None]:
        """With the id of its approval, if the selection is one that may need it."""
        whole = self._site.resources.datasets[request.dataset]
        if request.fold:  # before the selection, so that every job has the same folds
            if self._fold is None or self._fold[0] != (request.dataset, request.fold):
                self._fold = (request.dataset, request.fold), fold_of(whole, *request.fold)
            whole = self._fold[1]
        if request.selection is None:
            return whole, None
        selection, schema, study_id = Selection.received(request.selection), whole.schema(), None
        checked_types(selection, schema)
        if selection.is_a_study(schema.label):
            account = selection.account(schema)
            study_id = require_approval(self._site, request.dataset, selection.encode(), account)
        return self.selected(request.dataset, whole, selection), study_id

    def selected(self, dataset: str, whole: Splits, selection: Selection) -> Splits:
        """Only from here on does anything depend on the rows, so any approval must come first."""
        if self._latest is None or self._latest[0] is not whole or self._latest[1] != selection:
            self._latest = None
            schema = whole.schema()
            needed, has_budget = checked_types(selection, schema), dataset in self._site.resources.budgets
            own = whole.train.by_name
            if (odd := of_another_type(needed, own)) and not has_budget:
                raise Refusal(Code.COLUMN_TYPE, odd[:60])
            if odd:
                self._site.log.warning(
                    "the job takes %r as a %s, so its other cells count as missing", odd, needed[odd]
                )
            for expression in filter(None, [selection.where, *dict(selection.derive).values()]):
                for note in absent_values(expression, own):
                    self._site.log.warning("dataset %s: %s", dataset, note)
            self._latest = whole, selection, self._selected(whole, selection, has_budget)
        return self._latest[2]

    def _selected(self, whole: Splits, selection: Selection, has_budget: bool) -> Splits:
        inputs = selection.inputs(whole.schema())
        before = {name: rows for name, rows in zip(("train", "test"), whole, strict=True) if rows is not None}
        after = {name: selection.apply(rows, inputs) for name, rows in before.items()}
        if not has_budget:  # there a refusal would be an answer without noise
            self._require_enough(selection, list(before.values()), list(after.values()))
            require(len(after["train"]) > 0, Code.SMALL_SELECTION)
        left_out = {
            name: Counter(whole.left_out.get(name))
            + Counter({why: len(those) for why, those in rows.left_out.items()})
            for name, rows in after.items()
        }
        self._site.log.info(
            "the job selects %d of %d rows", *(sum(map(len, s.values())) for s in (after, before))
        )
        return Splits(
            after["train"], after.get("test"), left_out=left_out, has_empty_test=whole.has_empty_test
        )

    def _require_enough(self, selection: Selection, before: Sequence[Rows], after: Sequence[Rows]) -> None:
        """With a `group`, it counts people."""
        fewest, stay = self._site.policy.min_rows, _count(after)
        out = _count([selection.passed_over(rows) for rows in before])
        if stay < min(fewest, _count(before) + bool(selection.where)) or 0 < out < fewest:
            detail = f"It leaves {stay}, and its `where` leaves out {out}; `min_rows` is {fewest}."
            raise Refusal(Code.SMALL_SELECTION, detail=detail)


def _count(parts: Sequence[Rows]) -> int:
    people: list[Array] = [rows.people for rows in parts if rows.people is not None]
    return len(np.unique(np.concatenate(people))) if people else sum(map(len, parts))


def checked_types(selection: Selection, schema: Schema) -> dict[str, Type]:
    try:
        return selection.check(schema)
    except SetupError as error:
        raise Refusal(Code.COLUMNS, detail=f"{error}.") from None


def require_approval(site: Site, dataset: str, study: bytes, account: Iterable[str]) -> str:
    """Returns its id. `study` is all that the approval covers, and `account` the site's own words for it."""
    require(site.policy.studies != "none", Code.NO_STUDIES)
    study_id = sha256(pack(("study", dataset, study, *site.approval_scope))).hex()
    if site.policy.studies == "any" or site.approvals.is_approved(study_id):
        return study_id
    if not site.approvals.is_pending(study_id):
        heading = [f"A study, asked for by: {site.coordinator}", f"Dataset: {json.dumps(dataset)}"]
        site.approvals.request(study_id, "\n".join([*heading, *account]))
    detail = "Run it without the id to read the request."
    raise Refusal(Code.STUDY_NOT_APPROVED, study_id[:SHORT_ID], detail=detail)
