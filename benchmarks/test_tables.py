"""Time and memory from a site's file to its tensors: as the rows grow, and beside pandas."""

import asyncio
import gc
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

from benchmarks import process
from benchmarks.lab import repeat
from secagg_fl.data.datasets import load
from secagg_fl.data.options import DataOptions
from secagg_fl.queries.preprocessing import agree


def write_table(path, total, rows=1000):
    """In small pieces, so that no freed memory is left over to hide the reader's peak."""
    random = np.random.default_rng(0)
    with path.open("w", newline="") as file:
        for start in range(0, total, rows):
            columns = {"patient_id": start + np.arange(rows), "outcome": random.choice(["ill", "well"], rows)}
            columns |= {f"count {n}": random.integers(20, 200, rows) for n in range(4)}
            columns |= {f"level {n}": random.normal(50, 10, rows).round(4) for n in range(4)}
            columns |= {f"kind {n}": random.choice(["north", "south", "east"], rows) for n in range(2)}
            pd.DataFrame(columns).to_csv(file, index=False, header=not start)


def read(path):
    keys = {"train": path, "label": "outcome", "ignore": ["patient_id"], "test_fraction": 0.25}
    return load(keys, path.parent, "table")


async def measure(path):
    gc.collect()
    process.forget_peak()
    idle, marks = process.resident_mib(), [time.perf_counter()]
    splits = read(path)
    marks.append(time.perf_counter())

    async def ask(query):
        return {name: Fraction(value) for name, value in query.answer(splits, 5).items()}

    preprocessing = await agree(
        {"site": splits.schema()}, DataOptions(), regression=False, ask=ask, warn=print
    )
    marks.append(time.perf_counter())
    train, test = splits.prepared(preprocessing)
    marks.append(time.perf_counter())
    peak = process.peak_mib() - idle
    assert train.tensors[0][:, :4].double().std(0, correction=0).tolist() == pytest.approx([1] * 4)
    seconds = dict(zip(("load", "survey", "prepare"), np.diff(marks).tolist(), strict=True))
    return {"rows": len(train) + len(test), "seconds": marks[-1] - marks[0], **seconds, "peak_mib": peak}


@pytest.mark.cases("Tables", full={"100k-1M": (100_000, 1_000_000)}, quick={"1k-10k": (1_000, 10_000)})
def test_tables(benchmark, result, tmp_path, case):
    measured = []

    def run():
        for rows in case:
            write_table(path := tmp_path / "table.csv", rows)
            measured.append(asyncio.run(measure(path)))

    repeat(benchmark, run, 1)
    small, large = measured
    assert (small.pop("rows"), large.pop("rows")) == case
    result.add(
        **{
            f"{name}_{size}": each[name]
            for name in small
            for size, each in (("small", small), ("large", large))
        }
    )
    for name in ("seconds", "peak_mib"):
        result.at_most(f"growth of {name} for 10 times the rows", large[name] / max(small[name], 1e-9), 12)


def cost(reader, path, small):
    """The least CPU seconds of five reads, and the first one's memory. `small` pays for the imports."""
    reader(small)
    process.forget_peak()
    idle, each = process.resident_mib(), []
    for _ in range(5):
        start = time.process_time()
        reader(path)
        each.append((time.process_time() - start, process.peak_mib() - idle))
    return min(each)[0], each[0][1]


@pytest.mark.cases("Tables beside pandas", full={"1M": 1_000_000}, quick={"10k": 10_000})
def test_reading_beside_pandas(benchmark, result, tmp_path, case):
    for name, rows in {"table": case, "small": 1000}.items():
        write_table(tmp_path / f"{name}.csv", rows)
        pd.read_csv(tmp_path / f"{name}.csv").to_parquet(tmp_path / f"{name}.parquet")
    readers = {"pandas": (pd.read_csv, "csv"), "csv": (read, "csv"), "parquet": (read, "parquet")}
    costs = {}

    def run():
        for name, (reader, suffix) in readers.items():  # each in a new process, which has no memory to reuse
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                files = tmp_path / f"table.{suffix}", tmp_path / f"small.{suffix}"
                costs[name] = pool.submit(cost, reader, *files).result(250)

    repeat(benchmark, run, 1)
    result.add(reading=[{"reader": name, "cpu": cpu, "peak_mib": mib} for name, (cpu, mib) in costs.items()])
    for name in ("csv", "parquet") if case >= 1_000_000 else ():  # in a small table, fixed costs decide
        result.at_most(
            f"time for {name}, over that of pandas.read_csv", costs[name][0] / costs["pandas"][0], 4
        )
