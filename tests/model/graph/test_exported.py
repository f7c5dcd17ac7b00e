"""What the tracer refuses travels by torch.export: unchanged, or not at all."""

import copy
import gc
import inspect
import itertools
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from secagg_fl.errors import SetupError
from secagg_fl.model.graph import NeedsExample, describe, graph_of, read_only_tensors, summarise
from secagg_fl.model.graph.exporting import translation
from secagg_fl.model.graph.exporting.watching import check_forward
from tests.cli.commands import REPOSITORY
from tests.model.graph.exported_zoo import EXPORTED, Attention, Pictures, example_of, tokens
from tests.model.graph.helpers import observe, send

RNG, COUNTER, CALLS = np.random.default_rng(0), itertools.count(), 0


@pytest.fixture(scope="module")
def sent():
    torch.manual_seed(0)
    models = {name: make() for name, (make, _) in EXPORTED.items()}
    return {name: (model, send(model, example_of(EXPORTED[name][1](2)))) for name, model in models.items()}


@pytest.mark.parametrize("name", EXPORTED)
def test_it_matches_the_original_at_any_batch_size_and_length(sent, name):
    original, rebuilt = copy.deepcopy(sent[name])
    assert graph_of(rebuilt).version == 2
    for training, (rows, length) in itertools.product((True, False), [(1, 6), (7, 6), (4, 11)]):
        inputs = EXPORTED[name][1](rows, length)
        (_, expected), (_, actual) = (observe(model.train(training), inputs) for model in (original, rebuilt))
        torch.testing.assert_close(actual, expected)


def test_the_user_model_and_the_generator_are_left_as_they_were():
    model, inputs = Pictures(), EXPORTED["pictures"][1](2)
    before, drawn = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    describe(model, example_of(inputs))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), drawn) and model.training


def test_a_model_that_takes_labels_also_predicts_without_them(sent):
    original, rebuilt = (model.eval() for model in copy.deepcopy(sent["attention"]))
    ids, mask, _ = tokens(3)
    output = rebuilt(input_ids=ids, attention_mask=mask)
    assert list(output) == ["logits"]
    torch.testing.assert_close(output.logits, original(ids, mask)["logits"])


def test_a_block_that_turns_autocast_off_still_does(sent):
    original, rebuilt = (model.eval() for model in copy.deepcopy(sent["attention"]))
    with torch.autocast("cpu"):
        expected, actual = original(*(inputs := tokens(3))), rebuilt(*inputs)
    assert actual["logits"].dtype == torch.bfloat16
    assert torch.equal(actual["logits"], expected["logits"])


def test_a_tensor_counts_as_read_only_unless_it_or_a_view_of_it_could_be_written(sent):
    found = {name: read_only_tensors(graph_of(rebuilt)) for name, (_, rebuilt) in sent.items()}
    assert found["pictures"] == {"down.weight", "down.bias", "up.weight", "up.bias"}
    assert "words.weight" in found["attention"] and not {"order", "mix.weight"} & found["attention"]
    assert not read_only_tensors(graph_of(send(nn.Sequential(nn.Embedding(3, 3, max_norm=1)))))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(5, 4, 2, batch_first=True, bidirectional=True, proj_size=3),
        lambda: nn.GRU(5, 4, bias=False, batch_first=True),
        lambda: nn.RNN(5, 4, 2, "relu", batch_first=True),
    ],
)
def test_the_check_of_a_recurrent_layer_lets_torchs_own_through(make):
    (model := make()).register_forward_hook(lambda _layer, _inputs, output: output[0])
    rebuilt, x = send(model, example_of([torch.randn(2, 3, 5)])), torch.randn(6, 3, 5)
    torch.testing.assert_close(rebuilt(x), model(x))


def test_no_device_is_baked_in(sent):
    rebuilt = copy.deepcopy(sent["attention"][1]).to("meta")
    assert all(t.is_meta for t in tree_leaves(rebuilt(*(t.to("meta") for t in tokens(3)))))


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("pictures", [torch.ones(2, 1, 8, 9)], "not exported for inputs of these sizes"),  # the other branch
        ("pictures", [torch.ones(2, 8, 8)], r"takes \[any, 1, any, any\]"),
        ("attention", tokens(2, 17), "not exported for inputs of these sizes"),
        ("attention", [t + 0.5 for t in tokens(2)], "cannot hold"),
        ("sampling", [torch.ones(2, 4)], r"takes \[any, 5\]"),
    ],
)
def test_inputs_that_export_did_not_allow_for_are_refused(sent, name, inputs, message):
    with pytest.raises(ValueError, match=message):
        sent[name][1](*inputs)


def test_without_an_example_it_asks_for_one():
    with pytest.raises(NeedsExample, match=r"without an `example`: .*forward hooks"):
        describe(Pictures())


def test_the_tracer_goes_first():
    model = nn.Sequential(nn.Linear(5, 3))
    example = example_of([torch.ones(2, 5)])._replace(values={"input": torch.ones(2, 5)})
    assert describe(model, example).graph == describe(model).graph


def test_the_summary_goes_by_module_and_folds_alike_layers():
    model = nn.Sequential(*(nn.utils.parametrizations.weight_norm(nn.Linear(5, 5)) for _ in range(3)))
    text = summarise(describe(model, example_of([torch.ones(2, 5)])).graph)
    assert "  x: float32 [any, 5]\n" in text
    assert "0: ParametrizedLinear(in_features=5, out_features=5, bias=True)  -> linear\n" in text
    assert "1, 2: like 0, with tensors of their own" in text
    assert "All the operators that run in train mode:\n  _weight_norm x3, linear x3\n" in text


class Reverse(torch.autograd.Function):
    """Like identity for small gradients, so that no comparison would show it."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1e9, 1e9)


def counts_globally(self, x):
    global CALLS
    CALLS += 1
    return x if CALLS < 10**6 else -x


def counts(self, x):
    self.calls += 1
    return x if self.calls < 10**6 else -x


def remembers(self, x):
    last, self.last = self.last, x.detach().mean()
    return x + last


def sets_itself_up(self, x):
    if not self.calls:
        self.calls, self.last = 1, x.detach().mean()
    return x + self.last


FORWARDS = [
    ("random numbers", lambda self, x: x if random.random() < 2 else -x),
    ("random numbers", lambda self, x: x if np.random.rand() < 2 else -x),
    ("random numbers", lambda self, x: x if RNG.random() < 2 else -x),
    ("random numbers", lambda self, x: x if np.random.default_rng().random() < 2 else -x),
    ("changes 'calls'", counts),
    ("CALLS'", counts_globally),
    ("COUNTER'", lambda self, x: x if next(COUNTER) < 10**6 else -x),
    ("Python state", remembers),
    ("Python state", sets_itself_up),
    ("gradients are on", lambda self, x: x if torch.is_grad_enabled() else -x),
    ("batch of one", lambda self, x: x if x.shape[0] > 1 else -x),
    ("branches on the batch size", lambda self, x: x if x.shape[0] < 50 else -x),
    ("only one batch size", lambda self, x: torch.stack([x[n] for n in range(x.shape[0])])),
    ("branches on the values", lambda self, x: x if x.sum() > 0 else -x),
    ("autograd.Function", lambda self, x: Reverse.apply(x)),
    ("register_hook", lambda self, x: (x.register_hook(lambda grad: grad), x)[1]),
    ("inference_mode", lambda self, x: x + torch.inference_mode()(torch.ones)(1)),
    ("backward()", lambda self, x: (x.sum().backward(retain_graph=True), x)[1]),
    ("packs sequences", lambda self, x: nn.utils.rnn.pack_padded_sequence(x, [5] * len(x), True).data),
    ("checkpointing", lambda self, x: checkpoint(torch.neg, x, use_reentrant=False)),
    ("seeds", lambda self, x: (torch.manual_seed(0), x)[1]),
    ("as_strided", lambda self, x: x + torch.as_strided(x, (1,), (1,))),
    ("failed on the `example`", lambda self, x: x @ torch.ones(7)),
]


@pytest.mark.parametrize(("cause", "body"), FORWARDS)
def test_what_export_would_freeze_or_get_wrong_is_refused_at_its_line(cause, body):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.calls, self.last = nn.Linear(5, 5), 0, torch.zeros(())
            self.fc.register_forward_hook(lambda *_: None)  # which the tracer refuses

        def forward(self, x):
            return body(self, self.fc(x))

    with pytest.raises(SetupError, match="site_model") as caught:
        describe(Net(), example_of([torch.randn(2, 5)]))
    assert cause in str(caught.value)
    spans = [inspect.getsourcelines(function) for function in (body, Net.forward)]
    places = [f"{__file__}, line {first + n}:" for lines, first in spans for n in range(len(lines))]
    assert any(place in str(caught.value) for place in places)


COLLECTIONS = 0


def count_collections(*_):
    globals()["COLLECTIONS"] += 1


def test_what_the_garbage_collector_calls_is_no_part_of_forward():
    before = gc.get_threshold()
    gc.callbacks.append(count_collections)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        check_forward(Pictures(), example_of([torch.ones(2, 1, 8, 8)]))
    finally:
        gc.set_threshold(*before)
        gc.callbacks.remove(count_collections)
    assert COLLECTIONS and gc.isenabled()


def test_a_backward_hook_is_refused():
    (model := Pictures()).up.register_full_backward_hook(lambda *_: None)
    with pytest.raises(SetupError, match="layer 'up' has backward hooks"):
        describe(model, example_of([torch.ones(2, 1, 8, 8)]))


@pytest.mark.parametrize(
    ("right", "wrong", "found"),
    [
        ("aten.tanh.default", "aten.sin.default", "output"),
        ("aten.detach.default", "aten.alias.default", "gradient"),
    ],
)
def test_the_comparison_notices_a_wrong_graph(monkeypatch, right, wrong, found):
    monkeypatch.setitem(translation._RENAMED, right, wrong)
    make, inputs = EXPORTED["pictures" if found == "output" else "sampling"]
    with pytest.raises(SetupError, match=f"in train mode, on a batch of three, .* another {found}"):
        describe(make(), example_of(inputs(2)))


@pytest.mark.slow
def test_another_process_and_other_values_give_the_same_bytes():
    code = (
        "from tests.model.graph.exported_zoo import *; from secagg_fl.model.graph import describe\n"
        "print(describe(Attention(), example_of(tokens(5))).graph.hex())"
    )
    printed = subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY, capture_output=True, check=True)
    assert printed.stdout.decode().strip() == describe(Attention(), example_of(tokens(2))).graph.hex()
