import csv
import io
import os

import numpy as np
import pandas as pd
import pytest
import torch

import secagg_fl as fl
from secagg_fl.data.preprocessing import Feature, is_far
from tests.cli.commands import assert_refused, cli
from tests.cli.sites import Sites
from tests.data.samples import config, inputs_by_hand, patients, saved, three_tables
from tests.federation import linear, rows


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Each run's folder lies in it. The sites have gone."""
    sites = Sites(root := tmp_path_factory.mktemp("trained"))

    def fit(name, config, **settings):
        sites.do(sites.federation.fit(config, out=root / name, **settings))

    try:
        sites.start(three_tables(root, test_fraction=0.0))
        fit("classes", config(), classes={"=ill": ["ill"], "well": ["well"]}, keep_best=True, monitor="loss")
        (root / "a/runs").rename(root / "copies")
        fit("logit", config(loss="binary_cross_entropy_with_logits"))
        for n, name in enumerate("abc"):
            sites.restart(name, saved(patients(n).assign(outcome=lambda t: -1000 - t.age), root / "r.csv"))
        fit("value", config(loss="mse_loss", lr=0.1))
        for name in "abc":
            sites.restart(name, rows(9))
        fit("arrays", config(linear()))
    finally:
        sites.close()
    return root


@pytest.fixture
def new(tmp_path):
    table = patients(8, 12)
    table.iloc[:, ::-1].to_csv(tmp_path / "new.csv", index=False, sep=";", decimal=",")
    return tmp_path / "new.csv"


def outputs_by_hand(run):
    x = inputs_by_hand(patients(8, 12), pd.concat(map(patients, range(3))))
    return fl.load(run)(torch.tensor(x)).detach()


def predicted(*arguments):
    result = cli("predict", *arguments)
    assert result.exit_code == 0, result.output
    return pd.read_csv(io.StringIO(result.stdout))


def test_classes_and_probabilities_from_any_copy_of_the_run(trained, new, tmp_path):
    table, chances = predicted(trained / "classes", new), outputs_by_hand(trained / "classes").softmax(1)
    assert list(table)[:5] == ["line", "outcome", "prediction", "probability_=ill", "probability_well"]
    assert table.iloc[:, 3:5].to_numpy() == pytest.approx(chances.numpy(), abs=1e-6)
    assert table.prediction.tolist() == [["'=ill", "well"][n] for n in chances.argmax(1)]
    assert table.line.tolist() == list(range(2, 14))
    for run in (*(trained / "copies").iterdir(), trained / "classes/best.safetensors"):
        assert cli("predict", run, new, "--out", tmp_path / "out.csv").exit_code == 0
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.csv"), table)


def test_one_logit_a_value_and_arrays(trained, new, tmp_path):
    chance = outputs_by_hand(trained / "logit").sigmoid().flatten().numpy()
    table = predicted(trained / "logit", new)
    assert table.probability_well.to_numpy() == pytest.approx(chance, abs=1e-6)
    assert table.prediction.tolist() == np.where(chance > 0.5, "well", "ill").tolist()

    values = predicted(trained / "value", new).prediction.to_numpy()
    assert (
        values == pytest.approx(outputs_by_hand(trained / "value").flatten().numpy()) and values.max() < -900
    )

    x = np.arange(5 * 257).reshape(-1, 5) % 7  # whole numbers, and a last batch of one
    np.savez(tmp_path / "x.npz", x=x)
    best = fl.load(trained / "arrays")(torch.tensor(x).float()).argmax(1)
    assert predicted(trained / "arrays", tmp_path / "x.npz").prediction.tolist() == best.tolist()
    np.savez(tmp_path / "x.npz", x=x[:, :4])
    assert_refused(cli("predict", trained / "arrays", tmp_path / "x.npz"), "cannot take", "[4]")


def test_each_row_shows_its_inputs_that_are_filled_in_or_far_outside(trained, tmp_path):
    lines = ["a,50,1,east", "b,,,", "c,600,1,east", ",,,", "d,-999,-999,annex", "e,0,0,east"]
    (file := tmp_path / "new.csv").write_text("\n".join(["inputs_filled_in,age,dose,ward", *lines]))
    table = predicted(trained / "classes", file)
    assert list(table)[-2:] == ["_inputs_filled_in", "inputs_far_outside"]
    assert table.inputs_filled_in.tolist() == [*"abcde"]
    assert table.iloc[:, -2:].to_numpy().T.tolist() == [[0, 3, 0, 1, 0], [0, 0, 1, 2, 0]]
    warnings = cli("predict", trained / "classes", file).stderr
    for part in ("lines 4, 6: `age` is over 5", "line 3: every input is filled in", "line 5: empty"):
        assert part in warnings

    table = predicted(
        trained / "classes", file, "--missing", "-999", "--missing", "Dose=0", "--missing", "<=5"
    )
    assert table.iloc[:, -2:].to_numpy().T.tolist() == [[0, 3, 0, 3, 1], [0, 0, 1, 0, 0]]
    assert_refused(cli("predict", trained / "classes", file, "--missing", "dosis=0"), "dosis", "--missing")


@pytest.mark.parametrize("answers", [(0, 1), (2, 1), (-1, 1)])
def test_the_rare_answer_to_a_yes_or_no_is_not_far_outside(answers):
    column = np.repeat(answers, (990, 10))
    feature = Feature(name="pacemaker", scale=(float(column.mean()), float(column.std())))
    assert is_far(np.array([*answers, 9, np.nan]), feature).tolist() == [False, False, True, False]


def test_the_advice_on_rows_that_are_no_records_is_a_flag(trained, new):
    expected = cli("predict", trained / "classes", new).stdout
    new.write_text(f"{new.read_text()}\n(12 rows affected)\nSource: our own registry\n")
    assert_refused(cli("predict", trained / "classes", new), "set --skip-rows 15-16.")
    assert cli("predict", trained / "classes", new, "--skip-rows", "15-16").stdout == expected


class ByName(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(5, 3)

    def forward(self, features):
        return self.head(features)


def test_a_tables_flag_beside_named_arrays_is_said_to_do_nothing(tmp_path):
    sites, model = Sites(tmp_path), ByName()
    try:
        sites.start({name: rows(9) for name in "abc"})
        sites.do(sites.federation.fit(config(model), out=tmp_path / "run"))
    finally:
        sites.close()
    np.savez(tmp_path / "new.npz", features=np.ones((2, 5), np.float32))
    result = cli("predict", tmp_path / "run", tmp_path / "new.npz", "--sheet", "one")
    assert result.exit_code == 0 and len(result.stdout.splitlines()) == 3
    assert "--sheet has no effect" in result.stderr


def test_no_cell_becomes_a_formula(trained, tmp_path):
    notes = [
        "=1+1",
        "+A1",
        "-2+3",
        "@SUM(A1)",
        " =1",
        "\t=1",
        "a;=1",
        "\uff1d1",
        "-5",
        "-1e-3",
        "\x1b[2J",
        "a-b",
    ]
    patients(8, 12).assign(**{"=cmd()": notes, "prediction": "mine"}).to_csv(tmp_path / "t.csv", index=False)
    header, *lines = csv.reader(io.StringIO(cli("predict", trained / "classes", tmp_path / "t.csv").stdout))
    assert header[2:5] == ["'=cmd()", "_prediction", "prediction"]
    assert [line[2] for line in lines] == [
        *("'=1+1", "'+A1", "'-2+3", "'@SUM(A1)", "'=1", "\\t=1", "a;'=1", "'\uff1d1"),
        *("-5", "-1e-3", "\\x1b[2J", "a-b"),
    ]


def test_mistakes_lose_nothing(trained, new, tmp_path):
    run, before = trained / "classes", new.read_bytes()
    os.link(new, tmp_path / "same.csv")
    for out, why in [
        (new, "to be read"),
        ("same.csv", "to be read"),
        ("x.key", ".csv"),
        ("no/x.csv", "exist"),
    ]:
        assert_refused(cli("predict", run, new, "--out", tmp_path / out), why)
    assert_refused(cli("predict", tmp_path, new), "does not exist")
    patients(8).drop(columns="dose").to_csv(tmp_path / "lacking.csv", index=False)
    assert_refused(cli("predict", run, tmp_path / "lacking.csv", "--out", new), "lacks `dose`")
    assert new.read_bytes() == before

    patients(8, 12).to_csv(tmp_path / "bare.csv", index=False, header=False, na_rep="-999")
    assert_refused(cli("predict", run, tmp_path / "bare.csv"), "list them in --columns")
    bare = predicted(run, tmp_path / "bare.csv", "--columns", "age, dose,ward,outcome", "--missing", "-999")
    assert bare.probability_well.tolist() == predicted(run, new).probability_well.tolist()
