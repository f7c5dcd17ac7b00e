"""The tasks that move a whole model: the final one to a site, and a site's own to the coordinator."""

from collections.abc import Collection

from secagg_fl.model.global_model import blob_of
from secagg_fl.model.state import flatten, under
from secagg_fl.privacy.release import Release
from secagg_fl.tasks.base import LOCAL, Answer, TaskContext, TaskHandler
from secagg_fl.tasks.request import Request


class Deliver(TaskHandler):
    """Keeps the global model in the site's folder, with the site's local tensors in it."""

    needs_model = needs_folder = True

    def releases(self, request: Request) -> Collection[Release]:
        return []

    def run(self, context: TaskContext) -> Answer:
        request, model, folder = context.request, context.model, context.folder
        assert folder is not None
        own = {name: flatten(tensor) for name, tensor in under(LOCAL, context.local_state).items()}
        folder.write_global(
            model.spec, {**model.weights, **own}, request.preprocessing, context.task.config.loss_name
        )
        context.log.info("the global model of round %d is in %s", request.round, folder.path)
        return Answer()


class FetchModel(TaskHandler):
    """Discloses the latest model that the site trained."""

    needs_folder = True

    def releases(self, request: Request) -> Collection[Release]:
        return [Release.OWN_MODEL]

    def run(self, context: TaskContext) -> Answer:
        assert context.folder is not None
        return Answer(tensors=[blob_of(values) for values in context.folder.read_disclosed()])
