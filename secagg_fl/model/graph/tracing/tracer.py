"""Runs forward on proxies, twice in each mode, and keeps the result only if the two runs agree."""

import inspect
import random
import traceback
from itertools import zip_longest
from typing import Any, NamedTuple

import msgpack
import numpy as np
import torch
from torch import nn

from secagg_fl.model.graph import schema, values
from secagg_fl.model.graph.schema import COPY_TENSOR, Program
from secagg_fl.model.graph.tracing.inventory import Inventory
from secagg_fl.model.graph.tracing.python_state import Snapshot
from secagg_fl.model.graph.tracing.recorder import Recorder
from secagg_fl.model.graph.tracing.refusal import Refusal, users_line
from secagg_fl.model.graph.tracing.shadows import shadowed
from secagg_fl.model.graph.tracing.stand_in import StandIn


class _Run(NamedTuple):
    program: Program
    lines: list[str]
    loose: dict[int, torch.Tensor]
    drew_random_numbers: bool


def trace(inventory: Inventory) -> dict[str, Program]:
    """The programs of both modes. Tensors that only forward knows of are added to the inventory."""
    runs = {}
    for name, mode in (("train", True), ("eval", False)):
        # The second run differs in everything that a graph must not depend on.
        first = _run(inventory, (mode,), grad=True)
        second = _run(inventory, (not mode, mode), grad=False)
        _check_agreement(inventory.modules[-1], first, second)
        runs[name] = first, second
    return {name: _with_constants(inventory, *pair) for name, pair in runs.items()}


def _required_arguments(model: nn.Module) -> list[inspect.Parameter]:
    if type(model).forward is nn.Module.forward:
        raise Refusal("it has no forward")
    parameters = [p for p in inspect.signature(model.forward).parameters.values() if p.kind != p.VAR_KEYWORD]
    named = [p for p in parameters if p.default is p.empty and p.kind != p.VAR_POSITIONAL]
    if not named and parameters:
        raise Refusal(
            f"{_start_of_forward(model)}forward has no required argument, so its inputs are not known"
        )
    return named


def _run(inventory: Inventory, modes: tuple[bool, ...], grad: bool) -> _Run:
    model = inventory.modules[-1]
    arguments = _required_arguments(model)
    recorder = Recorder(inventory, len(arguments))
    stand_in = StandIn(inventory, recorder)
    root = stand_in.modules[-1]
    shared = Snapshot(root)  # the copy shares lists, dicts and the like with the user's model
    random_state = _random_state()
    try:
        with shadowed(inventory.modules, recorder.refuse), torch.inference_mode(False):
            with recorder:
                contrary = stand_in.set_modes(*modes)
            if recorder.nodes:
                raise Refusal(f"{recorder.lines[0]}train() or eval() computes with tensors")
            before = Snapshot(root)
            with torch.set_grad_enabled(grad), recorder:
                output = _run_forward(root, arguments, recorder)
        recorder.check()
        if changed := before.first_change():
            raise Refusal(
                f"{_start_of_forward(_owner(model, changed))}forward changes '{changed}', and Python "
                "state does not travel (update a buffer in place, as with .copy_())"
            )
    except Exception as error:
        recorder.check()
        line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        raise Refusal(f"{line}tracing failed with {type(error).__name__}: {error}") from error
    finally:
        recorder.is_open = False
        shared.restore()
    program = Program(tuple(argument.name for argument in arguments), recorder.nodes, output, contrary)
    return _Run(program, recorder.lines, recorder.loose, _random_state() != random_state)


def _run_forward(root: nn.Module, arguments: list[inspect.Parameter], recorder: Recorder) -> Any:
    pairs = list(zip(arguments, recorder.inputs, strict=True))
    args = [proxy for argument, proxy in pairs if argument.kind != argument.KEYWORD_ONLY]
    kwargs = {argument.name: proxy for argument, proxy in pairs if argument.kind == argument.KEYWORD_ONLY}
    output = root(*args, **kwargs)
    try:
        return recorder.plain(output)
    except Refusal as refusal:  # forward has returned, so no frame names it
        raise Refusal(f"{_start_of_forward(root)}{refusal}") from None


def _random_state() -> tuple[Any, str]:
    state: Any = np.random.get_state(legacy=False)
    return random.getstate(), repr(state)


def _check_agreement(model: nn.Module, first: _Run, second: _Run) -> None:
    # Both, because another thread may have drawn a number during one.
    if first.drew_random_numbers and second.drew_random_numbers:
        raise Refusal(
            f"{_start_of_forward(model)}forward, or something that it calls, draws random numbers from "
            "Python or numpy (use torch's, such as torch.rand)"
        )
    if first.program.contrary != second.program.contrary:
        raise Refusal("train() leaves some layers in a mode that depends on earlier calls")
    for position, (one, other) in enumerate(zip_longest(_fingerprints(first), _fingerprints(second))):
        if one != other:
            line = first.lines[position] if position < len(first.lines) else _start_of_forward(model)
            raise Refusal(
                f"{line}forward does not do the same on every call: it depends on Python state, the clock, "
                "random numbers or whether gradients are on"
            )


def _fingerprints(run: _Run) -> list[object]:
    """One for each node and one for the output. They are bytes, so that NaN equals NaN."""
    prints: list[object] = [
        msgpack.packb(schema.encode_node(node._replace(no_grad=False))) for node in run.program.nodes
    ]
    for position, tensor in run.loose.items():
        if not tensor.is_meta:
            data = tensor.cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
            prints[position] = (tensor.dtype, tensor.shape, data.view(torch.uint8).numpy().tobytes())
    return [*prints, msgpack.packb(values.encode(run.program.output))]


def _with_constants(inventory: Inventory, first: _Run, second: _Run) -> Program:
    nodes = list(first.program.nodes)
    for position, tensor in first.loose.items():
        nodes[position] = nodes[position]._replace(target=inventory.add_constant(tensor))
        if second.loose[position] is not tensor:
            nodes[position] = nodes[position]._replace(operation=COPY_TENSOR)
    return first.program._replace(nodes=nodes)


def _owner(model: nn.Module, path: str) -> nn.Module:
    """The innermost module along an attribute's path that has a forward of the user's."""
    owner: Any = model
    for name in path.split("."):
        if (owner := owner._modules.get(name)) is None:
            break
        if not type(owner).forward.__module__.startswith("torch."):
            model = owner
    return model


def _start_of_forward(module: nn.Module) -> str:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}: " if code else ""
