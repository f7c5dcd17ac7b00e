import torch
from torch.utils._pytree import tree_flatten

from secagg_fl.model.graph import describe, rebuild


def send(model, example=None):
    """What a site does with a description."""
    graph, constants = describe(model, example)
    rebuilt = rebuild(graph)
    rebuilt.load_state_dict(model.state_dict())
    for name, tensor in constants.items():
        rebuilt.get_buffer(name).copy_(tensor)
    return rebuilt


def observe(model, inputs):
    """Everything that one seeded pass produces: outputs, gradients, state and the next random number."""
    torch.manual_seed(7)
    model.zero_grad()
    outputs, structure = tree_flatten(model(*inputs))
    losses = [out.float().sin().sum() for out in outputs if torch.is_tensor(out) and out.requires_grad]
    if losses:
        sum(losses).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return structure, (outputs, gradients, dict(model.state_dict()), torch.rand(1))


def assert_same_pass(original, rebuilt, inputs):
    expected_structure, expected = observe(original, inputs)
    structure, actual = observe(rebuilt, inputs)
    assert structure == expected_structure
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
