"""Text that is split a block at a time gives just what Python's csv module and the rules for a cell give."""

import hashlib
import random

import numpy as np
import pytest

import secagg_fl as fl
from secagg_fl.data import datasets
from secagg_fl.data.readers import csv
from secagg_fl.data.tables.body import Body
from tests.data.sites import as_text, patients, site

KINDS = [
    lambda r: str(r.randint(-999, 999)),
    lambda r: f"{r.uniform(-20, 2000):.{r.randint(0, 6)}f}",
    lambda r: f"{r.uniform(0, 20):.3f}",
    lambda r: f"{r.uniform(0, 1200):.{r.randint(2, 5)}f}".replace(".", ","),
    lambda r: repr(r.gauss(0, 1) * 10 ** r.randint(-6, 15)),
    lambda r: r.choice(
        ["042", "42", "250.1", "250.10", "00.5", "-0", "-01.50", "1.2340", "1234.5670", "1e5"]
    ),
    lambda r: r.choice(["north", "Zürich", "a rather long name of a ward", "a rather long name", "東京"]),
    lambda r: r.choice(["1.", ".5", "+3", "1 000", "0." + "3" * 30, "9" * 17, "1,234.5", "7"]),
]
ODD = ["", " ", "NA", "-", "99", "1,5", " 7 ", '"', 'a"b', '"a""b"', '"x\ny"', '"5" ', "1-2", "1.2.3", "\xa0"]


def messy_table(seed):
    r = random.Random(seed)
    separator, kinds, odds = r.choice(",;\t|"), r.choices(KINDS, k=3), r.choice([0, 0.002, 0.02])
    quotes, gap = r.choice([0, 0, 0.5]), r.choice(["", "", " "])
    lines = ["A title"] * r.randint(0, 1) + [separator.join(["a", "b", "c", "outcome"])]
    for _ in range(r.randint(1, 150)):
        cells = [*(kind(r) for kind in kinds), r.choice("01")]
        cells = [f'"{c}"' if separator in c or r.random() < quotes else c for c in cells]
        cells = [r.choice(ODD) if r.random() < odds else c for c in cells]
        others = ["", separator * 3, "# a note", f"1{separator}2"]
        lines.append(r.choice(others) if r.random() < odds else (separator + gap).join(cells))
    keys = {"missing": r.choice([[], [99, "1,5"]]), "categorical": r.sample("ab", r.randint(0, 2))}
    keys |= {"ignore": ["c"]} if r.random() < 0.2 else {"keep": list("abc")}
    return "\n".join(lines) + r.choice(["", "\n", "\n\n"]), keys | {"test_fraction": 0.3}


def outcome(folder, text, keys):
    try:
        splits = site(folder, text, **keys)
    except fl.SetupError as error:
        return str(error)
    each = [rows for rows in splits if rows is not None]
    columns = [column for rows in each for column in rows.columns.values()]
    written = [np.array([*keys, ""])[places].tolist() for places, keys in (c.keyed(True) for c in columns)]
    cells = [(column.is_text, column.numbers.tobytes()) for column in columns]
    return [rows.origins.tolist() for rows in each], cells, written, splits.summary(), splits.faults()


def test_blocks_and_rows_agree(tmp_path, monkeypatch):
    monkeypatch.setattr(csv, "_SMALLEST_BLOCK", 64)
    split, blocks, tables = csv._split, [], [*map(messy_table, range(50))]
    monkeypatch.setattr(csv, "_split", lambda *given: blocks.append(split(*given)) or blocks[-1])
    by_block = [outcome(tmp_path, *table) for table in tables]
    monkeypatch.setattr(csv, "_split", lambda *_: None)
    assert by_block == [outcome(tmp_path, *table) for table in tables]
    assert sum(map(bool, blocks)) > 100 and sum(not isinstance(each, str) for each in by_block) > 25


def test_a_fault_far_down_is_named_by_its_line(tmp_path):
    rows = patients(5000)
    with pytest.raises(fl.SetupError, match="line 4002 has 3 cells"):
        site(tmp_path, as_text([*rows[:4000], rows[0][:3], [*rows[0], 1], *rows[4000:]]))


def test_the_test_split_is_that_of_earlier_releases(tmp_path):
    lines = site(tmp_path, as_text(patients(5000) * 2), test_fraction=0.25, split_seed=3).test.origins
    assert hashlib.sha256(str(lines.tolist()).encode()).hexdigest()[:16] == "837eb70bf6f0d398"


@pytest.mark.parametrize("odd_cell", ["1", '"say ""x"""'], ids=["in blocks", "by row"])
def test_a_wide_table_comes_in_few_pieces(tmp_path, monkeypatch, odd_cell):
    """Each piece costs a call for each column."""
    width, pieces, of_text = 2500, [], Body._of_text
    monkeypatch.setattr(Body, "_of_text", lambda *given: (pieces.append(p) or p for p in of_text(*given)))
    rows = [[str((row * column) % 9) for column in range(1, width)] + [odd_cell] for row in range(120)]
    (tmp_path / "t.csv").write_text("\n".join(map(",".join, [[f"g{n}" for n in range(width)], *rows])))

    splits = datasets.load({"train": "t.csv", "label": "g0"}, tmp_path, "d")

    assert len(splits.train) == 120 and len(pieces) == 1
