"""Tells what became of the sites' rows, and whether their data changed during the run."""

from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, suppress

from secagg_fl.coordinator.federation.dispatch import TaskSpec
from secagg_fl.coordinator.federation.federation import Federation
from secagg_fl.coordinator.federation.query_runner import QueryRunner, schemas_of
from secagg_fl.coordinator.federation.registry import TrustUnreadable
from secagg_fl.coordinator.federation.secure_sum import SumFailed, require_enough
from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.coordinator.fit.evaluation import Evaluator
from secagg_fl.coordinator.fit.run import Run
from secagg_fl.data import array_faults
from secagg_fl.data.flow import DOUBTFUL_VALUES, LOST_ROWS, Flow, by_column, faults_in, in_words, total_of
from secagg_fl.data.images import faults as images
from secagg_fl.data.preprocessing import Preprocessing
from secagg_fl.data.selection import SELECTS_ALL, Selection
from secagg_fl.errors import SetupError
from secagg_fl.model.config import settings_of
from secagg_fl.protocol.parameters import Layout
from secagg_fl.runs.state import ROWS, Record, RunState, latest_rows
from secagg_fl.tasks import rows
from secagg_fl.tasks.metrics import EXAMPLES
from secagg_fl.tasks.request import Request, TaskKind
from secagg_fl.text import listed

_ANEW = "and begin again with a new `out`"
_FAULTS = {  # what happens, and what mends it
    "unreadable": ("files are left out, as they cannot be read as images", "Mend or remove them"),
    "no_label": (
        "rows are left out, as they have no label",
        "A table's `missing` applies to its label too, unless it names its column, as in "
        "missing = { chol = [0] }. An image needs a class's subfolder",
    ),
    "other_class": (
        "rows are left out, as their class is not one of the model's",
        f"Mend their labels; or to keep a rare class, list all classes in the job's `classes`, {_ANEW}",
    ),
    "unknown_category": (
        "values are in none of their column's categories, and count as missing",
        "If the sites write one category in different ways, have them write it alike. If it is a further or "
        f"rare one, list it with the others in the job's `categories`, {_ANEW}",
    ),
    "clipped": (
        "values lie over a million standard deviations from their column's mean, and are clipped",
        "List a code for a missing value in `missing`, or correct the job's `scales`",
    ),
    **{kind: (f"images {what}", fix) for kind, (what, fix) in images.FAULTS.items()},
    **array_faults.FAULTS,
}
_FLAG_WARNINGS = {
    **{kind: f"at some site, {what}. Its log names them. {fix}" for kind, (what, fix) in _FAULTS.items()},
    "scales": "the inputs are on very different scales at different sites, such as 0 to 1 and 0 to 255. "
    f"`secagg-fl check worker.toml` shows each site its own. {array_faults.SAVE_ALIKE}",
    "holdout_scale": f"`holdout` has inputs on another scale than the sites. {array_faults.SAVE_ALIKE}",
    "no_test": "some site's test split leaves it no row to test on, so it is not in the test scores. Its log "
    "says so. Check its `test`, or raise its `test_fraction`",
    "changed": "some site's data have changed since it first trained in this run. The earlier rounds, and "
    f"any preprocessing, come from the old data. Restore them, or keep the new data {_ANEW}",
}


async def count_rows(
    federation: Federation, sites: Sequence[RemoteSite], request: Request | None = None, missing: bool = True
) -> Record:
    """The pooled counts of each split at exactly these `sites`, or else only a `note` on why not.

    Without `missing` it leaves out the missing values, which the preprocessing has summed already.
    """
    # A total without some site that trains could be subtracted from a round's number of examples.
    if declining := {site.name: why for site in sites if (why := site.declines_statistics())}:
        return {"note": "The sites' rows are not counted, since {} {}.".format(*min(declining.items()))}
    request = request or Request(dataset=federation.settings.dataset, round=1, seed=0, config={}, turns={})
    preprocessing = None if request.preprocessing is None else Preprocessing.from_plain(request.preprocessing)
    testing = _testing(sites)
    splits = ["train", "test"] if len(testing) >= federation.needed else ["train"]
    fields = rows.fields_of(splits, preprocessing)
    fields = {field: what for field, what in fields.items() if missing or what[1][0] != "missing"}
    try:
        require_enough(sites, federation.needed)
        task = TaskSpec(TaskKind.COUNT_ROWS, request, required=fields)
        results = await federation.dispatcher.run(task, sites, needed=len(sites))
        if refusing := [name for name, why in results.failures.items() if why.code]:
            return {"note": f"The sites' rows are not counted, since {listed(refusing)} declined."}
        total = (await results.sum("main", lambda _: Layout(tuple(fields)))).total
    except SumFailed:
        return {"note": "The sites' rows are not counted, since too few sites took part."}
    notes = ["Test rows are not counted, since too few sites have any."] if testing and not splits[1:] else []
    if preprocessing and (careful := [s.name for s in sites if s.info and s.info.require_approval]):
        notes.append(
            f"These counts do not show rare, unlisted values at {listed(careful)}, for `require_approval`."
        )
    counted: Record = {"sites": sorted(total.survivors), "test_sites": testing}
    counted |= {split: rows.read(total, fields, split) for split in splits}
    return counted | ({"note": " ".join(notes)} if notes else {})


def _testing(sites: Sequence[RemoteSite]) -> list[str]:
    return sorted(name for name, schema in schemas_of(sites).items() if schema.has_test)


def at_sites(counted: Record) -> dict[str, Flow]:
    return {split: counted[split] for split in ("train", "test") if split in counted}


def warnings_about(flows: Collection[Flow], where: str = "The sites' logs name them") -> Iterator[str]:
    read, used = (sum(flow[key] for flow in flows) for key in ("read", "used"))
    left_out = total_of(flows, "left_out")
    for kind in (*LOST_ROWS, *DOUBTFUL_VALUES):
        what, fix = _FAULTS[kind]
        if left_out[kind]:
            yield f"{left_out[kind]} of {read} {what}. {where}. {fix}"
        elif values := total_of(flows, kind):
            yield f"{values.total()} {what}: {by_column(values)}, of {used} rows. {where}. {fix}"
    for kind, number in total_of(flows, "images").items():
        yield f"{number} of {used} {_FAULTS[kind][0]}. {where}. {_FAULTS[kind][1]}"


def warnings_about_where(selection: Selection | None, flows: Collection[Flow]) -> Iterator[str]:
    if selection and selection.where and flows and not total_of(flows, "left_out")["not_selected"]:
        yield SELECTS_ALL


@asynccontextmanager
async def telling_lost_rows(federation: Federation, runner: QueryRunner) -> AsyncIterator[None]:
    """Where the sites cannot agree on the preprocessing, the rows that they left out may be the cause."""
    asked = len(runner.sites)
    try:
        yield
    except SetupError:
        if len(runner.sites) == asked:
            federation.progress.caveat(
                *warnings_about(at_sites(await count_rows(federation, runner.sites)).values())
            )
        raise


class RowReport:
    """Counts the rows before a job's first round, and then watches each round's flags."""

    def __init__(self, run: Run, federation: Federation, state: RunState, evaluator: Evaluator) -> None:
        self._run, self._federation, self._caveat = run, federation, federation.progress.caveat
        self._state, self._holdout, self._evaluator = state, evaluator.holdout_flow, evaluator
        self._counted = self._recorded = latest_rows(state.history)
        self._examples = {frozenset(r["workers"]): r[EXAMPLES] for r in state.history if EXAMPLES in r}

    async def begin(self, agreed: Collection[RemoteSite], is_scheduled: bool) -> None:
        with suppress(TrustUnreadable):  # the round will say so
            sites, _ = await self._federation.availability.sites(0, only_lost=True)
            for note in await self.count(sites, agreed, is_scheduled):
                self._federation.progress.note(note)

    async def count(
        self, sites: Sequence[RemoteSite], agreed: Collection[RemoteSite], is_scheduled: bool = False
    ) -> list[str]:
        """Returns notes for the user. The sites in `agreed` have just agreed on the preprocessing."""
        before, counted = self._counted, await self._count_at(sites, agreed, is_scheduled)
        flows = at_sites(counted)
        self._caveat(*warnings_about(flows.values()))
        self._caveat(*warnings_about_where(self._federation.selection, flows.values()))
        is_comparable = flows and "sites" in before and counted.get("note") == before.get("note")
        if is_comparable and _of_data(counted) != _of_data(before):
            self._caveat(_FLAG_WARNINGS["changed"])
        if flows and flows["train"].get("unreached"):
            self._caveat(
                "at some site, there are training rows in no batch of the job's "
                f"{self._run.settings.rounds} rounds. Raise `max_batches` or `rounds`; with `drop_last`, "
                "turn that off or leave `shuffle` on"
            )
        if flows or "sites" not in before:
            self._counted = counted
        if self._holdout:
            self._counted = self._counted | {"holdout": self._holdout}
            self._caveat(
                *(f"in `holdout`, {w}" for w in warnings_about([self._holdout], "The terminal names them"))
            )
        totals = f"At {len(counted['sites'])} sites: {in_words(flows)}." if flows else None
        notes = [note for note in (totals, counted.get("note")) if note]
        if not flows and self._run.preprocessing and self._run.preprocessing.kind == "pictures":
            notes.append("Nor are faulty images. From release 0.3, `secagg-fl check worker.toml` names them.")
        return notes

    def complete(self, record: Record) -> Record:
        """Adds the counts if they are new, and turns the round's flags into warnings."""
        flags, sites = set(record.pop(rows.FLAGS, ())), frozenset(record["workers"])
        # This shows even at sites that raise no flags. A relay's sum may lack some of its sites.
        examples = None if self._run.settings.mode == "relay" else record.get(EXAMPLES)
        if examples and self._examples.setdefault(sites, examples) != examples:
            flags.add("changed")
        if array_faults.are_far_apart(flags):
            flags.add("scales")
        elif array_faults.are_far_apart(flags | self._evaluator.holdout_magnitude):
            flags.add("holdout_scale")
        if sites <= set(self._counted.get("sites", ())):
            flags -= faults_in(at_sites(self._counted).values())  # they have been told, with their numbers
        self._caveat(*(warning for flag, warning in _FLAG_WARNINGS.items() if flag in flags))
        is_new, self._recorded = self._counted != self._recorded, self._counted
        return record | {ROWS: self._counted} if is_new else record

    async def _count_at(
        self, sites: Sequence[RemoteSite], agreed: Collection[RemoteSite], is_scheduled: bool
    ) -> Record:
        run, before = self._run, self._counted
        config = settings_of(run.config)
        if is_scheduled:  # the later rounds may have more batches
            config.pop("max_batches", None)
        request = run.request(len(self._state.history) + 1, config, rounds=run.settings.rounds)
        may_skip = config.keys() & {"max_batches", "drop_last"} and not run.settings.workers_per_round
        if request.preprocessing is None and not may_skip:
            return {}
        if run.preprocessing and run.preprocessing.private:
            return {"note": "The sites' rows are not counted under a privacy budget."}
        # Two totals over different sites would give away those of the sites that only one of them has.
        sites = [site for site in sites if site.info is None or site.info.dataset]
        if "sites" in before:
            same = [site for site in sites if site.name in before["sites"]]
            if len(same) < len(before["sites"]) or _testing(same) != before["test_sites"]:
                return {"note": "The rows are not counted again, since the sites are not the same."}
            return await count_rows(self._federation, same, request, "missing" in before["train"])
        counted = await count_rows(self._federation, sites, request, set(sites) == set(agreed))
        willing = [site for site in sites if TaskKind.COUNT_ROWS not in site.excluded_from]
        if len(willing) < len(sites):  # the others cannot train either
            return await count_rows(self._federation, willing, request, missing=False)
        return counted


def _of_data(counted: Record) -> list[Flow]:
    """The counts that `rounds` has no say in."""
    return [flow | {"unreached": 0} for flow in at_sites(counted).values()]
