"""A site's `rename`, `recode` and `derive`, and tables with no label."""

import numpy as np
import pytest

from secagg_fl.data.datasets import load
from secagg_fl.errors import SetupError

AGES = np.random.default_rng(0).integers(20, 90, 60)
CLEAN = "age,sex,ill\n" + "".join(
    f"{age},{'male' if age % 3 else 'female'},{int(age > 50)}\n" for age in AGES
)
OWN = "Monate;Geschlecht;Befund;Name\n" + "".join(
    f"{12 * age};{'M' if age % 3 else 'w'};{'krank' if age > 50 else 'gesund'};P{n}\n"
    for n, age in enumerate(AGES)
)
KEYS = {
    "rename": {"Geschlecht": "sex", "Befund": "ill"},
    "recode": {"sex": {"M": "male", "W": "female"}, "ill": {"gesund": 0, "krank": 1}},
    "derive": {"age": "monate / 12"},
    "ignore": ["Name", "Monate"],
    "label": "ill",
}


def read(tmp_path, text, **keys):
    (tmp_path / "t.csv").write_text(text)
    return load({"train": "t.csv", **keys}, tmp_path, "d")


def contents(splits):
    return [
        (rows.label_name, {n: (c.is_text, [*map(c.cell, range(len(c)))]) for n, c in rows.columns.items()})
        for rows in splits
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"label": "Befund"},
        {"recode": {"Geschlecht": KEYS["recode"]["sex"], "ill": KEYS["recode"]["ill"]}},
        {"recode": {"sex": KEYS["recode"]["sex"]}, "derive": KEYS["derive"] | {"ill": "ill == 'krank'"}},
    ],
)
def test_it_gives_the_rows_and_the_split_of_the_clean_file(tmp_path, changes):
    own = read(tmp_path, OWN, test_fraction=0.3, **KEYS | changes)
    assert contents(own) == contents(read(tmp_path, CLEAN, label="ill", test_fraction=0.3))
    assert own.schema().columns == ("age", "sex") and not own.faults()


def test_a_test_file_gets_the_same(tmp_path):
    own = contents(read(tmp_path, OWN, test="t.csv", **KEYS))
    assert own == contents(read(tmp_path, CLEAN, label="ill", test="t.csv"))


def test_a_label_that_is_recoded_as_missing_leaves_its_row_out(tmp_path):
    splits = read(tmp_path, "x,y\n1,a\n2,b\n3,unclear\n", label="y", recode={"y": {"unclear": "", "c": "b"}})
    assert len(splits.train) == 2 and splits.left_out["train"]["no_label"] == 1
    assert 'lists "c", which `y` never holds' in " ".join(splits.faults())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"rename": {"Geschlect": "sex", "Befund": "ill"}},
            "`geschlect` in `rename`; did you mean `geschlecht`",
        ),
        (
            {"rename": {"Geschlecht": "monate", "Befund": "ill"}, "ignore": ["name"], "derive": {}},
            "a second `monate`",
        ),
        ({"rename": {"Geschlecht": "ill", "Befund": "ill"}}, "twice"),
        ({"recode": {"sex": {"M": 1}}}, r'line \d+: `sex` is "w", which its `recode` does not list'),
        ({"recode": {"sex": "male"}}, "should be like"),
        ({"derive": {"age": "monat / 12"}}, "`monat` in `derive.age`"),
        ({"derive": {"age": "sex / 12"}}, "needs a number, but `sex` holds text"),
        ({"derive": {"age": "monate //"}}, "`d.derive.age` cannot be read"),
    ],
)
def test_a_mistake_is_named(tmp_path, changes, message):
    with pytest.raises(SetupError, match=message):
        read(tmp_path, OWN, **KEYS | changes)


@pytest.mark.parametrize("above", ["", "Export of 2024\n\n"])
def test_a_table_needs_no_label(tmp_path, above):
    schema = read(tmp_path, above + CLEAN).schema()
    assert (schema.columns, schema.label) == (("age", "ill", "sex"), None)


@pytest.mark.parametrize("text", [CLEAN.partition("\n")[2], "male,east\nfemale,west\nmale,west\n"])
def test_but_a_record_never_passes_for_its_header(tmp_path, text):
    with pytest.raises(SetupError, match="looks like a value"):
        read(tmp_path, text)
