"""Writes a run's model as ONNX, and keeps the file only if onnxruntime agrees with PyTorch."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secagg_fl.errors import SetupError
from secagg_fl.files import explaining_os_errors, rename
from secagg_fl.model.config import ModelConfig
from secagg_fl.model.example import Example, of_shapes
from secagg_fl.model.graph import Arguments, graph_of
from secagg_fl.model.graph.exporting.arguments import map_tensors, tensors_in
from secagg_fl.model.graph.exporting.exporter import undisturbed
from secagg_fl.runs.portable import Portable

_TOLERANCE = 1e-3  # of an output's largest value


def write_onnx(portable: Portable, path: Path, example: object = None) -> tuple[list[str], float]:
    """Returns a line for each input and output, and the largest difference that the check found."""
    import onnxruntime

    arguments, free = _arguments(portable, example)
    flat = _Flat(portable.model, arguments := arguments.with_rows(2)).eval()
    with (
        undisturbed(),
        torch.no_grad(),
        explaining_os_errors(f"cannot write {path}", "Choose another name."),
        tempfile.TemporaryDirectory(dir=path.parent) as scratch,
    ):
        try:
            program = _converted(flat, arguments, free)
            program.model.metadata_props.update(_metadata(portable))
            program.save(written := Path(scratch, path.name))  # past 2 GB, with a second file beside it
            session = onnxruntime.InferenceSession(written, providers=["CPUExecutionProvider"])
            difference = max(_difference(flat, session, arguments.with_rows(rows)) for rows in (1, 3))
        except (OSError, SetupError):
            raise
        except Exception as error:
            while error.__cause__ and isinstance(error.__cause__, Exception):
                error = error.__cause__
            raise SetupError(f"the model has no ONNX form: {error!s:.400}. Use fl.load(run).") from None
        ends = {"input": session.get_inputs(), "output": session.get_outputs()}
        lines = [f"{kind} {end.name}: {end.type} {end.shape}" for kind, each in ends.items() for end in each]
        del session, ends  # Windows cannot move a file that is open
        for file in Path(scratch).iterdir():
            rename(file, path.with_name(file.name))
    return lines, difference


def _arguments(portable: Portable, example: object) -> tuple[Arguments, list[tuple[int, ...]] | None]:
    """With each tensor's free axes, where the graph knows them."""
    graph = graph_of(portable.model)
    program = graph and graph.programs.get("predict", graph.programs["eval"])
    if (
        inputs := [node.args[1:] for node in program.nodes if node.operation == "expect.input"]
        if program
        else []
    ):
        values: dict[str, Any] = {}
        for name, dtype, shape, _ in inputs:
            top, _, key = name.partition(".")
            tensor = (torch.zeros if dtype.is_floating_point else torch.ones)(shape, dtype=dtype)
            values[top] = values.get(top, {}) | {key: tensor} if key else tensor
        return Arguments(values, 0), [free for *_, free in inputs]
    config: ModelConfig | None = ModelConfig(portable.model, example=example)
    if config and example is None:
        config = None if portable.shape is None else of_shapes(config, [portable.shape, ()])
    if not (config and (found := Example.of(config))):
        raise SetupError(
            'the shapes of the model\'s inputs are not known. Give --example "file.py:function".'
        )
    return found.arguments, None


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, arguments: Arguments) -> None:
        super().__init__()
        self.model, self._with_tensors = model, arguments.with_tensors

    def named(self, *tensors: Tensor) -> dict[str, Tensor]:
        output = map_tensors(self._with_tensors(tensors).pass_to(self.model))
        place = () if isinstance(output, dict) else ("output",)
        return {"_".join(map(str, where)): tensor for where, tensor in tensors_in(output, place)}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named(*tensors).values())


def _inputs(arguments: Arguments) -> dict[str, Tensor]:
    return {str(place[-1]): tensor.clone() for place, tensor in tensors_in(arguments.values)}


def _converted(flat: _Flat, arguments: Arguments, free: list[tuple[int, ...]] | None) -> Any:
    inputs = _inputs(arguments)
    shapes = [
        {axis: torch.export.Dim.AUTO if axis else "batch" for axis in axes}
        for axes in free or [(0,)] * len(inputs)
    ]
    return torch.onnx.export(
        flat,
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=list(flat.named(*_inputs(arguments).values())),
        dynamic_shapes=(tuple(shapes),),
        dynamo=True,
        verbose=False,
    )


def _metadata(portable: Portable) -> dict[str, str]:
    preprocessing = portable.preprocessing and portable.preprocessing.to_plain()
    return {"secagg_fl": json.dumps({"format": 1, "output": portable.output, "preprocessing": preprocessing})}


def _difference(flat: _Flat, session: Any, arguments: Arguments) -> float:
    inputs, largest = _inputs(arguments), 0.0
    results = session.run(None, {end.name: inputs[end.name].numpy() for end in session.get_inputs()})
    for (name, tensor), result in zip(flat.named(*inputs.values()).items(), results, strict=True):
        expected = tensor.double().numpy()
        allowed = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
        if result.shape != expected.shape or not np.allclose(result, expected, 0, allowed):
            raise SetupError(
                f"onnxruntime gives another {name!r} than PyTorch, so no file was written. A model that "
                "draws random numbers in eval mode cannot be checked. Use fl.load(run)."
            )
        largest = max(largest, float(np.nan_to_num(np.abs(result - expected)).max(initial=0)))
    return largest
