"""The examples' study files on the real data, against statsmodels and lifelines."""

import json
import re
import shutil
import sys

import lifelines
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from lifelines.utils import concordance_index
from pytest import approx

from tests.cli.commands import REPOSITORY, cli

DATA = REPOSITORY.parent / "shared/data"
HEART = [
    "age",
    "sex",
    "cp",
    "trestbps",
    "chol",
    "fbs",
    "restecg",
    "thalach",
    "exang",
    "oldpeak",
    "slope",
    "ca",
    "thal",
    "num",
]


def serve(name, data, folder, start, sites):
    made = shutil.ignore_patterns("local", "runs", "trust", "identity.key")
    example = shutil.copytree(REPOSITORY / "examples" / name, folder / name, ignore=made)
    start(sys.executable, "-u", example / "start_sites.py", data).wait_for("ready", children=sites)
    return example


@pytest.mark.slow
@pytest.mark.skipif(not (DATA / "heart").is_dir(), reason="needs ../shared/data/heart")
def test_the_heart_study_equals_the_pooled_rows(tmp_path, start):
    example = serve("heart", DATA / "heart", tmp_path, start, 4)
    (hasty := example / "hasty.toml").write_text(
        f"rejoin_timeout = 0\n{(example / 'study.toml').read_text()}"
    )
    (study_id,) = re.findall(r"approve FOLDER (\w+)", cli("study", hasty).stderr)
    for folder in (example / "local").iterdir():
        assert "logistic regression of disease" in cli("approve", folder).stdout
        assert cli("approve", folder, study_id).exit_code == 0
    found = json.loads(cli("study", example / "study.toml", "--json").stdout)

    rows = pd.concat(pd.read_csv(file, names=HEART, na_values="?") for file in DATA.glob("heart/*.data"))
    rows = rows.assign(disease=(rows.num > 0).astype(int), cp=rows.cp.astype(int)).reset_index()
    fit = smf.logit("disease ~ age + sex + C(cp) + thalach + exang + oldpeak", rows).fit(disp=0)
    for key, expected in {"estimate": fit.params, "se": fit.bse, "p": fit.pvalues}.items():
        assert {name: term[key] for name, term in found["risk"]["terms"].items()} == approx(dict(expected))
    assert found["baseline"]["groups"] == {"all": 920, "0": 411, "1": 509}
    ours = found["baseline"]["columns"]["thalach"]["groups"]["1"]
    expected = rows.thalach[rows.disease == 1].describe()[["count", "mean", "std", "25%", "50%", "75%"]]
    assert [ours[key] for key in ("n", "mean", "sd", "q1", "median", "q3")] == approx(expected.tolist())


@pytest.mark.slow
@pytest.mark.skipif(not (DATA / "tcga-brca").is_dir(), reason="needs ../shared/data/tcga-brca")
def test_the_tcga_study_equals_lifelines_and_ranks_the_test_rows(tmp_path, start):
    example = serve("tcga", DATA / "tcga-brca/brca.csv", tmp_path, start, 6)
    found = json.loads(cli("study", example / "study.toml", "--json").stdout)["hazard"]

    rows = pd.read_csv(DATA / "tcga-brca/brca.csv")
    train, test = (rows[rows.split == split].drop(columns="split") for split in ("train", "test"))
    options = {"precision": 1e-12, "r_precision": 1e-16}
    fit = lifelines.CoxPHFitter(penalizer=0.01).fit(train, "T", "E", strata="region", fit_options=options)
    for key, expected in {"estimate": fit.params_, "se": fit.standard_errors_}.items():
        ours = [found["terms"][name.lower()][key] for name in expected.index]
        assert ours == approx(expected.tolist(), abs=1e-5)
    assert found["concordance"] == approx(fit.concordance_index_) and found["test_concordance"] > 0.8
    assert (
        cli(
            "predict", example / "runs/study", example / "local/test.csv", "--out", tmp_path / "p.csv"
        ).exit_code
        == 0
    )
    assert concordance_index(test["T"], -pd.read_csv(tmp_path / "p.csv").linear_predictor, test.E) >= 0.84
