"""Runs the manual's Python as a notebook would, given only the names that it leaves to the reader."""

import ast
import inspect
import json
import tomllib
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import secagg_fl as fl
from secagg_fl.local import make_members
from tests.docs.pages import blocks
from tests.federation import HUB, linear, rows
from tests.simulation.conftest import in_process  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"Net": linear}
    for seed, site in enumerate("abc"):
        given |= {f"train_{site}": rows(64, seed), f"test_{site}": rows(32, seed + 3)}
    return given


async def run(page, names):
    for block in blocks(page, "python"):
        code = compile(block.text, block.place, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(running := eval(code, names)):  # noqa: S307
            await running
    return names["result"]


async def serve(federation, names, dataset):
    splits = {site: (names[f"train_{site}"], names[f"test_{site}"]) for site in "abc"}
    make_members(federation.root, [HUB, *splits])
    for site, split in splits.items():
        await federation.add(site, None, datasets={dataset: split})
    return federation.addresses


def has_learned(result):
    return result.history[-1]["test"]["loss"] < 0.8 * result.history[0]["test"]["loss"]


async def test_the_readme_simulates_and_then_deploys(federation, names):
    names["addresses"] = await serve(federation, names, "mnist")
    assert has_learned(await run("README.md", names))
    assert Path("runs/mnist/report.html").exists()


class FlowerClient:
    """With the methods of Flower's NumPyClient, as its quickstart has them."""

    def __init__(self, model, loader):
        self.model, self.loader = model, loader

    def set_parameters(self, arrays):
        self.model.load_state_dict(dict(zip(self.model.state_dict(), map(torch.tensor, arrays), strict=True)))

    def fit(self, parameters, config):
        self.set_parameters(parameters)
        optimizer = torch.optim.SGD(self.model.parameters(), config["lr"])
        for x, y in self.loader:
            optimizer.zero_grad()
            (loss := cross_entropy(self.model(x), y)).backward()
            optimizer.step()
        return (
            [t.numpy() for t in self.model.state_dict().values()],
            len(self.loader.dataset),
            {"loss": loss.item()},
        )

    def evaluate(self, parameters, config):
        self.set_parameters(parameters)
        x, y = self.loader.dataset.tensors
        return cross_entropy(self.model(x), y).item(), len(y), {}


def pairs(names, form=lambda dataset: dataset):
    return [(form(names[f"train_{site}"]), form(names[f"test_{site}"])) for site in "abc"]


async def test_a_flower_user_keeps_their_client(names):
    result = await run("docs/how-to/from-flower.md", names | {"FlowerClient": FlowerClient})
    assert has_learned(result)
    assert "loss" in result.history[-1]["train"]


async def test_a_loss_travels_and_a_trainer_brings_its_own_loop(names):
    names["sites"] = pairs(names, lambda dataset: [{"features": x, "label": y} for x, y in dataset])
    result = await run("docs/how-to/own-loss.md", names)
    assert has_learned(result) and result.history[-1]["test"]["accuracy"] > 0.8
    assert min(names["robust"].history[-1]["test"][f"recall_{n}"] for n in range(3)) > 0.7


@pytest.mark.slow
async def test_a_lightning_module_in_both_ways(names):
    pytest.importorskip("lightning")
    names["sites"] = pairs(names)
    result = await run("docs/how-to/from-lightning.md", names)
    assert has_learned(result) and type(result.model) is names["Classifier"]
    torch.testing.assert_close(result.model.state_dict(), names["own"].model.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.slow
async def test_mlflow_gets_the_metrics_and_the_model(names, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path.as_posix()}/mlflow.db")
    mlflow = pytest.importorskip("mlflow")
    names["sites"] = pairs(names)
    result = await run("docs/how-to/mlflow.md", names)
    logged = mlflow.MlflowClient().get_metric_history(names["run"].info.run_id, "test_loss")
    assert [point.value for point in logged] == [record["test"]["loss"] for record in result.history]
    torch.testing.assert_close(names["model"].state_dict(), result.model.state_dict())


async def test_a_strategy_and_its_half_for_the_sites(names, capsys):
    names["sites"] = [(names[f"train_{site}"], names[f"test_{site}"]) for site in "abc"]
    history = (await run("docs/how-to/write-a-strategy.md", names)).history
    assert history[-1]["test"]["loss"] < history[0]["test"]["loss"]
    assert "1.0 steps were clipped at an average site" in capsys.readouterr().out


async def test_a_loader_reads_its_own_format(federation):
    code, settings = (block.text for block in blocks("docs/how-to/own-format.md"))
    make_members(federation.root, [HUB, *"abc"])
    for start, site in enumerate("abc", 20):
        folder = federation.root / site
        lines = [json.dumps({"age": age, "pulse": 75, "ill": age > 55}) for age in range(start, 90, 3)]
        (folder / "train.jsonl").write_text("\n".join(lines[::2]))
        (folder / "test.jsonl").write_text("\n".join(lines[1::2]))
        (folder / "local.py").write_text(code)
        datasets = tomllib.loads(settings.replace("local.py", (folder / "local.py").as_posix()))["datasets"]
        await federation.add(site, None, datasets=datasets)

    config = fl.ModelConfig(model="linear", optimizer_args={"lr": 0.5})
    assert has_learned(await federation.fit(config, dataset="visits", rounds=5))
