"""Walk an ATen graph and build the MLX graph of it."""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from pomona.backends.fx.operators import operator_name, walk
from pomona.backends.fx.shapes import may_be_equal
from pomona.backends.fx.sizes import to_sympy
from pomona.backends.mlx.ir.graph import Graph, numel
from pomona.backends.mlx.ir.values import Operand, Origin, Value, nested
from pomona.backends.mlx.table import TABLE
from pomona.backends.partition.refusals import Source, module_paths
from pomona.backends.private.of_torch import OpOverload
from pomona.backends.table import Args, Kwargs, is_seeded
from pomona.errors import PomonaError

# Index tables, masks and the like are computed at lowering, up to this many elements.
_FOLDED_ELEMENTS = 4096


def translate(g: Graph, module: GraphModule, inputs: Sequence[Operand]) -> list[Any]:
    """The values of the module's outputs, given those of its placeholders."""
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    outer = g.origin
    walk(module, values, lambda node, tensor: g.constant(tensor), lambda node: _call(g, node, values))
    g.origin = outer
    outputs = map_arg(module.graph.output_node().args[0], values.__getitem__)
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def _call(g: Graph, node: Node, values: dict[Node, Any]) -> object:
    expected, (args, kwargs) = node.meta.get("val"), map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        return operator.getitem(*args)
    if (folded := _folded(node, args, kwargs)) is not None:
        return g.constant(folded)
    g.origin = _origin(node)
    result = TABLE.lowerings[node.target].emit(g, *args, **kwargs)
    if isinstance(expected, list | tuple):
        return [_conformed(g, node, *pair) for pair in zip(result, expected, strict=True)]
    return _conformed(g, node, result, expected)


def _origin(node: Node) -> Origin:
    """A line is named by its module's class and its function. A file's name would tell of the machine."""
    classes = [str(kind) for _, kind in node.meta.get("nn_module_stack", {}).values()]
    owners = [f"{name.rpartition('.')[2]}: " for name in classes if not name.startswith("torch.")]
    source = Source.of(node)
    line = f"{''.join(owners[-1:])}{source.function}, line {source.line}" if source else ""
    return Origin((module_paths(node) or [""])[-1], operator_name(node.target), line)


def _folded(node: Node, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
    """The node's value, if it is small and needs nothing that only a call provides."""
    op, expected, arguments = node.target, node.meta.get("val"), [args, list(kwargs.values())]
    if not isinstance(op, OpOverload) or op.namespace != "aten" or not isinstance(expected, torch.Tensor):
        return None
    arrays = list(nested(arguments, Value))
    if "empty" in op._opname or is_seeded(op):
        return None
    if any(x.constant is None for x in arrays) or list(nested(arguments, sympy.Basic)):
        return None
    sizes = [expected.numel(), *(numel(x.shape) for x in arrays)]
    if not all(isinstance(size, int) and size <= _FOLDED_ELEMENTS for size in sizes):
        return None
    args, kwargs = map_aggregate((args, kwargs), lambda x: x.constant.contiguous() if isinstance(x, Value) else x)
    try:
        return op(*args, **kwargs)
    except (IndexError, RuntimeError):  # Such as a bad index: the call raises, as it does in eager.
        return None


def _conformed(g: Graph, node: Node, result: object, expected: object) -> Operand:
    """The result in the dtype that eager gives. Lowerings may compute in a wider one."""
    if not isinstance(expected, torch.Tensor):
        return result if isinstance(result, Value) else to_sympy(result)
    traced = tuple(map(to_sympy, expected.shape))
    if not isinstance(result, Value) or not may_be_equal(result.shape, traced):
        found = list(result.shape) if isinstance(result, Value) else type(result).__name__
        raise PomonaError(f"The MLX lowering of {operator_name(node.target)} gives {found}, not shape {list(traced)}.")
    result = g.cast(result, expected.dtype)
    # The tracer knows more about sizes than we can derive, so take its form wherever a call can compute that.
    known = [isinstance(size, int) or size.free_symbols <= g.symbols for size in traced]
    result.shape = tuple(new if ok else own for own, new, ok in zip(result.shape, traced, known, strict=True))
    return result
