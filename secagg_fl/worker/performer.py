"""Decides whether this site will do a task, and does it. Runs on the torch thread."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from secagg_fl.errors import SetupError
from secagg_fl.learning.batches import Misfit
from secagg_fl.learning.task import Task, derive_seed, seed_everything
from secagg_fl.model.config import ModelConfig, config_from
from secagg_fl.protocol.offer import Offer
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.protocol.terms import pack, sha256
from secagg_fl.tasks import score, train
from secagg_fl.tasks.assignment import Assignment
from secagg_fl.tasks.joint_model import Blueprint
from secagg_fl.tasks.request import Request
from secagg_fl.text import listed
from secagg_fl.transport.blobs import Raw
from secagg_fl.worker import local_model
from secagg_fl.worker.approvals import SHORT_ID
from secagg_fl.worker.local_model import LocalModel
from secagg_fl.worker.resources import Functions
from secagg_fl.worker.site import Site

_KINDS = {train.KIND: train.perform, score.KIND: score.perform}
_NO_MODEL_YET = nn.Module()


class Performer:
    """Serves one run, and keeps its model from task to task."""

    def __init__(self, site: Site, record: Callable[..., None]) -> None:
        self._site, self._record = site, record
        self._built: tuple[str, Blueprint, LocalModel] | None = None
        self._recorded_config: object = None

    def perform(self, kind: str, body: bytes, blobs: Sequence[Raw], cancelled: Callable[[], bool]) -> Offer:
        site, request = self._site, Request.decode(body)
        config = self._read_config(request)
        if kind not in _KINDS or not blobs:
            raise Refusal(Code.UNSUPPORTED, detail=f"This release has no task of the kind {kind!r}.")
        if len(blobs[0]) > site.policy.max_message_bytes:
            raise Refusal(Code.OVER_LIMIT, "max_message_bytes")
        described = blobs[0].tobytes()
        model_id = sha256(pack((described, config.site_model, config.site_model_args))).hex()
        self._record_task(kind, request, model_id)

        splits = site.resources.datasets.get(request.dataset)
        if splits is None:
            known = listed(site.resources.datasets)
            raise Refusal(Code.NO_DATASET, detail=f"It asked for {request.dataset!r}; this site has {known}.")
        if kind == train.KIND:
            own_code = _look_up(site.resources.trainers, config.trainer, Code.NO_TRAINER)
            if not len(splits.train):
                raise Refusal(Code.NO_EXAMPLES)
        else:
            if splits.test is None:
                raise Refusal(Code.NO_TEST_SPLIT)
            own_code = _look_up(site.resources.scorers, config.scorer, Code.NO_SCORER)

        built, self._built = self._built, None  # kept again only if the task ends well
        is_built = built is not None and built[0] == model_id
        blueprint = built[1] if built and is_built else Blueprint.decode(described)
        received = blueprint.read_tensors(blobs[1:])
        if sum(map(len, received.values())) > site.policy.max_parameters:
            raise Refusal(Code.OVER_LIMIT, "max_parameters")
        self._check_approval(model_id, request, blueprint)
        model = built[2] if built and is_built else self._build(blueprint, config)
        config.model = model.reset(received)
        seed = derive_seed(request.seed, request.round, site.name)
        task = Task(
            request.round, config, site.name, site.resources.device, seed, site.work_folder, cancelled
        )
        seed_everything(task)
        work = Assignment(request, task, splits, config.model, model.state, received, own_code, site.log)
        try:
            offer = _KINDS[kind](work)
        except Misfit as error:
            raise Refusal(Code.MISFIT, detail=f"In round {request.round}, {error}") from None
        self._built = (model_id, blueprint, model)
        return offer

    def _read_config(self, request: Request) -> ModelConfig:
        policy = self._site.policy
        if _is_deeper(request.config, policy.max_nesting + 1):
            raise Refusal(Code.OVER_LIMIT, "max_nesting")
        try:
            config = config_from(_NO_MODEL_YET, request.config)
        except SetupError as error:
            raise Refusal(Code.UNSUPPORTED, detail=str(error)) from None
        if config.epochs > policy.max_epochs:
            raise Refusal(Code.OVER_LIMIT, "max_epochs")
        return config

    def _record_task(self, kind: str, request: Request, model_id: str) -> None:
        news = {} if request.config == self._recorded_config else {"config": request.config}
        self._record("task", kind=kind, dataset=request.dataset, round=request.round, model=model_id, **news)
        self._recorded_config = request.config

    def _check_approval(self, model_id: str, request: Request, blueprint: Blueprint) -> None:
        site = self._site
        if not site.policy.require_approval or site.approvals.is_approved(model_id):
            return
        if not site.approvals.is_pending(model_id):
            heading = (
                f"Asked for by: {site.coordinator}\n"
                f"Dataset: {json.dumps(request.dataset)}\n"
                f"Settings that are not defaults: {json.dumps(request.config):.5000}\n\n"
            )
            site.approvals.request(model_id, heading + local_model.summarise(blueprint, site.policy))
        raise Refusal(
            Code.NOT_APPROVED, model_id[:SHORT_ID], detail="Run it without the id to read the request."
        )

    def _build(self, blueprint: Blueprint, config: ModelConfig) -> LocalModel:
        resources = self._site.resources
        factory = _look_up(resources.models, config.site_model, Code.NO_MODEL)
        if (factory is None) == (blueprint.graph is None):
            raise Refusal(Code.MALFORMED, detail="A task needs either a graph or a site_model.")
        if factory is None:
            return LocalModel.from_graph(blueprint, self._site.policy, resources.device)
        return LocalModel.from_site(partial(factory, **config.site_model_args), blueprint, resources.device)


def _look_up(table: Functions, name: str | None, missing: Code) -> Callable[..., Any] | None:
    if name is not None and name not in table:
        raise Refusal(missing, detail=f"It asked for {name!r}; this site has {listed(table)}.")
    return None if name is None else table[name]


def _is_deeper(value: object, limit: int) -> bool:
    if not isinstance(value, dict | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return limit == 0 or any(_is_deeper(item, limit - 1) for item in items)
