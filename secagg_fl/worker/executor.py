"""Runs the tasks of one session, each once the policy has admitted it. It works on the torch thread."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from secagg_fl.data.preprocessing import SchemaMismatch
from secagg_fl.data.selection import Selection
from secagg_fl.errors import SetupError
from secagg_fl.model.batch import ModelDataMismatch
from secagg_fl.model.config import ModelConfig
from secagg_fl.model.losses import OWN
from secagg_fl.privacy.charge import BudgetCharge
from secagg_fl.privacy.release import IN_THE_CLEAR, Release
from secagg_fl.protocol.contribution import Contribution, Team
from secagg_fl.protocol.parameters import pack, sha256
from secagg_fl.protocol.refusal import Code, Refusal, require
from secagg_fl.protocol.thresholds import METRICS, MODEL
from secagg_fl.protocol.upload import Rules
from secagg_fl.protocol.v2.ring import colluders_borne
from secagg_fl.runs.site_folder import LocalState, RunStore
from secagg_fl.tasks.base import Answer, TaskContext, TaskHandler
from secagg_fl.tasks.evaluate import Evaluate
from secagg_fl.tasks.models import Deliver, FetchModel
from secagg_fl.tasks.noisy import CountUnits, NoisyStatistics, NoisyTrain
from secagg_fl.tasks.query import RunQuery
from secagg_fl.tasks.readiness import DryRun, Precheck, Select
from secagg_fl.tasks.request import Request, TaskKind
from secagg_fl.tasks.rows import CountRows
from secagg_fl.tasks.study import RunStudyStep
from secagg_fl.tasks.train import RelayMetrics, Train
from secagg_fl.training.batches import LabelMismatch
from secagg_fl.training.task import Task, derive_seed, seed_everything
from secagg_fl.transport import messages as m
from secagg_fl.transport.blobs import Raw
from secagg_fl.worker.approvals import SHORT_ID
from secagg_fl.worker.model_cache import ModelCache
from secagg_fl.worker.policy import admit, check_answer, read_config
from secagg_fl.worker.selections import Selections
from secagg_fl.worker.site import Site, look_up
from secagg_fl.worker.study_steps import StudySteps

HANDLERS: dict[str, TaskHandler] = {
    TaskKind.TRAIN: Train(),
    TaskKind.SCORE: Evaluate(),
    TaskKind.QUERY: RunQuery(),
    TaskKind.RELAY_METRICS: RelayMetrics(),
    TaskKind.PRECHECK: Precheck(),
    TaskKind.DRY_RUN: DryRun(),
    TaskKind.FETCH_MODEL: FetchModel(),
    TaskKind.DELIVER: Deliver(),
    TaskKind.COUNT_ROWS: CountRows(),
    TaskKind.COUNT_UNITS: CountUnits(),
    TaskKind.NOISY_TRAIN: NoisyTrain(),
    TaskKind.NOISY_STATISTICS: NoisyStatistics(),
    TaskKind.SELECT: Select(),
    TaskKind.STUDY: RunStudyStep(),
}
_MISMATCHES = {"needs_recipe": Code.NEEDS_RECIPE, "columns": Code.COLUMNS, "classes": Code.CLASSES}


class Executor:
    """Admits a task, gives its handler a context, and keeps the model and the local state for the next."""

    def __init__(self, site: Site, run: bytes, record: Callable[..., None]) -> None:
        self._site, self._run, self._record = site, run, record
        self._models, self._selections = ModelCache(site), Selections(site)
        self._study_steps = StudySteps(site, self._selections, record)
        self._recorded_config: object = None
        self._recorded_selection: object = None
        self._logged_notes: tuple[str, ...] = ()
        self._relayed: dict[int, Contribution] = {}
        self.handlers = {kind: h for kind, h in HANDLERS.items() if site.store.outputs or not h.needs_folder}

    def execute(
        self,
        message: m.RunTask,
        blobs: Sequence[Raw],
        cancelled: Callable[[], bool],
        outbox: deque[m.Point] | None,
        rules: Rules,
    ) -> Answer:
        request = Request.received(message.body)
        config = read_config(request, self._site.policy)
        if request.selection is not None:  # before it goes into the audit log
            request = request.model_copy(
                update={"selection": Selection.received(request.selection).to_plain()}
            )
        if (handler := self.handlers.get(message.kind)) is None:
            raise Refusal(Code.UNSUPPORTED, detail=f"This release has no task of the kind {message.kind!r}.")
        team, lineage = self._site.team(request.dataset), b""
        model_id = self._models.identify(request, config, blobs, team) if blobs else None
        self._record_task(message.kind, request, model_id)
        context, study_id = self._admitted(handler, request, config, cancelled, outbox, rules)
        if config.privacy:
            context.charge.check_terms()
        require(bool(team) or not rules.strict, Code.NO_TEAM)
        # Nothing in a task may differ for one of a team alone, or two sums could be subtracted after all.
        require(len({request.turns.get(name, (0, 0)) for name, _ in team}) <= 1, Code.TEAM_DIFFERS)
        facts = self._facts(message, context, model_id if handler.needs_model else None, study_id)
        try:
            if handler.needs_model:
                self._load_model(context, model_id, blobs)
                if handler.scores and getattr(context.tensors, request.split) is None:
                    raise Refusal(Code.NO_TEST_SPLIT, detail="None of its test rows has a class of the job.")
                self._find_own_code(context, handler)
                if handler.trains and not handler.is_read_only:  # first, so that `prune` leaves its state
                    self._note_job(context, is_finished=False)
                lineage = self._load_local_state(context, rules)
                seed_everything(context.task.seed, context.task.device)
            if context.outbox is not None:  # its curves leave while it runs
                self._record("shown", what=METRICS, **facts)
            answer = handler.run(context)
        except ModelDataMismatch as error:
            code = Code.BAD_LABELS if isinstance(error, LabelMismatch) else Code.MISFIT
            raise Refusal(code, detail=f"In round {request.round}, {error}") from None
        except SchemaMismatch as error:
            raise Refusal(_MISMATCHES[error.reason], detail=error.detail) from None
        check_answer(answer, context.allowed)
        if isinstance(handler, Deliver):
            self._note_job(context, is_finished=True)
        if answer.local_state is not None and _keeps_state(context):
            state = LocalState(answer.local_state, message.digest(), sha256(lineage + message.digest()))
            self._store(request).write_state(request.round, state, started_from=self._turns(request)[1])
        if handler.needs_model and not (handler.trains and request.update):  # it may have left hooks
            self._models.keep()
        if answer.tensors:
            self._record("shown", what=MODEL, **facts)
        if answer.contribution is None:
            return answer
        held = replace(answer.contribution, team=Team(team, lineage) if team else None, facts=facts)
        return replace(answer, contribution=held)

    def _facts(
        self, message: m.RunTask, context: TaskContext, model_id: str | None, study_id: str | None
    ) -> dict[str, object]:
        """For each line on something that leaves. Streams and jobs interleave, so it must stand by itself."""
        request, policy, budget = context.request, self._site.policy, context.charge.budget
        approvals = {
            "model": model_id if policy.require_approval else None,
            "study": study_id if policy.studies != "any" else None,
        }
        has_noise = not {Release.UPDATE, Release.NOISY_STATISTICS}.isdisjoint(context.allowed)
        where_they_apply = {
            "split": request.split if message.kind == TaskKind.SCORE else None,
            "selection_id": _id_of(request.selection),
            "privacy": context.task.config.privacy if has_noise else None,
            "budget": budget and {"epsilon": budget.epsilon, "delta": budget.delta},
        }
        return {
            "kind": message.kind,
            "dataset": request.dataset,
            "round": request.round,
            "task": message.digest().hex()[:SHORT_ID],
            "releases": sorted(release.name.lower() for release in set(context.allowed) - IN_THE_CLEAR),
            "approvals": {what: its_id[:SHORT_ID] for what, its_id in approvals.items() if its_id},
            **{key: value for key, value in where_they_apply.items() if value},
        }

    def drop_model(self) -> None:
        self._models.drop()

    def _admitted(
        self,
        handler: TaskHandler,
        request: Request,
        config: ModelConfig,
        cancelled: Callable[[], bool],
        outbox: deque[m.Point] | None,
        rules: Rules,
    ) -> tuple[TaskContext, str | None]:
        """With the id of the study or selection, if it is one that may need approval."""
        site, resources = self._site, self._site.resources
        allowed, whole = admit(site, handler, request, config), resources.datasets[request.dataset]
        study_id: str | None
        if isinstance(handler, RunStudyStep):
            study_step, study_id = self._study_steps.admit(request)
            rows = study_step.view.splits
        else:
            study_step, (rows, study_id) = None, self._selections.rows_for(request)
        seed = derive_seed(request.seed, request.round, site.name)
        is_by_person = (config.privacy or {}).get("unit") == "person"
        counted = whole if request.dataset in resources.budgets else rows  # only that number is public
        units = counted.people_count or 0 if is_by_person else len(counted.train)
        context = TaskContext(
            request=request,
            task=Task(request.round, config, site.name, resources.device, seed, site.work_folder, cancelled),
            allowed=allowed,
            rows=rows,
            whole=whole,
            min_category_rows=site.policy.min_category_rows,
            charge=BudgetCharge(
                *(site.ledger, request.dataset, resources.budgets.get(request.dataset), units),
                *(config, self._run, request.round, max(request.rounds, request.round)),
                *(
                    request.sample_rate,
                    request.deviation,
                    colluders_borne(rules.min_workers, rules.colluders),
                ),
            ),
            store=self._store(request),
            folder=self._store(request) if site.store.outputs else None,
            outbox=outbox if Release.OWN_METRICS in allowed else None,
            log=site.log,
            relayed=self._relayed,
            study_step=study_step,
        )
        return context, study_id

    def _find_own_code(self, context: TaskContext, handler: TaskHandler) -> None:
        resources = self._site.resources
        if handler.trains:
            context.own_code = look_up(
                resources.trainers, context.request.config.get("trainer"), Code.NO_TRAINER
            )
        elif handler.scores:
            context.own_code = look_up(
                resources.scorers, context.request.config.get("scorer"), Code.NO_SCORER
            )
        context.own_update = look_up(resources.updates, context.request.update, Code.NO_UPDATE)

    def _load_model(self, context: TaskContext, model_id: str | None, blobs: Sequence[Raw]) -> None:
        if model_id is None:
            raise Refusal(Code.UNSUPPORTED, detail="The task names no model.")
        context.model = self._models.load(model_id, context.request, context.task.config, blobs)
        config, model = context.task.config, context.model
        try:
            output = config.output or (model.spec.output if config.loss in ("model", OWN) else None)
            config = replace(config, model=model.module, loss=model.loss or config.loss, output=output)
        except SetupError as error:
            raise Refusal(Code.UNSUPPORTED, detail=str(error)) from None
        context.task = replace(context.task, config=config)
        tensors = context.tensors  # only now, as its verdict on the data must wait for any approval
        if tensors is not context.rows and tensors.notes != self._logged_notes:
            self._logged_notes = tensors.notes
            for note in tensors.notes:
                self._site.log.warning("dataset %s: %s", context.request.dataset, note)

    def _load_local_state(self, context: TaskContext, rules: Rules) -> bytes:
        """Returns its lineage. Where the policy puts every site in every sum, all are like one team."""
        request, state = context.request, LocalState({}, b"", b"")
        counted, last = self._turns(request)
        needs_everyone = rules.min_workers >= len(rules.sites) and not (
            rules.strict or MODEL in self._site.policy.share
        )
        if _keeps_state(context):
            state = self._store(request).read_state(last) if last else state
            if needs_everyone and state.task_digest != request.after:
                raise Refusal(Code.STATE_DIFFERS)
        context.local_state = state.tensors
        context.local_round = request.round if needs_everyone else counted + 1
        return state.lineage

    def _note_job(self, context: TaskContext, *, is_finished: bool) -> None:
        if folder := context.folder:
            request = context.request
            folder.write_job(request.dataset, self._site.coordinator, request.round, is_finished=is_finished)

    def _turns(self, request: Request) -> tuple[int, int]:
        return request.turns.get(self._site.name, (0, 0))

    def _store(self, request: Request) -> RunStore:
        return self._site.store.of_run(request.dataset, self._run, self._site.log)

    def _record_task(self, kind: str, request: Request, model_id: str | None) -> None:
        news: dict[str, object] = (
            {} if request.config == self._recorded_config else {"config": request.config}
        )
        if request.selection != self._recorded_selection:
            news |= {"selection": request.selection, "selection_id": _id_of(request.selection)}
        if request.fold:
            news["fold"] = request.fold
        if request.update:
            news |= {"update": request.update, "update_args": request.update_args or {}}
        self._record("task", kind=kind, dataset=request.dataset, round=request.round, model=model_id, **news)
        self._recorded_config, self._recorded_selection = request.config, request.selection


def _id_of(selection: object) -> str | None:
    return None if selection is None else sha256(pack(selection)).hex()[:SHORT_ID]


def _keeps_state(context: TaskContext) -> bool:
    return context.task.config.keeps_state or bool(context.own_update and context.own_update.keeps_state)
