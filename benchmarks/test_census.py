"""Which real models travel as data, and whether they then compute what plain PyTorch does."""

import itertools
import time
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from torch.utils._pytree import tree_leaves

import secagg_fl as fl
from benchmarks.census import MODELS
from benchmarks.travel import at_a_site

QUICK = ["Hugging Face BERT", "MONAI UNet, 3D", "Gradient reversal"]
# torchvision is built for one release of torch, so only `make test-newest-torch` has it.
INSTALLED = {name: entry for name, entry in MODELS.items() if find_spec(entry.library.partition(".")[0])}


def one_pass(model, batch):
    model.zero_grad()
    torch.manual_seed(1)
    outputs = [leaf for leaf in tree_leaves(model(**batch)) if torch.is_tensor(leaf)]
    sum(output.sin().sum() for output in outputs if output.requires_grad).backward()
    return outputs, {name: p.grad for name, p in model.named_parameters()}, dict(model.state_dict())


def compare(model, rebuilt, entry):
    """Outputs, gradients and buffers, in both modes, at three batch sizes and at another length or size."""
    batches = [entry.batch(rows, False) for rows in (2, 5, 1)] + [entry.batch(2, True)] * (
        not entry.has_one_size
    )
    for batch, training in itertools.product(batches, (True, False)):
        rebuilt.load_state_dict(model.state_dict())
        expected = one_pass(model.train(training), batch)
        torch.testing.assert_close(one_pass(rebuilt.train(training), batch), expected, rtol=1e-4, atol=1e-5)
    if entry.has_one_size:
        with pytest.raises(ValueError, match="an `example` of those sizes"):
            rebuilt(**entry.batch(2, True))


@pytest.mark.cases("Census of models", full=INSTALLED, quick={name: MODELS[name] for name in QUICK})
def test_census(benchmark, result, case):
    torch.manual_seed(0)
    model = case.build(import_module(case.library))
    for parameter in model.parameters():
        if not parameter.any():  # zeros would hide the gradients before them
            parameter.detach().normal_(0, 0.02)

    def send():
        try:
            return at_a_site(model, case.batch(2, False))
        except fl.SetupError as refusal:
            if not case.refused_for:
                raise
            assert case.refused_for in str(refusal) and ".py, line " in str(refusal)
            return None, None

    began = time.process_time()
    rebuilt, graph_format = benchmark.pedantic(send, rounds=1)
    seconds = time.process_time() - began
    assert (rebuilt is None) == bool(case.refused_for)
    if rebuilt is not None:
        compare(model, rebuilt, case)
    verdict = (
        f"refused: {case.refused_for}" if rebuilt is None else "matches" + ", at one size" * case.has_one_size
    )
    result.add(verdict=verdict, format=graph_format, cpu=seconds)
