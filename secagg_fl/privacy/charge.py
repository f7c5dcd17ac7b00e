"""A private round at a site: its terms, what it will cost, and paying for it before any row is read."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from secagg_fl.model.config import ModelConfig
from secagg_fl.model.privacy import Privacy
from secagg_fl.privacy.accountant import Steps, epsilon
from secagg_fl.privacy.budget import (
    Budget,
    OverBudget,
    affordable_rounds,
    plan_round,
    statistics_steps,
)
from secagg_fl.privacy.ledger import STATISTICS_ROUND, Ledger, LedgerDamaged, and_further
from secagg_fl.privacy.randomness import SecretRandom
from secagg_fl.protocol.contribution import Noise
from secagg_fl.protocol.refusal import Code, Refusal, require


@dataclass(frozen=True)
class BudgetCharge:
    """One round's cost to one dataset. With no budget, the steps are planned but nothing is charged."""

    ledger: Ledger
    dataset: str
    budget: Budget | None
    units: int  # its rows, or its people
    config: ModelConfig
    run: bytes
    round: int
    rounds: int
    # Where noise is added in the sum: the task's two figures, and the colluders that this site allows for.
    sample_rate: float = 1.0
    deviation: float = 0.0
    colluders: int = 0

    def for_statistics(self) -> Self:
        return replace(self, round=STATISTICS_ROUND)

    def check_terms(self) -> None:
        """Whether this site takes such a job at all. Nothing here depends on the data."""
        privacy, budget = self._privacy, self.budget
        if budget:
            require(privacy.unit == budget.unit, Code.OTHER_UNIT, budget.unit)
            require(budget.shared_noise or not privacy.noise_among, Code.NO_SHARED_NOISE)
        if privacy.noise_among:
            require(privacy.noise_among > self.colluders, Code.NOISE_AMONG, str(self.colluders))

    def check(self) -> None:
        if self.budget:
            with _as_refusals():
                self.ledger.check(self.dataset, self.budget, self.round, self._plan())

    def pay(self, log: logging.Logger) -> Steps:
        with _as_refusals():
            steps, privacy = self._plan(), self._privacy
            if self.budget:
                own = self.deviation / privacy.sensitivity if privacy.noise_among else None
                spent = self.ledger.charge(self.dataset, self.budget, self.run, self.round, steps, own)
                what = f"round {self.round}: {steps.count} private steps" if self.round else "statistics"
                log.info(
                    "%s at noise %.3g; at most epsilon %.3f of %g is spent",
                    *(what, steps.noise_multiplier, spent, self.budget.epsilon),
                )
        return steps

    def noise(self) -> Noise:
        """What the upload must add, for this charge to be true."""
        return Noise(self.deviation, self._privacy.noise_among or 0, SecretRandom().add_noise_to_array)

    def affordable_rounds(self, *, after_statistics: bool = False) -> int | None:
        if self.budget is None:
            return None
        with _as_refusals():
            history = self.ledger.counted(self.dataset, self.budget)
        history += statistics_steps(self._privacy, self.budget.delta) if after_statistics else ()
        steps = self._in_the_sum() if self._privacy.is_in_the_sum else None
        return affordable_rounds(
            self.units, self.config, self.budget, history, rounds=self.rounds, steps=steps
        )

    def _plan(self) -> Steps:
        """Raises OverBudget if the round would take the job over its own `epsilon`."""
        privacy, budget = self._privacy, self.budget
        if self.round == STATISTICS_ROUND:
            return self._in_the_sum()
        delta, left = (budget.delta, self.rounds - self.round + 1) if budget else (privacy.delta, self.rounds)
        spent = self.ledger.of_run(self.dataset, self.run) if budget else []
        if not privacy.is_in_the_sum:
            return plan_round(self.units, self.config, rounds_left=left, spent_in_run=spent, delta=delta)
        steps = self._in_the_sum()
        bounds = (epsilon([*spent, more], delta) for more in and_further(spent, steps))
        if budget and privacy.epsilon and all(bound > privacy.epsilon for bound in bounds):
            raise OverBudget(f"The job allows itself epsilon {privacy.epsilon:g}, and this round goes over.")
        return steps

    @property
    def _privacy(self) -> Privacy:
        return Privacy.checked(self.config.privacy or {}, "privacy.")

    def _in_the_sum(self) -> Steps:
        privacy = self._privacy
        require(self.deviation > 0, Code.MALFORMED)
        is_sampled = privacy.sums_gradients and self.round != STATISTICS_ROUND
        return Steps(
            self.sample_rate if is_sampled else 1.0, privacy.multiplier_of(self.deviation, self.colluders), 1
        )


@contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except OverBudget as error:
        raise Refusal(Code.OVER_BUDGET, detail=str(error)) from None
    except LedgerDamaged as error:
        raise Refusal(Code.BROKEN_LEDGER, detail=str(error)) from None
