"""Optional dependencies. One that is missing gives the command that installs it."""

from importlib.util import find_spec

from secagg_fl.errors import SetupError

_MODULES = {"onnx": "onnxruntime onnxscript", "parquet": "pyarrow", "privacy": "opacus", "ray": "ray"}
_MODULES |= {"database": "sqlalchemy", "dicom": "pydicom", "nifti": "nibabel", "readstat": "pyreadstat"}
_MODULES |= {"prometheus": "prometheus_client"}


def has_extra(extra: str) -> bool:
    return all(map(find_spec, _MODULES[extra].split()))


def require_extra(extra: str, needed_by: str) -> None:
    if not has_extra(extra):
        raise SetupError(
            f"{needed_by} needs {_MODULES[extra].split()[0]}, which is not installed. "
            f'In a clone of secagg-fl, run: pip install ".[{extra}]" (or: pip install {_MODULES[extra]})'
        )
