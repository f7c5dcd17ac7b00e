"""A run: one job's model and state, and opening it anew or from its folder."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import mode
from typing import Any

import torch
from torch import nn

from secagg_fl.coordinator.fit.checks import check_job, check_model, check_optimizers
from secagg_fl.coordinator.fit.warm_start import WarmStart
from secagg_fl.coordinator.settings import FitSettings, default_methods
from secagg_fl.data.preprocessing import Preprocessing
from secagg_fl.data.schema import Schema
from secagg_fl.errors import SetupError
from secagg_fl.model import builtin, torch_thread
from secagg_fl.model.batch import Parameters
from secagg_fl.model.config import ModelConfig, output_of
from secagg_fl.model.example import of_shapes, with_output
from secagg_fl.model.global_model import GlobalModel
from secagg_fl.model.graph import NeedsExample
from secagg_fl.runs.folder import RunFolder
from secagg_fl.runs.job import SHAPES, describe_job
from secagg_fl.runs.state import RunState
from secagg_fl.strategies.custom import update_args_of
from secagg_fl.tasks.request import Request

KINDS_OF_FILES = ("table", "pictures")
Shapes = list[list[int]]


@dataclass(frozen=True)
class Run:
    """One job and how far it has come."""

    settings: FitSettings
    config: ModelConfig
    model: GlobalModel
    state: RunState

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        saved = self.state.preprocessing
        return None if saved is None else Preprocessing.from_plain(saved)

    @property
    def update(self) -> str | None:
        """The LocalUpdate that the user's own strategy names."""
        return self.settings.strategy.update if self.settings.strategy else None

    def count(self, number: int, sites: Iterable[str], strategy: dict[str, Any], task_digest: bytes) -> None:
        """Takes in a round that has been trained. Its record follows once it is scored."""
        state = self.state
        state.turns = state.turns | {site: (state.turns.get(site, (0, 0))[0] + 1, number) for site in sites}
        state.strategy = strategy
        if task_digest and (self.config.keeps_state or self.update):
            state.last_task = task_digest

    def request(self, number: int, config: dict[str, Any], **more: Any) -> Request:
        fields: dict[str, Any] = {
            "dataset": self.settings.dataset,
            "round": number,
            "seed": self.settings.seed,
            "config": config | ({"keep_local": self.model.keep_local} if self.config.keep_local else {}),
            "turns": self.state.turns,
            "after": self.state.last_task,
            "rounds": self.settings.rounds if self.config.privacy else 0,
            "preprocessing": self._preprocessing_for_sites,
        }
        if (own := self.settings.strategy) and own.update:
            fields |= {"update": own.update, "update_args": update_args_of(own)}
        return Request(**fields | more)

    @cached_property
    def _preprocessing_for_sites(self) -> dict[str, Any] | None:
        """Arrays need none, and a site of release 0.1 would refuse it."""
        has_files = self.preprocessing and self.preprocessing.kind in KINDS_OF_FILES
        return self.state.preprocessing if has_files else None


class RunOpener:
    """Locks a job's folder and reads it. A model that needs the data's shapes is made only at `start`."""

    def __init__(self, config: ModelConfig, settings: FitSettings) -> None:
        self.folder: RunFolder | None = None
        self.run: Run | None = None
        self.state = RunState({})
        self._config, self._settings = config, settings
        self._needs_example: NeedsExample | None = None

    @classmethod
    async def open(cls, config: ModelConfig, settings: FitSettings, stack: ExitStack) -> "RunOpener":
        check_job(config, settings)
        opener, model = cls(config := await torch_thread.run(with_output, config), settings), None
        if isinstance(config.model, nn.Module):
            try:
                model = await torch_thread.run(GlobalModel, config)
            except NeedsExample as error:
                if config.example is not None or len(Parameters.of(config.model).required) > 2:
                    raise
                opener._needs_example = error
        if settings.out:
            opener.folder = stack.enter_context(RunFolder(Path(settings.out)))
        if model:
            opener._resume(config, model)
        elif opener.folder and (saved := opener.folder.peek()):
            opener.state.run = saved.run
            if saved.history and (saved.preprocessing or saved.job.get(SHAPES)):
                preprocessing = Preprocessing.from_plain(saved.preprocessing) if saved.preprocessing else None
                await opener._start(preprocessing, saved.job.get(SHAPES))
        return opener

    async def start(self, preprocessing: Preprocessing | None, schemas: Mapping[str, Schema]) -> Run:
        return await self._start(preprocessing, _shapes(preprocessing, schemas))

    async def _start(self, preprocessing: Preprocessing | None, shapes: Shapes | None) -> Run:
        self.state.preprocessing = preprocessing.to_plain() if preprocessing else None
        run = self.run or self._resume(*await torch_thread.run(self._model_for, preprocessing, shapes))
        run.state.job |= {SHAPES: shapes} if shapes else {}
        return run

    def _model_for(
        self, preprocessing: Preprocessing | None, shapes: Shapes | None
    ) -> tuple[ModelConfig, GlobalModel]:
        config = _with_built_model(self._config, preprocessing, self._settings.seed)
        if (refusal := self._needs_example) is None:
            try:
                return config, GlobalModel(config)
            except NeedsExample as error:  # for the loss
                refusal = error
        if shapes is None:
            raise refusal
        if (fitting := of_shapes(config, shapes)) is None:
            tried = f"A made-up batch of the sites' shape, {list(shapes[0])}, did not suit it"
            fix = "; if it takes images of another size, set `picture_size`" * (len(shapes[0]) > 2)
            raise NeedsExample(f"{refusal} {tried}{fix}.") from refusal
        return (config := with_output(fitting)), GlobalModel(config)

    def _resume(self, config: ModelConfig, model: GlobalModel) -> Run:
        settings = self._settings
        if settings.strategy and not model.trainable:
            raise SetupError(
                "a `strategy` steps the trainable parameters, and `model` has none. Unfreeze some."
            )
        self.state.job = describe_job(settings.dataset, settings.seed, config, model, settings.methods())
        if self.folder:
            self.state = self.folder.resume(self.state, model, default_methods())
        if settings.start_from and not self.state.history:
            WarmStart(settings.start_from).load_into(model)
        self.run = Run(settings, config, model, self.state)
        return self.run


def _shapes(preprocessing: Preprocessing | None, schemas: Mapping[str, Schema]) -> Shapes | None:
    """Of one input and one label. They are public."""
    if preprocessing and preprocessing.kind in KINDS_OF_FILES:
        return [list(preprocessing.input_shape), []]
    known = sorted((s.shape, s.label_shape or ()) for s in schemas.values() if s.shape is not None)
    if known:
        return list(map(list, mode(known)))
    return [list(preprocessing.input_shape), []] if preprocessing else None


def _with_built_model(config: ModelConfig, preprocessing: Preprocessing | None, seed: int) -> ModelConfig:
    if isinstance(config.model, nn.Module):
        return config
    assert preprocessing is not None
    output = output_of(config)
    loss = config.loss_name
    if loss == "model":
        raise SetupError('a built-in model works out no loss of its own. Name one, such as "cross_entropy".')
    if output == "probability" or loss.startswith("nll"):
        raise SetupError(f'a built-in model gives raw scores, which {loss} cannot take. Use "cross_entropy".')
    if output == "logit" and preprocessing.classes and len(preprocessing.classes) > 2:
        raise SetupError(
            f'{loss} is for two classes, and there are {preprocessing.outputs}. Use "cross_entropy".'
        )
    outputs = 1 if output == "logit" and preprocessing.classes else preprocessing.outputs
    scale = None if loss == "cox" else preprocessing.target_scale  # a risk is not in the label's units
    torch.manual_seed(seed)
    # By default the Huber losses square an error below 1, which is every error of a label in small units.
    is_small = scale is not None and scale[1] < 1 and not config.loss_args
    is_squared = loss.startswith("mse") or (is_small and loss.startswith(("huber", "smooth")))
    model = builtin.build(config.model, preprocessing.input_shape, outputs, scale, is_squared)
    built = replace(config, model=model)
    check_model(built)
    check_optimizers(built)
    return built
