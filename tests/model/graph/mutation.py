"""Structure-aware damage to valid graphs, shared by the quick test and the fuzz target."""

import copy
import warnings
from contextlib import suppress
from functools import cache

import msgpack
import torch
from torch.utils._pytree import tree_leaves

from secagg_fl.model.graph import GraphError, Limits, aten, describe, rebuild, summarise
from secagg_fl.model.graph.layers import LAYERS
from secagg_fl.model.graph.operations import OPERATIONS
from secagg_fl.model.graph.schema import NAMED_VALUES
from tests.model.graph.exported_zoo import EXPORTED, example_of
from tests.model.graph.zoo import ZOO

LIMITS = Limits(max_nodes=2_000, max_parameters=100_000)
SMALL = [None, True, False, -1, 0, 1, 2, 3, 7, 0.5, float("nan"), float("inf")]
SMALL += ["", "cpu", "a.b", "\x1b[2J", b"x"]
SMALL += [[], {}, ["tuple"], ["tuple", 1, 2], ["list", 0], ["slice", None, 1, None], ["spread", 1]]
SMALL += [["result", n] for n in range(6)] + [["named", name] for name in NAMED_VALUES]
HUGE = [10**12, 2**63 - 1, -(2**63), 2**64 - 1, 1e308, "%99999999999d", ["tuple", "a", 10**12]]
WHOLE = [0, 1, 1, 1, 1, 2, 2, 3, -1, -1, 7, 2**31, 2**63 - 1, -(2**63)]
BY_TYPE = {
    **dict.fromkeys(["int", "SymInt"], WHOLE),
    "float": [0.0, 0.5, 1.0, 2.0, -1.0, 1e30, float("nan"), float("inf")],
    "number": [*WHOLE, 0.5, float("nan")],
    "bool": [True, False],
    "str": ["mean", "sum", "constant", "reflect", "circular", "same", "floor", "linear", "ij,jk", "L", "fro"],
    "ScalarType": [["named", name] for name in ("float32", "int64", "bool", "float16")],
}
NAMES = [
    "weight",
    "bias",
    "training",
    "forward",
    "_modules",
    "__class__",
    "device",
    "out",
    "dim",
    "num_layers",
]


@cache
def seeds(exported=False):
    """Each model of a zoo as (its unpacked graph, inputs that fit it)."""
    torch.manual_seed(0)
    if exported:
        pairs = [(make(), inputs(2)) for make, inputs in EXPORTED.values()]
        return [(msgpack.unpackb(describe(model, example_of(x)).graph), x) for model, x in pairs]
    return [(msgpack.unpackb(describe(make()).graph), inputs(2)) for make, inputs in ZOO.values()]


def places(value):
    """Every (container, key) in a document."""
    if isinstance(value, list | dict):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutant(below, atoms, exported=False):
    """A damaged graph, and inputs for it. `below(n)` supplies each choice."""

    def pick(options):
        return options[below(len(options))]

    document, inputs = pick(seeds(exported))
    document = copy.deepcopy(document)
    nodes = [node for program in document["programs"].values() for node in program[1]]
    modules = list(document["modules"])
    everywhere = list(places(document))
    arguments = [place for node in nodes for part in node[2:4] for place in places(part)]
    settings = [place for module in modules for place in places(module[1])]
    for _ in range(1 + below(3)):
        action = below(9)
        container, key = pick({0: arguments, 1: arguments, 2: settings}.get(action) or everywhere)
        with suppress(LookupError, TypeError):  # an earlier change removed the place
            if action <= 3:
                container[key] = copy.deepcopy(pick(atoms))
            elif action == 4 and nodes:
                pick(nodes)[:2] = (
                    pick([*aten.FUNCTIONS, *aten.operators()] if exported else list(OPERATIONS)),
                    None,
                )
            elif action == 5:
                pick(modules)[0] = pick(list(LAYERS))
            elif action == 6:
                other, other_key = pick(everywhere)
                container[key] = copy.deepcopy(other[other_key])
            elif action == 7 and isinstance(container, dict):
                container[pick(NAMES)] = container.pop(key)
            else:
                del container[key]
    return msgpack.packb(document), inputs


def operator_call(below, name=None):
    """A graph of one operator, and its inputs. The types are right, and the sizes nearly so."""

    def pick(options):
        return options[below(len(options))]

    inputs, side, axes = [], pick([1, 2, 3, 4]), below(6)

    def tensor():
        shape = [side if below(5) else pick([0, 1, 2, 5]) for _ in range(axes if below(2) else below(5))]
        dtype = pick([torch.float32] * 5 + [torch.int64] * 2 + [torch.bool, torch.complex64])
        inputs.append(torch.full(shape, pick([0, 1, 1, 1, -1, 1000, -(2**63)])).to(dtype))
        inputs[-1].requires_grad_(dtype == torch.float32 and bool(below(4)))
        return ["result", len(inputs) - 1]

    def value(kind):
        if kind.startswith("Optional["):
            return value(kind[9:-1]) if below(3) else None
        if kind.startswith("List["):
            return ["tuple", *(value(kind[5:-1]) for _ in range(pick([0, 1, 1, 2, 2, 2, 3, 4, 4, 8])))]
        if kind == "Tensor":
            return tensor()
        return pick(BY_TYPE.get(kind, [None]))

    name = name or pick(list(aten.operators()))
    given = aten.operators()[name]._schema.arguments
    kwargs = {a.name: value(str(a.real_type)) for a in given if not a.has_default_value() or below(2)}
    names = [f"x{place}" for place in range(len(inputs))]
    program = [names, [[name, None, [], kwargs, False, None, None]], ["result", len(inputs)], []]
    modules, programs = [["Module", {"class": ""}, {}, {}]], {"train": program, "eval": program}
    return msgpack.packb({"version": 2, "tensors": [], "modules": modules, "programs": programs}), inputs


def reads_unwritten_memory(graph, inputs):
    """Whether a result or a gradient changes once torch fills new memory with NaN and the largest integer."""

    def marks(fills):
        torch.utils.deterministic.fill_uninitialized_memory = fills
        torch.manual_seed(0)
        given = copy.deepcopy(inputs)
        results = [t for t in tree_leaves(rebuild(graph)(*given)) if torch.is_tensor(t)]
        with suppress(Exception):
            sum(t.abs().sum() for t in results if t.requires_grad).backward()
        results += [t.grad for t in given if t.grad is not None]
        return [int((t.eq(2**63 - 1) if t.dtype == torch.int64 else t.isnan()).sum()) for t in results]

    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings(action="ignore"), suppress(Exception):
            return marks(False) < marks(True)
        return False
    finally:
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = True


def exercise(graph, inputs):
    """Whether the graph was accepted. Any exception that escapes is a fault."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model = rebuild(graph, LIMITS)
        except GraphError as error:
            assert str(error).isprintable()
            return False
        assert all(line.isprintable() for line in summarise(graph, LIMITS).split("\n"))
        with torch.no_grad():
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.fill_(1)
        model.load_state_dict(copy.deepcopy(model).state_dict())
        for training in (True, False):
            model.train(training)
            try:
                outputs = tree_leaves(model(*copy.deepcopy(inputs)))
                sum(t.abs().sum() for t in outputs if torch.is_tensor(t) and t.requires_grad).backward()
            except MemoryError:
                raise  # Python's own allocations must be bounded; torch's raise RuntimeError
            except Exception:
                pass  # an allowed operation may well refuse its arguments
    return True
