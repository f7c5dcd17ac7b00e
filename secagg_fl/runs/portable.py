"""What makes a saved model usable with no class at hand: its graph, constants, preprocessing and loss."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from secagg_fl.data.preprocessing import Preprocessing
from secagg_fl.errors import SetupError
from secagg_fl.limits import require_memory
from secagg_fl.model import graph, state
from secagg_fl.model.global_model import ModelSpec
from secagg_fl.model.losses import LOSSES, Output
from secagg_fl.model.state import Flat, prefixed, under
from secagg_fl.protocol.refusal import Refusal
from secagg_fl.runs.site_runs import ARCHITECTURE_FILE, MODEL_FILE
from secagg_fl.runs.weights import SIGNS_OF_DAMAGE, flattened, read_checked, shaped, write_checked
from secagg_fl.text import listed

_FORMAT = 1
_MODEL_SPEC, _CONSTANTS = "blueprint", "constant/"


class Portable(NamedTuple):
    """A saved model, with what it takes to apply it to new rows."""

    model: nn.Module
    preprocessing: Preprocessing | None
    output: Output | None
    shape: Sequence[int] | None  # of one input, where it is known


def write_architecture(
    path: Path,
    model_spec: ModelSpec,
    constants: Mapping[str, Flat],
    preprocessing: dict[str, Any] | None,
    loss: str,
    shapes: Sequence[Sequence[int]] | None = None,
) -> None:
    arrays = prefixed(_CONSTANTS, shaped(model_spec.constants, constants))
    arrays[_MODEL_SPEC] = np.frombuffer(bytearray(model_spec.encode()), np.uint8)
    write_checked(path, arrays, {"format": _FORMAT, "recipe": preprocessing, "loss": loss, "shapes": shapes})


def load(run: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """A run's model in eval mode. `run` is its folder, a site's copy, or a file of weights in either.

    Given a `model` of your own class, it loads the weights into that. A `site_model` needs one.
    """
    return read_portable(Path(run), model).model


def read_portable(run: Path, own: nn.Module | None = None) -> Portable:
    weights_file = run if run.suffix == ".safetensors" else run / MODEL_FILE
    if not weights_file.is_file():
        raise SetupError(
            f"{weights_file} does not exist. Name the folder of a run that has finished a round."
        )
    if (path := _architecture_of(weights_file)) is None:
        raise SetupError(
            f"there is no {ARCHITECTURE_FILE} beside {weights_file}. "
            "Copy it there, or run the job again to write it."
        )
    require_memory(weights_file, weights_file.stat().st_size)
    try:
        header, parts = read_checked(path, _FORMAT)
        model_spec = ModelSpec.received(parts[_MODEL_SPEC].numpy().tobytes())
        weights, constants = flattened(read_checked(weights_file)[1]), flattened(under(_CONSTANTS, parts))
        model = _rebuilt(run, model_spec, constants) if own is None else _matching(own, model_spec, run)
        state.assign(model.state_dict(keep_vars=True), model_spec.state, weights)
        model.eval()
        preprocessing = Preprocessing.from_plain(header["recipe"]) if header["recipe"] else None
        shape = preprocessing.input_shape if preprocessing else (header.get("shapes") or [None])[0]
        return Portable(model, preprocessing, model_spec.output or LOSSES[header["loss"]].output, shape)
    except SetupError:
        raise
    except (OSError, Refusal, graph.GraphError, *SIGNS_OF_DAMAGE) as error:
        raise SetupError(
            f"cannot load {weights_file} with {path} ({error!r:.200}). One is damaged, or of another run. "
            "Run the job again to write both anew."
        ) from None


def _rebuilt(run: Path, model_spec: ModelSpec, values: Mapping[str, Flat]) -> nn.Module:
    if model_spec.graph is None:
        raise SetupError(
            f"the model in {run} is a `site_model`, which only its own code can build. "
            'Give that, as in fl.load(run, model=Net()), or as --model "net.py:Net".'
        )
    model = graph.rebuild(model_spec.graph, graph.Limits(2**63, 2**63, 128))
    constants = {spec.name: model.get_buffer(spec.name) for spec in model_spec.constants}
    state.assign(constants, model_spec.constants, values)
    return model


def _matching(model: object, model_spec: ModelSpec, run: Path) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise SetupError(f"`model` should be a torch.nn.Module, such as Net(), not {model!r:.80}")
    state.check_state_dict(model)
    if odd := {(s.name, s.shape) for s in state.state_specs(model)} ^ {
        (s.name, s.shape) for s in model_spec.state
    }:
        names = listed(sorted({name for name, _ in odd}))
        raise SetupError(f"`model` differs from that in {run}, in {names}. Build it as the job did.")
    return model


def read_preprocessing(weights_file: Path) -> Preprocessing | None:
    """That of the run which wrote these weights, if its architecture file lies beside them."""
    if (path := _architecture_of(weights_file)) is None:
        return None
    try:
        saved = read_checked(path, _FORMAT)[0]["recipe"]
    except SetupError:
        raise
    except (OSError, *SIGNS_OF_DAMAGE) as error:
        raise SetupError(
            f"cannot read {path} ({error!r:.200}). Run its job again to write it anew."
        ) from None
    return Preprocessing.from_plain(saved) if saved else None


def _architecture_of(weights_file: Path) -> Path | None:
    paths = (folder / ARCHITECTURE_FILE for folder in weights_file.absolute().parents[:2])
    return next(filter(Path.is_file, paths), None)
