"""What one site is and has, apart from any link, and whom it will share a sum with."""

import inspect
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from collections.abc import Set as AbstractSet
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from secagg_fl.data import datasets
from secagg_fl.data.datasets import Splits
from secagg_fl.errors import SetupError
from secagg_fl.extras import require_extra
from secagg_fl.model.state import duplicate
from secagg_fl.privacy.budget import Budget
from secagg_fl.privacy.ledger import Ledger
from secagg_fl.protocol.contribution import Members
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.protocol.refusal import Code, Refusal, require
from secagg_fl.protocol.upload import Rules
from secagg_fl.references import resolve
from secagg_fl.runs.site_folder import SiteStore
from secagg_fl.strategies.base import LocalUpdate
from secagg_fl.strategies.custom import check_methods
from secagg_fl.tasks.site_info import SiteInfo
from secagg_fl.text import listed
from secagg_fl.transport.identity import Identity, Member
from secagg_fl.transport.trust import Trust
from secagg_fl.worker.approvals import Approvals
from secagg_fl.worker.audit import Audit
from secagg_fl.worker.settings import Policy, WorkerSettings
from secagg_fl.worker.teams import Teams

T = TypeVar("T")
Functions = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Resources:
    """A site's datasets, own code and device. All are loaded and checked at the start."""

    datasets: Mapping[str, Splits]
    models: Functions
    trainers: Functions
    scorers: Functions
    device: torch.device
    budgets: Mapping[str, Budget] = field(default_factory=dict)  # by dataset
    updates: Mapping[str, type[LocalUpdate]] = field(default_factory=dict)
    unreadable: Mapping[str, str] = field(default_factory=dict)  # why, by dataset

    @classmethod
    def load(cls, settings: WorkerSettings, base: Path) -> Self:
        if settings.threads:
            torch.set_num_threads(settings.threads)
        device = _choose_device(settings.device)
        models, trainers, scorers = (
            {name: _function(entry, base, table, name) for name, entry in getattr(settings, table).items()}
            for table in ("models", "trainers", "scorers")
        )
        updates = {name: _update(entry, base, f"updates.{name}") for name, entry in settings.updates.items()}
        budgets = budgets_of(settings)
        if budgets:
            require_extra("privacy", "a dataset's `budget`")
        loaded, errors = read_datasets(settings, base)
        unreadable = {name: str(error) for name, error in errors.items()}
        if errors and not loaded:
            raise errors.popitem()[1] if len(errors) == 1 else SetupError("\n".join(unreadable.values()))
        if not trainers:  # the first optimiser imports for a second or more; round 1 should not pay that
            torch.optim.SGD([torch.zeros(1)])
        return cls(loaded, models, trainers, scorers, device, budgets, updates, unreadable)

    def only(self, names: Collection[str]) -> Self:
        datasets, unreadable = _among(self.datasets, names), _among(self.unreadable, names)
        return replace(self, datasets=datasets, budgets=_among(self.budgets, names), unreadable=unreadable)


def _among(table: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: entry for name, entry in table.items() if name in names}


def read_datasets(settings: WorkerSettings, base: Path) -> tuple[dict[str, Splits], dict[str, SetupError]]:
    loaded, errors, budgets = {}, {}, budgets_of(settings)
    for name, source in settings.datasets.items():
        try:
            loaded[name] = _dataset(source, base, f"datasets.{name}", budgets.get(name))
        except SetupError as error:
            errors[name] = error
    return loaded, errors


@dataclass(frozen=True)
class Site:
    """One site as one coordinator meets it, whether a worker or the simulator serves it."""

    identity: Identity
    trust: Trust
    coordinator: str
    policy: Policy
    resources: Resources
    work_folder: Path
    audit: Audit
    approvals: Approvals
    log: logging.Logger
    store: SiteStore
    ledger: Ledger
    teams: Teams
    approval_scope: tuple[str, ...] = ()  # a further coordinator's name, so that its approvals are its own
    strangers: Callable[[], AbstractSet[str]] = (
        frozenset  # those in trust/ that are only another coordinator's
    )
    after_refusal: Callable[[], None] = lambda: None  # of a task

    @property
    def name(self) -> str:
        return self.identity.member.name

    def info(self, dataset: str) -> SiteInfo:
        splits, budget = self.resources.datasets.get(dataset), self.resources.budgets.get(dataset)
        return SiteInfo(
            dataset=None if splits is None else splits.schema().to_plain(),
            budget=(budget.epsilon, budget.delta) if budget else None,
            require_approval=self.policy.require_approval,
            statistics=self.policy.statistics,
            strict=self.policy.strict,
            team=self.team(dataset),
        )

    def team(self, dataset: str) -> Members:
        """Empty unless this site is strict, and has pinned one that this coordinator may know of."""
        if not self.policy.strict or dataset not in self.resources.datasets:
            return ()
        with _keeping_teams():
            team = self.teams.read().get(dataset, ())
            return team if self.strangers().isdisjoint(name for name, _ in team) else ()

    def pin_team(self, dataset: str, members: Members, rules: Rules) -> None:
        """The coordinator chooses the team, so it must be one that this site would take for a cohort."""
        require(self.policy.strict, Code.MALFORMED)
        require(dataset in self.resources.datasets, Code.NO_DATASET)
        require(all(a[0] < b[0] for a, b in pairwise(members)), Code.UNSORTED_MEMBERS)
        for name, key in members:
            require(rules.sites.get(name) == key, Code.UNTRUSTED_MEMBER, name)
        require((self.name, self.identity.member.key) in members, Code.NOT_A_MEMBER)
        require(len(members) >= rules.smallest_cohort, Code.SMALL_TEAM)
        names = [name for name, _ in members]
        with _keeping_teams():
            if self.teams.pin(dataset, members):
                self.log.info("dataset %s: pinned the team %s", dataset, listed(names, len(names)))
                self.audit.record("team", dataset=dataset, sites=names)

    def rules(self) -> Rules:
        return self._rules(self._trusted())

    def rules_for(self, asker: Member) -> Rules | None:
        """None unless the asker is this site's coordinator."""
        trusted = self._trusted()
        return self._rules(trusted) if trusted.get(self.coordinator) == asker else None

    def _rules(self, trusted: Mapping[str, Member]) -> Rules:
        sites = {name: member.key for name, member in trusted.items() if name != self.coordinator}
        policy = self.policy
        fewest = max(len(sites), MIN_SITES) if policy.min_workers == "all" else policy.min_workers
        return Rules(sites, fewest, policy.colluders, policy.strict)

    def _trusted(self) -> Mapping[str, Member]:
        try:
            return self.trust()
        except SetupError as error:
            raise Refusal(Code.BROKEN_TRUST, detail=str(error)) from None


@contextmanager
def _keeping_teams() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise Refusal(Code.BROKEN_TEAMS, detail=str(error)) from None


def look_up(table: Mapping[str, T], name: str | None, missing: Code) -> T | None:
    """The site's own code that a job names, if it names any."""
    if name is not None and name not in table:
        raise Refusal(missing, detail=f"It asked for {name!r}; this site has {listed(table)}.")
    return None if name is None else table[name]


def budgets_of(settings: WorkerSettings) -> dict[str, Budget]:
    budgets = {}
    for name, source in settings.datasets.items():
        if isinstance(source, Mapping) and "budget" in source:
            key = f"datasets.{name}.budget"
            if not isinstance(source["budget"], Mapping):
                raise SetupError(f"`{key}` should look like {{ epsilon = 3.0, delta = 1e-5 }}")
            budgets[name] = Budget.checked(source["budget"], f"{key}.")
            policies = [terms.policy for terms in settings.served.values() if name in terms.datasets]
            is_set_to_1 = any("min_protocol" in p.model_fields_set and p.min_protocol == 1 for p in policies)
            if budgets[name].shared_noise and is_set_to_1:
                raise SetupError(
                    f"`{key}.shared_noise` needs protocol 2, and `min_protocol` is 1. Remove one."
                )
    return budgets


def _dataset(source: object, base: Path, key: str, budget: Budget | None) -> Splits:
    splits = datasets.load(_without_budget(source), base, key)
    if budget and budget.unit == "person" and splits.people_count is None:
        raise SetupError(
            f'`{key}.budget` has unit = "person". Name the column that tells people apart, '
            'as in group = "patient_id".'
        )
    return splits


def _without_budget(source: object) -> object:
    return {k: v for k, v in source.items() if k != "budget"} if isinstance(source, Mapping) else source


def _function(entry: object, base: Path, table: str, name: str) -> Callable[..., Any]:
    key = f"{table}.{name}"
    if table == "models" and isinstance(entry, torch.nn.Module):
        return lambda **_: duplicate(entry)  # or two jobs would share one
    function = resolve(entry, base, key) if isinstance(entry, str) else entry
    if not callable(function):
        raise SetupError(f'`{key}` should be "file.py:name", or a function, not {entry!r:.80}')
    if table != "models":
        try:
            inspect.signature(function).bind("model", "dataset", "task")
        except TypeError:
            raise SetupError(f"`{key}` must take three arguments: (model, dataset, task).") from None
    return function


def _update(entry: object, base: Path, key: str) -> type[LocalUpdate]:
    found = resolve(entry, base, key) if isinstance(entry, str) else entry
    if not (isinstance(found, type) and issubclass(found, LocalUpdate)):
        raise SetupError(f'`{key}` should be "file.py:Name", a subclass of fl.LocalUpdate, not {entry!r:.80}')
    check_methods(found, LocalUpdate, f"`{key}`")
    return found


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except Exception as error:
        reason = str(error).partition("\n")[0][:200]
        raise SetupError(
            f'`device` {name!r} cannot be used here ({reason}). Use "auto", "cpu" or "cuda".'
        ) from None
    if device.type == "cuda":  # so that a round repeats bit for bit, as far as cuDNN has a say
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    return device
