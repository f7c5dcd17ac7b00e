"""Columns of dates, and values such as <5."""

import numpy as np
import pandas as pd
import pytest
import torch

import secagg_fl as fl
from secagg_fl.data.datasets import load
from secagg_fl.data.inputs import read_inputs
from secagg_fl.data.tables.overview import overview
from tests.data.sites import contents, preprocessing_of, site

DAYS = pd.Series(pd.date_range("1949-12-03", periods=40, freq="701D"))
TIMES = DAYS + pd.to_timedelta(np.arange(40) * 37, "min")


def of(folder, cells, name="t.csv", **keys):
    return site(
        folder, "x;outcome\n" + "".join(f"{cell};{n % 2}\n" for n, cell in enumerate(cells)), name, **keys
    )


def days(times):
    return ((times - pd.Timestamp(0)) / pd.Timedelta(days=1)).tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%m-%d-%Y", "%d-%b-%Y"),
        *(
            "%d%b%Y",
            "%d %B %Y",
            "%B %d, %Y",
            "%b. %d %Y",
            "%d. %m. %Y",
            "%Y-%m-%d %H:%M",
            "%Y-%m-%dT%H:%M:%S.%fZ",
        ),
        *("%m/%d/%Y %I:%M %p", "%d%b%Y:%H:%M:%S", "%d.%m.%Y, %H:%M"),
    ],
)
def test_spellings(tmp_path, spelling):
    times = TIMES if "%M" in spelling else DAYS
    column = of(tmp_path, [*times.dt.strftime(spelling), "", "-", "NA"], dates="x").train.columns["x"]
    assert column.is_date and not column.is_text
    np.testing.assert_allclose(column.numbers, days(times) + [np.nan] * 3, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_stored_dates_give_the_same_rows_and_split(tmp_path, name):
    table = pd.DataFrame({"x": TIMES, "outcome": np.arange(40) % 2})
    (table.to_excel if name == "t.xlsx" else table.to_parquet)(tmp_path / name, index=False)
    keys = {"dates": "x", "test_fraction": 0.5}
    stored = load({"train": name, "label": "outcome", **keys}, tmp_path, "d")
    assert contents(stored) == contents(of(tmp_path, TIMES.dt.strftime("%d.%m.%Y %H:%M"), **keys))
    assert "dates: `x`" in stored.summary() and stored.faults() == []
    assert list(overview(*stored))[1][2].startswith(f"1949-12-03 to {TIMES.max():%Y-%m-%d}")


def test_the_key_settles_day_and_month(tmp_path):
    for order, expected in {"dmy": [31, 0], "mdy": [1, 0]}.items():
        splits = of(tmp_path, ["1/2/1970", "01/01/1970"], dates="x", date_order=order)
        assert splits.train.columns["x"].numbers.tolist() == expected


@pytest.mark.parametrize(
    ("cells", "keys", "cause"),
    [
        (["01/01/2024", "01/02/2024"], {}, 'line 3: "01/02/2024" in `x` could begin with the day or with'),
        (["13/01/2024", "01/13/2024"], {}, 'line 3: "01/13/2024" .* another order than .*line 2'),
        (["13/01/2024"], {"date_order": "mdy"}, 'another order than date_order = "mdy"'),
        (["2023-02-29"], {}, "is no date"),
        (["13/01/24"], {}, "year in four digits"),
        (["2024-01-13", "45293"], {}, 'line 3: "45293" in `x` is no date'),
        (["2024-01-13"], {"dates": []}, "list the column in `dates`"),
        (["2024-01-13"], {"dates": "y"}, "unknown column `y` in `dates`"),
        (["2024-01-13"], {"dates": "outcome"}, "as another kind of column"),
    ],
)
def test_what_is_refused(tmp_path, cells, keys, cause):
    with pytest.raises(fl.SetupError, match=cause):
        of(tmp_path, cells, **{"dates": "x", **keys})


def test_a_model_knows_its_dates_and_no_other_says_a_word_of_them(tmp_path):
    dated = of(tmp_path, DAYS.dt.strftime("%d.%m.%Y"), dates="x")
    preprocessing = preprocessing_of(dated)
    assert preprocessing.features[0].scale == pytest.approx((np.mean(days(DAYS)), np.std(days(DAYS))))
    of(tmp_path, DAYS.dt.strftime("%b %d, %Y"), "new.csv", dates="x")
    (x,) = read_inputs(preprocessing, tmp_path / "new.csv").batches(99)
    assert torch.equal(x, dated.prepared(preprocessing).train.tensors[0])

    of(tmp_path, ["13/01/1970"], "new.csv", dates="x")
    with pytest.raises(fl.SetupError, match="another order"):
        read_inputs(preprocessing, tmp_path / "new.csv", date_order="mdy")

    kept = of(tmp_path, ["2024-01-02", "2024-01-03"] * 9, keep="x")
    assert preprocessing_of(kept).features[0].categories == ("2024-01-02", "2024-01-03")
    newer = {"dates", "label_names", "has_masks"}
    assert not newer & {*kept.schema().to_plain(), *preprocessing_of(kept).to_plain()}
    with pytest.raises(fl.SetupError, match="site-1: other sites read `x` as dates"):
        preprocessing_of(dated, kept)


@pytest.mark.parametrize(
    ("how", "expected"),
    [("limit", [5, 0.5, 89, 1235]), ("half", [2.5, 0.25, 89, 617.5]), ("missing", [np.nan] * 4)],
)
def test_limits(tmp_path, how, expected):
    column = of(tmp_path, ["<5", "≤ 0,5", ">89", "<1.235", "7,5"], censored={"X": how}).train.columns["x"]
    np.testing.assert_array_equal(column.numbers, [*expected, 7.5])


def test_a_limit_is_refused_with_the_key_and_bands_stay_categories(tmp_path):
    with pytest.raises(fl.SetupError, match=r'"<5", a limit.*censored = \{ COLUMN = "limit" \}'):
        of(tmp_path, ["<5", 6, 7])
    splits = site(tmp_path, "x,band,outcome\n<5,<65,0\n6,>=65,1\n", censored={"x": "limit"})
    assert splits.train.columns["band"].words == ["<65", ">=65"]
