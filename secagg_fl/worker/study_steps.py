"""A study at a site: one approval for all of it, a cap on each analysis's steps, and a record of each."""

from collections.abc import Callable

from secagg_fl.data.selection import Selection
from secagg_fl.protocol.parameters import pack, sha256
from secagg_fl.protocol.refusal import Code, Refusal, require
from secagg_fl.studies.base import StudyView
from secagg_fl.studies.study import AdmittedStep, Study, StudyTask
from secagg_fl.tasks.request import Request
from secagg_fl.text import os_reason
from secagg_fl.worker.approvals import SHORT_ID
from secagg_fl.worker.selections import Selections, checked_types, require_approval
from secagg_fl.worker.site import Site


class StudySteps:
    """Keeps the latest study's view for the session. Its approval is looked up anew for every step."""

    def __init__(self, site: Site, selections: Selections, record: Callable[..., None]) -> None:
        self._site, self._selections, self._record = site, selections, record
        self._latest: tuple[str, StudyView] | None = None

    def admit(self, request: Request) -> tuple[AdmittedStep, str]:
        """With the id of the study."""
        site, task = self._site, StudyTask.received(request.query)
        study, step = task.study, task.step()
        require(site.name in study.sites, Code.NOT_A_MEMBER)
        selection, study_id = self._approved(request, study)
        if step is not None:
            parameters = step.to_plain()
            number = self._count(study_id, task.analysis, sha256(pack((step.topic, parameters))).hex())
            self._record(
                "release",
                **{
                    "dataset": request.dataset,
                    "study": study_id[:SHORT_ID],
                    "analysis": step.analysis.name,
                    "step": number,
                },
                words=f"{step.analysis.describe()}: this site offers to a secure sum {step.what}",
                purpose=study.purpose,
                sites=study.sites,
                parameters=parameters,
            )
        if self._latest is None or self._latest[0] != study_id:
            self._latest, policy = None, site.policy
            rows = self._selections.selected(
                request.dataset, site.resources.datasets[request.dataset], selection
            )
            view = StudyView(
                rows, study.split == "all", policy.min_category_rows, policy.min_rows, study.listed
            )
            self._latest = study_id, view
        return AdmittedStep(step, self._latest[1], frozenset(study.sites)), study_id

    def _approved(self, request: Request, study: Study) -> tuple[Selection, str]:
        """The site itself narrows the table to the columns of the analyses."""
        schema = self._site.resources.datasets[request.dataset].schema()
        asked, features = Selection.received(request.selection or {}), sorted(study.columns - {schema.label})
        chosen = {"features": features, "purpose": study.purpose}
        selection = Selection.received({key: asked.to_plain()[key] for key in ("where", "derive")} | chosen)
        checked_types(selection, schema)
        about_rows = [
            line for line in selection.account(schema) if not line.startswith(("Outcome", "Inputs"))
        ]
        whole = pack((selection.encode(), study.to_plain()))
        account = [*about_rows, *study.account()]
        return selection, require_approval(self._site, request.dataset, whole, account)

    def _count(self, study_id: str, analysis: int, digest: str) -> int:
        """The step's number. It is kept on disk, so a new link starts no new count. A repeat is free."""
        file = self._site.approvals.steps / f"{study_id[:SHORT_ID]}.txt"
        try:
            lines = file.read_text("ascii", "replace").splitlines() if file.exists() else []
            taken, line = [line for line in lines if line.startswith(f"{analysis} ")], f"{analysis} {digest}"
            if line in taken:
                return taken.index(line) + 1
            require(len(taken) < self._site.policy.max_study_steps, Code.OVER_STEPS, file.stem)
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("a", encoding="ascii") as appended:
                appended.write(f"{'' if lines else 'secagg-fl study steps, format 1'}\n{line}")
        except OSError as error:
            raise Refusal(Code.NO_AUDIT_LOG, detail=f"Cannot write {file}: {os_reason(error)}.") from None
        return len(taken) + 1
