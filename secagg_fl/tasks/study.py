"""The study task: one step of an analysis, for a sum over exactly the study's sites."""

from collections.abc import Collection

from secagg_fl.model.state import prefixed
from secagg_fl.privacy.release import Release
from secagg_fl.protocol.contribution import Contribution
from secagg_fl.protocol.thresholds import QUERY_PREFIX
from secagg_fl.tasks.base import Answer, TaskContext, TaskHandler
from secagg_fl.tasks.request import Request


class RunStudyStep(TaskHandler):
    """worker/study_steps.py has approved, counted and recorded the step."""

    def releases(self, request: Request) -> Collection[Release]:
        return [Release.STUDY]

    def run(self, context: TaskContext) -> Answer:
        assert context.study_step is not None
        step, view, sites = context.study_step
        if step is None:
            return Answer()
        numbers = dict(zip(step.fields, step.compute(view), strict=True))
        return Answer(Contribution(prefixed(QUERY_PREFIX, numbers), sites=sites))
