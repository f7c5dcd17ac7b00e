"""Which of its tensors a graph writes to, and which it cannot."""

from secagg_fl.model.graph import schema
from secagg_fl.model.graph.operations import ARITHMETIC
from secagg_fl.model.graph.schema import NO_LIMITS, READ_TENSOR, Graph, Node, Program, Ref, results_in

_VIEWS = {
    "getitem",
    "data",
    "detach",
    "view",
    "view_as",
    "flatten",
    "squeeze",
    "unsqueeze",
    "narrow",
    "select",
    "slice",
}
_ASSIGNMENTS = {"setitem", *(f"i{name}" for name in ARITHMETIC)}
_OVERWRITES = {"copy_", "zero_", "fill_", "normal_", "uniform_", "bernoulli_", "exponential_"}
_ONLY_READ = {
    f"aten.{name}.default"
    for name in ("linear", "addmm", "embedding", "layer_norm", "conv1d", "conv2d", "conv3d")
}


def changing_constants(graph: bytes, *, or_state: bool = False) -> list[str]:
    """Those outside the state dict that one call writes and another reads. Every task resets them."""
    decoded = schema.decode(graph, NO_LIMITS)
    uses = [_uses(program) for program in decoded.programs.values()]
    written = {tensor for program in uses for tensor, _, writes in program if writes}
    first_uses = [{tensor: name for tensor, name, _ in reversed(program)} for program in uses]
    read = {tensor for first in first_uses for tensor, name in first.items() if name not in _OVERWRITES}
    state = {slot.tensor for module in decoded.modules for slot in module.slots.values() if slot.persistent}
    changing = (written & read) - (set() if or_state else state)
    return [".".join(path) for n, path in schema.paths(decoded)[1].items() if n in changing]


def read_only_tensors(graph: Graph) -> set[str]:
    """Those that only ever go into operators which neither write to an argument nor return a view of one."""
    in_doubt = set()
    for program in graph.programs.values():
        reads = {
            n: node.target
            for n, node in enumerate(program.nodes, len(program.inputs))
            if node.target is not None
        }
        others = [(node.args, node.kwargs) for node in program.nodes if node.operation not in _ONLY_READ]
        in_doubt |= {reads.get(value) for value in results_in((others, program.output))}
    paths = schema.paths(graph)[1] if graph.version == schema.EXPORTED else {}  # a layer may write unseen
    return {".".join(path) for number, path in paths.items() if number not in in_doubt}


def _uses(program: Program) -> list[tuple[int, str, bool]]:
    """In order: a tensor, the operation that takes it or a view of it, and whether that writes to it."""
    tensors: dict[int, int] = {}  # by the number of a value
    uses = []
    for number, node in enumerate(program.nodes, len(program.inputs)):
        name, changed = node.name, _changed(node)
        if node.operation == READ_TENSOR and node.target is not None:
            tensors[number] = node.target
        for place, value in enumerate(results_in((node.args, node.kwargs))):
            if value in tensors and place == 0 and name in _VIEWS:
                tensors[number] = tensors[value]
            elif value in tensors:
                uses.append((tensors[value], name if place == 0 else "", Ref(value) in changed))
    return uses


def _changed(node: Node) -> tuple[object, ...]:
    name = node.name
    if name in ("batch_norm", "instance_norm"):
        updates = node.kwargs.get("training") or node.kwargs.get("use_input_stats")
        return (*node.args[1:3], node.kwargs.get("running_mean"), node.kwargs.get("running_var")) * bool(
            updates
        )
    return node.args[:1] if name.endswith("_") or name in _ASSIGNMENTS else ()
