"""A learning rate that rises and falls over the whole job."""

import math
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from secagg_fl.settings import Positive, Settings, from_numpy


class LrSchedule(Settings):
    """The keys of `lr_schedule`."""

    kind: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: Annotated[float, Field(ge=0, lt=1), BeforeValidator(from_numpy)] = 0.0
    final: Annotated[float, Field(ge=0, le=1), BeforeValidator(from_numpy)] = 0.0
    rounds: Positive | None = None

    def factor(self, number: int, step: int = 0, steps: int = 1) -> float:
        """For one of the steps of a round. Sites with more steps follow the same curve more finely."""
        total = (self.rounds or 1) * steps
        done, rising = (number - 1) * steps + step, self.warmup * total
        if done < rising - 1e-9:
            return min((done + 1) / rising, 1.0)
        gone = min((done - rising) / (total - rising), 1.0)
        left = {"cosine": (1 + math.cos(math.pi * gone)) / 2, "linear": 1 - gone, "constant": 1.0}[self.kind]
        return self.final + (1 - self.final) * left
