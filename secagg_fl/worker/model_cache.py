"""Turns a task's blobs into a model that holds the received weights. It is built once for a run."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from secagg_fl.model import graph, state
from secagg_fl.model.config import ModelConfig
from secagg_fl.model.conflicts import STATEFUL_KEYS
from secagg_fl.model.global_model import ModelSpec, read_blobs
from secagg_fl.model.graph.edits import HOOKS
from secagg_fl.model.losses import OWN
from secagg_fl.model.own_loss import rebuild_loss
from secagg_fl.model.state import Flat, TensorSpec
from secagg_fl.model.views import StateViews
from secagg_fl.protocol.contribution import Members
from secagg_fl.protocol.parameters import pack, sha256
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.tasks.base import ReceivedModel
from secagg_fl.tasks.request import Request
from secagg_fl.text import listed
from secagg_fl.transport.blobs import Raw
from secagg_fl.worker.approvals import SHORT_ID
from secagg_fl.worker.settings import Policy
from secagg_fl.worker.site import Site, look_up

_BATCH_KEYS = (
    "batch_size",
    "epochs",
    "max_batches",
    "shuffle",
    "drop_last",
    "privacy",
    "accumulate",
    "clip_norm",
)


class LocalModel:
    """The site's copy of a job's model, which is reset to the received weights for every task."""

    def __init__(self, module: nn.Module, model_spec: ModelSpec, device: torch.device) -> None:
        self._model_spec, self._device = model_spec, device
        self._module = module.to(device)
        self.loss: nn.Module | None = None
        self.views = StateViews(module, model_spec.state)
        self._trainable = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
        # Whatever a task leaves behind must not reach the next, or a resumed run would differ.
        sent = {*module.state_dict(), *(spec.name for spec in model_spec.constants)}
        self._own_buffers = {name: b.clone() for name, b in module.named_buffers() if name not in sent}
        self._parts = [*module.modules(), *module.parameters()]  # held, so that no other takes one's id
        self._as_built = _parts_and_hooks(module)

    def is_as_built(self) -> bool:
        """False if a site's code has left a hook or a new layer in it, which `reset` does not undo."""
        return _parts_and_hooks(self._module) == self._as_built

    @classmethod
    def from_graph(cls, model_spec: ModelSpec, policy: Policy, device: torch.device) -> "LocalModel":
        with _refusing_bad_graphs():
            module = graph.rebuild(model_spec.graph or b"", _limits(policy))
        sent = module.state_dict().keys()
        buffers = module.named_buffers(remove_duplicate=False)
        constants = {state.spec_of(name, buffer) for name, buffer in buffers if name not in sent}
        # A rebuilt tensor holds leftover memory until it is assigned, so each one must be.
        tied = {id(module.get_buffer(spec.name)) for spec in constants & set(model_spec.constants)}
        if (
            set(state.state_specs(module)) != set(model_spec.state)
            or not set(model_spec.constants) <= constants
            or any(id(module.get_buffer(spec.name)) not in tied for spec in constants)
        ):
            raise Refusal(Code.MODEL_REFUSED, detail="Its tensors are not those of its graph.")
        return cls(module, model_spec, device)

    @classmethod
    def from_site(cls, build: Callable[[], Any], model_spec: ModelSpec, device: torch.device) -> "LocalModel":
        torch.manual_seed(0)  # random buffers that are not in the state dict come out the same each time
        module = build()
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"a [models] entry should return a torch.nn.Module, not a {type(module).__name__}"
            )
        # Moving it unties two Parameters that only share their memory.
        here, there = set(state.state_specs(module.to(device))), {*model_spec.state, *model_spec.constants}
        if here != there or model_spec.constants:
            detail = f"Only here: {_show(here - there)}. Only at the coordinator: {_show(there - here)}."
            raise Refusal(Code.MODEL_DIFFERS, detail=detail)
        state.check_state_dict(module)
        return cls(module, model_spec, device)

    def reset(self, tensors: Mapping[str, Flat]) -> nn.Module:
        module, model_spec = self._module, self._model_spec
        if self._device.type != "cpu":
            module.to(self._device)  # a trainer may have moved it
        self.views.write(tensors)
        state.assign(
            {s.name: module.get_buffer(s.name) for s in model_spec.constants}, model_spec.constants, tensors
        )
        for name, start in self._own_buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, start.clone())
        for parameter, requires_grad in self._trainable:
            parameter.grad, parameter.requires_grad = None, requires_grad
        return module


class ModelCache:
    """Builds a model once for a run, and only if it is approved where the policy asks for that."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._kept: tuple[str, ModelSpec, LocalModel] | None = None
        self._in_use: tuple[str, ModelSpec, LocalModel] | None = None

    def identify(self, request: Request, config: ModelConfig, blobs: Sequence[Raw], team: Members) -> str:
        if len(blobs[0]) > self._site.policy.max_message_bytes:
            raise Refusal(Code.OVER_LIMIT, "max_message_bytes")
        # State that a site keeps can be planted to single another out, so it needs an approval of its own.
        more = [getattr(config, key) for key in STATEFUL_KEYS] if config.keeps_state else []
        more += [request.update] if request.update else []
        # The coordinator chose the team. By these keys it could make two sums differ for one site of it.
        more += [team, *(getattr(config, key) for key in _BATCH_KEYS)] if team else []
        more += self._site.approval_scope
        return sha256(pack((blobs[0].tobytes(), config.site_model, config.site_model_args, *more))).hex()

    def load(
        self, model_id: str, request: Request, config: ModelConfig, blobs: Sequence[Raw]
    ) -> ReceivedModel:
        """The model is used again only after `keep`, once its task has ended well."""
        built = self._kept if self._kept and self._kept[0] == model_id else None
        self._kept = self._in_use = None
        spec = built[1] if built else ModelSpec.received(blobs[0].tobytes())
        end = 1 + len(spec.state) + len(spec.constants)
        weights = read_blobs((*spec.state, *spec.constants), blobs[1:end])
        sizes = sum(map(len, weights.values())), sum(tensor.size for tensor in request.broadcast)
        if max(sizes) > self._site.policy.max_parameters:
            raise Refusal(Code.OVER_LIMIT, "max_parameters")
        self._check_approval(model_id, request, spec)
        broadcast = _read_broadcast(request, spec, blobs[end:])
        if (config.loss == OWN) != (spec.loss_graph is not None):
            raise Refusal(Code.MALFORMED, detail="The job's own loss and its graph must come together.")
        model = built[2] if built else self._build(spec, config)
        if spec.loss_graph is not None and model.loss is None:
            with _refusing_bad_graphs():
                model.loss = rebuild_loss(spec.loss_graph, spec.loss_tensors, _limits(self._site.policy))
        self._in_use = (model_id, spec, model)
        return ReceivedModel(spec, model.reset(weights), model.views, weights, broadcast, model.loss)

    def keep(self) -> None:
        self._kept = self._in_use if self._in_use and self._in_use[2].is_as_built() else None

    def drop(self) -> None:
        self._kept = self._in_use = None

    def _check_approval(self, model_id: str, request: Request, model_spec: ModelSpec) -> None:
        site = self._site
        if not site.policy.require_approval or site.approvals.is_approved(model_id):
            return
        if not site.approvals.is_pending(model_id):
            update = f"{json.dumps(request.update)}, with {json.dumps(request.update_args or {}):.5000}"
            team = [name for name, _ in site.team(request.dataset)]
            heading = (
                f"Asked for by: {site.coordinator}\n"
                f"Dataset: {json.dumps(request.dataset)}\n"
                + (f"Team: {listed(team, len(team))}\n" if team else "")
                + (f"Local update: {update}\n" if request.update else "")
                + f"Settings that are not defaults: {json.dumps(request.config):.5000}\n\n"
            )
            site.approvals.request(model_id, heading + summarise(model_spec, site.policy))
        raise Refusal(
            Code.NOT_APPROVED, model_id[:SHORT_ID], detail="Run it without the id to read the request."
        )

    def _build(self, model_spec: ModelSpec, config: ModelConfig) -> LocalModel:
        resources = self._site.resources
        factory = look_up(resources.models, config.site_model, Code.NO_MODEL)
        if (factory is None) == (model_spec.graph is None):
            raise Refusal(Code.MALFORMED, detail="A task needs either a graph or a site_model.")
        if factory is None:
            return LocalModel.from_graph(model_spec, self._site.policy, resources.device)
        return LocalModel.from_site(partial(factory, **config.site_model_args), model_spec, resources.device)


def _parts_and_hooks(module: nn.Module) -> list[tuple[int, ...]]:
    return [
        *(
            (id(m), "forward" in vars(m), *(key for name in HOOKS for key in vars(m).get(name, ())))
            for m in module.modules()
        ),
        *(
            (id(p), *(p._backward_hooks or ()), *(p._post_accumulate_grad_hooks or ()))
            for p in module.parameters()
        ),
    ]


_POLICY_KEYS = {"max_nodes": "max_graph_nodes"}


def summarise(model_spec: ModelSpec, policy: Policy) -> str:
    with _refusing_bad_graphs():
        if model_spec.graph is None:
            text = f"Built by this site's own code, with the tensors {_show(set(model_spec.state), 200)}."
        else:
            text = graph.summarise(model_spec.graph, _limits(policy))
        if model_spec.loss_graph is not None:
            text += f"\n\nThe job's own loss:\n{graph.summarise(model_spec.loss_graph, _limits(policy))}"
    return text


def _limits(policy: Policy) -> graph.Limits:
    return graph.Limits(policy.max_graph_nodes, policy.max_parameters, policy.max_nesting)


@contextmanager
def _refusing_bad_graphs() -> Iterator[None]:
    try:
        yield
    except graph.GraphTooLarge as error:
        raise Refusal(
            Code.OVER_LIMIT, _POLICY_KEYS.get(error.limit, error.limit), detail=str(error)
        ) from None
    except graph.GraphError as error:
        raise Refusal(Code.MODEL_REFUSED, detail=str(error)) from None


def _show(specs: set[TensorSpec], most: int = 12) -> str:
    return listed(
        (f"{spec.name!r:.100} {spec.dtype!r:.20} {list(spec.shape)}" for spec in sorted(specs)), most
    )


def _read_broadcast(request: Request, spec: ModelSpec, blobs: Sequence[Raw]) -> dict[str, torch.Tensor]:
    """Copies, since the blobs are kept for later tasks."""
    shapes = {tensor.name: tensor.shape for tensor in spec.state}
    like = [TensorSpec(name, "float32", shapes[name]) for name in request.broadcast_like if name in shapes]
    values = read_blobs(specs := request.broadcast or like, blobs)
    return {tensor.name: state.unflatten(values[tensor.name].copy(), tensor) for tensor in specs}
