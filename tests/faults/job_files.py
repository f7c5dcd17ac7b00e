"""The files of a small job, for members that run as real processes."""

import numpy as np

from tests.faults.processes import write_toml
from tests.faults.relayed import LEARNING_RATE, train_rows
from tests.federation import HUB

_NET = """
from torch import nn

def net():
    return nn.Sequential(nn.Linear(5, {width}), nn.Tanh(), nn.Linear({width}, 3))
"""


def write_job(root, *, width=16, config=None, **keys):
    """The job is `full_batch(network(width))`."""
    (root / HUB / "net.py").write_text(_NET.format(width=width))
    fields = {"model": "net.py:net", "batch_size": 0, "optimizer_args": {"lr": LEARNING_RATE}}
    job = {"dataset": "d", "out": "out", "proxy": False, "join_timeout": 240, **keys}
    return write_toml(root / HUB / "job.toml", job | {"config": fields | (config or {})})


def write_site(root, site, **keys):
    x, y = train_rows(site).tensors
    np.savez(root / site / "train.npz", x=x.numpy(), y=y.numpy())
    settings = {"coordinator": HUB, "proxy": False, "datasets": {"d": {"train": "train.npz"}}, **keys}
    return write_toml(root / site / "worker.toml", settings)
