"""Graphs that no honest sender would write."""

import time

import msgpack
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from secagg_fl.model.graph import GraphError, GraphTooLarge, Limits, rebuild, summarise
from tests.model.graph.mutation import SMALL, exercise, mutant

X = ["result", 0]
WEIGHT = ["float32", [2, 2], True, True]


def node(operation, *args, target=None, **kwargs):
    return [operation, target, list(args), kwargs, False]


def module(kind="Module", slots=None, children=None, **settings):
    return [kind, settings, slots or {}, children or {}]


def graph(*nodes, tensors=(), modules=None, **fields):
    program = [["x"], nodes, ["result", len(nodes)], []]
    programs = {"train": program, "eval": program}
    document = {"version": 1, "tensors": tensors, "modules": modules or [module()], "programs": programs}
    return msgpack.packb(document | fields)


def layer(kind, tensors=(), slots=None, **settings):
    return graph(tensors=tensors, modules=[module(kind, slots, **settings)], programs={})


def holding(name, tensor=WEIGHT):
    return graph(tensors=[tensor], modules=[module(slots={name: [0, True]})])


def nested(depth):
    return 1 if depth == 0 else ["tuple", nested(depth - 1)]


def chain(length, names):
    return [module(), *(module(children=dict.fromkeys(names, n)) for n in range(length))]


def test_a_hand_written_graph_runs():
    assert rebuild(graph(node("python.add", X, 1)))(torch.tensor(2)) == 3


MALFORMED = [
    ("msgpack", b""),
    ("msgpack", graph()[:-1]),
    ("msgpack", graph() + b"\0"),
    ("msgpack", b"\x91" * 100_000),
    ("msgpack", b"\xdd\xff\xff\xff\xff"),
    ("malformed", msgpack.packb([1])),
    ("malformed", graph(extra=1)),
    ("format 3", graph(version=3)),
    *(
        ("not allowed", graph(node(name, X)))
        for name in (
            "eval",
            "torch.load",
            "torch.save",
            "torch.from_file",
            "torch.manual_seed",
            "attribute.__class__",
        )
    ),
    *(
        ("not allowed", graph(node(f"Tensor.{name}", X)))
        for name in ("as_strided", "set_", "resize_", "data_ptr", "apply_", "backward", "numpy", "type", "t_")
    ),
    ("keyword", graph(node("torch.add", X, X, out=X))),
    ("constants only", graph(node("python.pow", 10, 10**10))),
    ("constants only", graph(node("python.mul", ["list", 0], 10**12))),
    ("come before", graph(node("python.neg", ["result", 1]))),
    ("come before", graph(node("python.neg", ["result", -1]))),
    ("not allowed", graph(node("python.add", X, ["named", "os"]))),
    ("malformed", graph(node("python.add", X, b"bytes"))),
    ("longer than", graph(node("python.add", X, "a" * 300))),
    ("spread", graph(node("torch.cat", ["list", ["spread", 0]]))),
    ("does not exist", graph(node("tensor", target=0))),
    ("only built-in", graph(node("layer", X, target=0))),
    ("come before", graph(modules=[module(children={"me": 0})])),
    ("belongs to no", graph(modules=[module(), module()])),
    ("belongs to no", graph(tensors=[WEIGHT])),
    ("root", graph(programs={})),
    ("not allowed", graph(modules=[module("DataParallel")])),
    ("setting", layer("Linear", in_features=2, out_features=2, device="cpu")),
    ("setting", layer("Conv1d", in_channels="%99999999999d", out_channels=1, kernel_size=1)),
    ("cannot be built", layer("Linear", in_features=-1, out_features=2)),
    ("too many layers", layer("LSTM", input_size=1, hidden_size=1, num_layers=10**9)),
    ("no layers", layer("TransformerEncoder", num_layers=10**9)),
    ("setting", layer("Transformer", num_encoder_layers=10**9)),
    ("does not fit", layer("Linear", [WEIGHT], {"weight": [0, True]}, in_features=10**6, out_features=10**6)),
    *(("taken", holding(name)) for name in ("forward", "training", "_modules", "_interpreters")),
    *(("not allowed", holding(name)) for name in ("", "a.b", "__deepcopy__", "\x1b[2J", b"w")),
    ("shape", holding("w", ["float32", [-1], True, True])),
    ("dtype", holding("w", ["object", [1], True, True])),
    ("cannot be built", holding("w", ["int64", [1], True, True])),
]

TOO_LARGE = [
    ("max_parameters", holding("w", ["float32", [10**6, 10**6], True, True]), Limits()),
    ("max_parameters", holding("w", ["float32", [0, 10**15], False, False]), Limits()),
    ("max_parameters", holding("w"), Limits(max_parameters=3)),
    ("max_nodes", graph(*[node("python.neg", X)] * 10), Limits(max_nodes=20)),
    ("max_nodes", graph(modules=chain(30, "ab")), Limits()),  # 2^30 paths
    ("max_nodes", bytes(100_000), Limits(max_nodes=10)),
    ("max_nesting", graph(modules=chain(40, "a")), Limits()),
    ("max_nesting", graph(node("python.add", X, nested(40))), Limits()),
]


@pytest.mark.parametrize("read", [rebuild, summarise])
@pytest.mark.parametrize(("cause", "data"), MALFORMED, ids=[cause for cause, _ in MALFORMED])
def test_a_malformed_graph_is_refused_quickly(read, cause, data):
    start = time.process_time()
    with pytest.raises(GraphError, match=cause) as caught:
        read(data)
    assert time.process_time() - start < 2
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("read", [rebuild, summarise])
@pytest.mark.parametrize(("limit", "data", "limits"), TOO_LARGE, ids=[case[0] for case in TOO_LARGE])
def test_a_graph_past_a_limit_names_it(read, limit, data, limits):
    with pytest.raises(GraphTooLarge, match=limit) as caught:
        read(data, limits)
    assert caught.value.limit == limit


LENGTH, FIRST = node("python.len", X), ["result", 1]
BOMBS = {
    "power": [LENGTH, node("python.pow", FIRST, 10**10)],
    "shift": [LENGTH, node("python.lshift", FIRST, 10**12)],
    "squaring": [LENGTH, *(node("python.mul", ["result", n], ["result", n]) for n in range(1, 20))],
    "repeated list": [node("attribute.shape", X), node("python.mul", FIRST, 10**12)],
    "list times tensor": [node("torch.tensor", 10**12), node("python.mul", ["list", 0], FIRST)],
    "doubled shape": [
        node("attribute.shape", X),
        *(node("python.add", ["result", n], ["result", n]) for n in range(1, 20)),
    ],
    "nested pairs": [
        node("python.getitem", ["tuple", ["tuple", ["result", n], ["result", n]]], 0) for n in range(20)
    ],
    "format": [LENGTH, node("python.mod", "%99999999999d", FIRST)],
    "product": [LENGTH, node("math.prod", ["tuple", "a", FIRST, 10**12])],
    "bound method": [node("attribute.values", X)],
    "named device": [node("Tensor.to", X, "meta")],
    "assigned list": [node("python.setitem", ["list", 0], 0, X)],
}


@pytest.mark.parametrize("name", BOMBS)
def test_python_level_bombs_fail_at_once(name):
    model = rebuild(graph(*BOMBS[name]))
    with pytest.raises(GraphError):
        model(torch.ones(3))


def test_a_graph_cannot_choose_a_device():
    assert rebuild(graph(node("torch.ones", 1, device="meta")))(torch.ones(1)).device.type == "cpu"


def test_a_graph_cannot_read_unwritten_memory():
    model = rebuild(graph(node("torch.empty_like", X)))
    for _ in range(20):
        x = torch.ones(100) + torch.ones(100)  # leaves ones in freed memory
        assert not model(x).any()


def test_a_summary_quotes_received_text():
    text = summarise(graph(node("torch.einsum", "\x1b[2J\nreturn \u202e", X)))
    assert r"torch.einsum('\x1b[2J\nreturn \u202e', v0)" in text
    assert "'w: frozen': parameter" in summarise(holding("w: frozen"))


@pytest.mark.parametrize("exported", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_mutated_graphs_are_refused_or_run(exported):
    outcomes = []

    # Huge numbers are left to the fuzz target, which runs under a memory cap.
    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=300,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def check(rng):
        outcomes.append(exercise(*mutant(rng.randrange, SMALL, exported)))

    check()
    assert outcomes.count(True) >= 20
    assert outcomes.count(False) >= 20
