"""From torch's exported program to ours: flat, of plain values, and checking what export assumed."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

from secagg_fl.model.graph import aten
from secagg_fl.model.graph.exporting.arguments import Arguments, map_tensors, tensors_in
from secagg_fl.model.graph.schema import NAMES, READ_TENSOR, Node, Program, Ref
from secagg_fl.model.graph.tracing.refusal import Untraceable, is_library_file

_DROPPED = {"_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size"}
_RENAMED = {
    "aten.sym_size.int": "Tensor.size",
    "aten.sym_numel.default": "Tensor.numel",
    "aten.lift_fresh_copy.default": "aten.clone.default",
    "aten.detach_.default": "aten.detach.default",
    # Another device may lay a result out otherwise, and export has dropped each needless contiguous().
    "aten.view.default": "aten.reshape.default",
    "aten._unsafe_view.default": "aten.reshape.default",
    "aten.unsafe_chunk.default": "aten.chunk.default",
    "aten.unsafe_split.Tensor": "aten.split.Tensor",
    # Memory that was never written can hold whatever the site's process had there before.
    "aten.empty.memory_format": "aten.zeros.default",
    "aten.empty_like.default": "aten.zeros_like.default",
    "aten.new_empty.default": "aten.new_zeros.default",
}
_ASSERTIONS = {"_assert_scalar", "_assert_async"}
# By the name of sympy's class. Those of several arguments are folded.
_SYMBOLIC = {
    **{"Add": "python.add", "Mul": "python.mul", "Pow": "python.pow", "PowByNatural": "python.pow"},
    **{"FloorDiv": "python.floordiv", "CleanDiv": "python.floordiv", "Mod": "python.mod"},
    **{"PythonMod": "python.mod", "IntTrueDiv": "python.truediv", "FloatTrueDiv": "python.truediv"},
    **{"FloatPow": "python.pow", "And": "python.and", "Or": "python.or", "Not": "number.not"},
    **{"Equality": "python.eq", "Unequality": "python.ne", "LessThan": "python.le", "Abs": "python.abs"},
    **{"StrictLessThan": "python.lt", "GreaterThan": "python.ge", "StrictGreaterThan": "python.gt"},
    **{"Max": "number.max", "Min": "number.min", "ToFloat": "number.float", "TruncToInt": "number.trunc"},
    **{"FloorToInt": "number.floor", "floor": "number.floor", "CeilToInt": "number.ceil"},
    **{"ceiling": "number.ceil", "RoundToInt": "number.round", "OpaqueUnaryFn_sqrt": "number.sqrt"},
    **{"TruncToFloat": "number.trunc", "OpaqueUnaryFn_log2": "number.log2"},
}
_BATCHES_TRIED = (3, 64, 4096)


class Translation:
    """`number_of` gives a tensor of the model its number, and `modules` has those of its modules by path."""

    def __init__(self, number_of: Callable[[str, Tensor | None], int], modules: Mapping[str, int]) -> None:
        self._number_of, self._modules = number_of, modules
        self._nodes: list[Node] = []
        self._first = 0
        self._symbolic: dict[Any, Any] = {}  # where the value of each expression is

    def program(self, exported: torch.export.ExportedProgram, arguments: Arguments, output: Any) -> Program:
        """`output` has the form of what forward returns."""
        self._first = len(arguments.values)
        placeholders = exported.graph.find_nodes(op="placeholder")
        specs = exported.graph_signature.input_specs
        fakes = [node.meta["val"] for node, spec in zip(placeholders, specs, strict=True) if not spec.target]
        inputs = iter(self._inputs(arguments, fakes))

        def held(name: str, is_constant: bool) -> Callable[[], Ref]:
            constant: Any = exported.constants[name] if is_constant else None
            return lambda: self._add(Node(READ_TENSOR, self._number_of(name, constant), (), {}))

        given = [
            held(spec.target, spec.kind == spec.kind.CONSTANT_TENSOR) if spec.target else next(inputs)
            for spec in specs
        ]
        results = iter(self._inline(exported.graph_module, given, Node("", None, (), {})))
        returned = map_tensors(output, lambda _: next(results))
        return Program(tuple(arguments.values), self._nodes, returned, ())

    def _add(self, node: Node) -> Ref:
        self._nodes.append(node)
        return Ref(self._first + len(self._nodes) - 1)

    def _call(self, operation: str, *args: Any) -> Ref:
        return self._add(Node(operation, None, args, {}))

    def _inputs(self, arguments: Arguments, fakes: Sequence[Tensor]) -> list[Ref]:
        """Each tensor of the arguments, once the sizes have been checked."""
        tops = {name: Ref(number) for number, name in enumerate(arguments.values)}
        for name, value in arguments.values.items():
            if isinstance(value, dict):
                self._call("expect.keys", tops[name], tuple(value))
        inputs, sizes = [], []
        for (place, tensor), fake in zip(tensors_in(arguments.values), fakes, strict=True):
            value = reduce(
                lambda v, key: self._call("python.getitem", v, key), place[1:], tops[str(place[0])]
            )
            free = tuple(axis for axis, size in enumerate(fake.shape) if is_free(size))
            name = ".".join(map(str, place))
            inputs.append(self._call("expect.input", value, name, tensor.dtype, tuple(tensor.shape), free))
            sizes += [(inputs[-1], axis, size) for axis, size in enumerate(fake.shape) if _is_symbolic(size)]
        if sizes:
            self._check_sizes(sizes)
        return inputs

    def _check_sizes(self, sizes: Sequence[tuple[Ref, int, Any]]) -> None:
        """Export follows the branches that the example's sizes take, and notes the condition of each."""
        shapes = sizes[0][2].node.shape_env
        for tensor, axis, size in sizes:
            actual = self._call("Tensor.size", tensor, axis)
            # A batch of one has been compared, and counts as the smallest that export thought of.
            self._symbolic[size.node._expr] = actual if axis else self._call("number.max", actual, 2)
        conditions = [(guard.expr, guard.sloc) for guard in shapes.guards]
        known = self._symbolic.keys()
        conditions += [
            (each.expr, "")
            for group in shapes.deferred_runtime_asserts.values()
            for each in group
            if each.expr.free_symbols <= known
        ]
        example = {size.node._expr: size.node.hint for _, _, size in sizes}
        batches = [size.node._expr for _, axis, size in sizes if not axis]
        for condition, place in dict(conditions).items():
            for rows in _BATCHES_TRIED if condition.free_symbols.intersection(batches) else ():
                is_a_branch = place and not is_library_file(place.framework_loc.filename)
                if is_a_branch and not condition.subs(example | dict.fromkeys(batches, rows)):
                    frame = place.framework_loc
                    raise Untraceable(
                        f"{frame.filename}, line {frame.lineno}: forward branches on the batch size"
                    )
            self._call("expect.sizes", self._expression(condition))

    def _expression(self, expression: Any) -> Any:
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression not in self._symbolic:
            if (operation := _SYMBOLIC.get(type(expression).__name__)) is None:
                raise ValueError(f"it depends on the sizes in a way that cannot be checked: {expression}")
            first, *others = map(self._expression, expression.args)
            folded = reduce(lambda left, right: self._call(operation, left, right), others, first)
            self._symbolic[expression] = folded if others else self._call(operation, first)
        return self._symbolic[expression]

    def _inline(self, module: fx.GraphModule, given: Sequence[Any], within: Node) -> list[Any]:
        """`within` holds the grad mode and the autocast of the block that this is."""
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), given, strict=True))

        def plain(value: Any) -> Any:
            if isinstance(value, fx.Node):
                if callable(values[value]):  # a tensor of the model is read when it is first needed
                    values[value] = values[value]()
                return values[value]
            if isinstance(value, tuple | list):
                return tuple(map(plain, value))
            if isinstance(value, torch.device) or value is torch.strided:
                return None
            if not isinstance(value, bool | int | float | complex | str | None) and value not in NAMES:
                raise Untraceable(f"forward uses {value!r:.80}, which is not a plain value")
            return value

        for node in module.graph.nodes:
            if node.op == "output":
                return list(plain(node.args[0]))
            if node.op == "call_function":
                values[node] = self._operation(module, node, plain, within)
        raise AssertionError("every graph has an output")

    def _operation(self, module: Any, node: fx.Node, plain: Callable[[Any], Any], within: Node) -> Any:
        target: Any = node.target
        name, given = target.__name__.partition(".")[0], list[Any](node.args)
        if name == "wrap_with_set_grad_enabled":
            block = getattr(module, given[1].target)
            return self._inline(block, plain(given[2:]), within._replace(no_grad=not given[0]))
        if name == "wrap_with_autocast":
            block, dtype = getattr(module, given[4].target), given[1] if given[2] else torch.float32
            return self._inline(block, plain(given[5:]), within._replace(autocast=dtype))
        if name in _DROPPED:
            return None
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise Untraceable(
                f"{_line_of(node)}forward uses torch's {name}, which the format has no form for"
            )
        args, kwargs = plain(given), {key: plain(value) for key, value in node.kwargs.items()}
        kwargs = {
            key: value for key, value in kwargs.items() if key not in ("device", "layout", "pin_memory")
        }
        if target is operator.getitem and isinstance(args[0], list):  # of a block's results
            return args[0][args[1]]
        if name in _ASSERTIONS:
            return self._call("expect.true", args[0])
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        owner = self._modules.get(paths[-1].partition(".")[2]) if paths else None
        within, out = within._replace(module=owner), kwargs.pop("out", None)
        if name == "empty":
            kwargs.pop("memory_format", None)
        if (operation := _name_of(target)) not in aten.FUNCTIONS and operation not in aten.operators():
            raise Untraceable(
                f"{_line_of(node)}forward uses {target}, which is not among the allowed operators"
            )
        result = self._add(within._replace(operation=operation, args=args, kwargs=kwargs))
        return (
            self._add(within._replace(operation="aten.copy_.default", args=(out, result))) if out else result
        )


def _name_of(target: Any) -> str:
    if not isinstance(target, torch._ops.OpOverload):
        name = target.__name__.strip("_").removeprefix("sym_").removeprefix("_sym_")
        return f"python.{name}" if f"python.{name}" in aten.FUNCTIONS else f"number.{name}"
    if any(argument.is_out for argument in target._schema.arguments):
        siblings = (getattr(target.overloadpacket, name) for name in target.overloadpacket.overloads())
        takes = [(a.name, a.type) for a in target._schema.arguments if a.name != "out"]
        target = next(
            (s for s in siblings if [(a.name, a.type) for a in s._schema.arguments] == takes), target
        )
    return _RENAMED.get(str(target), str(target))


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node._expr.is_Symbol


def is_free(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_Number


def _line_of(node: fx.Node) -> str:
    lines = (line.strip().split('"') for line in reversed(node.meta.get("stack_trace", "").splitlines()))
    places = (parts for parts in lines if parts[0] == "File " and not is_library_file(parts[1]))
    return next((f"{parts[1]}{parts[2].partition(', in')[0]}: " for parts in places), "")
