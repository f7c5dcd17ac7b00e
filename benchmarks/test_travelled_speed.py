"""A step of training with the model that a site rebuilds, against the same step with the original."""

import statistics
import time

import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.census import MODELS, sentences
from benchmarks.travel import at_a_site


def distilbert_with_lora():
    import peft
    import transformers

    base = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
    return peft.get_peft_model(base, adapters), sentences(8, True)


def unet():
    from monai.networks.nets import UNet

    return UNet(3, 1, 3, (8, 16, 32), (2, 2), num_res_units=2), {"x": torch.randn(2, 1, 32, 32, 32)}


def tiny_bert():
    """Its steps are all overhead, so it is the worst case."""
    import transformers

    return MODELS["Hugging Face BERT"].build(transformers), sentences(8, False)


def step_of(model, batch):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    model.train()

    def step():
        began = time.process_time()
        optimizer.zero_grad()
        tree_leaves(model(**batch))[0].square().mean().backward()
        optimizer.step()
        return time.process_time() - began

    return step


FULL = {
    "DistilBERT with LoRA": (distilbert_with_lora, 15),
    "3D U-Net": (unet, 40),
    "tiny BERT": (tiny_bert, 300),
}


@pytest.mark.cases("Speed of a travelled model", full=FULL, quick={"tiny BERT": (tiny_bert, 3)})
def test_travelled_speed(benchmark, result, case):
    make, count = case
    torch.manual_seed(0)
    model, batch = make()
    rebuilt, graph_format = at_a_site(model, batch)
    steps = step_of(model, batch), step_of(rebuilt, batch)

    # In turn, so that a busy moment falls on both. The first warms up.
    _, *times = benchmark.pedantic(lambda: [[step() for step in steps] for _ in range(count + 1)], rounds=1)

    original, travelled = map(statistics.median, zip(*times, strict=True))
    result.add(format=graph_format, original_seconds=original, travelled_seconds=travelled)
    result.at_most("times the original's step", travelled / original, 1.1)
