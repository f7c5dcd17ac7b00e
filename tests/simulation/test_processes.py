"""Real hosts, a real Jupyter kernel and a real Ray cluster."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import closing

import nbformat
import psutil
import pytest
import torch
from nbclient import NotebookClient

import secagg_fl as fl
from secagg_fl.extras import has_extra
from tests.cli.commands import Program, posix_only, wait_until
from tests.federation import linear
from tests.simulation import ray_cluster
from tests.simulation.samples import one_step, partitions

OWN_CODE = """
import os, time, torch, secagg_fl as fl
from torch.utils.data import TensorDataset

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > -1e9 else None  # a branch, so it cannot travel as data

def train(model, dataset, task):
    print("training at", task.site, flush=True)
    time.sleep(task.config.args.get("sleep", 0))
    x, y = dataset.tensors
    torch.nn.functional.mse_loss(model(torch.dropout(x, 0.1, True)), y).backward()
    for parameter in model.parameters():
        parameter.data -= 0.3 * parameter.grad

def error(model, dataset, task):
    x, y = dataset.tensors
    return {"error": (model(x) - y).abs().mean().item()}

torch.manual_seed(0)
x = torch.randn(1200, 2)
sites = [(TensorDataset(part, part.sum(1, True)),) * 2 for part in x.chunk(4)]
config = fl.ModelConfig(Net(2, 1), site_model="net", trainer="train", scorer="error")
keys = {"models": {"net": lambda: Net(2, 1)}, "trainers": {"train": train}, "scorers": {"error": error}}
"""


@pytest.fixture
def leftovers(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = set(psutil.Process().children())
    return lambda: [*tmp_path.glob("secagg-fl-*"), *set(psutil.Process().children()) - before]


def simulate_with(trainer, **keys):
    config = fl.ModelConfig(linear(), trainer="t")
    return fl.simulate(config, partitions(3), rounds=5, trainers={"t": trainer}, processes=1, **keys)


def test_a_host_that_dies_is_an_error_and_finished_rounds_are_kept(leftovers, tmp_path):
    def dying(model, dataset, task):
        if task.round == 2:
            os._exit(3)

    with pytest.raises(fl.JobError, match="hosts site-1, site-2, site-3 is gone: it exited with status 3"):
        simulate_with(dying, out=tmp_path / "out")
    assert len((tmp_path / "out/metrics.jsonl").read_text().splitlines()) == 1
    assert leftovers() == []


@posix_only
async def test_an_interrupt_inside_a_running_loop_leaves_nothing_behind(leftovers):
    seen = []

    def interrupt(_):
        if not seen:
            seen.extend(leftovers())
            os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # as a kernel has it during a cell
    try:
        with pytest.raises(KeyboardInterrupt):
            simulate_with(one_step, on_round=interrupt)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(seen) == 2
    assert leftovers() == []


@pytest.mark.slow
def test_a_script_needs_no_guard_and_leaves_nothing_behind_when_it_is_killed(tmp_path):
    call = "config.args = {'sleep': 600}\nfl.simulate(config, sites, rounds=1, processes=1, **keys)"
    (tmp_path / "script.py").write_text(f"print('the script begins')\n{OWN_CODE}\n{call}")
    with closing(Program([sys.executable, "script.py"], tmp_path)) as program:
        program.wait_for("training at site-1", children=1)
        assert list(program.temporary.glob("secagg-fl-*"))
        program.process.kill()
        wait_until(lambda: not program.survivors(), "the host to end")
    assert program.output.count("the script begins") == 1
    assert not list(program.temporary.glob("secagg-fl-*"))


@pytest.mark.slow
def test_a_notebook_trains_a_model_and_a_trainer_from_its_cells(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    (folder := tmp_path / "work").mkdir()
    cells = [
        OWN_CODE,
        "result = fl.simulate(config, sites, rounds=8, processes=1, **keys)",
        "type(result.model) is Net, result.history[-1]['test']['error'] < 0.2",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": str(folder)}}).execute()
    printed = "".join(output.get("text", "") for output in notebook.cells[1].outputs)
    assert printed.count("training at site-4") == 8
    assert "round 8/8" in printed
    assert notebook.cells[2].outputs[0].data["text/plain"] == "(True, True)"
    assert not list(folder.iterdir())


def on_a_ray_cluster(script, tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(script)
    with tempfile.TemporaryDirectory() as short:  # a Unix socket's path has at most 107 bytes
        command = [sys.executable, ray_cluster.__file__, short]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cluster:
            address = cluster.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            environment = ray_cluster.ENVIRONMENT | {"RAY_ADDRESS": address, "RAY_TMPDIR": short}
            for name, value in environment.items():
                monkeypatch.setenv(name, value)
            with closing(Program([sys.executable, "script.py"], tmp_path)) as program:
                assert program.finish() == 0, program.output
            assert not [name for _, names, _ in os.walk(short) for name in names if "secagg-fl" in name]
            cluster.communicate(timeout=60)
    return program.output


ON_BOTH_ENGINES = """
def train_and_say_where(model, dataset, task):
    print("on node", sys.modules["ray"].get_runtime_context().get_node_id())
    train(model, dataset, task)

import sys
keys |= {"rounds": 3, "dropouts": 0.2}
torch.save(fl.simulate(config, sites, processes=1, **keys).model.state_dict(), "local.pt")
keys["trainers"] = {"train": train_and_say_where}
torch.save(fl.simulate(config, sites, engine="ray", **keys).model.state_dict(), "ray.pt")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Ray has clusters of several nodes only on Linux")
@pytest.mark.skipif(not has_extra("ray"), reason="needs the ray extra")
@pytest.mark.slow
def test_a_ray_cluster_of_two_nodes_gives_the_weights_of_the_local_engine(tmp_path, monkeypatch):
    output = on_a_ray_cluster(OWN_CODE + ON_BOTH_ENGINES, tmp_path, monkeypatch)
    assert len({line for line in output.splitlines() if line.startswith("on node")}) == 2
    local, on_ray = (torch.load(tmp_path / f"{name}.pt", weights_only=True) for name in ("local", "ray"))
    torch.testing.assert_close(on_ray, local, rtol=0, atol=0)
    torch.testing.assert_close(local["weight"], torch.ones(1, 2), rtol=0, atol=0.3)


ON_A_BUSY_CLUSTER = """
import ray
from secagg_fl.simulation.engines import ray as engine

ray.init(address="auto")
other = ray.remote(num_cpus=1)(type("Other", (), {})).remote()
ray.get(other.__ray_ready__.remote())
keys |= {"rounds": 1, "engine": "ray"}
engine._QUIET_SECONDS, engine._START_SECONDS = 1, 2
try:
    fl.simulate(config, sites, **keys)
except fl.JobError as error:
    print("refused:", error)

import threading
engine._START_SECONDS = 200
threading.Timer(5, ray.kill, [other]).start()
print("rounds:", len(fl.simulate(config, sites, **keys).history))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Ray has clusters of several nodes only on Linux")
@pytest.mark.skipif(not has_extra("ray"), reason="needs the ray extra")
@pytest.mark.slow
def test_a_busy_ray_cluster_is_named_and_waited_for_until_a_deadline(tmp_path, monkeypatch):
    output = on_a_ray_cluster(OWN_CODE + ON_A_BUSY_CLUSTER, tmp_path, monkeypatch)
    assert "waiting up to 2 s for Ray: " in output and "waiting up to 200 s for Ray: " in output
    assert "refused: the Ray cluster is busy: after 2 s" in output and "of 2 processes have started" in output
    assert "rounds: 1" in output
