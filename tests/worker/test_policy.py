"""A site stays in control: its least cohort, its approvals, its limits and its audit log."""

import json
import logging
import re

import pytest
from click.testing import CliRunner
from torch import nn

import secagg_fl as fl
from secagg_fl.cli import main
from tests.federation import HUB, linear, make_members, rows


async def with_strict_site(federation, policy, others="abc"):
    make_members(federation.root, [HUB, *others, "strict"])
    for name in others:
        await federation.add(name, (rows(9), rows(4)))
    await federation.add("strict", (rows(9173), rows(4)), policy=policy)


def audit(federation):
    return [
        json.loads(line) for line in (federation.root / "strict" / "audit.jsonl").read_text().splitlines()
    ]


@pytest.mark.parametrize("min_workers", [5, "all"])
async def test_a_site_stays_out_of_a_sum_that_is_too_small_for_it(federation, min_workers):
    await with_strict_site(federation, {"min_workers": min_workers}, others="abcd")

    async def stop_one(_):
        await federation.stop("d")

    history = (await federation.fit(fl.ModelConfig(linear()), rounds=2, on_round=stop_one)).history

    assert [len(record["workers"]) for record in history] == [5, 3]
    assert "min_workers asks for 5 sites, and there are 4" in history[1]["dropped"]["strict"]
    assert {len(entry["sites"]) for entry in audit(federation) if entry["event"] == "sum"} == {5}


async def test_a_model_waits_for_approval_and_another_architecture_waits_again(federation):
    await with_strict_site(federation, {"require_approval": True})
    folder = str(federation.root / "strict")

    def approve_after_round_2(record):
        if record["round"] == 2:
            model_id = re.search(r"secagg-fl approve FOLDER (\w+)", record["dropped"]["strict"])[1]
            listing = CliRunner().invoke(main, ["approve", folder]).output
            assert model_id in listing and "Linear" in listing and "hub" in listing
            assert CliRunner().invoke(main, ["approve", folder, model_id]).exit_code == 0

    async def took_part(model, **settings):
        history = (await federation.fit(fl.ModelConfig(model), **settings)).history
        return ["strict" in record["workers"] for record in history]

    assert await took_part(linear(), rounds=3, on_round=approve_after_round_2) == [False, False, True]
    assert "No model or study waits" in CliRunner().invoke(main, ["approve", folder]).output
    assert await took_part(linear(seed=5)) == [True]
    assert await took_part(nn.Sequential(nn.Linear(5, 3), nn.ReLU())) == [False]
    assert CliRunner().invoke(main, ["approve", folder, "../../identity"]).exit_code == 2


def nested(depth):
    return {"inner": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("limit", "value", "config"),
    [
        ("max_parameters", 17, {}),
        ("max_parameters", 1000, {"model": nn.Sequential(nn.Linear(5, 300_000), nn.Linear(300_000, 3))}),
        ("max_graph_nodes", 5, {"model": nn.Sequential(linear(), *(nn.Tanh() for _ in range(9)))}),
        ("max_epochs", 2, {"epochs": 3}),
        ("max_members", 3, {}),
        ("max_nesting", 32, {"args": nested(40)}),
        ("max_message_bytes", 2**18, {"args": {"essay": "x" * 2**18}}),
    ],
)
async def test_a_job_over_a_limit_is_refused_by_name(federation, limit, value, config):
    policy = {"max_nesting": 100}
    make_members(federation.root, [HUB, *"abc", "strict"])
    for name in ("a", "b", "c", "strict"):
        await federation.add(name, rows(2), policy=policy | {limit: value} if name == "strict" else policy)

    result = await federation.fit(fl.ModelConfig(**{"model": linear(), **config}), rounds=2)

    for record in result.history:
        assert record["workers"] == ["a", "b", "c"]
        assert limit in record["dropped"]["strict"]


async def test_the_audit_log_says_who_asked_for_what_and_holds_no_figures(federation):
    await with_strict_site(federation, {})
    (federation.root / "strict" / "audit.jsonl").write_text("")
    await federation.fit(fl.ModelConfig(linear(), epochs=2, batch_size=0))
    with pytest.raises(fl.JobError):
        await federation.fit(fl.ModelConfig(linear()), dataset="secret")

    entries = audit(federation)
    assert [entry["event"] for entry in entries] == [
        *("link", "task", "sum", "opened", "sum", "opened", "task", "sum", "opened", "task"),
        *("link", "task", "refusal"),
    ]
    assert {entry["coordinator"] for entry in entries} == {HUB}
    assert (
        entries[1].items()
        >= {"kind": "train", "dataset": "d", "config": {"epochs": 2, "batch_size": 0}}.items()
    )
    assert entries[4]["sites"] == ["a", "b", "c", "strict"]
    assert (entries[-2]["dataset"], entries[-1]["code"]) == ("secret", "NO_DATASET")
    assert {key for entry in entries for key in entry} == {
        *("format", "time", "event", "coordinator", "fingerprint", "run", "kind", "dataset", "round"),
        *("model", "config", "number", "purpose", "sites", "code", "about"),
        *("protocol", "task", "releases", "approvals", "split", "after", "hash"),
    }


async def test_a_line_cut_short_does_not_spoil_the_next(federation):
    await with_strict_site(federation, {})
    path = federation.root / "strict" / "audit.jsonl"
    path.write_text('{"format": 1, "ti')
    await federation.fit(fl.ModelConfig(linear()))
    cut, first, *_ = path.read_text().splitlines()
    assert (cut, json.loads(first)["event"]) == ('{"format": 1, "ti', "link")


async def test_a_site_that_cannot_keep_its_audit_log_enters_no_sum(federation):
    await with_strict_site(federation, {})
    path = federation.root / "strict" / "audit.jsonl"

    def block_the_log(record):
        if record["round"] == 1:
            path.unlink()
            path.mkdir()

    history = (await federation.fit(fl.ModelConfig(linear()), rounds=2, on_round=block_the_log)).history
    assert "cannot write its audit log" in history[1]["dropped"]["strict"]


async def test_text_from_other_members_cannot_drive_a_terminal_or_forge_a_line(federation, caplog, capsys):
    caplog.set_level(logging.INFO)
    hostile = "\x1b[2J\nforged line\u202e"
    names = ["a", "b", "[bold red]c"]
    make_members(federation.root, [HUB, *names])
    for name in names:
        await federation.add(name, None, datasets={hostile: rows(3)}, policy={"require_approval": True})

    with pytest.raises(fl.JobError, match=r"\[bold red\]c, a, b: it waits"):
        await federation.fit(fl.ModelConfig(linear(), args={hostile: hostile}), dataset=hostile)
    with pytest.raises(fl.JobError):
        await federation.fit(fl.ModelConfig(linear(), trainer=hostile), dataset=hostile)

    listing = CliRunner().invoke(main, ["approve", str(federation.root / "a")], color=True).output
    logged = "\n".join(caplog.messages)
    for text in (listing, logged, (federation.root / "a" / "audit.jsonl").read_text()):
        assert "forged line" in text
        assert not re.search("\x1b|\u202e|\nforged", text)


@pytest.mark.parametrize("name", ["../up", "a/b", "a\\b", "\x1b[31m", "a\nb", ".hidden", "", "NUL", "x" * 65])
def test_a_name_that_is_unsafe_as_a_path_or_on_a_terminal_is_refused(tmp_path, name):
    with pytest.raises(fl.SetupError, match="cannot be a member's name"):
        fl.init(tmp_path / "member", name=name)
    assert not list(tmp_path.iterdir())
