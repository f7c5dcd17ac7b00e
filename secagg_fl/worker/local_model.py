"""The site's copy of a job's model: built once, and reset to the received weights for every task."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from secagg_fl.model import graph, state
from secagg_fl.model.state import Flat, TensorSpec
from secagg_fl.model.views import StateViews
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.tasks.joint_model import Blueprint
from secagg_fl.text import listed
from secagg_fl.worker.settings import Policy

_POLICY_KEYS = {"max_nodes": "max_graph_nodes"}


class LocalModel:
    def __init__(self, module: nn.Module, blueprint: Blueprint, device: torch.device) -> None:
        self._blueprint, self._device = blueprint, device
        self._module = module.to(device)
        self.state = StateViews(module, blueprint.state)
        self._trainable = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
        # Whatever a task leaves behind must not reach the next, or a resumed run would differ.
        sent = {*module.state_dict(), *(spec.name for spec in blueprint.constants)}
        self._own_buffers = {name: b.clone() for name, b in module.named_buffers() if name not in sent}

    @classmethod
    def from_graph(cls, blueprint: Blueprint, policy: Policy, device: torch.device) -> "LocalModel":
        with _refusing_bad_graphs():
            module = graph.rebuild(blueprint.graph or b"", _limits(policy))
        sent = module.state_dict().keys()
        buffers = module.named_buffers(remove_duplicate=False)
        constants = {state.spec_of(name, buffer) for name, buffer in buffers if name not in sent}
        # A rebuilt tensor holds leftover memory until it is assigned, so each one must be.
        tied = {id(module.get_buffer(spec.name)) for spec in constants & set(blueprint.constants)}
        if (
            set(state.state_specs(module)) != set(blueprint.state)
            or not set(blueprint.constants) <= constants
            or any(id(module.get_buffer(spec.name)) not in tied for spec in constants)
        ):
            raise Refusal(Code.MODEL_REFUSED, detail="Its tensors are not those of its graph.")
        return cls(module, blueprint, device)

    @classmethod
    def from_site(cls, build: Callable[[], Any], blueprint: Blueprint, device: torch.device) -> "LocalModel":
        torch.manual_seed(0)  # random buffers that are not in the state dict come out the same each time
        module = build()
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"a [models] entry should return a torch.nn.Module, not a {type(module).__name__}"
            )
        here, there = set(state.state_specs(module)), {*blueprint.state, *blueprint.constants}
        if here != there or blueprint.constants:
            detail = f"Only here: {_show(here - there)}. Only at the coordinator: {_show(there - here)}."
            raise Refusal(Code.MODEL_DIFFERS, detail=detail)
        return cls(module, blueprint, device)

    def reset(self, tensors: Mapping[str, Flat]) -> nn.Module:
        module, blueprint = self._module, self._blueprint
        if self._device.type != "cpu":
            module.to(self._device)  # a trainer may have moved it
        self.state.write(tensors)
        state.assign(
            {s.name: module.get_buffer(s.name) for s in blueprint.constants}, blueprint.constants, tensors
        )
        for name, start in self._own_buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, start.clone())
        for parameter, requires_grad in self._trainable:
            parameter.grad, parameter.requires_grad = None, requires_grad
        return module


def summarise(blueprint: Blueprint, policy: Policy) -> str:
    if blueprint.graph is None:
        return f"Built by this site's own code, with the tensors {_show(set(blueprint.state), 200)}."
    with _refusing_bad_graphs():
        return graph.summarise(blueprint.graph, _limits(policy))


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
