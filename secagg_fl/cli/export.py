"""The export command: a run's model as an ONNX file."""

from pathlib import Path

from secagg_fl.cli.output import say
from secagg_fl.errors import SetupError
from secagg_fl.extras import require_extra
from secagg_fl.references import result_of
from secagg_fl.runs.onnx_file import write_onnx
from secagg_fl.runs.portable import read_portable
from secagg_fl.text import printable


def export_model(run: Path, file: Path, model: str | None, example: str | None) -> None:
    if file.suffix.lower() != ".onnx":  # which also keeps it off any model or key
        raise SetupError(f"{file} should end in .onnx, the one format that it writes.")
    require_extra("onnx", "`export`")
    portable = read_portable(run, result_of(model, Path(), "--model") if model else None)
    lines, difference = write_onnx(portable, file, example and result_of(example, Path(), "--example"))
    say(f"Wrote {file}. On batches of 1 and 3, onnxruntime is within {difference:.1g} of PyTorch.")
    say(*(printable(f"  {line}") for line in lines))
    if portable.preprocessing and portable.preprocessing.kind in ("table", "pictures"):
        say("It takes preprocessed inputs, and no raw rows or files. Its metadata holds the preprocessing.")
