"""FedOpt (Reddi et al. 2021): FedAvgM, FedAdam, FedYogi and any other optimiser at the coordinator."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from secagg_fl.model.config import OPTIMIZERS
from secagg_fl.model.conflicts import UNUSUAL_OPTIMIZERS
from secagg_fl.model.state import prefixed, under
from secagg_fl.strategies.aggregate import Aggregate
from secagg_fl.strategies.base import State, Strategy, Weights
from secagg_fl.training.loop import optimizer_state, parameter_groups, restore_optimizer

_SAVED = "server optimizer/"


class FedOpt(Strategy):
    """Hands the negated mean update to a torch optimiser as its gradient."""

    def __init__(
        self, name: str, arguments: Mapping[str, Any], groups: Mapping[str, Any] | None = None
    ) -> None:
        self._optimizer, self._groups = SERVER_OPTIMIZERS[name], groups or {}
        self._arguments = {"lr": 1.0, **arguments} if name == "SGD" else arguments

    def step(self, model: Weights, total: Aggregate, state: State) -> None:
        if not model:
            return
        parameters = {n: w.to(torch.promote_types(w.dtype, torch.float32)) for n, w in model.items()}
        for name, change in total.mean().items():
            parameters[name].grad = change.neg_().to(parameters[name])
        # Made afresh from the saved state each round, so that a resumed run cannot differ.
        optimizer = self._optimizer(parameter_groups(parameters, self._groups), **self._arguments)
        restore_optimizer(optimizer, parameters, under(_SAVED, state))
        optimizer.step()
        optimizer.zero_grad()
        state.update(prefixed(_SAVED, optimizer_state(optimizer, parameters)))
        for name, parameter in parameters.items():
            model[name].copy_(parameter)


class Yogi(torch.optim.Optimizer):
    """Yogi as Reddi et al. give it, with no bias correction."""

    def __init__(
        self,
        params: Iterable[torch.Tensor],
        lr: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-3,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas) or eps <= 0:
            raise ValueError("betas must be two numbers from 0 to under 1, and eps must be above 0")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            (beta1, beta2), eps = group["betas"], group["eps"]
            for parameter in group["params"]:
                state, square = self.state[parameter], parameter.grad.square()
                mean = state.setdefault("exp_avg", torch.zeros_like(parameter))
                spread = state.setdefault("exp_avg_sq", torch.full_like(parameter, eps**2))
                mean.lerp_(parameter.grad, 1 - beta1)
                spread.addcmul_((spread - square).sign_(), square, value=beta2 - 1)
                parameter.addcdiv_(mean, spread.sqrt().add_(eps), value=-group["lr"])


SERVER_OPTIMIZERS: dict[str, Any] = {"Yogi": Yogi} | {
    name: optimizer for name, optimizer in OPTIMIZERS.items() if name not in UNUSUAL_OPTIMIZERS
}
