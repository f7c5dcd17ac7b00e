"""What goes wrong only on a GPU, shown on a stand-in for one."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import secagg_fl as fl
from secagg_fl.model.graph import Arguments, operations
from secagg_fl.privacy.people import People
from secagg_fl.training import devices, loop
from secagg_fl.training.batches import BatchRunner
from secagg_fl.training.order import BatchOrder
from secagg_fl.training.scoring import score
from secagg_fl.training.task import Task
from tests.model.graph.helpers import send
from tests.training.other_device import CPU, DEVICE, OtherDevice

X = torch.linspace(-1, 1, 24, dtype=torch.float64).reshape(8, 3)


@pytest.fixture(autouse=True)
def like_mps(monkeypatch):
    monkeypatch.setattr(devices, "_WITHOUT_FLOAT64", (DEVICE.type,))


def task_on(device, model, **settings):
    return Task(1, fl.ModelConfig(model, **settings), "a", device, 0, Path(), lambda: False)


@pytest.mark.parametrize(
    ("loss", "width", "labels"),
    [
        ("cross_entropy", 2, torch.arange(8.0, dtype=torch.float64) % 2),
        ("binary_cross_entropy_with_logits", 1, torch.arange(8.0, dtype=torch.float64) % 2),
        ("mse_loss", 1, X.sum(1)),
        (lambda output, target: (output[:, 0] - target).abs().mean(), 1, X.sum(1)),
    ],
)
def test_float64_data_trains_and_scores_as_on_the_cpu(loss, width, labels):
    start, data, found = nn.Linear(3, width), TensorDataset(X, labels), []
    for device in (CPU, DEVICE):
        model = copy.deepcopy(start)
        task = task_on(device, model, loss=loss, batch_size=4)
        with OtherDevice():
            runner = BatchRunner(model.to(device), data, task)
            gradients = loop.PlainGradients(runner, BatchOrder(8, task.config, 7, 1))
            loop.train(gradients, loop.new_optimizer(model, task.config))
            assert runner.fetch(torch.arange(2)).target.device == model.weight.device == device
            found.append((model.weight.detach().cpu(), score(model.eval(), data, task).metrics["loss"]))
    torch.testing.assert_close(*found)
    assert not torch.equal(found[1][0], start.weight)


def test_a_persons_gradients_are_averaged_in_float64_off_such_a_device():
    with OtherDevice():
        gradients = torch.tensor([[1.0], [2.0]]).to(DEVICE)
        people = People(np.array([7, 7]))
        ((mean,),) = people.mean_gradients(torch.tensor([0]), 2, lambda rows: iter([(rows, [gradients])]))
    assert (mean.dtype, mean.item()) == (torch.float64, 1.5)


@pytest.mark.parametrize(
    ("kind", "arguments", "on_the_cpu"),
    [
        (torch.optim.Adam, {}, {"step"}),
        (torch.optim.Adam, {"fused": True}, set()),
        (torch.optim.NAdam, {}, {"step", "mu_product"}),
        (torch.optim.NAdam, {"capturable": True}, set()),
    ],
)
def test_a_kept_optimiser_gets_its_state_where_it_needs_it(kind, arguments, on_the_cpu):
    model = nn.Linear(3, 1, bias=False)
    model(X.float()).sum().backward()
    (before := kind(model.parameters())).step()
    saved = loop.optimizer_state(before, {"weight": model.weight})

    after = kind(model.to(DEVICE).parameters(), **arguments)
    loop.restore_optimizer(after, {"weight": model.weight}, saved)
    assert len(state := after.state[model.weight]) == len(saved)
    assert {key for key, value in state.items() if value.device == CPU} == on_the_cpu


class Noisy(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.head, self.noise = nn.Linear(3, 3), noise

    def forward(self, x):
        return self.head(x) + self.noise(x)


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: torch.normal(0.0, 1.0, size=(3,)),
        lambda x: torch.normal(0.0, 1.0, (3,)),
        lambda x: torch.normal(mean=0.0, std=1.0, size=x.shape),
        lambda x: torch.normal(x, 1.0),
        lambda x: torch.randn(3) + torch.arange(3),
    ],
)
@pytest.mark.parametrize("is_exported", [False, True])
def test_a_received_model_makes_its_tensors_on_the_sites_device(noise, is_exported):
    received, x = send_as(Noisy(noise), is_exported), X.float()
    torch.manual_seed(0)
    expected = received(x)
    with OtherDevice():
        torch.manual_seed(0)
        output = received.to(DEVICE)(x.to(DEVICE)).cpu()
    torch.testing.assert_close(output, expected)


def send_as(model, is_exported):
    if is_exported:  # the tracer refuses a test of a shape
        noise = model.noise
        model.noise = lambda x: noise(x) if x.shape[1] == 3 else 0
    return send(model, Arguments({"x": X.float()}, 1) if is_exported else None)


def test_every_allowed_function_that_can_make_a_tensor_from_nothing_gets_the_device():
    def needs_no_tensor(name):
        schemas = torch._C._jit_get_schemas_for_operator(name.replace("torch.", "aten::"))
        return any(
            "Device? device" in (given := str(s).partition("->")[0]) and "Tensor" not in given
            for s in schemas
        )

    makers = {name for name in operations.FUNCTIONS if name.startswith("torch.") and needs_no_tensor(name)}
    assert {"torch.normal", "torch.zeros"} <= makers
    assert [name for name in makers if not operations.is_factory(name, (), {"size"})] == []


def test_the_flower_trainer_moves_its_batches():
    class FlowerClient:
        def __init__(self, model, loader):
            self.evaluate = lambda *_: (sum(model(x).sub(y).sum().item() for x, y in loader), 8, {})

    page = (Path(__file__).parents[2] / "docs/how-to/from-flower.md").read_text("utf-8")
    names = {"FlowerClient": FlowerClient}
    exec(re.findall(r"```python\n(.*?)\nconfig = ", page, re.S)[1], names)  # noqa: S102
    model, data = nn.Linear(3, 3), TensorDataset(X.float(), X.float())
    expected = names["score"](model, data, task_on(CPU, model))
    task = task_on(DEVICE, model)
    with OtherDevice():
        model.to(DEVICE).state_dict = dict  # NumPy takes no tensor while the stand-in is on
        assert names["score"](model, data, task) == expected


@pytest.mark.parametrize(
    ("error", "recovers"),
    [
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (torch.OutOfMemoryError("CUDA ran short"), True),
        (torch.AcceleratorError("CUDA error: out of memory"), True),
    ],
)
def test_a_ruined_device_is_told_from_a_full_one(error, recovers):
    class Failing(OtherDevice):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._local_scalar_dense.default:  # CUDA tells only whoever waits for it
                raise error
            return super().__torch_dispatch__(func, types, args, kwargs)

    assert devices.is_usable(CPU)
    with Failing():
        assert devices.is_usable(DEVICE) == recovers
