"""Cross-validation: the job is run once for each fold of the sites' training rows, and scored on it."""

import json
from collections.abc import Awaitable, Callable
from copy import deepcopy
from pathlib import Path
from statistics import fmean, stdev

from secagg_fl.coordinator.settings import FitSettings
from secagg_fl.errors import JobError
from secagg_fl.files import explaining_os_errors, replacing
from secagg_fl.runs.state import Record


async def cross_validate(
    settings: FitSettings, train: Callable[[FitSettings], Awaitable[list[Record]]]
) -> Record:
    """Each fold's scores, with their mean and deviation. A fold is a run of its own, and resumes as one."""
    count, scores = settings.folds or 0, []
    for place in range(count):
        out = settings.out and str(Path(settings.out, "folds", f"{place + 1}-of-{count}"))
        changes = {"out": out, "strategy": deepcopy(settings.strategy), "score_every": settings.rounds}
        last = (await train(settings.of_fold(place, changes)))[-1]
        if "test" not in last:
            raise JobError(f"fold {place + 1} of {count} has no scores. See the warnings above.")
        scores.append(last["test"])
    names = [name for name in scores[0] if name != "examples" and all(name in each for each in scores)]
    found = {
        "folds": scores,
        "mean": {name: fmean(each[name] for each in scores) for name in names},
        "sd": {name: stdev(each[name] for each in scores) for name in names},
    }
    if settings.out:
        file = Path(settings.out, "folds.json")
        with explaining_os_errors(f"cannot write {file}"), replacing(file) as partial:
            file.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps({"format": 1, **found}, indent=1), encoding="utf-8")
    return found
