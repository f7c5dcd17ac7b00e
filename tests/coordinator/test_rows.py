"""Every row that is left out and every value that is replaced is counted, and the coordinator is told."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset

import secagg_fl as fl
from secagg_fl.coordinator.analysis.preflight import check_job_at_sites
from secagg_fl.coordinator.analysis.probe import Probe
from secagg_fl.coordinator.federation.sites import Exclusion, RemoteSite
from secagg_fl.coordinator.settings import CoordinatorSettings, FitSettings
from secagg_fl.data.datasets import Splits
from secagg_fl.local import make_members
from secagg_fl.tasks.rows import unreached
from secagg_fl.training.order import BatchOrder
from tests.data.samples import config, images, patients, saved, three_tables
from tests.federation import HUB, linear, rows, told

CHANGED = "some site's data have changed"


def counts(result):
    return [record["rows"] for record in result.history if "rows" in record]


def as_sites(folder, tables, **keys):
    return {n: saved(table, folder / f"{n}.csv", **keys) for n, table in zip("abcd", tables, strict=False)}


async def restart(federation, name, dataset, **settings):
    await federation.stop(name)
    await federation.add(name, dataset, **settings)


async def test_the_totals_are_those_of_pandas(federation, tmp_path):
    train, test = ([patients(seed + n) for n in range(3)] for seed in (0, 10))
    train[0].loc[:3, "outcome"], train[1].loc[5:6, "outcome"] = None, "sarcoma"
    train[2].loc[:2, "ward"], train[2].loc[9, "ward"] = "north", None
    train[1].loc[30] = None
    test[0].loc[:6, "ward"], test[1].loc[:5, "outcome"], test[2].loc[1, "outcome"] = "annex", "new", None
    test[2].loc[2, "age"] = 10**12
    datasets = as_sites(tmp_path, train)
    for name, table in zip("abc", test, strict=True):
        datasets[name]["test"] = saved(table, tmp_path / f"{name}-test.csv")["train"]
    await federation.start(datasets)
    result = await federation.fit(config(), rounds=2, out=tmp_path / "run", holdout=datasets["b"]["test"])

    (counted,) = counts(result)
    for split, table in {"train": pd.concat(train), "test": pd.concat(test), "holdout": test[1]}.items():
        used, empty = table[table.outcome.isin(["ill", "well"])], table.isna().all(axis=1).sum()
        groups = {
            "left_out": {
                "empty": empty,
                "no_label": table.outcome.isna().sum() - empty,
                "other_class": table.outcome.count() - len(used),
            },
            "missing": used.isna().sum(),
            "unknown_category": {"ward": (~used.ward.dropna().isin(["Zürich", "east"])).sum()},
            "clipped": {"age": (used.age > 1e9).sum()},
        }
        listed = {group: {name: n for name, n in those.items() if n} for group, those in groups.items()}
        assert counted[split] == {"read": len(table), "used": len(used), **listed}
        assert len(used) == result.history[0].get(split, result.history[0])["examples"]
    for part in ("5 of 360 rows", "8 of 360 rows", "10 in `ward`", "1 in `age`", "`holdout`, 6 of 60 rows"):
        assert part in told(result)
    assert "at some site" not in told(result)
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])["rows"] == counted
    report = (tmp_path / "run/report.html").read_text("utf-8")
    assert "Left out: without a label" in report and "<td>4</td><td>1</td><td>0</td>" in report


async def test_a_missing_value_that_hits_the_label_is_told_and_the_advice_mends_it(federation, tmp_path):
    tables = [patients(n).assign(outcome=lambda t: t.age % 3, dose=lambda t: t.age // 30) for n in range(3)]
    pooled = pd.concat(tables)
    await federation.start(as_sites(tmp_path, tables, missing=[0]))
    warning = told(await federation.fit(config()))
    assert f"{(pooled.outcome == 0).sum()} of 180 rows are left out, as they have no label" in warning
    assert "missing = { chol = [0] }" in warning

    for name, keys in as_sites(tmp_path, tables, missing={"dose": [0]}).items():
        await restart(federation, name, keys)
    result = await federation.fit(config())
    assert (told(result), result.history[0]["examples"]) == ("", 180)
    assert counts(result)[0]["train"]["missing"] == {"dose": (pooled.dose == 0).sum()}


async def test_lost_rows_are_told_where_they_leave_one_class(federation, tmp_path, capsys):
    tables = [patients(n).assign(outcome=[0, 1, 1] * 20) for n in range(3)]
    await federation.start(as_sites(tmp_path, tables, missing=[0]))
    with pytest.raises(fl.SetupError, match="could not agree on their classes"):
        await federation.fit(config())
    assert "60 of 180 rows are left out, as they have no label" in capsys.readouterr().err


async def test_values_outside_the_listed_categories(federation, tmp_path):
    tables = [patients(n).assign(sex=[["M", "F"], [1, 0], [1, 0]][n] * 30) for n in range(3)]
    await federation.start(as_sites(tmp_path, tables))
    assert "120 in `sex`, of 180 rows" in told(await federation.fit(config(), categories={"sex": ["M", "F"]}))


@pytest.mark.parametrize("cases", [3, 25])
async def test_a_site_that_renames_a_class_refuses_to_resume(federation, tmp_path, logs, cases):
    table = patients(2).assign(outcome=["ill"] * cases + ["well"] * (60 - cases))
    await federation.start(as_sites(tmp_path, [patients(0), patients(1), table]))
    await federation.fit(config(), out=tmp_path / "run")
    await restart(federation, "c", saved(table.replace("ill", "positive"), tmp_path / "c.csv"))
    with pytest.raises(fl.JobError, match="c: it has a class that is not among the job's"):
        await federation.fit(config(), rounds=2, out=tmp_path / "run")
    assert '"positive"' in logs.of("c")

    merged = await federation.fit(config(), classes={"ill": ["ill", "positive"], "well": ["well"]})
    assert merged.history[0]["examples"] == 180
    await restart(federation, "c", saved(table, tmp_path / "c.csv"))
    assert CHANGED not in told(await federation.fit(config(), rounds=2, out=tmp_path / "run"))


async def test_a_site_with_no_usable_row_refuses_and_is_in_no_count(federation, tmp_path, logs):
    few = patients(3, 6).assign(outcome=["yes", "no"] * 3)
    await federation.start(as_sites(tmp_path, [*map(patients, range(3)), few]))
    result = await federation.fit(config())
    assert "not among the job's `classes`" in result.history[0]["dropped"]["d"]
    assert all(f'"{name}"' in logs.of("d") for name in ("yes", "no", "ill", "well"))
    assert "Traceback" not in logs.of("d")
    # The preprocessing summed the missing values of four sites, so those of three would give d's away.
    (counted,) = counts(result)
    assert (counted["sites"], counted["train"]["used"]) == (["a", "b", "c"], 180)
    assert "missing" not in counted["train"]


async def test_a_test_split_with_no_usable_row(federation, tmp_path, logs):
    datasets = three_tables(tmp_path, test_fraction=0.3)
    test = saved(patients(5, 4).assign(outcome="other"), tmp_path / "test.csv")["train"]
    await federation.start(datasets | {"d": saved(patients(3), tmp_path / "d.csv", test=test)})
    result = await federation.fit(config())
    assert "no row to test on" in told(result) and "4 of 244 rows" in told(result)
    assert "test" in result.history[0] and "Traceback" not in logs.of("d")


@pytest.mark.parametrize("kind", ["table", "tensors", "images"])
async def test_a_resume_is_told_of_one_changed_value_and_not_of_another_order(federation, tmp_path, kind):
    def data(seed, step=1, is_edited=False):
        if kind == "images":
            folder = tmp_path / f"{seed}{step}{is_edited}".ljust(9, "_")
            keys = images(folder, cat=5, dog=5)
            if is_edited:
                (folder / "cat/cat-0.png").write_bytes((folder / "dog/dog-0.png").read_bytes())
            return keys
        if kind == "tensors":
            made = rows(20, seed)
            made.tensors[0][0, 0] += is_edited
            return Subset(made, range(20)[::step])
        table = patients(seed)
        table.loc[0, "age"] += is_edited
        return saved(table[::step], tmp_path / f"{seed}.csv")

    keys = {"out": tmp_path / "run"} | ({"picture_size": 4} if kind == "images" else {})
    await federation.start({name: data(n) for n, name in enumerate("abc")})
    await federation.fit(config(), **keys)
    await restart(federation, "a", data(0, step=-1))
    assert CHANGED not in told(await federation.fit(config(), rounds=2, **keys))
    await restart(federation, "a", data(0, is_edited=True))
    assert CHANGED in told(await federation.fit(config(), rounds=3, **keys))


async def test_rows_are_never_counted_over_two_sets_of_sites(federation, tmp_path):
    make_members(tmp_path, [HUB, *"abcd"])
    late = patients(3).assign(ward=["annex"] * 17 + ["east"] * 43)
    for name, keys in three_tables(tmp_path).items():
        await federation.add(name, keys)
    job = {"out": tmp_path / "run", "join_timeout": 5}
    assert told(await federation.fit(config(), **job)) == ""

    await federation.add("d", saved(late, tmp_path / "d.csv"))
    joined = await federation.fit(config(), rounds=2, **job)
    assert told(joined).startswith("at some site, values are in none of their column's categories")
    await federation.stop("a")
    del federation.workers["a"]
    result = await federation.fit(config(), rounds=3, **job)
    assert result.history[-1]["workers"] == ["b", "c", "d"]
    assert [counted["sites"] for counted in counts(result)] == [["a", "b", "c"]]
    assert '"kind": "count"' not in (tmp_path / "d/audit.jsonl").read_text()
    assert CHANGED not in told(result)


async def test_a_count_that_loses_a_site_is_not_unmasked(federation, tmp_path, monkeypatch):
    run = RemoteSite.run

    async def losing_d(site, task, *arguments, **keys):
        if (site.name, task.kind) == ("d", "count"):
            raise Exclusion("its link was lost")
        return await run(site, task, *arguments, **keys)

    monkeypatch.setattr(RemoteSite, "run", losing_d)
    await federation.start(as_sites(tmp_path, map(patients, range(4))))
    result = await federation.fit(config())
    assert counts(result) == [{"note": "The sites' rows are not counted, since too few sites took part."}]
    assert result.history[0]["examples"] == 240


async def test_a_site_that_needs_approval_does_not_count_a_guessed_value(federation, tmp_path):
    table = patients(0)
    table.loc[0, "ward"], table.loc[1:5, "ward"] = "Mrs Smith", "annex"
    await federation.start(
        as_sites(tmp_path, [table, patients(1), patients(2)]), policy={"require_approval": True}
    )
    for guess in ("Mrs Smith", "Mr Jones"):
        keys = {"dataset": "d", "rounds": 1, "categories": {"ward": ["east", "Zürich", guess]}}
        probe = Probe(tmp_path / HUB, CoordinatorSettings.checked({"workers": federation.addresses}))
        found = await check_job_at_sites(probe, config(), FitSettings.checked(keys))
        assert any("5 in `ward`, of 180 rows" in caveat for caveat in found.caveats)


async def test_a_loader_with_an_empty_test_split(federation):
    await federation.start({"a": (rows(9), rows(0)), "b": rows(9, 1), "c": rows(9, 2)})
    assert "no row to test on" in told(await federation.fit(config(linear())))


async def test_without_statistics_only_a_flag_leaves_and_under_a_budget_nothing(federation, tmp_path):
    datasets = three_tables(tmp_path)
    saved(patients(0).assign(outcome=["ill", "well", None] * 20), tmp_path / "a.csv")
    await federation.start(datasets)
    await restart(federation, "b", datasets["b"], policy={"statistics": False})
    result = await federation.fit(config())
    assert counts(result) == [{"note": "The sites' rows are not counted, since b has statistics = false."}]
    assert told(result).startswith("at some site, rows are left out, as they have no label")

    await restart(federation, "b", datasets["b"])
    await restart(federation, "a", datasets["a"] | {"budget": {"epsilon": 50.0}})
    public = {"classes": ["ill", "well"], "categories": {"ward": ["east"]}}
    private = config(batch_size=20, privacy={"noise_multiplier": 2.0})
    result = await federation.fit(private, scales={"age": [55, 20], "dose": [2, 1]}, **public)
    assert (told(result), [*counts(result)[0]]) == ("", ["note"])


async def test_unreadable_and_unlabelled_images(federation, tmp_path):
    datasets = {name: images(tmp_path / f"scans-{name}", cat=5, dog=5) for name in "abc"}
    (tmp_path / "scans-a/cat/cut.png").write_bytes(b"\x89PNG")
    (tmp_path / "scans-b/cat/cat-0.png").rename(tmp_path / "scans-b/loose.png")
    await federation.start(datasets)
    result = await federation.fit(config(), picture_size=4)
    assert counts(result)[0]["train"] == {
        "read": 31,
        "used": 29,
        "left_out": {"unreadable": 1, "no_label": 1},
        "images": {},
    }
    assert "1 of 31 files are left out" in told(result)


async def test_rows_that_no_batch_reaches_are_told_without_their_number(federation, logs):
    await federation.start({"a": rows(10), "b": rows(25, 1), "c": rows(47, 2)})
    short = config(linear(), batch_size=5, max_batches=2)
    result = await federation.fit(short, rounds=2)
    assert "training rows in no batch" in told(result) and counts(result)[0]["train"]["unreached"] is True
    assert "27 of its training rows" in logs.of("c") and "no batch" not in logs.of("a")
    assert told(await federation.fit(short, rounds=5)) == ""
    fixed = config(linear(), batch_size=10, drop_last=True, shuffle=False)
    assert "in no batch" in told(await federation.fit(fixed, rounds=2))


@given(
    st.integers(1, 40), st.integers(0, 12), st.integers(1, 5), st.integers(1, 4), st.booleans(), st.booleans()
)
def test_unreached_rows_are_those_that_the_loop_misses(count, size, most, rounds, drop_last, shuffle):
    keys = config(linear(), batch_size=size, max_batches=most, drop_last=drop_last, shuffle=shuffle)
    orders = [BatchOrder(count, keys, 0, number) for number in range(1, rounds + 1)]
    missed = count - len(torch.cat([batch for order in orders for batch in order]).unique())
    is_by_chance = shuffle and drop_last and orders[-1].steps.stop > orders[-1].in_an_epoch
    assert unreached(count, keys, rounds) == (0 if is_by_chance else missed)


def test_a_checksum_takes_any_tensors():
    x = torch.ones(3, 2)
    odd = TensorDataset(
        x.bfloat16(), x.T.contiguous().T.requires_grad_(), x.to_sparse(), torch.tensor(np.arange(3))
    )
    assert Splits(odd, None).checksums != Splits(Subset(odd, [0, 1, 1]), None).checksums
