"""A site's own loader, model, trainer and scorer. Each is optional, and none ever leaves this host."""

import torch
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def biopsies():
    """Returns a Dataset, or (train, test). It is called as the worker starts, and at each reload.

    Put your own records in place of these: the Wisconsin breast cancer data (Wolberg, Street and
    Mangasarian), which comes with scikit-learn.
    """
    measurements, is_benign = load_breast_cancer(return_X_y=True)
    x = torch.tensor(measurements, dtype=torch.float32)
    y = torch.tensor(1 - is_benign, dtype=torch.int64)  # 1 is malignant
    held_back = torch.arange(len(y)) % 5 == 0
    return TensorDataset(x[~held_back], y[~held_back]), TensorDataset(x[held_back], y[held_back])


class Refiner(nn.Module):
    """Its loop depends on the data, so it cannot travel as a graph. It takes a job's `site_model_args`."""

    def __init__(self, width=32):
        super().__init__()
        self.read = nn.Sequential(nn.BatchNorm1d(30, momentum=0.5), nn.Linear(30, width), nn.Tanh())
        self.refine = nn.Linear(width, width)
        self.decide = nn.Linear(width, 2)

    def forward(self, x):
        state = self.read(x)
        for _ in range(3):
            step = self.refine(state).tanh()
            if step.abs().max() < 0.01:
                break
            state = state + step / 2
        return self.decide(state)


def train(model, dataset, task):
    """Changes `model` in place. The coordinator sees only the sites' mean of what this returns."""
    optimizer = getattr(torch.optim, task.config.optimizer)(model.parameters(), **task.config.optimizer_args)
    size = min(task.config.batch_size or len(dataset), len(dataset))
    losses = []
    for _ in range(task.config.epochs):
        for x, y in DataLoader(dataset, size, shuffle=True, drop_last=True):  # the worker has set the seed
            if task.cancelled():
                return None
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x.to(task.device)), y.to(task.device))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), task.config.args.get("max_norm", 1.0))
            optimizer.step()
            losses.append(loss.item())
    return {"loss": sum(losses) / len(losses)}


@torch.no_grad()
def score(model, dataset, task):
    """Each metric is (sum, count). Both are added up over the sites before one is divided by the other."""
    x, y = (tensor.to(task.device) for tensor in dataset.tensors)
    right = model(x).argmax(1) == y
    return {
        "sensitivity": (right[y == 1].sum().item(), (y == 1).sum().item()),
        "specificity": (right[y == 0].sum().item(), (y == 0).sum().item()),
    }
