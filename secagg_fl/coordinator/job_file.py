"""Reads job.toml into the arguments of Coordinator and `fit`."""

import dataclasses
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import create_model

from secagg_fl.coordinator.fit.checks import check_job
from secagg_fl.coordinator.settings import CoordinatorSettings, FitSettings
from secagg_fl.errors import SetupError
from secagg_fl.model.builtin import is_builtin
from secagg_fl.model.config import ModelConfig, config_from
from secagg_fl.references import resolve, result_of
from secagg_fl.settings import Settings, blaming, read_coordinator_file
from secagg_fl.transport.network import LinkSettings

# Only the names, so that a key under the wrong heading is recognised. ModelConfig checks the values.
_CONFIG_KEYS: dict[str, Any] = {field.name: (Any, None) for field in dataclasses.fields(ModelConfig)}
_ConfigKeys = create_model("_ConfigKeys", __base__=Settings, **_CONFIG_KEYS)


class _JobKeys(CoordinatorSettings, FitSettings):
    config: _ConfigKeys


class _SimulatedJobKeys(LinkSettings, FitSettings):
    workers: Any = None  # left for the day that it is deployed
    config: _ConfigKeys
    simulation: dict[str, Any]


class JobFile(NamedTuple):
    """A job.toml, checked and with its own code loaded."""

    folder: Path
    links: dict[str, Any]  # for Coordinator
    config: ModelConfig
    fit: dict[str, Any]
    simulation: dict[str, Any] | None
    config_for_seed: Callable[[int], ModelConfig]


def read_job(path: Path, *, simulated: bool = False) -> JobFile:
    values, folder = read_coordinator_file(path), path.parent
    if isinstance(holdout := values.get("holdout"), dict) and isinstance(holdout.get("test"), str):
        holdout["test"] = str(folder / Path(holdout["test"]).expanduser())
    elif isinstance(holdout, dict) and isinstance(holdout.get("test"), list):
        holdout["test"] = [str(folder / Path(str(file)).expanduser()) for file in holdout["test"]]
    elif isinstance(holdout, dict) and str(holdout.get("url")).startswith("sqlite:///"):
        holdout["url"] = f"sqlite:///{folder / Path(holdout['url'].removeprefix('sqlite:///')).expanduser()}"

    def config_for_seed(seed: int) -> ModelConfig:
        model = _build_model(values["config"].get("model"), folder, seed)
        return config_from(model, values["config"], "config.")

    with blaming(path):
        if "simulation" in values and not simulated:
            raise SetupError(
                "it has a [simulation] table. Use `secagg-fl simulate`, or remove the table to deploy it."
            )
        _refuse_loose_optimizer_args(values.get("config"))
        for key in ("strategy", "holdout_scorer"):
            if isinstance(values.get(key), str):
                values[key] = resolve(values[key], folder, key)
        keys = (_SimulatedJobKeys if simulated else _JobKeys).checked(values)
        values["config"] |= _own_code(values["config"], folder, keys.seed)
        config_from(torch.nn.Module(), values["config"], "config.")  # before the user's model is built
        config = config_for_seed(keys.seed)
        check_job(config, keys)
    links = {key: value for key, value in values.items() if key in CoordinatorSettings.model_fields}
    fit = {key: value for key, value in values.items() if key in FitSettings.model_fields}
    return JobFile(folder, links, config, fit, values.get("simulation"), config_for_seed)


def _refuse_loose_optimizer_args(config: object) -> None:
    for key, name in {"lr": "lr", "learning_rate": "lr", "momentum": "momentum"}.items():
        if isinstance(config, dict) and key in config:
            raise SetupError(
                f"unknown key `config.{key}`; write optimizer_args = {{ {name} = {config[key]} }}"
            )


def _build_model(reference: object, folder: Path, seed: int) -> object:
    if isinstance(reference, list) or (isinstance(reference, str) and is_builtin(reference)):
        return reference  # built once the sites' shapes are known
    if not isinstance(reference, str) or (":" not in reference and "." not in reference):
        raise SetupError(
            '`config.model` must name the model, such as model = "net.py:Net", "linear", "mlp" or "cnn"'
        )
    resolve(reference, folder, "config.model")  # first, since its file may draw numbers as it loads
    torch.manual_seed(seed)
    model = result_of(reference, folder, "config.model")
    if not isinstance(model, torch.nn.Module):
        raise SetupError(
            f"`config.model`: {reference}() gave a {type(model).__name__}, not a torch.nn.Module"
        )
    return model


def _own_code(config: dict[str, Any], folder: Path, seed: int) -> dict[str, Any]:
    """A loss may be named as an object, a function, or a class or function that makes one."""
    found, loss = dict[str, object](), config.get("loss")
    torch.manual_seed(seed)  # an example may be random, and a resume must export the same graph
    if "example" in config:
        found["example"] = result_of(str(config["example"]), folder, "config.example")
        if found["example"] is None:
            raise SetupError("`config.example` returns nothing. Have it return one small batch.")
    if isinstance(loss, str) and (":" in loss or loss.endswith(".py")):
        found["loss"] = named = resolve(loss, folder, "config.loss")
        if isinstance(named, type) or not (isinstance(named, torch.nn.Module) or signature(named).parameters):
            found["loss"] = result_of(loss, folder, "config.loss")
    return found
