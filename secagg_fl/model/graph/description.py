"""From the user's model to bytes."""

from typing import NamedTuple

import torch
from torch import nn

from secagg_fl.errors import SetupError
from secagg_fl.model.graph import layers, schema
from secagg_fl.model.graph.limits import GraphError, Limits
from secagg_fl.model.graph.rebuilding import assemble, only_graph_errors
from secagg_fl.model.graph.tracing.comparison import compare
from secagg_fl.model.graph.tracing.inventory import Inventory
from secagg_fl.model.graph.tracing.refusal import Refusal
from secagg_fl.model.graph.tracing.tracer import trace

_NO_LIMITS = Limits(max_nodes=2**63, max_parameters=2**63, max_nesting=2**63)  # those are each site's to set


class Description(NamedTuple):
    graph: bytes
    constants: dict[str, torch.Tensor]  # what the state dict lacks, by the name of the rebuilt model's buffer


def describe(model: nn.Module) -> Description:
    """Write a model's architecture as plain data, or raise SetupError if it would not arrive unchanged."""
    try:
        inventory = Inventory(model)
        programs = {} if inventory.specs[-1].kind in layers.LAYERS else trace(inventory)
        with only_graph_errors():
            graph = schema.encode(inventory.graph(programs))
            rebuilt = assemble(schema.decode(graph, _NO_LIMITS))[-1]
        compare(model, rebuilt)
        return Description(graph, inventory.constants())
    except (Refusal, GraphError) as reason:
        raise SetupError(
            f"{type(model).__name__} cannot travel to the sites as data: {reason}. Change that, or have each "
            "site build the model from its own [models] and name it in `site_model`."
        ) from reason.__cause__
