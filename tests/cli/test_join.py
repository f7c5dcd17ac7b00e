import os
import re
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

import secagg_fl as fl
from secagg_fl.transport.trust import TrustFolder
from tests.cli.commands import (
    PATIENCE,
    REPOSITORY,
    SECAGG_FL,
    assert_refused,
    cli,
    metrics_in,
    posix_only,
    save_rows,
)
from tests.cli.consortium import (
    ADDRESS,
    certificate,
    events,
    issue,
    join,
    joined,
    made,
    settings,
    state,
    trusted,
)
from tests.cli.consortium import first as first
from tests.cli.sites import free_address

DATA = ("--dataset", "d=rows.csv", "--label", "y")
OTHER = "127.0.0.1:8800"


def remarks(output):
    return dict(re.findall(r"(?m)^  (\S+) +[0-9a-f:]{49} *(.*)$", output))


def test_a_join_fills_trust_and_the_settings(first):
    shutil.copy("rows.csv", "a")
    output = joined(
        "a", "--dataset", "d=a/rows.csv", "--label", "y", "--ignore", "id", "--test-fraction", ".25"
    )
    assert remarks(output) == {"a": "this site", "b": "added", "c": "added", "hub": "coordinator, added"}
    assert "not only with the coordinator" in output
    assert trusted("a") == first.members
    assert settings("a/worker.toml") == {
        "coordinator": "hub",
        "connect": ADDRESS,
        "datasets": {"d": {"train": "rows.csv", "label": "y", "ignore": ["id"], "test_fraction": 0.25}},
        "policy": {"min_workers": 3, "min_protocol": 2},
    }
    text = Path("a/worker.toml").read_text()
    assert text.index("\nconnect = ") < text.index("[")  # above the headings that are commented out
    facts = {"coordinator": "hub", "serial": 1, "fingerprint": first.fingerprint, "added": ["b", "c", "hub"]}
    assert events("a")[0].items() >= {"event": "roster", **facts}.items()
    assert f"roster 1 of hub: {first.fingerprint}" in cli("trust", "a").stdout


def test_nothing_changes_without_the_fingerprint(first):
    before, command = state("a"), ("join", "a", "hub/roster.txt", *DATA)
    wrong = first.fingerprint[:-1] + ("1" if first.fingerprint.endswith("0") else "0")
    assert_refused(cli(*command), "--fingerprint")
    assert_refused(cli(*command, "--fingerprint", wrong), "not this roster's fingerprint")
    for part in ("", "yes", first.fingerprint[:9], first.members["hub"].fingerprint):
        assert_refused(cli(*command, "--fingerprint", part), "whole fingerprint")
    assert state("a") == before
    assert cli(*command, "--fingerprint", first.fingerprint.upper().replace(":", " ")).exit_code == 0


@posix_only
def test_a_terminal_is_asked_and_torch_is_not_loaded(first):
    keyboard, terminal = os.openpty()
    os.write(keyboard, f"{first.fingerprint}\n".encode())
    command = [sys.executable, "-X", "importtime", "-m", "secagg_fl", "join", "a", "hub/roster.txt"]
    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=PATIENCE)
    os.close(keyboard)
    os.close(terminal)
    assert "Type the fingerprint" in done.stdout
    assert trusted("a") == first.members
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_a_later_roster_adds_removes_and_replaces(first):
    joined("a", *DATA)
    shutil.copy("hub/roster.txt", "old.txt")
    second = issue(made("d"), made("new", "c"), "--remove", "b", "--replace", "c")
    output = joined("a")
    assert remarks(output).items() >= {"b": "REMOVED", "c": "KEY REPLACED", "d": "added"}.items()
    assert "needs no restart" in output
    assert trusted("a") == second.members
    assert events("a")[-1].items() >= {"added": ["d"], "removed": ["b"], "replaced": ["c"]}.items()
    before = state("a")
    assert_refused(join("a", file="old.txt"), "is older than roster 2")
    assert "already joined" in cli("join", "a", "hub/roster.txt", *DATA).stdout
    assert state("a") == before


def test_a_site_must_find_itself(first):
    fl.init("d")
    assert_refused(join("d"), "d, is not in the roster")
    fl.init("other", "a")
    assert_refused(join("other"), "has another key", "tell the other members")
    fl.init("b", "e")
    assert_refused(join("b"), "calls this site b")


def test_joining_again_does_not_undo_a_removal(first):
    joined("a")
    assert cli("trust", "a", "--remove", "b").exit_code == 0
    assert events("a")[-1].items() >= {"event": "trust", "added": [], "removed": ["b"]}.items()
    assert "no longer holds b" in joined("a")
    assert "b" not in trusted("a")
    issue(made("d"))
    assert "brings back b" in joined("a")


def test_trust_removes_only_other_members_that_it_has(first):
    joined("a")
    before = state("a")
    assert_refused(cli("trust", "a", "--remove", "b", "--remove", "a"), "this member itself")
    assert_refused(cli("trust", "a", "--remove", "hup"), "unknown member 'hup'")
    assert state("a") == before
    assert cli("trust", "a", made("new", "b"), "--remove", "b").exit_code == 0
    assert trusted("a")["b"] == trusted("new")["b"]


BY_HAND = """\
# Ours, since März.
coordinator = "hub"  # theirs
listen = "127.0.0.1:8711"
datasets.d = { train = "rows.csv", label = "y" }

[policy]
min_workers = 4  # the board said so
"""


def test_a_folder_kept_by_hand_takes_a_roster(first):
    shutil.copy(certificate("b"), "a/trust/c.crt")
    cli("trust", "a", certificate("hub"), made("gone"))
    Path("a/worker.toml").write_text(BY_HAND, "utf-16")
    Path("a/trust/.budget-mark").write_text("stays")
    assert remarks(joined("a")).items() >= {"b": "", "c": "added", "gone": "REMOVED"}.items()
    assert trusted("a") == first.members
    assert Path("a/worker.toml").read_text("utf-16") == BY_HAND
    assert Path("a/trust/.budget-mark").exists()


def test_an_address_of_the_operators_stays_until_the_rosters_changes(first):
    joined("a", *DATA)
    file = Path("a/worker.toml")
    file.write_text(file.read_text().replace(f'\nconnect = "{ADDRESS}"', '\nconnect = "localhost:1"  # mine'))
    file.chmod(0o600)
    before, mode = file.read_text(), file.stat().st_mode
    issue(made("d"))
    joined("a")
    assert file.read_text() == before
    issue("--address", OTHER)
    output = joined("a")
    assert f"from {ADDRESS} to {OTHER}" in output
    assert "restart it" in output
    assert (file.read_text(), file.stat().st_mode) == (before.replace("localhost:1", OTHER), mode)


def test_sites_that_listen(first):
    issue("--address", "none")
    joined("a", "--listen", "127.0.0.1:8711", *DATA)
    assert "listens on 127.0.0.1:8701" in joined("b", *DATA)
    values = settings("a/worker.toml")
    assert (values["listen"], "connect" in values) == ("127.0.0.1:8711", False)


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        (["--dataset", "d=none.csv"], "there is no"),
        (["--dataset", "rows.csv"], "NAME=FILE"),
        (["--dataset", "=rows.csv"], "a name of its own"),
        (["--label", "y"], "need --dataset"),
        ([*DATA, "--test-fraction", "25"], "below 1"),
        (["--listen", "8701"], "host:port"),
    ],
)
def test_a_mistake_in_a_flag_changes_nothing(first, flags, part):
    before = state("a")
    assert_refused(join("a", *flags), part)
    assert state("a") == before


def test_what_cannot_be_recorded_is_not_done(first):
    Path("a/audit.jsonl").mkdir()
    before = state("a")
    assert_refused(join("a"), "audit.jsonl")
    assert_refused(cli("trust", "a", certificate("b")), "audit.jsonl")
    assert state("a") == before


@pytest.mark.parametrize("renames", range(4))
def test_a_second_run_finishes_a_join_that_was_cut_short(first, monkeypatch, renames):
    joined("a", *DATA)
    second = issue(made("d"), made("new", "c"), "--remove", "b", "--replace", "c", "--address", OTHER)
    real, left = Path.replace, iter(range(renames))

    def rename(path, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return real(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", rename)
        assert join("a").exit_code == 1
    assert {"a", "hub"} <= trusted("a").keys()
    joined("a")
    assert (trusted("a"), settings("a/worker.toml")["connect"]) == (second.members, OTHER)


def test_a_member_removed_while_trust_is_read_is_no_error(first, monkeypatch):
    real = TrustFolder._list
    monkeypatch.setattr(TrustFolder, "_list", lambda self: (real(self), Path("hub/trust/b.crt").unlink())[0])
    assert list(trusted("hub")) == ["a", "c", "hub"]


@pytest.fixture
def second(first):
    """Another coordinator's roster, which shares a and b with the first."""
    fl.init("lab")
    issue(certificate("a"), certificate("b"), made("e"), "--address", OTHER, hub="lab")
    return "lab/roster.txt"


def test_a_second_coordinator_gets_only_what_is_named(second):
    joined("a", *DATA)
    before = Path("a/worker.toml").read_bytes()
    assert "gives lab nothing" in joined("a", file=second)
    assert Path("a/worker.toml").read_bytes() == before
    assert list(trusted("a")) == ["a", "b", "c", "e", "hub", "lab"]

    assert_refused(join("a", "--dataset", "d", "--label", "x", file=second), "also serves hub")
    joined("a", "--dataset", "new=rows.csv", file=second)
    values = settings("a/worker.toml")
    assert (values["coordinator"], values["connect"]) == ("hub", ADDRESS)
    assert values["coordinators"] == {
        "hub": {"datasets": ["d"]},
        "lab": {"datasets": ["new"], "connect": OTHER},
    }

    joined("a", "--dataset", "d", file=second)
    joined("a", "--dataset", "more=rows.csv")
    served = {name: table["datasets"] for name, table in settings("a/worker.toml")["coordinators"].items()}
    assert served == {"hub": ["d", "more"], "lab": ["new", "d"]}


def test_a_first_coordinator_of_any_name_takes_the_starters_place(second):
    joined("a", *DATA, file=second)
    assert "gives hub nothing" in joined("a")
    assert settings("a/worker.toml").items() >= {"coordinator": "lab", "connect": OTHER}.items()


def test_a_coordinator_with_no_roster_keeps_its_members(second):
    cli("trust", "a", "hub/trust/hub.crt", "hub/trust/c.crt")
    Path("a/worker.toml").write_text(BY_HAND, "utf-8")
    assert "hub has no roster here" in joined("a", "--dataset", "d", file=second)
    assert list(trusted("a")) == ["a", "b", "c", "e", "hub", "lab"]
    assert set(BY_HAND.splitlines()) <= set(Path("a/worker.toml").read_text("utf-8").splitlines())
    assert settings("a/worker.toml")["coordinators"]["lab"] == {"datasets": ["d"], "connect": OTHER}
    assert settings("a/worker.toml")["coordinators"]["hub"] == {"datasets": ["d"], "sites": ["a", "c"]}


def test_one_roster_cannot_change_anothers_member(second):
    joined("a", *DATA)
    joined("a", file=second)
    old, new = trusted("a")["b"], made("new", "b")
    issue("--remove", "b", hub="lab")
    assert "kept in trust/ for another: b" in joined("a", file=second)
    issue(new, hub="lab")
    assert_refused(join("a", file=second), "gives b another key than it has for hub", "--remove b")
    assert trusted("a")["b"] == old

    cli("trust", "a", "--remove", "b")
    joined("a", file=second)
    issue(new, "--replace", "b")
    joined("a")
    assert trusted("a")["b"] == trusted("new")["b"]
    issue(made("c", "z"), hub="lab")
    assert_refused(join("a", file=second), "gives c another name (z)")


async def test_running_workers_take_a_new_roster(first):
    issue("--address", address := free_address())
    config = fl.ModelConfig(model="linear")

    async with AsyncExitStack() as stack:

        async def start(name):
            save_rows(f"{name}/rows.npz", 2 ** (4 + "abcd".index(name)))
            joined(name, "--dataset", f"d={name}/rows.npz")
            await stack.enter_async_context(fl.Worker.from_file(f"{name}/worker.toml"))

        hub = await stack.enter_async_context(fl.Coordinator("hub", listen=address))
        for name in "abc":
            await start(name)
        await hub.fit(config, dataset="d", rounds=1, progress=False)
        issue(made("d"), "--remove", "b")
        joined("a")
        joined("c")
        await start("d")
        await hub.fit(config, dataset="d", rounds=1, progress=False)

    sums = [event["sites"] for event in events("a") if event["event"] == "sum"]
    assert (sorted(sums[0]), sorted(sums[-1])) == (["a", "b", "c"], ["a", "c", "d"])


@pytest.mark.slow
def test_five_members_reach_a_round_with_two_commands_at_each_site(tmp_path, start):
    def run(*arguments):
        program = start(*SECAGG_FL, *arguments)
        assert program.finish() == 0, program.output
        return program.output

    hub, sites = tmp_path / "hub", [tmp_path / name for name in "abcd"]
    for folder in (hub, *sites):
        run("init", folder)
    printed = run("roster", hub, *(site / "trust" for site in sites), "--address", free_address())
    flags = ["--fingerprint", re.search(r"fingerprint +(\S+)", printed)[1], "--label", "outcome", "--start"]
    workers = []
    for site, table in zip(sites, "abca", strict=True):
        data = ["--dataset", f"example={REPOSITORY}/docs/tutorials/patients/clinic-{table}.csv"]
        workers.append(
            start(*SECAGG_FL, "join", site, hub / "roster.txt", *data, "--ignore=patient_id", *flags)
        )
    for worker in workers:
        worker.wait_for("ready on")
    job = hub / "job.toml"
    job.write_text(job.read_text().replace("net.py:Net", "linear").replace("rounds = 20", "rounds = 1"))
    run("run", job)

    assert len(metrics_in(hub / "runs/example")) == 1
    for site in sites:
        assert [sorted(e["sites"]) for e in events(site) if e["event"] == "sum"][-1] == list("abcd")
