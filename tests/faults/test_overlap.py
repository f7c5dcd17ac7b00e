"""A job with no hooks trains the next round while one is scored and saved. Faults in that stretch."""

import asyncio
import copy
import errno
import itertools
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import secagg_fl as fl
from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.coordinator.fit.run_writer import RunWriter
from secagg_fl.runs import checkpoint
from secagg_fl.transport import messages as m
from tests.faults.processes import logged_rounds, until
from tests.faults.relayed import (
    LEARNING_RATE,
    assert_plain_mean,
    before_sending,
    current_site,
    full_batch,
    network,
    sites_by_round,
    train_rows,
)
from tests.federation import rows
from tests.simulation.samples import outcomes

TEST_X, TEST_Y = rows(4).tensors  # every site's test split
WIDE, HALF_A_MODEL = 16_000, 300_000


def step(model, x, y):
    model.zero_grad()
    functional.cross_entropy(model(x), y).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= LEARNING_RATE * parameter.grad


def loss_of(model):
    return functional.cross_entropy(model(TEST_X), TEST_Y).item()


class Work:
    """The sites' trainer and scorer, which a test can hold up and watch. A task is (kind, round, site)."""

    def __init__(self):
        self.begun, self.cancelled, self.held = [], set(), set()
        self.code = {"trainers": {"t": self._train}, "scorers": {"s": self._score}}

    def hold(self, kind, number, sites):
        self.held |= {(kind, number, site) for site in sites}

    def release(self, kind, number):
        self.held = {task for task in self.held if task[:2] != (kind, number)}

    async def reaches(self, kind, number, sites):
        await until(lambda: all((kind, number, site) in self.begun for site in sites))

    def rounds_trained(self):
        return sorted({number for kind, number, _ in self.begun if kind == "train"})

    def _wait(self, kind, task):
        self.begun.append(key := (kind, task.round, task.site))
        while key in self.held:
            if task.cancelled():
                return self.cancelled.add(key)
            time.sleep(0.01)

    def _train(self, model, dataset, task):
        self._wait("train", task)
        step(model, *dataset.tensors)
        return {"rate": task.config.optimizer_args["lr"] + task.config.batch_size}

    def _score(self, model, dataset, task):
        self._wait("score", task)
        return {"loss": loss_of(model)}


@pytest.fixture
def work(monkeypatch):
    """Each site gets a thread of its own, as in a process of its own, so that it holds up no other."""
    threads = defaultdict(lambda: ThreadPoolExecutor(1))

    def run(function, *arguments):
        return asyncio.wrap_future(threads[current_site.get()].submit(function, *arguments))

    monkeypatch.setattr(
        "secagg_fl.worker.session.torch_thread", SimpleNamespace(run=run, is_held_by_abandoned_work=bool)
    )
    made = Work()
    yield made
    made.held = set()
    for thread in threads.values():
        thread.shutdown()


@pytest.fixture
async def begin():
    """Starts a job that the test watches, and ends it if the test fails first."""
    jobs = []
    yield lambda fitting: jobs.append(asyncio.create_task(fitting)) or jobs[-1]
    for running in jobs:
        running.cancel()
    await asyncio.gather(*jobs, return_exceptions=True)


def job(model):
    return full_batch(model, trainer="t", scorer="s")


def assert_exact(start, result):
    """Each round is the mean of the sites that it names, and its scores are those of that very model."""
    assert_plain_mean(start, result)
    plain = copy.deepcopy(start)
    for record in result.history:
        step(plain, *map(torch.cat, zip(*(train_rows(s).tensors for s in record["workers"]), strict=True)))
        if "test" in record:
            assert record["test"]["loss"] == pytest.approx(loss_of(plain), rel=1e-4, abs=1e-5)


def scored(result):
    return [record.get("test", {}).get("examples", 0) // len(TEST_X) for record in result.history]


# The round being scored, the message of b's that marks the step, its stream, and if b is in those scores.
STEPS = {
    "first score upload": (1, ("Input", 1), m.SCORING, False),  # in round 1 that is a step of its own
    "score download": (2, ("Opened", 4), m.TRAINING, False),
    "score upload": (2, ("Ready", 2), m.SCORING, False),
    "score unmask": (2, ("Opened", 2), m.SCORING, True),
    "training, after the save": (2, None, None, True),
    "bounds upload, before the scores": (2, ("Ready", 4), m.TRAINING, True),  # one is for the trainer
    "bounds unmask": (2, ("Opened", 5), m.TRAINING, True),
}


def grid():
    """The quick run has each step once, with the faults in turn."""
    faults = ["relinks", "freezes", "dies and restarts"]
    for (row, name), (column, fault) in itertools.product(enumerate(STEPS), enumerate(faults)):
        yield pytest.param(name, fault, marks=[] if row % 3 == column else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "fault"), list(grid()))
async def test_a_site_fails_while_it_scores_one_round_and_trains_the_next(
    relayed, work, begin, name, fault, monkeypatch, quick_heart, greeted, tmp_path
):
    number, mark, stream, is_in_scores = STEPS[name]
    relayed.links = {"ping_timeout": 6 if fault == "freezes" else 600}
    await relayed.start("abcde", **work.code)
    relay, struck, out = relayed.relays["b"], asyncio.Event(), tmp_path / "out"

    def strike():
        relay.silence() if fault == "freezes" else relay.cut()
        relay.is_down = fault != "relinks"
        struck.set()

    def arm():
        relay.after(HALF_A_MODEL, relayed.to_site, strike) if name == "score download" else strike()

    before_sending(monkeypatch, "b", mark, arm, stream)
    if "before the scores" in name:
        work.hold("score", number, "e")
    if not name.startswith("bounds"):
        work.hold("train", number + 1, "b")
    work.hold("train", number + 2, "a")
    model = network(WIDE if name == "score download" else 16)
    fitting = begin(relayed.fit(job(model), rounds=number + 3, out=out))

    if mark is None:
        await until(lambda: len(logged_rounds(out)) == number)
        strike()
    await struck.wait()
    work.release("score", number)
    await work.reaches("train", number + 2, "a")
    if fault == "dies and restarts":
        await relayed.stop_site("b")
        await relayed.start_site("b", **work.code)
    relay.is_down = False
    await until(lambda: greeted.count("b") > 1)
    work.release("train", number + 2)
    result = await fitting

    sites = sites_by_round(result.history)
    assert (sites[:number], sites[number], sites[-1]) == (["abcde"] * number, "acde", "abcde")
    assert list(result.history[number]["dropped"]) == ["b"]
    assert (scored(result)[number - 1], scored(result)[-1]) == (4 + is_in_scores, 5)
    assert_exact(model, result)


async def test_a_round_is_done_again_while_the_one_before_is_still_being_saved(
    relayed, work, monkeypatch, capsys, tmp_path
):
    await relayed.start("abc", **work.code)
    keys = {"rounds": 4, "server_optimizer": "Adam", "amplify_every": 2, "amplify_by": 1.5, "keep_every": 1}
    unbroken = await relayed.fit(job(network()), out=tmp_path / "unbroken", protocol=1, **keys)
    write, may_write = checkpoint.write, threading.Event()

    def slow_disk(path, header, *rest):
        assert header["round"] != 2 or may_write.wait(120)
        write(path, header, *rest)

    monkeypatch.setattr(checkpoint, "write", slow_disk)
    before_sending(monkeypatch, "b", ("Ready", 4), relayed.relays["b"].cut, m.TRAINING)
    before_sending(monkeypatch, "a", ("Opened", 5), may_write.set, m.TRAINING)  # the second try's bounds
    work.hold("train", 3, "b")
    before_sending(monkeypatch, "b", ("Opened", 2), lambda: work.release("train", 3), m.SCORING)
    result = await relayed.fit(job(network()), out=tmp_path / "out", **keys)

    assert "round 3 failed, and will be tried again" in capsys.readouterr().err
    assert outcomes(result.history) == outcomes(unbroken.history)
    for file in [f"checkpoints/round-{number:04}.safetensors" for number in range(1, 5)]:
        assert (tmp_path / "out" / file).read_bytes() == (tmp_path / "unbroken" / file).read_bytes()


@pytest.mark.parametrize("end", ["cancelled after the save", "cancelled before the scores", "full disk"])
async def test_a_job_that_ends_while_the_next_round_trains_resumes_to_the_same_bytes(
    relayed, work, begin, end, monkeypatch, capsys, tmp_path
):
    await relayed.start("abcd", **work.code)
    out, keys = (
        tmp_path / "out",
        {"rounds": 4, "server_optimizer": "Adam", "amplify_every": 2, "amplify_by": 1.5},
    )
    write, is_full = checkpoint.write, threading.Event()

    def fills_up(path, header, *rest):
        if end == "full disk" and header["round"] == 2 and work.held and is_full.wait(120):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, header, *rest)

    monkeypatch.setattr(checkpoint, "write", fills_up)
    work.hold("train", 3, "abc")
    work.hold("score", 2, "d" * (end == "cancelled before the scores"))
    fitting = begin(relayed.fit(job(network()), out=out, **keys))
    await work.reaches("train", 3, "abc")

    if end == "full disk":
        is_full.set()
        with pytest.raises(fl.JobError, match=r"No space left.*Round 1 is safe"):
            await fitting
    else:
        shown = []
        await until(
            lambda: "before" in end or shown.append(capsys.readouterr().out) or "round 2/4" in shown[-1]
        )
        fitting.cancel()
        await until(fitting.cancelled)
    await until(lambda: work.cancelled >= {("train", 3, site) for site in "abc"})
    assert len(logged_rounds(out)) == (2 if end == "cancelled after the save" else 1)

    work.held = set()
    resumed = await relayed.fit(job(network()), out=out, **keys)
    unbroken = await relayed.fit(job(network()), out=tmp_path / "unbroken", protocol=1, **keys)
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "unbroken/model.safetensors").read_bytes()
    assert outcomes(resumed.history) == outcomes(unbroken.history)


@pytest.mark.parametrize(
    ("keys", "last"),
    [
        ({"patience": 1, "monitor": "train.rate"}, 2),
        ({"patience": 3, "monitor": "train.rate"}, 4),
        ({"patience": 2, "score_every": 2, "maximize": True}, 6),
        ({"stop_at": 100.0}, 1),
        ({"stop_at": 100.0, "patience": 5, "score_every": 3}, 3),
        ({"patience": 2}, 8),
    ],
    ids=str,
)
async def test_no_site_trains_a_round_that_does_not_count(relayed, work, keys, last):
    await relayed.start("abc", **work.code)
    model = network()

    result = await relayed.fit(job(model), rounds=8, **keys)

    assert len(result.history) == last
    assert work.rounds_trained() == list(range(1, last + 1))
    assert_exact(model, result)


@pytest.mark.parametrize(
    ("scoring", "training", "late"), [(70, 70, ""), (0, 110, "train"), (110, 0, "score")]
)
async def test_the_timeout_covers_a_tasks_own_time(
    relayed, work, begin, scoring, training, late, monkeypatch, tmp_path
):
    await relayed.start("abcd", **work.code)
    loop, out, answered, skipped = asyncio.get_running_loop(), tmp_path / "out", set(), [0]
    monkeypatch.setattr(loop, "time", lambda: time.monotonic() + sum(skipped))
    run = RemoteSite.run

    async def noting(site, task, *rest):
        try:
            return await run(site, task, *rest)
        finally:
            answered.add((site.name, task.kind))

    monkeypatch.setattr(RemoteSite, "run", noting)
    work.hold("train", 1, "d")
    work.hold("score", 1, "d")
    work.hold("train", 2, "d")
    model = network()
    fitting = begin(relayed.fit(job(model), rounds=2, timeout=100, out=out))
    await until(lambda: answered >= {(site, "train") for site in "abc"})
    answered.clear()
    work.release("train", 1)
    await work.reaches("score", 1, "d")
    await until(lambda: answered >= set(itertools.product("abc", ["score", "train"])))

    skipped.append(scoring)
    if late != "score":
        work.release("score", 1)
        await until(lambda: logged_rounds(out))
        skipped.append(training)
    if not late:
        work.release("train", 2)
    result = await fitting

    dropped = {"d": "it did not finish within the `timeout` of 100 s"} if late else {}
    assert [record["dropped"] for record in result.history] == [{}, dropped]
    assert scored(result)[0] == 4 - (late == "score")
    assert_exact(model, result)


async def test_a_sites_curves_pass_the_scores_on_the_same_link(relayed, monkeypatch, tmp_path):
    for module in ("runs.curves", "worker.session"):
        monkeypatch.setattr(f"secagg_fl.{module}.FLUSH_SECONDS", 0.001)
    monkeypatch.setattr("secagg_fl.worker.session._POINTS_A_MESSAGE", 1)
    plotted = defaultdict(list)
    monkeypatch.setattr(RunWriter, "plot_site", lambda _, site, points: plotted[site].extend(points))
    await relayed.start("abc", policy={"share": "metrics"})
    config = fl.ModelConfig(network(), batch_size=1, epochs=3)

    one_by_one = await relayed.fit(config, rounds=3, protocol=1)
    expected, plotted = plotted, defaultdict(list)
    result = await relayed.fit(config, rounds=3)

    assert plotted == expected and len(plotted["c"]) > 3 * 30
    assert outcomes(result.history) == outcomes(one_by_one.history)
    assert [record["sites"] for record in result.history] == [
        record["sites"] for record in one_by_one.history
    ]


async def test_sampled_sites_train_on_while_one_that_rests_is_slow_to_score(relayed, work, monkeypatch):
    await relayed.start("abcdefgh", **work.code)
    keys = {"rounds": 3, "workers_per_round": 3, "draw": "permutation"}
    expected = await relayed.fit(job(network()), protocol=1, **keys)
    second = expected.history[1]["workers"]
    work.hold("score", 1, min(set("abcdefgh") - set(second)))
    for site in second:  # they have unmasked their bounds, so the next step would be the vector
        mark = ("Opened", 3 if site in expected.history[0]["workers"] else 1)
        before_sending(monkeypatch, site, mark, lambda: work.release("score", 1), m.TRAINING)

    result = await relayed.fit(job(model := network()), **keys)

    assert outcomes(result.history) == outcomes(expected.history)
    assert scored(result) == [8] * 3
    assert_exact(model, result)


@pytest.mark.parametrize(("without", "in_scores"), [("b", 3), ("bc", 0), ("abcd", 0)])
async def test_sites_with_no_test_split_train_in_every_round(relayed, work, without, in_scores):
    await relayed.start("abcd", but=without, **work.code)
    for site in without:
        await relayed.start_site(site, datasets={"d": train_rows(site)}, **work.code)
    model = network()

    result = await relayed.fit(job(model), rounds=3)

    assert (sites_by_round(result.history), scored(result)) == (["abcd"] * 3, [in_scores] * 3)
    assert len([task for task in work.begun if task[0] == "train"]) == 4 * 3
    assert_exact(model, result)


async def test_the_rounds_seconds_leave_out_none_of_the_time_between_them(relayed, monkeypatch, tmp_path):
    keep = RunWriter._write_derived

    def slowly(writer, folder, anew):
        """After the part of saving that is timed, and while the next round trains."""
        time.sleep(0.1)
        keep(writer, folder, anew=anew)

    monkeypatch.setattr(RunWriter, "_write_derived", slowly)
    await relayed.start({site: train_rows(site) for site in "abc"})
    history = (await relayed.fit(full_batch(network()), rounds=4, out=tmp_path / "run")).history
    assert all(record["seconds"] >= 0.1 for record in history[1:])
