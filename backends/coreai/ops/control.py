"""Branches, loops, and the numbers and assertions that steer them."""

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule

from pomona.backends.coreai.emitter import region, run_body
from pomona.backends.coreai.int64.narrowing import LOOP_LIMIT
from pomona.backends.coreai.ir.bindings import Raw, ops, tensor_type
from pomona.backends.coreai.ir.graph import Graph
from pomona.backends.coreai.ir.values import Operand, Size, Value
from pomona.backends.coreai.shapes.preconditions import failure_message
from pomona.backends.coreai.table import TABLE, aten, lowering
from pomona.backends.fx.fused_ops import GATED_DELTA, SURVIVORS
from pomona.backends.table import Unsupported
from pomona.compile_specs.options import Compute

higher_order = torch.ops.higher_order
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs", "and_", "or_", "not_")
_MOST_UNROLLED = 32  # Iterations of a static scan. The Neural Engine has no loops, so there all are unrolled.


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
    if holds is not True and g.node not in g.checks.hoisted:
        g.checks.fail_if(~g.operand(holds, torch.bool), failure_message(message))


TABLE.scalar_effects.update([aten._local_scalar_dense.default, aten._assert_scalar.default])


Form: TypeAlias = tuple[list[Any], torch.dtype]  # The shape and dtype that a region hands a value on in.


def _forms(g: Graph) -> list[Form]:
    return [(g.scalars.shape(fake), fake.dtype) for fake in g.result]


def _fresh(g: Graph, value: Value) -> Value:
    """A copy that the compiler can neither fold nor merge with another, because it hangs on an input.

    Core AI gives two equal start values of a loop one buffer, and moves an iteration's results into place one by one,
    so that a value which is handed on unchanged may already have been overwritten.
    """
    if value.is_empty or not g.arguments:
        raise Unsupported("a branch or a loop has an empty tensor, or depends on no input")
    element = g.arguments[0]
    for dim in range(element.ndim):
        element = g.slice(element, dim, 0, 1)
    choice = g.reshape(element, []).to(torch.bool).to(torch.int32) > -next(g.serials)
    return g.where(choice, value, value)


def _ends(g: Graph, values: Sequence[Value], forms: Sequence[Form]) -> list[Any]:
    """What a region hands on: its results in the declared types, and then its failure code."""
    results = []
    for value, kind in zip([_fresh(g, each) for each in values], starmap(tensor_type, forms), strict=True):
        same = value.ir.type == kind
        results.append(value.ir if same else ops.ReshapeOp(value.ir, g.vector(g.sizes(value)), results=[kind]).result)
    return [*results, _fresh(g, g.operand(g.checks.failed or 0, torch.int32)).ir]


def _collect(g: Graph, results: Sequence[Raw], forms: Sequence[Form]) -> list[Value]:
    *values, failed = results
    if g.checks.failures:
        g.checks.merge(g.wrap(failed, torch.int32))
    return [g.wrap(value, dtype) for value, (_, dtype) in zip(values, forms, strict=True)]


def _as_condition(g: Graph, predicate: Operand) -> Value:
    return g.reshape(g.operand(predicate, torch.bool), [])


@lowering(higher_order.cond)
def cond(
    g: Graph, predicate: Operand, if_true: GraphModule, if_false: GraphModule, operands: Sequence[Operand]
) -> list[Value]:
    forms = _forms(g)
    if not isinstance(predicate, Value):
        return run_body(g, if_true if predicate else if_false, operands)
    results, builders = ops.if_(
        [*starmap(tensor_type, forms), tensor_type([], torch.int32)], _as_condition(g, predicate).ir
    )
    for builder, body in zip(builders, (if_true, if_false), strict=True):
        with region(g, builder):
            ops.yield_(_ends(g, run_body(g, body, operands), forms))
    return _collect(g, results, forms)


def _carries_tensors(
    test: GraphModule, body: GraphModule, carried: Sequence[Operand], extra: Sequence[Operand]
) -> str | None:
    return None if all(isinstance(each, torch.Tensor) for each in carried) else "it carries a Python number"


def _check_range(g: Graph, values: Sequence[Value], forms: Sequence[Form]) -> None:
    for value, (_, dtype) in zip(values, forms, strict=True):
        if dtype == torch.int64:
            message = f"An int64 value of a loop is beyond {LOOP_LIMIT}, the most that Core AI carries."
            g.checks.fail_if((value > LOOP_LIMIT) | (value < -LOOP_LIMIT), message)


def _loop(
    g: Graph, test: Callable[..., Operand], body: Callable[..., list[Value]], first: Sequence[Value], forms: list[Form]
) -> list[Value]:
    def resume(builder: Any) -> list[Value]:
        *values, failed = builder.arguments
        g.checks.failed = g.wrap(failed, torch.int32)
        return [g.wrap(value, dtype) for value, (_, dtype) in zip(values, forms, strict=True)]

    starts = _ends(g, first, forms)
    results, (before, after) = ops.while_([each.type for each in starts], starts)
    with region(g, before):
        values = resume(before)
        goes_on = _as_condition(g, test(*values))
        failed = g.operand(g.checks.failed or 0, torch.int32)
        # After a failure the values are wrong, and the loop might never end.
        ops.condition((goes_on & failed.eq(0)).ir, *(each.ir for each in (*values, failed)))
    with region(g, after):
        ops.yield_(_ends(g, body(*resume(after)), forms))
    return _collect(g, results, forms)


def _iterate(g: Graph, body: GraphModule, extra: Sequence[Operand], carried: list[Form], *values: Value) -> list[Value]:
    results = run_body(g, body, [*values, *extra])
    _check_range(g, results[: len(carried)], carried)
    return results


@lowering(higher_order.while_loop, when=_carries_tensors)
def while_loop(
    g: Graph, test: GraphModule, body: GraphModule, carried: Sequence[Value], extra: Sequence[Operand]
) -> list[Value]:
    forms = _forms(g)
    _check_range(g, carried, forms)
    iterate = partial(_iterate, g, body, extra, forms)
    return _loop(g, lambda *values: run_body(g, test, [*values, *extra])[0], iterate, carried, forms)


@lowering(SURVIVORS)
def survivors(g: Graph, hides: Value) -> Value:
    def take_round(kept: Value, before: Value) -> list[Value]:
        return [~g.squeeze((hides & g.unsqueeze(kept, 1)).map(ops.any_, [0]), 0), kept]

    first = [g.broadcast(g.operand(fill, torch.bool), [g.size(hides, 0)]) for fill in (1, 0)]
    forms: list[Form] = [(x.shape, x.dtype) for x in first]
    return _loop(g, lambda kept, before: (kept ^ before).map(ops.any_, [0]), take_round, first, forms)[0]


def _scan(
    g: Graph,
    step: Callable[..., list[Value]],
    initial: Sequence[Value],
    inputs: Sequence[Value],
    rows: Sequence[tuple[list[Size], torch.dtype]],
) -> list[Value]:
    """`rows` has the sizes and dtype of each stacked result."""
    count, held = g.size(inputs[0], 0), len(initial)

    def iterate(iteration: Size, carried: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        results = step(*carried, *(g.squeeze(g.slice(x, 0, iteration, 1), 0) for x in inputs))
        return results[:held], [g.unsqueeze(y, 0) for y in results[held:]]

    if isinstance(count, int) and (count <= _MOST_UNROLLED or g.compute == Compute.NEURAL_ENGINE):
        carried, made = list(initial), []
        for iteration in range(count):
            carried, new = iterate(iteration, carried)
            made.append(new)
        return carried + [g.concat(parts, 0) for parts in zip(*made, strict=True)]

    def body(iteration: Value, *values: Value) -> list[Value]:
        carried, new = iterate(iteration, values[:held])
        pairs = zip(values[held:], new, strict=True)
        return [
            iteration + 1,
            *carried,
            *(x.map(ops.slice_update, *g.window(x, 0, iteration, iteration + 1, 1), y) for x, y in pairs),
        ]

    first = [g.operand(0, torch.int32), *initial, *(g.broadcast(g.operand(0, kind), sizes) for sizes, kind in rows)]
    forms: list[Form] = [(x.shape, x.dtype) for x in first]
    return _loop(g, lambda iteration, *values: iteration < count, body, first, forms)[1:]


@lowering(higher_order.scan)
def scan(
    g: Graph, body: GraphModule, initial: Sequence[Value], inputs: Sequence[Value], extra: Sequence[Operand]
) -> list[Value]:
    held, forms = len(initial), _forms(g)
    _check_range(g, initial, forms[:held])
    rows = [(list(map(g.scalars.value, shape)), dtype) for shape, dtype in forms[held:]]
    return _scan(g, partial(_iterate, g, body, extra, forms[:held]), initial, inputs, rows)


@lowering(GATED_DELTA)
def gated_delta(g: Graph, state: Value, q: Value, k: Value, v: Value, decay: Value, beta: Value) -> list[Value]:
    def read(state: Value, key: Value) -> Value:
        return g.squeeze((state * g.unsqueeze(key, -1)).map(ops.reduce_sum, [2]), 2)

    def step(state: Value, q: Value, k: Value, v: Value, decay: Value, beta: Value) -> list[Value]:
        state = state * g.unsqueeze(decay, -1)
        state = state + g.unsqueeze(k, -1) * g.unsqueeze((v - read(state, k)) * g.unsqueeze(beta, -1), -2)
        return [state, read(state, q)]

    def run(state: Value, *inputs: Value) -> list[Value]:
        return _scan(g, step, [state], inputs, [(g.sizes(inputs[2]), torch.float32)])

    if decay.shape[-1] != 1 or (width := q.shape[-1]) is None:  # The composite has one decay for a head.
        return run(state, q, k, v, decay, beta)

    def body(q: Value, k: Value, v: Value, log: Value, beta: Value, state: Value) -> list[Value]:
        inputs = q * width**-0.5, k, v, g.unsqueeze(log.map(ops.exp), -1), beta
        with region(g, contextlib.nullcontext()):
            last, outputs = run(state, *(g.permute(x, [2, 0, 1, 3][: x.ndim]) for x in inputs))
        return [g.transpose(outputs, 0, 1), last]

    given = {"query": q * width**0.5, "key": k, "value": v, "g": g.squeeze(decay, -1).map(ops.log), "beta": beta}
    inputs = {name: g.permute(x, [1, 2, 0, 3][: x.ndim]) for name, x in given.items()} | {"initial_state": state}
    outputs, last = g.composites(
        "gated_delta_update", inputs, {"use_qk_l2_norm": False}, ["output_0", "output_1"], body
    )
    return [last, g.transpose(outputs, 0, 1)]
