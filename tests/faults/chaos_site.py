"""The model, data and training of a chaos run. Each site keeps the weights that it was sent."""

import hashlib
import zlib

import numpy as np
import torch
from torch.utils.data import TensorDataset

VALUES = 140_000  # three blocks, so that a fault can fall inside a vector


def model():
    return torch.nn.Linear(VALUES, 1, bias=False)


def examples(site):
    return 10 * (1 + "abcde".index(site)) ** 2


def data_of(site):
    return lambda: (TensorDataset(torch.zeros(examples(site), 1)), TensorDataset(torch.zeros(2, 1)))


a, b, c, d, e = map(data_of, "abcde")


def trained(weights, site, number):
    noise = np.random.default_rng([zlib.crc32(site.encode()), number]).random(VALUES, np.float32)
    return weights / 2 + noise


def train(model, dataset, task):
    weights = model.weight.detach().numpy()[0]
    received = task.folder.parent.parent / "received"
    file = received / f"{task.round}-{hashlib.sha256(weights).hexdigest()}"
    if not file.exists():
        weights.tofile(received / task.site)
        (received / task.site).replace(file)
    weights[:] = trained(weights, task.site, task.round)
    return {"size": len(dataset)}


def score(model, dataset, task):
    return {"mean": model.weight.double().mean().item()}
