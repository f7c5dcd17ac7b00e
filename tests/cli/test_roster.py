import base64
import hashlib
import json
import os
import shutil
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

import secagg_fl as fl
from secagg_fl.transport.roster import joined_members, read_roster
from secagg_fl.transport.trust import TrustFolder
from tests.cli.commands import assert_refused, cli
from tests.cli.consortium import ADDRESS, certificate, issue, join, joined, made, settings, state, trusted
from tests.cli.consortium import first as first


def test_a_roster_sets_up_the_coordinator(first):
    assert (first.serial, first.coordinator, str(first.address)) == (1, "hub", ADDRESS)
    assert list(first.members) == ["a", "b", "c", "hub"]
    assert trusted("hub") == first.members
    job = settings("hub/job.toml")
    assert (job["listen"], "workers" in job) == (ADDRESS, False)


def test_the_fingerprint_is_as_the_reference_says(first):
    fields = json.loads(Path("hub/rosters/hub.json").read_text())
    del fields["signature"]
    content = b"secagg-fl roster\0" + json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
    assert first.fingerprint.replace(":", "") == hashlib.sha256(content).hexdigest()[:48]
    assert first.fingerprint not in Path("hub/roster.txt").read_text()


def test_only_a_change_makes_a_new_roster(first):
    before = state("hub")
    assert issue() == issue("c/trust", "a/trust/a.crt", "--address", ADDRESS) == first
    assert state("hub") == before
    later = [issue(made("d")), issue("--remove", "a"), issue("--address", "none")]
    assert [roster.serial for roster in later] == [2, 3, 4]
    assert len({roster.fingerprint for roster in (first, *later)}) == 4
    assert (list(trusted("hub")), issue().address) == (["b", "c", "d", "hub"], None)


def test_a_job_file_of_the_users_is_left_alone(first):
    before = Path("hub/job.toml").read_bytes()
    assert 'needs: listen = "127.0.0.1:9000"' in cli("roster", "hub", "--address", "127.0.0.1:9000").stdout
    assert Path("hub/job.toml").read_bytes() == before


def test_a_new_key_must_be_asked_for(first):
    new = made("new", "b")
    assert_refused(cli("roster", "hub", new), "--replace b")
    second = issue(new, "--replace", "b")
    assert second.members["b"] == trusted("new")["b"] == trusted("hub")["b"]
    assert issue(new, "--replace", "b") == second


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        (["--remove", "hub"], "this member itself"),
        (["--remove", "z"], "unknown member 'z'"),
        (["--replace", "a"], "new .crt file"),
        (["--address", "hub"], "host:port"),
        (["--address", "0.0.0.0:8700"], "no site can dial"),
        (["--remove", "a", "--serial", "1"], "2 or more"),
        (["--serial", str(10**12)], "serial runs from"),
        (["a"], "holds no .crt file"),
        (["a/identity.key"], "not a member's certificate"),
        (["--remove", "a", "--out", "hub/identity.key"], "is not a roster"),
        (["--remove", "a", "--out", "none/roster.txt"], "not a folder"),
    ],
)
def test_a_mistake_changes_nothing(first, arguments, part):
    before = state("hub")
    assert_refused(cli("roster", "hub", *arguments), part)
    assert state("hub") == before


def test_the_first_roster_needs_sites_and_an_address(first):
    fl.init("other")
    assert_refused(cli("roster", "other", "--address", ADDRESS), "name the sites' certificates")
    assert_refused(cli("roster", "other", "a/trust"), "--address none")


@pytest.mark.parametrize(
    "names",
    [("site", "SITE"), ("site-1", "site_l"), ("Zürich", "Zurich"), ("sofa", "s\u043efa"), ("é", "e\u0301")],
)
def test_names_that_look_alike_are_refused(first, names):
    assert_refused(cli("roster", "hub", made("one", names[0]), made("two", names[1])), "look alike")


def test_names_that_merely_resemble_each_other_pass(first):
    names = ["clinic-i", "clinic-l", "site-1", "site-10", "東京", "Москва"]
    assert issue(*map(made, names)).members.keys() >= set(names)


def test_a_key_or_a_name_twice_is_refused(first):
    shutil.copy(made("d"), "d.crt")
    assert_refused(cli("roster", "hub", "d.crt", made("d", "e")), "d and e have the same key")
    assert_refused(cli("roster", "hub", "d.crt", made("other", "d")), "give d different keys")
    assert_refused(cli("roster", "hub", made("former", "hub")), "not hub's present one")


def test_a_site_makes_no_roster_and_a_coordinator_joins_none(first):
    joined("a")
    assert_refused(cli("roster", "a", "--address", ADDRESS), "has joined the roster of hub")
    assert_refused(join("hub"), "only a site's folder")


def test_a_coordinator_that_lost_its_key(first):
    joined("a")
    shutil.copy("hub/roster.txt", "old.txt")
    certificate("hub").unlink()
    Path("hub/identity.key").unlink()
    fl.init("hub")
    second = issue()
    assert "hub has signed with a NEW KEY" in joined("a")
    assert trusted("a") == second.members != first.members
    assert_refused(join("a", file="old.txt"), "is older than roster 2")


def test_a_coordinator_that_lost_its_last_roster(first):
    joined("a")
    shutil.rmtree("hub/rosters")
    issue(made("d"), "--address", ADDRESS)
    assert_refused(join("a"), "differs from roster 1", "--serial 2")
    issue("--serial", "2")
    joined("a")
    assert "d" in trusted("a")


MAILED = {
    "crlf and a bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "in a message": lambda text: f"Grüße!\n\n{text}\n-- \nThe office".encode("cp1252"),
    "quoted twice": lambda text: (text + textwrap.indent(text, "> > ")).encode(),
    "rewrapped": lambda text: textwrap.fill(text, 20, break_on_hyphens=False).encode(),
    "one line": lambda text: text.replace("\n", "\u00a0").replace("-----", "\u2014").encode(),
}


@pytest.mark.parametrize("mail", MAILED.values(), ids=MAILED)
def test_a_mailed_roster_is_the_same(first, mail):
    Path("mailed.txt").write_bytes(mail(Path("hub/roster.txt").read_text()))
    assert read_roster(Path("mailed.txt")) == first


def armoured(data):
    return (
        f"-----BEGIN SECAGG-FL ROSTER-----\n{base64.b64encode(data).decode()}\n-----END SECAGG-FL ROSTER-----"
    )


def test_a_damaged_roster_is_refused(first):
    text, fields = first.as_text(), json.loads(first.as_json())
    edits = {"serial": 2, "address": None, "coordinator": "a", "certificates": fields["certificates"][1:]}
    damaged = [text[: len(text) // 2 + cut] for cut in range(4)]
    damaged += [armoured(json.dumps(fields | {key: value}).encode()) for key, value in edits.items()]
    damaged += [armoured(data) for data in (b"[" * 100_000, b"[]", b"{}", b'{"format": "1"}', b"\xff")]
    cases = dict.fromkeys(damaged, "cut short, or was changed") | {
        "": "is not a roster",
        Path("a/trust/a.crt").read_text(): "is not a roster",
        text + issue("--remove", "c").as_text(): "more than one roster",
        armoured(b'{"format": 2}'): "later release",
    }
    before = state("a")
    for content, part in cases.items():
        Path("bad.txt").write_text(content)
        assert_refused(cli("join", "a", "bad.txt"), "bad.txt", part)
    assert state("a") == before


def test_a_site_checks_the_names_itself(first):
    fl.init("other", "B")
    roster = replace(first, members={**first.members, **trusted("other")})
    signature = TrustFolder(Path("hub")).identity().key.sign(roster._content())
    Path("bad.txt").write_text(replace(roster, signature=signature).as_text())
    assert_refused(cli("join", "a", "bad.txt"), "'B' and 'b' look alike")


def test_a_huge_file_is_not_read(first):
    with Path("huge").open("wb") as file:
        file.truncate(2**24 + 1)
    assert_refused(cli("join", "a", "huge"), "larger than 16 MiB")
    assert_refused(cli("roster", "hub", "huge"), "larger than 16 MiB")


def test_only_a_regular_file_is_read(first):
    assert_refused(cli("join", "a", os.devnull), "it is not a file")
    assert_refused(cli("trust", "a", os.devnull), "it is not a file")


def test_joined_members_follows_the_folder(first):
    site = Path("a").absolute()
    assert joined_members(site) == {}
    joined("a")
    assert joined_members(site) == {"hub": {"a", "b", "c", "hub"}}
    issue("--remove", "b")
    shutil.copy("hub/roster.txt", "a/rosters")  # to save it there is not to join it
    assert "b" in joined_members(site)["hub"]
    joined("a")
    assert joined_members(site) == {"hub": {"a", "c", "hub"}}
    Path("a/rosters/hub.json").rename("a/rosters/hub - Copy.json")
    with pytest.raises(fl.SetupError, match="is a copy"):
        joined_members(site)
    Path("a/rosters/hub - Copy.json").write_text("{")
    with pytest.raises(fl.SetupError, match="cut short"):
        joined_members(site)
