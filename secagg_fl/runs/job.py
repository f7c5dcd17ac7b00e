"""What makes two jobs the same one, so that a folder is resumed only by the job that began it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch

from secagg_fl.errors import SetupError
from secagg_fl.model.config import ModelConfig, config_from, settings_of
from secagg_fl.model.global_model import GlobalModel
from secagg_fl.model.losses import OWN
from secagg_fl.protocol.parameters import pack, sha256
from secagg_fl.version import __version__

SHAPES = "shapes"  # in a job's record: those of an input and a label, where the sites gave them


def describe_job(
    dataset: str, seed: int, config: ModelConfig, model: GlobalModel, methods: dict[str, Any]
) -> dict[str, Any]:
    """`methods` are those that differ from their defaults."""
    return {
        "dataset": dataset,
        "seed": seed,
        "config": settings_of(config),
        "methods": methods,
        "tensors": sha256(pack(model.spec.state)).hex(),
        "graph": (digest := model.graph_digest()) and digest.hex(),
        "traced_by": f"secagg-fl {__version__}, torch {torch.__version__.partition('+')[0]}",
    }


def require_same_job(
    folder: object, saved: dict[str, Any], asked: dict[str, Any], default_methods: Mapping[str, Any]
) -> None:
    old, new = (_with_defaults(job, default_methods) for job in (saved, asked))
    found = [
        f"`{key}` was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    if saved["tensors"] != asked["tensors"]:
        found.append("the `model` has another architecture: its tensors' names, shapes or types differ")
    # An upgrade may trace the same code to another graph, and must not lock a run.
    elif saved["graph"] != asked["graph"] and saved["traced_by"] == asked["traced_by"]:
        found.append("the `model` has another architecture: its layers, constants or forward pass differ")
        found[-1] += ", or else those of `loss` do" * (asked["config"].get("loss") == OWN)
    if found:
        raise SetupError(
            f"{folder} holds another job: {'; '.join(found)}. Choose another `out`, or undo the change."
        )


def _with_defaults(job: dict[str, Any], default_methods: Mapping[str, Any]) -> dict[str, str]:
    defaults = config_from(torch.nn.Module(), {})
    config = {f.name: getattr(defaults, f.name) for f in dataclasses.fields(defaults) if f.name != "model"}
    values = {
        "dataset": job["dataset"],
        "seed": job["seed"],
        **default_methods,
        **job["methods"],
        **{f"config.{name}": value for name, value in (config | job["config"]).items()},
    }
    # Whole floats read as integers, so that lr = 1 and lr = 1.0 are one job.
    plain = json.loads(
        json.dumps(values), parse_float=lambda s: int(float(s)) if s.endswith(".0") else float(s)
    )
    return {key: json.dumps(value, sort_keys=True, ensure_ascii=False) for key, value in plain.items()}
