"""The examples' models, made small where they can be."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from torch.utils.data import StackDataset

import secagg_fl as fl
from secagg_fl.data.readers.images import read_folder
from secagg_fl.model import graph
from secagg_fl.model.losses import LOSSES
from secagg_fl.privacy.models import check_private
from secagg_fl.privacy.per_sample_gradients import PerSampleGradients
from tests.cli.commands import cli, metrics_in

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_private_network_has_the_stated_size_and_trains_many_examples_at_once():
    model, image = runpy.run_path(EXAMPLES / "private/net.py")["Net"](), torch.rand(1, 1, 28, 28)
    assert sum(parameter.numel() for parameter in model.parameters()) == 26_010
    check_private(model, [image])
    each = PerSampleGradients(model, LOSSES["cross_entropy"], None)
    assert each.chunk_size([image, torch.tensor([0])], 8) == 8


@pytest.mark.slow
def test_resnet_travels_as_a_graph_and_its_images_can_be_read(tmp_path):
    pytest.importorskip("transformers")
    net = runpy.run_path(EXAMPLES / "resnet/net.py")
    model = net["ResNet18"](1000).eval()
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_689_512
    assert (
        net["torchvision_name"]("stages.1.layers.0.shortcut.normalization.bias")
        == "layer2.0.downsample.1.bias"
    )

    description, constants = graph.describe(model)
    rebuilt = graph.rebuild(description, graph.Limits(10**5, 10**8, 32)).eval()
    rebuilt.load_state_dict(model.state_dict())
    for name, constant in constants.items():
        rebuilt.get_buffer(name).copy_(constant)
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(rebuilt(images), model(images))

    runpy.run_path(EXAMPLES / "resnet/folders.py")["save_pictures"](
        tmp_path, np.ones((6, 1, 28, 28)), range(6)
    )
    assert len(read_folder(tmp_path)) == 6


@pytest.mark.slow
@pytest.mark.parametrize("private", [False, True])
async def test_lora_needs_no_wrapper_and_then_only_the_adapters_and_the_head_travel(federation, private):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    small = transformers.DistilBertConfig(vocab_size=8000, dim=32, hidden_dim=32, n_layers=1, n_heads=2)
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
    model = peft.get_peft_model(transformers.DistilBertForSequenceClassification(small), adapters)
    tokens = torch.randint(8000, (8, 5))
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens[:, 0] % 2}
    source = {"loader": lambda: StackDataset(**batch)} | (
        {"budget": {"epsilon": 9, "delta": 1e-5}} if private else {}
    )
    await federation.start(dict.fromkeys("abc", source))
    keys = {"optimizer": "AdamW", "batch_size": 4, "privacy": {"epsilon": 8} if private else None}
    config = fl.ModelConfig(model, example=batch, loss="model", **keys)

    result = await federation.fit(config, rounds=2, score_every=0)

    for before, after in zip(model.parameters(), result.model.parameters(), strict=True):
        assert before.requires_grad != torch.equal(before, after)
    trained = sum(p.nbytes for p in result.model.parameters() if p.requires_grad)
    first, second = (record["bytes"] for record in result.history)
    assert first["down"] / 3 > 1_000_000
    assert trained < second["up"] / 3 < trained + 20_000
    assert trained < second["down"] / 3 < trained + 20_000


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("more", [[], ["--epsilon", "8"]], ids=["plain", "budget"])
def test_the_lora_example_on_the_real_weights(tmp_path, start, more):
    """It downloads DistilBERT once, to Hugging Face's own cache."""
    pytest.importorskip("peft")
    sentences = runpy.run_path(EXAMPLES / "lora/made_up.py")["made_up_sentences"]()[:24]
    (tmp_path / "few.csv").write_text("\n".join(map(",".join, [("text", "label"), *sentences])))
    script = start(
        sys.executable,
        EXAMPLES / "lora/run.py",
        tmp_path / "few.csv",
        "--rounds",
        "1",
        "--out",
        tmp_path / "out",
        *more,
    )
    assert script.finish() == 0, script.output
    (record,) = metrics_in(tmp_path / "out/run")
    assert len(record["workers"]) == 3 and "warnings" not in record
    assert record["holdout" if more else "test"]["loss"] < 1
    if more:
        assert "epsilon 7.9" in (tmp_path / "out/site-1/worker.log").read_text()
    shutil.rmtree(tmp_path / "out")  # 2 GB


@pytest.mark.slow
def test_the_unet_example_trains_on_three_workers_that_have_no_code(tmp_path, start):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("monai")
    (example := tmp_path / "example").mkdir()
    for file in ("net.py", "start_sites.py", "job.toml"):
        shutil.copy(EXAMPLES / "unet" / file, example)
    start(sys.executable, example / "start_sites.py").wait_for("ready", children=3)
    assert ".py" not in (example / "local/site-1/worker.toml").read_text()

    assert cli("run", example / "job.toml").exit_code == 0
    assert cli("export", example / "runs/job", tmp_path / "unet.onnx").exit_code == 0

    scores = metrics_in(example / "runs/job")[-1]["test"]
    assert scores["dice"] > 0.8
    with np.load(example / "local/test.npz") as test:
        (output,) = onnxruntime.InferenceSession(tmp_path / "unet.onnx").run(None, {"x": test["x"]})
        by_class = f1_score(test["y"].ravel(), output.argmax(1).ravel(), average=None)
    assert [scores[f"dice_{n}"] for n in range(3)] == pytest.approx(list(by_class), abs=1e-3)
