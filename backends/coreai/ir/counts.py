"""Sizes that come from the data. Core AI's runtime aborts on an empty tensor, so one that is 0 is held as 1.

The spare row is junk. That does no harm while a result is empty too. A call that sums such an axis away, or writes its
rows somewhere, gets eager's result for no rows in its place, and the row is taken off as a tensor leaves the function.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from pomona.backends.coreai.ir.bindings import ops, tensor_type
from pomona.backends.coreai.ir.values import Value
from pomona.backends.fx.nodes import overloads
from pomona.backends.fx.shapes import tensors_in
from pomona.backends.fx.sizes import to_sympy
from pomona.backends.private.of_torch import size_functions
from pomona.backends.reasons import Kind, Reason
from pomona.backends.table import Args, Operator

if TYPE_CHECKING:
    from pomona.backends.coreai.ir.graph import Graph

# The place of the argument that has sizes of the result.
_SIZES = {
    **dict.fromkeys(overloads("full", "empty.memory_format"), 0),
    **dict.fromkeys(overloads("view", "_unsafe_view", "expand", "topk"), 1),
    **dict.fromkeys(overloads("slice.Tensor"), 3),
}
_MAKE_COUNTS = overloads("expand", "full", "empty.memory_format", "arange.start_step", "cat", "index.Tensor")
# What a call gives where an axis that it takes away is empty: a number, its first operand, or an error.
_FILLS: dict[Operator, float] = {
    **dict.fromkeys(overloads("sum.dim_IntList", "any", "any.dim", "any.dims", "mm", "bmm"), 0),
    **dict.fromkeys(overloads("prod", "prod.dim_int"), 1),
    **dict.fromkeys(overloads("mean", "mean.dim"), math.nan),
}
_WRITES = overloads("index_add", "index_put", "index_copy", "scatter.src", "scatter.value", "scatter_add")
_READS = overloads(
    "index.Tensor", "index_select", "gather", "embedding", "amax", "amin", "max", "min", "argmax", "argmin"
)


def _factors(size: object) -> list[sympy.Expr]:
    expression = to_sympy(size)
    if not isinstance(expression, sympy.Expr) or not free_unbacked_symbols(expression):
        return []
    is_capped = (
        isinstance(expression, size_functions.Min) and len(expression.args) == 2 and expression.args[0].is_positive
    )
    if expression.is_Mul or expression.is_Pow or is_capped:  # Each is 0 just where a part of it is.
        return [factor for part in expression.args for factor in _factors(part)]
    return [expression]


def counts_in(values: object, may_be_zero: bool = False) -> set[sympy.Expr]:
    """The factors from the data in the sizes of these fake tensors."""
    sizes = (size for x in tensors_in(values) for size in x.shape if not isinstance(size, int))
    return {n for size in sizes if not (may_be_zero and statically_known_true(size >= 1)) for n in _factors(size)}


def held(size: object) -> Any:
    """The size that Core AI is given."""
    return to_sympy(size).xreplace({n: size_functions.Max(n, 1) for n in _factors(size)}) if _factors(size) else size


def size_arguments(node: Node) -> list[object]:
    place = _SIZES.get(node.target, len(node.args))
    return tree_leaves(node.args[place : place + 1])


def _vanishing(operands: object, result: object) -> set[sympy.Expr]:
    counts = counts_in(operands, may_be_zero=True)
    return {count for x in tensors_in(result) for count in counts - counts_in(x)}


def refusal(op: Operator, args: Args, result: object) -> str | None:
    is_new = counts_in(result) - counts_in(args) and op not in _MAKE_COUNTS
    is_lost = _vanishing(args, result) and op not in {*_FILLS, *_WRITES, *_READS, *overloads("cat")}
    if is_new or is_lost:
        return Reason(Kind.DATA_DEPENDENT, "it works along a size that depends on the data, and that may be 0")
    return None


def has_rows(g: "Graph", counts: set[sympy.Expr]) -> Value:
    least = size_functions.Min(*sorted(counts, key=str))
    found = (g.operand(g.scalars.value(least), torch.int32) > 0).to(torch.int32)
    found.from_shapes = True  # Or the program that infers shapes lacks its value, from the third such count on.
    return g.wrap(found.ir, torch.int32) > 0


def guarded(g: "Graph", op: Operator, fakes: Args, args: Args, lower: Callable[[], Any]) -> Any:
    """The result of `lower`, with nothing in it and no failure that is due to a spare row."""
    expected, before = g.result, g.checks.failed
    result = lower()
    if op is operator.getitem or op in overloads("cat") or not (counts := counts_in([fakes, expected], True)):
        return result
    if g.checks.failed is not before:
        g.checks.failed = g.where(has_rows(g, counts), g.checks.failed or 0, before or 0)
    if not (gone := _vanishing(fakes, expected)):
        return result
    if op not in _READS:
        return g.where(has_rows(g, gone), result, args[0] if op in _WRITES else _FILLS[op])
    left, is_wrong = counts_in(expected), ~has_rows(g, gone)
    g.checks.fail_if(
        is_wrong & has_rows(g, left) if left else is_wrong, "The model read an element of an empty tensor."
    )
    return result


def _where_true(g: "Graph", x: Value, mask: Value) -> Value:
    found = ops.non_zero(mask.to(torch.uint8).ir)
    return x.map(ops.gather_nd, ops.CastOp(tensor_type([None, mask.ndim], torch.int32), found).result)


def masked(g: "Graph", x: Value, mask: Value) -> Value:
    """x[mask], whose count becomes known. If that is 0, the first element is the spare one."""
    sizes, flat = g.sizes(mask), mask.to(torch.bool)
    flat = g.reshape(flat, [g.product(sizes)])
    count = g.reshape(flat.to(torch.int32).map(ops.reduce_sum, [0]), [])
    is_spare = count.eq(0) & g.arange(g.size(flat, 0)).eq(0)
    if earlier := {n for size in mask.sizes for n in _factors(size)}:
        count = g.where(has_rows(g, earlier), count, 0)
    if isinstance(size := g.result_shape[0], sympy.Basic):
        g.scalars.learn(size, lambda: g.wrap(count.ir, torch.int32))
    return _where_true(g, x, g.reshape(flat | is_spare, sizes))


def joined(g: "Graph", whole: Value, parts: Sequence[Value], dim: int) -> Value:
    """The places along `dim` of `whole`, a join of `parts`, that are no spare rows."""
    places = given = g.arange(g.scalars.value(held(g.result_shape[dim])))
    start = 0
    for part in parts:
        size = g.scalars.value(part.sizes[dim])
        if _factors(part.sizes[dim]):
            places = places + (given >= start).to(torch.int32) * (g.size(part, dim) - size)
        start = size + start
    return places.minimum(g.size(whole, dim) - 1)


def is_counted(x: Value, dim: int) -> bool:
    return bool(_factors(x.sizes[dim]))


def trimmed(g: "Graph", x: Value, fake: torch.Tensor) -> Value:
    """`x` as it leaves the function. Only its first axis may be empty there."""
    if not counts_in(fake, may_be_zero=True):
        return x
    return _where_true(g, x, g.arange(g.size(x, 0)) < g.scalars.value(fake.shape[0]))
