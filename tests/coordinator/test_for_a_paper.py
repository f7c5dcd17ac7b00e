"""What a paper needs of a trained model: further metrics, intervals, cross-validation and survival."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from lifelines.utils import concordance_index
from pytest import approx
from sklearn import metrics
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.stats.proportion import proportion_confint

import secagg_fl as fl
from secagg_fl.data.datasets import load
from secagg_fl.data.inputs import read_inputs
from secagg_fl.model.losses import LOSSES
from secagg_fl.protocol import exact
from secagg_fl.runs.portable import read_portable
from secagg_fl.training.metrics import Counts, read_counts
from secagg_fl.worker.folds import fold_of
from tests.studies.pooled import patients, sources

FRAME = patients()


def test_the_further_metrics_and_intervals_of_two_classes():
    random = np.random.default_rng(0)
    odds = random.normal(size=400) * 2
    chance = 1 / (1 + np.exp(-odds))
    y, guess = random.random(400) < chance, odds > 0
    (counts := Counts(LOSSES["binary_cross_entropy_with_logits"])).add(
        torch.tensor(odds), torch.tensor(y * 1.0)
    )
    found, details = read_counts({name: exact.encode(value) for name, value in counts.fields().items()})
    assert found["specificity"] == approx(metrics.recall_score(~y, ~guess))
    assert found["npv"] == approx(metrics.precision_score(~y, ~guess))
    assert found["brier"] == approx(metrics.brier_score_loss(y, chance), abs=5e-4)
    assert details["intervals"]["accuracy"] == approx(
        proportion_confint((y == guess).sum(), 400, method="wilson")
    )
    wins = odds[y][:, None] > odds[~y]
    error = np.sqrt(wins.mean(1).var(ddof=1) / y.sum() + wins.mean(0).var(ddof=1) / (~y).sum())
    assert details["intervals"]["auroc"] == approx(wins.mean() + np.array([-1.96, 1.96]) * error, abs=1e-3)


def test_folds_part_the_training_rows_and_keep_a_person_together(tmp_path):
    frame = FRAME.assign(person=FRAME.index // 12)
    whole = load(sources(frame, tmp_path, group="person", test_fraction=0.2)["a"], tmp_path, "d")
    folds = [fold_of(whole, place, 5) for place in range(5)]
    assert sorted(np.concatenate([fold.test.origins for fold in folds])) == sorted(whole.train.origins)
    for train, test in folds:
        assert len(train) + len(test) == len(whole.train) and not set(train.people) & set(test.people)


@pytest.mark.slow
async def test_a_job_is_cross_validated_and_its_report_is_ready_for_a_paper(federation, tmp_path):
    datasets, out = sources(FRAME, tmp_path, test_fraction=0.25), tmp_path / "run"
    await federation.start(datasets)
    config = fl.ModelConfig(model="linear", batch_size=0, optimizer_args={"lr": 1.0})
    keys = {"folds": 3, "rounds": 2, "features": ["age", "sex"], "out": out}
    result = await federation.fit(config, **keys)

    wholes = [load(source, tmp_path, "d") for source in datasets.values()]
    for place, scores in enumerate(result.folds["folds"]):
        lines = [fold_of(whole, place, 3).test.origins for whole in wholes]
        held = pd.concat(FRAME[FRAME.site == site].iloc[own - 2] for site, own in enumerate(lines))
        held.to_csv(tmp_path / "held.csv", index=False)
        run = out / f"folds/{place + 1}-of-3"
        saved = read_portable(run, None)
        guess = saved.model(
            next(read_inputs(saved.preprocessing, tmp_path / "held.csv").batches(999))
        ).argmax(1)
        assert (scores["examples"], scores["accuracy"]) == approx(
            (len(held), (guess.numpy() == held.ill).mean())
        )
        trained_on = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])["examples"]
        assert trained_on + len(held) == result.history[0]["examples"]
    assert result.folds["mean"]["auroc"] == approx(np.mean([fold["auroc"] for fold in result.folds["folds"]]))
    assert json.loads((out / "folds.json").read_text()) == {"format": 1, **result.folds}
    page = (out / "report.html").read_text()
    assert "It predicts <b><bdi>ill</bdi></b> from <bdi>age</bdi>, <bdi>sex</bdi>" in page
    assert all(words in page for words in ("Fold 3", "95% interval", "Brier", "NPV", 'kind = "glm"'))
    assert (await federation.fit(config, **keys)).folds == result.folds
    with pytest.raises(fl.SetupError, match="`folds` would be flattered"):
        await federation.fit(config, folds=3, keep_best=True)


def test_the_loss_cox_is_the_partial_likelihood():
    risk = torch.tensor(FRAME.age.to_numpy() / 30)[:, None]
    label = torch.tensor((FRAME["T"] * (2 * FRAME.E - 1)).to_numpy())[:, None]
    expected = PHReg(FRAME["T"], FRAME[["age"]], FRAME.E, ties="breslow").loglike(np.array([1 / 30]))
    assert LOSSES["cox"].of(risk, label).item() == approx(-expected / len(FRAME))
    with pytest.raises(fl.SetupError, match="cox cannot be used with `privacy`"):
        fl.ModelConfig(model="mlp", loss="cox", privacy={"epsilon": 1.0})


@pytest.mark.slow
async def test_a_network_learns_survival(federation, tmp_path):
    datasets = {name: keys | {"test": keys["train"]} for name, keys in sources(FRAME, tmp_path).items()}
    await federation.start(datasets, policy={"studies": "any"})
    config = fl.ModelConfig(model="mlp", loss="cox", batch_size=0, epochs=10, optimizer_args={"lr": 0.3})
    keys = {"derive": {"y": "T * (2 * E - 1)"}, "label": "y", "features": ["age", "sex", "stage", "arm"]}
    result = await federation.fit(config, rounds=3, out=tmp_path / "run", **keys)

    saved, pairs, in_order = read_portable(tmp_path / "run", None), 0, 0
    for (_, own), source in zip(FRAME.groupby("site"), datasets.values(), strict=True):
        risk = saved.model(next(read_inputs(saved.preprocessing, source["train"]).batches(999))).detach()
        time, event = own["T"].to_numpy(), own.E.to_numpy() == 1
        count = (event[:, None] & ((time[:, None] < time) | ((time[:, None] == time) & ~event))).sum()
        pairs, in_order = pairs + count, in_order + count * concordance_index(time, -risk[:, 0], event)
    scores = result.history[-1]["test"]
    assert scores.keys() == {"loss", "c_index", "examples"}
    assert scores["c_index"] == approx(in_order / pairs, abs=1e-4) and scores["c_index"] > 0.65
