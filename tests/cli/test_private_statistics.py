"""Scales, categories and `stats` under a budget, and what `check` says of a private job."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from secagg_fl.data.datasets import load
from secagg_fl.data.options import DataOptions
from secagg_fl.data.schema import shared_schema
from secagg_fl.privacy.accountant import EPSILON_ERROR
from secagg_fl.privacy.ledger import Ledger
from secagg_fl.queries.bounded import BoundedQuery
from secagg_fl.runs.portable import read_preprocessing
from tests.cli.commands import assert_refused, cli
from tests.cli.sites import LINEAR, problems
from tests.privacy.test_accountant import googles

WARDS = ["east", "west", *(f"ward {n}" for n in range(8))]
TOP = 'classes = ["well", "ill"]\nbounds = { age = [0, 110] }\n'
TOP += f"candidates = {{ ward = {json.dumps(WARDS)} }}\n"


def patients(seed, count=2000):
    random = np.random.default_rng(seed)
    age = random.normal(60, 12, count).round().clip(0, 110)
    columns = {
        "age": np.where(random.random(count) < 0.1, np.nan, age),
        "ward": random.choice(WARDS[:2], count),
    }
    return pd.DataFrame(columns).assign(outcome=np.where(age > 60, "ill", "well"))


@pytest.fixture
def pooled(sites, tmp_path):
    tables, budget = (
        {name: patients(seed) for seed, name in enumerate("abc")},
        {"epsilon": 3.0, "shared_noise": True},
    )
    for name, table in tables.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    sites.start({n: {"train": tmp_path / f"{n}.csv", "label": "outcome", "budget": budget} for n in tables})
    return pd.concat(tables.values())


def job(sites, top=TOP, privacy="epsilon = 3.0, statistics_epsilon = 1.0, noise_among = 3", rounds=2):
    return sites.job(f"rounds = {rounds}\n{top}", f"{LINEAR}\nprivacy = {{ {privacy} }}")


def paid(sites):
    return Ledger(sites.root / "a").history("d")


@pytest.mark.parametrize("sharing", [", noise_among = 3", ""], ids=["shared", "local"])
def test_a_job_buys_its_scales_and_categories_with_a_part_of_its_epsilon(sites, pooled, tmp_path, sharing):
    file = job(sites, privacy=f"epsilon = 3.0, statistics_epsilon = 1.0{sharing}")
    checked = cli("check", file)
    assert checked.exit_code == 0 and not paid(sites) and "2 rounds" in checked.stdout
    assert ("1.5 times the variance" if sharing else "3 times the variance") in checked.stdout
    assert cli("run", file).exit_code == 0

    age, ward = read_preprocessing(tmp_path / "hub/runs/job/model.safetensors").features
    assert age.scale == pytest.approx((pooled.age.mean(), pooled.age.std()), abs=5)
    assert {"east", "west"} <= set(ward.categories) and len(ward.categories) < 8
    assert len(paid(sites)) == 3
    assert googles(paid(sites)[:1]) == pytest.approx(1.0, abs=3 * EPSILON_ERROR)
    assert 2.95 < googles(paid(sites)) <= 3.0


def test_stats_are_within_their_stated_errors_and_are_paid_for_once_by_stats_and_run_together(sites, pooled):
    found = json.loads(cli("stats", job(sites), "--json").stdout)
    age, error = found["columns"]["age"], found["noise"]["count_error"]
    assert (
        age["mean"] == pytest.approx(pooled.age.mean(), abs=6 * age["mean_error"]) and age["mean_error"] < 0.2
    )
    assert (found["rows"], age["missing"]) == pytest.approx((6000, pooled.age.isna().sum()), abs=8 * error)
    assert found["classes"] == pytest.approx(pooled.outcome.value_counts().to_dict(), abs=6 * error)
    assert found["columns"]["ward"]["categories"]["east"] == pytest.approx(
        (pooled.ward == "east").sum(), abs=6 * error
    )
    assert f"About {found['rows']} rows" in cli("stats", job(sites)).stdout and len(paid(sites)) == 1

    file = sites.root / "hub/runs/job/statistics.json"
    whole = file.read_bytes()
    for at in (0, whole.index(b'"asked"') + 23, whole.index(b'"total"') + 11):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert_refused(cli("run", job(sites)), "statistics.json is damaged")
    file.write_text(json.dumps({key: value for key, value in json.loads(whole).items() if key != "crc32"}))
    assert cli("run", job(sites)).exit_code == 0 and len(paid(sites)) == 3


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"top": TOP.replace('classes = ["well", "ill"]', "")}, "List them in the job"),
        ({"top": TOP.replace("age =", "aeg =")}, "`aeg` in `bounds`"),
        ({"top": TOP + "scales = { age = [50, 10] }"}, "both `scales` and `bounds`"),
        ({"top": ""}, "has nothing to measure"),
        ({"privacy": "epsilon = 1.0, statistics_epsilon = 1.0"}, "below `epsilon`"),
    ],
)
def test_a_mistake_in_the_job_shows_before_anything_is_paid(sites, pooled, keys, words):
    assert_refused(cli("run", job(sites, **keys)), words)
    assert not paid(sites)


def test_a_check_and_a_run_name_the_key_that_a_budget_does_not_take(sites, pooled):
    file = job(sites, privacy='epsilon = 3.0, statistics_epsilon = 1.0, unit = "site"')
    assert 'set unit = "row"' in problems(cli("check", file))
    result = cli("run", file)
    assert result.exit_code == 1 and 'set unit = "row"' in result.output and not paid(sites)
    assert "affords 1 of the 2 rounds" in problems(
        cli("check", job(sites, privacy="noise_multiplier = 1.6, statistics_epsilon = 1.0, noise_among = 3"))
    )


def test_no_row_however_odd_moves_the_vector_by_more_than_1(tmp_path):
    cells = ["-1e18", "1e18", "0", "110", "55", "", "east"]
    lines = [f"{age},{ward},{label}" for age in cells for ward in cells for label in ("ill", "odd")]
    (tmp_path / "t.csv").write_text("age,ward,outcome\n" + "\n".join(lines))
    splits = load({"train": "t.csv", "label": "outcome", "categorical": ["age", "ward"]}, tmp_path, "d")
    options = DataOptions.checked(
        {"bounds": {"age": [0, 110]}, "candidates": {"ward": WARDS}, "classes": ["well", "ill"]}
    )
    query = BoundedQuery.of(options, shared_schema({"a": splits.schema()}, options))
    lengths = [
        np.linalg.norm(query.vector(splits.train, row, print))
        for row in torch.eye(len(lines)).double().numpy()
    ]
    assert max(lengths) == pytest.approx(1, abs=1e-12)
