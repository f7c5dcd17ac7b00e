"""A table means the same however it was saved, and what is in doubt is refused with its line."""

import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

import secagg_fl as fl
from secagg_fl.data.datasets import load
from tests.data.sites import HEADER, as_text, patients, preprocessing_of, site

ROWS = patients()
CLEAN = as_text(ROWS)
TEST_LINES = [
    7,
    12,
    17,
    19,
    22,
    23,
    24,
    28,
    29,
    32,
    34,
    40,
]  # pinned: a change would move rows that were trained on into tests
GERMAN = as_text(ROWS, separator=";", decimal=",")
FORMS = {
    "semicolons and decimal commas": GERMAN,
    "tabs and decimal commas": as_text(ROWS, separator="\t", decimal=","),
    "semicolons and points": as_text(ROWS, separator=";"),
    "spaces": pd.DataFrame(ROWS, columns=HEADER).to_csv(index=False, sep=" ", na_rep="NA"),
    "padded": as_text(ROWS, separator=" , "),
    "quoted decimal commas": pd.DataFrame(ROWS, columns=HEADER).to_csv(index=False, decimal=","),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "title": "sep=;\nStudy 7, outcome;;;\noutcome\n;;;\n" + GERMAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "header in capitals": as_text(ROWS, [" Age", "DOSE ", "Ward\u00a0", "Outcome"]),
    "question marks": as_text(ROWS, gap="?"),
    "NA": as_text(ROWS, gap="NA"),
    "dashes": as_text(ROWS, gap="-"),
    "whole numbers as floats": as_text([[float(row[0]), *row[1:]] for row in ROWS]),
    "case 21, columns in another order": as_text([row[::-1] for row in ROWS], HEADER[::-1]),
}


def outcome(splits):
    preprocessing = preprocessing_of(splits)
    return preprocessing, [
        tensor.numpy().tobytes() for part in splits.prepared(preprocessing) for tensor in part.tensors
    ]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return outcome(site(tmp_path_factory.mktemp("clean"), CLEAN, test_fraction=0.25))


def test_a_clean_file_gives_what_pandas_does(tmp_path):
    splits = site(tmp_path, CLEAN)
    x, y = splits.prepared(preprocessing_of(splits)).train.tensors
    frame = pd.read_csv(tmp_path / "t.csv")
    numbers = frame[["age", "dose"]]
    expected = np.hstack(
        [((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0), pd.get_dummies(frame.ward.str.lower())]
    )
    torch.testing.assert_close(x, torch.tensor(expected.astype(np.float32)))
    assert y.tolist() == (frame.outcome == "well").tolist()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bits(tmp_path, clean, form):
    assert outcome(site(tmp_path, FORMS[form], test_fraction=0.25)) == clean


@pytest.mark.parametrize("top", ["", "Our patients\n\n", "AGE,dose,ward,outcome\n"])
def test_names_may_come_from_the_settings(tmp_path, clean, top):
    text = top + as_text(ROWS, None)
    assert outcome(site(tmp_path, text, "t.data", columns=HEADER, test_fraction=0.25)) == clean


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path.read_bytes()


def test_workbooks(tmp_path, clean):
    table = [["Study 7"], [], *([None, *row] for row in [HEADER, *ROWS])]
    data = workbook(tmp_path / "b.xlsx", about=[["Notes"]], new=table)
    assert outcome(site(tmp_path, data, "t.xlsx", test_fraction=0.25)) == clean
    data = workbook(tmp_path / "b.xlsx", old=[HEADER, ROWS[0], ["=1+1", *ROWS[1][1:]]], new=table)
    assert outcome(site(tmp_path, data, "t.xlsx", test_fraction=0.25, sheet="New")) == clean
    for keys, cause in [({}, "Name one with `sheet`"), ({"sheet": "old"}, "row 3 has a formula")]:
        with pytest.raises(fl.SetupError, match=cause):
            site(tmp_path, data, "t.xlsx", **keys)
    with pytest.raises(fl.SetupError, match="cannot read"):
        site(tmp_path, data[:-99], "t.xlsx")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_parquet(tmp_path, clean, dtype):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame(ROWS, columns=HEADER, index=[f"r{n}" for n in range(len(ROWS))])
    data = frame.astype({"dose": dtype, "ward": "category"}).to_parquet()
    assert outcome(site(tmp_path, data, "t.parquet", test_fraction=0.25)) == clean


@pytest.mark.parametrize(
    ("cells", "keys", "numbers"),
    [
        (["1.234", "2,5"], {}, [1234, 2.5]),
        (["\uff11\uff0e\uff15"], {}, [1.5]),
        (["1.234", "2.5"], {}, [1.234, 2.5]),
        (["1,234", "1,234,567.5"], {}, [1234, 1234567.5]),
        (["1.234,5", "1\u00a0234,5", "\u22127", "1e-3"], {}, [1234.5, 1234.5, -7, 0.001]),
        (["1.234", "7"], {"decimal": ","}, [1234, 7]),
        (["1,234", "7"], {"decimal": ","}, [1.234, 7]),
        (["-999.0", "unknown", "7"], {"missing": [-999, "Unknown"]}, [np.nan, np.nan, 7]),
    ],
)
def test_numbers(tmp_path, cells, keys, numbers):
    splits = site(tmp_path, "x;outcome\n" + "".join(f"{cell};1\n" for cell in cells), **keys)
    np.testing.assert_array_equal(splits.train.columns["x"].numbers, numbers)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x;outcome\n7;0\n1.234;1\n", 'line 3: "1.234" in `x` could be 1.234 or 1234'),
        ('x,outcome\n7,0\n"1,234",1\n', 'line 3: "1,234" in `x` could be'),
        ("x\toutcome\n950\t0\n1.234\t1\n", 'line 3: "1.234" in `x` could be'),
        ("x;outcome\n1.5;0\n\n2,5;1\n", "line 4: `x` has a decimal comma here.*line 2"),
        ("x,outcome\n1,0\n2,1\n<5,1\n", 'line 4: `x` holds numbers, but here "<5"'),
        ("x,outcome\n1,0\n2,1\n1e999,1\n", "line 4: `x` holds numbers"),
        ("x,y,outcome\n1,2,0\n2,1\n", "line 3 has 2 cells"),
        ("x,y,outcome\n1,2,0\n2,5,1,1\n", "line 3 has 4 cells"),
        ('x,outcome\na,0\n"b,1\nc,0\n', "line 3: unexpected end"),
        ('x,y,outcome\n1,",0\n2,a,1\n3,",0\n', "line 2 opens a quote"),
        ("x,outcome\na,ill\nx,outcome\n", "line 3: .*repeats the header"),
        ("x,X ,outcome\n1,2,0\n", "`x` twice"),
        (",x,outcome\n0,2,0\n", "column 1 has no name"),
        ("x,y,outcome\na,2,0\nTotal,2,0\n", "line 3 looks like a row of totals"),
        ("63,ann,1\n70,bob,0\n", "no header with `outcome`.*`columns`"),
        ("x,outcome\nZürich,0\n".encode() + "Genève,1\n".encode("cp1252"), "line 3 is not UTF-8"),
        (b"\x89PNG\0\x01\x81abcdefgh", "not a text file"),
        ("\n\n", "is empty"),
    ],
)
def test_what_is_in_doubt_is_refused(tmp_path, text, cause):
    with pytest.raises(fl.SetupError, match=cause):
        site(tmp_path, text)


@pytest.mark.parametrize("label", ["1", "ill"])
def test_a_first_row_of_data_never_becomes_public_names(tmp_path, label):
    with pytest.raises(fl.SetupError, match="`columns`"):
        site(tmp_path, f"ann,63,{label}\nbob,70,{label}\n", label=label)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"ignore": ["agee"]}, "did you mean `age`"),
        ({"test_fraction": 1.0}, "`d.test_fraction`"),
        ({"test_fraction": 0.2, "test": "t.csv"}, "both `test` and `test_fraction`"),
        ({"group": "dose"}, "line 5 has no `dose`"),
        ({"columns": ["age", "outcome"]}, "has 4 cells, but `columns` has 2"),
        ({"ignore": HEADER[:3]}, "no column to learn from"),
    ],
)
def test_wrong_keys(tmp_path, keys, cause):
    with pytest.raises(fl.SetupError, match=cause):
        site(tmp_path, CLEAN, **keys)


def test_the_site_is_told_how_its_file_was_read(tmp_path):
    splits = site(tmp_path, f"Title\n{GERMAN}50;1,5;EAST WING;ill\n60;1,5;Zürich;?\n".encode("cp1252"))
    assert len(splits.train) == 41
    assert "cp1252, semicolons, decimal commas, header on line 2" in splits.summary()
    assert 'missing values written as "?"' in splits.summary()
    assert "numbers: `age`, `dose`; categories: `ward`" in splits.summary()
    merged, unlabelled = splits.faults()
    assert '"east wing" and "EAST WING"' in merged
    assert "line 44: left out" in unlabelled


RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("name", "values", "is_refused"),
    [
        ("patient_id", [1, 2, 3], True),
        ("PatientID", np.arange(200) // 10, True),
        ("nr", RANDOM.permutation(300) + 1000, True),
        ("ref", RANDOM.integers(10**9, 10**10, 30), True),
        ("who", [f"P{n // 6:04}" for n in range(180)], True),
        ("doctor", [f"Dr {chr(65 + n)}" for n in range(25)], True),
        ("notes", ["called back", "", "", "moved to Bern", "", ""], True),
        ("seen", ["2024-01-02", "2024-01-03"] * 9, True),
        ("chol", RANDOM.normal(240, 50, 300).round(), False),
        ("weight", RANDOM.normal(70, 9, 300), False),
        ("income", RANDOM.integers(10_000, 900_000, 300), False),
        ("age", range(30, 50), False),
        ("body mass index", RANDOM.integers(15, 45, 100), False),
        ("ward", ["a", "b", "c", "d"], False),
        ("ward_id", [1, 2, 3] * 9, False),
        ("drug name", ["aspirin", "placebo"] * 9, False),
    ],
)
def test_identifiers_and_free_text(tmp_path, name, values, is_refused):
    text = f"{name},x,outcome\n" + "".join(f"{value},1,0\n" for value in values)
    if is_refused:
        with pytest.raises(fl.SetupError, match=rf'looks like.*ignore = \["{name.lower()}"\]'):
            site(tmp_path, text)
        assert site(tmp_path, text, ignore=[name]).schema().columns == ("x",)
    assert name.lower() in site(tmp_path, text, keep=[name] * is_refused).schema().columns


def lines_to_test(splits):
    return set(splits.test.origins.tolist())


def test_the_split_outlasts_appended_rows_and_versions(tmp_path):
    first = lines_to_test(site(tmp_path, CLEAN, test_fraction=0.25))
    longer = lines_to_test(site(tmp_path, as_text(ROWS * 2 + patients(920, 1)), test_fraction=0.25))
    assert {line for line in longer if line <= 41} == first
    assert 210 < len(longer) < 290
    assert sorted(first) == TEST_LINES
    assert lines_to_test(site(tmp_path, CLEAN, test_fraction=0.25, split_seed=1)) != first


def test_equal_rows_are_split_too(tmp_path):
    assert 70 < len(site(tmp_path, "x,outcome\n" + "1,0\n" * 400, test_fraction=0.25).test) < 130


def test_a_group_stays_on_one_side(tmp_path):
    text = as_text([[*row, f"p{n % 50}"] for n, row in enumerate(patients(200))], [*HEADER, "patient_id"])
    splits = site(tmp_path, text, test_fraction=0.3, group="patient_id")
    train, test = ({line % 50 for line in part.origins.tolist()} for part in splits)
    assert test and train.isdisjoint(test) and len(train | test) == 50
    assert splits.schema().columns == ("age", "dose", "ward")
    assert (
        "the same `group` is in `train`" in site(tmp_path, text, test="t.csv", group="patient_id").faults()[0]
    )


def test_a_test_file_is_matched_by_name(tmp_path):
    (tmp_path / "test.csv").write_text(FORMS["case 21, columns in another order"], "utf-16")
    _, (train_x, train_y, test_x, test_y) = outcome(site(tmp_path, CLEAN, test="test.csv"))
    assert (train_x, train_y) == (test_x, test_y)
    (tmp_path / "test.csv").write_text("age,ward,outcome\n1,a,ill\n")
    with pytest.raises(fl.SetupError, match=r"`d.test`.*lacks `dose`"):
        load({"train": "t.csv", "test": "test.csv", "label": "outcome"}, tmp_path, "d")


@pytest.mark.slow
def test_csv_needs_no_extra_and_arrays_need_no_table_library(tmp_path):
    (tmp_path / "t.csv").write_text(GERMAN, "utf-8")
    code = """
import sys, pathlib
sys.modules["pyarrow"] = None
import secagg_fl as fl
from secagg_fl.data import datasets
fl.Worker, fl.Coordinator
assert not {"pandas", "PIL", "openpyxl"} & set(sys.modules)
keys = {"train": "t.csv", "label": "outcome", "test_fraction": 0.25}
print(datasets.load(keys, pathlib.Path(), "d").test.origins.tolist())
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.stdout.strip() == str(TEST_LINES), done.stderr
