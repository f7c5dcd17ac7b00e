"""A PyTorch model as plain data, so that a site can build it without running code that it was sent.

The coordinator calls `describe`, which runs the user's forward on proxies (`tracing/`) or else through
torch.export (`exporting/`). A site calls `rebuild` or `summarise`, which trust nothing: `schema` checks the
bytes, `layers`, `operations` and `aten` list what they may name, and `interpreter` runs the result.
"""

from secagg_fl.model.graph.constants import changing_constants, read_only_tensors
from secagg_fl.model.graph.description import Description, NeedsExample, describe
from secagg_fl.model.graph.exporting.arguments import Arguments
from secagg_fl.model.graph.rebuilding import doubtful_edits, graph_of, rebuild
from secagg_fl.model.graph.schema import GraphError, GraphTooLarge, Limits
from secagg_fl.model.graph.summary import summarise

__all__ = [
    "Arguments",
    "Description",
    "GraphError",
    "GraphTooLarge",
    "Limits",
    "NeedsExample",
    "changing_constants",
    "describe",
    "doubtful_edits",
    "graph_of",
    "read_only_tensors",
    "rebuild",
    "summarise",
]
