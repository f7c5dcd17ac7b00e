"""The code of a chaos run, copied into each member's folder. Each site keeps the weights that it was sent.

The two jobs share the model, the dataset and the scorer, so that only its run tells one from the other.
"""

import hashlib
import zlib
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

import secagg_fl as fl

VALUES = 140_000  # three blocks, so that a fault can fall inside a vector
_MEMBER = Path(__file__).parent


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(VALUES, 1, bias=False)

    def forward(self, x):
        return x * self.weight[0, 0]


def examples(site):
    return 10 * (1 + "abcde".index(site)) ** 2


def data():
    return tuple(TensorDataset(*torch.zeros(2, rows, 1)) for rows in (examples(_MEMBER.name), 2))


def noise(job, site, number):
    return np.random.default_rng([zlib.crc32(f"{job} {site}".encode()), number]).random(VALUES, np.float32)


def _keep(job, number, weights):
    received = _MEMBER.parent / "received" / job
    file = received / f"{number}-{hashlib.sha256(weights).hexdigest()}"
    if not file.exists():
        weights.tofile(received / _MEMBER.name)
        (received / _MEMBER.name).replace(file)


def train(model, dataset, task):
    weights = model.weight.detach().numpy()[0]
    _keep("plain", task.round, weights)
    weights[:] = weights / 2 + noise("plain", task.site, task.round)
    return {"size": len(dataset)}


def score(model, dataset, task):
    return {"mean": model.weight.double().mean().item()}


class Momentum(fl.Strategy):
    update = "u"

    def broadcast(self, round, model, state):
        return {"round": torch.tensor([round]), "velocity": state.get("velocity", torch.zeros(1, VALUES))}

    def step(self, model, total, state):
        state["velocity"] = state.get("velocity", 0) / 2 + total.mean()["weight"]
        model["weight"] += state["velocity"]


class Memory(fl.LocalUpdate):
    """Its one step depends on the rounds in which this site has counted, and on the coordinator's state."""

    keeps_state = True

    def begin(self, model, broadcast, state):
        number, self.weight = int(broadcast["round"]), model.weight
        _keep("stateful", number, self.weight.detach().numpy()[0])
        drawn = torch.from_numpy(noise("stateful", _MEMBER.name, number))
        state["memory"] = state.get("memory", 0) / 2 + drawn / 4
        self.gradient = self.weight.detach() / 2 + broadcast["velocity"] / 4 - state["memory"]

    def before_step(self):
        self.weight.grad = self.gradient
