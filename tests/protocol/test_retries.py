"""The coordinator starts a sum over with fewer sites each time, whatever they answer."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from secagg_fl.coordinator.federation.secure_sum import FailedOpening, SecureAggregator, SumFailed
from secagg_fl.coordinator.federation.sites import RemoteSite, Waiting
from secagg_fl.coordinator.federation.sum_v1 import Version1
from secagg_fl.coordinator.federation.sum_v2 import Version2
from secagg_fl.coordinator.fit.round import EarlierAttempts
from secagg_fl.protocol.parameters import Layout
from secagg_fl.tasks.request import Request
from secagg_fl.transport import messages as m
from secagg_fl.transport.blobs import listing
from tests.protocol.liar import BOUNDS, MAIN, RUN, blobs_of
from tests.protocol.tap import Tap, damaging

EXAMPLES = dict(zip("abcdefg", range(10, 17), strict=True))


async def run_sum(liar, protocol, faults, layout):
    """Returns the main sum's total or None, the size of each try's cohort, and the absences."""
    await liar.start()
    body, blobs = Request(dataset="d", round=1, seed=0, config={}, turns={}).encode(), blobs_of(0)
    task = m.RunTask(kind="train", body=body, blobs=listing(blobs), protocol=protocol)
    sites, cohorts, faults_now, numbers = [], [], {}, itertools.count(1)
    for name in EXAMPLES:
        link = Tap(liar.connect(name), damaging(faults_now))
        await link.send(m.Greeting(versions=(protocol,), release="0", run=RUN).encode())
        sites.append(site := RemoteSite(link, m.decode(await link.receive(), m.Hello)))
        await site.update_status()
        await site.run(task, blobs, Waiting(60, 60, print, print))

    def layout_for(cohort):
        assert len(cohort) < min(cohorts, default=8)
        cohorts.append(len(cohort))
        return layout

    sums = Version1(RUN, numbers, print) if protocol == 1 else Version2(RUN, numbers, print, lambda: sites)
    aggregator = SecureAggregator(sums, task.digest(), 3)
    try:
        await aggregator.sum("bounds", sites, lambda _: BOUNDS)
        faults_now |= faults
        total, _, failures = await aggregator.sum("main", sites, layout_for)
    except SumFailed as error:
        total, failures = None, error.failures
    finally:
        for site in sites:
            site.link.close()
        await liar.close()
    return total, cohorts, failures


def four_unruly_sites(seed, protocol):
    chance, complaint = random.Random(seed), "BAD_ENVELOPE" if protocol == 1 else "NOT_PAIRED"

    def unruly(sent):
        if chance.random() > protocol * (0.1 + 0.1 * (seed % 4)):  # version 2 has half the steps
            return sent
        code = chance.choice([complaint, "UNTRUSTED_MEMBER", "BAD_CHANNEL_KEY", "TOO_FEW", "NEW", None])
        return m.Refused(code=code, about=chance.choice("abcdefgz")) if code else b"garbage"

    return dict.fromkeys(chance.sample("abcdefg", 4), unruly)


@pytest.mark.parametrize("layout", [MAIN, Layout(("weight",))], ids=["vector", "no vector"])
async def test_any_mix_of_refusals_and_garbage_ends_with_the_right_sum_or_none(liar, protocol, layout):
    outcomes = Counter()
    for seed in range(20):
        total, _, absent = await run_sum(liar, protocol, four_unruly_sites(seed, protocol), layout)
        if total is None:
            assert len(absent) >= 1, seed
            outcomes["none"] += 1
        else:
            assert total["weight"] == sum(EXAMPLES[name] for name in total.survivors), seed
            assert {*total.survivors, *absent} == set(EXAMPLES), seed
            outcomes["some sites" if absent else "all sites"] += 1
    assert outcomes["some sites"] >= 8 and outcomes["none"] >= 2, outcomes


async def test_a_site_that_accuses_one_peer_after_another_is_the_second_to_go(liar, protocol):
    accused = iter("bcdefg")

    def accuse(sent):
        is_first_step = isinstance(sent, m.Shared | m.Input)
        return m.Refused(code="BAD_CHANNEL_KEY", about=next(accused)) if is_first_step else sent

    total, _, absent = await run_sum(liar, protocol, {"a": accuse}, MAIN)
    assert total.survivors == list("cdefg")
    assert "refused the keys" in str(absent["a"])


async def test_a_site_that_leaves_a_sum_with_no_vector_makes_it_start_over(liar, protocol):
    def leave(sent):
        return b"garbage" if isinstance(sent, m.Uploaded | m.Input) else sent

    total, cohorts, _ = await run_sum(liar, protocol, {"a": leave}, Layout(("weight",)))
    assert (total.survivors, total["weight"], cohorts) == (list("bcdefg"), 81, [7, 6])


@pytest.mark.parametrize(
    ("linked", "sitting_out"), [("abcdefgh", ""), ("bcdefgh", "bcd"), ("efgh", ""), ("bcdef", "")]
)
def test_sites_that_were_silent_at_an_opening_go_on_together_or_not_at_all(linked, sitting_out):
    earlier = EarlierAttempts(opened=FailedOpening(frozenset("abcdefgh"), silent=frozenset("abcd")))
    assert earlier.sitting_out([SimpleNamespace(name=name) for name in linked], 3).keys() == set(sitting_out)
