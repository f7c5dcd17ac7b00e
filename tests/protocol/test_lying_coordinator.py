"""One lie, one named refusal, and no share released. Site a is the one that is lied to."""

import asyncio

import pytest

from secagg_fl.protocol.parameters import Group, Layout, Segment
from secagg_fl.protocol.refusal import Code
from secagg_fl.protocol.v1.steps import ENVELOPE_BYTES, SignedKey
from secagg_fl.transport import messages as m
from secagg_fl.transport.link import CloseReason, LinkLost
from tests.federation import HUB
from tests.protocol.damage import flip
from tests.protocol.liar import BOUNDS, MAIN, RUN, SEGMENTS, STEPS, identity


async def assert_refused(sum_, lie, code, about=""):
    """After the lie the coordinator presses on with every step that is left, and gets nothing."""
    uploads = "a" in sum_.uploads
    assert await sum_.send("a", lie) == m.Refused(code=code.name, about=about)
    assert sum_.liar.audit("a", "refusal")[-1]["code"] == code.name
    await sum_.until()
    assert "a" not in sum_.revealed
    assert ("a" in sum_.uploads) == uploads


def signed(name, by=None, run=RUN, channel_key=b"\x09" + bytes(31), discloses=()):
    signed_key = SignedKey(name, channel_key, discloses, b"")
    return signed_key._replace(signature=identity(by or name).key.sign(signed_key.signed_bytes(run)))


def in_place(signed_keys, signed_key):
    return tuple(signed_key if old.name == signed_key.name else old for old in signed_keys)


async def test_without_a_lie_every_site_reveals_its_shares(trained):
    await trained.sum().total()
    assert (await trained.sum("main").total())["weight"] == sum(range(10, 17))
    assert trained.audit("a", "refusal") == []


FALSE_MEMBERS = {
    "an invented member": (lambda c: (*c, signed("z")), Code.UNTRUSTED_MEMBER, "z"),
    "the coordinator as a site": (lambda c: (*c, signed(HUB)), Code.UNTRUSTED_MEMBER, HUB),
    "a repeated member": (lambda c: (*c[:6], c[5]), Code.UNSORTED_MEMBERS, ""),
    "two members in each other's place": (lambda c: (*c[:5], c[6], c[5]), Code.UNSORTED_MEMBERS, ""),
    "the site left out": (lambda c: c[1:], Code.NOT_A_MEMBER, ""),
    "the site under another key": (lambda c: in_place(c, signed("a")), Code.NOT_A_MEMBER, ""),
    "a key signed by the coordinator": (lambda c: in_place(c, signed("b", HUB)), Code.BAD_CHANNEL_KEY, "b"),
    "one site's card as another's": (
        lambda c: in_place(c, c[2]._replace(name="b")),
        Code.BAD_CHANNEL_KEY,
        "b",
    ),
    "a swapped channel key": (
        lambda c: in_place(c, c[1]._replace(channel_key=c[2].channel_key)),
        *(Code.BAD_CHANNEL_KEY, "b"),
    ),
    "a channel key from another run": (
        lambda c: in_place(c, signed("b", run=b"o" * 16)),
        *(Code.BAD_CHANNEL_KEY, "b"),
    ),
    "a channel key of low order": (
        lambda c: in_place(c, signed("b", channel_key=bytes(32))),
        *(Code.BAD_CHANNEL_KEY, "b"),
    ),
    "hiding that a site shows its model": (
        lambda c: in_place(c, signed("b", discloses=("model",))._replace(discloses=())),
        *(Code.BAD_CHANNEL_KEY, "b"),
    ),
}


@pytest.mark.parametrize("lie", FALSE_MEMBERS)
@pytest.mark.parametrize("has_seen_the_true_signed_keys", [False, True])
async def test_false_members(trained, lie, has_seen_the_true_signed_keys):
    if has_seen_the_true_signed_keys:
        await trained.sum().step("a")
    sum_, (change, *refusal) = trained.sum(), FALSE_MEMBERS[lie]
    await assert_refused(sum_, sum_.share(members=change(sum_.params.members), threshold=6), *refusal)


@pytest.mark.parametrize(
    ("names", "threshold", "code"),
    [
        ("abcdefg", 4, Code.LOW_THRESHOLD),
        ("abcdef", 4, Code.LOW_THRESHOLD),
        ("abcdefg", -1, Code.LOW_THRESHOLD),
        ("ab", 2, Code.LOW_THRESHOLD),
        ("a", 1, Code.LOW_THRESHOLD),
        ("ab", 3, Code.TOO_FEW),
        ("abcdefg", 8, Code.TOO_FEW),
    ],
)
async def test_a_false_threshold(trained, names, threshold, code):
    sum_ = trained.sum(names=names)
    await assert_refused(sum_, sum_.share(threshold=threshold), code)


@pytest.mark.parametrize("min_workers", [5, "all"])
async def test_a_threshold_below_the_sites_own_policy(liar, min_workers):
    await liar.start("abcde", min_workers=min_workers)
    await liar.assign()
    sum_ = liar.sum(threshold=4)
    await assert_refused(sum_, sum_.share(), Code.LOW_THRESHOLD)


async def test_more_members_than_the_policy_allows_costs_the_site_nothing(liar):
    await liar.start("abcd", max_members=3)
    await liar.assign()
    sum_ = liar.sum()
    await assert_refused(sum_, sum_.share(), Code.OVER_LIMIT, "max_members")
    assert (await liar.sum(names="abc").total()).survivors == ["a", "b", "c"]


@pytest.mark.parametrize(("new", "code"), [(None, Code.UNTRUSTED_MEMBER), ("z", Code.BAD_CHANNEL_KEY)])
async def test_a_member_that_was_trusted_in_the_last_sum(trained, new, code):
    await trained.sum().until()
    del trained.trust["a"]["b"]
    if new:
        trained.trust["a"]["b"] = identity(new).member
    sum_ = trained.sum("main")
    await assert_refused(sum_, sum_.share(), code, "b")


@pytest.mark.parametrize("number", [5, 4, 0])
async def test_a_replayed_sum_number_also_ends_the_open_sum(trained, number):
    sum_ = await trained.sum(number=5).step()
    await assert_refused(sum_, sum_.share(number=number), Code.OLD_SUM_NUMBER)


async def test_a_new_task_does_not_reset_the_sum_number(trained):
    await trained.sum(number=5).step()
    await trained.assign()
    sum_ = trained.sum(number=5)
    await assert_refused(sum_, sum_.share(), Code.OLD_SUM_NUMBER)


async def test_a_sites_own_channel_key_from_an_earlier_link(trained):
    sum_ = trained.sum()
    await trained.join("a")
    await trained.assign("a")
    await assert_refused(sum_, sum_.share(), Code.NOT_A_MEMBER)


async def test_a_peers_channel_key_and_envelope_from_an_earlier_link(trained):
    """The key is validly signed, but its secret died with the link, and the old envelope is no use."""
    old = await trained.sum(number=1).step()
    await trained.join("a")
    await trained.assign("a")
    sum_ = await trained.sum(number=1).step("a")
    sum_.shares = {**old.shares, **sum_.shares}
    await assert_refused(sum_, sum_.upload("a"), Code.BAD_ENVELOPE, "b")


def vector(*segments, group="update"):
    return Layout(("weight",), (Group(group, segments),))


@pytest.mark.parametrize(
    ("purpose", "layout"),
    [
        ("bounds", Layout(("examples",))),
        ("bounds", Layout(BOUNDS.fields * 2)),
        ("bounds", BOUNDS._replace(groups=MAIN.groups)),
        ("main", Layout(("age",))),
        ("main", BOUNDS),
        ("main", vector(Segment("data", 15, 0))),
        ("main", vector(*SEGMENTS, group="other")),
        ("main", vector(Segment("weight", 16, 0))),
        ("main", vector(Segment("weight", 1, 0))),
        ("main", vector(Segment("weight", 15, 0), Segment("weight", 15, 100))),
        ("main", vector(Segment("weight", 15, 160))),
        ("main", vector(Segment("weight", 15, -129))),
    ],
)
async def test_a_layout_that_asks_for_more_than_the_site_offered(trained, purpose, layout):
    if purpose == "main":
        await trained.sum().until()
    sum_ = trained.sum(purpose)
    await assert_refused(sum_, sum_.share(layout=layout), Code.BAD_LAYOUT)


@pytest.mark.parametrize("layout", [MAIN, Layout(("weight",))])
async def test_a_main_sum_with_no_bounds_sum(trained, layout):
    sum_ = trained.sum("main", layout=layout)
    await assert_refused(sum_, sum_.share(), Code.NOT_IN_BOUNDS, "a")


@pytest.mark.parametrize("kind", ["train", "score"])
async def test_a_main_sum_with_a_site_that_left_the_bounds_sum(liar, kind):
    await liar.start()
    await liar.assign(kind=kind)
    bounds = await liar.sum(layout=Layout(())).step()
    await bounds.step("abcdef")
    await bounds.until()
    sum_ = liar.sum("main", layout=Layout(("examples",)))
    await assert_refused(sum_, sum_.share(), Code.NOT_IN_BOUNDS, "g")


@pytest.mark.parametrize(
    "purposes", [("bounds", "bounds"), ("bounds", "main", "main"), ("bounds", "main", "bounds")]
)
async def test_asking_twice_for_one_update(trained, purposes):
    for purpose in purposes[:-1]:
        await trained.sum(purpose).total()
    sum_ = trained.sum(purposes[-1], names="abcdef")
    await assert_refused(sum_, sum_.share(), Code.NOTHING_HELD)


async def test_asking_twice_for_one_score(liar):
    await liar.start()
    await liar.assign(kind="score")
    assert (await liar.sum("main", layout=Layout(("examples",))).total())["examples"] == 35
    sum_ = liar.sum("main", names="abcdef", layout=Layout(("examples",)))
    await assert_refused(sum_, sum_.share(), Code.NOTHING_HELD)


async def test_an_update_does_not_outlive_a_failed_task(trained):
    assert (await trained.assign("a", dataset="other")).code == Code.NO_DATASET.name
    sum_ = trained.sum()
    await assert_refused(sum_, sum_.share(), Code.NOTHING_HELD)


async def test_an_update_does_not_outlive_its_link(trained):
    old = trained.links["a"]
    await trained.join("a")
    assert old.lost.done()
    sum_ = trained.sum()
    await assert_refused(sum_, sum_.share(), Code.NOTHING_HELD)


async def test_terms_that_ride_with_a_task_are_checked_like_any_others(liar):
    await liar.start()
    sum_ = liar.sum(threshold=4)
    assert (await liar.assign("a", params=sum_.params)).shares is None
    assert [entry["code"] for entry in liar.audit("a", "refusal")] == ["LOW_THRESHOLD"]
    await assert_refused(sum_, sum_.upload("a", "abcd"), Code.OUT_OF_ORDER)


async def test_terms_that_rode_with_a_task_cannot_be_used_again(liar):
    await liar.start()
    sum_ = liar.sum()
    assert (await liar.assign("a", params=sum_.params)).shares is not None
    await assert_refused(sum_, sum_.share(), Code.OLD_SUM_NUMBER)


@pytest.mark.parametrize(
    "difference",
    [
        {"model_seed": 1},
        {"seed": 1},
        {"round": 2},
        {"config": {"optimizer_args": {"lr": 0.0}}},
        {"turns": {"a": (1, 1)}},
        {"kind": "score"},
    ],
    ids=str,
)
async def test_another_model_or_task_for_one_site(trained, difference):
    await trained.assign("a", **difference)
    sum_ = await trained.sum(layout=Layout(())).step()
    await assert_refused(sum_, sum_.upload("a"), Code.BAD_ENVELOPE, "b")
    assert sum_.uploads == {}


@pytest.mark.parametrize(
    "difference",
    [
        {"number": 9},
        {"threshold": 6},
        {"layout": vector(Segment("weight", 15, -100), SEGMENTS[1])},
        {"layout": MAIN._replace(bits=16)},
        {"layout": MAIN._replace(fields=("examples",))},
    ],
    ids=["number", "threshold", "scale", "bits", "fields"],
)
async def test_other_terms_for_one_site(trained, difference):
    await trained.sum().until()
    sum_ = await trained.sum("main").step("bcdefg")
    await sum_.send("a", sum_.share(**difference))
    await assert_refused(sum_, sum_.upload("a"), Code.BAD_ENVELOPE, "b")


async def test_other_members_for_one_site(trained):
    sum_ = await trained.sum().step("bcdef")
    await sum_.send("a", sum_.share(members=sum_.params.members[:6]))
    await assert_refused(sum_, sum_.upload("a"), Code.BAD_ENVELOPE, "b")


def from_b(sum_, **changes):
    sum_.shares["b"] = sum_.shares["b"]._replace(**changes)
    return sum_.upload("a")


FALSE_ENVELOPES = {
    "a changed envelope": lambda s, _: from_b(s, envelopes=flip(5)(s.shares["b"].envelopes)),
    "a replayed envelope": lambda s, old: from_b(s, **old.shares["b"]._asdict()),
    "another receiver's": lambda s, _: from_b(s, envelopes=s.shares["b"].envelopes[2 * ENVELOPE_BYTES :]),
    "another sender's": lambda s, _: from_b(s, **s.shares["c"]._asdict()),
    "the site's own, reflected": lambda s, _: from_b(
        s, mask_key=s.shares["a"].mask_key, envelopes=s.shares["a"].envelopes[ENVELOPE_BYTES:]
    ),
    "a swapped mask key": lambda s, _: from_b(s, mask_key=s.shares["c"].mask_key),
}


@pytest.mark.parametrize("lie", FALSE_ENVELOPES)
async def test_false_envelopes(trained, lie):
    old = await trained.sum().step()
    sum_ = await trained.sum().step()
    await assert_refused(sum_, FALSE_ENVELOPES[lie](sum_, old), Code.BAD_ENVELOPE, "b")


@pytest.mark.parametrize("step", STEPS[1:])
@pytest.mark.parametrize(
    ("names", "code"),
    [
        ("abcd", Code.TOO_FEW),
        ("abbbb", Code.UNSORTED_MEMBERS),
        ("abcdfe", Code.UNSORTED_MEMBERS),
        ("bcdefg", Code.NOT_A_MEMBER),
    ],
)
async def test_a_false_list_at_any_step(trained, step, names, code):
    sum_ = await trained.sum().until(step)
    await assert_refused(sum_, getattr(sum_, step)("a", names), code)


@pytest.mark.parametrize("senders", [(0, 1, 2, 3, 4, 5, 7), (-1, 0, 1, 2, 3, 4, 5)])
async def test_a_sender_that_is_no_member(trained, senders):
    sum_ = await trained.sum().step()
    lie = sum_.upload("a").delivery._replace(senders=senders)
    await assert_refused(sum_, m.AskUpload(delivery=lie), Code.UNKNOWN_SURVIVOR)


@pytest.mark.parametrize(
    ("step", "table"), [("upload", "mask_keys"), ("upload", "envelopes"), ("unmask", "tags")]
)
async def test_a_table_of_the_wrong_length(trained, step, table):
    sum_ = await trained.sum().until(step)
    await assert_refused(sum_, getattr(sum_, step)("a", **{table: bytes(32)}), Code.MALFORMED)


async def test_a_cohort_of_sites_that_show_their_models(trained):
    sum_ = trained.sum(names="abc")
    sum_.params = sum_.params._replace(
        members=in_place(sum_.params.members, signed("c", discloses=("model",)))
    )
    await assert_refused(sum_, sum_.share(), Code.TOO_FEW)


async def test_a_survivor_whose_envelope_was_withheld(trained):
    sum_ = await trained.sum().step()
    await sum_.send("a", sum_.upload("a", "abcde"))
    await sum_.step("bcdefg")
    await assert_refused(sum_, sum_.confirm(), Code.UNKNOWN_SURVIVOR)


async def test_a_confirmer_that_is_no_survivor(trained):
    sum_ = await trained.sum().step()
    await sum_.step("abcdef")
    await sum_.step()
    await assert_refused(sum_, sum_.unmask("a", "abcdefg"), Code.UNKNOWN_SURVIVOR)


@pytest.mark.parametrize("told_g_left", ["a", "abc", "abcd"])
async def test_different_survivors_for_different_sites(trained, told_g_left):
    """This is how both of g's secrets would be asked for: each from a part of the sites."""
    sum_ = await trained.sum().until("confirm")
    for name in told_g_left:
        await sum_.send(name, sum_.confirm(survivors="abcdef"))
    await sum_.step([name for name in sum_.names if name not in told_g_left])
    await assert_refused(sum_, sum_.unmask("a", "abcdef"), Code.NOT_CONFIRMED, "f")


async def test_a_sites_own_confirmations_reflected(trained):
    sum_ = await trained.sum().until("unmask")
    await assert_refused(
        sum_, sum_.unmask("a", tags=b"".join(sum_.tags["a"].values())), Code.NOT_CONFIRMED, "g"
    )


async def test_confirmations_from_an_earlier_sum(trained):
    old = await trained.sum().until("unmask")
    sum_ = await trained.sum().until("unmask")
    await assert_refused(sum_, old.unmask("a"), Code.NOT_CONFIRMED, "g")


async def test_a_second_list_of_survivors(trained):
    sum_ = await trained.sum().until("unmask")
    await assert_refused(sum_, sum_.confirm(survivors="abcdef"), Code.OUT_OF_ORDER)


async def test_a_second_list_after_one_that_rode_with_the_upload(trained):
    sum_ = await trained.sum().step()
    for name in sum_.names:
        assert (await sum_.send(name, sum_.upload(name, confirm=True))).tags
    await sum_.step([])
    await assert_refused(sum_, sum_.confirm(survivors="abcdef"), Code.OUT_OF_ORDER)


@pytest.mark.parametrize("purposes", [["bounds"], ["bounds", "main"]])
async def test_asking_for_the_other_share_after_the_first(trained, purposes):
    for purpose in purposes:
        sum_ = await trained.sum(purpose).until()
    del sum_.revealed["a"]
    for lie in (sum_.confirm(survivors="abcdef"), sum_.unmask("a", "abcdef"), sum_.unmask("a")):
        await assert_refused(sum_, lie, Code.OUT_OF_ORDER)


@pytest.mark.parametrize(
    ("due", "asked"), [(due, asked) for due in STEPS[1:] for asked in STEPS[1:] if due != asked]
)
async def test_a_step_out_of_order(trained, due, asked):
    sum_ = await trained.sum().until(due)
    await assert_refused(sum_, getattr(sum_, asked)("a", "abcde"), Code.OUT_OF_ORDER)


async def test_going_back_to_an_abandoned_sum(trained):
    old = await trained.sum().until("unmask")
    await trained.sum().step("a")
    await assert_refused(old, old.unmask("a"), Code.OUT_OF_ORDER)


async def test_going_back_to_the_sum_of_an_earlier_task(trained):
    old = await trained.sum().until("unmask")
    await trained.assign("a")
    await assert_refused(old, old.unmask("a"), Code.OUT_OF_ORDER)


async def test_a_sum_that_is_unmasked_behind_a_sites_back_is_in_its_audit_log(trained):
    sum_ = await trained.sum().step()
    await sum_.step("abcdef")
    await sum_.step("bcdef")
    await sum_.step("bcdef")
    assert sorted(sum_.revealed) == list("bcdef")
    assert [entry["sites"] for entry in trained.audit("a", "sum")] == [list("abcdefg")]
    assert [entry["sites"] for entry in trained.audit("b", "survivors")] == [list("abcdef")]


async def test_a_site_enters_no_sum_that_it_cannot_record(trained):
    sum_ = await trained.sum().step()
    (log := trained.root / "a/audit.jsonl").unlink()
    log.mkdir()
    assert (await sum_.send("a", sum_.upload("a"))).code == Code.NO_AUDIT_LOG.name
    assert (await sum_.send("a", sum_.confirm(survivors="abcde"))).code == Code.OUT_OF_ORDER.name


@pytest.mark.parametrize("request_", ["task", "terms", "standing"])
async def test_a_coordinator_that_is_no_longer_trusted(trained, request_, caplog):
    caplog.set_level("INFO", "lied to.a")
    del trained.trust["a"][HUB]
    with pytest.raises(LinkLost) as loss:
        if request_ == "task":
            await trained.assign("a")
        else:
            await trained.ask("a", trained.sum().share() if request_ == "terms" else m.GetStatus())
    assert loss.value.close_reason == CloseReason.NOT_TRUSTED
    await trained.serving[0]
    assert "no longer in trust/" in caplog.text  # it stopped there, and not at its next send


async def test_a_site_that_poses_as_the_coordinator(liar):
    await liar.start("abc")
    loss = await asyncio.wait_for(liar.connect("a", caller="b").lost, 30)
    assert loss.close_reason == CloseReason.NOT_TRUSTED


async def test_a_second_run_ends_nothing_and_reaches_nothing_of_the_first(trained):
    first = trained.links["a"], trained.signed_keys["a"]
    params = trained.sum().params
    assert isinstance(await trained.join("a", run=b"o" * 16), m.Hello)
    assert isinstance(await trained.ask("a", m.AskShares(params=params)), m.Refused)
    trained.links["a"].close()
    trained.links["a"], trained.signed_keys["a"] = first
    assert "a" in (await trained.sum().total()).survivors


async def join_read_only(liar):
    """From here on, site a is asked over a read-only link. Returns the link of its job."""
    of_the_job, liar.links["a"] = liar.links["a"], liar.connect("a")
    greeting = m.Greeting(versions=(1,), release="0", run=b"o" * 16, read_only=True)
    assert isinstance(await liar.ask("a", greeting), m.Hello)
    return of_the_job


@pytest.mark.parametrize("kind", ["train", "score", "recall", "noisy train", "show", "deliver"])
async def test_a_read_only_link_gets_no_task_of_a_job_done(liar, kind):
    await liar.start("abc")
    (await join_read_only(liar)).close()
    await liar.serving[0]

    assert await liar.assign("a", kind) == m.Refused(code=Code.BUSY.name)
    assert liar.audit("a", "refusal")[-1]["code"] == Code.BUSY.name


async def test_a_read_only_link_gets_a_dry_run_beside_a_job(liar):
    await liar.start("abc")
    of_the_job = await join_read_only(liar)
    try:
        assert isinstance(await liar.assign("a", "trial"), m.Ready)
        assert not of_the_job.lost.done()
    finally:
        of_the_job.close()


async def test_a_model_over_the_limit_is_refused_before_it_is_held(liar):
    await liar.start("abc", max_parameters=1, max_message_bytes=1 << 18)
    task = m.RunTask(kind="train", body=b"", blobs=((bytes(32), 1 << 19),), following=(0,))
    for data in (task.encode(), bytes(1 << 18), bytes(1 << 18)):
        await liar.links["a"].send(data)
    assert await liar.hear("a") == m.Refused(code=Code.OVER_LIMIT.name, about="max_parameters")


async def test_a_model_that_no_memory_can_hold_closes_the_link(liar):
    await liar.start("abc", max_parameters=2**60)
    with pytest.raises(LinkLost) as loss:
        await liar.ask("a", m.RunTask(kind="train", body=b"", blobs=((bytes(32), 2**62),), following=(0,)))
    assert loss.value.close_reason == CloseReason.BAD_MESSAGE
