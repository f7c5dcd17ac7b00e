"""A run's model afterwards: as ONNX, in the user's own class, and in `predict`."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import StackDataset

import secagg_fl as fl
from secagg_fl.coordinator.job_file import read_job
from tests.cli.commands import assert_refused, cli
from tests.federation import linear, rows
from tests.model.graph.exported_zoo import Attention, tokens

NET = "import torch\nnet = lambda: torch.nn.Linear(5, 3)\nbatch = lambda: torch.ones(1, 5)\n"


class Classifier(Attention):
    def forward(self, input_ids=None, attention_mask=None, labels=None):
        logits = super().forward(input_ids, attention_mask)["logits"][:, 0, :3]
        return {"logits": logits} | (
            {} if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)}
        )


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


def session_of(path):
    return pytest.importorskip("onnxruntime").InferenceSession(path)


async def sentences_run(federation, out):
    ids, mask, _ = tokens(12)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids[:, 0] % 3}
    await federation.start(dict.fromkeys("abc", StackDataset(**batch)))
    return (
        await federation.fit(fl.ModelConfig(Classifier(), example=batch, loss="model"), out=out)
    ).model.eval()


async def test_predict_takes_arrays_by_the_names_of_the_inputs(federation, tmp_path):
    model, (ids, mask, _) = await sentences_run(federation, tmp_path / "r"), tokens(5, 9)
    np.savez(tmp_path / "new.npz", input_ids=ids.int(), attention_mask=mask.bool(), labels=np.zeros(5))
    table = pd.read_csv(io.StringIO(cli("predict", tmp_path / "r", tmp_path / "new.npz").stdout))
    expected = model(ids, mask)["logits"].softmax(1).detach()
    np.testing.assert_allclose(table.filter(like="probability"), expected, atol=1e-6)


@pytest.mark.slow
async def test_an_exported_model_keeps_its_free_sizes_and_needs_no_labels(federation, tmp_path):
    pytest.importorskip("onnxruntime")
    model, (ids, mask, _) = await sentences_run(federation, tmp_path / "r"), tokens(7, 11)
    assert cli("export", next((federation.root / "a/runs").iterdir()), tmp_path / "m.onnx").exit_code == 0
    inputs = {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}
    (logits,) = session_of(tmp_path / "m.onnx").run(["logits"], inputs)
    np.testing.assert_allclose(logits, model(ids, mask)["logits"].detach(), atol=1e-4)


@pytest.mark.slow
async def test_a_model_of_a_table_carries_its_preprocessing(federation, tmp_path):
    pytest.importorskip("onnxruntime")
    (file := tmp_path / "t.csv").write_text(
        "a,b,y\n" + "".join(f"{n % 7},{n % 3},{n % 2}\n" for n in range(30))
    )
    await federation.start({name: {"train": file, "label": "y"} for name in "abc"})
    model = (await federation.fit(fl.ModelConfig("mlp"), out=tmp_path / "r")).model.eval()
    assert "preprocessed inputs" in cli("export", tmp_path / "r", tmp_path / "m.onnx").stdout
    session, x = session_of(tmp_path / "m.onnx"), torch.randn(9, 2)
    np.testing.assert_allclose(session.run(None, {"input": x.numpy()})[0], model(x).detach(), atol=1e-5)
    saved = json.loads(session.get_modelmeta().custom_metadata_map["secagg_fl"])
    assert [feature["name"] for feature in saved["preprocessing"]["features"]] == ["a", "b"]


@pytest.mark.slow
async def test_no_file_is_left_where_onnxruntime_disagrees(federation, tmp_path):
    pytest.importorskip("onnxruntime")
    await federation.start(dict.fromkeys("abc", rows(9)))
    await federation.fit(fl.ModelConfig(Noisy(5, 3)), out=tmp_path / "r")
    (folder := tmp_path / "onnx").mkdir()
    assert_refused(cli("export", tmp_path / "r", folder / "m.onnx"), "onnxruntime gives another")
    assert_refused(cli("export", tmp_path / "r", tmp_path / "r/model.safetensors"), "should end in .onnx")
    assert not any(folder.iterdir())


@pytest.mark.parametrize("as_onnx", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_a_site_model_is_served_by_its_own_class(federation, tmp_path, as_onnx):
    await federation.start({name: list(rows(9)) for name in "abc"}, models={"m": linear})
    result = await federation.fit(fl.ModelConfig(linear(), site_model="m"), out=(run := tmp_path / "r"))
    (tmp_path / "net.py").write_text(NET)
    own = ["--model", f"{tmp_path / 'net.py'}:net"]
    if as_onnx:
        pytest.importorskip("onnxruntime")
        assert_refused(cli("export", run, tmp_path / "m.onnx", *own), "--example")
        assert (
            cli(
                "export", run, tmp_path / "m.onnx", *own, "--example", f"{tmp_path / 'net.py'}:batch"
            ).exit_code
            == 0
        )
        return
    assert torch.equal(fl.load(run, model=nn.Linear(5, 3)).weight, result.model.weight)
    with pytest.raises(fl.SetupError, match=r"differs from that in .*, in bias, weight"):
        fl.load(run, model=nn.Linear(5, 4))
    np.savez(tmp_path / "new.npz", x=np.ones((2, 5), np.float32))
    assert_refused(cli("predict", run, tmp_path / "new.npz"), "--model")
    assert len(cli("predict", run, tmp_path / "new.npz", *own).stdout.splitlines()) == 3


def test_an_example_that_returns_nothing_is_named(tmp_path):
    (tmp_path / "net.py").write_text("def batch():\n    pass\n")
    (job := tmp_path / "job.toml").write_text(
        'listen = "127.0.0.1:0"\ndataset = "d"\nrounds = 1\n'
        '[config]\nmodel = "linear"\nexample = "net.py:batch"\n'
    )
    assert_refused(cli("run", job), "`config.example` returns nothing")


def test_a_job_file_names_its_example_its_loss_and_its_scorer(tmp_path):
    code = (
        NET
        + "made = lambda: torch.nn.L1Loss()\nplain = lambda a, b: a\nthing = made()\nKind = torch.nn.L1Loss\n"
    )
    (tmp_path / "net.py").write_text(code)
    (tmp_path / "held.npz").touch()
    for name in ("made", "thing", "Kind", "plain"):
        (tmp_path / "job.toml").write_text(
            'listen = "127.0.0.1:0"\ndataset = "d"\nrounds = 1\n'
            'holdout = "held.npz"\nholdout_scorer = "net.py:plain"\n'
            f'[config]\nmodel = "net.py:net"\nexample = "net.py:batch"\nloss = "net.py:{name}"\n'
        )
        job = read_job(tmp_path / "job.toml")
        assert job.config.example.shape == (1, 5)
        assert (
            job.config.loss is job.fit["holdout_scorer"]
            if name == "plain"
            else type(job.config.loss) is nn.L1Loss
        )
