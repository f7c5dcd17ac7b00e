"""A new format needs only a reader, and then passes the rules that all tables do."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import secagg_fl as fl
from secagg_fl.data.datasets import load
from secagg_fl.data.inputs import read_inputs
from secagg_fl.data.readers import base
from secagg_fl.data.tables.header import Sheet
from secagg_fl.data.tables.pieces import as_text
from tests.data import sites
from tests.data.sites import HEADER, contents, patients, preprocessing_of, site

ROWS = patients()


class JsonLines(base.TableReader):
    suffixes = (".jsonl",)

    @contextmanager
    def sheets(self, path, keys):
        rows = [[*map(as_text, json.loads(line))] for line in path.read_text().splitlines()]
        yield [Sheet("JSON lines", lambda: enumerate(rows, 1))]


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "READERS", [*base.READERS])
    base.register(JsonLines)
    return lambda rows, **keys: site(tmp_path, "\n".join(map(json.dumps, rows)), "t.jsonl", **keys)


def test_a_new_reader_serves_training_testing_and_prediction(tmp_path, toy):
    csv = site(tmp_path, sites.as_text(ROWS), test_fraction=0.25)
    assert contents(toy([["Our patients"], HEADER, *ROWS], test_fraction=0.25)) == contents(csv)
    both = site(tmp_path, sites.as_text(ROWS), test="t.jsonl")
    assert "t.jsonl read as JSON lines, header on line 2" in both.summary()
    preprocessing = preprocessing_of(both)
    (x,) = read_inputs(preprocessing, tmp_path / "t.jsonl").batches(99)
    assert torch.equal(x, both.prepared(preprocessing).train.tensors[0])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([HEADER, *ROWS, ["<5", 1, "a", "ill"]], 'line 42: `age` holds numbers, but here "<5"'),
        ([HEADER, *ROWS, [1, 2]], "line 42 has 2 cells"),
        ([HEADER, *ROWS, ["Total", 2, "", ""]], "line 42 looks like a row of totals"),
        ([["patient_id", *HEADER[1:]], *ROWS], "`patient_id` looks like an identifier"),
        (ROWS, "no header with `outcome`"),
    ],
)
def test_a_new_reader_passes_the_same_rules(toy, rows, cause):
    with pytest.raises(fl.SetupError, match=cause):
        toy(rows)


@pytest.fixture
def parquet(tmp_path):
    pq, pa = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")

    def saved(columns, **keys):
        pq.write_table(pa.table(columns), tmp_path / "t.parquet")
        return load({"train": "t.parquet", "label": "outcome", **keys}, tmp_path, "d")

    return saved


def test_stored_numbers_are_never_in_doubt_and_can_be_missing(parquet):
    columns = {"x": [1.234, None, np.nan, None, -999.0], "outcome": ["a", "b", "a", " ", "b"]}
    splits = parquet(columns, decimal=",", missing=[-999])
    np.testing.assert_array_equal(splits.train.columns["x"].numbers, [1.234, np.nan, np.nan, np.nan])
    assert splits.train.origins.tolist() == [1, 2, 3, 5]
    assert 'missing values written as "-999" or "nan"' in splits.summary()


def test_stored_numbers_pass_the_same_rules(parquet):
    with pytest.raises(fl.SetupError, match='row 9001: `x` holds numbers, but here "inf"'):
        parquet({"x": [0.5] * 9000 + [np.inf], "outcome": [0] * 9001})
    with pytest.raises(fl.SetupError, match="row 3 looks like a row of totals"):
        parquet({"ward": ["a", "b", "Total"], "outcome": [0, 1, 1]})


def test_a_prediction_keeps_every_digit_of_a_stored_identifier(tmp_path, parquet):
    splits = parquet({"id": [2**60 + 1, None], "x": [0.5, 1.5], "outcome": [0, 1]}, ignore="id")
    inputs = read_inputs(preprocessing_of(splits), tmp_path / "t.parquet")
    assert inputs.labels_of_rows["id"] == [str(2**60 + 1), ""]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"train": "d.npz", "test_fraction": 0.5}, "`d.test_fraction` does not apply"),
        ({"train": ".", "label": "y"}, "`d.label` does not apply to a folder of images"),
        ({"train": "d.bin"}, "of no known kind"),
        ({"train": "d.xls", "label": "y"}, r"Save it as \.xlsx"),
    ],
)
def test_a_path_or_a_key_that_suits_no_reader(tmp_path, keys, cause):
    (tmp_path / keys["train"]).touch()
    with pytest.raises(fl.SetupError, match=cause):
        load(keys, tmp_path, "d")


def test_the_path_that_the_examples_of_0_2_import():
    from secagg_fl.data import arrays, readers

    assert arrays.read_arrays is readers.arrays.read_arrays
