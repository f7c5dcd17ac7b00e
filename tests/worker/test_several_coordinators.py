"""A site that serves two coordinators keeps their datasets, members, approvals and runs apart."""

import asyncio
import json

import pytest

import secagg_fl as fl
from secagg_fl.coordinator.federation.registry import SiteRegistry
from secagg_fl.local import make_members
from secagg_fl.transport.roster import Roster, keep_roster
from secagg_fl.transport.trust import TrustFolder
from secagg_fl.worker.approvals import Approvals
from secagg_fl.worker.coordinators import members_for
from secagg_fl.worker.settings import WorkerSettings
from tests.cli.sites import free_address
from tests.faults.relayed import assert_plain_mean, full_batch, network, train_rows
from tests.federation import HUB, rows
from tests.worker.test_several_jobs import Gate, until

BOTH = {HUB: {"datasets": ["d"]}, "lab": {"datasets": ["d"]}}


async def start(federation, coordinators, extra=(), **settings):
    make_members(federation.root, [HUB, "lab", *"abc", *extra])
    coordinators = {name: {"sites": [*"abc"]} | terms for name, terms in coordinators.items()}
    for site in "abc":
        datasets = {"d": (train_rows(site), rows(4)), "e": train_rows(site)}
        await federation.add(site, None, **{"datasets": datasets, "coordinators": coordinators} | settings)


async def fit(federation, member, config, dataset="d", listen=None, **keys):
    place = {"listen": listen} if listen else {"workers": federation.addresses}
    async with fl.Coordinator(federation.root / member, **place) as coordinator:
        return await coordinator.fit(config, dataset=dataset, **{"rounds": 1, "rejoin_timeout": 0} | keys)


async def test_each_gets_only_its_own_datasets_whoever_dials(federation):
    address, model = free_address(), network()
    await start(federation, {HUB: {"datasets": ["d"]}, "lab": {"datasets": ["e"], "connect": address}})
    (federation.root / f"lab/trust/{HUB}.crt").unlink()

    jobs = fit(federation, HUB, full_batch(model)), fit(federation, "lab", full_batch(model), "e", address)
    for result in await asyncio.gather(*jobs):
        assert_plain_mean(model, result)

    with pytest.raises(fl.Error, match="no dataset of that name"):
        await fit(federation, HUB, full_batch(model), "e")
    with pytest.raises(fl.Error, match="no dataset of that name"):
        await fit(federation, "lab", full_batch(model), "d", address)


async def test_a_policy_starts_from_the_common_one_and_an_approval_is_for_one_coordinator(federation):
    terms = BOTH | {"lab": {"datasets": ["d"], "policy": {"max_epochs": 1}}}
    await start(federation, terms, policy={"require_approval": True})
    with pytest.raises(fl.JobError, match="approve"):
        await fit(federation, HUB, full_batch(network()))
    for approvals in (Approvals(federation.root / site) for site in "abc"):
        approvals.approve(approvals.pending()[0].stem)

    await fit(federation, HUB, full_batch(network(), epochs=2))
    with pytest.raises(fl.JobError, match="max_epochs"):
        await fit(federation, "lab", full_batch(network(), epochs=2))
    with pytest.raises(fl.JobError, match="approve"):
        await fit(federation, "lab", full_batch(network()))
    assert "Asked for by: lab" in Approvals(federation.root / "a").pending()[0].read_text()


async def test_one_coordinator_cannot_name_the_run_of_another(federation, tmp_path, monkeypatch):
    await start(federation, BOTH)
    set_up = SiteRegistry.__init__
    monkeypatch.setattr(SiteRegistry, "__init__", lambda s, _, *a, **k: set_up(s, b"r" * 16, *a, **k))
    await fit(federation, HUB, full_batch(network(3)))
    (of_hub,) = (tmp_path / "a/runs").glob("d-*/model.safetensors")
    before = of_hub.read_bytes()

    await fit(federation, "lab", full_batch(network(4)))

    assert of_hub.read_bytes() == before
    assert (tmp_path / "a/runs/lab" / of_hub.parent.name / of_hub.name).read_bytes() != before


async def test_all_means_a_coordinators_own_sites(federation):
    terms = BOTH | {"lab": {"datasets": ["d"], "sites": ["b", "c", "a", "x"]}, HUB: {"datasets": "d"}}
    terms[HUB] |= {"sites": [*"abc"]}
    await start(federation, terms, extra="x", policy={"min_workers": "all"})

    await fit(federation, HUB, full_batch(network()))
    with pytest.raises(fl.JobError, match="4"):
        await fit(federation, "lab", full_batch(network()))


async def test_no_coordinator_is_told_the_name_of_another(federation, capsys, logs, own_threads):
    await start(federation, BOTH, scorers={"gate": (gate := Gate())})
    first = asyncio.create_task(fit(federation, HUB, full_batch(network(), scorer="gate")))
    await until(gate.reached.is_set)
    second = asyncio.create_task(fit(federation, "lab", full_batch(network())))
    try:
        await until(lambda: "of lab waits for a task of run" in logs.of("a"))
    finally:
        gate.opened.set()
    await asyncio.gather(first, second)

    told = capsys.readouterr().err
    assert "waiting for a task of another coordinator's job" in told and f"of {HUB}" not in told


async def test_both_spend_one_budget(federation, tmp_path):
    make_members(tmp_path, [HUB, "lab", *"abc"])
    for site in "abc":
        source = {"loader": lambda: rows(200), "budget": {"epsilon": 1.3, "delta": 1e-5}}
        await federation.add(site, source, coordinators={n: t | {"sites": [*"abc"]} for n, t in BOTH.items()})
    config = fl.ModelConfig(model=network(), batch_size=100, privacy={"epsilon": 1.0})

    await fit(federation, HUB, config)
    with pytest.raises(fl.JobError, match="budget"):
        await fit(federation, "lab", config)

    def spent():
        return json.loads(next((tmp_path / "a/status").glob("*.json")).read_text())["budgets"]["d"]["spent"]

    assert await until(spent) == pytest.approx(1.0, abs=0.02)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"coordinators": {"lab": {"datasets": ["d"]}}}, r'Add \[coordinators."hub"\]'),
        ({"coordinators": BOTH | {"lab": {"datasets": ["dd"]}}}, "dataset 'dd'.*one of: d"),
        ({"coordinators": BOTH | {"lab": {}}}, "`coordinators.lab.datasets` is missing"),
        ({"coordinators": BOTH | {"lab": {"dataset": "d"}}}, "did you mean `datasets`"),
        ({"coordinators": BOTH | {"lab": {"datasets": "d", "policy": {"strikt": 1}}}}, "mean `strict`"),
        (
            {"coordinators": BOTH | {"lab": {"datasets": "d", "policy": {"share": "model"}}}},
            "`share` differs",
        ),
        ({"coordinators": BOTH | {"lab": {"datasets": "d", "policy": {"max_message_bytes": 1}}}}, "Move it"),
        ({"coordinators": BOTH, "listen": None, "connect": "127.0.0.1:1"}, "set one of `listen`.*for lab"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(fl.SetupError, match=message):
        WorkerSettings.checked({"coordinator": HUB, "listen": "127.0.0.1:0", "datasets": {"d": 1}} | keys)


def test_rosters_say_which_members_belong_to_which_coordinator(tmp_path):
    make_members(tmp_path, [HUB, "lab", *"abcxy"])
    trust = TrustFolder(tmp_path / "a")
    for name, sites in ((HUB, "abc"), ("lab", "abxy")):
        members = [trust()[member] for member in (name, *sites)]
        keep_roster(tmp_path / "a", Roster.signed(TrustFolder(tmp_path / name).identity(), 1, None, members))

    def members(coordinator, **keys):
        keys |= {"coordinator": HUB, "listen": "127.0.0.1:0", "datasets": {"d": 1}}
        return set(members_for(coordinator, "a", trust, WorkerSettings.checked(keys).served, tmp_path / "a"))

    assert members(HUB) == members(HUB, coordinators=BOTH) == {HUB, *"abc"}  # served or not, lab's stay out
    assert members("lab", coordinators=BOTH) == {"lab", *"abxy"}
    (tmp_path / f"a/rosters/{HUB}.json").unlink()
    with pytest.raises(fl.SetupError, match="does not say which are the sites of hub"):
        members(HUB)


async def test_a_team_is_told_only_to_a_coordinator_that_has_its_dataset_and_its_sites(federation):
    terms = {HUB: {"datasets": ["d", "e"], "sites": [*"abcx"]}, "lab": {"datasets": ["e"]}}
    await start(federation, terms, extra="x", policy={"strict": True})
    trust, sites = TrustFolder(federation.root / "a")(), federation.workers["a"]._handler.sites
    for dataset, names in (("d", "abc"), ("e", "abx")):
        sites[HUB].pin_team(dataset, tuple((name, trust[name].key) for name in names), sites[HUB].rules())

    assert [len(sites[name].info(dataset).team) for name in (HUB, "lab") for dataset in "de"] == [3, 3, 0, 0]
