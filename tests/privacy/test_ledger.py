"""The ledger across restarts, kills, rivals and damage."""

import errno
import itertools
import json
import multiprocessing
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from secagg_fl.files import replacing
from secagg_fl.privacy import ledger as ledgers
from secagg_fl.privacy import marks
from secagg_fl.privacy.accountant import Steps, epsilon
from secagg_fl.privacy.budget import Budget
from secagg_fl.privacy.ledger import Ledger, LedgerDamaged, OverBudget
from secagg_fl.starter import init

ROUND = Steps(0.1, 3.0, 10)
BUDGET = Budget(epsilon=1.0, delta=1e-5)  # five such rounds cost 0.98, and six 1.08
RUN = b"a run"


@pytest.fixture
def folder(tmp_path):
    init(tmp_path / "site")
    return tmp_path / "site"


def started(folder, *datasets):
    ledger = Ledger(folder)
    ledger.open(datasets or ["heart"])
    return ledger


def used(folder):
    ledger = started(folder)
    ledger.charge("heart", BUDGET, RUN, 1, ROUND)
    return ledger


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def assert_spends_nothing(folder, running, match):
    for attempt in (
        lambda: running.charge("heart", BUDGET, RUN, 2, ROUND),
        lambda: started(folder),
        lambda: Ledger(folder).spent("heart", BUDGET),
    ):
        with pytest.raises(LedgerDamaged, match=rf"ledger\.json {match}"):
            attempt()


def test_a_budget_for_five_rounds_refuses_the_sixth_across_a_restart(folder):
    for numbers in ((1, 2, 3), (4, 5)):
        ledger = started(folder)
        spent = [ledger.charge("heart", BUDGET, RUN, number, ROUND) for number in numbers][-1]
    for run in (RUN, b"another job"):
        with pytest.raises(OverBudget, match="Round 6 would make it"):
            ledger.charge("heart", BUDGET, run, 6, ROUND)
    assert Ledger(folder).spent("heart", BUDGET) == spent == epsilon([Steps(0.1, 3.0, 50)], 1e-5)


def test_histories_are_kept_by_dataset_and_run_whatever_the_name(folder):
    odd = '../"x"\n\udc80'
    ledger = used(folder)
    before = files(folder.parent)
    started(folder, "heart", odd).charge(odd, BUDGET, b"other", 1, ROUND._replace(count=20))
    assert ledger.history("heart") == ledger.history("heart", RUN) == [ROUND]
    assert ledger.history(odd) == [(0.1, 3.0, 20)]
    assert ledger.history(odd, RUN) == []
    assert files(folder.parent) == before


def test_looking_or_starting_without_a_budget_creates_nothing(folder):
    before = files(folder)
    Ledger(folder).open([])
    assert Ledger(folder).check("heart", BUDGET, 1, ROUND) > 0
    assert Ledger(folder).spent("heart", BUDGET) == 0
    assert files(folder) == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"{}",
        lambda data: b"[]",
        lambda data: b"\xff" * 50,
        lambda data: data[:-9],
        lambda data: data.replace(b'"count": 10', b'"count": 1'),
        lambda data: json.dumps(json.loads(data) | {"charges": []}).encode(),
    ],
)
def test_a_damaged_ledger_is_refused_and_left_as_it_is(folder, damage):
    running = used(folder)
    running.path.write_bytes(damaged := damage(running.path.read_bytes()))
    assert_spends_nothing(folder, running, "is damaged.*start-afresh")
    assert running.path.read_bytes() == damaged


def test_a_newer_format_is_refused(folder):
    running = used(folder)
    running.path.write_text('{"format": 4}')
    assert_spends_nothing(folder, running, "has format 4.*Upgrade")


def test_a_vanished_ledger_is_not_an_empty_one(folder):
    running = used(folder)
    running.path.unlink()
    assert_spends_nothing(folder, running, "is missing")


def test_nor_is_it_after_every_new_file_is_deleted(folder):
    try:
        os.setxattr(folder, "user.test", b"")
    except (AttributeError, OSError):
        pytest.skip("this file system has no extended attributes")
    before, key = files(folder), (folder / "identity.key").read_bytes()
    running = used(folder)
    for path in files(folder) - before:
        path.unlink()
    assert_spends_nothing(folder, running, "is missing")
    assert (folder / "identity.key").read_bytes() == key


def test_the_mark_in_trust_is_enough_and_binds_only_its_own_member(folder, tmp_path):
    used(folder)
    moved, other = tmp_path / "moved", tmp_path / "other"
    init(other)
    for place in (moved, other):
        shutil.copytree(folder / "trust", place / "trust", dirs_exist_ok=True)
    shutil.copyfile(folder / "identity.key", moved / "identity.key")
    with pytest.raises(LedgerDamaged, match="is missing"):
        started(moved)
    assert started(other).history("heart") == []


def test_without_a_trust_to_write_in_the_mark_lies_beside_the_ledger(tmp_path):
    started(tmp_path).path.unlink()
    with pytest.raises(LedgerDamaged, match="is missing"):
        started(tmp_path)


def test_a_running_worker_notices_an_older_copy(folder):
    running = used(folder)
    old = running.path.read_bytes()
    running.charge("heart", BUDGET, RUN, 2, ROUND)
    running.path.write_bytes(old)
    with pytest.raises(LedgerDamaged, match="older"):
        running.charge("heart", BUDGET, RUN, 3, ROUND)


def test_starting_afresh_works_once_and_keeps_the_old_ledger(folder):
    old = used(folder).path.read_bytes()
    (folder / "start-afresh").touch()
    assert used(folder).history("heart") == [ROUND]
    assert started(folder).history("heart") == [ROUND]
    assert [path.read_bytes() for path in folder.glob("ledger-until-*")] == [old]


def test_what_looks_like_a_renamed_dataset_gets_a_warning(folder, caplog):
    used(folder)
    started(folder, "heart", "lung")
    assert not caplog.text
    started(folder, "heart2")
    assert "under 'heart'," in caplog.text
    assert "under 'heart2'." in caplog.text


def test_a_lock_that_is_never_freed_has_a_deadline(folder, monkeypatch):
    ledger = used(folder)
    monkeypatch.setattr(ledgers, "LOCK_SECONDS", 0.05)
    with FileLock(folder / "ledger.lock"):
        assert ledger.spent("heart", BUDGET) > 0
        with pytest.raises(LedgerDamaged, match="locked"):
            ledger.charge("heart", BUDGET, RUN, 2, ROUND)


def test_a_ledger_of_format_1_opens(folder):
    shutil.copyfile(Path(__file__).parents[1] / "releases/ledger_of_format_1.json", folder / "ledger.json")
    ledger = started(folder, "heart", "lung")
    assert ledger.history("heart") == [ROUND, ROUND]
    assert ledger.history("lung", b"other") == [(1.0, 8.0, 1)]


def spend(folder, most, told, together=None):
    """A process of its own. It counts rounds in place of epsilon, to spare the import of Opacus."""
    ledgers.epsilon = lambda history, delta: sum(steps.count for steps in history) // ROUND.count
    ledgers._LOOK_AHEAD = 0
    ledger = started(folder)
    if together:
        together.wait(60)
    with suppress(OverBudget):
        while True:
            total = ledger.charge("heart", Budget(epsilon=most), RUN, 1, ROUND)
            told.value = told.value + 1 if together else total
            time.sleep(0.002 if together else 0)  # lets the rival in


def spender(*arguments):
    process = multiprocessing.get_context("spawn").Process(target=spend, args=arguments, daemon=True)
    process.start()
    return process


def test_two_processes_share_one_budget(folder):
    context = multiprocessing.get_context("spawn")
    together, told = context.Barrier(2), [context.RawValue("i") for _ in range(2)]
    processes = [spender(folder, 100, value, together) for value in told]
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0, 0]
    assert len(Ledger(folder).history("heart")) == 100
    assert sum(value.value for value in told) == 100


def test_a_kill_loses_no_charge_that_was_answered(folder):
    for _ in range(2):
        before = len(Ledger(folder).history("heart"))
        told = multiprocessing.get_context("spawn").RawValue("i")
        process, deadline = spender(folder, 10**6, told), time.monotonic() + 60
        while told.value < before + 5 and time.monotonic() < deadline:
            time.sleep(0.001)
        process.kill()
        process.join(60)
        assert before + 5 <= told.value <= len(started(folder).history("heart")) <= told.value + 1


def test_a_ledger_of_format_2_opens_and_takes_more(folder):
    shutil.copyfile(Path(__file__).parents[1] / "releases/ledger_of_format_2.json", folder / "ledger.json")
    shared, alone = (Budget(epsilon=9.0, unit="person", shared_noise=is_so) for is_so in (True, False))
    Ledger(folder).charge("heart", shared, RUN, 2, ROUND)
    ledger = started(folder)
    assert ledger.counted("heart", shared) == [(1.0, 8.0, 1), (0.1, 3.0, 20)]
    assert ledger.counted("heart", alone) == [(1.0, 4.0, 1), (0.1, 3.0, 20)]
    assert ledger.of_run("heart", RUN) == [(0.1, 3.0, 20)]


def test_a_charge_that_is_cut_off_at_any_byte_leaves_the_ledger_before_it(folder):
    ledger = used(folder)
    before = ledger.path.read_bytes()
    ledger.charge("heart", BUDGET, RUN, 2, ROUND)
    after, head = ledger.path.read_bytes(), before.index(b"\n")
    assert len(json.loads(after)["charges"]) == 2
    for end in range(len(before) - 4, len(after) + 1):
        ledger.path.write_bytes(before[:head] + after[head:end] + before[end:])
        assert Ledger(folder).history("heart") == [ROUND]
    Ledger(folder).charge("heart", BUDGET, RUN, 3, ROUND)
    assert [charge["round"] for charge in json.loads(ledger.path.read_bytes())["charges"]] == [1, 3]


def test_no_flipped_bit_changes_what_has_been_spent(folder):
    ledger = used(folder)
    ledger.charge("heart", BUDGET, RUN, 2, ROUND)
    whole = ledger.path.read_bytes()
    for at, bit in itertools.product(range(len(whole)), (1, 2, 16)):
        ledger.path.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
        with suppress(LedgerDamaged):
            assert Ledger(folder).history("heart") == [ROUND, ROUND]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
        lambda text: json.dumps(json.loads(text), indent=2).encode("utf-16"),
    ],
)
def test_a_ledger_that_an_editor_saved_again_takes_more(folder, resave):
    ledger = used(folder)
    ledger.path.write_bytes(resave(ledger.path.read_text()))
    ledger.charge("heart", BUDGET, RUN, 2, ROUND)
    assert Ledger(folder).history("heart") == [ROUND, ROUND]


def test_threads_that_share_a_ledger_spend_exactly_the_budget_and_seldom_ask_the_accountant(
    folder, monkeypatch
):
    asked, ledger = set(), started(folder)

    def rounds(history, delta):
        asked.add(total := sum(steps.count for steps in history) // ROUND.count)
        return total

    def spend_all(run):
        with suppress(OverBudget):
            while ledger.charge("heart", Budget(epsilon=700), run, 1, ROUND):
                pass

    monkeypatch.setattr(ledgers, "epsilon", rounds)
    monkeypatch.setattr(ledgers, "flush_to_disk", lambda _: None)
    monkeypatch.setattr(ledger, "_parse", None)  # nor is the file read again
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(spend_all, [b"one", b"two"]))
    assert len(Ledger(folder).history("heart")) == 700
    assert len([total for total in asked if total > 512]) < 20


def test_looking_ahead_gives_a_close_bound_and_the_same_last_round(folder, monkeypatch):
    ledger, steps = started(folder), Steps(0.01, 3.0, 1)
    with monkeypatch.context() as patch:
        patch.setattr(ledgers, "epsilon", lambda *_: 0.0)
        for _ in range(128):
            ledger.charge("heart", BUDGET, RUN, 1, steps)
    exact = epsilon([steps._replace(count=129)], 1e-5)
    assert exact < ledger.check("heart", BUDGET, 1, steps) < 1.02 * exact
    assert ledger.charge("heart", Budget(epsilon=exact), RUN, 1, steps) == exact
    with pytest.raises(OverBudget):
        ledger.charge("heart", Budget(epsilon=exact), RUN, 1, steps)


def test_where_trust_is_read_only_a_backup_of_it_still_holds_a_mark(folder, tmp_path, monkeypatch):
    def as_under_the_unit(path, **keys):
        if path.parent.name == "trust":
            raise OSError(errno.EROFS, "Read-only file system")
        return replacing(path, **keys)

    monkeypatch.setattr(marks, "replacing", as_under_the_unit)
    (folder / "trust/.marks").mkdir()
    used(folder)
    shutil.copytree(folder / "trust", tmp_path / "restored/trust")
    shutil.copyfile(folder / "identity.key", tmp_path / "restored/identity.key")
    with pytest.raises(LedgerDamaged, match="is missing"):
        started(tmp_path / "restored")


def test_the_mark_outside_the_folder_outlasts_any_restore(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SECAGG_FL_MARKS", str(tmp_path / "marks"))
    shutil.copytree(folder, tmp_path / "before any budget")
    ledger = used(folder)
    shutil.copytree(folder, tmp_path / "after one round")
    ledger.charge("heart", BUDGET, RUN, 2, ROUND)
    for backup, how in {"before any budget": "is missing", "after one round": "1 of 2 charges"}.items():
        shutil.rmtree(folder)
        shutil.copytree(tmp_path / backup, folder)
        with pytest.raises(LedgerDamaged, match=how) as refusal:
            started(folder)
    (mark,) = (tmp_path / "marks").iterdir()
    assert f"delete {mark}" in str(refusal.value)
    mark.unlink()
    assert started(folder).history("heart") == [ROUND]
    (folder / "start-afresh").touch()
    started(folder)
    assert started(folder).history("heart") == []


def test_on_macos_a_charge_counts_only_once_the_drive_has_it(folder, monkeypatch):
    fcntl, ledger, flushed, errors = pytest.importorskip("fcntl"), used(folder), [], []

    def full_sync(descriptor, command):
        if errors:
            raise OSError(errors[0], os.strerror(errors[0]))
        flushed.append((command, os.path.samestat(os.fstat(descriptor), ledger.path.stat())))

    monkeypatch.setattr("secagg_fl.files.sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    ledger.charge("heart", BUDGET, RUN, 2, ROUND)
    assert flushed == [(51, True)] * 2
    errors[:] = [errno.ENOTSUP]  # a network share
    ledger.charge("heart", BUDGET, RUN, 3, ROUND)
    errors[:] = [errno.EIO]
    with pytest.raises(LedgerDamaged, match="cannot write"):
        ledger.charge("heart", BUDGET, RUN, 4, ROUND)
    assert ledger.history("heart") == [ROUND] * 3
