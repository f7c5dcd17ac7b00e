"""Reads job.toml into the arguments of Coordinator and `fit`."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import create_model

from secagg_fl.coordinator.settings import CoordinatorSettings, FitSettings
from secagg_fl.errors import SetupError
from secagg_fl.model.config import ModelConfig, check_trainable, config_from
from secagg_fl.references import describe_error, resolve
from secagg_fl.settings import Settings, blaming, read_toml

# Only the names, so that a key under the wrong heading is recognised. ModelConfig checks the values.
_CONFIG_KEYS: dict[str, Any] = {field.name: (Any, None) for field in dataclasses.fields(ModelConfig)}
_ConfigKeys = create_model("_ConfigKeys", __base__=Settings, **_CONFIG_KEYS)


class _JobKeys(CoordinatorSettings, FitSettings):
    config: _ConfigKeys


class JobFile(NamedTuple):
    folder: Path
    links: dict[str, Any]  # for Coordinator
    config: ModelConfig
    fit: dict[str, Any]


def read_job(path: Path) -> JobFile:
    values, folder = read_toml(path), path.parent
    values.setdefault("out", f"runs/{path.stem}")
    for key in ("workers", "out"):
        if isinstance(values.get(key), str) and values[key]:
            values[key] = str(folder / Path(values[key]).expanduser())
    with blaming(path):
        _refuse_loose_optimizer_args(values.get("config"))
        keys = _JobKeys.checked(values)
        config = config_from(torch.nn.Module(), values["config"], "config.")
        config.model = _build_model(values["config"].get("model"), folder, keys.seed)
        check_trainable(config)
    links = {key: value for key, value in values.items() if key in CoordinatorSettings.model_fields}
    fit = {key: value for key, value in values.items() if key in FitSettings.model_fields}
    return JobFile(folder, links, config, fit)


def _refuse_loose_optimizer_args(config: object) -> None:
    for key, name in {"lr": "lr", "learning_rate": "lr", "momentum": "momentum"}.items():
        if isinstance(config, dict) and key in config:
            raise SetupError(
                f"unknown key `config.{key}`; write optimizer_args = {{ {name} = {config[key]} }}"
            )


def _build_model(reference: object, folder: Path, seed: int) -> torch.nn.Module:
    if not isinstance(reference, str):
        raise SetupError('`config.model` must name the model, such as model = "net.py:Net"')
    build = resolve(reference, folder, "config.model")
    torch.manual_seed(seed)
    try:
        model = build()
    except Exception as error:
        raise SetupError(f"`config.model`: calling {reference}() raised {describe_error(error)}") from error
    if not isinstance(model, torch.nn.Module):
        raise SetupError(
            f"`config.model`: {reference}() gave a {type(model).__name__}, not a torch.nn.Module"
        )
    return model
