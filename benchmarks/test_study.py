"""A logistic regression over three sites, beside statsmodels on the pooled rows."""

import asyncio
import time
from contextlib import AsyncExitStack

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import secagg_fl as fl
from benchmarks.lab import repeat
from secagg_fl.local import make_members

TERMS = [f"x{n}" for n in range(20)]
ANALYSES = {"fit": {"kind": "glm", "family": "binomial", "formula": f"y ~ {' + '.join(TERMS)}"}}


def table(rows, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, len(TERMS))).round(4)
    chance = 1 / (1 + np.exp(1 - x @ np.linspace(-0.5, 0.5, len(TERMS))))
    return pd.DataFrame(x, columns=TERMS).assign(y=(random.random(rows) < chance).astype(int))


async def study(root, names):
    """The workers share this process, so its CPU time is that of every site and the coordinator together."""
    async with AsyncExitStack() as stack:
        keys = {"coordinator": "hub", "listen": "127.0.0.1:0", "policy": {"studies": "any"}}
        workers = [
            fl.Worker(root / n, datasets={"d": {"train": root / f"{n}.parquet"}}, **keys) for n in names
        ]
        addresses = [(await stack.enter_async_context(worker)).address for worker in workers]
        coordinator = await stack.enter_async_context(fl.Coordinator(root / "hub", workers=addresses))
        began = time.process_time()
        found = await coordinator.study(ANALYSES, dataset="d")
        return time.process_time() - began, found["fit"]["terms"]


@pytest.mark.cases("A study beside statsmodels", full={"3x1M": 1_000_000}, quick={"3x2k": 2_000})
def test_glm_beside_statsmodels(benchmark, result, tmp_path, case):
    tables = {name: table(case, seed) for seed, name in enumerate("abc")}
    make_members(tmp_path, ["hub", *tables])
    for name, own in tables.items():
        own.to_parquet(tmp_path / f"{name}.parquet")
    pooled = pd.concat(tables.values())
    y, x, seconds = pooled.y.to_numpy(), sm.add_constant(pooled[TERMS].to_numpy()), {}

    def run():
        seconds["study"], terms = asyncio.run(study(tmp_path, tables))
        began = time.process_time()
        fit = sm.Logit(y, x).fit(disp=0)  # faster than its GLM
        seconds["statsmodels"] = time.process_time() - began
        assert [term["estimate"] for term in terms.values()] == pytest.approx(fit.params.tolist(), abs=1e-6)
        assert [term["se"] for term in terms.values()] == pytest.approx(fit.bse.tolist(), rel=1e-6)

    repeat(benchmark, run, 1)
    result.add(**{f"{name}_cpu": cpu for name, cpu in seconds.items()})
    if case >= 1_000_000:  # in a small table, fixed costs decide
        result.at_most("CPU time, over that of statsmodels", seconds["study"] / seconds["statsmodels"], 2)
