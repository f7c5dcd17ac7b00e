"""Each format, as its own library writes it, gives the rows of a clean CSV file."""

import datetime
import gzip

import numpy as np
import pandas as pd
import pytest
import torch

import secagg_fl as fl
from secagg_fl.data.datasets import load
from secagg_fl.data.inputs import read_inputs, read_labelled
from tests.cli.commands import cli
from tests.data.samples import config, patients, saved, three_tables
from tests.data.sites import contents, preprocessing_of
from tests.data.test_database import in_sqlite

pyreadstat = pytest.importorskip("pyreadstat")
pytest.importorskip("pyarrow")

TABLE = patients(0)
WARDS, OUTCOMES = {1: "Zürich", 2: "east"}, {0: "well", 1: "ill"}


def read(folder, train, **keys):
    return load({"train": train, "label": "outcome", "test_fraction": 0.25, **keys}, folder, "d")


@pytest.fixture
def clean(tmp_path):
    return read(tmp_path, saved(TABLE, tmp_path / "clean.csv")["train"])


def write_spss(table, path, **more):
    coded = table.assign(ward=1 + (table.ward == "east"), outcome=(table.outcome == "ill") * 1)
    pyreadstat.write_sav(
        coded.fillna({"dose": 99}),
        path,
        variable_value_labels={"ward": WARDS, "outcome": OUTCOMES, "dose": {99: "not asked"}},
        missing_ranges={"dose": [{"lo": 90, "hi": 99}]},
        **more,
    )


def write_stata(table, path):
    """By pandas, which shares no code with the reader. Stata's usual type for a number is float32."""
    table.astype({"ward": "category", "dose": "float32"}).to_stata(path, write_index=False, version=118)


WRITERS = {
    "t.sav": write_spss,
    "t.zsav": lambda table, path: write_spss(table, path, compress=True),
    "T.DTA": write_stata,
    "t.xpt": pyreadstat.write_xport,
    "t.csv.gz": lambda table, path: table.to_csv(path, index=False),
    "de.csv.gz": lambda table, path: table.to_csv(path, index=False, sep=";", decimal=",", encoding="cp1252"),
    "t.parquet": lambda table, path: table.astype({"ward": "category"}).to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_serves_training_prediction_and_holdout(tmp_path, clean, name):
    WRITERS[name](TABLE, tmp_path / name)
    assert contents(read(tmp_path, name)) == contents(clean)
    preprocessing = preprocessing_of(clean)
    x, y = read_labelled(preprocessing, tmp_path / "clean.csv").tensors
    assert torch.equal(next(read_inputs(preprocessing, tmp_path / name).batches(99)), x)
    assert all(map(torch.equal, read_labelled(preprocessing, tmp_path / name).tensors, (x, y)))


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_passes_the_same_rules_and_is_refused_if_cut_short(tmp_path, name):
    WRITERS[name](TABLE.assign(mrn=range(len(TABLE))), file := tmp_path / name)
    with pytest.raises(fl.SetupError, match="`mrn` looks like an identifier"):
        read(tmp_path, name)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 4 // 5 + 3])
    with pytest.raises(fl.SetupError, match=r"cannot read .*whole"):
        read(tmp_path, name, ignore="mrn")


def test_a_scale_with_labels_only_at_its_ends_needs_a_choice(tmp_path):
    pain = np.arange(len(TABLE)) % 11
    labels = {"pain": {0: "none", 10: "worst"}}
    pyreadstat.write_sav(TABLE.assign(pain=pain), tmp_path / "t.sav", variable_value_labels=labels)

    def column(**keys):
        return read(tmp_path, "t.sav", test_fraction=0, **keys).train.columns.get("pain")

    with pytest.raises(fl.SetupError, match=r'`pain` \(0 is "none", 10 is .*keep_codes = \["pain"\]'):
        column()
    assert column(keep_codes="pain").numbers.tolist() == pain.tolist()
    assert column(categorical="pain").keyed()[1] == ["none", "worst", *"123456789"]
    without_ends = column(missing={"pain": [0, "worst"]}).numbers
    np.testing.assert_array_equal(without_ends, np.where(pain % 10, pain, np.nan))
    assert column(ignore="pain") is None


def test_statas_own_missing_values_and_dates(tmp_path):
    days = [datetime.date(2024, 2, 29), None, datetime.date(1950, 1, 2)]
    table = pd.DataFrame({"x": [1.5, "a", 2.5], "seen": days, "outcome": [0, 1, 0]})
    pyreadstat.write_dta(table, tmp_path / "t.dta", missing_user_values={"x": ["a"]})
    columns = read(tmp_path, "t.dta", dates="seen", test_fraction=0).train.columns
    np.testing.assert_array_equal(columns["x"].numbers, [1.5, np.nan, 2.5])
    np.testing.assert_array_equal(columns["seen"].numbers, [19782, np.nan, -7304])


def test_a_partitioned_folder_has_the_column_of_its_subfolders(tmp_path):
    TABLE.to_parquet(tmp_path / "export", partition_cols=["ward"])
    (tmp_path / "export/_SUCCESS").touch()
    saved(TABLE.sort_values("ward", kind="stable", key=lambda ward: ward == "east"), tmp_path / "t.csv")
    assert contents(read(tmp_path, "export")) == contents(read(tmp_path, "t.csv"))

    TABLE.drop(columns=["ward", "dose"]).to_parquet(tmp_path / "export/ward=east/older.parquet")
    with pytest.raises(fl.SetupError, match=r"older\.parquet lacks `dose`"):
        read(tmp_path, "export")


def test_files_of_any_formats_and_sheets_are_stacked(tmp_path, clean):
    WRITERS["de.csv.gz"](TABLE[:20].iloc[:, ::-1], tmp_path / "part [1].csv.gz")
    write_spss(TABLE[20:30].assign(note="x"), tmp_path / "part [2].sav")
    with pd.ExcelWriter(tmp_path / "part [3].xlsx") as book:
        for name, rows in {"May": TABLE[30:45], "old": TABLE, "June": TABLE[45:]}.items():
            rows.to_excel(book, sheet_name=name, index=False)
    (tmp_path / "~$part [3].xlsx").touch()
    keys = {"sheet": ["may", "June"], "ignore": "note"}
    for files in ("*part [*", sorted(tmp_path.glob("part*"))):
        stacked = read(tmp_path, files, **keys)
        assert contents(stacked) == contents(clean)
    assert stacked.faults() == []
    assert 'followed by part [2].sav (SPSS), part [3].xlsx (sheet "May"' in stacked.summary()
    assert len(read_labelled(preprocessing_of(clean), {"test": files, **keys})) == len(TABLE)
    with pytest.raises(fl.SetupError, match=r"gz lacks `note`, which another file or sheet has"):
        read(tmp_path, files, sheet=keys["sheet"])


def test_a_stack_decides_each_columns_kind_once_and_names_the_file_of_a_row(tmp_path):
    (tmp_path / "a.csv").write_text("drug,x,outcome\nnone,1,0\nnone,2,1\n")
    (tmp_path / "b.csv").write_text("drug,x,outcome\nstatin,3,0\nstatin,4,\nstatin,5,1\n")
    both = read(tmp_path, ["a.csv", "b.csv"], test_fraction=0)
    assert both.train.columns["drug"].keyed()[0].tolist() == [0, 0, 1, 1]
    assert "b.csv, line 3: left out" in both.notes[0]
    (tmp_path / "c.csv").write_text("drug,x,outcome\nnone,high,1\n")
    with pytest.raises(fl.SetupError, match=r'c\.csv, line 2: `x` holds numbers, but here "high"'):
        read(tmp_path, "*.csv")


def test_skip_rows_names_one_file_of_a_stack(tmp_path, clean):
    saved(TABLE[:20], tmp_path / "a.csv")
    saved(TABLE[20:], tmp_path / "b.csv")
    with (tmp_path / "a.csv").open("a") as file:
        file.write(f"Total,{TABLE.dose[:20].sum():.2f},,\n")
    with pytest.raises(fl.SetupError, match=r'skip_rows = \["a.csv:22"\]'):
        read(tmp_path, ["a.csv", "b.csv"])
    assert contents(read(tmp_path, ["a.csv", "b.csv"], skip_rows=["a.csv:22"])) == contents(clean)


@pytest.mark.parametrize(
    ("train", "keys", "cause"),
    [
        (["a.csv", "./a.csv"], {}, "names a file twice"),
        (["a.csv", "b.npz"], {}, "only tables can be stacked"),
        (["a.csv", "gone.csv"], {}, r"gone\.csv does not exist"),
        ("*.sav", {}, "no file matches"),
        ("a.csv", {"skip_rows": ["b.csv:2"]}, "names no file or sheet"),
        ("a.csv", {"sheet": ["x", "X"]}, "lists a sheet twice"),
        ("b.csv.gz", {}, r"really is a \.gz file"),
        ("c.csv.gz", {}, "line 3 has 3 cells"),
    ],
)
def test_mistakes(tmp_path, train, keys, cause):
    for name in ("a.csv", "b.csv.gz"):
        (tmp_path / name).write_text("x,outcome\n1,0\n")
    (tmp_path / "c.csv.gz").write_bytes(gzip.compress(b"x,outcome\n1,0\n1,2,3\n4,1\n"))
    with pytest.raises(fl.SetupError, match=cause):
        read(tmp_path, train, **keys)


@pytest.mark.slow
async def test_spss_stata_and_a_database_give_the_model_of_clean_files(federation, tmp_path):
    await federation.start(three_tables(tmp_path, test_fraction=0.25))
    expected = await federation.fit(config("mlp", 0.1, batch_size=16), rounds=2)
    write_spss(patients(0), tmp_path / "a.sav")
    write_stata(patients(1), tmp_path / "b.dta")
    database = in_sqlite(patients(2), tmp_path / "c.db")
    sources = {
        "a": {"train": str(tmp_path / "a.sav")},
        "b": {"train": str(tmp_path / "b.dta")},
        "c": database,
    }
    for name, source in sources.items():
        await federation.stop(name)
        await federation.add(name, {**source, "label": "outcome", "test_fraction": 0.25})
    run = tmp_path / "run"
    result = await federation.fit(config("mlp", 0.1, batch_size=16), rounds=2, holdout=database, out=run)
    torch.testing.assert_close(result.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert result.history[-1]["holdout"]["examples"] == 60

    (tmp_path / "new.sql").write_text(database["query"])
    tables = (
        cli("predict", run, tmp_path / "new.sql", "--url", database["url"]),
        cli("predict", run, tmp_path / "c.csv"),
    )
    first, second = ([line.partition(",")[2] for line in each.stdout.splitlines()] for each in tables)
    assert first == second and len(first) == 61
