"""The predict command: a run's preprocessing and model, applied to new rows or images."""

import math
import re
import sys
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from secagg_fl.cli.output import counted, say
from secagg_fl.data.inputs import Inputs, read_inputs
from secagg_fl.data.names import column_name
from secagg_fl.data.readers.arrays import ArrayReader, require_room_for
from secagg_fl.data.readers.base import unused_keys
from secagg_fl.errors import SetupError
from secagg_fl.files import explaining_os_errors, replacing
from secagg_fl.limits import within_memory
from secagg_fl.model.batch import LABEL_KEYS, Binding, InputTypes, Parameters
from secagg_fl.model.outputs import scores_in
from secagg_fl.references import result_of
from secagg_fl.runs.csv_rows import write_rows
from secagg_fl.runs.portable import Portable, read_portable
from secagg_fl.studies.fitted import FittedModel
from secagg_fl.text import listed

_KEYS = "columns|missing|skip_rows|keep_rows|decimal|sheet|encoding"  # of worker.toml, which here are flags
_KEYS += "|keep_codes|date_order|censored|image|url|password_env|query_timeout|max_megapixels"
_KEY = re.compile(rf'`({_KEYS})`|\b({_KEYS}) = (\[(?:"[^"]*"|[^]"])*\]|"[.,]"|"[dmy]{{3}}")')
_MAX_ROWS, _MAX_VALUES = 256, 2**21  # in one batch


def run_prediction(
    run: Path, file: Path, out: Path | None, keys: Mapping[str, Any], model: str | None = None
) -> None:
    if out is not None:
        _check_out(out, file)
    if fitted := FittedModel.find(run):
        if model:
            raise SetupError(f"--model is for a `site_model`, and {run} is a study's model. Leave it out.")
        return _write(_fitted_table(fitted, file, keys), out)
    portable = read_portable(run, result_of(model, Path(), "--model") if model else None)
    known = [feature.name for feature in portable.preprocessing.features] if portable.preprocessing else []
    with _naming_flags(), within_memory(file):
        named = _named_arrays(portable, file)
        inputs = (
            _by_number(named, file, keys)
            if named
            else read_inputs(portable.preprocessing, file, **_as_keys(keys, known))
        )
    for note in inputs.notes:
        _warn(note)
    if not len(inputs):
        raise SetupError(f"{file} holds nothing to predict. Check the path.")
    _write(_table(portable, inputs, _outputs(portable, inputs, named, file)), out)


def _fitted_table(fitted: FittedModel, file: Path, keys: Mapping[str, Any]) -> Iterator[Sequence[object]]:
    known = fitted.selection.sources([variable.column for variable in fitted.analysis.variables])
    with _naming_flags():
        labels, values = fitted.predict(file, _as_keys(keys, known), _warn)
    cells = (["" if math.isnan(v) else f"{v:.8g}" for v in each.tolist()] for each in values.values())
    return chain([[*_apart_from([*values], labels), *values]], zip(*labels.values(), *cells, strict=True))


def _as_keys(flags: Mapping[str, Any], known: Collection[str]) -> Mapping[str, Any]:
    if "missing" not in flags:
        return flags
    return {**flags, "missing": [_by_column(value, known) for value in flags["missing"]]}


@contextmanager
def _naming_flags() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(_KEY.sub(_as_flag, str(error))) from None


def _warn(note: str) -> None:
    say(f"warning: {_KEY.sub(_as_flag, note)}", err=True)


def _write(rows: Iterator[Sequence[object]], out: Path | None) -> None:
    lines = count()
    rows = (row for row, _ in zip(rows, lines, strict=False))
    if out is None:
        write_rows(sys.stdout, rows)
        return
    with (
        explaining_os_errors(f"cannot write {out}", "Choose another --out."),
        replacing(out) as partial,
        partial.open("w", encoding="utf-8", newline="") as written,
    ):
        write_rows(written, rows)
    say(f"Wrote {counted(next(lines) - 1, 'prediction')} to {out}.")


def _as_flag(key: re.Match[str]) -> str:
    flag, value = f"--{(key[1] or key[2]).replace('_', '-')}", (key[3] or "").strip("[]")
    return f"{flag} {re.sub('[^-,a-z0-9]', '', value) if flag.endswith('rows') else value}".rstrip()


def _by_column(missing: str, known: Collection[str]) -> str | dict[str, list[str]]:
    """Reads chol=0 as `missing` would have it. A cell such as <=5 stays a value for every column."""
    name, _, value = missing.rpartition("=")
    return {name: [value]} if column_name(name) in known or name.isidentifier() else missing


def _check_out(out: Path, file: Path) -> None:
    if out.exists() and file.exists() and out.samefile(file):
        raise SetupError(f"--out is {out}, the file to be read. Choose another name.")
    if out.suffix.lower() != ".csv":  # which also keeps it off any image, model or key
        raise SetupError(f"--out is {out}, but predictions are CSV. Choose a name that ends in .csv.")
    if not out.parent.is_dir():
        raise SetupError(f"--out is in {out.parent}, which does not exist. Make that folder first.")


def _named_arrays(portable: Portable, file: Path) -> dict[str, torch.Tensor]:
    """Those of a .npz file that are called like the model's inputs, such as `attention_mask`."""
    names = set(Parameters.of(portable.model).names) - {"x", *LABEL_KEYS}
    if file.suffix.lower() != ".npz":
        return {}
    # What cannot be read is explained by the reader that follows.
    with suppress(OSError, BadZipFile):
        require_room_for(file, {*names, "x"})
    with (
        suppress(OSError, ValueError, TypeError, EOFError, BadZipFile, zlib.error),
        np.load(file, allow_pickle=False) as archive,
    ):
        if names.intersection(archive.files):
            wanted = [name for name in archive.files if name in names or name == "x"]
            return {name: torch.from_numpy(archive[name]) for name in wanted}
    return {}


def _by_number(named: Mapping[str, torch.Tensor], file: Path, keys: Mapping[str, Any]) -> Inputs:
    if len(lengths := {tensor.shape[:1] for tensor in named.values()}) > 1 or () in lengths:
        raise SetupError(f"the arrays {listed(named)} need one row for each example. Give them one length.")
    rows = torch.arange(lengths.pop()[0])
    notes = unused_keys((key for key, value in keys.items() if value), {file: ArrayReader()})
    return Inputs({"row": rows.tolist()}, tuple(notes), rows.__getitem__)


def _outputs(
    portable: Portable, inputs: Inputs, named: Mapping[str, torch.Tensor], file: Path
) -> torch.Tensor:
    """A row of values for each input."""
    values = sum(t[0].numel() for t in named.values()) or next(inputs.batches(1)).numel()
    binding = Binding(keywords=tuple(named))
    types = InputTypes(portable.model, binding)  # as in training
    outputs = []
    for batch in inputs.batches(max(1, min(_MAX_ROWS, _MAX_VALUES // max(values, 1)))):
        tensors = [tensor[batch] for tensor in named.values()] or [batch]
        try:
            with torch.no_grad():
                output = binding.call(portable.model, types.cast(tensors))
                output = scores_in(output) if isinstance(output, Mapping) else output
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            raise SetupError(
                f"the model cannot take the examples in {file}, of shape {list(tensors[0].shape[1:])}: "
                f"{error}. Give it data like the sites'."
            ) from None
        if (
            not torch.is_tensor(output)
            or output.numel() % len(batch)
            or output.squeeze().ndim > 1 + (len(batch) > 1)
        ):
            raise SetupError(
                "this model's output does not fit in one row of a table. Use fl.load(run) in Python."
            )
        outputs.append(output.reshape(len(batch), -1).double())
    return torch.cat(outputs)


def _table(portable: Portable, inputs: Inputs, outputs: torch.Tensor) -> Iterator[Sequence[object]]:
    kind, width = portable.output or "value", outputs.shape[1]
    kind = "logit" if kind == "classes" and width == 1 else kind
    values = outputs.softmax(1) if kind == "classes" else outputs.sigmoid() if kind == "logit" else outputs
    has_classes = kind == "classes" or (kind != "value" and width == 1)
    if has_classes and width == 1:
        values = torch.cat([1 - values, values], 1)
    known = ((saved := portable.preprocessing) and (saved.class_names or saved.label_names)) or []
    names = [known[place] if place < len(known) else str(place) for place in range(values.shape[1])]
    if kind == "value":
        heading = ["prediction"] if width == 1 else [f"prediction_{name}" for name in names]
    else:
        heading = ["prediction"] * has_classes + [f"probability_{name}" for name in names]
    heading = [*_apart_from(heading, inputs.labels_of_rows), *heading]
    yield [
        *heading,
        *_apart_from(heading, inputs.doubts),
    ]  # last, so that every other keeps its place and name
    for place, (*labels, array) in enumerate(
        zip(*inputs.labels_of_rows.values(), values.numpy(), strict=True)
    ):
        row, doubts = array.tolist(), (counts[place] for counts in inputs.doubts.values())
        best = names[array.argmax()] if all(map(math.isfinite, row)) else ""
        yield [
            *labels,
            *[best] * has_classes,
            *(f"{v:.8g}" if math.isfinite(v) else "" for v in row),
            *doubts,
        ]


def _apart_from(heading: Sequence[str], given: Mapping[str, object]) -> Iterator[str]:
    taken = set(heading)
    for name in given:
        while name in taken:
            name = f"_{name}"
        taken.add(name)
        yield name
