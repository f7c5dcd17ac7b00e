"""What one more charge costs a site, by how many its ledger holds."""

import statistics
import time
from unittest import mock

import pytest

from benchmarks.lab import repeat
from secagg_fl.privacy import ledger as ledgers
from secagg_fl.privacy.accountant import Steps, epsilon
from secagg_fl.privacy.budget import Budget

ROUND, BUDGET, RUN = Steps(0.01, 2.0, 10), Budget(epsilon=100.0), bytes(16)


@pytest.mark.cases(
    "Ledger",
    full={f"{held} charges": (held, 256) for held in (300, 3_000, 30_000)},
    quick={"100 charges": (100, 4)},
)
def test_ledger(benchmark, result, tmp_path, case):
    (held, timed), ledger, seconds, spent = case, ledgers.Ledger(tmp_path), [], []
    ledger.open(["d"])
    with mock.patch.multiple(ledgers, epsilon=lambda *_: 0.0, flush_to_disk=lambda _: None):
        for number in range(1, held + 1):
            ledger.charge("d", BUDGET, RUN, number, ROUND)
    epsilon([ROUND], BUDGET.delta)  # imports Opacus

    def pay():
        began = time.perf_counter()
        ledger.of_run("d", RUN)
        spent.append(ledger.charge("d", BUDGET, RUN, held + len(spent) + 1, ROUND))
        seconds.append(time.perf_counter() - began)

    cpu = time.process_time()
    repeat(benchmark, pay, timed)
    result.add(cpu=(time.process_time() - cpu) / timed)
    exact = epsilon([ROUND] * (held + timed), BUDGET.delta)
    assert ledgers.Ledger(tmp_path).spent("d", BUDGET) == exact <= spent[-1] < 1.04 * exact
    result.add(seconds=statistics.fmean(seconds), fastest=min(seconds), slowest=max(seconds))
    result.at_most("seconds", result.metrics["seconds"], 0.03)
