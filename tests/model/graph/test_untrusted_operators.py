"""Exported graphs that no honest coordinator would send."""

from contextlib import nullcontext

import msgpack
import pytest
import torch

from secagg_fl.model.graph import GraphError, GraphTooLarge, Limits, aten, rebuild, summarise
from tests.model.graph.mutation import reads_unwritten_memory

X = ["result", 0]


def node(operation, *args, autocast=None, module=None, **kwargs):
    return [operation, None, list(args), kwargs, False, autocast, module]


def graph(*nodes, root=("Module", {"class": "Net"}, {}, {})):
    program = [["x"], list(nodes), ["result", len(nodes)], []]
    programs = {"train": program, "eval": program}
    return msgpack.packb({"version": 2, "tensors": [], "modules": [root], "programs": programs})


FORBIDDEN = """
    from_file.default save.default as_strided.default as_strided_.default set_.source_Storage set_data.default
    resize_.default empty.memory_format empty_like.default new_empty.default empty_strided.default add.out
    _unsafe_index.Tensor _unsafe_view.default native_batch_norm.default lstm.data manual_seed.default
    _print.default backward.default requires_grad_.default to_sparse.default quantize_per_tensor.default
    pin_memory.default mul.left_t add.str pow.int squeeze_.default transpose_.default add add.Tensor.__class__
"""


@pytest.mark.parametrize("read", [rebuild, summarise])
@pytest.mark.parametrize(
    "name", [*(f"aten.{n}" for n in FORBIDDEN.split()), "torch.add", "Tensor.to", "prims.add"]
)
def test_an_operator_outside_the_list_is_refused(read, name):
    with pytest.raises(GraphError, match="is not allowed"):
        read(graph(node(name, X)))


def test_every_listed_name_is_an_operator_of_torch():
    found = {name.split(".")[1].rstrip("_") for name in aten.operators()}
    assert {name.rstrip("_") for name in aten._NAMES} == found


def test_no_allowed_operator_takes_a_path_a_storage_or_a_place_to_write():
    for name, overload in aten.operators().items():
        for argument in overload._schema.arguments:
            assert not argument.is_out, name
            assert aten.type_of(argument) not in ("Storage", "Stream", "Any"), name
            assert "file" not in argument.name and "storage" not in argument.name, name


@pytest.mark.parametrize(
    "bad",
    [
        graph(node("aten.to.dtype", X, 12)),  # quint8, by its number
        graph(node("aten.sum.default", X, dtype=X)),
        graph(node("aten.clone.default", X, memory_format=2)),
        graph(node("aten.to.dtype", ["spread", 0])),
        graph(node("aten.neg.default", X, autocast="float64")),
        graph(node("aten.neg.default", X, module=1)),
        graph(node("aten.neg.default", X)[:5]),
        graph(["layer", 0, [X], {}, False, None, None]),
        graph(root=("Linear", {"class": "Net"}, {}, {})),
        graph(root=("Module", {"class": 1}, {}, {})),
    ],
)
def test_a_malformed_graph_is_refused(bad):
    with pytest.raises(GraphError):
        rebuild(bad)


@pytest.mark.parametrize(
    "call",
    [
        node("aten.ones.default", ["tuple", 1], device="meta", layout=1, pin_memory=True),
        node("aten.to.device", X, "meta", ["named", "float32"]),
    ],
)
def test_a_graph_cannot_choose_a_device_or_a_layout(call):
    result = rebuild(graph(call))(torch.ones(1))
    assert (result.device.type, result.layout, result.item()) == ("cpu", torch.strided, 1)


@pytest.mark.parametrize("modes", [(7, 0), (0, 7), (0, 0)])
def test_sampling_never_returns_unwritten_memory(modes):
    call = graph(node("aten.grid_sampler.default", X, X, *modes, False))
    assert not reads_unwritten_memory(call, [torch.ones(1, 8, 8, 2)])
    with pytest.raises(GraphError) if any(modes) else nullcontext():
        rebuild(call)(torch.ones(1, 8, 8, 2))


@pytest.mark.parametrize("loss", ["binary_cross_entropy", "soft_margin_loss"])
def test_a_loss_takes_no_empty_labels_for_its_scores(loss):
    scores = torch.full((2, 2), 0.5)
    expected = getattr(torch.nn.functional, loss)(scores, scores)
    assert rebuild(graph(node(f"aten.{loss}.default", X, X)))(scores) == expected
    with pytest.raises(GraphError, match="differ in shape"):
        aten._CHECKED[loss](getattr(torch.ops.aten, loss).default, scores, torch.ones(2, 0, 2))


def test_the_fuzzer_would_notice_if_it_did(monkeypatch):
    monkeypatch.delitem(aten._CHECKED, "grid_sampler")
    call = graph(node("aten.grid_sampler.default", X, X, 7, 0, False))
    assert any(reads_unwritten_memory(call, [torch.ones(1, 8, side, 2)]) for side in range(4, 12))


def test_the_limits_are_those_of_a_traced_graph():
    with pytest.raises(GraphTooLarge, match="max_nodes"):
        rebuild(graph(*[node("aten.neg.default", X)] * 60), Limits(max_nodes=100))
    size = node("Tensor.size", X, 0)
    for bomb in (
        node("python.pow", ["result", 1], 10**12),
        node("number.max", ["tuple", "a"], ["result", 1]),
    ):
        with pytest.raises(GraphError):
            rebuild(graph(size, bomb))(torch.ones(3))


def test_a_summary_quotes_a_label_and_counts_operators_that_a_module_disowns():
    text = summarise(
        graph(node("aten.sort.default", X), root=("Module", {"class": "\x1b[2J\nLinear"}, {}, {}))
    )
    assert "model: \\x1b[2J\\nLinear\n" in text and "in train mode:\n  sort\n" in text


ONES = node("aten.ones.default", ["tuple", 1, 4, 4])
FIRST = ["result", 1]


@pytest.mark.parametrize(
    "call",
    [
        node("aten._weight_norm.default", FIRST, X, 0),
        node("aten.replication_pad2d.default", FIRST, ["tuple", 2**63 - 1, 2**63 - 1, 1, 1]),
        node("aten.scaled_dot_product_attention.default", FIRST, X, FIRST, enable_gqa=True),
        node("aten.arange.start_step", 2**63 - 1, -1, -1),
        node("aten.lstm.input", FIRST, *[["tuple", FIRST, FIRST]] * 2, False, 1, 0.0, False, False, False),
    ],
)
def test_arguments_that_would_crash_a_kernel_raise(call):
    with pytest.raises((GraphError, RuntimeError)):
        rebuild(graph(ONES, call))(torch.ones(0, 4, 3))
