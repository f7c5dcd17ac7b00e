"""A mistake in a file gets one message that names the key, and exit status 2."""

import re
import socket

import pytest

from secagg_fl.local import make_members
from tests.cli.commands import SECAGG_FL, assert_refused, cli, save_rows

WORKER = """
coordinator = "hub"
listen = "127.0.0.1:0"
[datasets.d]
train = "train.npz"
[policy]
"""
JOB = """
listen = "127.0.0.1:0"
dataset = "d"
rounds = 1
out = "run"
join_timeout = 0.1
[config]
model = "net.py:Net"
"""
NET = """
import torch

def Net():
    return torch.nn.Linear(5, 3)

def fails():
    return 1 / 0

def text():
    return "no model"
"""
NONSENSE = ["0", "-1", "nan", "inf"]


def with_key(text, dotted, value):
    """The file with one key set, or removed if `value` is None."""
    table, _, key = dotted.rpartition(".")
    text = re.sub(rf"^{key} = .*\n", "", text, flags=re.M)
    if value is None:
        return text
    if not table:
        return f"{key} = {value}\n{text}"
    text = text if f"[{table}]" in text else f"{text}[{table}]\n"
    return text.replace(f"[{table}]\n", f"[{table}]\n{key} = {value}\n")


@pytest.fixture
def root(tmp_path):
    make_members(tmp_path, ["hub", "a", "b", "c"])
    save_rows(tmp_path / "a/train.npz", 8)
    for name in ("hub", "a"):
        (tmp_path / name / "net.py").write_text(NET)
        (tmp_path / name / "broken.py").write_text("def Net(:\n")
        (tmp_path / name / "exits.py").write_text("raise SystemExit(0)\n")
    return tmp_path


def serve(root, text):
    (root / "a/worker.toml").write_text(text)
    return cli("worker", root / "a/worker.toml")


def run(root, text):
    (root / "hub/job.toml").write_text(text)
    return cli("run", root / "hub/job.toml")


@pytest.mark.parametrize(
    ("key", "value", "part"),
    [
        ("lisen", '"127.0.0.1:0"', "did you mean `listen`"),
        ("policy.min_worker", "3", "did you mean `min_workers`"),
        ("datasets.d.tests", '"test.npz"', "did you mean `test`"),
        ("min_workers", "4", "under [policy]"),
        ("policy.device", '"cpu"', "above the first [heading]"),
        ("coordinator", None, "missing"),
        ("coordinator", "7", "text in quotes"),
        ("coordinator", '"hob"', "secagg-fl trust"),
        ("listen", "8701", "host:port"),
        ("listen", '"127.0.0.1:87010"', "host:port"),
        ("listen", None, "connect"),
        ("connect", '"127.0.0.1:1"', "listen"),
        ("device", '"gpu"', '"cuda"'),
        ("policy.require_approval", '"yes"', "true or false"),
        ("policy.min_workers", "2", "3 or more"),
        ("datasets.d.train", '"gone.npz"', "gone.npz does not exist"),
        ("datasets.d.test", '"net.py"', ".npz"),
        ("trainers.mine", '"net.py:train"', "no function or class named train"),
        ("trainers.mine", '"net.py:Net"', "(model, dataset, task)"),
        ("models.mine", '"broken.py:Net"', "SyntaxError"),
        *((key, value, value) for key in ("threads", "ping_timeout") for value in NONSENSE),
        *((f"policy.{key}", value, value) for key in ("min_workers", "max_epochs") for value in NONSENSE),
    ],
)
def test_worker_toml(root, key, value, part):
    assert_refused(serve(root, with_key(WORKER, key, value)), "worker.toml", f"`{key}`", part)


@pytest.mark.parametrize(
    ("loader", "part"), [("gone.py:rows", "gone.py"), ("net.py:fails", "net.py, line 8")]
)
def test_the_loader_of_a_workers_only_dataset(root, loader, part):
    text = with_key(with_key(WORKER, "datasets.d.train", None), "datasets.d.loader", f'"{loader}"')
    assert_refused(serve(root, text), "worker.toml", "`datasets.d.loader`", part)


@pytest.mark.parametrize(
    ("key", "value", "part"),
    [
        ("round", "3", "did you mean `rounds`"),
        ("config.batchsize", "3", "did you mean `batch_size`"),
        ("config.seed", "3", "above the first [heading]"),
        ("epochs", "3", "under [config]"),
        ("config.lr", "0.1", "optimizer_args = { lr"),
        ("dataset", None, "missing"),
        ("dataset", '""', "empty"),
        ("out", "3", "text in quotes"),
        ("out", '"runs\\new"', "single"),
        ("rounds", '"3"', "whole number"),
        ("rounds", "true", "not true"),
        ("bits", "8", "16 or 32"),
        ("workers", '"gone.csv"', "gone.csv"),
        ("workers", '"127.0.0.1:1"', "list"),
        ("workers", '["127.0.0.1"]', "host:port"),
        ("workers", '["127.0.0.1:1", "127.0.0.1:1"]', "twice"),
        ("config.model", None, "net.py:Net"),
        ("config.model", '"net.py"', "file.py:name"),
        ("config.model", '"gone.py:Net"', "does not exist"),
        ("config.model", '"net.py:net"', "Did you mean Net?"),
        ("config.model", '"broken.py:Net"', "line 1"),
        ("config.model", '"exits.py:Net"', "__main__"),
        ("config.model", '"net.py:fails"', "ZeroDivisionError"),
        ("config.model", '"net.py:text"', "not a torch.nn.Module"),
        ("config.loss", '"crossentropy"', "did you mean `cross_entropy`"),
        ("config.optimizer", '"adam"', "did you mean `Adam`"),
        ("config.optimizer_args", "0.1", "table"),
        *(("config.optimizer_args", f"{{ lr = {value} }}", "`lr`") for value in NONSENSE[1:]),
        *(
            (key, value, value)
            for key in ("rounds", "min_workers", "timeout", "join_timeout", "ping_timeout", "config.epochs")
            for value in NONSENSE
        ),
        *(
            (key, value, value)
            for key in ("seed", "rejoin_timeout", "config.batch_size", "config.max_batches")
            for value in NONSENSE[1:]
        ),
    ],
)
def test_job_toml(root, key, value, part):
    assert_refused(run(root, with_key(JOB, key, value)), "job.toml", f"`{key}`", part)
    assert not (root / "hub/run").exists()


@pytest.mark.parametrize(
    ("table", "part"),
    [
        ("", "no addresses"),
        ("name,address\na,127.0.0.1:1\n", "column 1"),
        ("address\n127.0.0.1:1\n127.0.0.1\n", "line 3"),
        ("127.0.0.1,8701\n127.0.0.1,8702\n", "line 1"),
        ("127.0.0.1:x\n127.0.0.1:2\n127.0.0.1:3\n127.0.0.1:4\n", "line 1"),
        ("127.0.0.1:1\n127.0.0.1:2\n127.0.0.1:1\n", "twice"),
        ('127.0.0.1:1\n127.0.0.1:2\n127.0.0.1:3,"open\n127.0.0.1:4\n', "line 3"),
        ("127.0.0.1:1\n127.0.0.1:2\n", "3 or more"),
    ],
)
def test_workers_csv(root, table, part):
    (root / "hub/workers.csv").write_text(table)
    job = with_key(with_key(JOB, "listen", None), "workers", '"workers.csv"')
    assert_refused(run(root, job), "`workers`", part)


@pytest.mark.parametrize(("command", "text"), [(serve, WORKER), (run, JOB)], ids=["worker", "run"])
class TestEitherFile:
    def test_a_port_in_use(self, root, command, text):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            address = f"127.0.0.1:{taken.getsockname()[1]}"
            assert_refused(command(root, with_key(text, "listen", f'"{address}"')), address, "`listen`")

    def test_bad_syntax(self, root, command, text):
        assert_refused(command(root, f"name = hub\n{text}"), "not valid TOML", "line 1", "name = hub")

    def test_a_folder_without_a_key(self, root, command, text):
        for name in ("hub", "a"):
            (root / name / "identity.key").unlink()
        assert_refused(command(root, text), "secagg-fl init")


def test_the_other_commands_file(root):
    assert_refused(run(root, WORKER), "secagg-fl worker")
    assert_refused(serve(root, JOB), "secagg-fl run")


@pytest.mark.parametrize("command", ["worker", "run"])
def test_a_missing_file(tmp_path, command):
    assert_refused(cli(command, tmp_path / "gone.toml"), "gone.toml")


def test_an_out_that_is_a_file(root):
    assert_refused(run(root, with_key(JOB, "out", '"net.py"')), "`out`", "net.py")
    assert (root / "hub/net.py").read_text() == NET


def test_a_job_that_fails_exits_with_1(root):
    assert_refused(run(root, JOB), "a, b, c", "not dialled in", status=1)


def test_a_real_process_prints_only_the_message(root, start):
    (root / "a/worker.toml").write_text(with_key(WORKER, "datasets.d.train", '"gone.npz"'))
    program = start(*SECAGG_FL, "worker", root / "a/worker.toml")
    assert program.finish() == 2
    assert re.fullmatch(r"error: .*gone\.npz does not exist.*\n", program.output)


def test_a_job_without_out_is_saved_under_its_files_name(root):
    (root / "hub/trial.toml").write_text(with_key(JOB, "out", None))
    assert cli("run", root / "hub/trial.toml").exit_code == 1  # no site dials in
    assert (root / "hub/runs/trial/checkpoint.safetensors").is_file()
