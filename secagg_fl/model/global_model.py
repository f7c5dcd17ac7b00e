"""The model that is trained together, as the coordinator holds it and as it travels.

A task's blobs are the model spec, then each state tensor, then each constant, in the model spec's order.
What a strategy broadcasts follows those.
"""

import glob
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from secagg_fl.model import state
from secagg_fl.model.config import ModelConfig, loss_of, output_of
from secagg_fl.model.example import Example
from secagg_fl.model.graph import describe
from secagg_fl.model.graph.schema import version_of
from secagg_fl.model.losses import LOSSES, Output
from secagg_fl.model.own_loss import describe_loss
from secagg_fl.model.sharing import overlapping
from secagg_fl.model.state import STORAGE, Flat, TensorSpec, matching, trainable
from secagg_fl.protocol.parameters import sha256
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.transport.blobs import Blob, Raw
from secagg_fl.transport.document import Document


class ModelSpec(Document):
    """A model without its values: the graph, and the tensors that fill it."""

    graph: bytes | None  # None where the sites build the model themselves
    state: tuple[TensorSpec, ...]
    constants: tuple[TensorSpec, ...]
    # Release 0.2 lacks these, and so asks for an upgrade where one is set.
    graph_format: int = 1
    loss_graph: bytes | None = None  # of the user's own loss
    loss_tensors: bytes = b""  # as safetensors
    output: Output | None = None  # where the name of the loss does not say it


def read_blobs(specs: Sequence[TensorSpec], blobs: Sequence[Raw]) -> dict[str, Flat]:
    if len(specs) != len(blobs) or len({spec.name for spec in specs}) != len(specs):
        raise Refusal(Code.MALFORMED, detail="the tensors are not those of the model spec")
    tensors = {}
    for spec, blob in zip(specs, blobs, strict=True):
        dtype = STORAGE.get(spec.dtype)
        if dtype is None or len(spec.shape) > 64 or len(blob) != spec.size * dtype.itemsize:
            raise Refusal(Code.MALFORMED, detail=f"the tensor {spec.name} is not as the model spec says")
        tensors[spec.name] = blob.view(dtype)
    return tensors


class GlobalModel:
    """The weights of a run, each with the digest by which a site knows whether it has them."""

    def __init__(self, config: ModelConfig) -> None:
        specs = state.state_specs(config.model)
        if config.site_model:
            state.check_state_dict(config.model)
        self.spec, constants = _described(config, specs)
        self._specs = {spec.name: spec for spec in specs}
        self._module = state.duplicate(config.model)
        tensors = self._module.state_dict()
        self.values = {spec.name: state.flatten(tensors[spec.name]) for spec in specs}
        for name, _ in overlapping({name: tensors[name] for name in self.values}):
            self.values[name] = self.values[name].copy()  # or a step would be added to it twice
        local = state.kept_local(config.model, config.keep_local)  # these keep their starting values here
        # A site knows tied tensors by their first name only.
        tied = sorted(local.difference(matching(local, config.keep_local)))
        self.keep_local = [*config.keep_local, *map(glob.escape, tied)]
        self.sizes = {spec.name: spec.size for spec in specs if spec.size and spec.name not in local}
        parameters = trainable(self._module)
        self.trainable = [name for name in self.sizes if name in parameters]
        self.constants = {name: state.flatten(tensor) for name, tensor in constants.items()}
        self._spec_blob = Blob.of(self.spec.encode())
        self._constant_blobs = [blob_of(values) for values in self.constants.values()]
        self._state_blobs: dict[str, Blob] = {}
        self._began_infinite: Collection[str] = ()
        self._began_infinite = set(self.not_finite())
        self.changed(self.values)

    def changed(self, names: Iterable[str]) -> None:
        """Call it after writing to these values, so that the sites are sent them again."""
        written = {name: self.values[name] for name in names}
        self._state_blobs.update(state.for_each(written, lambda name, values: (name, blob_of(values))))

    def tensors(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Views that share the values' memory."""
        return {name: state.unflatten(self.values[name], self._specs[name]) for name in names}

    def not_finite(self) -> list[str]:
        """The trainable parameters that hold NaN or infinity, but for those that began so, as a mask may."""
        names = [name for name in self.trainable if name not in self._began_infinite]
        return [name for name in names if not np.isfinite(state.widen(self.values[name])).all()]

    def shared_bytes(self) -> dict[str, int]:
        return {name: self.values[name].nbytes for name in self.sizes}

    def load(self, values: Mapping[str, Flat]) -> None:
        for name, own in self.values.items():
            own[:] = values[name]
        self.changed(self.values)

    def take(self, blobs: Mapping[str, Blob]) -> None:
        for name, blob in blobs.items():
            self.values[name].view("u1")[:] = blob.data
        self.changed(blobs)

    def digests(self) -> dict[str, bytes]:
        return {name: blob.digest for name, blob in self._state_blobs.items()}

    def graph_digest(self) -> bytes | None:
        """It covers the constants too: with other values in them, the saved weights are another model's."""
        graphs = b"".join(filter(None, (self.spec.graph, self.spec.loss_graph, self.spec.loss_tensors)))
        return sha256(b"".join([graphs, *(blob.digest for blob in self._constant_blobs)])) if graphs else None

    def blobs(self, other_state: Mapping[str, Blob] | None = None) -> list[Blob]:
        state_blobs = {**self._state_blobs, **other_state} if other_state else self._state_blobs
        return [self._spec_blob, *state_blobs.values(), *self._constant_blobs]

    def module(self) -> nn.Module:
        """A copy of the user's model, with the present weights."""
        state.assign(self._module.state_dict(keep_vars=True), self.spec.state, self.values)
        return self._module


def _described(
    config: ModelConfig, specs: tuple[TensorSpec, ...]
) -> tuple[ModelSpec, dict[str, torch.Tensor]]:
    example, more, constants = Example.of(config), dict[str, Any](graph=None), dict[str, torch.Tensor]()
    if not config.site_model:
        more["graph"], constants = describe(config.model, example.arguments if example else None)
        more["graph_format"] = version_of(more["graph"])
    if callable(config.loss):
        pair = None
        if example and example.target is not None:
            pair = example.output, loss_of(config).as_taken(example.target)
        more["loss_graph"], more["loss_tensors"] = describe_loss(config.loss, pair)
    if config.output or output_of(config) != LOSSES[config.loss_name].output:
        more["output"] = config.output or output_of(config)
    listed = tuple(state.spec_of(name, tensor) for name, tensor in constants.items())
    return ModelSpec(state=specs, constants=listed, **more), constants


def blob_of(values: Flat) -> Blob:
    return Blob.of(values.view("u1").data)
