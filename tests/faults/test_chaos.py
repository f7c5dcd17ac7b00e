import os

import numpy as np
import pytest
import torch

from secagg_fl.strategies.aggregate import Aggregate
from tests.faults import chaos_site
from tests.faults.chaos import KINDS, run_chaos
from tests.faults.chaos_check import JOBS, Checker

SITES_BY_ROUND = ["abcde", "abd", "abcde"]


@pytest.mark.skipif(os.name != "posix", reason="counts file descriptors")
@pytest.mark.timeout(900)
@pytest.mark.slow
async def test_every_round_of_two_jobs_in_a_short_chaos_run_is_the_exact_mean(protocol, tmp_path):
    report = await run_chaos(tmp_path, seed=7, rounds=16, faults=6, protocol=protocol)

    assert [job["rounds checked"] for job in report["jobs"].values()] == [16, 16]
    assert all(job["rounds during a round of the other job"] for job in report["jobs"].values())
    assert {fault.split()[0] for fault in report["faults"]} == set(KINDS)
    assert {"kill stateful coordinator", "freeze plain coordinator", "kill site"} <= report["faults"].keys()


def train_at(site, job, number, weights, broadcast, state):
    model = chaos_site.Model()
    model.weight.data = weights.clone()
    if job == "plain":
        model.weight.data = weights / 2 + torch.from_numpy(chaos_site.noise(job, site, number))
        return model.weight.data - weights
    (update := chaos_site.Memory()).begin(model, broadcast, state)
    update.before_step()
    return -model.weight.grad


def check_three_rounds(job, mishap, folder, monkeypatch):
    """Runs the members' own code in this process, with the mishap in the last round."""
    monkeypatch.setattr(chaos_site, "_keep", lambda *_: None)
    model, strategy = {"weight": torch.zeros(1, chaos_site.VALUES)}, chaos_site.Momentum()
    states, records = {member: {} for member in ["hub", *"abcde"]}, []
    for number, named in enumerate(SITES_BY_ROUND, 1):
        model["weight"].numpy().tofile(folder / f"{number}-x")
        now = mishap if number == len(SITES_BY_ROUND) else None
        states.get({"lost at a site": "a", "lost at the coordinator": "hub"}.get(now), {}).clear()
        broadcast, total, weight = strategy.broadcast(number, model, states["hub"]), 0, 0
        for site in named[1:] if now == "named but not summed" else named:
            monkeypatch.setattr(chaos_site, "_MEMBER", folder / site)
            is_mixed_up = site == "a" and now == "the other job's task"
            task = (*({*JOBS} - {job} if is_mixed_up else [job]), number, model["weight"], broadcast)
            if (now, site) in (("doubled", "a"), ("kept from a round that it missed", "c")):
                train_at(site, job, number - (site == "c"), *task[2:], states[site])
            total += chaos_site.examples(site) * train_at(site, *task, states[site]).double().numpy()[0]
            weight += chaos_site.examples(site)
        shapes = {"update": {"weight": (1, chaos_site.VALUES)}}
        summed = Aggregate(number, named, weight, {"update": {"weight": (total, 1.0)}}, shapes)
        strategy.step(model, summed, states["hub"] if job == "stateful" else {})
        sizes = list(map(chaos_site.examples, named))
        record = {"round": number, "workers": list(named), "dropped": set("abcde") - set(named)}
        records.append(record | {"examples": sum(sizes), "train": {"size": np.average(sizes, weights=sizes)}})
    model["weight"].numpy().tofile(folder / f"{len(records) + 1}-x")
    (checker := Checker(job, folder)).catch_up([*records, {}])
    return checker.checked


@pytest.mark.parametrize("job", JOBS)
def test_the_check_passes_sound_rounds(job, tmp_path, monkeypatch):
    assert check_three_rounds(job, None, tmp_path, monkeypatch) == list(map(list, SITES_BY_ROUND))


@pytest.mark.parametrize(
    ("job", "mishap"),
    [
        *((job, mishap) for job in JOBS for mishap in ("named but not summed", "the other job's task")),
        ("stateful", "lost at a site"),
        ("stateful", "lost at the coordinator"),
        ("stateful", "doubled"),
        ("stateful", "kept from a round that it missed"),
    ],
)
def test_the_check_notices_a_wrong_round(job, mishap, tmp_path, monkeypatch):
    with pytest.raises(AssertionError, match=f"round 3 of the {job} job is .* from the mean"):
        check_three_rounds(job, mishap, tmp_path, monkeypatch)
