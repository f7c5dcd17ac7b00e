"""What the sites tell of their rows: counts before the first round, and flags along with each update."""

from collections.abc import Collection, Mapping
from functools import cache

from secagg_fl.data import array_faults, flow
from secagg_fl.data.images import faults as images
from secagg_fl.data.names import quoted
from secagg_fl.data.preprocessing import Preprocessing, SchemaMismatch, check_kind
from secagg_fl.data.tables.columns import Rows
from secagg_fl.model.config import ModelConfig
from secagg_fl.privacy.release import Release
from secagg_fl.protocol.contribution import Contribution
from secagg_fl.protocol.exact import FRACTION_BITS
from secagg_fl.protocol.parameters import pack, sha256
from secagg_fl.protocol.thresholds import QUERY_PREFIX
from secagg_fl.protocol.total import Total
from secagg_fl.queries import union
from secagg_fl.queries.base import TableView
from secagg_fl.runs.site_folder import DataRecord
from secagg_fl.tasks.base import Answer, TaskContext, TaskHandler
from secagg_fl.tasks.request import Request
from secagg_fl.text import listed
from secagg_fl.training.order import BatchOrder

FLAGS = "flags"  # in a round's metrics, until the coordinator has put them into words
_FLAG = f"{QUERY_PREFIX}rows/"


class CountRows(TaskHandler):
    """Contributes how many rows are used and left out, and how many values are replaced."""

    is_read_only = True
    may_release = (Release.UNAPPROVED_FIT,)

    def releases(self, request: Request) -> Collection[Release]:
        return [Release.STATISTICS]

    def run(self, context: TaskContext) -> Answer:
        splits, preprocessing = context.rows, context.preprocessing
        if preprocessing is None or not isinstance(splits.train, Rows):
            counts = splits.count(None)
        elif Release.UNAPPROVED_FIT in context.allowed:
            FirstData(context)  # a site that will refuse to train must not be in the counts
            counts = dict(context.tensors.counts)
        else:  # training would show whether a guessed value is here; until it is approved, nothing else may
            check_kind(splits.train.path, splits.train.kind, preprocessing)
            counts = splits.count(
                preprocessing, cache(TableView(splits, True, context.min_category_rows).common)
            )
        counts["train"] = counts["train"].copy()
        if missed := unreached(counts["train"][flow.USED], context.task.config, context.request.rounds):
            context.log.warning("%d of its training rows are in no batch of this job", missed)
        # Their number would give away the size of the largest site.
        counts["train"][flow.UNREACHED] = union.blinded_flag(missed > 0)
        fields = fields_of(counts, preprocessing)
        return Answer(Contribution({field: counts[split][key] for field, (split, key) in fields.items()}))


def unreached(rows: int, config: ModelConfig, rounds: int) -> int:
    """At least so many rows are in no batch of the built-in loop. Statistics have no `rounds`."""
    if config.trainer or config.privacy or not rounds or not 0 < config.batch_size * config.accumulate < rows:
        return 0
    order = BatchOrder(rows, config, 0, 1)
    steps = rounds * len(order.steps)
    if steps >= order.in_an_epoch and (
        not config.drop_last or (config.shuffle and steps > order.in_an_epoch)
    ):
        return 0
    return rows - min(steps, order.in_an_epoch) * order.step_size


def fields_of(
    splits: Collection[str], preprocessing: Preprocessing | None
) -> dict[str, tuple[str, flow.Key]]:
    keys = list(enumerate(flow.count_keys(preprocessing)))
    return {
        f"{QUERY_PREFIX}{split}.{place:04}": (split, key) for split in sorted(splits) for place, key in keys
    }


def read(total: Total, fields: Mapping[str, tuple[str, flow.Key]], split: str) -> flow.Flow:
    """The coordinator's part: one split's pooled counts."""
    counts = {key: total.words[field] >> FRACTION_BITS for field, (of, key) in fields.items() if of == split}
    return flow.flow_of(counts | {flow.UNREACHED: union.any_flag(counts[flow.UNREACHED])})


class FirstData:
    """Holds a site's data against what it first trained on in this run. The record stays at the site."""

    def __init__(self, context: TaskContext) -> None:
        """Raises SchemaMismatch if a class has given way to an unknown one, however few its rows."""
        self._context, self._now = context, context.tensors
        self._checksums = (context.rows if context.rows.schema().kind == "pictures" else self._now).checksums
        self._preprocessing = sha256(pack(context.request.preprocessing)).hex()
        first = context.store.read_first_data() if context.request.turns else None
        # Or a coordinator could plant a record at one site, and read a bit about its rows from the flag.
        self._first = first if first and first.preprocessing == self._preprocessing else None
        gone = [
            name for name in (self._first.classes if self._first else ()) if name not in self._now.classes
        ]
        counts = self._now.counts.get("train")
        if gone and counts and counts.get(flow.OTHER_CLASS):
            raise SchemaMismatch(
                "classes",
                f"It trained on the class {listed(map(quoted, gone))} earlier in this run, and now has "
                f"another in its place. Restore the labels, and restart. {'. '.join(self._now.notes)}",
            )

    def keep(self) -> None:
        if self._first is None:
            record = DataRecord(self._checksums, list(self._now.classes), self._preprocessing)
            self._context.store.write_first_data(record)

    def flags(self) -> dict[str, int]:
        """Their sums show only whether some site raised each, so any set of sites can be asked."""
        context, now = self._context, self._now
        flags = {"changed": self._first is not None and self._first.checksums != self._checksums}
        if flags["changed"]:
            context.log.warning("its data have changed since it first trained in this run")
        if Release.PREPROCESSING not in context.allowed or context.task.config.privacy:
            return {}
        flags["no_test"] = now.test is None and (context.rows.has_empty_test or context.rows.test is not None)
        if now.counts:
            faults = flow.faults_in(flows := [flow.flow_of(counts) for counts in now.counts.values()])
            flags |= {fault: fault in faults for fault in (*flow.LOST_ROWS, *flow.DOUBTFUL_VALUES)}
            flags |= {fault: fault in faults for fault in images.FAULTS if "images" in flows[0]}
        else:
            flags |= {flag: flag in now.flags for flag in (*array_faults.FAULTS, *array_faults.MAGNITUDES)}
        return {_FLAG + name: union.blinded_flag(is_set) for name, is_set in flags.items()}


def raised_flags(total: Total) -> dict[str, list[str]]:
    words = {name: word for name, word in total.words.items() if name.startswith(_FLAG)}
    raised = [name for name, word in words.items() if union.any_flag(word >> FRACTION_BITS)]
    return {FLAGS: [name.removeprefix(_FLAG) for name in raised]} if raised else {}
