"""Jobs, studies and checks take turns at a site, and each gets what it would get alone."""

import asyncio
import threading

import pytest
import torch
from torch import nn

import secagg_fl as fl
from secagg_fl.coordinator.fit import job
from secagg_fl.local import make_members
from secagg_fl.status import running
from secagg_fl.transport.websocket import WebSocketLink
from secagg_fl.worker import queue, worker
from tests.cli.sites import free_address
from tests.data.samples import patients, saved, three_tables
from tests.faults.relayed import full_batch, network, sites_by_round, train_rows
from tests.federation import HUB, rows

SPLITS = {site: (train_rows(site), rows(4)) for site in "abc"}


def shuffled(**fields):
    """Every use of the global generator shows in its weights."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.3), nn.BatchNorm1d(8), nn.Linear(8, 3))
    return fl.ModelConfig(model=model, optimizer_args={"lr": 0.1}, batch_size=3, drop_last=True, **fields)


def assert_same_bytes(result, alone):
    assert sites_by_round(result.history) == sites_by_round(alone.history)
    torch.testing.assert_close(result.model.state_dict(), alone.model.state_dict(), atol=0, rtol=0)


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := condition()):
            await asyncio.sleep(0.02)
    return value


def in_step(count):
    """Callbacks that hold each job after each round until all have got there."""
    barrier = asyncio.Barrier(count)
    return lambda _record: asyncio.wait_for(barrier.wait(), 60)


class Gate:
    """A scorer that holds the site's turn until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, model, dataset, task):
        self.reached.set()
        assert self.opened.wait(60)
        return {"one": 1.0}


@pytest.fixture
def gate(own_threads):
    yield (made := Gate())
    made.opened.set()


async def test_jobs_that_take_turns_end_with_the_bytes_of_each_alone(protocol, federation):
    await federation.start(SPLITS)
    jobs = [
        (shuffled(), {"seed": 1, "server_optimizer": "Adam"}),
        (shuffled(scaffold=True), {"seed": 2}),
        (shuffled(keep_local=["3"], keep_optimizer=True), {"seed": 1}),
    ]
    alone = [await federation.fit(config, rounds=3, **keys) for config, keys in jobs]

    meet = in_step(len(jobs))
    together = await asyncio.gather(*(federation.fit(c, rounds=3, on_round=meet, **k) for c, k in jobs))

    for result, expected in zip(together, alone, strict=True):
        assert_same_bytes(result, expected)


async def test_a_queued_job_says_whom_it_waits_for_and_its_timeout_waits_too(federation, gate, logs, capsys):
    await federation.start(SPLITS, scorers={"gate": gate})
    first = asyncio.create_task(federation.fit(full_batch(network(), scorer="gate")))
    await until(gate.reached.is_set)
    second = asyncio.create_task(federation.fit(full_batch(network()), timeout=3))

    def waiting_at_hub():
        jobs = [job for process in running(federation.root / HUB).values() for job in process.jobs]
        return [job.queued for job in jobs if len(job.queued) == 3]

    (queued,) = await until(waiting_at_hub)
    await asyncio.sleep(3.2)
    gate.opened.set()

    assert sites_by_round((await second).history) == sites_by_round((await first).history) == ["abc"]
    assert queued["a"].startswith("a task of run ") and queued["a"].endswith(" of hub")
    assert f"waiting for {queued['a']}" in capsys.readouterr().err
    assert f"waits for {queued['a']}" in logs.of("a")


async def test_the_wait_in_the_queue_has_a_deadline(federation, gate):
    await federation.start(SPLITS, scorers={"gate": gate})
    first = asyncio.create_task(federation.fit(full_batch(network(), scorer="gate")))
    await until(gate.reached.is_set)

    with pytest.raises(fl.JobError, match=r"past the `queue_timeout` of 0\.1 s"):
        await federation.fit(full_batch(network()), queue_timeout=0.1)

    gate.opened.set()
    assert sites_by_round((await first).history) == ["abc"]


async def test_a_sites_own_trainer_serves_one_job_from_start_to_end(federation, capsys):
    calls = []

    def trainer(model, dataset, task):
        calls.append((task.site, task.config.args["job"]))
        model[0].bias.data += 1

    await federation.start(SPLITS, trainers={"t": trainer})
    configs = [full_batch(network(), trainer="t", args={"job": job}) for job in range(3)]
    await asyncio.gather(*(federation.fit(config, rounds=3) for config in configs))

    order = [job for site, job in calls if site == "a"]
    assert sorted(order[::3]) == [0, 1, 2] and order == [job for job in order[::3] for _ in range(3)]
    assert all([job for name, job in calls if name == site] == order for site in "bc")
    assert "which uses the site's trainer" in capsys.readouterr().err


async def test_a_job_stops_if_the_trainer_is_not_free_in_time(federation):
    await federation.start(SPLITS, trainers={"t": lambda *_: None})
    config = full_batch(network(), trainer="t")

    async def second_job(record):
        with pytest.raises(fl.JobError, match="did not get its turn at a: it waited for the end of run"):
            await federation.fit(config, queue_timeout=0.1)

    assert len((await federation.fit(config, on_round=second_job)).history) == 1


async def test_a_job_whose_coordinator_vanished_gives_the_trainer_up(relayed, monkeypatch):
    monkeypatch.setattr(queue, "_RELINK_SECONDS", 0.2)

    def trainer(model, dataset, task):
        model[0].bias.data += 1

    def vanish(record):
        for relay in relayed.relays.values():
            relay.cut()
        raise ConnectionAbortedError

    await relayed.start("abc", trainers={"t": trainer})
    config = full_batch(network(), trainer="t")
    with pytest.raises(ConnectionAbortedError):
        await relayed.fit(config, rounds=2, on_round=vanish)

    assert sites_by_round((await relayed.fit(config, queue_timeout=30)).history) == ["abc"]


async def test_a_study_takes_all_its_steps_between_two_rounds(federation, tmp_path):
    await federation.start(three_tables(tmp_path), policy={"studies": "any"})
    analyses = {"risk": {"kind": "glm", "formula": "ill ~ age", "family": "binomial"}}

    async def study():
        async with fl.Coordinator(tmp_path / HUB, workers=federation.addresses) as coordinator:
            return await coordinator.study(analyses, dataset="d", derive={"ill": "outcome == 'ill'"})

    alone, rounds = await study(), []
    config = fl.ModelConfig(model="linear")
    job = asyncio.create_task(federation.fit(config, rounds=10**6, on_round=rounds.append))
    await until(lambda: rounds)
    beside = await study()
    job.cancel()
    await asyncio.wait([job])

    assert beside == alone
    kinds = [
        line.partition('"kind": "')[2][:5] for line in (tmp_path / "a/audit.jsonl").read_text().split("\n")
    ]
    tasks = " ".join(filter(None, kinds))
    during = tasks[tasks.index("train") :].partition("study")[2]  # that one asks for approval
    assert during.count("study") > 5
    assert during[during.index("study") : during.rindex("study")].count("train") <= 1


async def test_a_second_job_takes_no_model_of_the_first_and_one_model_is_built_at_a_time(federation):
    module, alive = network(), []

    def scorer(model, dataset, task):
        alive.append(model)
        model[0].weight.requires_grad = False  # which the next task must not find
        return {"one": 1.0}

    await federation.start(SPLITS, models={"m": module}, scorers={"s": scorer})
    config = full_batch(network(), site_model="m", scorer="s")
    alone, meet = await federation.fit(config, rounds=2), in_step(2)
    assert len({id(model) for model in alive}) == 3
    alive.clear()

    for result in await asyncio.gather(*(federation.fit(config, rounds=2, on_round=meet) for _ in range(2))):
        assert_same_bytes(result, alone)
    assert len({id(model) for model in alive}) > 6


@pytest.mark.parametrize("jobs", [2, pytest.param(3, marks=pytest.mark.slow)])
async def test_jobs_of_one_coordinator_share_the_port_that_sites_dial(federation, jobs):
    address = free_address()
    await federation.start(SPLITS, connect=address)

    async def fit(seed, **keys):
        async with fl.Coordinator(federation.root / HUB, listen=address) as coordinator:
            return await coordinator.fit(shuffled(), dataset="d", rounds=2, seed=seed, **keys)

    alone, meet = [await fit(seed) for seed in range(jobs)], in_step(jobs)
    together = await asyncio.gather(*(fit(seed, on_round=meet) for seed in range(jobs)))

    for result, expected in zip(together, alone, strict=True):
        assert_same_bytes(result, expected)
    assert not running(federation.root / HUB)


async def test_an_idle_coordinator_gives_its_port_and_its_links_to_a_job(federation):
    address = free_address()
    await federation.start(SPLITS, connect=address)
    async with fl.Coordinator(federation.root / HUB, listen=address) as idle:
        await idle.fit(full_batch(network()), dataset="d", rounds=1)
        async with fl.Coordinator(federation.root / HUB, listen=address) as other:
            assert len((await other.fit(full_batch(network()), dataset="d", rounds=1)).history) == 1
        assert len((await idle.fit(full_batch(network()), dataset="d", rounds=1)).history) == 1


@pytest.mark.slow
async def test_a_site_that_restarts_finds_both_jobs_behind_one_port(federation):
    address = free_address()
    await federation.start(SPLITS, connect=address)
    meet = in_step(2)

    async def fit(restarts):
        async def on_round(record):
            await meet(record)
            if restarts and record["round"] == 1:
                await federation.stop("b")
                await federation.add("b", SPLITS["b"], connect=address)
            await meet(record)

        async with fl.Coordinator(federation.root / HUB, listen=address) as coordinator:
            return await coordinator.fit(shuffled(), dataset="d", rounds=2, on_round=on_round)

    assert_same_bytes(*await asyncio.gather(fit(True), fit(False)))


async def test_a_dialling_worker_cannot_be_started_twice(federation, tmp_path):
    make_members(tmp_path, [HUB, "a"])
    address = free_address()
    await federation.add("a", SPLITS["a"], connect=address)

    with pytest.raises(fl.SetupError, match=f"running already, and dials {address}"):
        await federation.add("a", SPLITS["a"], connect=address)

    assert len(running(tmp_path / "a")) == 1
    await federation.stop("a")
    await federation.add("a", SPLITS["a"], connect=address)


async def test_a_worker_ends_once_a_task_has_ruined_its_device(federation, tmp_path, monkeypatch):
    make_members(tmp_path, [HUB, *"abc"])
    for site in "ab":
        await federation.add(site, SPLITS[site], trainers={"t": lambda *_: None})
    keys = {"listen": "127.0.0.1:0", "datasets": {"d": rows(5)}, "trainers": {"t": lambda *_: 1 / 0}}
    broken = federation.workers["c"] = fl.Worker(tmp_path / "c", coordinator=HUB, **keys)
    serving = asyncio.create_task(broken.serve_forever())
    await until(lambda: broken.address)
    with pytest.raises(fl.JobError):
        await federation.fit(full_batch(network(), trainer="missing"), rejoin_timeout=0)
    assert not serving.done()

    monkeypatch.setattr(worker, "is_usable", lambda device: False)
    with pytest.raises(fl.JobError):
        await federation.fit(full_batch(network(), trainer="t"), rejoin_timeout=0)
    with pytest.raises(fl.JobError, match="cpu has stopped working"):
        await serving


async def test_a_site_that_is_held_up_between_two_tasks_still_dials_for_a_second_job(federation, gate):
    address = free_address()
    await federation.start(SPLITS, connect=address, scorers={"gate": gate})

    async def fit(config):
        async with fl.Coordinator(federation.root / HUB, listen=address) as coordinator:
            return await coordinator.fit(config, dataset="d", rounds=3)

    first = asyncio.create_task(fit(full_batch(network(), scorer="gate")))
    await until(gate.reached.is_set)  # the next round's task waits behind this one
    second = asyncio.create_task(fit(full_batch(network())))
    await until(lambda: [len(p.linked) for p in running(federation.root / HUB).values()] == [3, 3])
    gate.opened.set()

    assert sites_by_round((await first).history) == sites_by_round((await second).history) == ["abc"] * 3


async def test_a_waiting_job_leaves_an_older_worker_to_the_running_one(federation, monkeypatch):
    monkeypatch.setattr("secagg_fl.worker.session.__version__", "0.2.0")
    monkeypatch.setattr(WebSocketLink, "when_asked_to_dial_again", lambda *_: None)
    monkeypatch.setattr("secagg_fl.coordinator.port._TURN_SECONDS", 0.5)
    address, jobs = free_address(), []
    await federation.start(SPLITS, connect=address)

    async def fit(**keys):
        async with fl.Coordinator(federation.root / HUB, listen=address) as coordinator:
            return await coordinator.fit(
                full_batch(network()), dataset="d", rounds=2, rejoin_timeout=30, **keys
            )

    async def break_a_link(record):
        if not jobs:
            jobs.append(asyncio.create_task(fit()))
            await until(
                lambda: [p.is_listening for p in running(federation.root / HUB).values()] == [False, True]
            )
            federation.workers["a"]._handler.linked()[0].link.close()

    assert sites_by_round((await fit(on_round=break_a_link)).history) == ["abc"] * 2
    assert sites_by_round((await jobs[0]).history) == ["abc"] * 2


async def test_all_folds_of_a_job_get_the_data_that_the_first_got(federation, tmp_path, monkeypatch):
    await federation.start(three_tables(tmp_path))
    keys = {"folds": 2, "rounds": 1}
    alone, end = await federation.fit(fl.ModelConfig(model="linear"), **keys), job.Job._deliver

    async def reload_and_deliver(running_job):
        saved(patients(9, count=200), tmp_path / "a.csv")
        await federation.workers["a"]._reload()
        await end(running_job)

    monkeypatch.setattr(job.Job, "_deliver", reload_and_deliver)
    result = await federation.fit(fl.ModelConfig(model="linear"), **keys)

    assert result.folds == alone.folds
    assert_same_bytes(result, alone)
    assert (await federation.fit(fl.ModelConfig(model="linear"))).history[0]["examples"] == 320


async def test_a_run_with_no_link_is_listed_and_then_forgotten(relayed, monkeypatch):
    def vanish(record):
        relayed.relays["a"].cut()
        raise ConnectionAbortedError

    def phases():
        return [job.phase for process in running(relayed.root / "a").values() for job in process.jobs]

    await relayed.start("abc")
    with pytest.raises(ConnectionAbortedError):
        await relayed.fit(full_batch(network()), rounds=2, on_round=vanish)
    await until(lambda: phases() == ["no link"])
    monkeypatch.setattr("secagg_fl.worker.connection._REJOIN_SECONDS", 0)
    await until(lambda: not phases())
