"""Members in the working folder, and the commands that their operators run."""

import json
import tomllib
from pathlib import Path

import pytest

import secagg_fl as fl
from secagg_fl.transport.roster import read_roster
from secagg_fl.transport.trust import TrustFolder
from tests.cli.commands import cli

ADDRESS = "127.0.0.1:8700"


def certificate(folder):
    trust = TrustFolder(Path(folder))
    return trust.file_of(trust.identity().member)


def made(folder, name=None):
    fl.init(folder, name)
    return certificate(folder)


def issue(*arguments, hub="hub"):
    result = cli("roster", hub, *arguments)
    assert result.exit_code == 0, result.output
    return read_roster(Path(hub, "roster.txt"))


def join(site, *flags, file="hub/roster.txt"):
    return cli("join", site, file, "--fingerprint", read_roster(Path(file)).fingerprint, *flags)


def joined(site, *flags, **file):
    result = join(site, *flags, **file)
    assert result.exit_code == 0, result.output
    return result.stdout


def trusted(folder):
    return dict(TrustFolder(Path(folder))())


def settings(file):
    return tomllib.loads(Path(file).read_text("utf-8"))


def events(folder):
    return [json.loads(line) for line in Path(folder, "audit.jsonl").read_text().splitlines()]


def state(folder):
    return {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file() and p.suffix != ".lock"}


@pytest.fixture
def first(tmp_path, monkeypatch):
    """The first roster of hub, with the sites a, b and c. Nobody has joined it."""
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("x,y\n1,0\n")
    fl.init("hub")
    return issue(*(made(name) for name in "abc"), "--address", ADDRESS)
