"""A site's policy, as an allow-list: a task says what it releases, and what no rule allows is refused.

Nothing here reads a row. The checks of the secure sum itself are in protocol/v*/client.py, and every
reason that a site can give is in protocol/refusal.py.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import nn

from secagg_fl.errors import SetupError
from secagg_fl.extras import has_extra
from secagg_fl.model.config import ModelConfig, config_from
from secagg_fl.privacy.release import IN_THE_CLEAR, Release
from secagg_fl.protocol.refusal import Code, Refusal
from secagg_fl.protocol.thresholds import METRICS, MODEL
from secagg_fl.strategies.factory import takes_an_update
from secagg_fl.tasks.base import Answer, TaskHandler
from secagg_fl.tasks.request import Request
from secagg_fl.text import listed
from secagg_fl.worker.settings import Policy
from secagg_fl.worker.site import Site


class Case(NamedTuple):
    """What a rule goes by."""

    policy: Policy
    has_budget: bool  # the dataset
    is_private: bool  # the job: what leaves has noise, which no trainer can leave out


class Condition(NamedTuple):
    """Something that must hold, and the refusal if it does not."""

    holds: Callable[[Case], bool]
    code: Code
    about: str = ""


_NO_BUDGET = Condition(lambda case: not case.has_budget, Code.WITHHELD)
_PRIVATE_UNDER_A_BUDGET = Condition(lambda case: case.is_private or not case.has_budget, Code.NEEDS_PRIVACY)
_NOT_PRIVATE = Condition(lambda case: not case.is_private, Code.UPDATE_NOT_PRIVATE)
_STATISTICS = Condition(lambda case: case.policy.statistics, Code.NO_STATISTICS)
_NO_APPROVALS = Condition(lambda case: not case.policy.require_approval, Code.NOT_APPROVED)
_SHARES_METRICS = Condition(lambda case: METRICS in case.policy.share, Code.NOT_SHARED, METRICS)
_SHARES_MODEL = Condition(lambda case: MODEL in case.policy.share, Code.NOT_SHARED, MODEL)

RULES: dict[Release, list[Condition]] = {
    Release.UPDATE: [_PRIVATE_UNDER_A_BUDGET],
    Release.CUSTOM_SUMS: [_NOT_PRIVATE, _NO_BUDGET],
    Release.TRAINING_TOTALS: [],
    Release.SCORES: [_NO_BUDGET],
    Release.SCORE_COUNTS: [_NO_BUDGET, _STATISTICS],
    Release.PREPROCESSING: [_NO_BUDGET],
    Release.STATISTICS: [_NO_BUDGET, _STATISTICS],
    Release.NOISY_STATISTICS: [_PRIVATE_UNDER_A_BUDGET, _STATISTICS],
    Release.STUDY: [_NO_BUDGET, _STATISTICS],
    Release.READINESS: [_PRIVATE_UNDER_A_BUDGET],
    Release.UNAPPROVED_FIT: [_NO_APPROVALS],
    Release.OWN_METRICS: [_NO_BUDGET, _SHARES_METRICS],
    Release.OWN_MODEL: [_SHARES_MODEL],
}


def refusal_of(release: Release, case: Case) -> Refusal | None:
    if release not in RULES:
        return Refusal(Code.UNSUPPORTED, detail=f"No rule of this site allows {release}.")
    return next((Refusal(rule.code, rule.about) for rule in RULES[release] if not rule.holds(case)), None)


def read_config(request: Request, policy: Policy) -> ModelConfig:
    """Its model is an empty one, since the real one is built only once the task is admitted."""
    if any(_is_deeper(value, policy.max_nesting + 1) for value in (request.config, request.update_args)):
        raise Refusal(Code.OVER_LIMIT, "max_nesting")
    try:
        config = config_from(nn.Module(), request.config)
    except SetupError as error:
        raise Refusal(Code.UNSUPPORTED, detail=str(error)) from None
    if (request.update and not takes_an_update(config)) or (request.broadcast and not request.update):
        raise Refusal(Code.MALFORMED, detail="Its local update or its broadcast would not be used as given.")
    if config.epochs > policy.max_epochs:
        raise Refusal(Code.OVER_LIMIT, "max_epochs")
    return config


def admit(site: Site, handler: TaskHandler, request: Request, config: ModelConfig) -> set[Release]:
    """Returns what the task may release, or raises its Refusal."""
    splits = site.resources.datasets.get(request.dataset)
    if splits is None:
        why = site.resources.unreadable.get(
            request.dataset, f"this site has {listed(site.resources.datasets)}."
        )
        raise Refusal(Code.NO_DATASET, detail=f"It asked for {request.dataset!r}; {why}")
    case = Case(site.policy, request.dataset in site.resources.budgets, bool(config.privacy))
    required = handler.releases(request)
    if request.fold and case.has_budget:  # its sizes are not public
        raise Refusal(Code.WITHHELD)
    for release in required:
        if refusal := refusal_of(release, case):
            raise refusal
    if handler.trains and config.privacy and not has_extra("privacy"):
        raise Refusal(Code.NO_EXTRA, "privacy")
    unit = (config.privacy or {}).get("unit")
    if unit == "person" and splits.people_count is None:
        raise Refusal(Code.NO_GROUP)
    if handler.scores and request.split == "test":
        if splits.test is None and not request.fold:
            raise Refusal(Code.NO_TEST_SPLIT)
    elif not len(splits.train) and (handler.scores or unit != "site"):  # there it counts as zero
        raise Refusal(Code.NO_EXAMPLES)
    return {*required, *(release for release in handler.may_release if not refusal_of(release, case))}


def check_answer(answer: Answer, allowed: Collection[Release]) -> None:
    """A task that gives more than it declared is a fault of ours, and its answer must not leave."""
    forms = [
        (answer.contribution, set(Release) - IN_THE_CLEAR),
        (answer.metrics, {Release.OWN_METRICS, Release.READINESS}),
        (answer.tensors, {Release.OWN_MODEL}),
    ]
    if any(part and releases.isdisjoint(allowed) for part, releases in forms):
        raise Refusal(Code.FAILED, detail="The task's answer holds something that it did not declare.")


def _is_deeper(value: object, limit: int) -> bool:
    if not isinstance(value, dict | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return limit == 0 or any(_is_deeper(item, limit - 1) for item in items)
