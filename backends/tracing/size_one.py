"""Lets a dynamic size be 1 where torch.export has recorded its range from 2.

Export traces every dynamic size as if it were at least 2, and `exported.module()` takes 1 all the same.
"""

from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_symbols, has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map

from pomona.backends.fx.nodes import METADATA_ASSERT, val
from pomona.backends.fx.operators import example_arguments, graphs
from pomona.backends.fx.programs import user_inputs
from pomona.backends.fx.shapes import tensors_in, value_key
from pomona.backends.fx.sizes import SYMBOLIC, to_sympy
from pomona.backends.private.of_torch import FakeTensorMode, OpOverload


def allow_size_one(program: ExportedProgram) -> None:
    """Widen each such range, unless some call would then fail, or give another shape than it was traced with."""
    ranges = dict(program.range_constraints)
    sizes = (size for x in tensors_in([val(node) for node in user_inputs(program)]) for size in x.shape)
    symbols = {to_sympy(size) for size in sizes} & {key for key, span in ranges.items() if span.lower == 2}
    larger = {symbol for key, span in ranges.items() if span.lower > 2 for symbol in key.free_symbols}  # As in 4 * n.
    if not (symbols := {symbol for symbol in symbols - larger if symbol.is_Symbol}):
        return
    nodes = (node for part in graphs(program.graph_module) for node in part.graph.nodes)
    calls = {(node.target, value_key(example_arguments(node))): node for node in nodes if _has_known_shapes(node)}
    for symbol in symbols:
        if all(_holds_at_one(call, symbol) for call in calls.values()):
            ranges[symbol] = type(ranges[symbol])(1, ranges[symbol].upper)
    program._range_constraints = ranges


def _values(call: Node) -> list[Any]:
    return [
        each
        for each in tree_leaves((example_arguments(call), val(call)))
        if isinstance(each, (torch.Tensor, *SYMBOLIC))
    ]


def _has_known_shapes(node: Node) -> bool:
    is_operator = isinstance(node.target, OpOverload) and node.target is not METADATA_ASSERT
    return is_operator and bool(tensors_in(val(node))) and not has_free_unbacked_symbols(_values(node))


def _holds_at_one(call: Node, symbol: sympy.Symbol) -> bool:
    """The other sizes are those of the example."""
    if symbol not in free_symbols(_values(call)):
        return True

    def at_one(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty([*map(at_one, value.shape)], dtype=value.dtype)
        if not isinstance(value, SYMBOLIC):
            return value
        size: Any = value.node
        return size.pytype(size.expr.xreplace({**size.shape_env.backed_var_to_val, symbol: sympy.Integer(1)}))

    try:
        with FakeTensorMode(shape_env=ShapeEnv()):
            (args, kwargs), traced = tree_map(at_one, (example_arguments(call), val(call)))
            actual = call.target(*args, **kwargs)  # type: ignore[operator]
    except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError):
        return False
    return [each.shape for each in tensors_in(actual)] == [each.shape for each in tensors_in(traced)]
