"""Lies that only a whole site can meet: about its policy, its streams, its links and the version."""

import pytest

from secagg_fl.protocol.parameters import Layout
from secagg_fl.protocol.refusal import Code
from secagg_fl.transport import messages as m
from secagg_fl.transport.link import CloseReason, LinkLost
from tests.federation import HUB
from tests.protocol.liar import identity

EXAMPLES = Layout(("examples",))
DEMANDS = [{"min_protocol": 2}, {"colluders": 1}]


def refusal(code, about="", stream=m.TRAINING):
    return m.Refused(code=code.name, about=about, stream=stream)


@pytest.fixture
async def trained(liar):
    """Three sites, of which a holds an update."""
    await liar.start()
    await liar.give("a")
    return liar


async def test_without_a_lie_a_site_uploads_and_opens_and_logs_each_sum_before_its_upload(trained):
    for count, purpose in enumerate(["bounds", "main"], 1):
        assert isinstance(await trained.upload("a", params := trained.params(purpose)), m.Input)
        assert [entry["sites"] for entry in trained.audit("a", "sum")] == [list("abc")] * count
        assert isinstance(await trained.open("a", params), m.Opened)


@pytest.mark.parametrize("policy", DEMANDS)
async def test_a_policy_that_demands_version_2_turns_away_a_greeting_without_it(liar, policy):
    await liar.start(**policy)
    reply = await liar.join("a", versions=(1,))
    assert (type(reply), reply.versions) == (m.Incompatible, (2,))


@pytest.mark.parametrize("policy", DEMANDS)
async def test_and_has_no_key_for_version_1_and_takes_no_step_of_it(liar, policy):
    await liar.start(by_site={"a": policy})
    assert liar.signed_keys["a"] is None
    params = liar.sum(names="bc").params
    assert await liar.assign("a", params=params) == refusal(Code.OLD_PROTOCOL)
    assert await liar.upload("a", liar.params()) == refusal(Code.NOTHING_HELD)
    with pytest.raises(LinkLost) as loss:
        await liar.ask("a", m.AskShares(params=params))
    assert loss.value.close_reason == CloseReason.BAD_MESSAGE


@pytest.mark.parametrize("policy", [{"colluders": 2}, {"min_workers": 4}, {"min_workers": "all"}])
async def test_a_sum_must_bear_the_colluders_of_the_sites_policy(liar, policy):
    await liar.start("abcd", **policy)
    await liar.give("a")
    assert await liar.upload("a", liar.params()) == refusal(Code.LOW_THRESHOLD)
    assert await liar.upload("a", liar.params(names="abc", colluders=2)) == refusal(Code.TOO_FEW)
    assert isinstance(await liar.upload("a", liar.params(colluders=2)), m.Input)


async def test_an_input_enters_sums_of_one_version_only(trained):
    assert await trained.ask("a", trained.sum().share()) == refusal(Code.NOTHING_HELD)
    assert isinstance(await trained.upload("a", params := trained.params()), m.Input)
    await trained.assign("a")
    assert await trained.open("a", params) == refusal(Code.OUT_OF_ORDER)
    assert await trained.upload("a", trained.params()) == refusal(Code.NOTHING_HELD)
    await trained.give("a", "score", m.SCORING)
    assert await trained.ask("a", trained.sum().share()) == refusal(Code.NOTHING_HELD)


@pytest.mark.parametrize("stream", m.STREAMS)
async def test_an_update_does_not_outlive_a_task_on_either_stream_even_one_that_fails(trained, stream):
    """That task has written other weights over those that the update is read from."""
    assert await trained.give("a", "score", stream, model_seed=1, dataset="no") == refusal(
        Code.NO_DATASET, "", stream
    )
    assert await trained.upload("a", trained.params()) == refusal(Code.NOTHING_HELD)


async def test_scores_are_summed_after_the_next_training_and_only_on_their_stream(liar):
    await liar.start()
    await liar.give("a", "score", m.SCORING)
    await liar.give("a")
    params = liar.params("main", layout=EXAMPLES)
    assert isinstance(await liar.upload("a", params, m.SCORING), m.Input)
    assert await liar.open("a", params) == refusal(Code.OUT_OF_ORDER)
    assert isinstance(await liar.open("a", params, m.SCORING), m.Opened)


@pytest.mark.parametrize("second", ["a task on the other stream", "a request on its own"])
async def test_what_is_sent_while_a_task_runs_waits_for_it(trained, second):
    """Or the update of the first task would be held, and read from a model that the second resets."""
    train = trained.task.model_copy(update={"following": ()})
    score = train.model_copy(update={"kind": "score", "stream": m.SCORING, "body": b""})
    ask = m.AskInput(ring=trained.news("a", trained.params()))
    for request in (train, score, ask) if "task" in second else (train, ask):
        await trained.links["a"].send(request.encode())
    assert isinstance(await trained.hear("a"), m.Ready)
    if "task" in second:
        assert refusal(Code.NOTHING_HELD) in [await trained.hear("a"), await trained.hear("a")]
    else:
        assert isinstance(await trained.hear("a"), m.Input)


@pytest.mark.parametrize("difference", [{}, {"model_seed": 1}, {"config": {"max_batches": 1}}])
async def test_another_task_for_one_site_cancels_no_mask(liar, difference):
    await liar.start()
    params, tags = liar.params(), []
    for name, changes in zip(liar.names, [difference, {}], strict=False):
        tags.append((await liar.give(name, ring=liar.news(name, params), **changes)).masked.tags[:16])
    assert (tags[0] == tags[1]) == (not difference)


async def test_a_sum_that_rides_with_a_task_is_checked_like_any_other(liar):
    await liar.start()
    for params, code in [(liar.params(names="ab"), Code.TOO_FEW), (liar.params("main"), Code.NOT_IN_BOUNDS)]:
        assert (await liar.give("a", ring=liar.news("a", params))).masked is None
        assert liar.audit("a", "refusal")[-1]["code"] == code.name
    assert not liar.audit("a", "sum")


async def test_encapsulations_that_are_replayed_on_a_new_link_mask_nothing(liar):
    await liar.start()
    lowest, _, name = liar.names
    await liar.join(name)
    await liar.give(name)
    assert await liar.upload(name, liar.params()) == refusal(Code.NOT_PAIRED, lowest)


async def test_trust_is_read_again_for_each_sum_and_never_holds_the_coordinator(trained):
    assert isinstance(await trained.upload("a", trained.params()), m.Input)
    del trained.trust["a"]["b"]
    assert await trained.upload("a", trained.params()) == refusal(Code.UNTRUSTED_MEMBER, "b")

    key = trained.keys["b"]._replace(name=HUB)
    key = key._replace(signature=identity(HUB).key.sign(key.signed_bytes(b"r" * 16)))
    assert await trained.ask("a", m.AskPair(keys=(key,))) == refusal(Code.UNTRUSTED_MEMBER, HUB)


async def test_a_site_sends_nothing_to_a_sum_that_it_cannot_record(trained):
    (log := trained.root / "a/audit.jsonl").unlink()
    log.mkdir()
    assert await trained.upload("a", trained.params()) == refusal(Code.NO_AUDIT_LOG)


async def test_more_members_keys_or_encapsulations_than_the_policy_allows(liar):
    await liar.start("abcd", max_members=3)
    name, over = liar.names[-1], refusal(Code.OVER_LIMIT, "max_members")
    assert await liar.ask(liar.names[0], m.AskPair(keys=(liar.keys[name],) * 4)) == over
    await liar.give(name)
    first, *others = liar.pairings[name]
    liar.pairings[name] = (first, first, *others)
    assert await liar.upload(name, liar.params()) == over
    assert await liar.upload(name, liar.params(names=liar.names[1:])) == refusal(
        Code.NOT_PAIRED, liar.names[2]
    )
