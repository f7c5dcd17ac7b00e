"""What a coordinator can work out from all that the sites send, with and without each defence."""

import random

import pytest

import secagg_fl as fl
from secagg_fl.protocol.refusal import Refusal
from secagg_fl.protocol.total import MaskedTotal
from secagg_fl.protocol.v2 import client
from secagg_fl.protocol.v2.ring import RingParameters
from secagg_fl.transport import messages as m
from tests.federation import linear, rows
from tests.protocol.core import TASK
from tests.protocol.tap import read, tapped
from tests.protocol.v2.sites import Sites
from tests.protocol.v2.view import Input, whole_sum

SLOW = "c"


def drawn_cohorts(chance, count, colluder):
    """For each site, the cohort that it is told. Lies that are wholly random would seldom cancel a mask."""
    everyone = range(count)

    def around(site):
        return {site, *chance.sample(everyone, chance.randint(3, count))}

    if chance.random() < 0.5:
        shared, honesty = around(colluder), chance.choice([0, 0.8, 1])
        return [shared if site in shared and chance.random() < honesty else around(site) for site in everyone]
    edges = [chance.sample(everyone, 2) for _ in range(chance.randint(2, count))]
    return [{colluder, site}.union(*(edge for edge in edges if site in edge)) for site in everyone]


def breaches_by_lies(view, count, trials):
    """Every site is told a cohort of its own under one number, on each stream, and opens what it uploads."""
    sites, chance, breaches, sums = Sites(count), random.Random(count), 0, 0
    for colluder in list(range(count)) * trials:
        view.clear()
        number, name, agreed = next(sites.numbers), sites.names[colluder], []
        for stream in m.STREAMS:
            sites.hold(stream)
            cohorts = drawn_cohorts(chance, count, colluder)
            for site, cohort in enumerate(cohorts):
                if len(cohort) >= 3:
                    sites.upload(site, sites.params(cohort, number=number), stream)
                    sites.clients[site].open(stream, number)
                    if site != colluder and all(cohorts[peer] == cohort for peer in cohort - {colluder}):
                        agreed.append(whole_sum(view.equations[-1]))
        sums += bool(agreed)
        breaches += not view.learns_just(agreed, [name])
    assert sums  # so the test would see a sum, if it were there
    return breaches


@pytest.mark.parametrize("count", [7, 8, 9])
@pytest.mark.parametrize("trials", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_a_liar_and_a_colluder_learn_only_sums_of_cohorts_that_all_their_sites_accepted(view, count, trials):
    assert breaches_by_lies(view, count, trials) == 0


def test_without_the_cohort_in_the_context_they_learn_more(view, monkeypatch):
    context = RingParameters.context
    monkeypatch.setattr(RingParameters, "context", lambda p, *rest: context(p._replace(cohort=b""), *rest))
    assert breaches_by_lies(view, 7, 3) > 0


@pytest.mark.parametrize(("colluders", "is_hidden"), [(1, False), (2, True)])
def test_colluders_on_both_sides_of_a_site_strip_its_masks_unless_the_ring_is_wider(
    view, colluders, is_hidden
):
    sites = Sites(9)
    sites.sum(sites.params(colluders=colluders))
    around = [sites.names[site] for site in (2, 3, 5, 6)]
    assert view.learns({Input(sites.names[4], TASK, "main")}, around) != is_hidden
    assert view.learns_just([whole_sum(view.equations[0])], around[:3])


@pytest.mark.parametrize("colluders", [1, 2, 3])
def test_a_sum_that_was_given_up_stays_shut_to_as_many_colluders_as_it_bears(view, colluders):
    """Among six sites all are neighbours, so each colluder has a share of every seed."""
    sites = Sites(6 if colluders > 1 else 5)
    sites.collect(sites.params(colluders=colluders))
    sites.sum(sites.params(range(1, len(sites.names)), colluders=colluders))
    assert view.learns_just([whole_sum(view.equations[-1])], sites.names[-colluders:])
    assert view.learns({Input(sites.names[0], TASK, "main")}, sites.names[-colluders - 1 :])


def test_a_known_limit_a_liar_with_a_colluder_takes_a_difference_of_sums_from_one_task(view):
    """Site 0's pads and the colluder's open the first sum, so the others still hold their inputs."""
    sites = Sites(4)
    sites.collect(first := sites.params())
    sites.clients[0].open(0, first.number)
    with pytest.raises(Refusal):
        sites.upload(0, sites.params())
    sites.sum(sites.params([1, 2, 3]))
    assert view.learns({Input(sites.names[0], TASK, "main")}, sites.names[3:])


async def fit_with_a_slow_site(federation, view, late_answer, rounds):
    """The real coordinator gives up on one answer. Returns its kind, or None if there were not so many."""
    answers = []

    def receiving(site, data):
        if site == SLOW and not isinstance(answer := read(data), m.Hello | m.Status):
            answers.append(type(answer))
            if len(answers) == late_answer:
                raise TimeoutError
        return data

    view.clear()
    await federation.fit(fl.ModelConfig(model=linear()), tapped(receiving), rounds=rounds)
    return answers[late_answer - 1] if len(answers) >= late_answer else None


@pytest.fixture
async def six(federation):
    return await federation.start({name: (rows(8, n), rows(4, n)) for n, name in enumerate("abcdef")})


@pytest.mark.parametrize("rounds", [1, pytest.param(3, marks=pytest.mark.slow)])
async def test_an_honest_coordinator_that_keeps_late_messages_learns_one_sum_of_each_input(six, view, rounds):
    late = []
    while kind := await fit_with_a_slow_site(six, view, len(late) + 1, rounds):
        late.append(kind)
        sums = {whole_sum(equation) for equation in view.opened}
        assert len(sums) >= 3 * rounds
        assert sum(map(len, sums)) == len(frozenset().union(*sums))
        for colluders in ([], *"abcdef"):
            assert view.learns_just(sums, list(colluders))
    assert {m.Ready, bytes, m.Input, m.Opened} <= set(late)


async def test_without_self_masks_a_late_upload_gives_the_slow_sites_input_away(six, view, monkeypatch):
    masked, unmask = client.Upload, MaskedTotal.unmask
    monkeypatch.setattr(client, "Upload", lambda keys, masks, *rest: masked(keys, masks[1:], *rest))
    monkeypatch.setattr(MaskedTotal, "unmask", lambda total, keys, _, names: unmask(total, keys, [], names))
    late = []
    while bytes not in late:
        late.append(await fit_with_a_slow_site(six, view, len(late) + 1, 1))
        assert late[-1]
    update = [each.input for each in view.equations if each.input.site == SLOW][1]
    assert update.purpose == "main"
    assert view.learns({update})
