"""A rebuilt model against plain PyTorch, bit for bit."""

import copy

import pytest
import torch

from secagg_fl.model.graph import describe
from tests.model.graph.helpers import assert_same_pass, send
from tests.model.graph.zoo import ZOO

pytestmark = [
    pytest.mark.parametrize("name", ZOO),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
    pytest.mark.filterwarnings("ignore:LSTM with projections"),
]


def test_outputs_gradients_and_buffers_match(name):
    make, inputs = ZOO[name]
    original = make()
    rebuilt = send(original)
    for training in (True, False):
        original.train(training)
        rebuilt.train(training)
        for batch in (2, 5):
            assert_same_pass(original, rebuilt, inputs(batch))
    with torch.no_grad():  # attention has a fast path for this
        assert_same_pass(original, rebuilt, inputs(3))


def test_a_deep_copy_stands_alone(name):
    make, inputs = ZOO[name]
    original = make().train()
    rebuilt = send(original)
    twin = copy.deepcopy(rebuilt)
    for tensor in rebuilt.state_dict().values():
        tensor.zero_()
    assert_same_pass(original, twin, inputs(3))


def test_state_and_paths_match(name):
    original = ZOO[name][0]()
    rebuilt = send(original)

    def layout(model):
        state = model.state_dict(keep_vars=True)
        ids = [id(tensor) for tensor in state.values()]
        return [(k, type(t), t.shape, t.dtype, t.requires_grad, ids.index(id(t))) for k, t in state.items()]

    assert layout(rebuilt) == layout(original)
    theirs = dict(rebuilt.named_modules(remove_duplicate=False))
    assert list(theirs) == [path for path, _ in original.named_modules(remove_duplicate=False)]
    for path, module in original.named_modules():
        if type(module).__module__.startswith("torch.nn"):
            assert isinstance(theirs[path], type(module))


def test_the_graph_ignores_weights_seed_mode_and_device(name):
    make, _ = ZOO[name]
    graph = describe(make()).graph
    with torch.no_grad():
        assert describe(make().eval()).graph == graph
    with torch.device("meta"):
        elsewhere = make()
    assert describe(elsewhere).graph == graph
