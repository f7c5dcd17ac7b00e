"""The audit log's files: the chain of hashes, older releases' logs, and logs as people copy them."""

import gzip
import json
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import lock_descriptor

from secagg_fl.errors import SetupError
from secagg_fl.protocol.refusal import Refusal
from secagg_fl.worker import audit as writer
from secagg_fl.worker.approvals import Approvals
from secagg_fl.worker.audit import Audit
from tests.worker.audits import account, audit, left, text

# Site a's, as releases 0.1 and 0.2 wrote them, and the last code without a chain. Never make them anew.
# Each ran rounds 1-3 with four sites, resumed with three, and asked for a dataset that no site has.
OLD = Path(__file__).with_name("old_logs")


def write(folder, count=6, first=1):
    for number in range(first, first + count):
        Audit(folder).record("reload", datasets=[f"d{number}"])
    return folder / "audit.jsonl"


def edit(log, change):
    log.write_bytes(b"".join(change(log.read_bytes().splitlines(keepends=True))))


def record_round(log, number, sites="abc", run="r1", **more):
    facts = {"kind": "train", "dataset": "d", "round": number, "task": f"{run} {number}", "approvals": {}}
    of_run = {"coordinator": "hub", "run": run, "number": number}
    log.record("sum", **of_run, purpose="main", protocol=2, sites=list(sites), **facts | more)
    log.record("opened", **of_run)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda old: [*old[:2], old[2].replace(b"d3", b"d9"), *old[3:]], "line 3: changed"),
        (lambda old: [*old[:5], old[5].replace(b"d6", b"d9")], "line 6: changed"),
        (lambda old: [*old[:5], old[5].replace(b": ", b":")], "line 6: changed"),
        (lambda old: [*old[:2], old[2][:-35] + b"0" * 32 + b'"}\n', *old[3:]], "line 3: changed"),
        (lambda old: [*old[:2], *old[3:]], "line 3: does not follow"),
        (lambda old: old[2:], "line 1: does not follow"),
        (lambda old: [*old[:4], old[1], *old[4:]], "lines 5, 6: does not follow"),
        (lambda old: [old[0], old[2], old[1], *old[3:]], "lines 2, 3, 4: does not follow"),
        (lambda old: [*old[:2], old[2][:40] + b"\n", *old[3:]], "line 3: no longer what"),
        (lambda old: [*old[:2], old[2][:-91] + b"}\n", *old[2:]], "line 3: no longer what"),
        (lambda old: [*old, *old], "line 7: begins a new chain"),
        (lambda old: [*old, b"checked, fine\n"], "line 7: not a line of an audit log"),
    ],
)
def test_a_change_shows_with_its_line(tmp_path, change, said):
    log = write(tmp_path)
    assert account(tmp_path)["files"][0]["chain"] == "unbroken"
    edit(log, change)
    found = account(tmp_path)
    (flag,) = found["flags"]
    assert flag.startswith(f"audit.jsonl, {said}") and found["files"][0]["chain"] == "broken"


@pytest.mark.parametrize("end", [b'{"for', b'{"format": 1, "time": "2', b"\0" * 5000])
def test_a_line_cut_short_is_no_tampering_and_the_chain_goes_on(tmp_path, end):
    edit(write(tmp_path), lambda old: [*old, end])
    for _ in range(2):
        found = account(tmp_path)
        assert not found["flags"] and found["notes"][0].startswith("audit.jsonl, line 7: cut short")
        write(tmp_path, 1, 7)


@pytest.mark.parametrize(
    "saved",
    [
        lambda lines: lines.replace("\n", "\r\n").encode(),
        lambda lines: lines.encode("utf-8-sig"),
        lambda lines: lines.rstrip().encode(),
        lambda lines: f"{lines}\n\n".encode(),
    ],
)
@pytest.mark.parametrize("has_old_lines", [False, True])
def test_a_log_that_an_editor_saved_is_no_tampering_and_the_chain_goes_on(tmp_path, saved, has_old_lines):
    log = Path(shutil.copy(OLD / "0.1.jsonl", tmp_path / "audit.jsonl")) if has_old_lines else write(tmp_path)
    clean = account(tmp_path)
    log.write_bytes(saved(log.read_text()))
    assert account(tmp_path) == clean
    write(tmp_path, 1)
    assert account(tmp_path)["files"][0]["chain"] == "unbroken"


def test_a_copy_in_utf_16_is_read_and_never_appended_to(tmp_path):
    log = write(tmp_path)
    clean = account(tmp_path)
    log.write_text(log.read_text(), encoding="utf-16")
    with pytest.raises(SetupError, match="saved as UTF-16"):
        Audit(tmp_path).record_command("trust")
    assert account(tmp_path) == clean


@pytest.mark.parametrize("release", ["0.1", "0.2", "unchained"])
def test_an_old_log_is_described_and_the_first_new_line_covers_it(tmp_path, release):
    log = Path(shutil.copy(OLD / f"{release}.jsonl", tmp_path / "audit.jsonl"))
    found = account(tmp_path)
    assert not found["flags"] and found["files"][0]["chain"] == "none"
    for what in ("model updates", "a model's scores"):
        part = left(found["jobs"][0], what)
        assert part["sites"] == ["a, b, c, d in rounds 1-3", "a, b, c in rounds 4-5"]
        assert part["what"].endswith("(5 sums)") and part["approval"] == "the policy needed none"
    assert "no dataset of that name" in found["jobs"][1]["refusals"][0]
    if release == "0.2":
        assert left(found["jobs"][2], "the model as")["sites"] == ["This site alone in rounds 1-2"]

    write(tmp_path)
    assert not account(tmp_path, "--hash", found["files"][0]["last_hash"])["flags"]
    log.write_bytes(log.read_bytes().replace(b'"round": 2', b'"round": 9', 1))
    assert f"lines 1-{found['files'][0]['lines']}: no longer what" in account(tmp_path)["flags"][0]


def test_a_round_summed_twice_is_found_in_an_old_log(tmp_path):
    (tmp_path / "audit.jsonl").write_text((OLD / "0.1.jsonl").read_text().replace('"round": 4', '"round": 3'))
    (flag,) = account(tmp_path)["flags"]
    assert "round 3, again without d" in flag and "the log does not say what was unmasked" in flag


def test_only_a_noted_hash_shows_a_cut_end_or_a_chain_made_anew(tmp_path):
    log = write(tmp_path)
    noted = account(tmp_path)["files"][0]["last_hash"]
    write(tmp_path, 2)
    assert "Up to line 6, audit.jsonl is as it was" in account(tmp_path, "--hash", noted.upper())["notes"][0]
    edit(log, lambda old: old[:5])
    assert not account(tmp_path)["flags"]
    assert "cut off or rewritten" in account(tmp_path, "--hash", noted)["flags"][0]
    log.unlink()
    write(tmp_path, 6, 2)
    assert "cut off or rewritten" in account(tmp_path, "--hash", noted)["flags"][0]


def test_rotated_files_are_read_oldest_first(tmp_path):
    log = Path(shutil.copy(OLD / "0.1.jsonl", tmp_path / "audit.jsonl"))
    log.write_text(log.read_text().replace('"time": "20', '"time": "19'))
    (tmp_path / "audit.jsonl.2.gz").write_bytes(gzip.compress(log.read_bytes()))
    log.unlink()
    record_round(Audit(tmp_path), 1, "abcd")
    log.rename(tmp_path / "audit.jsonl.1")
    record_round(Audit(tmp_path), 1, "abc")
    found = account(tmp_path)
    assert [file["name"] for file in found["files"]] == ["audit.jsonl.2.gz", "audit.jsonl.1", "audit.jsonl"]
    assert len(found["flags"]) == 1 and "again without d" in found["flags"][0]
    assert account(log, *tmp_path.glob("audit.jsonl.*")) == found
    assert not account(log)["flags"]


def test_threads_and_processes_append_at_once(tmp_path):
    script = "import pathlib, sys; from secagg_fl.worker.audit import Audit; print(flush=True); input()\n"
    script += "for n in range(400): Audit(pathlib.Path(sys.argv[1])).record('prune', runs=[n])"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as other:
        other.stdout.readline()
        with ThreadPoolExecutor() as pool:
            writing = [pool.submit(write, tmp_path, 200) for _ in range(3)]
            other.communicate(b"\n", 60)
    assert [each.exception() for each in writing] == [None] * 3
    (file,) = account(tmp_path)["files"]
    assert (file["lines"], file["chain"]) == (1000, "unbroken")


def test_a_lock_that_is_never_given_up_ends_in_a_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_LOCK_SECONDS", 0.01)
    with write(tmp_path).open("ab") as held, pytest.raises(Refusal) as caught:
        lock_descriptor(held.fileno())
        write(tmp_path)
    assert "keeps it locked" in caught.value.detail


def test_what_cannot_be_recorded_is_not_approved(tmp_path):
    (approvals := Approvals(tmp_path)).request("ab" * 32, "a model")
    (tmp_path / "audit.jsonl").mkdir()
    with pytest.raises(SetupError, match=r"audit\.jsonl"):
        approvals.approve("ab" * 8)
    assert not approvals.is_approved("ab" * 32)


def test_events_at_the_site_are_worded_and_none_stops_the_reader(tmp_path):
    log = Audit(tmp_path)
    for share in ([], [], [], ["model"]):
        more = {"lab": {"datasets": ["d"], "policy": {"share": share}}}
        log.record("start", release="0.3.0", policy={"min_workers": 3 + len(share)}, coordinators=more)
    log.record("roster", coordinator="hub", serial=2, added=["e"], removed=[], replaced=["b"])
    log.record("trust", added=[], removed=["c"])
    log.record("team", dataset="d", sites=["a", "b"])
    log.record("prune", runs=["d-1", "d-2"])
    log.record("refusal", coordinator="x", code="NOT_THE_COORDINATOR")
    log.record("later", what={"a": [1, {"b": None}]})
    log.record("sum", sites=5)
    log.record("task", run="r", config=7, selection={"where": 3})
    log.record("sum", run="r", purpose="main", sites=["\ud800"], privacy={"unit": []})
    log.record("sum", format=2)
    found = account(tmp_path)
    assert [event["what"] for event in found["events"]][1:] == [
        "Started with no change (2 times)",
        "Started with a change: min_workers from 3 to 4; coordinators.lab.policy.share from none to model",
        "Took a roster: coordinator hub; serial 2; added e; replaced b",
        "Changed whom it trusts: removed c",
        "Pinned a team: dataset d; sites a, b",
        "Removed its copies of old runs: runs d-1, d-2",
        "Turned away x: it does not serve that member as a coordinator",
        'An event that this release does not know, later: what a = 1, {"b": null}',
    ]
    assert "lines 11, 14: in a form that this release cannot read" in found["notes"][0]
    assert audit(tmp_path, "--html", tmp_path / "page.html").exit_code == 0


def test_foreign_text_stays_text_on_the_page_and_in_the_terminal(tmp_path):
    hostile = '<script>alert("x")</script>\x1b[2J\u202e\nFLAG'
    for sites in (["a", hostile], ["a"]):
        record_round(Audit(tmp_path), 1, sites, dataset=hostile, privacy={hostile: hostile})
    Audit(tmp_path).record(hostile, **{hostile: hostile})
    shown = audit(tmp_path, "--html", tmp_path / "page.html").output
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page and "http" not in page.replace("http-equiv", "")
    assert not any(mark in each for mark in ("\x1b", "\u202e", "\nFLAG") for each in (shown, page))


def test_since_leaves_out_earlier_jobs_and_repeats_but_no_break_in_the_chain(tmp_path):
    for sites in ("abcd", "abc"):
        record_round(Audit(tmp_path), 1, sites)
    earlier, later = (account(tmp_path, "--since", day) for day in ("2000-01-01", "2999-01-01"))
    assert [len(found[key]) for found in (earlier, later) for key in ("jobs", "flags")] == [1, 1, 0, 0]
    edit(tmp_path / "audit.jsonl", lambda old: old[1:])
    assert "line 1: does not follow" in account(tmp_path, "--since", "2999-01-01")["flags"][0]


def test_a_mistake_is_named_and_loses_nothing(tmp_path):
    assert "has no audit.jsonl" in text(tmp_path)
    before = (log := write(tmp_path)).read_bytes()
    (tmp_path / "rows.csv").write_text("age,ill\n40,1\n")
    (tmp_path / "cut.gz").write_bytes(gzip.compress(before)[:-20])
    for arguments, said in [
        ([tmp_path / "rows.csv"], "is not an audit log"),
        ([tmp_path / "cut.gz"], "is a damaged copy"),
        ([tmp_path / "absent"], "cannot read"),
        ([log, shutil.copy(log, tmp_path / "backup")], "one is a copy"),
        ([tmp_path, "--html", log], "should end in .html"),
        ([tmp_path, "--html", tmp_path / "absent/page.html"], "cannot write"),
        ([tmp_path, "--hash", "abc"], "is not a hash"),
    ]:
        result = audit(*arguments)
        assert (result.exit_code, said in result.output) == (2, True), result.output
    assert log.read_bytes() == before


def test_the_command_loads_no_torch(tmp_path):
    write(tmp_path)
    script = "import sys; from secagg_fl.cli import main; main(sys.argv[1:], standalone_mode=False)\n"
    script += "sys.exit('torch' in sys.modules)"
    command = [sys.executable, "-c", script, "audit", tmp_path, "--html", tmp_path / "page.html"]
    assert subprocess.run(command, capture_output=True, timeout=60).returncode == 0


@pytest.mark.slow
def test_ten_times_the_rounds_take_no_more_memory_and_no_more_words(tmp_path):
    log, peaks, lengths = Audit(tmp_path), [], []
    for rounds in (range(1, 100), range(100, 400), range(400, 4000)):
        for number in rounds:
            record_round(log, number, ["a", f"b{number % 7}", f"c{number % 11}", f"d{number % 13}"])
        tracemalloc.start()
        lengths.append(len(json.dumps(account(tmp_path))))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 100_000 and lengths[2] < lengths[1] + 20


def test_runs_that_take_turns_keep_their_own_rows_and_all_checks_count_as_one(tmp_path):
    log, where = Audit(tmp_path), {"where": [">", ["column", "age"], ["number", 40]]}
    for run, news in [("r1", {"selection": where, "selection_id": "s"}), ("r2", {})]:
        log.record("link", coordinator="hub", run=run)
        log.record("task", coordinator="hub", run=run, kind="train", dataset="d", round=1, **news)
    for number in range(1, 21):
        record_round(log, number, "abc", "r1", selection_id="s")
        record_round(log, number, "abd", "r2")
        log.record("check", coordinator="hub", run=f"check {number}")
        record_round(log, 1, "abcd", f"check {number}", kind="survey", task="the same")
    found = account(tmp_path)
    assert not found["flags"]
    assert [(job["title"], *job["selection"], *job["released"][0]["sites"]) for job in found["jobs"]] == [
        ("Job r1", "Rows: those where `age` is above 40", "a, b, c in rounds 1-20"),
        ("Job r2", "Rows: all", "a, b, d in rounds 1-20"),
        ("Checks and statistics", "Rows: all", "a, b, c, d"),
    ]
    (tmp_path / "audit.jsonl").rename(tmp_path / "moved")
    record_round(log, 21, "abc", "r1", selection_id="s")
    assert "is in an earlier file" in account(tmp_path)["jobs"][0]["selection"][0]
