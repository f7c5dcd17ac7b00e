"""Jobs that choose rows and columns, against the same jobs on files that pandas has cut."""

import asyncio
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
import torch

import secagg_fl as fl
from secagg_fl.local import make_members
from tests.cli.commands import cli
from tests.federation import HUB, told
from tests.strategies.plain import vector

SELECTION = {
    "where": "age >= 40 and sex == 'female'",
    "derive": {"bmi": "weight / height ** 2", "died": "status == 'dead'"},
    "features": ["age", "chol", "bmi"],
    "label": "died",
}
ANY = {"studies": "any"}


def patients(seed, count=120):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": random.integers(20, 90, count),
            "sex": random.choice(["female", "male"], count),
            "weight": random.integers(50, 110, count),
            "height": random.integers(150, 195, count) / 100,
            "chol": np.where(random.random(count) < 0.2, np.nan, random.integers(150, 300, count)),
            "hiv": random.integers(2, size=count),
        }
    )
    return table.assign(status=np.where(table.age + random.normal(0, 15, count) > 65, "dead", "alive"))


TABLES = {name: patients(seed) for seed, name in enumerate("abc")}


def cut(table):
    table = table.query(SELECTION["where"])
    return table.assign(bmi=table.weight / table.height**2, died=(table.status == "dead") * 1)[
        [*SELECTION["features"], "died"]
    ]


def config(**keys):
    return fl.ModelConfig("linear", **{"optimizer_args": {"lr": 0.5}, "batch_size": 0} | keys)


async def start(federation, tables=TABLES, policy=ANY, cutter=cut, **keys):
    """The dataset "d" has no label, and "cut" holds what the selection should leave."""
    make_members(federation.root, [HUB, *tables])
    for name, table in tables.items():
        table.to_csv(whole := federation.root / name / "whole.csv", index=False)
        cutter(table).to_csv(part := federation.root / name / "cut.csv", index=False)
        datasets = {"d": {"train": whole, "ignore": ["hiv"], **keys}, "cut": {"train": part, "label": "died"}}
        await federation.add(name, None, datasets=datasets, policy=policy)


@pytest.mark.compared
@pytest.mark.parametrize("missing", ["mean", "complete"])
async def test_it_gives_the_model_of_the_cut_files_and_says_what_it_left_out(federation, tmp_path, missing):
    cutter = cut if missing == "mean" else lambda table: cut(table).dropna()
    await start(federation, cutter=cutter)
    patients(9).to_csv(held := tmp_path / "held.csv", index=False)

    result = await federation.fit(
        config(), rounds=3, missing_inputs=missing, holdout=held, out=tmp_path / "r", **SELECTION
    )

    expected = await federation.fit(config(), rounds=3, dataset="cut")
    torch.testing.assert_close(vector(result.model), vector(expected.model))
    pooled, counted = pd.concat(TABLES.values()), result.history[0]["rows"]["train"]
    assert (counted["read"], counted["used"]) == (360, len(cutter(pooled)))
    assert counted["left_out"]["not_selected"] == 360 - len(cut(pooled))
    gaps = counted["missing"]["chol"] if missing == "mean" else counted["left_out"]["incomplete"]
    assert gaps == cut(pooled).chol.isna().sum() > 0
    assert result.history[0]["holdout"]["examples"] == len(cutter(patients(9))) and told(result) == ""
    report = (tmp_path / "r/report.html").read_text()
    assert "age &gt;= 40 and sex" in report and ("complete rows only" in report) == (missing == "complete")


async def test_predict_derives_the_columns_and_marks_what_is_missing(federation, tmp_path):
    await start(federation)
    keys = SELECTION | {"missing_inputs": "indicator", "out": tmp_path / "r"}
    model = (await federation.fit(config(), rounds=2, **keys)).model
    (new := patients(9, 12).drop(columns="status")).to_csv(tmp_path / "new.csv", index=False)

    printed = cli("predict", tmp_path / "r", tmp_path / "new.csv")

    pooled = cut(pd.concat(TABLES.values()))[columns := ["age", "bmi", "chol"]]
    x = (new.assign(bmi=new.weight / new.height**2)[columns] - pooled.mean()) / pooled.std(ddof=0)
    x = torch.tensor(x.fillna(0).assign(gap=new.chol.isna() * 1.0).to_numpy()).float()
    found = pd.read_csv(io.StringIO(printed.stdout))
    assert new.chol.isna().any() and list(found.probability_1) == pytest.approx(
        model(x).softmax(1)[:, 1].tolist(), abs=1e-5
    )
    assert re.search(
        r"lines? \d.*: the model was trained only on rows where `age` is at least 40", printed.stderr
    )
    new.drop(columns="sex").to_csv(tmp_path / "new.csv", index=False)
    without = cli("predict", tmp_path / "r", tmp_path / "new.csv")
    assert without.stdout == printed.stdout and "trained only on rows where" in without.stderr


async def test_a_where_that_leaves_out_nothing_and_a_feature_made_of_the_label_are_told(federation):
    await start(federation)
    keys = {"derive": {"lives": "status == 'alive'"}, "features": ["age", "lives"]}
    result = await federation.fit(config(), label="status", where="sex != 'M'", **keys)
    assert "`where` leaves out no row" in told(result)
    assert re.findall(r"feature `(\w+)` comes from the same columns", told(result)) == ["lives"]


async def test_the_default_features_never_hold_what_the_label_comes_from(federation, tmp_path):
    await start(federation)
    derive = {"died": "status == 'dead'", "alive": "not died", "band": "bands(age, [40, 200])"}
    await federation.fit(config(), derive=derive, label="died", out=tmp_path / "r")
    features = json.loads((tmp_path / "r/run.json").read_text())["recipe"]["features"]
    assert [feature["name"] for feature in features] == ["age", "band", "chol", "height", "sex", "weight"]
    assert features[1]["categories"] == ["under 40", "40 to under 200", "200 or more"]


async def test_the_test_split_does_not_depend_on_the_job(federation):
    await start(federation, test_fraction=0.3, keep=["chol"])
    jobs = [{"label": "status", "features": ["age"]}, {"label": "sex"}, {"label": "sex", "where": "age > 0"}]
    counts = {(await federation.fit(config(), **keys)).history[0]["test"]["examples"] for keys in jobs}
    halves = [await federation.fit(config(), label="sex", where=f"age {sign} 55") for sign in ("<", ">=")]
    assert counts == {sum(result.history[0]["test"]["examples"] for result in halves)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"where": "agee > 40"}, "column `agee` in `where`; did you mean `age`"),
        ({"where": "hiv == 1"}, "unknown column `hiv`"),
        ({"derive": {"x": "hiv"}, "features": ["x"]}, "unknown column `hiv` in `derive.x`"),
        ({"features": ["hiv"]}, "unknown column `hiv` in `features`"),
        ({"label": "hiv"}, "unknown column `hiv` in `label`"),
        ({"features": ["status"]}, "has the label"),
        ({"where": "age + 1"}, "`where` needs a condition"),
        ({"where": "sex == 1"}, "its column sex and what the job compares it with are not both"),
        ({"where": "sex == female"}, "Put text in 'quotes'"),
        ({"where": "age = 1"}, "Compare with =="),
        ({"label": None}, "no label of their own"),
    ],
)
async def test_a_mistake_is_named_before_any_column_is_summed(federation, keys, message):
    await start(federation)
    with pytest.raises(fl.SetupError, match=message):
        await federation.fit(config(), **{"label": "status"} | keys)
    assert '"survey"' not in (federation.root / "a/audit.jsonl").read_text()


async def test_a_site_holds_a_selection_against_its_columns_itself(federation, monkeypatch):
    await start(federation)
    monkeypatch.setattr("secagg_fl.coordinator.fit.job.propose_selection", lambda _: asyncio.sleep(0))
    with pytest.raises(fl.JobError, match="its columns or shapes are not the job's"):
        await federation.fit(config(), label="status", features=["hiv"])


async def test_by_default_a_study_waits_for_each_operator(federation, capsys):
    await start(federation, policy={}, label="status")
    await federation.fit(config(), features=["age"], label="status")  # that needs no approval
    with pytest.raises(fl.JobError, match="approve this study"):
        await federation.fit(config(), rejoin_timeout=0, **SELECTION)

    job = asyncio.create_task(
        federation.fit(config(), purpose="Deaths\nRows: all", rejoin_timeout=60, **SELECTION)
    )
    while len(list(federation.root.glob("*/approvals/pending/*"))) < 6:
        await asyncio.sleep(0.05)
    shown = cli("approve", federation.root / "a").stdout.split("waiting")[-1]
    assert [line.strip() for line in shown.splitlines()[1:10]] == [
        "A study, asked for by: hub",
        'Dataset: "d"',
        r"Purpose, as the coordinator states it: Deaths\nRows: all",
        'Rows: those where `age` is at least 40 and `sex` is "female"',
        "Outcome: `died`",
        "Inputs: `age`, `bmi`, `chol`",
        "Worked out: `bmi` is `weight` divided by (`height` to the power of 2)",
        'Worked out: `died` is `status` is "dead"',
        "So it reads these columns: `age`, `chol`, `height`, `sex`, `status`, `weight`",
    ]
    for name in "abc":
        assert not job.done()
        cli("approve", federation.root / name, re.search(r"\w{16}", shown)[0])
    assert len((await job).history[0]["workers"]) == 3
    with pytest.raises(fl.JobError, match="approve this study"):
        await federation.fit(
            config(), purpose="Deaths\nRows: all", rejoin_timeout=0, **SELECTION | {"where": "age > 40"}
        )


async def test_a_site_may_decline_all_studies(federation):
    await start(federation, policy={"studies": "none"}, label="status")
    with pytest.raises(fl.JobError, match='studies = "none"'):
        await federation.fit(config(), label="sex")
    assert not (federation.root / "a/approvals").exists()


@pytest.mark.parametrize(
    ("rows", "is_taken"), [(0, False), (9, False), (10, True), (110, True), (111, False), (120, True)]
)
async def test_too_few_rows_in_or_out_are_declined(federation, rows, is_taken):
    tables = {name: table.assign(rank=-1) for name, table in TABLES.items()}
    await start(federation, tables | {"d": patients(4).assign(rank=np.arange(120))}, keep=["rank"])
    result = await federation.fit(config(), label="status", features=["age"], where=f"rank < {rows}")
    assert ("d" in result.history[0]["workers"]) == is_taken
    assert ("d: the selection would leave" in told(result)) != is_taken


@pytest.mark.parametrize("privacy", [{}, {"noise_among": 3}, {"unit": "person"}, {"unit": "site"}])
@pytest.mark.parametrize("where", ["age > 500", "age == 44 and sex == 1", "age >= 60"])
async def test_under_a_budget_no_selection_is_declined_and_the_other_rows_count_as_zero(
    federation, where, privacy
):
    unit = privacy.get("unit", "row")
    budget = {"epsilon": 1e15, "delta": 1e-5, "unit": unit, "shared_noise": "noise_among" in privacy}
    tables = {name: table.assign(patient=np.arange(120)) for name, table in TABLES.items()}
    await start(federation, tables, budget=budget, group="patient")
    (model := torch.nn.Linear(1, 2)).load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.zeros(2)})
    noise = privacy | {"noise_multiplier": 1e-3, "max_grad_norm": 5.0}
    keys = {"features": ["age"], "label": "status", "classes": ["alive", "dead"], "scales": {"age": [55, 20]}}

    result = await federation.fit(
        fl.ModelConfig(model, batch_size=0, optimizer_args={"lr": 1}, privacy=noise), where=where, **keys
    )

    (record,), pooled = result.history, pd.concat(TABLES.values())
    assert len(record["workers"]) == 3 and record.get("examples", 360) == 360
    chosen = pooled.query(where)
    if unit != "site":
        step = ((chosen.status == "dead") - 0.5).sum() / 360
        assert result.model.bias[1].item() == pytest.approx(step, abs=1e-3)


@pytest.mark.parametrize("scale", [[1e-200, 1], [1e300, 1e-300], [5e-324, 1e308]])
async def test_under_a_budget_no_scale_makes_a_site_fail_for_its_rows(federation, scale):
    await start(federation, budget={"epsilon": 100, "delta": 1e-5})
    keys = {"features": ["age"], "label": "status", "classes": ["alive", "dead"], "scales": {"age": scale}}
    for where in ("age > 500", "age > 50"):
        result = await federation.fit(config(privacy={"noise_multiplier": 1.0}), where=where, **keys)
        assert len(result.history[0]["workers"]) == 3


async def test_another_selection_is_another_job(federation, tmp_path):
    await start(federation)
    await federation.fit(config(), out=tmp_path / "r", **SELECTION)
    assert (
        len((await federation.fit(config(), rounds=2, out=tmp_path / "r", purpose="x", **SELECTION)).history)
        == 2
    )
    with pytest.raises(fl.SetupError, match="`where` was"):
        await federation.fit(config(), rounds=3, out=tmp_path / "r", **SELECTION | {"where": "age > 50"})


async def test_one_bad_dataset_does_not_stop_the_others(federation, logs):
    await start(federation, rename={"nothing": "x"})
    assert "dataset d is not served" in logs.of("a") and "`nothing` in `rename`" in logs.of("a")
    assert len((await federation.fit(config(), dataset="cut")).history[0]["workers"]) == 3
    with pytest.raises(fl.JobError, match="that it could read"):
        await federation.fit(config(), label="status")
