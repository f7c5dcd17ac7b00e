"""A task says what it releases, and a site refuses what no rule of its policy allows."""

import pytest

from secagg_fl.privacy.budget import Budget
from secagg_fl.privacy.release import Release
from secagg_fl.protocol.contribution import Contribution
from secagg_fl.protocol.refusal import Code
from secagg_fl.queries.base import QUERIES
from secagg_fl.tasks.base import Answer, TaskHandler
from secagg_fl.tasks.request import TaskKind
from secagg_fl.transport import messages as m
from secagg_fl.worker import executor, policy
from secagg_fl.worker.settings import Policy
from tests.protocol.liar import blobs_of

PRIVATE = {"privacy": {"noise_multiplier": 1.0}}


def allowed(has_budget=False, is_private=False, **keys):
    case = policy.Case(Policy(**keys), has_budget, is_private)
    return {release.name for release in Release if policy.refusal_of(release, case) is None}


def test_what_each_policy_allows():
    always = {"TRAINING_TOTALS", "UNAPPROVED_FIT"}
    training, statistics = (
        {"UPDATE", "READINESS"},
        {"SCORE_COUNTS", "STATISTICS", "NOISY_STATISTICS", "STUDY"},
    )
    default = always | training | statistics | {"CUSTOM_SUMS", "SCORES", "PREPROCESSING"}
    assert allowed() == default
    assert allowed(is_private=True) == default - {"CUSTOM_SUMS"}
    assert allowed(statistics=False) == default - statistics
    assert allowed(require_approval=True) == default - {"UNAPPROVED_FIT"}
    assert allowed(share="metrics") == default | {"OWN_METRICS"}
    assert allowed(share="model") == default | {"OWN_MODEL"}
    assert allowed(has_budget=True, share="metrics") == always
    assert allowed(has_budget=True, is_private=True, share="metrics") == always | training | {
        "NOISY_STATISTICS"
    }


def new_task(monkeypatch, releases, answer):
    members = {"releases": lambda *_: releases, "run": lambda *_: answer}
    monkeypatch.setitem(executor.HANDLERS, "new", type("New", (TaskHandler,), members)())


def test_a_task_that_declares_nothing_cannot_be_made():
    with pytest.raises(TypeError, match=r"abstract method.*releases"):
        type("New", (TaskHandler,), {"run": lambda *_: Answer()})()


async def test_a_release_with_no_rule_is_refused(liar, monkeypatch):
    new_task(monkeypatch, [Release.STATISTICS], Answer(Contribution({"stat/x": 1})))
    await liar.start("abc")
    assert (await liar.assign("a", kind="new")).fields == ("stat/x",)
    monkeypatch.delitem(policy.RULES, Release.STATISTICS)
    assert await liar.assign("a", kind="new") == m.Refused(code=Code.UNSUPPORTED.name)


@pytest.mark.parametrize(
    ("releases", "answer"),
    [
        ([Release.READINESS], Answer(Contribution({"stat/x": 1}))),
        ([Release.STATISTICS], Answer(metrics={"rows": 10})),
        ([Release.STATISTICS], Answer(tensors=blobs_of(0))),
    ],
)
async def test_an_answer_that_was_not_declared_does_not_leave(liar, monkeypatch, releases, answer):
    new_task(monkeypatch, releases, answer)
    await liar.start("abc", share=["metrics", "model"])
    assert await liar.assign("a", kind="new") == m.Refused(code=Code.FAILED.name)


def every_request():
    for kind in TaskKind:
        topics = [{"query": {"topic": topic}} for topic in QUERIES] if kind == TaskKind.QUERY else [{}]
        yield from ((kind, more) for more in topics)
    yield TaskKind.TRAIN, {"config": PRIVATE, "update": "own"}


@pytest.mark.parametrize(("kind", "more"), list(every_request()))
async def test_under_a_budget_no_task_gives_anything_but_by_private_training(liar, kind, more):
    await liar.start("abc", share=["metrics"], budgets={"d": Budget(epsilon=1.0)})
    reply = await liar.assign("a", kind=kind, metrics=True, **more)
    if kind in (TaskKind.DELIVER, TaskKind.SELECT):
        assert reply == m.Ready(fields=())
    else:
        by_policy = (Code.WITHHELD, Code.NEEDS_PRIVACY, Code.NOT_SHARED, Code.UPDATE_NOT_PRIVATE)
        assert Code[reply.code] in ([Code.NOTHING_HELD] if kind == TaskKind.RELAY_METRICS else by_policy)


@pytest.mark.parametrize(
    "more",
    [
        {"update": "own", "config": {"trainer": "own"}},
        {"update": "own", "config": {"scaffold": True}},
        {"broadcast": [("weight", "float32", (1,))], "config": {"scaffold": True}},
    ],
)
async def test_a_local_update_or_a_broadcast_that_would_be_misused_is_refused(liar, more):
    await liar.start("abc")
    assert await liar.assign("a", **more) == m.Refused(code=Code.MALFORMED.name)


@pytest.mark.parametrize("more", [{"update": "own"}, {"config": {"trainer": "own"}}])
async def test_which_code_a_site_has_is_not_told_before_approval(liar, more):
    await liar.start("abc", require_approval=True)
    assert (await liar.assign("a", **more)).code == Code.NOT_APPROVED.name
