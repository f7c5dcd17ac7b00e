"""What the audit command says of real jobs and studies, and which repeated sums it flags."""

import json
from contextlib import AsyncExitStack

import pytest

import secagg_fl as fl
from secagg_fl.protocol.parameters import Layout
from secagg_fl.transport import messages as m
from secagg_fl.worker.approvals import Approvals
from tests.faults.relayed import before_sending, full_batch, network, sites_by_round
from tests.federation import HUB, linear, make_members, rows
from tests.privacy.test_federation import budgeted, private
from tests.protocol.liar import RUN
from tests.protocol.v2.liar import RingLiar
from tests.releases import jobs
from tests.studies.pooled import patients, sources
from tests.studies.test_study import study
from tests.worker.audits import account, left, text

FOUR = {name: (rows(10 + seed, seed), rows(5, seed)) for seed, name in enumerate("abcd")}


@pytest.fixture
async def liar(tmp_path):
    made = RingLiar(tmp_path)
    yield await made.start("abcd")
    await made.close()


def approve(folder):
    (request,) = Approvals(folder).pending()
    return Approvals(folder).approve(request.stem).stem[:16]


@pytest.mark.compared
async def test_a_job_is_told_with_its_sites_and_its_approval(protocol, federation, tmp_path):
    await federation.start(FOUR, policy={"require_approval": True})
    with pytest.raises(fl.JobError):
        await federation.fit(fl.ModelConfig(linear()), rejoin_timeout=0)
    (model,) = {approve(tmp_path / name) for name in "abcd"}
    await federation.fit(fl.ModelConfig(linear()), rounds=3, out=tmp_path / "out")
    await federation.stop("d")
    del federation.workers["d"]
    await federation.fit(fl.ModelConfig(linear()), rounds=5, out=tmp_path / "out")

    found = account(tmp_path / "a")
    assert found["flags"] == found["notes"] == []
    refused, job = found["jobs"]
    assert refused["refusals"][0].startswith(f"it waits for its operator to approve this model, {model}")
    assert (job["coordinator"], job["dataset"], job["selection"]) == (HUB, "d", ["Rows: all"])
    for what in ("model updates", "a model's scores"):
        part = left(job, what)
        assert part["what"].endswith("(5 sums)") and part["how"] == "Masked, in secure sums, without noise"
        assert part["sites"] == ["a, b, c, d in rounds 1-3", "a, b, c in rounds 4-5"]
        assert part["approval"] == f"model {model}, approved {found['events'][1]['when']}"
    assert left(job, "statistics")["approval"] == "the policy needed none"
    assert "Sites: a, b, c, d in rounds 1-3; a, b, c in rounds 4-5" in text(tmp_path / "a")


@pytest.mark.slow
async def test_a_study_and_a_selection_are_told_with_their_rows_and_approvals(federation, tmp_path):
    await federation.start(sources(patients(), tmp_path))
    keys = {"where": "age >= 40", "purpose": "Risk by age", "rejoin_timeout": 0}
    ids = []
    for ask in (study, lambda _, **keys: federation.fit(fl.ModelConfig("linear"), features=["age"], **keys)):
        with pytest.raises(fl.JobError):
            await ask(federation, **keys)
        ids += {approve(tmp_path / name) for name in "abc"}
        await ask(federation, **keys)

    found = account(tmp_path / "a")
    assert not found["flags"] and [bool(job["released"]) for job in found["jobs"]] == [False, True] * 2
    for job, what, its_id in zip(found["jobs"][1::2], ("steps of", "model updates"), ids, strict=True):
        assert job["selection"][0] == "Rows: those where `age` is at least 40"
        assert job["selection"][-1] == "Purpose, as the coordinator states it: Risk by age"
        assert left(job, what)["approval"].startswith(f"study {its_id}, approved 2")
    assert "analysis risk: logistic regression of ill on age + arm" in left(found["jobs"][1], "steps")["what"]


@pytest.mark.slow
async def test_noise_and_disclosures_are_told_as_they_were(federation, tmp_path):
    policy = {"share": ["model", "metrics"]}
    await federation.start({name: budgeted() for name in "abc"}, policy=policy)
    await federation.fit(private())
    await federation.fit(private(), mode="relay")
    summed, relayed = account(tmp_path / "a")["jobs"]
    terms = "with noise (unit = row, noise_multiplier = 4.0), under the dataset's budget (epsilon = 3.0"
    assert left(summed, "model updates")["how"].startswith(f"Masked, in secure sums, {terms}")
    assert left(relayed, "the model as")["how"].startswith(f"In the clear, outside any sum, {terms}")
    assert "own scores" not in json.dumps([summed, relayed])  # the budget withholds them


async def test_what_a_site_discloses_is_told_apart_from_its_sums(federation, tmp_path):
    await federation.start(FOUR, policy={"share": ["metrics"]})
    await federation.fit(fl.ModelConfig(linear()), rounds=2)
    part = left(account(tmp_path / "a")["jobs"][0], "this site's own scores")
    assert part["how"] == "In the clear, outside any sum, without noise"
    assert part["sites"] == ["This site alone in rounds 1-2"] and part["what"].endswith("(4 times)")


@pytest.mark.parametrize(
    ("protocol", "mark", "flags", "notes"),
    [
        (2, ("Ready", 1), [], ["sizes of model updates"]),
        (2, ("Input", 1), ["round 1, again without b"], []),
        (2, ("Opened", 2), [], []),
        (2, ("Input", 2), [], ["scores"]),
        pytest.param(1, ("Uploaded", 2), [], [], marks=pytest.mark.slow),
    ],
)
async def test_a_dropout_is_flagged_only_if_updates_were_summed_again(
    protocol, relayed, monkeypatch, mark, flags, notes
):
    await relayed.start("abcd")

    def strike():
        relayed.relays["b"].cut()
        relayed.relays["b"].is_down = True

    before_sending(monkeypatch, "b", mark, strike)
    history = (await relayed.fit(full_batch(network()), rounds=2, on_round=lambda _: None)).history
    found = account(relayed.root / "a")
    assert sites_by_round(history)[1] == "acd"
    assert left(found["jobs"][0], "model updates")["sites"][-1].startswith("a, c, d in round")
    assert all(
        said in flag and "innocent retry" in flag for said, flag in zip(flags, found["flags"], strict=True)
    )
    assert all(f"{said} from" in note for said, note in zip(notes, found["notes"], strict=True))


@pytest.mark.parametrize(
    ("run", "changes", "said"),
    [
        (RUN, {}, "This site helped to unmask the first sum"),
        (RUN, {"seed": 1}, "This site helped to unmask the first sum"),
        (b"?" * len(RUN), {}, "runs a job or statistics again"),
        (RUN, {"round": 2}, None),
    ],
)
async def test_a_coordinator_that_takes_one_sum_from_another_is_flagged(liar, run, changes, said):
    assert await liar.summed_update("abcd") is not None
    await liar.start("abcd", run)
    assert await liar.summed_update("abc", **changes) is not None
    flags = account(liar.root / "a")["flags"]
    assert len(flags) == bool(said) and not account(liar.root / "d")["flags"]
    assert all(said in flag and "can show the part of d." in flag for flag in flags)


async def test_each_streams_sum_is_logged_with_its_own_task(liar):
    await liar.give("a", "score", m.SCORING, round=1)
    await liar.give("a", round=2)
    await liar.upload("a", liar.params("main", layout=Layout(("examples",))), m.SCORING)
    await liar.upload("a", liar.params())
    sums = [(entry["kind"], entry["round"], entry["releases"][0]) for entry in liar.audit("a", "sum")]
    assert sums == [("score", 1, "score_counts"), ("train", 2, "preprocessing")]


@pytest.mark.slow
@pytest.mark.compared
async def test_no_honest_method_is_flagged_or_noted(tmp_path):
    make_members(tmp_path, [jobs.HUB, *jobs.SITES])
    async with AsyncExitStack() as stack:
        addresses = await jobs.open_sites(tmp_path, stack)
        for name in jobs.JOBS:
            for rounds in (2, 4):
                await jobs.run_job(name, tmp_path, addresses, rounds, tmp_path / name)
            for site in jobs.SITES:
                found = account(tmp_path / site)
                assert (found["flags"], found["notes"], len(found["jobs"])) == ([], [], 1), (name, site)
                (tmp_path / site / "audit.jsonl").unlink()


@pytest.mark.slow
async def test_sampling_and_scoring_in_groups_are_not_flagged(federation, tmp_path, monkeypatch):
    monkeypatch.setattr("secagg_fl.coordinator.fit.evaluation.MIN_GROUP_SIZE", 3)
    await federation.start(dict.fromkeys("abcdefghijkl", FOUR["a"]))
    await federation.fit(
        fl.ModelConfig(linear()), rounds=6, workers_per_round=3, protocol=1, score_train=True
    )
    found = [account(tmp_path / name) for name in federation.workers]
    assert all(each["flags"] == each["notes"] == [] for each in found)
    assert (
        left(found[0]["jobs"][0], "a model's scores, and the number of examples scored;")["sites"][0].count(
            ","
        )
        == 5
    )
