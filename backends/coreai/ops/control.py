"""Branches, loops, and the numbers and assertions that steer them."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from pomona.backends.coreai.emitter import region, run_body
from pomona.backends.coreai.int64.narrowing import LOOP_LIMIT, is_wide
from pomona.backends.coreai.ir.bindings import Raw, ops, tensor_type
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Operand, Value
from pomona.backends.coreai.table import TABLE, aten, lowering
from pomona.backends.table import Unsupported

higher_order = torch.ops.higher_order
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs", "and_", "or_", "not_")


@lowering(aten.sym_size.int, aten.sym_numel.default, round, math.floor, math.ceil, math.trunc)
@lowering(*(getattr(operator, name) for name in (*_ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge")))
@lowering(torch.sym_min, torch.sym_max, torch.sym_float, torch.sym_int, torch.sym_not, torch.sym_ite, torch.sym_sum)
@lowering(torch.sym_sqrt, aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)
def number(g: Graph, *operands: object, **options: object) -> Operand:
    """The emitter takes this short way for all of these: export has already reduced each to an expression."""
    return g.scalars.value(g.result)


@lowering(aten._local_scalar_dense.default)
def item(g: Graph, x: Value) -> None:
    scalar = g.reshape(x, []).to(torch.float32 if x.dtype.is_floating_point else torch.int32)
    for symbol in getattr(g.scalars.simplify(g.result), "free_symbols", ()):
        g.scalars.learn(symbol, lambda: g.wrap(scalar.ir, scalar.dtype))


@lowering(aten._assert_scalar.default, aten._assert_async.msg)
def require(g: Graph, holds: Operand, message: str) -> None:
    if holds is not True:
        g.checks.fail_if(~g.operand(holds, torch.bool), f"An assertion of the model failed: {message}")


TABLE.scalar_effects.update([aten._local_scalar_dense.default, aten._assert_scalar.default])


def _types(g: Graph, fakes: Sequence[torch.Tensor]) -> list[Any]:
    return [tensor_type(g.scalars.shape(fake), fake.dtype) for fake in fakes]


def _fresh(g: Graph, value: Value) -> Value:
    """A copy that the compiler can neither fold nor merge with another, because it hangs on an input.

    Core AI gives two equal start values of a loop one buffer, and moves a turn's results into place one by one,
    so that a value which is handed on unchanged may already have been overwritten.
    """
    if value.is_empty or not g.arguments:
        raise Unsupported("a branch or a loop has an empty tensor, or depends on no input")
    element = g.arguments[0]
    for dim in range(element.ndim):
        element = g.slice(element, dim, 0, 1)
    choice = g.reshape(element, []).to(torch.bool).to(torch.int32) > -next(g.serials)
    return g.where(choice, value, value)


def _ends(g: Graph, values: Sequence[Value], fakes: Sequence[torch.Tensor]) -> list[Any]:
    """What a region hands on: its results in the declared types, and then its failure code."""
    results = []
    for value, kind in zip([_fresh(g, each) for each in values], _types(g, fakes), strict=True):
        same = value.ir.type == kind
        results.append(value.ir if same else ops.ReshapeOp(value.ir, g.vector(g.sizes(value)), results=[kind]).result)
    return [*results, _fresh(g, g.operand(g.checks.failed or 0, torch.int32)).ir]


def _collect(g: Graph, results: Sequence[Raw], fakes: Sequence[torch.Tensor]) -> list[Value]:
    *values, failed = results
    if g.checks.failures:
        g.checks.merge(g.wrap(failed, torch.int32))
    return [g.wrap(value, fake.dtype) for value, fake in zip(values, fakes, strict=True)]


def _as_condition(g: Graph, predicate: Operand) -> Value:
    return g.reshape(g.operand(predicate, torch.bool), [])


@lowering(higher_order.cond)
def cond(
    g: Graph, predicate: Operand, if_true: GraphModule, if_false: GraphModule, operands: Sequence[Operand]
) -> list[Value]:
    fakes = g.result
    if not isinstance(predicate, Value):
        return run_body(g, if_true if predicate else if_false, operands)
    results, builders = ops.if_([*_types(g, fakes), tensor_type([], torch.int32)], _as_condition(g, predicate).ir)
    for builder, body in zip(builders, (if_true, if_false), strict=True):
        with region(g, builder):
            ops.yield_(_ends(g, run_body(g, body, operands), fakes))
    return _collect(g, results, fakes)


def _carries_tensors(
    test: GraphModule, body: GraphModule, carried: Sequence[Operand], extra: Sequence[Operand]
) -> str | None:
    return None if all(isinstance(each, torch.Tensor) for each in carried) else "it carries a Python number"


@lowering(higher_order.while_loop, when=_carries_tensors)
def while_loop(
    g: Graph, test: GraphModule, body: GraphModule, carried: Sequence[Value], extra: Sequence[Operand]
) -> list[Value]:
    fakes = g.result

    def check_range(values: Sequence[Value]) -> None:
        for value, fake in zip(values, fakes, strict=True):
            if is_wide(fake):
                message = f"An int64 value of a while_loop is beyond {LOOP_LIMIT}, the most that Core AI carries."
                g.checks.fail_if((value > LOOP_LIMIT) | (value < -LOOP_LIMIT), message)

    def resume(builder: Any) -> list[Value]:
        *values, failed = builder.arguments
        g.checks.failed = g.wrap(failed, torch.int32)
        return [g.wrap(value, fake.dtype) for value, fake in zip(values, fakes, strict=True)]

    check_range(carried)
    starts = _ends(g, carried, fakes)
    results, (before, after) = ops.while_([each.type for each in starts], starts)
    with region(g, before):
        values = resume(before)
        goes_on = _as_condition(g, run_body(g, test, [*values, *extra])[0])
        failed = g.operand(g.checks.failed or 0, torch.int32)
        # After a failure the values are wrong, and the loop might never end.
        ops.condition((goes_on & failed.eq(0)).ir, *(each.ir for each in (*values, failed)))
    with region(g, after):
        values = run_body(g, body, [*resume(after), *extra])
        check_range(values)
        ops.yield_(_ends(g, values, fakes))
    return _collect(g, results, fakes)
