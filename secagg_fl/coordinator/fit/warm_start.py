"""`start_from`: a new run begins with saved weights, and with the preprocessing that they were trained on."""

import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch

from secagg_fl.data.names import ticked
from secagg_fl.data.options import DataOptions
from secagg_fl.data.preprocessing import Note, Preprocessing
from secagg_fl.errors import SetupError
from secagg_fl.model.global_model import GlobalModel
from secagg_fl.model.state import flatten
from secagg_fl.runs.portable import read_preprocessing
from secagg_fl.runs.site_runs import MODEL_FILE
from secagg_fl.runs.weights import SIGNS_OF_DAMAGE, read_checked
from secagg_fl.text import listed


class WarmStart:
    """Saved weights. What the job sets itself, or what the sites no longer have, is told and not kept."""

    def __init__(self, path: str) -> None:
        self._file = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)

    def load_into(self, model: GlobalModel) -> None:
        module = model.module()
        try:
            read_checked(self._file)
            safetensors.torch.load_model(module, self._file)
        except (OSError, RuntimeError, *SIGNS_OF_DAMAGE) as error:
            raise SetupError(
                f"`start_from`: cannot load {self._file}: {' '.join(str(error).split()):.1000}. "
                "Name a run's folder, or a .safetensors file with this model's tensors."
            ) from None
        model.load({name: flatten(t) for name, t in module.state_dict().items() if name in model.values})

    def caveats(self, now: Preprocessing | None) -> Iterator[str]:
        if local := self._kept_local():
            yield (
                f"`start_from`: the tensors of that run's `keep_local` ({listed(local)}) start over, "
                "since only its sites hold their trained values"
            )
        saved = read_preprocessing(self._file)
        if saved is None and now and now.kind == "table":
            yield (
                "`start_from` has no preprocessing beside it, so the columns are scaled anew, which its "
                "weights may not expect. Name the run's folder, or a file that lies in it"
            )
        elif saved and (changes := _changes(saved, now)):
            yield f"`start_from` was trained with other {listed(changes)}, which its weights must learn anew"

    async def preprocessing(
        self,
        options: DataOptions,
        columns: set[str],
        fit: Callable[[DataOptions], Awaitable[Preprocessing]],
        warn: Note,
    ) -> Preprocessing:
        """`fit` agrees on one with the sites, which also checks that they fit together."""
        if (saved := read_preprocessing(self._file)) is None:
            return await fit(options)
        given = {*options.scales, *options.categories}
        kept = {f.name: f for f in saved.features if f.name in columns - given}
        known = {
            "scales": {name: list(f.scale) for name, f in kept.items() if f.scale} | options.scales,
            "categories": {n: list(f.categories) for n, f in kept.items() if f.categories}
            | options.categories,
            "picture_range": options.picture_range or saved.picture_range,
        }
        fitted = await fit(options.model_copy(update=known))
        if fitted.kind != saved.kind:
            return fitted
        features = {feature.name: feature for feature in fitted.features} | kept
        names = [feature.name for feature in saved.features]
        if not columns >= set(names):
            names = list(features)
        elif new := sorted(columns - set(names)):
            warn(f"`start_from` was trained without {listed(map(ticked, new))}, so that is not used")
        update: dict[str, Any] = {"features": tuple(features[name] for name in names)}
        if saved.classes and fitted.classes and options.classes is None and _labels(fitted) <= _labels(saved):
            update["classes"] = saved.classes
        if saved.target_scale and fitted.target_scale and given <= columns:
            update["target_scale"] = saved.target_scale
        if saved.kind == "pictures":
            channels, sides = (
                fitted if options.picture_mode else saved,
                fitted if options.picture_size else saved,
            )
            update["shape"] = (channels.shape[0], *sides.shape[1:])
        return fitted.model_copy(update=update)

    def indicators(self) -> tuple[str, ...]:
        return saved.indicators if (saved := read_preprocessing(self._file)) else ()

    def _kept_local(self) -> list[str]:
        """A site's copy of a model has no run.json, and holds that site's own tensors."""
        for folder in self._file.absolute().parents[: 1 + (self._file.parent.name == "checkpoints")]:
            with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
                return list(json.loads((folder / "run.json").read_bytes())["job"]["config"]["keep_local"])
        return []


def _labels(preprocessing: Preprocessing) -> set[str]:
    return {label for entry in preprocessing.classes or () for label in entry.labels}


def _changes(saved: Preprocessing, now: Preprocessing | None) -> list[str]:
    if now is None or now.kind != saved.kind:
        return ["kinds of data"] if saved.kind in ("table", "pictures") else []
    before = dict(enumerate(saved.features))
    moved = [ticked(f.name) for place, f in enumerate(now.features) if before.get(place) != f]
    changes = {
        f"scales or categories in the place of {listed(moved)}": moved,
        f"classes ({listed(saved.class_names or ())})": saved.class_names != now.class_names,
        "inputs for missing values": saved.indicators != now.indicators,
        "derived columns": (saved.selection or {}).get("derive", [])
        != (now.selection or {}).get("derive", []),
        "units for the label": saved.target_scale != now.target_scale,
        f"inputs, of the shape {list(saved.shape)}": saved.shape != now.shape,
        "values for black and white (`picture_range`)": saved.picture_range != now.picture_range,
    }
    return [change for change, is_so in changes.items() if is_so]
