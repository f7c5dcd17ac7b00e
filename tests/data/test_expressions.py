"""The language of `where` and `derive`, against SQLite and pandas."""

import sqlite3

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secagg_fl.data.datasets import load
from secagg_fl.data.expression_values import evaluate
from secagg_fl.data.expressions import Types, checked, in_words, parse
from secagg_fl.data.tables.columns import Column

A, B = np.array([[1, 2, np.nan, 0, -3, 2.5, np.nan], [1, np.nan, 4, 0, 2, 7, np.nan]])
NUMBERS = st.recursive(
    st.sampled_from(["a", "b", "2.0", "0.0", "-1.5"]),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+-*/"), inner),
    max_leaves=4,
)
CONDITIONS = st.recursive(
    st.builds("{} {} {}".format, NUMBERS, st.sampled_from(["==", "!=", "<", "<=", ">", ">="]), NUMBERS)
    | st.builds("{} {} (1, 2.5)".format, NUMBERS, st.sampled_from(["in", "not in"]))
    | st.sampled_from(["missing(a)", "missing(b)"]),
    lambda inner: (
        st.builds("{} {} {}".format, inner, st.sampled_from(["and", "or"]), inner)
        | st.builds("(not {})".format, inner)
    ),
    max_leaves=5,
)


@settings(max_examples=200)
@given(NUMBERS | CONDITIONS)
def test_numbers_logic_and_missing_values_are_as_in_sql(text):
    database = sqlite3.connect(":memory:")
    database.create_function("missing", 1, lambda value: value is None)
    pd.DataFrame({"a": A, "b": B}).to_sql("t", database)
    expected = np.array(database.execute(f"SELECT {text} FROM t").fetchall(), float)[:, 0]
    database.close()
    Types().of(expression := parse(text))
    found = evaluate(expression, {"a": Column.of_numbers(A), "b": Column.of_numbers(B)}, len(A))
    np.testing.assert_allclose(found.numbers, expected)


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("sex == 'FEMALE'", ["1", "0", "", "1"]),
        ("'male' != sex", ["1", "0", "", "1"]),
        ("`Code (ICD)` in ['042', 'x']", ["1", "0", "1", "0"]),
        ("40 <= age < 65", ["0", "1", "0", ""]),
        ("log(age - 39) + 2 ** 3", ["", "8", repr(float(np.log(26) + 8)), ""]),
        ("bands(age, [40, 65])", ["under 40", "40 to under 65", "65 or more", ""]),
        ("days(came, left)", ["2", "0", "", "366"]),
        ("left <= date('2020-03-01')", ["1", "1", "", "0"]),
        ("(age > 39) + (sex == 'female')", ["1", "1", "", ""]),
    ],
)
def test_text_bands_and_dates(tmp_path, text, cells):
    (tmp_path / "t.csv").write_text(
        "age,sex,Code (ICD),came,left\n39,Female,042,2020-02-28 23:00,2020-03-01 01:00\n"
        "40,male,42,2020-03-01,2020-03-01 18:00\n65,,x,2020-01-01,\n,female,y,2020-01-01,2021-01-01\n"
    )
    keys = {
        "train": "t.csv",
        "dates": ["came", "left"],
        "categorical": ["code (icd)"],
        "derive": {"new": text},
    }
    column = load(keys, tmp_path, "d").train.columns["new"]
    assert [column.cell(row) if column.present[row] else "" for row in range(4)] == cells


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sex = 'f'", "Compare with =="),
        ("a > 1 & b > 1", "Write and, or"),
        ("a > 1 AND b > 1", "small letters"),
        ("a ^ 2", r"\*\*"),
        ("a is None", r"missing\(x\)"),
        ("sex == \u2018f\u2019", "straight"),
        ("a > 1 # and b > 1", "cannot be read"),
        ("__import__('os').system('x')", "cannot be read"),
        ("a.real", "cannot be read"),
        ("[a for a in b]", "cannot be read"),
        ("", "cannot be read"),
        ("a in [1, 'x']", "only numbers or only text"),
        ("bands(a, [2, 1])", "rising"),
        ("a > date('1.2.2020')", "2020-01-31"),
        ("a > 1e999", "too large"),
        ("+".join("a" * 100), "too large"),
        ("-" * 9000 + "a", "too large"),
        ("a + 'x'", 'needs a number, but "x" is text'),
        ("a > 1 and a == 'x'", "needs text, but `a` is a number"),
        ("a and b > 1", "Compare it"),
        ("days(a, day)", "list it in `dates`"),
        ("day > '2022-01-01'", "Write a date as date"),
        ("day - day", "use days"),
        ("day > 40", "needs a date"),
        ("a < 'x'", "needs a number"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        Types(("day",)).of(parse(text))


PLAIN = st.recursive(
    st.sampled_from(
        [("column", "a"), ("text", "x"), ("number", 1), ("date", "2020-01-01"), None, 1, "a", {}]
    ),
    lambda inner: st.builds(
        lambda sign, parts: [sign, *parts],
        st.sampled_from(["+", "**", "==", "<", "in", "and", "not", "bands", "days", "log", "column", "eval"]),
        st.lists(inner, max_size=3),
    ),
)


@settings(max_examples=400)
@given(PLAIN)
def test_whatever_a_site_receives_is_refused_or_can_be_shown_and_worked_out(received):
    try:
        Types().of(expression := checked(received))
    except ValueError:
        return
    assert in_words(expression).isprintable()
    assert len(evaluate(expression, {"a": Column.of_numbers(A)}, len(A))) == len(A)


def test_words_keep_the_grouping_and_no_text_can_pass_for_more():
    assert in_words(parse("not missing(a) and (a >= 2 * b or c in ['x'])")) == (
        'not (`a` is missing) and (`a` is at least (2 times `b`) or `c` is one of "x")'
    )
    assert in_words(parse("""a == 'x" or `b` is "y'""")).count('"') == 2
