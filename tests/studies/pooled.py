"""Made-up patients at three sites, and an analysis over them by plain sums."""

from pathlib import Path

import numpy as np
import pandas as pd

from secagg_fl.data.datasets import load
from secagg_fl.studies.base import StudySites, StudyView
from secagg_fl.studies.study import Study, StudyTask


def patients(rows=600, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.integers(30, 85, rows),
            "year": random.integers(2015, 2024, rows),
            "dose": random.lognormal(-9, 0.6, rows),
            "sex": random.integers(0, 2, rows),
            "stage": random.integers(1, 5, rows),
            "arm": random.choice(["a", "b", "c"], rows),
            "years": random.uniform(0.5, 3, rows).round(2),
            "site": np.arange(rows) % 3,
        }
    )
    eta = 0.04 * (frame.age - 55) + 0.5 * frame.sex + 0.3 * frame.stage - 0.6 * (frame.arm == "b") - 1
    frame["ill"] = (random.random(rows) < 1 / (1 + np.exp(-eta))).astype(int)
    frame["visits"] = random.poisson(np.exp(eta) * frame.years)
    frame["cost"] = (1e6 * (eta + random.normal(size=rows))).round()
    frame["T"] = np.ceil(random.exponential(40 * np.exp(-eta) * (1 + frame.site)))
    frame["E"] = (random.random(rows) < 0.7).astype(int)
    frame.loc[random.random(rows) < 0.08, "dose"] = np.nan
    return frame


def sources(frame, folder, **keys):
    """Each site's dataset, as worker.toml gives it."""
    found = {}
    for site, own in frame.groupby("site"):
        own.drop(columns="site").to_csv(file := Path(folder) / f"site{site}.csv", index=False)
        found["abcdef"[site]] = {"train": str(file), "label": "ill", **keys}
    return found


def views_of(frame, folder, listed=None):
    splits = [load(source, Path(), "d") for source in sources(frame, folder).values()]
    return [StudyView(each, True, 5, 10, listed or {}) for each in splits]


async def analyse(analysis, frame, folder, listed=None):
    """Each step goes through its plain form, as it does on its way to a site."""
    views, study = views_of(frame, folder, listed), Study(sites=("a", "b", "c"), analyses=(analysis,))

    async def ask(step):
        received = StudyTask.received(StudyTask.of(study, step).to_plain()).step()
        answers = [received.compute(view) for view in views]
        assert {len(answer) for answer in answers} == {step.size}
        return [sum(each) for each in zip(*answers, strict=True)]

    return await analysis.run(StudySites(ask, listed or {}, False))
