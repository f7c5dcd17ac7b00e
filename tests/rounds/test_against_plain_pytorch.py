import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import secagg_fl as fl
from tests.federation import rows


def mlp():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3))


def pooled(datasets):
    return (torch.cat(parts) for parts in zip(*(dataset.tensors for dataset in datasets), strict=True))


async def test_a_full_batch_round_over_unequal_sites_is_one_step_on_the_pooled_rows(federation):
    train = {"a": rows(2, 1), "b": rows(150, 2), "c": rows(20_000, 3), "d": rows(1, 4)}
    test = {name: rows(size, size) for name, size in zip(train, (7, 300, 41, 1), strict=True)}
    await federation.start({name: (train[name], test[name]) for name in train})
    model = mlp()
    plain = copy.deepcopy(model)

    result = await federation.fit(fl.ModelConfig(model=model, optimizer_args={"lr": 0.5}, batch_size=0))

    x, y = pooled(train.values())
    loss = functional.cross_entropy(plain(x), y)
    loss.backward()
    torch.optim.SGD(plain.parameters(), lr=0.5).step()
    torch.testing.assert_close(result.model.state_dict(), plain.state_dict(), atol=1e-6, rtol=0)
    x, y = pooled(test.values())
    (record,) = result.history
    assert record["workers"] == ["a", "b", "c", "d"]
    assert record["examples"] == 20_153
    assert record["loss"] == pytest.approx(loss.item(), abs=1e-6)
    assert record["test"] == {
        "loss": pytest.approx(functional.cross_entropy(plain(x), y).item(), abs=1e-6),
        "accuracy": pytest.approx((plain(x).argmax(1) == y).double().mean().item()),
        "examples": 349,
    }
